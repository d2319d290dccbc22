"""The airway probability map that an inferer produces."""

from dataclasses import dataclass

import numpy as np
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from ..errors import InputError
from ..utils.coordinates import Grid


@dataclass(frozen=True, eq=False, repr=False)
class ProbabilityMap:
    """A box of airway probabilities. The probability outside the box is 0.

    Attributes:
        values: (x, y, z) float32 from 0 to 1, with RAS axes.
        affine: (4, 4) map from the indices of `values` to RAS mm.
    """

    values: np.ndarray
    affine: np.ndarray

    @classmethod
    def from_any_orientation(cls, values: np.ndarray, affine: np.ndarray) -> "ProbabilityMap":
        """Return `values` with its axes permuted and flipped to RAS."""
        orientation = io_orientation(affine)
        return cls(
            np.ascontiguousarray(apply_orientation(values, orientation)),
            affine @ inv_ornt_aff(orientation, values.shape),
        )

    @property
    def spacing_mm(self) -> np.ndarray:
        """The (3,) voxel size."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def compute_index_transform(self, affine: np.ndarray) -> np.ndarray:
        """Return the (4, 4) map from this map's indices to those of the grid with `affine`.

        Raises:
            InputError: if the axes of the two grids are not parallel.
        """
        transform = np.linalg.inv(affine) @ self.affine
        magnitudes = np.sort(np.abs(transform[:3, :3]), axis=1)
        if (magnitudes[:, 1] > 1e-3 * magnitudes[:, 2]).any():
            raise InputError("preprocessing: must not rotate the scan; it may flip, permute, crop and rescale its axes")
        return transform

    def resample_to(self, grid: Grid) -> np.ndarray:
        """Return the float32 probability on `grid`, interpolated trilinearly."""
        transform = self.compute_index_transform(grid.affine)
        source_axes = np.abs(transform[:3, :3]).argmax(1)
        values, box = self.values.transpose(source_axes), []
        for axis, source_axis in enumerate(source_axes):
            scale, last_index = transform[axis, source_axis], values.shape[axis] - 1
            positions = (np.arange(grid.shape[axis]) - transform[axis, 3]) / scale
            # Resampling may end up to a voxel short of the scan's edge, so the outermost values extend that far.
            inside_indices = np.flatnonzero((positions > -1) & (positions < last_index + 1))
            box.append(slice(inside_indices[0], inside_indices[-1] + 1) if len(inside_indices) else slice(0))
            values = _interpolate_axis(values, axis, positions[inside_indices].clip(0, last_index))
        resampled = np.zeros(grid.shape, np.float32, order="F")  # NIfTI's memory order
        resampled[tuple(box)] = values.clip(0, 1, out=values)
        return resampled


def _interpolate_axis(values: np.ndarray, axis: int, positions: np.ndarray) -> np.ndarray:
    lower_indices = positions.astype(int)
    weights = np.expand_dims(
        (positions - lower_indices).astype(np.float32), [other for other in range(3) if other != axis]
    )
    interpolated, upper_values = values.take(lower_indices, axis), values.take(lower_indices + 1, axis, mode="clip")
    upper_values -= interpolated
    upper_values *= weights
    interpolated += upper_values
    return interpolated
