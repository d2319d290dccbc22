"""The extension of routes beyond the observed airway. docs/planning.md describes the method.

A bronchus runs beside its artery, so the vessel that leads from a target back to the tree shows where the unobserved
bronchus leaves it. Arteries are not told from veins, but a vein rarely starts beside an airway and along its direction.
"""

from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ..tree.extraction.cross_sections import compute_radial_directions
from ..tree.tree import DIRECTION_CHORD_MM, compute_angle_deg, compute_arc_lengths, interpolate_path
from ..utils.coordinates import lps_to_voxels
from ..utils.vectors import normalize_vectors
from .exit_points import ExitPoint, ExitPointSelector, Extension
from .extension_paths import VesselGraph
from .neighborhood import Neighborhood
from .targets.lesion import Lesion

# Which centerline points are searched from. The costs are per millimeter to the target and per squared radian.
MAX_DISTANCE_MM = 70.0
DISTANCE_COST, ANGLE_COST, MAX_EXTRA_SEARCH_COST = 0.15, 7.5, 5.0
SEARCH_MARGIN_MM = 9.0  # how far a vessel may stray from the box around these points and the target

# Where a vessel may start and end. A gap costs `GAP_COST` per millimeter, in the units of `VesselGraph`.
MAX_START_GAP_MM, FREE_START_GAP_MM = 6.0, 2.5  # from the airway's lumen
MAX_END_GAP_MM = 6.0  # from the lesion's edge
GAP_COST, START_DISTANCE_COST = 3.0, 1.0
START_NODE_COUNT = 200

# Which paths count as a vessel that leads to the target.
MIN_MEDIAN_VESSELNESS = 0.2
MIN_ROUNDNESS = 0.45  # over three quarters of the path; noise gives a fissure less
MAX_TORTUOSITY = 1.35  # the path's length over its chord
MAX_EXIT_ANGLE_DEG = 75.0

# The bronchus that is inferred from a path.
SAMPLE_FRACTIONS = np.linspace(0, 1, 16)
SMOOTHING_FRACTION = 0.15  # the sigma of a Gaussian, relative to the path's length
OFFSET_EXPONENT = 0.7  # with which the bronchus approaches its artery, as both become thinner
BEND_FRACTION = 0.5  # of a path's deviation from its chord; the rest is mostly the artery winding around the bronchus
END_OFFSET_MM = 2.0  # how much nearer to the target than its artery it may end

# The weights of the terms of an exit point's score, from a softmax regression over each target's candidates. Lower is
# better. docs/planning.md states the sample.
SCORE_WEIGHTS = {
    "path_cost": 0.17,
    "length_mm": 0.15,
    "tip_angle": 10.0,
    "vessel_angle": 1.0,
    "trunk_angle": 2.4,
    "clearance_mm": -2.9,
    "log_radius": -5.8,
    "near_wall": 1.4,
    "far_wall": 2.2,
}
TYPICAL_COST = 0.67  # per millimeter of a path; it is assumed for a straight line
TIP_CHORD_MM, TRUNK_CHORD_MM, CLEARANCE_PROBE_MM = 4.0, 30.0, 4.0
RADIUS_RANGE_MM = (0.5, 2.5)
# The rays from an exit point on which the CT may show the start of a bronchus that the mask lacks.
RAY_CONES = ((0.0, 1), (0.25, 8), (0.55, 14))  # the tangent of the angle to the target's direction, and the ray count
RAY_LENGTHS_MM = {"near_wall": 3, "far_wall": 5}  # beyond the airway's radius, by term
WALL_RANGE_HU, WALL_OFFSET_HU = (-1000, 0), 1050
KNOWN_LUMEN_MARGIN_MM = 1.2
MAX_EXTRA_SCORE = 6.0  # of an alternative, over the best route


def find_search_indices(selector: ExitPointSelector, target_mm: np.ndarray, radius_mm: float) -> np.ndarray:
    """Return the indices of the centerline points that are near to, and head for, a ball around `target_mm`."""
    offsets = target_mm - selector.points
    distances_mm = np.linalg.norm(offsets, axis=1) - radius_mm
    angles = np.radians(compute_angle_deg(selector.compute_directions(DIRECTION_CHORD_MM), offsets))
    costs = np.where(distances_mm <= MAX_DISTANCE_MM, DISTANCE_COST * distances_mm + ANGLE_COST * angles**2, np.inf)
    return np.flatnonzero(costs < costs.min() + MAX_EXTRA_SEARCH_COST)


def extend_through_waypoints(selector: ExitPointSelector, target_mm: np.ndarray, waypoints_mm: np.ndarray) -> ExitPoint:
    """Return the exit point nearest to the first of the (n, 3) `waypoints_mm`, extended through them to the target."""
    index = int(np.linalg.norm(selector.points - waypoints_mm[0], axis=1).argmin())
    extension = Extension("waypoints", np.vstack([selector.points[index], waypoints_mm, target_mm]))
    return replace(selector.create_exit(index, target_mm), extension=extension)


def extend_along_vessels(
    selector: ExitPointSelector,
    indices: np.ndarray,
    target_mm: np.ndarray,
    lesion: Lesion | None,
    neighborhood: Neighborhood,
) -> list[ExitPoint]:
    """Return the extended exit points from which a vessel leads to the target, the best first and one per branch.

    Args:
        indices: the result of `find_search_indices`. `neighborhood` must cover these points and the lesion.
    """
    indices, curves, terms = _trace_candidates(selector, indices, target_mm, lesion, neighborhood)
    exits = []
    for row in _rank_candidates(selector.branch_ids[indices], terms):
        chord = np.linspace(curves[row, 0], curves[row, -1], curves.shape[1])
        curve = chord + BEND_FRACTION * (curves[row] - chord)
        arc_lengths_mm = compute_arc_lengths(curve)
        positions_mm = np.linspace(0, arc_lengths_mm[-1], int(arc_lengths_mm[-1]) + 2)
        extension = Extension("vessel", interpolate_path(curve, arc_lengths_mm, positions_mm))
        exits.append(replace(selector.create_exit(indices[row], target_mm), extension=extension))
    return exits


def rank_exits_by_direction(
    selector: ExitPointSelector, indices: np.ndarray, target_mm: np.ndarray, neighborhood: Neighborhood
) -> list[ExitPoint]:
    """Return exit points as `extend_along_vessels` does, but scored on straight lines, and without an extension."""
    if not len(indices):
        return []
    chords = np.linspace(selector.points[indices], target_mm, len(SAMPLE_FRACTIONS), axis=1)
    terms = _compute_score_terms(selector, indices, chords, target_mm, neighborhood)
    rows = _rank_candidates(selector.branch_ids[indices], terms | {"path_cost": TYPICAL_COST * terms["length_mm"]})
    return [selector.create_exit(index, target_mm) for index in indices[rows]]


def _rank_candidates(branch_ids: np.ndarray, terms: dict[str, np.ndarray]) -> np.ndarray:
    """Return the row of each branch's best candidate, the best first, up to `MAX_EXTRA_SCORE` above its score."""
    scores = sum((SCORE_WEIGHTS[name] * values for name, values in terms.items()), np.zeros(len(branch_ids)))
    rows = np.argsort(scores)[: np.count_nonzero(scores <= scores.min(initial=np.inf) + MAX_EXTRA_SCORE)]
    return rows[np.sort(np.unique(branch_ids[rows], return_index=True)[1])]


def _trace_candidates(
    selector: ExitPointSelector,
    indices: np.ndarray,
    target_mm: np.ndarray,
    lesion: Lesion | None,
    neighborhood: Neighborhood,
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Return the m of `indices` from which a vessel leads to the target, their (m, s, 3) curves and their terms."""
    target_points_mm = lesion.boundary_points_mm if lesion else target_mm[None]
    graph = VesselGraph(neighborhood, np.vstack([selector.points[indices], target_points_mm]), SEARCH_MARGIN_MM)
    if not len(indices) or not len(graph.points_mm):
        return indices[:0], np.zeros((0, len(SAMPLE_FRACTIONS), 3)), {}
    end_gaps_mm = np.linalg.norm(graph.points_mm - target_mm, axis=1)
    if lesion:
        is_near = end_gaps_mm < np.linalg.norm(target_points_mm - target_mm, axis=1).max() + MAX_END_GAP_MM
        end_gaps_mm[is_near] = lesion.compute_distances_mm(graph.points_mm[is_near])
    node_costs, successors = graph.find_paths(np.where(end_gaps_mm < MAX_END_GAP_MM, GAP_COST * end_gaps_mm, np.inf))

    exits_mm, directions = selector.points[indices], selector.compute_directions(DIRECTION_CHORD_MM)[indices]
    ranks = range(1, min(START_NODE_COUNT, len(node_costs)) + 1)
    distances_mm, node_ids = KDTree(graph.points_mm, balanced_tree=False).query(exits_mm, ranks)
    gaps_mm = distances_mm - selector.radii_mm[indices, None]
    backward_mm = ((exits_mm[:, None] - graph.points_mm[node_ids]) * directions[:, None]).sum(2).clip(0)
    costs = node_costs[node_ids] + START_DISTANCE_COST * distances_mm + backward_mm
    costs += np.where(gaps_mm <= MAX_START_GAP_MM, GAP_COST * (gaps_mm - FREE_START_GAP_MM).clip(0), np.inf)
    starts = np.arange(len(indices)), costs.argmin(1)

    path_ids = _sample_paths(node_ids[starts], successors)
    paths = graph.points_mm[path_ids]
    curves = _infer_bronchi(paths, exits_mm, target_mm, end_gaps_mm[path_ids[:, -1]])
    terms = _compute_score_terms(selector, indices, curves, target_mm, neighborhood)
    terms["path_cost"] = costs[starts]
    is_valid = np.isfinite(costs[starts]) & (np.median(graph.vesselness[path_ids], 1) >= MIN_MEDIAN_VESSELNESS)
    is_valid &= np.percentile(graph.roundness[path_ids], 25, axis=1) >= MIN_ROUNDNESS
    is_valid &= terms["length_mm"] <= MAX_TORTUOSITY * np.linalg.norm(curves[:, -1] - exits_mm, axis=1)
    is_valid &= terms["vessel_angle"] <= np.radians(MAX_EXIT_ANGLE_DEG) ** 2
    return indices[is_valid], curves[is_valid], {name: values[is_valid] for name, values in terms.items()}


def _sample_paths(start_ids: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """Return the (m, s) nodes at `SAMPLE_FRACTIONS` of the path from each of `start_ids`."""
    columns = [start_ids]
    while (successors[columns[-1]] != columns[-1]).any():
        columns.append(successors[columns[-1]])
    node_ids = np.column_stack(columns)
    step_counts = np.count_nonzero(np.diff(node_ids), axis=1, keepdims=True)
    return np.take_along_axis(node_ids, np.rint(SAMPLE_FRACTIONS * step_counts).astype(int), 1)


def _infer_bronchi(
    paths: np.ndarray, exits_mm: np.ndarray, target_mm: np.ndarray, end_gaps_mm: np.ndarray
) -> np.ndarray:
    """Return smooth curves beside the (m, s, 3) vessel `paths`, which start at the (m, 3) `exits_mm`."""
    fractions = SAMPLE_FRACTIONS[:, None]

    def compute_kernel(centers: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * ((fractions - centers) / SMOOTHING_FRACTION) ** 2)

    # Subtracting the reflections about both ends keeps the ends fixed.
    kernel, *reflections = map(compute_kernel, (SAMPLE_FRACTIONS, -SAMPLE_FRACTIONS, 2 - SAMPLE_FRACTIONS))
    chords = paths[:, :1] * (1 - fractions) + paths[:, -1:] * fractions
    curves = chords + (kernel - sum(reflections)) / kernel.sum(1).max() @ (paths - chords)
    end_offsets = normalize_vectors(target_mm - paths[:, -1]) * np.minimum(end_gaps_mm, END_OFFSET_MM)[:, None]
    curves += (1 - fractions) ** OFFSET_EXPONENT * (exits_mm - paths[:, 0])[:, None] + fractions * end_offsets[:, None]
    curves[:, 0] = exits_mm
    return curves


def _compute_score_terms(
    selector: ExitPointSelector,
    indices: np.ndarray,
    curves: np.ndarray,
    target_mm: np.ndarray,
    neighborhood: Neighborhood,
) -> dict[str, np.ndarray]:
    """Measure how plausible each of the (m, s, 3) `curves` is as a bronchus from the centerline point at `indices`.

    A bronchus continues its parent's direction, enters lung that no other airway supplies, and comes from a wide
    parent if it is long. Angles are in radians, and all but the tip's are squared.
    """
    exits_mm = curves[:, 0]
    chords, first_halves = target_mm - exits_mm, curves[:, curves.shape[1] // 2] - exits_mm

    def compute_angles(vectors: np.ndarray, chord_mm: float) -> np.ndarray:
        return np.radians(compute_angle_deg(selector.compute_directions(chord_mm)[indices], vectors))

    return {
        "length_mm": np.linalg.norm(np.diff(curves, axis=1), axis=2).sum(1),
        "tip_angle": compute_angles(chords, TIP_CHORD_MM),
        "vessel_angle": compute_angles(first_halves, DIRECTION_CHORD_MM) ** 2,
        "trunk_angle": compute_angles(chords, TRUNK_CHORD_MM) ** 2,
        "clearance_mm": selector.kd_tree.query(exits_mm + CLEARANCE_PROBE_MM * normalize_vectors(chords))[0],
        "log_radius": np.log(selector.radii_mm[indices].clip(*RADIUS_RANGE_MM)),
        **_measure_wall_densities(selector, indices, target_mm, neighborhood),
    }


def _measure_wall_densities(
    selector: ExitPointSelector, indices: np.ndarray, target_mm: np.ndarray, neighborhood: Neighborhood
) -> dict[str, np.ndarray]:
    """Return the terms that are low where the airway's wall is open toward the target, at the origin of a bronchus.

    Each is the log of the highest density on the first part of a ray, for the least dense ray that leaves the tree.
    """
    exits_mm = selector.points[indices]
    axes = normalize_vectors(target_mm - exits_mm)
    cones = [axes[:, None] + tangent * compute_radial_directions(axes, count) for tangent, count in RAY_CONES]
    distances_mm = selector.radii_mm[indices, None, None] + np.arange(max(RAY_LENGTHS_MM.values()) + 1)
    rays_mm = exits_mm[:, None, None] + normalize_vectors(np.hstack(cones))[:, :, None] * distances_mm[..., None]
    voxels = lps_to_voxels(rays_mm.reshape(-1, 3), neighborhood.scan.affine)
    hu = ndimage.map_coordinates(neighborhood.scan.hu, voxels.T, np.float32, order=1, mode="nearest")
    densities = hu.clip(*WALL_RANGE_HU).reshape(rays_mm.shape[:3]) + WALL_OFFSET_HU
    airway_distances_mm, nearest_indices = selector.kd_tree.query(rays_mm[:, :, -1])
    densities[airway_distances_mm <= selector.radii_mm[nearest_indices] + KNOWN_LUMEN_MARGIN_MM] = WALL_OFFSET_HU
    return {name: np.log(densities[..., : length + 1].max(2).min(1)) for name, length in RAY_LENGTHS_MM.items()}
