"""The radial profile of a disk of value 1 under a Gaussian blur, which models both airways and arteries."""

from functools import cache

import numpy as np
from scipy import special

from ..utils.interpolation import interpolate_linear

REFERENCE_SIGMA_MM = 0.85  # about that of a smooth kernel
TABLE_STEP_MM, TABLE_SIZE = 0.05, 640  # of the disk's radius and of the distance from its center, at that blur


def look_up_disks(radii_mm: np.ndarray, sample_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the profile at the reference blur, and its derivative by `radii_mm`.

    `sample_mm` must be multiples of `TABLE_STEP_MM`, so that only the radius is interpolated.
    """
    values, increments = _tabulate_disks()
    rows = np.floor(radii_mm / TABLE_STEP_MM).clip(0, TABLE_SIZE - 1)
    indices = rows.astype(int) * TABLE_SIZE + np.rint(sample_mm / TABLE_STEP_MM).astype(int)
    slopes = increments.take(indices) / TABLE_STEP_MM
    return values.take(indices) + slopes * (radii_mm - rows * TABLE_STEP_MM), slopes


def interpolate_disks(radii: np.ndarray, distances: np.ndarray, sigmas: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the profile at any blur, and its derivatives by `radii` and `distances`. All three have the same unit."""
    values, increments = _tabulate_disks()
    scales = REFERENCE_SIGMA_MM / TABLE_STEP_MM / sigmas
    rows, columns = np.broadcast_arrays(radii * scales, distances * scales)
    inner, outer = (interpolate_linear(values, np.array([rows, columns + offset])) for offset in (-0.5, 0.5))
    growth = interpolate_linear(increments, np.array([rows - 0.5, columns]))
    return (inner + outer) / 2, growth * scales, (outer - inner) * scales


@cache
def _tabulate_disks() -> tuple[np.ndarray, np.ndarray]:
    """Return the profile by radius and distance, and its increment to the next radius, which is a Rice density."""
    step = TABLE_STEP_MM / REFERENCE_SIGMA_MM
    samples = np.arange(TABLE_SIZE, dtype=np.float32) * step
    disks = samples[:, None] + step / 2
    increments = step * disks * np.exp(-((disks - samples) ** 2).clip(0, 60) / 2) * special.i0e(disks * samples)
    return increments.cumsum(0) - increments, increments
