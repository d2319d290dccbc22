"""The masks of the lungs and of their vessels, on the scan's native grid."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation, ornt_transform

from ..constants import OUTPUT_FILES
from ..errors import InputError
from ..io.nifti_writer import save_nifti
from ..segmentation.lung_segmentation import Lungs
from ..segmentation.vessels import segment_vessels

SCAN_MASKS = ("lungs", "vessels")  # values of the `outputs` option


def compute_scan_mask(output: str, lungs: Lungs | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 voxels and the affine of one of `SCAN_MASKS`, or raise `InputError` if `lungs` is None."""
    if lungs is None:
        raise InputError(f"outputs: {output} needs the mask's scan; give ct")
    scan, mask = lungs.scan, lungs.mask
    if output == "vessels":
        mask = segment_vessels(scan, mask, lungs.airway_voxels).mask
    affine = scan.native_grid.affine
    to_native = ornt_transform(io_orientation(scan.affine), io_orientation(affine))
    return apply_orientation(mask, to_native).view(np.uint8), affine


def write_scan_masks(lungs: Lungs | None, outputs: Collection[str], directory: Path) -> None:
    """Write the `outputs` that are in `SCAN_MASKS`."""
    for output in SCAN_MASKS:
        if output in outputs:
            save_nifti(*compute_scan_mask(output, lungs), directory / OUTPUT_FILES[output][0])
