"""Finding the paths of a mask across the places where the CT shows an airway closed."""

from itertools import product

import numpy as np
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from ..utils.components import label_voxel_components
from ..utils.sparse_voxels import STRIDES, build_graph, find_neighbor_pairs
from .sampled_mask import SampledMask, convert_to_fractions

OPEN_RADIUS_MM = 1.0  # an opening with less air than this around its axis cannot be told from a closure
WIDE_RADIUS_MM = 3.0  # a neck lies between two lumens of at least this radius
MAX_NECK_MM = 20.0
MIN_FRAGMENT_MM = 3.0  # lumen that tissue disconnects is kept if it extends this far from the tissue
DIAGONAL_COST = 100  # a bridge takes a diagonal step only where the mask has no face-connected path


def find_necks(lumen: SampledMask) -> np.ndarray:
    """Return the rows of the voxels through which two wide lumens are joined by only slits, or by no air at all."""
    open_rows = _select_surrounded_by_air(lumen, np.flatnonzero(lumen.fractions < 0.5), OPEN_RADIUS_MM)
    wide_rows = _select_surrounded_by_air(lumen, open_rows, WIDE_RADIUS_MM, in_mask=True)
    if not len(wide_rows):
        return wide_rows
    components = np.full(len(lumen.keys), -1)
    components[open_rows] = label_voxel_components(lumen.keys[open_rows], faces_only=False)
    wide_components = np.unique(components[wide_rows])
    if len(wide_components) < 2:
        return wide_rows[:0]

    # Fronts advance from all wide components at once. Every path between two of them has an edge where fronts meet.
    is_source = np.isin(components, wide_components)
    first, second, lengths_mm = find_neighbor_pairs(lumen.voxels, spacing=lumen.spacing_mm)
    graph = build_graph(len(components), first, second, lengths_mm)
    _, predecessors, sources = dijkstra(
        graph, False, np.flatnonzero(is_source), return_predecessors=True, limit=MAX_NECK_MM / 2, min_only=True
    )
    fronts = np.where(sources >= 0, components[sources.clip(0)], -1)
    is_meeting = (fronts[first] != fronts[second]) & (fronts[first] >= 0) & (fronts[second] >= 0)
    edge_rows = np.stack([first[is_meeting], second[is_meeting]])
    is_near_wide, points_mm = np.zeros(edge_rows.shape, bool), lumen.voxels * lumen.spacing_mm
    for component in wide_components:
        kdtree = KDTree(points_mm[wide_rows[components[wide_rows] == component]])
        in_front = fronts[edge_rows] == component
        is_near_wide[in_front] = kdtree.query(points_mm[edge_rows[in_front]])[0] <= MAX_NECK_MM / 2 + WIDE_RADIUS_MM
    rows, is_neck = edge_rows[:, is_near_wide.all(0)].ravel(), np.zeros(len(components), bool)
    while len(rows := rows[~is_source[rows]]):
        is_neck[rows], rows = True, np.unique(predecessors[rows])
    return np.flatnonzero(is_neck)


def bridge_closures(lumen: SampledMask, is_tissue: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Remove the tissue from a mask, except for one path across each closure, so that nothing is disconnected.

    Returns:
        The (N,) mask of the removed voxels, and the rows along each path, from the larger side outward. A path starts
        and ends with a voxel of lumen.
    """
    if not is_tissue.any() or is_tissue.all():
        return is_tissue, []
    points_mm = lumen.voxels * lumen.spacing_mm
    fragments = np.full(len(is_tissue), -1)
    fragments[~is_tissue] = label_voxel_components(lumen.keys[~is_tissue])
    bound_mm = MIN_FRAGMENT_MM + lumen.spacing_mm.max()
    tissue_distances_mm = KDTree(points_mm[is_tissue]).query(points_mm, distance_upper_bound=bound_mm, workers=2)[0]
    fragments[~np.isin(fragments, fragments[tissue_distances_mm > MIN_FRAGMENT_MM])] = -1
    is_removed = fragments < 0

    # Only the surroundings of the tissue are searched, and each connected region of them separately.
    nearby_rows = np.flatnonzero(np.isfinite(tissue_distances_mm))
    regions = label_voxel_components(lumen.keys[nearby_rows], faces_only=False)
    sizes, paths = np.bincount(fragments[~is_removed]), []
    groups = np.arange(len(sizes))  # fragments in one group are already joined
    for region in range(regions.max() + 1):
        rows = nearby_rows[regions == region]
        local_fragments = fragments[rows]
        first, second, lengths_mm = find_neighbor_pairs(lumen.voxels[rows], spacing=lumen.spacing_mm)
        is_boundary = is_removed[rows[first]] != is_removed[rows[second]]
        faces = np.unique(np.where(is_removed[rows[first]], second, first)[is_boundary])
        touching = sorted(np.unique(local_fragments[faces]), key=lambda fragment: -sizes[fragment])
        lengths_mm[~np.isin(lumen.keys[rows][second] - lumen.keys[rows][first], STRIDES)] *= DIAGONAL_COST
        for fragment in touching[1:]:
            if groups[fragment] == groups[touching[0]]:
                continue
            groups[groups == groups[fragment]] = groups[touching[0]]
            ends = [
                _find_central_row(points_mm[rows], faces[local_fragments[faces] == side])
                for side in (touching[0], fragment)
            ]
            path = _find_straight_path(points_mm[rows], first, second, lengths_mm, *ends)
            paths.append(
                rows[_trim_path(path, local_fragments[path] == touching[0], local_fragments[path] == fragment)]
            )
    for path in paths:
        is_removed[path] = False
    return is_removed, paths


def _select_surrounded_by_air(
    lumen: SampledMask, rows: np.ndarray, radius_mm: float, *, in_mask: bool = False
) -> np.ndarray:
    """Return the `rows` that have air at `radius_mm` on both sides along each axis; with `in_mask`, masked air."""
    indices = np.ascontiguousarray(lumen.voxels.take(rows, 0).T)
    for sign, (axis, step) in product((1, -1), enumerate(np.rint(radius_mm / lumen.spacing_mm).astype(int))):
        shifted = list(indices)
        shifted[axis] = (indices[axis] + sign * step).clip(0, lumen.hu.shape[axis] - 1)
        is_air = convert_to_fractions(lumen.hu[tuple(shifted)]) < 0.5
        selected = np.flatnonzero(is_air & lumen.mask.voxels[tuple(shifted)] if in_mask else is_air)
        rows, indices = rows[selected], indices.take(selected, 1)
    return rows


def _find_central_row(points_mm: np.ndarray, rows: np.ndarray) -> int:
    return int(rows[np.linalg.norm(points_mm[rows] - points_mm[rows].mean(0), axis=1).argmin()])


def _find_straight_path(
    points_mm: np.ndarray, first: np.ndarray, second: np.ndarray, costs: np.ndarray, start: int, stop: int
) -> np.ndarray:
    """Return the nodes from `start` to `stop`, along edges `first`-`second`, that stay closest to a straight line."""
    chord_mm = points_mm[stop] - points_mm[start]
    offsets_mm2 = (np.cross(points_mm - points_mm[start], chord_mm) ** 2).sum(1) / (chord_mm @ chord_mm)
    graph = build_graph(len(points_mm), first, second, costs * (1 + offsets_mm2[first] + offsets_mm2[second]))
    predecessors, path = dijkstra(graph, False, start, return_predecessors=True)[1], [stop]
    while predecessors[path[-1]] >= 0:
        path.append(predecessors[path[-1]])
    return np.array(path[::-1])


def _trim_path(path: np.ndarray, is_proximal: np.ndarray, is_distal: np.ndarray) -> np.ndarray:
    """Return `path` from where it last leaves the proximal side to where it first enters the distal side."""
    stop = is_distal.argmax()
    return path[np.flatnonzero(is_proximal[:stop])[-1] : stop + 1]
