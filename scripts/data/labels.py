"""Reading, resampling and analyzing airway labels."""

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree

from ..errors import InputError
from ..io.masks import read_mask, reorient_to_grid
from ..io.oriented_scan import OrientedScan
from ..utils.resampling import compute_resampled_shape, resample_box
from ..utils.skeletonization import skeletonize_preserving_tubes
from ..utils.sparse_voxels import find_voxels

MIN_SUBTREE_FRACTION = 0.1  # of a label's voxels; a smaller component is an annotation artifact
RING_MM = (3, 10)  # distances from a lumen between which its surrounding tissue is sampled
MAX_LUNG_HU = -500
MIN_LUNG_FRACTION = 0.75  # of the `RING_MM` annulus, for an intrapulmonary airway; the trachea lies in soft tissue


def read_label(path: str, affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the label at `path` as a boolean array on the grid with `affine` and `shape`.

    Raises:
        InputError: if the label is unreadable or empty, or its grid differs by more than the axis order and a crop.
    """
    label = reorient_to_grid(read_mask(path), affine, shape, path)
    if not label.any():
        raise InputError(f"{path}: the label is empty")
    return label


def is_label_in_tissue(label: np.ndarray, hu: np.ndarray) -> bool:
    """Return whether most of a boolean `label` on the grid of `hu` is not air, as when it is misaligned."""
    label_hu = hu.T[label.T]  # transposed to scan in memory order
    return bool(2 * np.count_nonzero(label_hu > MAX_LUNG_HU) > label_hu.size)


def resample_label(label: np.ndarray, spacing_mm: np.ndarray, grid_mm: np.ndarray) -> np.ndarray:
    """Return a non-empty `label` resampled from `spacing_mm` to `grid_mm`. Only its bounding box is interpolated."""
    step, shape = grid_mm / spacing_mm, compute_resampled_shape(label.shape, spacing_mm, grid_mm)
    voxels = find_voxels(label)
    box_start = ((voxels.min(0) - 1) / step).astype(int).clip(0)
    box_stop = np.minimum(((voxels.max(0) + 1) / step).astype(int) + 2, shape)
    resampled = np.zeros(shape, np.uint8)
    occupancy = resample_box(torch.from_numpy(label.copy()), step, box_start, box_stop - box_start)
    resampled[tuple(map(slice, box_start, box_stop))] = occupancy >= 0.5
    return resampled


def radial_map(airway: np.ndarray, grid_mm: np.ndarray) -> np.ndarray:
    """Return Wang C. et al.'s Eq. 3-4 as float16: 1 on the centerline, 0 at the farthest airway voxel and outside."""
    radial, voxels = np.zeros(airway.shape, np.float16), find_voxels(airway)
    distance_mm = KDTree(skeletonize_preserving_tubes(voxels) * grid_mm).query(voxels * grid_mm)[0]
    radial[tuple(voxels.T)] = 1 - distance_mm / max(distance_mm.max(), 1e-6)
    return radial


def is_label_cropped(label: np.ndarray, scan: OrientedScan) -> bool:
    """Return whether a non-empty `label` on the grid of `scan` shows that the volume is a crop of the chest.

    The airway tree leaves a whole-chest volume only as the trachea: once, through the superior face, in soft tissue.
    The label is cropped if it reaches another face, or reaches the superior face as several subtrees or within lung.
    """
    label = label.astype(bool, copy=False)
    if label[[0, -1]].any() or label[:, [0, -1]].any() or label[..., 0].any():
        return True
    superior_face = label[..., -1]
    if not superior_face.any():
        return False
    components = ndimage.label(label[ndimage.find_objects(label.view(np.uint8))[0]], np.ones((3, 3, 3)))[0]
    voxel_counts = np.bincount(components[components > 0])
    crossing_counts = voxel_counts[np.unique(components[..., -1])]
    if np.count_nonzero(crossing_counts >= MIN_SUBTREE_FRACTION * voxel_counts.sum()) > 1:
        return True
    return _is_surrounded_by_lung(superior_face, scan.hu[..., -1], scan.spacing_mm[:2])


def _is_surrounded_by_lung(lumen: np.ndarray, hu: np.ndarray, spacing_mm: np.ndarray) -> bool:
    """Return whether lung surrounds the largest cross-section in the 2-D mask `lumen`."""
    sections = ndimage.label(lumen, np.ones((3, 3)))[0]
    largest_section = sections == np.bincount(sections[lumen]).argmax()
    distance_mm = ndimage.distance_transform_edt(~largest_section, sampling=spacing_mm)
    ring_hu = hu[(distance_mm > RING_MM[0]) & (distance_mm <= RING_MM[1])]
    return bool(np.count_nonzero(ring_hu < MAX_LUNG_HU) > MIN_LUNG_FRACTION * len(ring_hu))
