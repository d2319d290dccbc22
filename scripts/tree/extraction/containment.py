"""Correction of centerlines so that every point, and every edge between two points, lies inside the mask."""

from dataclasses import replace

import numpy as np

from ...utils.components import concatenate_ranges
from ...utils.skeletonization import NEIGHBOR_OFFSETS
from ..marching_cubes import CUBE_CORNERS
from .centerlines import Centerlines
from .lumen import AIRWAY, Lumen

MARGIN_MM = 0.02  # minimum distance to a background voxel, so that points stay inside after rounding to 0.01 mm
MAX_CENTER_OFFSET_VOXELS = 0.3  # maximum per-axis offset of a corrected point from its voxel's center
MAX_DETOUR_STEPS = 60  # maximum excess of a 6-connected path over the Manhattan distance
RELAXATION_ITERATIONS = 6
MAX_SKIPPED_POINTS = 12  # maximum number of consecutive points that one edge may replace


def constrain_to_mask(centerlines: Centerlines, lumen: Lumen, max_step_mm: float) -> Centerlines:
    """Move outside points into the mask, and reroute the edges that leave it along shortest voxel paths.

    No edge of the result is longer than `max_step_mm`. An edge between voxels that are only diagonally connected
    cannot be made to lie inside, though its endpoints do.
    """
    centerlines = _move_points_inside(centerlines, lumen)
    edges = centerlines.edge_indices
    blocked_edges = edges[~_is_edge_inside(lumen, centerlines.points[edges], centerlines.points[edges + 1])]
    flat_indices = np.rint(lumen.mm_to_voxels(centerlines.points)).astype(int) @ lumen.strides
    detours = [_find_voxel_path(lumen, int(flat_indices[edge]), int(flat_indices[edge + 1])) for edge in blocked_edges]
    if not detours:
        return _subdivide_edges(centerlines, max_step_mm)
    insert_after = np.repeat(blocked_edges, list(map(len, detours)))
    detour_points = lumen.voxels_to_mm(np.column_stack(np.unravel_index(np.concatenate(detours), lumen.labels.shape)))
    centerlines = centerlines.select_points(np.insert(np.arange(len(flat_indices)), insert_after + 1, insert_after))
    centerlines.points[insert_after + 1 + np.arange(len(insert_after))] = detour_points
    centerlines = _remove_redundant_points(_subdivide_edges(centerlines, max_step_mm), lumen, max_step_mm)
    return _remove_redundant_points(_relax_kinks(centerlines, lumen, max_step_mm), lumen, max_step_mm)


def _is_edge_inside(lumen: Lumen, starts_mm: np.ndarray, ends_mm: np.ndarray) -> np.ndarray:
    """Return whether each line segment, dilated by `MARGIN_MM`, intersects only foreground voxels.

    A segment that spans more than two voxels along an axis is reported as outside.
    """
    starts, ends = lumen.mm_to_voxels(starts_mm), lumen.mm_to_voxels(ends_mm)
    margin = MARGIN_MM / lumen.body_scale / lumen.min_spacing_mm
    min_voxels = np.rint(np.minimum(starts, ends) - margin).astype(int)
    extents = np.rint(np.maximum(starts, ends) + margin).astype(int) - min_voxels
    voxels = min_voxels[:, None] + CUBE_CORNERS * extents[:, None]
    # Slab intersection test of each segment against the background voxels in its bounding box.
    edges, corners = np.nonzero(~lumen.contains(voxels))
    center_offsets, deltas = voxels[edges, corners] - starts[edges], (ends - starts)[edges]
    deltas[deltas == 0] = 1e-12
    midpoints, half_widths = center_offsets / deltas, (0.5 + margin) / np.abs(deltas)
    intersects = (midpoints - half_widths).max(1, initial=0) <= (midpoints + half_widths).min(1, initial=1)
    return (extents <= 1).all(1) & (np.bincount(edges[intersects], minlength=len(starts)) == 0)


def _move_points_inside(centerlines: Centerlines, lumen: Lumen) -> Centerlines:
    """Move each outside point into the nearest foreground voxel. Interior points with no such neighbor are dropped."""
    outside_indices = np.flatnonzero(~_is_edge_inside(lumen, centerlines.points, centerlines.points))
    positions = lumen.mm_to_voxels(centerlines.points[outside_indices])
    neighbors = np.rint(positions).astype(int)[:, None] + NEIGHBOR_OFFSETS
    distances_mm = np.linalg.norm(lumen.voxels_to_mm(neighbors - positions[:, None]), axis=2)
    distances_mm = np.where(lumen.contains(neighbors), distances_mm, np.inf)
    nearest_voxels = neighbors[np.arange(len(positions)), distances_mm.argmin(1)]
    is_isolated, is_endpoint = np.isinf(distances_mm.min(1)), ~np.isin(outside_indices, centerlines.interior_indices)
    for index in np.flatnonzero(is_isolated & is_endpoint):
        foreground_voxels = lumen.filled_voxels[lumen.contains(lumen.filled_voxels)]
        nearest_voxels[index] = foreground_voxels[
            np.linalg.norm(lumen.voxels_to_mm(foreground_voxels - positions[index]), axis=1).argmin()
        ]
    points = centerlines.points.copy()
    points[outside_indices] = lumen.voxels_to_mm(
        positions.clip(nearest_voxels - MAX_CENTER_OFFSET_VOXELS, nearest_voxels + MAX_CENTER_OFFSET_VOXELS)
    )
    kept_indices = np.delete(np.arange(len(points)), outside_indices[is_isolated & ~is_endpoint])
    return centerlines.replace_points(points).select_points(kept_indices)


def _find_voxel_path(lumen: Lumen, start: int, end: int) -> list[int]:
    """Return a shortest path of flat voxel indices: 6-connected within `MAX_DETOUR_STEPS`, else 26-connected."""
    face_offsets = [*lumen.strides.tolist(), *(-lumen.strides).tolist()]
    manhattan_distance = np.abs(np.diff(np.unravel_index([start, end], lumen.labels.shape))).sum()
    if path := _search_breadth_first(lumen, start, end, face_offsets, int(manhattan_distance) + MAX_DETOUR_STEPS):
        return path
    all_offsets = face_offsets + (NEIGHBOR_OFFSETS @ lumen.strides).tolist()
    return _search_breadth_first(lumen, start, end, all_offsets, len(lumen.filled_voxels))


def _search_breadth_first(lumen: Lumen, start: int, end: int, offsets: list[int], max_steps: int) -> list[int]:
    """Return the flat voxel indices from `start` to `end`, or an empty list if that takes more than `max_steps`."""
    labels, successors, frontier = lumen.labels.ravel().data, {end: end}, [end]
    for _ in range(max_steps):
        if start in successors:
            break
        next_frontier = []
        for index in frontier:
            for offset in offsets:
                if labels[index + offset] == AIRWAY and index + offset not in successors:
                    successors[index + offset] = index
                    next_frontier.append(index + offset)
        frontier = next_frontier
    path = [start] if start in successors else []
    while path and path[-1] != end:
        path.append(successors[path[-1]])
    return path


def _subdivide_edges(centerlines: Centerlines, max_step_mm: float) -> Centerlines:
    """Split long edges into an odd number of parts, so that no point falls on the boundary between two voxels."""
    deltas = np.zeros(centerlines.points.shape)
    deltas[centerlines.edge_indices] = np.diff(centerlines.points, axis=0)[centerlines.edge_indices]
    part_counts = np.ceil(np.linalg.norm(deltas, axis=1) / max_step_mm).astype(int) | 1
    indices = np.repeat(np.arange(len(part_counts)), part_counts)
    fractions = concatenate_ranges(0 * part_counts, part_counts) / part_counts[indices]
    points = centerlines.points[indices] + fractions[:, None] * deltas[indices]
    return replace(centerlines.select_points(indices), points=points)


def _relax_kinks(centerlines: Centerlines, lumen: Lumen, max_step_mm: float) -> Centerlines:
    """Apply Laplacian smoothing at sharp bends, to even and odd points in turn, as far as the mask allows."""
    points, interior_indices = centerlines.points.copy(), centerlines.interior_indices
    for sweep in range(2 * RELAXATION_ITERATIONS):
        indices = interior_indices[interior_indices % 2 == sweep % 2]
        laplacian = (points[indices - 1] + points[indices + 1]) / 2 - points[indices]
        is_kink = np.linalg.norm(laplacian, axis=1) > max_step_mm / 12
        indices = indices[is_kink]
        candidates = points[indices] + laplacian[is_kink] / (1 + sweep // 2 % 3)
        is_inside = _is_edge_inside(lumen, points[indices - 1], candidates)
        is_inside &= _is_edge_inside(lumen, candidates, points[indices + 1])
        points[indices[is_inside]] = candidates[is_inside]
    return centerlines.replace_points(points)


def _remove_redundant_points(centerlines: Centerlines, lumen: Lumen, max_step_mm: float) -> Centerlines:
    """Remove the points that a single edge can skip: duplicates, and short out-and-back excursions."""
    points, successors = centerlines.points, np.arange(len(centerlines.points)) + 1
    for stride in range(2, MAX_SKIPPED_POINTS + 2):
        starts = np.flatnonzero(centerlines.branch_ids[stride:] == centerlines.branch_ids[:-stride])
        starts = starts[np.linalg.norm(points[starts + stride] - points[starts], axis=1) <= max_step_mm]
        ends = starts + stride
        is_existing_edge = (points[ends - 1] == points[starts]).all(1) | (points[ends] == points[starts + 1]).all(1)
        starts = starts[_is_edge_inside(lumen, points[starts], points[ends]) | is_existing_edge]
        successors[starts] = starts + stride
    kept_indices, successor_list = [0], successors.tolist()
    while successor_list[kept_indices[-1]] < len(points):
        kept_indices.append(successor_list[kept_indices[-1]])
    return centerlines.select_points(np.array(kept_indices))
