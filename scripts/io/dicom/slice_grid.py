"""Derive a voxel grid from the positions of DICOM frames, and resample slices that are unevenly spaced."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import InputError
from .. import grid
from .acquisitions import MAX_STEP_RATIO, POSITION_TOLERANCE_MM
from .header import Frame

STEP_TOLERANCE = 0.2  # relative; rounded positions differ by less
MAX_POSITION_ERROR_MM = 0.5
STEP_QUANTILE = 0.1  # a resampled series has its finest spacing, but not that of a few outlying steps
MAX_CHANGE_FRACTION = 2 / 3  # of the steps; a spacing that changes more often results from two interleaved scans


@dataclass(frozen=True)
class SliceGrid:
    """The grid of a series.

    Attributes:
        slice_indices: For each frame, the index of its position among the sorted distinct positions.
        shape: The (column, row, slice) shape.
        lps_affine: The (4, 4) voxel-to-LPS matrix.
        source_indices: For each slice of the grid, its continuous index among those positions. None if the positions
            are evenly spaced, and so are the slices of the grid.
        notes: Messages for the user.
    """

    slice_indices: np.ndarray
    shape: tuple[int, ...]
    lps_affine: np.ndarray
    source_indices: np.ndarray | None
    notes: list[str]

    def resample_slices(self, hu: np.ndarray) -> np.ndarray:
        """Interpolate the sorted (column, row, slice) int16 slices linearly onto the grid, if they are not on it."""
        if self.source_indices is None:
            return hu
        resampled = np.empty(self.shape, np.int16, order="F")
        for k, source_index in enumerate(self.source_indices):
            lower_index = min(int(source_index), hu.shape[2] - 2)
            lower, upper = hu[:, :, lower_index], hu[:, :, lower_index + 1]
            resampled[:, :, k] = np.rint(lower + np.float32(source_index - lower_index) * (upper - lower))
        return resampled


def compute_slice_grid(frames: list[Frame], size: Sequence[int], source_path: Path) -> SliceGrid:
    """Compute the voxel grid of a series.

    Args:
        frames: The frames, in any order.
        size: The number of columns and rows of a frame.
        source_path: Names the series in error messages.

    Raises:
        InputError: Slices are missing, or the shape or affine is invalid.
    """
    slice_indices, sorted_frames = _sort_slices(frames)
    shape = grid.check_shape((*size, len(sorted_frames)), source_path)
    positions_mm = np.array([frame.position_mm for frame in sorted_frames])
    origin_mm, step_mm = positions_mm[0], (positions_mm[-1] - positions_mm[0]) / (shape[2] - 1)
    source_indices, notes = None, []
    # One missing slice displaces some slice by at least a third of a step; rounding errors are smaller.
    tolerance_mm = min(STEP_TOLERANCE * float(np.linalg.norm(step_mm)), MAX_POSITION_ERROR_MM)
    if np.linalg.norm(positions_mm - np.linspace(origin_mm, positions_mm[-1], shape[2]), axis=1).max() > tolerance_mm:
        direction = step_mm / np.linalg.norm(step_mm)
        offsets_mm = (positions_mm - origin_mm) @ direction
        is_collinear = np.abs(positions_mm - origin_mm - np.outer(offsets_mm, direction)).max() <= tolerance_mm
        steps_mm = np.diff(offsets_mm)
        range_text = f"{steps_mm.min():.3g} to {steps_mm.max():.3g} mm apart"
        cause = _find_gap(sorted_frames, steps_mm) if is_collinear else "ImagePositionPatient shifts within the plane"
        if cause:
            raise InputError(f"{source_path}: slices are missing or unevenly spaced ({range_text}): {cause}")
        start_mm, spacing_mm = _choose_lattice(offsets_mm)
        grid.check_spacing(np.array([spacing_mm]), source_path)
        shape = grid.check_shape((*size, round((offsets_mm[-1] - start_mm) / spacing_mm) + 1), source_path)
        source_indices = np.interp(start_mm + spacing_mm * np.arange(shape[2]), offsets_mm, np.arange(len(offsets_mm)))
        origin_mm, step_mm = origin_mm + start_mm * direction, spacing_mm * direction
        notes = [f"The slice spacing changes ({range_text}): resampled to {spacing_mm:.3g} mm."]

    lps_affine, axes = np.eye(4), frames[0].axes
    lps_affine[:3, :2] = axes.T / np.linalg.norm(axes, axis=1) * frames[0].spacing_mm
    lps_affine[:3, 2], lps_affine[:3, 3] = step_mm, origin_mm
    grid.check_affine(lps_affine, source_path)
    return SliceGrid(slice_indices, shape, lps_affine, source_indices, notes)


def _sort_slices(frames: list[Frame]) -> tuple[np.ndarray, list[Frame]]:
    """Sort by position along the normal. Returns the slice index of each frame, and one frame per slice."""
    positions_mm = np.array([frame.position_mm for frame in frames])
    order = np.argsort(positions_mm @ frames[0].normal, kind="stable")
    is_new_slice = np.r_[True, np.linalg.norm(np.diff(positions_mm[order], axis=0), axis=1) > POSITION_TOLERANCE_MM]
    slice_indices = np.empty(len(frames), int)
    slice_indices[order] = np.cumsum(is_new_slice) - 1
    return slice_indices, [frames[index] for index in order[is_new_slice]]


def _find_gap(frames: list[Frame], steps_mm: np.ndarray) -> str:
    """Return why the sorted `frames`, which are `steps_mm` apart, are not a complete series; empty if they are."""
    thicknesses_mm = np.array([frame.thickness_mm for frame in frames])
    covered_mm, padded_mm = np.maximum(thicknesses_mm[:-1], thicknesses_mm[1:]), np.pad(steps_mm, 1)
    # Without a thickness, a change of spacing differs from a gap in that the next or the previous step is as large.
    expected_mm = np.where(covered_mm > 0, covered_mm, np.maximum(padded_mm[:-2], padded_mm[2:]))
    if (ratios := steps_mm / expected_mm).max() > MAX_STEP_RATIO:
        index = ratios.argmax()
        thickness_text = f", which are {covered_mm[index]:g} mm thick" if covered_mm[index] else ""
        return f"there is a gap of {steps_mm[index]:.3g} mm between slices {index + 1} and {index + 2}{thickness_text}"
    # Overlapping slices can cover for a missing slice. Its number is then absent from the sequence.
    increments = np.abs(np.diff([frame.instance_number or 0 for frame in frames]))
    is_same_acquisition = np.diff([frame.acquisition_number or 0 for frame in frames]) == 0
    is_skipped = (increments > np.median(increments)) & (increments < 10 * np.median(increments)) & is_same_acquisition
    if (indices := np.flatnonzero(is_skipped & (steps_mm > MAX_STEP_RATIO * steps_mm.min()))).size:
        first_number, second_number = (frame.instance_number for frame in frames[indices[0] : indices[0] + 2])
        return f"InstanceNumber skips from {first_number} to {second_number}"
    change_count = np.count_nonzero(np.abs(np.diff(steps_mm)) > STEP_TOLERANCE * steps_mm[1:])
    if change_count > max(2, MAX_CHANGE_FRACTION * len(steps_mm)):
        return "the spacing alternates, so the series mixes two scans"
    return ""


def _choose_lattice(offsets_mm: np.ndarray) -> tuple[float, float]:
    """Return the first offset and the spacing of a lattice on which the most finely spaced slices lie."""
    steps_mm = np.diff(offsets_mm)
    fine_step_mm = np.quantile(steps_mm, STEP_QUANTILE, method="higher")
    is_fine = np.abs(steps_mm - fine_step_mm) <= STEP_TOLERANCE * fine_step_mm
    spacing_mm, anchor_mm = float(steps_mm[is_fine].mean()), float(offsets_mm[is_fine.argmax()])
    return anchor_mm - round(anchor_mm / spacing_mm) * spacing_mm, spacing_mm
