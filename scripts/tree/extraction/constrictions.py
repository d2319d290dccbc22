"""Constrictions: the places where a wide airway narrows sharply and widens again, as at a web or a bridged closure."""

import numpy as np
from scipy.spatial import KDTree

from .centerlines import Centerlines
from .skeleton import Skeleton

WINDOW_MM = 20.0  # the airway's caliber is the largest radius within this distance, on the narrower side
MIN_CALIBER_MM = 2.0  # in a thinner airway, a change of radius may be voxelization
MAX_RADIUS_FRACTION = 0.55  # of the caliber, in a constriction
OPENING_RADIUS_FRACTION = 0.4  # of the caliber; the tube fit and smoothing would miss a narrower opening
MIN_BEND_MM, BEND_PER_OFFSET = 3.0, 1.5  # the Gaussian sigma of a centerline's deflection toward an opening


def find_constrictions(skeleton: Skeleton) -> np.ndarray:
    """Return, for each node, the radius in mm of the airway around it if it is in a constriction, and otherwise 0."""
    radii_mm, ancestors = skeleton.radii_mm, skeleton.parents
    proximal_mm, distal_mm = radii_mm.copy(), radii_mm.copy()
    for _ in range(int(WINDOW_MM / max(skeleton.edge_lengths_mm.mean(), 0.1))):
        np.maximum(proximal_mm, radii_mm[ancestors], out=proximal_mm)
        np.maximum.at(distal_mm, ancestors, radii_mm)
        ancestors = skeleton.parents[ancestors]
    calibers_mm = np.minimum(proximal_mm, distal_mm)
    return calibers_mm * ((calibers_mm >= MIN_CALIBER_MM) & (radii_mm < MAX_RADIUS_FRACTION * calibers_mm))


def find_openings(skeleton: Skeleton) -> np.ndarray:
    """Return the (K, 3) nodes in the narrowest parts of the constrictions."""
    return skeleton.points[skeleton.radii_mm < OPENING_RADIUS_FRACTION * find_constrictions(skeleton)]


def deflect_through_openings(centerlines: Centerlines, openings: np.ndarray, tolerance_mm: float) -> Centerlines:
    """Bend the centerlines smoothly through the (K, 3) `openings`, if they miss one by over `tolerance_mm`."""
    if not len(openings):
        return centerlines
    nearest_indices = KDTree(centerlines.points).query(openings)[1]
    offsets_mm, points = openings - centerlines.points[nearest_indices], centerlines.points.copy()
    is_missed = np.linalg.norm(offsets_mm, axis=1) > tolerance_mm
    for branch_id in np.unique(centerlines.branch_ids[nearest_indices[is_missed]]):
        indices = np.flatnonzero(centerlines.branch_ids == branch_id)
        is_in_branch = centerlines.branch_ids[nearest_indices] == branch_id
        distances_mm = np.abs(
            centerlines.from_start_mm[indices, None] - centerlines.from_start_mm[nearest_indices[is_in_branch]]
        )
        nearest_mm = distances_mm.min(1, keepdims=True)
        weights = np.exp(nearest_mm - distances_mm)
        shifts_mm = weights @ offsets_mm[is_in_branch] / weights.sum(1, keepdims=True)
        sigmas_mm = np.maximum(BEND_PER_OFFSET * np.linalg.norm(shifts_mm, axis=1, keepdims=True), MIN_BEND_MM)
        to_junction_mm = np.minimum(centerlines.from_start_mm, centerlines.to_end_mm)[indices, None]
        ramps = (2 * to_junction_mm / (to_junction_mm + nearest_mm + 1e-9)).clip(max=1)  # junctions do not move
        points[indices] += shifts_mm * np.exp(-0.5 * (nearest_mm / sigmas_mm) ** 2) * ramps
    return centerlines.replace_points(points)
