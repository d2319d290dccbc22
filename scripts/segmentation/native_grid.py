"""Resampling the tree to the grid that the scan was stored on, without breaking its face connectivity."""

from itertools import product

import numpy as np
from scipy.sparse.csgraph import dijkstra

from ..io.masks import Mask
from ..utils.components import concatenate_ranges, fill_holes, find_runs, isin_sorted, label_voxel_components
from ..utils.coordinates import Grid
from ..utils.groups import argmin_by_group
from ..utils.interpolation import interpolate_linear
from ..utils.sparse_voxels import (
    STRIDES,
    allocate_sparse_zeros,
    build_graph,
    decode_voxels,
    encode_voxels,
    find_neighbor_pairs,
    sort_unique,
)
from .probability import ProbabilityMap

WIDE_CELL_SIZE, WIDE_CELL_FRACTION = 6, 0.85  # a cell of this side with this foreground fraction is in a wide airway


def build_native_mask(
    tree_voxels: np.ndarray,
    bridge_voxels: np.ndarray,
    probability: ProbabilityMap,
    grid: Grid,
    threshold: float,
) -> Mask:
    """Return the tree as a mask on `grid`, in Fortran order as NIfTI stores it.

    Args:
        tree_voxels: (n, 3) indices into `probability`.
        bridge_voxels: (k, 3) the `tree_voxels` that lie on bridges.
        probability: determines the mask's boundary.
        grid: the scan's stored grid, whose axes are parallel to the axes of `probability`.
        threshold: the probability at the boundary.
    """
    transform, shape = probability.compute_index_transform(grid.affine), np.array(grid.shape)
    voxels = resample_tree(tree_voxels, probability.values, transform, shape, threshold, bridge_voxels)
    mask = allocate_sparse_zeros(grid.shape[::-1], bool).T
    mask[tuple(voxels.T)] = mask[tuple(find_cavities(voxels).T)] = True
    return Mask(mask, grid.affine)


def resample_tree(
    tree_voxels: np.ndarray,
    probability: np.ndarray,
    transform: np.ndarray,
    shape: np.ndarray,
    threshold: float,
    bridge_voxels: np.ndarray | tuple = (),
) -> np.ndarray:
    """Return the (m, 3) voxels of the tree on a grid of `shape`. Each component of the tree is face-connected there.

    The boundary lies where the interpolated probability crosses `threshold`. Where a thin branch passes between voxel
    centers, or its voxels touch only at corners, the most probable voxels along it are added.
    `transform` maps indices of `probability` to those of the grid, and only permutes, flips and scales axes.
    """
    if not len(tree_voxels):
        return tree_voxels
    axes = np.abs(transform[:3, :3]).argmax(0)  # keys index the grid with its axes in the order of `probability`
    transform, shape = transform[[*axes, 3]], shape[axes]
    keys = _find_overlapping_keys(tree_voxels, transform, shape)
    candidates, inverse = decode_voxels(keys), np.linalg.inv(transform)
    values = interpolate_linear(probability, inverse[:3, :3] @ candidates.T.astype(float) + inverse[:3, 3:])
    is_inside = values > threshold
    is_inside[values.argmax()] = True
    costs = np.where(is_inside, 1e-3, 1 + 4 * (threshold - values))
    if len(bridge_voxels):  # otherwise a subtree could be attached to a passing branch, by a link that is not recorded
        rows = np.searchsorted(keys, _find_overlapping_keys(np.array(bridge_voxels), transform, shape))
        costs[rows[~is_inside[rows]]] /= 100
    return decode_voxels(keys[_connect_fragments(keys, is_inside, costs)])[:, np.argsort(axes)]


def find_cavities(voxels: np.ndarray) -> np.ndarray:
    """Return the (k, 3) voxels of the enclosed holes that noise leaves in the wide airways of the (n, 3) `voxels`."""
    cells, counts = np.unique(encode_voxels(voxels // WIDE_CELL_SIZE), return_counts=True)
    if not len(wide_cells := decode_voxels(cells[counts > WIDE_CELL_FRACTION * WIDE_CELL_SIZE**3])):
        return voxels[:0]
    box_start, box_stop = WIDE_CELL_SIZE * (wide_cells.min(0) - 2), WIDE_CELL_SIZE * (wide_cells.max(0) + 3)
    keys = np.sort(encode_voxels(voxels)[((voxels >= box_start) & (voxels < box_stop)).all(1)])
    filled_keys = fill_holes(keys)
    return decode_voxels(filled_keys[~isin_sorted(filled_keys, keys)])


def _find_overlapping_keys(voxels: np.ndarray, transform: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Return the sorted keys of the grid's voxels that overlap the closed cubes of `voxels`.

    Cubes that share a corner share a voxel. `transform` does not permute axes, so each run of cubes overlaps a box.
    """
    starts, stops = find_runs(np.sort(encode_voxels(voxels)))
    corners = np.stack([decode_voxels(starts) - 0.5, decode_voxels(stops - 1) + 0.5])
    corners = np.rint(corners * transform.diagonal()[:3] + transform[:3, 3]).astype(int).clip(0, shape - 1)
    low, high = np.minimum(*corners), np.maximum(*corners)
    sizes, first_keys, boxes = high - low + 1, encode_voxels(low), []
    for x, y in product(range(sizes[:, 0].max()), range(sizes[:, 1].max())):
        rows = np.flatnonzero((sizes[:, 0] > x) & (sizes[:, 1] > y))
        starts = first_keys[rows] + x * STRIDES[0] + y * STRIDES[1]
        boxes.append((starts, starts + sizes[rows, 2]))
    # Sorting the starts and the stops of ranges independently preserves their union.
    starts, stops = np.sort(np.hstack(boxes))
    return concatenate_ranges(np.maximum(starts, np.append(0, stops[:-1])), stops)


def _connect_fragments(keys: np.ndarray, is_inside: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return `is_inside` with the cheapest paths that join its fragments in each component of the sorted `keys`.

    The paths start at the component's largest fragment, its root. All roots are contracted to one node, the origin.
    """
    fragments = np.full(len(keys), -1)
    fragments[is_inside] = label_voxel_components(keys[is_inside])
    sizes = np.append(np.bincount(fragments[is_inside]), 0)
    roots = argmin_by_group(label_voxel_components(keys), -sizes[fragments].astype(float))
    is_root = np.isin(fragments, fragments[roots], kind="table") & is_inside
    if not len(minor_rows := np.flatnonzero(is_inside & ~is_root)):
        return is_inside
    rows, is_adjacent = _search_until_adjacent(keys, minor_rows, is_root)
    first, second, _ = find_neighbor_pairs(decode_voxels(keys[rows]), faces_only=True)
    costs, origin, entries = costs[rows], len(rows), np.flatnonzero(is_adjacent)
    graph = build_graph(
        origin + 1,
        np.append(first, np.full(len(entries), origin)),
        np.append(second, entries),
        np.append(costs[first] + costs[second], costs[entries]),
    )
    distances, predecessors = dijkstra(graph, directed=False, indices=origin, return_predecessors=True)

    is_kept, nodes = np.append(is_inside[rows], True), np.searchsorted(rows, minor_rows)
    frontier = nodes[argmin_by_group(np.unique(fragments[minor_rows], return_inverse=True)[1], distances[nodes])]
    while len(frontier):
        frontier = np.unique(predecessors[frontier])
        frontier = frontier[~is_kept[frontier]]
        is_kept[frontier] = True
    is_root[rows] = is_kept[:origin]
    return is_root


def _search_until_adjacent(keys: np.ndarray, rows: np.ndarray, is_root: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted rows that a breadth-first search from `rows` visits, and whether each is adjacent to a root.

    The search stops at an adjacent voxel, because no path to it is cheaper than the direct step from the root.
    """
    is_visited, is_adjacent = np.zeros((2, len(keys)), bool)
    while len(rows):
        is_visited[rows] = True
        neighbor_keys = keys[rows] + np.append(STRIDES, -STRIDES)[:, None]
        neighbors = np.searchsorted(keys[:-1], neighbor_keys)
        neighbors = np.where(keys[neighbors] == neighbor_keys, neighbors, rows)
        is_adjacent[rows] = is_root[neighbors].any(0)
        rows = sort_unique(neighbors[~is_visited[neighbors] & ~is_adjacent[rows]])
    return np.flatnonzero(is_visited), is_adjacent[is_visited]
