"""A sparse implementation of the tree parsing in the ATM'22 evaluation code (Zhang et al., 2023).

Voxel units, the file's axis order and tie-breaking all affect the scores, so all three match the original code.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import shortest_path
from scipy.spatial import KDTree

from ..utils.components import argmax_last, isin_sorted
from ..utils.skeletonization import NEIGHBOR_OFFSETS, skeletonize_lee, skeletonize_preserving_tubes
from ..utils.sparse_voxels import (
    STRIDES,
    build_graph,
    decode_voxels,
    encode_voxels,
    find_neighbor_pairs,
    label_components,
)

MIN_SEGMENT_VOXELS = 5
MIN_DETECTED_FRACTION = 0.8
# Among equidistant voxels, SciPy's distance transform selects the lowest k, then j, then i. Subtracting this offset
# from the query points makes a KDTree do the same.
TIE_BREAK_OFFSET = np.array([2.0**-30, 2.0**-20, 2.0**-10])


@dataclass(frozen=True)
class AtmTree:
    """A reference's skeleton, divided into branches.

    Attributes:
        skeleton_keys: The (N,) voxel keys of the skeleton.
        branch_ids: The (N,) branch of each skeleton voxel, numbered from 0.
    """

    skeleton_keys: np.ndarray
    branch_ids: np.ndarray

    def compute_detection(self, prediction_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return boolean arrays of the branches and of the skeleton voxels that sorted `prediction_keys` detect."""
        is_inside = isin_sorted(self.skeleton_keys, prediction_keys)
        inside_fractions = np.bincount(self.branch_ids, is_inside) / np.bincount(self.branch_ids)
        return inside_fractions >= MIN_DETECTED_FRACTION, is_inside


def parse_tree(keys: np.ndarray, shape: tuple[int, ...]) -> AtmTree:
    """Skeletonize one 6-connected component, given as sorted voxel `keys` on a grid of `shape`, into branches."""
    voxels = decode_voxels(keys)
    # The original fails if Lee's thinning leaves no segment. `skeletonize_preserving_tubes` is the fallback.
    for skeletonize in skeletonize_lee, skeletonize_preserving_tubes:
        skeleton = skeletonize(voxels)
        segment_voxels, segment_ids = _split_at_junctions(skeleton, shape)
        if len(segment_voxels):
            break
    else:
        return AtmTree(encode_voxels(skeleton), np.zeros(len(skeleton), int))
    region_ids = segment_ids[KDTree(segment_voxels).query(voxels - TIE_BREAK_OFFSET)[1]]  # nearest segment ids
    region_branch_ids = _merge_regions(np.bincount(region_ids), _find_adjacent_regions(keys, region_ids))
    skeleton_keys = encode_voxels(skeleton)
    return AtmTree(skeleton_keys, region_branch_ids[region_ids[np.searchsorted(keys, skeleton_keys)]])


def _split_at_junctions(skeleton: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Remove junction voxels and short segments. Return the (N, 3) remaining voxels and segment ids, in C order."""
    keys, max_index = encode_voxels(skeleton), np.array(shape) - 1
    # The original's convolution reflects the volume at its border, where a voxel thus counts as its own neighbor.
    is_occupied = [
        isin_sorted(encode_voxels((skeleton + offset).clip(0, max_index)), keys) for offset in NEIGHBOR_OFFSETS
    ]
    neighbor_counts = np.sum(is_occupied, 0) - 1
    voxels = skeleton[neighbor_counts < 3]
    segment_ids = label_components(len(voxels), *find_neighbor_pairs(voxels)[:2])
    is_in_long_segment = np.bincount(segment_ids)[segment_ids] >= MIN_SEGMENT_VOXELS
    return voxels[is_in_long_segment], np.unique(segment_ids[is_in_long_segment], return_inverse=True)[1]


def _find_adjacent_regions(keys: np.ndarray, region_ids: np.ndarray) -> np.ndarray:
    """Return the (2, N) pairs of regions that share a voxel face. `region_ids` has one entry per key."""
    pairs_by_axis = []
    for stride in STRIDES:
        indices = np.flatnonzero(isin_sorted(keys + stride, keys))
        pairs = np.stack([region_ids[indices], region_ids[np.searchsorted(keys, keys[indices] + stride)]])
        pairs_by_axis.append(pairs[:, pairs[0] != pairs[1]])
    return np.unique(np.hstack(pairs_by_axis), axis=1)


def _merge_regions(region_sizes: np.ndarray, adjacent_pairs: np.ndarray) -> np.ndarray:
    """Merge regions until none has several parents or exactly one child. Return each region's branch id."""
    branch_ids = np.arange(len(region_sizes))
    while True:
        branch_count = branch_ids.max() + 1
        graph = build_graph(branch_count, *branch_ids[np.hstack([adjacent_pairs, adjacent_pairs[::-1]])])
        root = argmax_last(np.bincount(branch_ids, region_sizes))
        generations = shortest_path(graph, unweighted=True, indices=root)
        adjacency = list(zip(np.split(graph.indices, graph.indptr[1:-1]), generations, strict=True))
        parent_lists = [np.sort(neighbors[generations[neighbors] < generation]) for neighbors, generation in adjacency]
        child_lists = [neighbors[generations[neighbors] > generation] for neighbors, generation in adjacency]

        merges = [(source, parents[0]) for parents in parent_lists for source in parents[1:]]
        is_merged = np.isin(np.arange(branch_count), [source for source, _ in merges])
        for parent, children in enumerate(child_lists):
            if len(children) == 1 and not is_merged[parent] and not is_merged[children[0]]:
                merges.append((children[0], parent))
                is_merged[children[0]] = True
        if not merges:
            return branch_ids
        # The original applies the merges twice: in its loop condition and in its loop body. A region that still has
        # a merged id afterward joins the region that receives this id in the renumbering.
        for source, target in 2 * merges:
            branch_ids[branch_ids == source] = target
        new_ids = np.where(is_merged, np.arange(branch_count), np.cumsum(~is_merged) - 1)
        branch_ids = np.unique(new_ids[branch_ids], return_inverse=True)[1]
