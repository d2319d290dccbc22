"""`preview.png`: a frontal and a lateral projection of the mask over the CT's mean intensity projection."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from ..io.gap_comments import BridgedGap
from ..io.oriented_scan import OrientedScan
from ..utils.coordinates import lps_to_voxels
from .projections import ANTERIOR_AXIS, PROJECTIONS, SUPERIOR_AXIS, Projection

PIXEL_SIZE_MM = 0.45
MARGIN_MM = 25
FAR_COLOR, NEAR_COLOR, GAP_COLOR = (10, 95, 150), (150, 245, 255), (255, 150, 30)


def draw_preview(scan: OrientedScan, voxels: np.ndarray, gaps: Sequence[BridgedGap]) -> Image.Image:
    """Draw the mask over the CT, shaded by depth, with a circle around each bridged gap.

    Args:
        scan: The CT.
        voxels: The (N, 3) indices into `scan.hu` of the non-empty mask.
        gaps: The `bridged_gaps` of `airway.json`. Each has `points` in LPS mm.

    Returns:
        An RGB image with the two projections side by side.
    """
    spacing_mm = scan.spacing_mm
    gap_centers_lps = np.array([np.mean(gap["points"], 0) for gap in gaps]).reshape(-1, 3)
    gap_voxels = lps_to_voxels(gap_centers_lps, scan.affine)
    margin = (MARGIN_MM / spacing_mm).astype(int)
    box_start, box_stop = (voxels.min(0) - margin).clip(0), voxels.max(0) + margin
    hu = scan.hu[tuple(map(slice, box_start, box_stop))]
    frontal, lateral = (
        _draw_panel(hu, spacing_mm, voxels - box_start, gap_voxels - box_start, projection)
        for projection in PROJECTIONS
    )
    preview = Image.new("RGB", (frontal.width + lateral.width, frontal.height))
    preview.paste(frontal)
    preview.paste(lateral, (frontal.width, 0))
    return preview


def _draw_panel(
    hu: np.ndarray, spacing_mm: np.ndarray, mask_voxels: np.ndarray, gap_voxels: np.ndarray, projection: Projection
) -> Image.Image:
    """Draw one projection. `mask_voxels` and `gap_voxels` are (N, 3) indices into `hu`."""
    depth_axis, image_axes = projection.depth_axis, [projection.horizontal_axis, SUPERIOR_AXIS]
    mean_hu = np.moveaxis(hu, depth_axis, 0)[::4].mean(0)
    rgb = np.repeat(np.interp(mean_hu, (-1000, 300), (0, 130))[..., None], 3, 2)
    proximity = np.full(mean_hu.shape, -1.0)  # 1 at the viewer, 0 at the far side, -1 outside the mask
    depth = mask_voxels[:, depth_axis] / hu.shape[depth_axis]
    pixels = mask_voxels[:, projection.horizontal_axis], mask_voxels[:, SUPERIOR_AXIS]
    np.maximum.at(proximity, pixels, depth if depth_axis == ANTERIOR_AXIS else 1 - depth)
    near_weight = proximity[proximity >= 0][:, None]
    rgb[proximity >= 0] = near_weight * NEAR_COLOR + (1 - near_weight) * FAR_COLOR
    size = np.array(mean_hu.shape) * spacing_mm[image_axes] / PIXEL_SIZE_MM
    panel = Image.fromarray(rgb.astype(np.uint8)[::-1, ::-1].swapaxes(0, 1))
    panel = panel.resize((int(size[0]), int(size[1])), Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(panel)
    for x, y in size - (gap_voxels[:, image_axes] + 0.5) * spacing_mm[image_axes] / PIXEL_SIZE_MM:
        draw.ellipse((x - 4, y - 4, x + 4, y + 4), outline=GAP_COLOR)
    draw.text((8, 6), projection.left_label, font_size=18)
    draw.text((panel.width - 20, 6), projection.right_label, font_size=18)
    return panel
