"""The dataset from which worker processes fill the replay buffer."""

import numpy as np
import torch
from torch.utils.data import Dataset

from ...utils.option_checks import check_integer, check_positive
from ..patches import PatchDataset
from ..simulated_patches import MIN_TRAINING_SEED
from .scan_patches import ScanPatchSampler
from .simulated_patches import CleanPatchSimulator
from .store import AnchoredScanStore

HU_BOUNDS = (-2000, 4000)  # keeps augmented metal within int16


class ReplayDataset(Dataset):
    """Maps any non-negative index to a chunk of undegraded patches: `chunk_size` from each source in use.

    Args:
        pool: supplies the current scans' names, the seed and `simulated_share`. Its own patches are not used.
        store: the store of `pool`.
        simulator: draws the simulated patches. All patches of a chunk come from the same chest.
        scan_sampler: draws the patches of scans.
        patch_size: the side of a buffered patch, in voxels.
        chunk_size: the number of patches from each source.
        thick_mm: the slice spacing above which a scan counts as thick-slice. Its pseudo-label has a shorter tree.
        thick_scan_weight: the sampling weight of a thick-slice scan, relative to other scans.
    """

    def __init__(
        self,
        pool: PatchDataset,
        store: AnchoredScanStore,
        simulator: CleanPatchSimulator,
        scan_sampler: ScanPatchSampler,
        patch_size: int,
        chunk_size: int,
        thick_mm: float,
        thick_scan_weight: float,
    ) -> None:
        check_integer("buffered_patch_size", patch_size, 1)
        check_integer("chunk_size", chunk_size, 1)
        check_positive("thick_scan_weight", thick_scan_weight)
        self.pool, self.store, self.simulator, self.scan_sampler = pool, store, simulator, scan_sampler
        self.patch_size, self.chunk_size = patch_size, chunk_size
        self.thick_mm, self.thick_scan_weight = thick_mm, thick_scan_weight

    @property
    def simulated_fraction(self) -> float:
        """The fraction of simulated samples in a batch: 1 while there are no scans."""
        return self.pool.simulated_share if self.pool.scan_names else 1

    def __getitem__(self, index: int) -> dict[str, list[torch.Tensor]]:
        """Return int16 HU and uint8 labels of shape (chunk_size, S, S, S) under "simulated" and "scan"."""
        rng, chunk = np.random.default_rng([self.pool.seed, index]), {}
        if self.simulated_fraction > 0:
            chest_seed = (self.pool.seed + 1) * MIN_TRAINING_SEED + index
            simulated_patches = [self.simulator(chest_seed, self.patch_size, rng) for _ in range(self.chunk_size)]
            chunk["simulated"] = _stack_patches(simulated_patches)
        if self.simulated_fraction < 1:
            names = self.pool.scan_names
            weights = np.where(
                [self.store.read_slice_mm(name) > self.thick_mm for name in names], self.thick_scan_weight, 1
            )
            scans = map(self.store.read_scan, rng.choice(names, self.chunk_size, p=weights / weights.sum()))
            chunk["scan"] = _stack_patches([self.scan_sampler(scan, self.patch_size, rng) for scan in scans])
        return chunk


def _stack_patches(patches: list) -> list[torch.Tensor]:
    hu, label = (torch.stack([torch.as_tensor(volume) for volume in volumes]) for volumes in zip(*patches, strict=True))
    return [hu.round().clamp(*HU_BOUNDS).short(), label.to(torch.uint8)]
