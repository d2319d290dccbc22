"""Assignment of each mask voxel to a branch of the tree."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
from scipy.sparse.csgraph import dijkstra

from ..io.masks import Mask
from ..utils.components import encode_mask, isin_sorted
from ..utils.coordinates import lps_to_voxels, voxels_to_lps
from ..utils.skeletonization import NEIGHBOR_OFFSETS
from ..utils.sparse_voxels import STRIDES, build_graph, decode_voxels, encode_voxels, find_neighbor_pairs, sort_unique
from .tree import Branch, Tree


@dataclass(frozen=True, eq=False)
class VoxelAssignment:
    """The branch of each of the N voxels that are connected to the tree.

    These include the few background voxels that make the mask 6-connected where a centerline crosses a diagonal.
    """

    keys: np.ndarray  # (N,) sorted voxel keys
    branch_ids: np.ndarray  # (N,) branch ids
    bridged: np.ndarray  # (N,) bool: the voxel belongs to a bridged gap


def assign_voxels(mask: Mask, tree: Tree) -> VoxelAssignment:
    """Assign each voxel to the branch whose wall is nearest by geodesic distance within the mask."""
    keys = encode_mask(mask.voxels)
    keys = sort_unique(np.append(keys, _rasterize_centerlines(tree, mask.affine, keys)))
    points = np.concatenate([branch.points for branch in tree.branches])
    seeds = np.rint(lps_to_voxels(points, mask.affine)).astype(int)
    radii_mm = np.concatenate([_interpolate_radii(branch) for branch in tree.branches])

    # Each centerline point is an extra source node. Its radius is subtracted from the cost of the edge to its voxel.
    seed_nodes = np.arange(len(keys), len(keys) + len(points), dtype=np.int32)
    seed_costs_mm = np.linalg.norm(voxels_to_lps(seeds, mask.affine) - points, axis=1) + radii_mm.max() + 1 - radii_mm
    spacing_mm = np.linalg.norm(mask.affine[:3, :3], axis=0)
    seed_edges = seed_nodes, np.searchsorted(keys, encode_voxels(seeds)).astype(np.int32), seed_costs_mm
    # The edge lists are freed before the search, which copies the graph.
    graph = build_graph(
        seed_nodes[-1] + 1, *map(np.append, find_neighbor_pairs(decode_voxels(keys), spacing=spacing_mm), seed_edges)
    )
    nearest_seeds = dijkstra(graph, False, seed_nodes, return_predecessors=True, min_only=True)[2][: len(keys)]
    keys, point_indices = keys[nearest_seeds >= 0], nearest_seeds[nearest_seeds >= 0] - len(keys)

    branch_ids = np.concatenate([np.full(len(branch.points), branch.id) for branch in tree.branches])
    bridged = np.concatenate([branch.bridged for branch in tree.branches])
    # The points on either side of a short bridge can be nearest to all its voxels, so always mark its neighborhood.
    bridge_neighbor_keys = sort_unique((encode_voxels(seeds[bridged])[:, None] + NEIGHBOR_OFFSETS @ STRIDES).ravel())
    return VoxelAssignment(
        keys, branch_ids[point_indices], bridged[point_indices] | isin_sorted(keys, bridge_neighbor_keys)
    )


def _rasterize_centerlines(tree: Tree, affine: np.ndarray, mask_keys: np.ndarray) -> np.ndarray:
    """Return the keys of 6-connected voxel paths along the centerlines.

    Each diagonal step uses the axis order that has the most voxels in `mask_keys`.
    """
    starts = lps_to_voxels(np.concatenate([branch.points[:-1] for branch in tree.branches]), affine)
    ends = lps_to_voxels(np.concatenate([branch.points[1:] for branch in tree.branches]), affine)
    voxels = np.rint(np.linspace(starts, ends, int(np.abs(ends - starts).max()) + 2)).astype(int)
    key_steps = np.diff(voxels, axis=0).reshape(-1, 3) * STRIDES
    paths = encode_voxels(voxels[:-1]).reshape(-1, 1, 1) + key_steps[:, list(permutations(range(3)))].cumsum(2)
    best_orders = isin_sorted(paths, mask_keys).sum(2).argmax(1)
    return np.append(encode_voxels(voxels[0]), paths[np.arange(len(paths)), best_orders])


def _interpolate_radii(branch: Branch) -> np.ndarray:
    """Return (N,) radii in mm from outside junctions, so that a thin branch is not assigned its parent's wall."""
    is_valid = ~branch.in_fork & ~branch.bridged
    if not is_valid.any():
        return np.full(len(branch.points), np.nan_to_num(np.fmin.reduce(branch.diameters_mm)) / 2)
    return np.interp(branch.arc_lengths_mm, branch.arc_lengths_mm[is_valid], branch.diameters_mm[is_valid]) / 2
