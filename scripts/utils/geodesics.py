"""Shortest paths through a sparse mask, along steps between 26-connected voxels."""

import numpy as np

from .components import find_runs
from .skeletonization import NEIGHBOR_OFFSETS
from .sparse_voxels import STRIDES

COLUMN_SHIFTS = NEIGHBOR_OFFSETS[1::3] @ STRIDES  # from a key to the nine lines along z that hold its neighbors
OWN_COLUMN, Z_OFFSETS = 4, np.array([-1, 0, 1])[:, None]


class GeodesicSearch:
    """Finds the distance of each voxel from its nearest source, relaxing the edges of a whole frontier at a time.

    The nodes are the voxels and the background around them, in key order. All voxels of a run then reach their
    neighbors by the same offsets, so no edge is stored. SciPy's Dijkstra needs the edges, and twice the time.

    Args:
        keys: (N,) sorted voxel keys; at least one. A row is an index into them.
        spacing: the (3,) voxel size, in the unit of the distances.
        source_rows: (K,) the rows at which paths start.

    Attributes:
        distances: (N,) infinite where no path leads.
    """

    def __init__(self, keys: np.ndarray, spacing: np.ndarray, source_rows: np.ndarray) -> None:
        starts, stops = find_runs(keys)
        first_nodes, node_count = _number_nodes(starts + COLUMN_SHIFTS[:, None], stops + COLUMN_SHIFTS[:, None])
        runs = np.repeat(np.arange(len(starts)), stops - starts)
        self._nodes = keys + (first_nodes[OWN_COLUMN] - starts).take(runs)
        self._column_offsets, self._runs = first_nodes - first_nodes[OWN_COLUMN], np.empty(node_count, np.int32)
        self._runs[self._nodes] = runs
        self._lengths = np.array([[np.linalg.norm(offset * spacing)] for offset in NEIGHBOR_OFFSETS])
        self._distances = np.full(node_count, -np.inf)  # so that no path enters the background
        self._distances[self._nodes] = np.inf
        self._distances[sources := self._nodes[source_rows]] = 0
        self._relax_edges(sources)
        self.distances = self._distances.take(self._nodes)

    def find_predecessors(self, rows: np.ndarray) -> np.ndarray:
        """Return the previous row on the shortest path to each of `rows`, or -1 if the path starts there.

        Among paths of equal length, the one with the longest last step is chosen, and then the one from the last row.
        """
        neighbors = self._find_neighbors(self._nodes[rows])[::-1]
        distances, own_distances = self._distances.take(neighbors), self.distances[rows]
        distances[distances + self._lengths != own_distances] = np.inf
        choices = distances.argmin(0), np.arange(len(rows))
        return np.where(distances[choices] < own_distances, np.searchsorted(self._nodes, neighbors[choices]), -1)

    def _find_neighbors(self, nodes: np.ndarray) -> np.ndarray:
        """Return the (27, n) nodes at `NEIGHBOR_OFFSETS` from n `nodes` of the foreground."""
        columns = self._column_offsets.take(self._runs.take(nodes), 1) + nodes
        return (columns[:, None] + Z_OFFSETS).reshape(len(NEIGHBOR_OFFSETS), -1)

    def _relax_edges(self, frontier: np.ndarray) -> None:
        distances, last_indices = self._distances, np.empty(len(self._distances), np.int32)
        while len(frontier):
            neighbors, candidates = self._find_neighbors(frontier), distances.take(frontier) + self._lengths
            edges = (candidates < distances.take(neighbors)).ravel().nonzero()[0]
            frontier = neighbors.take(edges)
            np.minimum.at(distances, frontier, candidates.take(edges))
            last_indices[frontier] = indices = np.arange(len(frontier), dtype=np.int32)
            frontier = frontier.compress(last_indices.take(frontier) == indices)  # removes duplicates without sorting


def _number_nodes(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, int]:
    """Number the keys in or next to any of the ranges. Returns the numbers of `starts`, and the count of the keys."""
    # Sorting the starts and the stops of ranges independently preserves their union.
    sorted_starts, sorted_stops = np.sort(starts - 1, None), np.sort(stops + 1, None)
    skipped_counts = (sorted_starts - np.append(0, sorted_stops[:-1])).clip(0)
    is_first = skipped_counts > 0
    skipped_counts = skipped_counts[is_first].cumsum()
    numbers = starts - skipped_counts.take(np.searchsorted(sorted_starts[is_first], starts) - 1)
    return numbers, int(sorted_stops[-1] - skipped_counts[-1])
