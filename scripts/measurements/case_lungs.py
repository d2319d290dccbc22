"""The volume and the low-attenuation fraction of the lungs."""

from typing import Any

import numpy as np
from scipy import ndimage

from ..io.oriented_scan import OrientedScan
from ..segmentation.lung_segmentation import Lungs
from ..segmentation.lungs import LungMask

LungFigures = tuple[dict[str, Any], list[tuple[str, str]]]  # the values, and each caution's kind and message

LUNG_COLUMNS = ("lung_volume_ml", "laa950_percent")
LOW_ATTENUATION_HU = -950
MIN_EMPHYSEMA_PERCENT, SMOOTHED_SLICE_STEP = 5, 8
SLAB_SLICE_COUNT = 4 * SMOOTHED_SLICE_STEP


def _find_lung_defect(scan: OrientedScan, airway_voxels: np.ndarray, body_scale: float) -> tuple[str, str] | None:
    """Return the kind and the text of a caution if the scan does not show the whole lungs."""
    lungs = LungMask(scan.hu, scan.spacing_mm / body_scale, airway_voxels)
    if not lungs.mask.any():
        return "no_lungs", "the tree reaches no aerated lung"
    return ("lung_cut_off", message) if (message := lungs.describe_truncation()) else None


def measure_lungs(lungs: Lungs, body_scale: float) -> LungFigures:
    """Return the `LUNG_COLUMNS`, which exclude the airways, and the cautions about them."""
    scan = lungs.scan
    if defect := _find_lung_defect(scan, lungs.airway_voxels, body_scale):
        kind, cause = defect
        message = f"no value for {', '.join(LUNG_COLUMNS)} and airway_lung_ratio: {cause}"
        return dict.fromkeys(LUNG_COLUMNS), [(kind, message)]
    voxel_count, low_count, sampled_slices = 0, 0, []
    for start in range(0, scan.hu.shape[2], SLAB_SLICE_COUNT):  # a mask of the whole scan would raise the peak memory
        box = np.s_[:, :, start : start + SLAB_SLICE_COUNT]
        mask = lungs.compute_mask(box)
        in_slab = lungs.airway_voxels[:, 2] // SLAB_SLICE_COUNT == start // SLAB_SLICE_COUNT
        mask[tuple((lungs.airway_voxels[in_slab] - (0, 0, start)).T)] = False
        voxel_count += np.count_nonzero(mask)
        low_count += np.count_nonzero(mask & (scan.hu[box] < LOW_ATTENUATION_HU))
        sampled_slices += [(start + k, mask[..., k].copy("K")) for k in range(0, mask.shape[2], SMOOTHED_SLICE_STEP)]
    laa_percent, cautions = 100 * low_count / max(voxel_count, 1), []
    if laa_percent >= MIN_EMPHYSEMA_PERCENT:
        smoothed_hu = [ndimage.uniform_filter(scan.hu[..., k], 3, np.float32)[mask] for k, mask in sampled_slices]
        smoothed_percent = 100 * np.mean(np.concatenate(smoothed_hu) < LOW_ATTENUATION_HU)
        if smoothed_percent < laa_percent / 2:
            change = f"smoothing over 3 x 3 pixels lowers it from {laa_percent:.1f} to {smoothed_percent:.1f}"
            cautions.append(("noisy_laa950", f"laa950_percent may be noise rather than emphysema: {change}"))
    volume_ml = voxel_count * float(scan.spacing_mm.prod()) / 1000
    return dict(zip(LUNG_COLUMNS, (volume_ml, laa_percent), strict=True)), cautions
