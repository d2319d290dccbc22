"""Sampling weights of cuboids, NaviAirway's term for training patches (section III-C).

The weight depends on t, the surface fraction: the fraction of a cuboid's airway voxels that have a background face
neighbor. It is near 1 for thin airways.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..errors import InputError, check_number
from ..utils.option_checks import check_integer, check_positive
from ..utils.sparse_voxels import find_neighbor_pairs

COARSE, FINE = "coarse", "fine"
# Table VIII: (epoch counted from 1, epoch count) -> the airways to oversample, or None for uniform sampling.
SCHEDULES: dict[str, Callable[[int, int], str | None]] = {
    "iterative": lambda epoch, epochs: COARSE if epoch % 2 or epoch == epochs else FINE,
    "coarse": lambda epoch, epochs: COARSE,
    "fine": lambda epoch, epochs: FINE,
    "coarse_then_fine": lambda epoch, epochs: COARSE if 2 * epoch <= epochs else FINE,
    "fine_then_coarse": lambda epoch, epochs: FINE if 2 * epoch <= epochs else COARSE,
    "same_frequency": lambda epoch, epochs: None,
}
SURFACE_DEPTH_VOXELS = 0.8  # thickness of a tube's layer of surface voxels, averaged over its orientations


@dataclass(frozen=True)
class SamplingSchedule:
    """Eq. 8 under one of the `SCHEDULES`.

    Attributes:
        name: a key of `SCHEDULES`.
        epochs: the number of epochs in the run.
        beta_coarse: β in epochs that oversample wide airways.
        beta_fine: β in epochs that oversample thin airways.
        delta: δ, the weight of a cuboid without airway.
    """

    name: str
    epochs: int
    beta_coarse: float
    beta_fine: float
    delta: float

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in SCHEDULES:
            raise InputError(f"schedule: {self.name!r} is not one of {', '.join(SCHEDULES)}")
        check_integer("epochs", self.epochs, 1)
        check_positive("beta_coarse", self.beta_coarse)
        check_positive("beta_fine", self.beta_fine)
        check_number("delta", self.delta, 0, 1)

    def compute_weights(self, surface_fractions: np.ndarray, epoch: int) -> np.ndarray:
        """Return the unnormalized sampling probability of each of `surface_fractions` in `epoch`, counted from 1."""
        t, oversampled_airways = surface_fractions.astype(np.float64), SCHEDULES[self.name](epoch, self.epochs)
        if oversampled_airways is None:
            return np.ones_like(t)
        if oversampled_airways == FINE:
            return np.where(t > 0, self.beta_fine * t, self.delta)
        return np.divide(1, self.beta_coarse * t, out=np.full_like(t, self.delta), where=t > 0)


def compute_surface_fractions(airway: np.ndarray, scan_shape: tuple[int, ...], patch_shape: np.ndarray) -> np.ndarray:
    """Return t for each cuboid of a lattice with a stride of half of `patch_shape`, as a 3-D float32 array.

    Args:
        airway: (n, 3) voxel indices in C order.
        scan_shape: the shape of the volume that contains them.
        patch_shape: (3,) sides of a cuboid in voxels.
    """
    pair_starts, pair_ends, _ = find_neighbor_pairs(airway, faces_only=True)
    is_surface = np.bincount(np.concatenate([pair_starts, pair_ends]), minlength=len(airway)) < 6
    cell_counts = np.maximum(-(-np.array(scan_shape) // (patch_shape // 2)), 2)
    cell_index = np.ravel_multi_index(tuple((airway // (patch_shape // 2)).T), tuple(cell_counts))

    def sum_per_cuboid(values: np.ndarray) -> np.ndarray:
        cell_sums = np.bincount(cell_index, values, cell_counts.prod()).reshape(cell_counts)
        return sliding_window_view(cell_sums, (2, 2, 2)).sum((3, 4, 5))

    return (sum_per_cuboid(is_surface) / sum_per_cuboid(np.ones(len(airway))).clip(1)).astype(np.float32)


def estimate_tube_surface_fractions(radii: np.ndarray) -> np.ndarray:
    """Return t for cylinders with the given radii in voxels."""
    return 1 - (1 - SURFACE_DEPTH_VOXELS / radii).clip(0) ** 2
