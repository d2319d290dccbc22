"""Training patches from the CT simulator."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ..networks.window_sampler import WindowSampler
from ..simulation.anatomy import generate_chest
from ..simulation.scanner import Scanner
from ..simulation.scans import simulate_patch
from .cuboids import estimate_tube_surface_fractions

# Generating a chest costs as much as three patches, so consecutive patches cycle through a few cached chests.
CHEST_CACHE_SIZE, PATCHES_PER_CHEST = 7, 32
MIN_TRAINING_SEED = 10**8  # lower chest seeds are reserved for validation and tests
_get_cached_chest = lru_cache(CHEST_CACHE_SIZE)(generate_chest)


class SimulatedPatchSource:
    """Samples patches from an unbounded sequence of simulated chests.

    Args:
        mix: the patch types. Each has its `fraction` of the patches, and keyword arguments of `simulate_patch`.
        scheduled: reweight the types that are centered on an airway by Eq. 8, using t of the airways in `radii_mm`.
        sampler: defines the network's grid.
    """

    def __init__(self, mix: Sequence[dict[str, Any]], scheduled: bool, sampler: WindowSampler) -> None:
        self.mix, self.scheduled, self.sampler = mix, scheduled, sampler

    def sample_patch(
        self,
        seed: int,
        index: int,
        shape: np.ndarray,
        radial: bool,
        compute_weights: Callable[[np.ndarray], np.ndarray],
        rng: np.random.Generator,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return (x, y, z) HU and the (channel, x, y, z) label on the network's grid.

        Args:
            seed: the run's seed, which selects the chest together with `index`.
            index: the index of the patch in the run.
            shape: (3,) sides of the patch in voxels.
            radial: add the radial distance map as the label's second channel.
            compute_weights: maps an array of t to the weights of Eq. 8.
            rng: the source of all other random draws.
        """
        chest_index = index // (PATCHES_PER_CHEST * CHEST_CACHE_SIZE) * CHEST_CACHE_SIZE + index % CHEST_CACHE_SIZE
        chest, scanner = _get_cached_chest((seed + 1) * MIN_TRAINING_SEED + chest_index), Scanner.draw_random(rng)
        grid_mm = self.sampler.get_grid_spacing_mm(scanner.spacing_mm)
        radii_mm = chest.airways.radii.mean(1)
        weights = compute_weights(estimate_tube_surface_fractions(radii_mm / grid_mm.min()))
        patch_type = self.mix[rng.choice(len(self.mix), p=self._compute_type_probabilities(radii_mm, weights))]
        options = {key: value for key, value in patch_type.items() if key != "fraction"}
        hu, label = simulate_patch(chest, shape, grid_mm, scanner, rng, radial=radial, **options)
        return self.sampler.resample_window(hu, scanner.spacing_mm, np.zeros(3, int), shape), label

    def _compute_type_probabilities(self, radii_mm: np.ndarray, weights: np.ndarray) -> np.ndarray:
        fractions = np.array([patch_type["fraction"] for patch_type in self.mix], float)
        ranges_mm = {index: entry["radii_mm"] for index, entry in enumerate(self.mix) if entry["radii_mm"]}
        if self.scheduled and (airway_types := list(ranges_mm)):
            mean_weights = [weights[(radii_mm >= low) & (radii_mm < high)].mean() for low, high in ranges_mm.values()]
            fractions[airway_types] *= mean_weights / np.average(mean_weights, weights=fractions[airway_types])
        return fractions / fractions.sum()
