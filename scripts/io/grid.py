"""Validate the shape and affine of a voxel grid, and resample a sheared volume onto an orthogonal grid."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from ..errors import InputError
from .hounsfield import MAX_HU, MIN_HU

MAX_VOXELS = 2**31  # 512 x 512 x 8192, or 1024 x 1024 x 2048
MIN_SPACING_MM, MAX_SPACING_MM = 0.1, 20.0
MAX_COSINE = 1e-4  # maximum cosine between two axes of an orthogonal grid; ITK rejects a NIfTI file above this limit
SHEAR_TOLERANCE_MM = 0.2  # a shear that displaces no voxel by more than this is a rounding error in the header
INDEX_TOLERANCE = 1e-3  # voxels
SPLINE_RADIUS = 7  # voxels; beyond this radius, the weights of a cubic spline are below 1e-4


def check_shape(shape: Sequence[int], path: Path, *, allow_single_slice: bool = False) -> tuple[int, ...]:
    """Return the three spatial sizes of `shape`, which may have trailing axes of size 1.

    Raises:
        InputError: `shape` is empty, exceeds `MAX_VOXELS`, or is not one volume (or slice, if `allow_single_slice`).
    """
    shape_text = " x ".join(map(str, shape))
    if min(shape, default=0) < 1:
        raise InputError(f"{path}: is empty or has a damaged header (size {shape_text})")
    if math.prod(shape[3:]) > 1:
        raise InputError(f"{path}: is a time series or has several channels ({shape_text}), not one volume")
    spatial_shape = (*shape, 1, 1)[:3]
    if min(spatial_shape) == 1 and not allow_single_slice:
        raise InputError(f"{path}: is a single slice ({shape_text}), not a volume")
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(f"{path}: is too large ({shape_text}); the limit is {MAX_VOXELS:,} voxels")
    return spatial_shape


def check_spacing(spacing_mm: np.ndarray, path: Path) -> None:
    """Raise `InputError` unless every spacing is between `MIN_SPACING_MM` and `MAX_SPACING_MM`."""
    if not np.all((spacing_mm >= MIN_SPACING_MM) & (spacing_mm <= MAX_SPACING_MM)):
        spacing_text = " x ".join(f"{value:.3g}" for value in spacing_mm)
        raise InputError(
            f"{path}: invalid spacing of {spacing_text} mm (expected {MIN_SPACING_MM:g} to {MAX_SPACING_MM:g})"
        )


def check_affine(affine: np.ndarray, path: Path) -> None:
    """Raise `InputError` unless the (4, 4) `affine` is finite and has a valid spacing and nearly orthogonal axes."""
    if not np.isfinite(affine).all():
        raise InputError(f"{path}: its affine contains NaN or infinite values")
    check_spacing(np.linalg.norm(affine[:3, :3], axis=0), path)
    if abs(np.linalg.det(get_direction_cosines(affine))) < 0.5:  # the maximum gantry tilt of 30 degrees gives 0.87
        axes = get_direction_cosines(affine).T.round(3).tolist()
        raise InputError(f"{path}: invalid orientation; the axis directions {axes} are not orthogonal")


def get_direction_cosines(affine: np.ndarray) -> np.ndarray:
    """Return the (3, 3) direction cosines of `affine`, one unit column per voxel axis."""
    return affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)


def compute_shear_cosine(affine: np.ndarray) -> float:
    """Return the largest absolute cosine between two voxel axes, which is 0 for an orthogonal grid."""
    axes = get_direction_cosines(affine)
    return float(np.abs(axes.T @ axes - np.eye(3)).max())


def compute_max_displacement_mm(first: np.ndarray, second: np.ndarray, shape: Sequence[int]) -> float:
    """Return the maximum distance between the positions that two affines assign to a voxel of a grid of `shape`."""
    return float(np.linalg.norm((first - second) @ _get_corner_voxels(shape), axis=0).max())


def orthogonalize_scan(hu: np.ndarray, affine: np.ndarray, path: Path) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Resample a sheared scan onto an orthogonal grid that covers it. An orthogonal scan is returned unchanged.

    Args:
        hu: (i, j, k) int16 Hounsfield units.
        affine: (4, 4) voxel-to-RAS matrix.
        path: Names the scan in error messages.

    Returns:
        The volume, its affine, and a list with a note for the user if the volume was resampled.
    """
    cosine = compute_shear_cosine(affine)
    if cosine <= MAX_COSINE:
        return hu, affine, []
    # Orthogonalizing the craniocaudal axis last preserves the slice planes, so no two slices are interpolated.
    axis_order = np.argsort(np.arange(3) == np.abs(get_direction_cosines(affine)[2]).argmax(), kind="stable")
    axes, triangular_mm = np.linalg.qr(affine[:3, axis_order])
    orthogonal_affine = affine.copy()
    orthogonal_affine[:3, axis_order] = axes * np.diag(triangular_mm)
    if compute_max_displacement_mm(affine, orthogonal_affine, hu.shape) <= SHEAR_TOLERANCE_MM:
        return hu, orthogonal_affine, []

    corners = np.round(np.linalg.solve(orthogonal_affine, affine @ _get_corner_voxels(hu.shape))[:3], 2)
    min_index, max_index = np.floor(corners.min(axis=1)), np.ceil(corners.max(axis=1))
    orthogonal_affine[:3, 3] += orthogonal_affine[:3, :3] @ min_index
    shape = check_shape([int(size) for size in max_index - min_index + 1], path)
    hu = _resample_in_plane(hu, np.linalg.solve(affine, orthogonal_affine), shape, axis_order)
    tilt_degrees = math.degrees(math.asin(cosine))
    note = f"The slices are tilted by {tilt_degrees:.1f} degrees: resampled onto an orthogonal grid."
    return hu, orthogonal_affine, [note]


def _resample_in_plane(
    hu: np.ndarray, output_to_input: np.ndarray, shape: tuple[int, ...], axis_order: np.ndarray
) -> np.ndarray:
    """Resample each slice along `axis_order[-1]` with cubic splines; linear interpolation would blur thin walls."""
    resampled = np.empty(shape, np.int16, order="F")
    source, target = (volume.transpose(axis_order[::-1]) for volume in (hu, resampled))
    in_plane_rows = output_to_input[axis_order[1::-1]]
    for index, plane in enumerate(source):
        matrix, offset = (
            in_plane_rows[:, axis_order[1::-1]],
            in_plane_rows[:, 3] + index * in_plane_rows[:, axis_order[2]],
        )
        if np.abs(matrix - np.eye(2)).max() * max(shape) < INDEX_TOLERANCE:  # gantry tilt is a pure translation
            for axis, length in enumerate(target.shape[1:]):
                plane = _shift_along_axis(plane, axis, offset[axis], length)
        else:
            plane = ndimage.affine_transform(plane, matrix, offset, target.shape[1:], float, 3, "grid-constant", MIN_HU)
        target[index] = plane.round().clip(MIN_HU, MAX_HU)
    return resampled


def _shift_along_axis(plane: np.ndarray, axis: int, offset: float, length: int) -> np.ndarray:
    """Sample `axis` at `offset + arange(length)` with a cubic spline, several times faster than `affine_transform`."""
    integer_offset = math.floor(offset + INDEX_TOLERANCE)
    fraction, plane = offset - integer_offset, plane.swapaxes(0, axis)
    start = integer_offset - SPLINE_RADIUS
    padded = np.full_like(plane, MIN_HU, np.float32, shape=(length + 2 * SPLINE_RADIUS, plane.shape[1]))
    overlap = plane[max(start, 0) : start + len(padded)]
    padded[max(-start, 0) :][: len(overlap)] = overlap
    if fraction < INDEX_TOLERANCE:
        return padded[SPLINE_RADIUS:-SPLINE_RADIUS].swapaxes(0, axis)
    impulse = np.arange(2 * SPLINE_RADIUS + 1) == SPLINE_RADIUS
    weights = ndimage.shift(impulse.astype(np.float32), fraction, mode="grid-wrap")
    shifted = weights[0] * padded[:length]
    for tap, weight in enumerate(weights[1:], 1):
        shifted += weight * padded[tap : tap + length]
    return shifted.swapaxes(0, axis)


def _get_corner_voxels(shape: Sequence[int]) -> np.ndarray:
    """Return the eight corner voxels as (4, 8) homogeneous coordinates."""
    return np.array(list(itertools.product(*[(0, size - 1) for size in shape], [1])), dtype=float).T
