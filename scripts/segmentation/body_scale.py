"""Estimation of a patient's size relative to an adult's.

Every length in the segmentation's rules is in adult-equivalent millimeters: true millimeters divided by the body scale.
"""

import numpy as np
from scipy import ndimage

from ..utils.chunks import process_halves
from ..utils.sparse_voxels import find_voxels

# Dimensions of an average adult, whose relative size is 1.
ADULT_LUNG_EXTENT_MM = np.array([270.0, 200.0])  # from side to side across both lungs, and from front to back
ADULT_TRACHEA_DIAMETER_MM = 20.0
MIN_RELATIVE_SIZE = 0.15  # smaller than a premature infant
MAX_CHILD_SIZE, MIN_ADULT_SIZE = 0.66, 0.74  # between these relative sizes, the body scale rises to 1
SAMPLE_SPACING_MM = 3.0
MAX_AERATED_HU = -300  # an infant's lungs are much denser than an adult's
MIN_CHEST_WALL_MM = 5.0  # thicker than the shell of a table, or clothing
MAX_ROOM_AIR_HU = -950
MIN_LUNG_FILL_FRACTION = 0.08  # of the lungs' bounding box; airways and bowel loops fill less of theirs
MAX_ONE_SIDE_FRACTION = 0.8  # of two aerated lungs
AXIAL_CONNECTIVITY = np.zeros((3, 3, 3), bool)
AXIAL_CONNECTIVITY[1, :, 1] = AXIAL_CONNECTIVITY[1, 1, :] = True  # for (z, x, y) axes


def compute_body_scale(relative_size: float) -> float:
    """Return the body scale: `relative_size` for a child, and 1 for an adult of any size."""
    sizes = (MIN_RELATIVE_SIZE, MAX_CHILD_SIZE, MIN_ADULT_SIZE)
    return round(float(np.interp(relative_size, sizes, (*sizes[:2], 1))), 2)


def estimate_body_scale(hu: np.ndarray, spacing_mm: np.ndarray) -> float:
    """Return the body scale that the lungs of an (x, y, z) scan imply; 1 if their size is unknown."""
    return compute_body_scale(measure_lung_size(hu, spacing_mm) or 1)


def measure_lung_size(hu: np.ndarray, spacing_mm: np.ndarray) -> float | None:
    """Return the relative size of the aerated lungs in an (x, y, z) scan, or None if no chest wall encloses them.

    The larger of width and depth counts. If one lung is opacified or resected, the other is mirrored at the midline.
    """
    step = np.rint(SAMPLE_SPACING_MM / spacing_mm).astype(int).clip(1)
    voxel_mm, is_tissue = step * spacing_mm, hu[:: step[0], :: step[1], :: step[2]] > MAX_AERATED_HU
    is_lung = ~is_tissue
    is_lung &= (labels := label_enclosed_regions(is_lung)) > 0
    is_covered = is_lung.copy()
    for axis in (0, 1):
        counts = np.cumsum(is_tissue, axis, np.int16)
        is_covered &= np.minimum(counts, counts.take([-1], axis) - counts) >= MIN_CHEST_WALL_MM / voxel_mm[axis]
    is_lung &= (np.bincount(labels[is_covered], minlength=labels.max() + 1) > np.bincount(labels.ravel()) / 2)[labels]
    if not is_lung.any():
        return None
    components = ndimage.label(is_lung)[0]
    voxel_counts = np.bincount(components[is_lung])
    voxels = find_voxels((voxel_counts > voxel_counts.max() / 5)[components])
    extents = np.ptp(voxels, axis=0) + 1
    lateral = voxels[:, 0] - np.average(np.arange(len(is_tissue)), weights=(is_tissue | is_lung).sum((1, 2)))
    is_one_sided = max((lateral > 0).mean(), (lateral < 0).mean()) > MAX_ONE_SIDE_FRACTION
    width = 2 * np.abs(lateral).max() if is_one_sided else extents[0]
    relative_size = float(((width, extents[1]) * voxel_mm[:2] / ADULT_LUNG_EXTENT_MM).max())
    is_plausible = len(voxels) >= MIN_LUNG_FILL_FRACTION * extents.prod() and relative_size >= MIN_RELATIVE_SIZE
    return relative_size if is_plausible else None


def is_outside_body(hu: np.ndarray, spacing_mm: np.ndarray, voxel: np.ndarray) -> bool:
    """Return whether an axial ray from `voxel` leaves the (x, y, z) scan through room air, and no chest wall."""
    x, y, z = voxel
    rays = hu[x:, y, z], hu[x::-1, y, z], hu[x, y:, z], hu[x, y::-1, z]
    return any(
        np.count_nonzero(ray > MAX_AERATED_HU) * step_mm < MIN_CHEST_WALL_MM and np.median(ray) < MAX_ROOM_AIR_HU
        for ray, step_mm in zip(rays, spacing_mm[[0, 0, 1, 1]], strict=True)
    )


def label_enclosed_regions(mask: np.ndarray) -> np.ndarray:
    """Label the regions of each axial slice of `mask`. Those that touch the slice's border get the label 0."""
    slices = mask.transpose(2, 0, 1)  # SciPy is fastest along the last axis
    labels = np.empty(slices.shape, np.int32)

    def label_slices(rows: slice) -> int:
        return ndimage.label(np.ascontiguousarray(slices[rows]), AXIAL_CONNECTIVITY, labels[rows])

    def renumber_slices(rows: slice) -> None:
        new_labels = np.arange(max(region_counts) + 1, dtype=np.int32) + (region_counts[0] if rows.start else 0)
        new_labels[0] = new_labels[labels[rows, [0, -1]]] = new_labels[labels[rows, :, [0, -1]]] = 0
        for plane in labels[rows]:  # a slice stays in the cache
            plane[:] = new_labels.take(plane)

    region_counts = process_halves(label_slices, len(slices))
    process_halves(renumber_slices, len(slices))
    return labels.transpose(1, 2, 0)
