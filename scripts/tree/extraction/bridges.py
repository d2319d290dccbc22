"""Detection of the centerline points that cross the gaps bridged during segmentation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from ...utils.sparse_voxels import build_graph
from ..tree import compute_arc_lengths, interpolate_path
from .centerlines import Centerlines
from .lumen import Lumen

Gaps = Sequence[Mapping[str, Any]]

# Maximum Chebyshev distance between a bridge and a centerline that crosses it. Bridges are drawn on the network's grid,
# so the mask may lack some bridge voxels; the centerline can then be up to twice as far from the bridge.
MAX_OFFSET_VOXELS = 1.0


class Bridges:
    """The bridged gaps of a mask, in the lumen's coordinates.

    Args:
        gaps: the `bridged_gaps` of `airway.json`. Each has a polyline of LPS millimeters under `"points"`.
        lumen: the mask.

    Attributes:
        polylines: for each gap, its (K, 3) polyline in local millimeters.
        samples: for each gap, (S, 3) fractional crop indices along the interior of its polyline.
        voxels: (V, 3) crop indices of the foreground voxels that contain a sample.
    """

    def __init__(self, gaps: Gaps, lumen: Lumen) -> None:
        self.lumen = lumen
        self.polylines = [lumen.lps_to_mm(np.array(gap["points"], float)) for gap in gaps]
        self.samples = [
            lumen.mm_to_voxels(_sample_interior(polyline, lumen.min_spacing_mm / 3)) for polyline in self.polylines
        ]
        voxels = np.rint(np.concatenate([np.zeros((0, 3)), *self.samples])).astype(int)
        self.voxels = voxels[lumen.contains(voxels)]

    def find_bridged_points(self, centerlines: Centerlines) -> np.ndarray:
        """Return the (N,) mask of the centerline points that lie in a bridged gap."""
        lumen, edges = self.lumen, centerlines.edge_indices
        positions, bridge_indices = lumen.mm_to_voxels(centerlines.points), self.voxels @ lumen.strides
        is_bridged = np.isin(np.rint(positions).astype(int) @ lumen.strides, bridge_indices)
        edge_sample_indices = (
            np.rint(np.linspace(positions[edges], positions[edges + 1], 9)).astype(int) @ lumen.strides
        )
        is_bridged[edges] |= np.isin(edge_sample_indices, bridge_indices).any(0) & ~is_bridged[edges + 1]

        # A centerline can also pass beside a bridge's voxels, so follow the tree between the endpoints of each gap.
        parent_ends, child_starts = centerlines.last_indices[centerlines.parents[1:]], centerlines.first_indices[1:]
        sources, targets = np.append(edges, parent_ends), np.append(edges + 1, child_starts)
        lengths_mm = np.linalg.norm(centerlines.points[sources] - centerlines.points[targets], axis=1) + 1e-9
        graph, kdtree = build_graph(len(positions), sources, targets, lengths_mm), KDTree(centerlines.points)
        for polyline, samples in zip(self.polylines, self.samples, strict=True):
            endpoint_offsets_mm, endpoints = kdtree.query(polyline[[0, -1]])
            limit_mm = 2 * (compute_arc_lengths(polyline)[-1] + endpoint_offsets_mm.sum() + lumen.max_spacing_mm)
            geodesic_mm = dijkstra(graph, directed=False, indices=endpoints, limit=limit_mm)
            if not 0 < geodesic_mm[0, endpoints[1]] < limit_mm:  # the tree ends before the gap, or bypasses it
                continue
            path = np.flatnonzero(geodesic_mm.sum(0) <= geodesic_mm[0, endpoints[1]] + 1e-6)
            offsets = np.abs(positions[path, None] - samples).max(2).min(1)
            is_in_mask = lumen.contains(np.rint(samples).astype(int)).all()
            if offsets.min() <= MAX_OFFSET_VOXELS * (1 if is_in_mask else 2):
                chord = samples[-1] - samples[0]
                projections = (positions[path] - samples[0]) @ chord
                is_alongside = (projections > 0) & (projections < chord @ chord)
                is_bridged[path[is_alongside | (offsets <= max(offsets.min(), MAX_OFFSET_VOXELS / 2))]] = True

        # Each branch at a junction has its own copy of that point, and all copies must agree.
        np.logical_or.at(is_bridged, parent_ends, is_bridged[child_starts])
        is_bridged[child_starts] = is_bridged[parent_ends]
        return is_bridged


def _sample_interior(polyline: np.ndarray, step_mm: float) -> np.ndarray:
    """Sample a polyline without its endpoints every `step_mm`. Returns the midpoint if it has no other points."""
    interior_points = polyline[1:-1] if len(polyline) > 2 else polyline.mean(0, keepdims=True)
    arc_lengths_mm = compute_arc_lengths(interior_points)
    positions_mm = np.union1d(arc_lengths_mm, np.arange(0, arc_lengths_mm[-1], step_mm))
    return interpolate_path(interior_points, arc_lengths_mm, positions_mm)
