"""Conversions between voxel indices and patient coordinates.

The affine of a volume maps voxel indices to RAS millimeters, as in NIfTI and MONAI. Every reported position is in LPS
millimeters, as in DICOM.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import ArrayLike

DECIMALS = 2  # of reported millimeters and degrees
TO_LPS = {"LPS": np.ones(3), "RAS": np.array([-1.0, -1.0, 1.0])}  # axis signs, by source coordinate system


def to_lps(points_mm: np.ndarray, system: str) -> np.ndarray:
    """Convert (..., 3) points from `system`, which is `"LPS"` or `"RAS"`, to LPS."""
    return points_mm * TO_LPS[system]


def convert_affine_ras_lps(affine: np.ndarray) -> np.ndarray:
    """Convert a (4, 4) voxel-to-RAS affine to voxel-to-LPS, or the reverse."""
    return np.diag([*TO_LPS["RAS"], 1.0]) @ affine


def voxels_to_lps(voxels: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Convert (..., 3) voxel indices to LPS millimeters, given a voxel-to-RAS `affine`."""
    return apply_affine(convert_affine_ras_lps(affine), voxels)


def lps_to_voxels(points_mm: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Convert (..., 3) LPS points to continuous voxel indices, given a voxel-to-RAS `affine`."""
    return apply_affine(np.linalg.inv(convert_affine_ras_lps(affine)), points_mm)


def round_for_output(values: ArrayLike) -> Any:
    """Round millimeters or degrees to `DECIMALS` for JSON. Returns a float or nested lists, with None for NaN."""
    if isinstance(values, float) and math.isfinite(values):  # the same result, ten times faster
        return round(float(values) * 10**DECIMALS) / 10**DECIMALS
    rounded = np.round(np.asarray(values, float), DECIMALS) + 0.0  # converts -0.0 to 0.0
    return np.where(np.isnan(rounded), np.array(None), rounded).tolist()


@dataclass(frozen=True, eq=False)
class Grid:
    """The field of view of a scan or mask."""

    shape: tuple[int, ...]
    affine: np.ndarray  # (4, 4), voxel to RAS mm

    def contains(self, points_mm: np.ndarray) -> np.ndarray:
        """Return whether each of the (..., 3) LPS points lies within a voxel of the grid."""
        voxels = lps_to_voxels(points_mm, self.affine)
        return ((voxels >= -0.5) & (voxels <= np.array(self.shape) - 0.5)).all(-1)
