"""Distances to the pleura, which is the surface of the lung mask except where the airways enter it."""

import numpy as np
from scipy.spatial import KDTree

from ..tree.tree import compute_arc_lengths, interpolate_path
from ..utils.coordinates import lps_to_voxels, voxels_to_lps
from ..utils.sparse_voxels import find_voxels
from ..utils.vectors import normalize_vectors
from .neighborhood import Neighborhood
from .targets.lesion import Lesion

SEARCH_MARGINS_MM = (12, 26, 42, 70)  # around a lesion; no point of a lung is deeper than the last
VOXEL_HALF_WIDTH = 0.25  # of an outline; the corners of whole voxels protrude from its surface, and bias a minimum
AIRWAY_WALL_MM = 5.0  # the lung mask omits the central airways with their walls
MAX_RAY_MM, RAY_STEP_MM, RAY_STRETCH_COUNT = 350, 0.25, 10
TOLERANCE_MM = 2.0  # of the lung mask
IN_LUNG, OUTSIDE_SCAN = 1, -1  # states of a point on a ray; 0 is other tissue


def measure_pleural_distance_mm(lesion: Lesion, neighborhood: Neighborhood) -> float:
    """Return the shortest distance from `lesion` to the pleura; NaN if the scan ends nearer than that."""
    corners = np.array([lesion.boundary_points_mm.min(0), lesion.boundary_points_mm.max(0)])
    scan = neighborhood.scan
    voxels = lps_to_voxels(lesion.boundary_points_mm, scan.affine)
    visible_mm = ((np.minimum(voxels, np.array(scan.hu.shape) - 1 - voxels) + 0.5) * scan.spacing_mm).min()
    for margin_mm in SEARCH_MARGINS_MM:
        region = Neighborhood.from_points(neighborhood.lungs, lesion.boundary_points_mm, margin_mm)
        points = voxels_to_lps(np.concatenate([_find_surface(region, axis) for axis in range(3)]), region.affine)
        points = points[~_is_near_airway(points, region)]
        if len(points):
            center_distances_mm = np.linalg.norm(points - corners.mean(0), axis=1)
            is_candidate = center_distances_mm <= center_distances_mm.min() + np.linalg.norm(corners[1] - corners[0])
            distance_mm = lesion.compute_distances_mm(points[is_candidate], VOXEL_HALF_WIDTH).min()
            if distance_mm <= margin_mm:
                return float(distance_mm) if distance_mm <= max(visible_mm, TOLERANCE_MM) else np.nan
    return np.nan


def measure_ray_pleura(start_mm: np.ndarray, end_mm: np.ndarray, neighborhood: Neighborhood) -> tuple[bool, float]:
    """Follow the ray from one LPS point through another.

    Returns:
        Whether it crosses the pleura between the points, and how far beyond the second it leaves the lung. That
        distance is NaN if the second point is outside the lungs, or if the ray leaves the scan first.
    """
    direction, states_before = normalize_vectors(end_mm - start_mm), set()
    positions_mm = np.arange(-np.linalg.norm(end_mm - start_mm), MAX_RAY_MM, RAY_STEP_MM)
    was_in_lung = False
    # A box around the whole ray would be most of the scan.
    for stretch_mm in np.array_split(positions_mm, RAY_STRETCH_COUNT):
        states, is_known = _sample_states(end_mm + stretch_mm[:, None] * direction, neighborhood)
        stretch_mm, states = stretch_mm[is_known], states[is_known]
        states_before |= set(states[stretch_mm < -TOLERANCE_MM])
        is_exit = (states != IN_LUNG) & (stretch_mm >= 0)
        stop = is_exit.argmax() if is_exit.any() else len(states)
        was_in_lung |= bool(((states == IN_LUNG) & (stretch_mm >= -TOLERANCE_MM))[:stop].any())
        if is_exit.any():
            is_pleura = was_in_lung and states[stop] != OUTSIDE_SCAN
            return len(states_before) > 1, float(stretch_mm[stop]) if is_pleura else np.nan
    return len(states_before) > 1, np.nan


def leaves_lungs(path_mm: np.ndarray, neighborhood: Neighborhood) -> bool:
    """Return whether an (N, 3) LPS polyline runs outside the lungs for longer than the mask's error explains."""
    arc_lengths_mm = compute_arc_lengths(path_mm)
    points = interpolate_path(path_mm, arc_lengths_mm, np.arange(0, arc_lengths_mm[-1] + RAY_STEP_MM, RAY_STEP_MM))
    states, is_known = _sample_states(points, neighborhood)
    return bool(np.count_nonzero(states[is_known] != IN_LUNG) * RAY_STEP_MM > 2 * TOLERANCE_MM)


def _find_surface(region: Neighborhood, axis: int) -> np.ndarray:
    """Return the (N, 3) voxel coordinates at which the lungs' surface crosses the lines of voxels along `axis`.

    The HU are interpolated, because the steps of the mask of thick slices would shorten the distance to it.
    """
    voxels, step = find_voxels(np.diff(region.lung_mask, axis=axis)), np.eye(3, dtype=int)[axis]
    first, second = (
        region.hu[tuple(ends.T)] - (region.lungs.cells.pleura_hu - 0.5) for ends in (voxels, voxels + step)
    )
    fractions = np.divide(first, first - second, out=np.full(len(voxels), 0.5), where=first * second < 0)
    return voxels + fractions[:, None] * step


def _sample_states(points_mm: np.ndarray, neighborhood: Neighborhood) -> tuple[np.ndarray, np.ndarray]:
    """Return the states of (N, 3) LPS points, and whether each is known, which it is not in a central airway."""
    region = Neighborhood.from_points(neighborhood.lungs, points_mm, AIRWAY_WALL_MM)
    states = region.sample_volume(region.lung_mask.astype(np.int8), points_mm, outside_value=OUTSIDE_SCAN)
    return states, (states == IN_LUNG) | ~_is_near_airway(points_mm, region)


def _is_near_airway(points_mm: np.ndarray, region: Neighborhood) -> np.ndarray:
    """Return whether each of (N, 3) LPS points is within the wall of an airway that the lung mask omits."""
    airway_points = voxels_to_lps(find_voxels(region.airways & ~region.lung_mask), region.affine)
    return np.isfinite(KDTree(airway_points).query(points_mm, distance_upper_bound=AIRWAY_WALL_MM)[0])
