"""Removal of porous leaks into the lung parenchyma, whose skeleton would yield many false branches."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from .lumen import Lumen
from .skeleton import Skeleton

CELL_MM, WINDOW_CELLS = 4.0, 5  # wall density is averaged over a cube of 5 cells of 4 mm per side
BOUNDARY_DENSITY_FRACTION = 0.5  # scales the density threshold at a leak's boundary, where a window is half empty
MIN_LEAK_NODE_FRACTION = 0.7  # a subtree is removed if at least this fraction of its nodes is in a leak


def remove_parenchymal_leaks(
    skeleton: Skeleton, lumen: Lumen, max_wall_density_per_mm: float
) -> tuple[Skeleton, np.ndarray, list[str]]:
    """Remove the subtrees that lie mostly where the wall density exceeds `max_wall_density_per_mm`.

    An airway that passes through such a region is kept.

    Returns:
        The pruned skeleton, a boolean mask of the `lumen.mask_voxels` that it still represents, and a list with one
        warning if a leak was found.
    """
    density = _compute_wall_density(lumen, skeleton.points)
    is_leak_core = density > max_wall_density_per_mm
    if not is_leak_core.any():
        return skeleton, np.ones(len(lumen.mask_voxels), bool), []
    core_distance_mm = KDTree(skeleton.points[is_leak_core]).query(skeleton.points)[0]
    is_leak = density > BOUNDARY_DENSITY_FRACTION * max_wall_density_per_mm
    is_leak &= core_distance_mm < CELL_MM * WINDOW_CELLS
    subtree_sizes = skeleton.sum_subtrees(np.ones(len(density)))
    is_leak_subtree = is_leak & (skeleton.sum_subtrees(is_leak) >= MIN_LEAK_NODE_FRACTION * subtree_sizes)
    is_node_kept = ~skeleton.accumulate_from_root(np.append(False, is_leak_subtree[1:]), np.logical_or)
    is_voxel_kept = is_node_kept[KDTree(skeleton.points).query(lumen.voxels_to_mm(lumen.mask_voxels), eps=0.5)[1]]
    location = ", ".join(f"{coordinate:.0f}" for coordinate in lumen.mm_to_lps(skeleton.points[density.argmax()]))
    removed_ml = (~is_voxel_kept).sum() * lumen.voxel_volume_mm3 * lumen.body_scale**3 / 1000
    note = (
        f"The mask is porous around LPS ({location}) mm, which suggests a parenchymal leak: "
        f"{removed_ml:.1f} ml was removed, and nearby branches may be false."
    )
    return skeleton.remove_subtrees(is_leak_subtree), is_voxel_kept, [note]


def _compute_wall_density(lumen: Lumen, points: np.ndarray) -> np.ndarray:
    """Return the wall area per volume, in mm² per mm³, around each of the (N, 3) `points`."""
    corner = lumen.wall_points.min(0)
    cells = ((lumen.wall_points - corner) / CELL_MM).astype(int)
    shape = cells.max(0) + 1
    face_counts = np.bincount(np.ravel_multi_index(tuple(cells.T), shape), minlength=shape.prod()).reshape(shape)
    density = ndimage.uniform_filter(face_counts * lumen.mean_spacing_mm**2 / CELL_MM**3, WINDOW_CELLS, mode="constant")
    return ndimage.map_coordinates(density, ((points - corner) / CELL_MM - 0.5).T, order=1, mode="nearest")
