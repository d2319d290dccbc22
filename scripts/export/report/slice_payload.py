"""The report's payload for the CT: axial JPEG slices in a lung window, and the mask on the same slices.

Its keys are a stored format: see `page.py`.
"""

import io
from itertools import product
from typing import Any

import numpy as np
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation
from PIL import Image

from ...io.masks import Mask, reorient_to_grid
from ...io.scan import Scan
from ...utils.coordinates import convert_affine_ras_lps, lps_to_voxels
from .encoding import encode_base64, encode_integers, measure_json_bytes

WINDOW_HU = (-1350, 150)
MARGIN_MM = np.array([40, 40, 30])  # targets may lie in the lung beyond the tree
MIN_BOX_MM = np.array([300, 220, 280])  # about the size of adult lungs, which an incomplete tree does not span
MIN_SPACING_MM = 0.6
SAMPLE_SLICE_COUNT = 6  # encoded to estimate the size of all slices
# (JPEG quality, minimum slice spacing in mm, minimum pixel size in mm), from best to worst.
QUALITY_LEVELS = [
    *((quality, MIN_SPACING_MM, MIN_SPACING_MM) for quality in (80, 65, 50, 40)),
    *((quality, 1.2, MIN_SPACING_MM) for quality in (60, 45, 35)),
    *((45, 1.5 * pixel_mm, pixel_mm) for pixel_mm in (0.9, 1.2, 1.6, 2.2, 3, 5, 10, 20)),
]


def build_slice_payload(scan: Scan, mask: Mask, points_mm: np.ndarray, max_bytes: int) -> dict[str, Any]:
    """Crop the scan and the mask around `points_mm`, and encode them at the best quality level that fits.

    Args:
        scan: The CT, in any axis order. It is reoriented to the axes nearest to LPS, and not resampled.
        mask: The airway mask on the grid of `scan`, in any axis order.
        points_mm: The (N, 3) LPS points that the crop must contain.
        max_bytes: The size limit of the payload.

    Returns:
        The crop's `shape` and `voxel_to_lps` matrix, the slice `step`, `window_hu`, the run-length encoded mask as
        `mask_edges` and the Base64 JPEG slices as `pictures`. If no level fits, only the message `missing`.
    """
    orientation = io_orientation(convert_affine_ras_lps(scan.affine))
    affine = scan.affine @ inv_ornt_aff(orientation, scan.hu.shape)
    hu = apply_orientation(scan.hu, orientation)
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    voxel_coordinates = lps_to_voxels(points_mm, affine)
    margin = np.maximum(MARGIN_MM / spacing_mm, (MIN_BOX_MM / spacing_mm - np.ptp(voxel_coordinates, axis=0)) / 2)
    box_start = (voxel_coordinates.min(0) - margin).clip(0, np.array(hu.shape) - 1).astype(int)
    box = tuple(map(slice, box_start, np.maximum(voxel_coordinates.max(0) + margin, box_start).astype(int) + 1))
    mask_slices, hu_slices = reorient_to_grid(mask, affine, hu.shape, "the report")[box].T, hu[box].T
    affine[:3, 3] += affine[:3, :3] @ box_start

    # Huffman optimization saves a few percent without loss but doubles the time, so each level first tries without it.
    for (quality, min_slice_spacing_mm, min_pixel_mm), optimize in product(QUALITY_LEVELS, (False, True)):
        step = int(np.ceil(min_slice_spacing_mm / spacing_mm[2] - 1e-3))
        size = np.ceil(hu_slices.shape[:0:-1] * np.minimum(spacing_mm[:2] / min_pixel_mm, 1)).astype(int).tolist()
        selected_slices = hu_slices[::step]
        sample_step = max(len(selected_slices) // SAMPLE_SLICE_COUNT, 1)
        sample_jpegs = [_encode_jpeg(hu_slice, size, quality, optimize) for hu_slice in selected_slices[::sample_step]]
        if measure_json_bytes(sample_jpegs) / len(sample_jpegs) * len(selected_slices) > 0.95 * max_bytes:
            continue
        payload = {
            "shape": mask_slices[::step].shape[::-1],
            "voxel_to_lps": (convert_affine_ras_lps(affine) * (1, 1, step, 1)).tolist(),
            "step": step,
            "window_hu": WINDOW_HU,
            "mask_edges": encode_integers(_find_run_boundaries(mask_slices[::step])),
            "pictures": [_encode_jpeg(hu_slice, size, quality, optimize) for hu_slice in selected_slices],
        }
        if measure_json_bytes(payload) <= max_bytes:
            return payload
    return {"missing": "The CT slices are omitted, because they exceed the report's size limit."}


def contains_points(payload: dict[str, Any], points_mm: np.ndarray) -> bool:
    """Return whether a result of `build_slice_payload` has slices, and they contain the (N, 3) LPS `points_mm`."""
    if "missing" in payload:
        return False
    indices = lps_to_voxels(points_mm, convert_affine_ras_lps(np.array(payload["voxel_to_lps"])))
    return bool(((indices >= 0) & (indices <= np.array(payload["shape"]) - 1)).all())


def _encode_jpeg(hu_slice: np.ndarray, size: list[int], quality: int, optimize: bool) -> str:
    """Window a slice, resize it to `size` (width, height) and return it as a Base64 JPEG."""
    min_hu, max_hu = WINDOW_HU
    gray = (hu_slice.clip(min_hu, max_hu) - np.float32(min_hu)) * np.float32(255 / (max_hu - min_hu))
    image = Image.fromarray(gray.astype(np.uint8)).resize((size[0], size[1]), Image.Resampling.HAMMING)
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality, optimize=optimize)
    return encode_base64(buffer.getvalue())


def _find_run_boundaries(mask_slices: np.ndarray) -> np.ndarray:
    """Return the alternating start and stop flat indices of the foreground runs in (slices, rows, columns)."""
    return np.concatenate(
        [
            index * mask_slice.size + np.flatnonzero(np.diff(mask_slice.ravel(), prepend=False, append=False))
            for index, mask_slice in enumerate(mask_slices)
        ]
    )
