"""The centerline that the branch and length metrics use: a spur-pruned skeleton graph, measured in mm."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import dijkstra, minimum_spanning_tree
from scipy.spatial import KDTree

from ..utils.components import isin_sorted
from ..utils.skeletonization import skeletonize_preserving_tubes
from ..utils.sparse_voxels import (
    STRIDES,
    build_graph,
    decode_voxels,
    encode_voxels,
    find_neighbor_pairs,
    label_components,
    sort_unique,
)

MIN_BRANCH_MM = 2.0  # minimum branch length; a terminal branch must also span the lumen radius at its junction
PRUNING_ITERATIONS = 2  # the second iteration removes a spur whose children were spurs
SMOOTHING_ITERATIONS = 4  # unsmoothed voxel steps overestimate the length of an oblique branch by about 10%


@dataclass(frozen=True)
class Centerline:
    """A tree of E edges between adjacent skeleton voxels, grouped into S segments.

    A segment is a chain of edges from one junction or endpoint to the next.

    Attributes:
        edge_keys: The (2, E) voxel keys of each edge's nodes.
        radii_mm: The (2, E) lumen radius at those nodes.
        edge_lengths_mm: The (E,) edge lengths after smoothing.
        segment_ids: The (E,) segment of each edge, numbered from 0.
        is_branch: (S,) booleans. False for a segment so short that it counts as part of a junction.
        min_lengths_mm: The (S,) length below which each segment would be a spur.
        max_generation: The highest generation. The trachea is generation 0.
    """

    edge_keys: np.ndarray
    radii_mm: np.ndarray
    edge_lengths_mm: np.ndarray
    segment_ids: np.ndarray
    is_branch: np.ndarray
    min_lengths_mm: np.ndarray
    max_generation: int

    @property
    def length_mm(self) -> float:
        """The total length."""
        return float(self.edge_lengths_mm.sum())

    @property
    def branch_count(self) -> int:
        """The number of segments that are branches."""
        return int(self.is_branch.sum())

    def compute_covered_length_mm(self, mask_keys: np.ndarray) -> float:
        """Return the length inside a mask, which is given as sorted voxel keys."""
        return float(self._compute_covered_edge_lengths_mm(mask_keys).sum())

    def count_detected_branches(self, mask_keys: np.ndarray) -> int:
        """Count the branches that a mask (sorted voxel keys) covers entirely or for at least `min_lengths_mm`."""
        required_mm = np.minimum(self.min_lengths_mm, np.bincount(self.segment_ids, self.edge_lengths_mm))
        covered_mm = np.bincount(self.segment_ids, self._compute_covered_edge_lengths_mm(mask_keys))
        return int((self.is_branch & (covered_mm >= required_mm)).sum())

    def _compute_covered_edge_lengths_mm(self, mask_keys: np.ndarray) -> np.ndarray:
        """Return (E,) lengths. An edge with one node inside the mask counts half."""
        return self.edge_lengths_mm * isin_sorted(self.edge_keys, mask_keys).mean(0)


EMPTY_CENTERLINE = Centerline(
    np.zeros((2, 0), int), np.zeros((2, 0)), np.zeros(0), np.zeros(0, int), np.zeros(0, bool), np.zeros(0), 0
)


def trace_centerline(keys: np.ndarray, axes_mm: np.ndarray) -> Centerline:
    """Skeletonize a component, break its cycles, prune its spurs and measure its branches.

    Args:
        keys: The sorted voxel keys of one connected component. May be empty.
        axes_mm: The (3, 3) matrix whose columns are a voxel's edge vectors in mm.

    Returns:
        The centerline, or `EMPTY_CENTERLINE` if the skeleton has fewer than two voxels.
    """
    skeleton = skeletonize_preserving_tubes(decode_voxels(keys)) if len(keys) else keys
    if len(skeleton) < 2:
        return EMPTY_CENTERLINE
    points_mm = skeleton @ axes_mm.T
    radii_mm = _compute_radii_mm(points_mm, keys, axes_mm)
    sources, targets, _ = find_neighbor_pairs(skeleton)
    distances_mm = np.linalg.norm((skeleton[sources] - skeleton[targets]) @ axes_mm.T, axis=1)
    edges = np.array(minimum_spanning_tree(build_graph(len(skeleton), sources, targets, distances_mm)).nonzero())

    for remaining_iterations in range(PRUNING_ITERATIONS, -1, -1):  # the last pass only measures
        degrees = np.bincount(edges.ravel(), minlength=len(skeleton))
        segment_ids = _label_segments(edges, degrees)
        edge_lengths_mm = _compute_smoothed_lengths_mm(points_mm, edges, degrees)
        lengths_mm = np.bincount(segment_ids, edge_lengths_mm)
        is_terminal = _compute_segment_maxima(segment_ids, degrees[edges] == 1) > 0
        min_lengths_mm = _compute_segment_maxima(segment_ids, radii_mm[edges] * (degrees[edges] > 2)) + MIN_BRANCH_MM
        is_longest = np.arange(len(lengths_mm)) == lengths_mm.argmax()  # never pruned, so the result is not empty
        if remaining_iterations:
            edges = edges[:, (~is_terminal | (lengths_mm >= min_lengths_mm) | is_longest)[segment_ids]]

    is_branch = is_terminal | (lengths_mm >= MIN_BRANCH_MM)
    trachea_id = np.bincount(segment_ids, edge_lengths_mm * radii_mm[edges].mean(0) ** 2).argmax()  # largest volume
    # The edge weights of each branch sum to 1, so an endpoint's distance from the trachea is its generation.
    weights = (is_branch / np.bincount(segment_ids))[segment_ids] + 1e-9
    graph = build_graph(len(skeleton), edges[0], edges[1], weights)
    trachea_nodes = sort_unique(edges[:, segment_ids == trachea_id].ravel())
    generations = dijkstra(graph, directed=False, indices=trachea_nodes, min_only=True)
    return Centerline(
        edge_keys=encode_voxels(skeleton)[edges],
        radii_mm=radii_mm[edges],
        edge_lengths_mm=edge_lengths_mm,
        segment_ids=segment_ids,
        is_branch=is_branch,
        min_lengths_mm=min_lengths_mm,
        max_generation=round(generations[edges].max()),
    )


def _compute_radii_mm(points_mm: np.ndarray, keys: np.ndarray, axes_mm: np.ndarray) -> np.ndarray:
    """Return the distance from each of (N, 3) points to the nearest background voxel."""
    background_neighbors = [keys[~isin_sorted(keys + stride, keys)] + stride for stride in (*STRIDES, *-STRIDES)]
    boundary_keys = sort_unique(np.concatenate(background_neighbors))
    return KDTree(decode_voxels(boundary_keys) @ axes_mm.T, balanced_tree=False).query(points_mm)[0]


def _label_segments(edges: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Return (E,) segment ids for (2, E) edges. Edges that meet at a node of degree 2 have the same id."""
    edge_count = edges.shape[1]
    sides, edge_indices = np.nonzero(degrees[edges] == 2)
    labels = label_components(edge_count + len(degrees), edge_indices, edge_count + edges[sides, edge_indices])
    return np.unique(labels[:edge_count], return_inverse=True)[1]


def _compute_smoothed_lengths_mm(points_mm: np.ndarray, edges: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Return (E,) edge lengths after smoothing with the kernel (1/4, 1/2, 1/4). Junctions and endpoints are fixed."""
    adjacency = build_graph(len(points_mm), *np.hstack([edges, edges[::-1]]))
    for _ in range(SMOOTHING_ITERATIONS):
        points_mm = np.where(degrees[:, None] == 2, points_mm / 2 + adjacency @ points_mm / 4, points_mm)
    return np.linalg.norm(points_mm[edges[0]] - points_mm[edges[1]], axis=1)


def _compute_segment_maxima(segment_ids: np.ndarray, node_values: np.ndarray) -> np.ndarray:
    """Return the (S,) maximum per segment of non-negative (2, E) values at the edges' nodes."""
    maxima = np.zeros(segment_ids.max() + 1)
    np.maximum.at(maxima, segment_ids, node_values.max(0))
    return maxima
