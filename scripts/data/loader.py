"""The data loader of training patches."""

import sys
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ..utils.distributed import get_rank, get_world_size
from ..utils.option_checks import check_integer


class EpochOffsetSampler(Sampler):
    """Yields `samples_per_epoch` consecutive indices that no other epoch or rank uses."""

    def __init__(self, samples_per_epoch: int) -> None:
        self.samples_per_epoch, self.epoch = samples_per_epoch, 1

    def set_epoch(self, epoch: int) -> None:
        """Select the indices of `epoch`, counted from 1."""
        self.epoch = epoch

    def __len__(self) -> int:
        return self.samples_per_epoch

    def __iter__(self) -> Iterator[int]:
        start = ((self.epoch - 1) * get_world_size() + get_rank()) * self.samples_per_epoch
        return iter(range(start, start + self.samples_per_epoch))


def create_patch_loader(
    dataset: Dataset,
    steps_per_epoch: int,
    batch_size: int,
    num_workers: int,
    device: torch.device,
    prefetch_factor: int,
    multiprocessing_context: str | None = None,
) -> DataLoader:
    """Return a `DataLoader` with an `EpochOffsetSampler`.

    Args:
        dataset: accepts any non-negative index.
        steps_per_epoch: the number of batches in an epoch.
        batch_size: the number of patches in a batch.
        num_workers: the number of worker processes; 0 loads in the main process.
        device: the training device. Memory is pinned for a GPU.
        prefetch_factor: the number of batches that each worker loads in advance.
        multiprocessing_context: the workers' start method. On Linux the default is "fork", which avoids importing
            MONAI again in each epoch.
    """
    check_integer("steps_per_epoch", steps_per_epoch, 1)
    check_integer("batch_size", batch_size, 1)
    check_integer("workers", num_workers, 0)
    start_method = multiprocessing_context or ("fork" if sys.platform == "linux" else None)
    return DataLoader(
        dataset,
        batch_size,
        sampler=EpochOffsetSampler(steps_per_epoch * batch_size),
        num_workers=num_workers,
        pin_memory=device.type == "cuda",
        multiprocessing_context=start_method if num_workers else None,
        prefetch_factor=prefetch_factor if num_workers else None,
    )
