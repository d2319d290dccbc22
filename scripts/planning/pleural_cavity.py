"""The parts of the pleural cavities that the lung mask omits: a collapsed lobe, a large mass or an effusion.

They have the density of the chest wall, the heart and the liver, so they are recognized by their position: within the
outline of the lungs and of their mirror image, beside the mediastinum and above the diaphragm. Lengths are
adult-equivalent millimeters, and the axes are RAS.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from ..segmentation.lung_segmentation import Lungs
from ..segmentation.lungs import MAX_AERATED_HU, MIN_LATERAL_MM
from ..utils.coordinates import lps_to_voxels
from ..utils.morphology import add_neighbors, dilate_mask, find_bounding_box
from ..utils.sparse_voxels import rasterize_voxels

# For the left and the right side: the mediastinum's extent from the midline, and its gain per millimeter below the
# carina, which encloses a large heart.
MEDIASTINUM_MM, HEART_SLOPES = (42, 28), (1.0, 0.6)
POSTERIOR_FRACTION = 0.35  # of the chest's depth, which is behind the heart
DOME_WIDTH_FRACTIONS, DOME_DEPTH_FRACTIONS = (0.5, 0.8), (0.35, 0.55)  # of the half-width and depth of the chest
ANTERIOR_RECESS_MM, DOME_ASYMMETRY_MM = 30, 15  # by which a dome is above its lung's anterior edge, and the other dome
BRONCHUS_MARGIN_MM = 12.0  # the tissue this near to a lobar or smaller bronchus is lung
TISSUE_RANGE_HU, MAX_WALL_FRACTION = (-30, 200), 0.15  # fat and bone are outside this range
# A region's core is this deep in it. The muscles that an error of the mirror image encloses are thinner or smaller.
MIN_RADIUS_MM, MIN_CORE_MM3 = 8.0, 8000


def is_in_opaque_cavity(lungs: Lungs, carina_mm: np.ndarray, point_mm: np.ndarray) -> bool:
    """Return whether an LPS point is in a pleural cavity, in tissue that the lung mask omits."""
    carina, point = (lps_to_voxels(np.array([carina_mm, point_mm]), lungs.scan.affine) + 0.5) / lungs.cells.shape
    cavity = find_opaque_cavity(lungs, carina)
    return bool(cavity[tuple(point.astype(int).clip(0, np.array(cavity.shape) - 1))])


def find_opaque_cavity(lungs: Lungs, carina: np.ndarray) -> np.ndarray:
    """Return the mask of the `lungs.cells` in such tissue, given the (3,) position of the carina in cells."""
    hu, cell_mm, aerated = lungs.cells.hu, lungs.cells.size_mm, lungs.cells.occupancy > 0.5
    if not aerated.any():
        return aerated
    x = np.arange(len(hu))[:, None, None]
    bronchi = rasterize_voxels(lungs.airway_voxels // lungs.cells.shape, hu.shape)
    bronchi &= np.abs(x - carina[0]) * cell_mm[0] > MIN_LATERAL_MM
    lung = aerated | dilate_mask(bronchi & ~aerated, cell_mm, BRONCHUS_MARGIN_MM)
    midline = _find_midline(aerated, carina[0])
    mirrored = np.pad(aerated, ((1, 1), (0, 0), (0, 0))).take(round(2 * midline) + 1 - x.ravel(), 0, mode="clip")
    is_inside = _accumulate_mask(lung | mirrored, 0, 1) & _accumulate_mask(lung | mirrored, 0, -1)
    heights_mm = (np.arange(hu.shape[2]) - carina[2]) * cell_mm[2]
    is_inside &= _find_hemithoraces(lung, (x - midline) * cell_mm[0], heights_mm)

    is_air = hu < MAX_AERATED_HU
    is_wall = ~_is_between(hu, TISSUE_RANGE_HU) & ~add_neighbors(is_air | aerated)
    wall_fractions = ndimage.uniform_filter(is_wall, np.rint(2 * MIN_RADIUS_MM / cell_mm).astype(int) | 1, np.float32)
    is_uniform = wall_fractions < MAX_WALL_FRACTION
    cores = ~dilate_mask(aerated | ~is_inside, cell_mm, MIN_RADIUS_MM) & is_uniform & ~is_air
    labels = ndimage.label(cores)[0]
    cores &= (np.bincount(labels.ravel()) * cell_mm.prod() >= MIN_CORE_MM3)[labels]
    return dilate_mask(cores, cell_mm, 2 * MIN_RADIUS_MM) & is_inside & (is_uniform | ~is_wall)


def _find_hemithoraces(lung: np.ndarray, offsets_mm: np.ndarray, heights_mm: np.ndarray) -> np.ndarray:
    """Return the cells that are beside the mediastinum and above the diaphragm.

    Args:
        lung: the cells that are known to be lung.
        offsets_mm: (x, 1, 1) positions to the right of the midline.
        heights_mm: (z,) positions above the carina.
    """
    x_span, y_span, _ = find_bounding_box(lung)
    depths = (np.arange(lung.shape[1])[:, None] - y_span.start) / (y_span.stop - y_span.start)
    widths = offsets_mm / np.abs(offsets_mm[x_span]).max()
    is_above_lung = _accumulate_mask(lung, 2, 1)
    floors_mm = heights_mm[is_above_lung.argmax(2, keepdims=True)].clip(max=0) * is_above_lung[..., -1:]
    bands = [_is_between(sign * widths, DOME_WIDTH_FRACTIONS) for sign in (-1, 1)]
    domes_mm = [floors_mm[band & _is_between(depths, DOME_DEPTH_FRACTIONS)].max(initial=-np.inf) for band in bands]
    is_cavity = np.zeros_like(lung)
    for side, sign in enumerate((-1, 1)):
        lateral_mm = sign * offsets_mm
        is_beside_heart = _accumulate_mask(lung & (lateral_mm > 0), 0, sign) | (depths < POSTERIOR_FRACTION)
        is_beside_heart |= lateral_mm > MEDIASTINUM_MM[side] - HEART_SLOPES[side] * heights_mm.clip(max=0)
        # An opaque lower lobe raises the lung's floor like a high diaphragm, but not its anterior edge.
        anterior_mm = floors_mm[bands[side] & (depths > DOME_DEPTH_FRACTIONS[1])].min(initial=0)
        posterior_mm = max(anterior_mm + ANTERIOR_RECESS_MM, domes_mm[1 - side] + DOME_ASYMMETRY_MM)
        is_high = (heights_mm > domes_mm[side]) | (heights_mm > posterior_mm) & (depths < DOME_DEPTH_FRACTIONS[1])
        is_cavity |= (lateral_mm > MEDIASTINUM_MM[side]) & is_beside_heart & (is_above_lung | is_high)
    return is_cavity


def _find_midline(aerated: np.ndarray, carina_x: float) -> float:
    """Return the x halfway between the lungs' lateral edges, which a collapse displaces less than `carina_x`."""
    rows = aerated.any(1)
    left, right = rows.argmax(0), len(rows) - 1 - rows[::-1].argmax(0)
    has_both = rows.any(0) & (np.minimum(carina_x - left, right - carina_x) > (right - left) / 3)
    return float(np.median((left + right)[has_both]) / 2) if has_both.any() else carina_x


def _accumulate_mask(mask: np.ndarray, axis: int, step: int) -> np.ndarray:
    """Return the cells at or beyond a cell of `mask` along `axis`, in the direction `step`, which is 1 or -1."""
    direction = (*[slice(None)] * axis, slice(None, None, step))
    return np.logical_or.accumulate(mask[direction], axis)[direction]


def _is_between(values: np.ndarray, bounds: Sequence[Any]) -> np.ndarray:
    return (values > bounds[0]) & (values < bounds[1])
