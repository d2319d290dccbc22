"""A coarse mask of the aerated lung around an airway tree, used to detect what the scan or the tree omits."""

from functools import cached_property

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from ..utils.morphology import add_neighbors, find_bounding_box
from ..utils.sparse_voxels import find_voxels

SAMPLE_SPACING_MM = 2.0  # at most the thickness of the diaphragm, which separates the lung from bowel gas
COARSE_SAMPLE_SPACING_MM = 4.0  # for the extent of the lungs, which a little bowel gas does not change
MAX_AERATED_HU = -400
# Tree voxels this far lateral of the tree's top are in the lung. In the neck, the tree may touch ambient air.
MIN_TRUNCATED_AREA_CM2 = 10
MIN_LATERAL_MM = 30
FACE_NAMES = (("left", "right"), ("back", "front"), ("bottom", "top"))


def map_mask_voxels(affine: np.ndarray, mask: np.ndarray, mask_affine: np.ndarray) -> np.ndarray:
    """Return the foreground of a uint8 `mask` as (n, 3) indices of the same grid in the axis order of `affine`."""
    voxels = find_voxels(mask.T.view(bool))[:, ::-1]  # fastest as booleans in memory order
    return np.rint(apply_affine(np.linalg.inv(affine) @ mask_affine, voxels)).astype(int)


class LungMask:
    """The aerated regions that contain the tree's branches, on a grid of cells of 2 x 2 x 2 samples.

    Args:
        hu: the (x, y, z) scan, with RAS axes.
        spacing_mm: the (3,) voxel size of `hu`.
        tree_voxels: (n, 3) indices into `hu`; at least one.

    Attributes:
        mask: the boolean lung cells.
    """

    def __init__(self, hu: np.ndarray, spacing_mm: np.ndarray, tree_voxels: np.ndarray) -> None:
        step = np.rint(SAMPLE_SPACING_MM / spacing_mm).astype(int).clip(1)
        samples = hu[:: step[0], :: step[1], :: step[2]].copy("K")
        self.cell_shape, self.cell_mm = 2 * step, 2 * step * spacing_mm
        is_padding = find_padding(samples)
        self.outside_fov = ~_pool_all(~is_padding[..., None])
        air = _pool_all(samples < MAX_AERATED_HU) & ~self.outside_fov

        cells = np.ravel_multi_index(tuple(map(np.floor_divide, tree_voxels.T, self.cell_shape)), air.shape, "clip")
        self._in_tree, in_branches = np.zeros((2, *air.shape), bool)
        self._in_tree.put(cells, True)
        lateral_mm = np.abs(tree_voxels[:, 0] - tree_voxels[tree_voxels[:, 2].argmax(), 0]) * spacing_mm[0]
        in_branches.put(cells[lateral_mm > MIN_LATERAL_MM], True)
        labels, label_count = ndimage.label(air & ~self._in_tree)
        is_lung = np.bincount(labels[add_neighbors(in_branches, 2)], minlength=label_count + 1) > 0
        is_lung[0] = False
        self.mask = is_lung.take(labels)

    @cached_property
    def tree_distances_mm(self) -> np.ndarray:
        """Each lung cell's distance from the tree; 0 outside the lung."""
        box, distances_mm = find_bounding_box(self.mask | self._in_tree), np.zeros(self.mask.shape, np.float32)
        distances_mm[box] = ndimage.distance_transform_edt(~self._in_tree[box], self.cell_mm) * self.mask[box]
        return distances_mm

    def find_distant_regions(self, distance_mm: float, min_fraction: float) -> list[tuple[float, np.ndarray]]:
        """Return the volume in ml and the centroid in scan voxels of each large region far from the tree.

        A region is farther than `distance_mm` from the tree, and contains at least `min_fraction` of the lung.
        """
        is_distant = self.tree_distances_mm > distance_mm
        labels = ndimage.label(is_distant)[0]
        cell_counts = np.bincount(labels[is_distant])[1:]
        return [
            (
                cell_counts[index] * self.cell_mm.prod() / 1000,
                (np.argwhere(labels == index + 1).mean(0) + 0.25) * self.cell_shape,
            )
            for index in np.flatnonzero(cell_counts >= min_fraction * np.count_nonzero(self.mask))
        ]

    def describe_truncation(self, min_area_cm2: float = MIN_TRUNCATED_AREA_CM2) -> str | None:
        """Return a clause naming each boundary of the field of view that `min_area_cm2` of lung touches, if any."""
        is_outside_fov = np.pad(np.broadcast_to(self.outside_fov, self.mask.shape), 1, constant_values=True)
        areas_cm2 = {}
        for axis, names in enumerate(FACE_NAMES):
            for name, shift in zip(names, (1, -1), strict=True):
                at_boundary = self.mask & np.roll(is_outside_fov, shift, axis)[1:-1, 1:-1, 1:-1]
                areas_cm2[name] = np.count_nonzero(at_boundary) * self.cell_mm.prod() / self.cell_mm[axis] / 100
        sides = [side for side, area_cm2 in areas_cm2.items() if area_cm2 >= min_area_cm2]
        return f"the field of view cuts off the lung at the {', '.join(sides)}" if sides else None


def sample_lung_voxels(hu: np.ndarray, spacing_mm: np.ndarray, tree_voxels: np.ndarray) -> np.ndarray:
    """Return (m, 3) fractional indices into `hu` that sample the lungs uniformly. The arguments are `LungMask`'s."""
    step = np.rint(COARSE_SAMPLE_SPACING_MM / spacing_mm).astype(int).clip(1)
    lungs = LungMask(hu[:: step[0], :: step[1], :: step[2]], step * spacing_mm, tree_voxels // step)
    return (np.argwhere(lungs.mask) + 0.25) * lungs.cell_shape * step


def find_padding(hu: np.ndarray) -> np.ndarray:
    """Return the (x, y) mask of the padding outside the circular field of view of the (x, y, z) scan `hu`.

    Padding is constant across slices, whereas scanned voxels have noise.
    """
    return (np.ptp(hu, axis=2) == 0) & (hu[..., 0] < MAX_AERATED_HU)


def _pool_all(samples: np.ndarray) -> np.ndarray:
    """Downsample a boolean volume by 2 with a logical AND."""
    for axis in (2, 1, 0):
        rows = samples.swapaxes(0, axis)
        pooled = rows[::2].copy("K")
        pooled[: len(rows) // 2] &= rows[1::2]
        samples = pooled.swapaxes(0, axis)
    return np.ascontiguousarray(samples)
