"""A data loader that draws batches from ring buffers on the device while worker processes refill them."""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch.utils.data import DataLoader

from ...errors import InputError
from ...networks.window_sampler import WindowSampler
from ...utils.option_checks import check_integer
from ..loader import EpochOffsetSampler
from .dataset import ReplayDataset
from .degradation import BatchDegradation
from .ring_buffer import RingBuffer

MAX_CHUNKS_PER_EPOCH = 10**5
POLL_SECONDS = 0.05


class ReplayLoader:
    """Yields `steps_per_epoch` batches of {"image", "label"} on `device`, without waiting for new patches.

    The workers run only during an epoch, so a teacher may replace the scans between epochs. The buffers persist, and
    their content depends on timing: a run is not reproducible.

    Args:
        chunks: the source of the buffered patches.
        degradation: turns buffered patches into training samples.
        capacities: the number of patches in the "simulated" and in the "scan" buffer.
        min_patch_count: an epoch starts once each buffer in use holds this many patches.
        steps_per_epoch: the number of batches in an epoch.
        batch_size: the number of samples in a batch.
        crop_size: the side of a sample, in voxels.
        num_workers: the number of worker processes; with 0, a thread draws the patches.
        device: the device on which the buffers are allocated.

    Attributes:
        dataset: the `PatchDataset` whose scans the handlers set.
    """

    def __init__(
        self,
        chunks: ReplayDataset,
        degradation: BatchDegradation,
        capacities: dict[str, int],
        min_patch_count: int,
        steps_per_epoch: int,
        batch_size: int,
        crop_size: int,
        num_workers: int,
        device: torch.device,
    ) -> None:
        check_integer("steps_per_epoch", steps_per_epoch, 1)
        check_integer("batch_size", batch_size, 1)
        check_integer("workers", num_workers, 0)
        check_integer("patch_size", crop_size, 1)
        check_integer("buffered_patch_size", chunks.patch_size, crop_size)
        check_integer("min_buffered_patches", min_patch_count, 1)
        for source, capacity in capacities.items():
            check_integer(f"buffer_capacities::{source}", capacity, min_patch_count)
        self.window_sampler = chunks.store.sampler
        if type(self.window_sampler) is not WindowSampler or self.window_sampler.spacing_mm is None:
            raise InputError(
                "window_sampler: the replay buffer requires a WindowSampler with a fixed spacing_mm, not "
                f"{type(self.window_sampler).__name__} with spacing_mm={self.window_sampler.spacing_mm}"
            )
        if chunks.store.radial:
            raise InputError("loss: the replay buffer does not store the radial distance map that this loss needs")
        self.chunks, self.dataset, self.degradation = chunks, chunks.pool, degradation
        self.min_patch_count, self.steps_per_epoch, self.batch_size = min_patch_count, steps_per_epoch, batch_size
        self.crop_size, self.num_workers, self.device = crop_size, num_workers, device
        self.sampler = EpochOffsetSampler(MAX_CHUNKS_PER_EPOCH)
        try:
            self.buffers = {source: RingBuffer(size, chunks.patch_size, device) for source, size in capacities.items()}
        except RuntimeError as error:
            size_gb = 3 * sum(capacities.values()) * chunks.patch_size**3 / 1e9
            raise InputError(f"buffer_capacities: cannot allocate {size_gb:.1f} GB on {device}") from error

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        simulated_count = round(self.chunks.simulated_fraction * self.batch_size)
        sample_counts = {"simulated": simulated_count, "scan": self.batch_size - simulated_count}
        sample_counts = {source: count for source, count in sample_counts.items() if count}
        stop_event = threading.Event()
        with ThreadPoolExecutor(1) as executor:
            # The workers are forked here, before the thread exists.
            fill_future = executor.submit(self._fill_buffers, iter(self._create_chunk_loader()), stop_event)
            try:
                while min(len(self.buffers[source]) for source in sample_counts) < self.min_patch_count:
                    _raise_if_failed(fill_future, POLL_SECONDS)
                for _ in range(self.steps_per_epoch - 1):
                    _raise_if_failed(fill_future, 0)
                    yield self._sample_batch(sample_counts)
            finally:
                stop_event.set()
        fill_future.result()
        # Ignite does not resume this generator until the next epoch, so the workers must stop before the last batch.
        yield self._sample_batch(sample_counts)

    def _create_chunk_loader(self) -> DataLoader:
        return DataLoader(
            self.chunks,
            batch_size=None,
            sampler=self.sampler,
            num_workers=self.num_workers,
            pin_memory=self.device.type == "cuda",
            multiprocessing_context="fork" if self.num_workers and sys.platform == "linux" else None,
            in_order=False,
        )

    def _fill_buffers(self, chunks: Iterator[dict[str, list[torch.Tensor]]], stop_event: threading.Event) -> None:
        for chunk in chunks:
            for source, (hu, label) in chunk.items():
                for patch in zip(hu, label, strict=True):
                    self.buffers[source].add_patch(*patch)
            if stop_event.is_set() or not threading.main_thread().is_alive():  # a failed run abandons the generator
                return

    def _sample_batch(self, sample_counts: dict[str, int]) -> dict[str, torch.Tensor]:
        parts = [self.buffers[source].sample_patches(count) for source, count in sample_counts.items()]
        order = torch.rand(self.batch_size, device=self.device).argsort()
        hu, label = (torch.cat(volumes)[order] for volumes in zip(*parts, strict=True))
        hu, label = map(self.window_sampler.to_network_axes, self.degradation(hu, label, self.crop_size))
        return {"image": self.window_sampler.scale_intensity(hu).transpose(0, 1), "label": label[:, None]}


def _raise_if_failed(fill_future: Future, timeout_seconds: float) -> None:
    if wait([fill_future], timeout_seconds).done:
        fill_future.result()
