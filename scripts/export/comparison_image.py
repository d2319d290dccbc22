"""An image of a prediction's detected, missed and false-positive branches, in a frontal and a lateral projection."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import KDTree

from ..metrics.airway import PreparedAirway
from ..utils.components import isin_sorted
from ..utils.groups import argmin_by_group
from ..utils.sparse_voxels import decode_voxels
from .projections import ANTERIOR_AXIS, PROJECTIONS, SUPERIOR_AXIS, Projection

LEGEND_COLORS = {  # based on Okabe and Ito's colorblind-safe palette
    "found": (86, 180, 233),
    "missed": (240, 90, 20),
    "extra": (240, 228, 66),
    "detached, not scored": (150, 150, 150),
}
DETECTED_COLOR, MISSED_COLOR, FALSE_POSITIVE_COLOR, DETACHED_COLOR = LEGEND_COLORS.values()
PANEL_PIXELS, MARGIN_PIXELS, MIN_WIDTH_PIXELS, LINE_HEIGHT_PIXELS = 720, 30, 760, 28
FONT_SIZE = 17
MIN_BRIGHTNESS = 0.55  # at the maximum depth


def draw_comparison(prediction: PreparedAirway, reference: PreparedAirway, caption_lines: list[str]) -> Image.Image:
    """Return an RGB image with the caption, a legend and one panel per projection.

    The reference is drawn last, so that a leak in the prediction cannot occlude it.
    """
    spacing_mm = np.linalg.norm(reference.axes_mm, axis=0)
    detached_voxels = decode_voxels(np.concatenate([prediction.detached_keys, reference.detached_keys]))
    is_true_positive = isin_sorted(prediction.component_keys, reference.component_keys)
    false_positive_voxels = decode_voxels(prediction.component_keys[~is_true_positive])
    reference_voxels = decode_voxels(reference.component_keys)
    layers = [voxels for voxels in (detached_voxels, false_positive_voxels, reference_voxels) if len(voxels)]
    box_start = np.min([voxels.min(0) for voxels in layers], 0)
    shape = np.max([voxels.max(0) for voxels in layers], 0) - box_start + 1
    size_pixels = shape * spacing_mm / (shape * spacing_mm).max() * PANEL_PIXELS

    panels = []
    for projection in PROJECTIONS:
        image_axes = [projection.horizontal_axis, SUPERIOR_AXIS]
        rgb = np.zeros((*shape[image_axes], 3), np.uint8)
        for voxels, color in (detached_voxels, DETACHED_COLOR), (false_positive_voxels, FALSE_POSITIVE_COLOR):
            visible_voxels, brightness = _find_visible_voxels(voxels - box_start, shape, projection)
            rgb[tuple(visible_voxels[:, image_axes].T)] = brightness * color
        visible_voxels, brightness = _find_visible_voxels(reference_voxels - box_start, shape, projection)
        pixels = tuple(visible_voxels[:, image_axes].T)
        silhouette = np.zeros(rgb.shape[:2], bool)
        silhouette[pixels] = True
        # Clear a one-pixel border, so that a lumen one voxel too wide does not look like a false-positive branch.
        rgb[ndimage.binary_dilation(silhouette, np.ones((3, 3)))] = 0
        rgb[pixels] = brightness * _compute_detection_colors(visible_voxels + box_start, prediction, reference)
        width, height = np.ceil(size_pixels[image_axes])
        panel = Image.fromarray(rgb[::-1, ::-1].swapaxes(0, 1))
        panels.append(panel.resize((int(width), int(height)), Image.Resampling.BOX))
    return _compose_image(panels, caption_lines)


def _compute_detection_colors(voxels: np.ndarray, prediction: PreparedAirway, reference: PreparedAirway) -> np.ndarray:
    """Return (N, 3) colors for (N, 3) reference voxels: detected or missed.

    A voxel takes the state of the centerline point whose lumen is nearest, so that the image agrees with `td`.
    """
    centerline_keys, radii_mm = reference.centerline.edge_keys.ravel(), reference.centerline.radii_mm.ravel()
    is_detected, voxels_to_mm = isin_sorted(centerline_keys, prediction.component_keys), reference.axes_mm.T

    def compute_lumen_distances_mm(is_selected: np.ndarray) -> np.ndarray:
        kd_tree = KDTree(decode_voxels(centerline_keys[is_selected]) @ voxels_to_mm)
        distances_mm, indices = kd_tree.query(voxels @ voxels_to_mm)
        # An empty KDTree returns index 0 and an infinite distance, so one radius is appended.
        return distances_mm - np.append(radii_mm[is_selected], 0)[indices]

    is_nearer_detected = compute_lumen_distances_mm(is_detected) <= compute_lumen_distances_mm(~is_detected)
    return np.where(is_nearer_detected[:, None], DETECTED_COLOR, MISSED_COLOR)


def _find_visible_voxels(
    voxels: np.ndarray, shape: np.ndarray, projection: Projection
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 3) voxels that are nearest to the viewer in their pixel, and their (N, 1) brightness."""
    if not len(voxels):
        return voxels, np.zeros((0, 1))
    depth = voxels[:, projection.depth_axis] / shape[projection.depth_axis]
    if projection.depth_axis == ANTERIOR_AXIS:  # the frontal viewer is at high y, the lateral one at low x
        depth = 1 - depth
    pixel_indices = voxels[:, projection.horizontal_axis] * shape[SUPERIOR_AXIS] + voxels[:, SUPERIOR_AXIS]
    nearest_rows = argmin_by_group(pixel_indices, depth)
    return voxels[nearest_rows], 1 - (1 - MIN_BRIGHTNESS) * depth[nearest_rows, None]


def _compose_image(panels: list[Image.Image], caption_lines: list[str]) -> Image.Image:
    """Lay out the caption, the legend and the panels from top to bottom."""
    panel_top = LINE_HEIGHT_PIXELS * (len(caption_lines) + 2)
    width = max(sum(panel.width + 2 * MARGIN_PIXELS for panel in panels), MIN_WIDTH_PIXELS)
    image = Image.new("RGB", (width, panel_top + panels[0].height + MARGIN_PIXELS))
    draw = ImageDraw.Draw(image)
    for index, line in enumerate(caption_lines):
        draw.text((8, 8 + index * LINE_HEIGHT_PIXELS), line.encode(errors="replace").decode(), font_size=FONT_SIZE)
    x, y = 8, 8 + len(caption_lines) * LINE_HEIGHT_PIXELS
    for label, color in LEGEND_COLORS.items():
        draw.rectangle((x, y + 3, x + 14, y + 17), color)
        draw.text((x + 20, y), label, font_size=FONT_SIZE)
        x += 45 + int(draw.textlength(label, font_size=FONT_SIZE))
    x = MARGIN_PIXELS
    for panel, projection in zip(panels, PROJECTIONS, strict=True):
        image.paste(panel, (x, panel_top))
        draw.text((x - 16, panel_top), projection.left_label, font_size=FONT_SIZE)
        draw.text((x + panel.width + 4, panel_top), projection.right_label, font_size=FONT_SIZE)
        x += panel.width + 2 * MARGIN_PIXELS
    return image
