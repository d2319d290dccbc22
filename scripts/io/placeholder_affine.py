"""Recognize the default affine that a program writes when it has lost a scan's geometry."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from ..errors import InputError

PLACEHOLDER_TEXT = "the header's geometry looks like a placeholder affine (1 mm spacing, no rotation and no origin)"
LUNG_HU = (-950, -500)
SAMPLE_STRIDE = 4
MIN_LUNG_FRACTION = 0.1  # of the largest component; smaller ones are bowel gas or sinuses
# Limits for both lungs together, between the 1st and the 99th percentile along each axis.
IMPOSSIBLE_EXTENT_MM = 360
MAX_USUAL_EXTENTS_MM = (310, 215, 320)  # width, depth and height; applied only if the origin is missing too
MIN_ADULT_WIDTH_MM, MIN_HEIGHT_RATIO = 200, 0.6  # the height is about 0.8 of the width


def is_placeholder_affine(affine: np.ndarray) -> bool:
    """Return whether the (4, 4) `affine` is the identity, apart from the order and the direction of its axes."""
    return _has_unit_spacing(affine) and not affine[:3, 3].any()


def check_placeholder_affine(hu: np.ndarray, affine: np.ndarray, path: Path) -> list[str]:
    """Check a spacing of exactly 1 mm against the size of the lungs, since a resampled scan can have that spacing too.

    Returns:
        A note for the user if the affine is a placeholder that fits the lungs.

    Raises:
        InputError: The lungs have an impossible size or shape at that spacing.
    """
    if not _has_unit_spacing(affine):
        return []
    sample = hu[::SAMPLE_STRIDE, ::SAMPLE_STRIDE, ::SAMPLE_STRIDE]
    mean_hu = ndimage.uniform_filter(sample, 3, np.float32)
    # The erosion removes the skin and the table, whose averaged values are those of lung.
    is_lung = ndimage.minimum_filter((mean_hu > LUNG_HU[0]) & (mean_hu < LUNG_HU[1]), 4)
    if not is_placeholder_affine(affine):  # with an origin, the scan may be a whole torso that was resampled to 1 mm
        is_lung = _select_enclosed_lungs(is_lung, sample, int(np.abs(affine[2, :3]).argmax()))
    if len(voxels := np.argwhere(is_lung)):
        extents_mm = SAMPLE_STRIDE * np.ptp(np.percentile(voxels @ affine[:3, :3].T, [1, 99], axis=0), axis=0)
        width_mm, depth_mm, height_mm = extents_mm
        is_flattened = width_mm > MIN_ADULT_WIDTH_MM and height_mm < MIN_HEIGHT_RATIO * width_mm
        is_unusual = is_flattened or (extents_mm > MAX_USUAL_EXTENTS_MM).any()
        if extents_mm.max() > IMPOSSIBLE_EXTENT_MM or (is_unusual and is_placeholder_affine(affine)):
            raise InputError(
                f"{path}: the header's geometry is a placeholder affine: at its spacing of 1 x 1 x 1 mm, the lungs "
                f"would be {width_mm:.0f} mm wide, {depth_mm:.0f} mm deep and {height_mm:.0f} mm high; "
                "convert the scan again with its spacing and orientation"
            )
    return [f"Check left and right and the scale: {PLACEHOLDER_TEXT}."] if is_placeholder_affine(affine) else []


def _select_enclosed_lungs(is_lung: np.ndarray, hu: np.ndarray, slice_axis: int) -> np.ndarray:
    """Return the large components of `is_lung` that tissue encloses in each slice, which excludes foam pads."""
    in_plane_structure = np.expand_dims(ndimage.generate_binary_structure(2, 1), slice_axis)
    labels, _ = ndimage.label(is_lung & ndimage.binary_fill_holes(hu >= LUNG_HU[1], in_plane_structure))
    sizes = np.bincount(labels[labels > 0], minlength=1)
    return (sizes > MIN_LUNG_FRACTION * sizes.max())[labels]


def _has_unit_spacing(affine: np.ndarray) -> bool:
    return bool(np.allclose(np.sort(np.abs(affine[:3, :3]), axis=0).T, [0, 0, 1], rtol=0, atol=1e-6))
