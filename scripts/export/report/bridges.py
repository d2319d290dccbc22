"""The bridged sections that the report counts and marks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from ...tree.tree import Tree, compute_arc_lengths, interpolate_path
from ...utils.coordinates import round_for_output

MAX_OFFSET_VOXELS = 2  # maximum distance, in voxel diagonals, between a gap and the centerline that crosses it
SAMPLE_SPACING_MM = 0.5


def locate_bridges(tree: Tree, gaps: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return one bridge per gap, and one per connected run of bridged centerline points that is near no gap.

    A gap near a junction can mark several branches, and is still one bridge.

    Args:
        tree: the airway tree.
        gaps: the `bridged_gaps` of `airway.json`. Each has a polyline of LPS millimeters under `"points"`.

    Returns:
        For each bridge, its `points` and `midpoint` in LPS mm, and the id of the `branch` that is nearest to it.
    """
    polylines = [_resample_polyline(np.array(gap["points"], float)) for gap in gaps]
    max_offset_mm = MAX_OFFSET_VOXELS * np.linalg.norm(tree.grid.affine[:3, :3])
    gap_kdtree = KDTree(np.concatenate([np.zeros((0, 3)), *polylines]))
    polylines += [run for run in _find_bridged_runs(tree) if gap_kdtree.query(run)[0].min() > max_offset_mm]

    points = np.concatenate([branch.points[1:] for branch in tree.branches])
    branch_ids = np.concatenate([np.full(len(branch.points) - 1, branch.id) for branch in tree.branches])
    # An adjacent open branch can be nearer to a gap's midpoint than the branch that crosses the gap.
    penalties_mm = max_offset_mm * ~np.concatenate([branch.bridged[1:] for branch in tree.branches])
    bridges = []
    for polyline in polylines:
        midpoint = polyline[len(polyline) // 2]
        branch_id = int(branch_ids[(np.linalg.norm(points - midpoint, axis=1) + penalties_mm).argmin()])
        bridges.append(
            {"points": round_for_output(polyline), "midpoint": round_for_output(midpoint), "branch": branch_id}
        )
    return bridges


def _resample_polyline(points: np.ndarray) -> np.ndarray:
    """Return an odd number of evenly spaced points, at most `SAMPLE_SPACING_MM` apart, along a polyline."""
    arc_lengths_mm = compute_arc_lengths(points)
    point_count = 2 * int(np.ceil(arc_lengths_mm[-1] / SAMPLE_SPACING_MM / 2)) + 1
    return interpolate_path(points, arc_lengths_mm, np.linspace(0, arc_lengths_mm[-1], point_count))


def _find_bridged_runs(tree: Tree) -> list[np.ndarray]:
    """Return the (K, 3) points of each connected run of bridged centerline points, which may span junctions."""
    runs: list[list[np.ndarray]] = []
    run_at_branch_end: dict[int | None, list[np.ndarray]] = {}
    for branch in tree.branches:
        for start, stop in np.flatnonzero(np.diff(branch.bridged, prepend=False, append=False)).reshape(-1, 2):
            run = run_at_branch_end.get(branch.parent) if start == 0 else None
            if run is None:
                runs.append(run := [])
            run.append(branch.points[start:stop])
            if stop == len(branch.points):
                run_at_branch_end[branch.id] = run
    return [np.concatenate(run) for run in runs]
