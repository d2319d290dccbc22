"""Simulated patches of good quality, for `BatchDegradation` to degrade."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ...errors import check_number
from ...losses import IGNORE_INDEX
from ...simulation.anatomy import generate_chest
from ...simulation.labelling import Labelling
from ...simulation.scanner import Scanner
from ...simulation.scans import simulate_patch
from ...utils.resampling import resample_box

_get_cached_chest = lru_cache(1)(generate_chest)


@dataclass(frozen=True)
class CleanPatchSimulator:
    """Simulates patches with thin slices and little noise, because a buffered patch is degraded anew at each use.

    Attributes:
        mix: the patch types. Each has its `fraction` of the patches, and keyword arguments of `simulate_patch`.
        voxel_mm: spacing of the network's grid.
        labelling: the labeling rule. Airways just below its threshold get `IGNORE_INDEX`.
        max_slice_mm: the maximum slice thickness; at least 1.
        noise_factor: scales the random scanner's noise.
    """

    mix: Sequence[dict[str, Any]]
    voxel_mm: float
    labelling: Labelling
    max_slice_mm: float
    noise_factor: float

    def __post_init__(self) -> None:
        check_number("max_slice_mm", self.max_slice_mm, 1, 5)

    def __call__(self, chest_seed: int, size: int, rng: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the HU and the label of a cube of `size` voxels in the chest `chest_seed`."""
        scanner = Scanner.draw_random(rng)
        while scanner.slice_thickness_mm > self.max_slice_mm:
            scanner = Scanner.draw_random(rng)
        scanner = replace(scanner, noise_hu=scanner.noise_hu * self.noise_factor)
        fractions = np.array([patch_type["fraction"] for patch_type in self.mix], float)
        options = dict(self.mix[rng.choice(len(self.mix), p=fractions / fractions.sum())])
        del options["fraction"]
        chest, shape, grid_mm = _get_cached_chest(chest_seed), np.full(3, size), np.full(3, self.voxel_mm)
        hu, label = simulate_patch(
            chest, shape, grid_mm, scanner, rng, bronchiole_label=IGNORE_INDEX, labelling=self.labelling, **options
        )
        return resample_box(hu, grid_mm / scanner.spacing_mm, [0] * 3, shape), label[0]
