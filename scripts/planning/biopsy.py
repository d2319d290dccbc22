"""The measures of a route that decide a biopsy. docs/lesions.md defines them."""

from typing import Any

import numpy as np
from scipy import ndimage

from ..tree.tree import compute_arc_lengths, interpolate_path
from ..utils.components import label_voxel_components
from ..utils.coordinates import Grid, round_for_output, voxels_to_lps
from ..utils.groups import argmin_by_group, max_by_group
from ..utils.morphology import compute_bounded_distance
from ..utils.sparse_voxels import encode_voxels, find_voxels
from ..utils.vectors import normalize_vectors
from .exit_points import ExitPoint
from .lesion_finding import LesionFinding
from .neighborhood import Neighborhood
from .pleura import measure_ray_pleura
from .targets.lesion import Lesion

CONTACT_MM = 3.0  # a lumen this near to a lesion is separated from it by little more than its wall
HEADING_CHORD_MM, MIN_SURROUNDED_FRACTION = 5.0, 0.75
MIN_NEEDLE_MM = 5.0  # a shorter line has no stable direction
MIN_VESSEL_DIAMETER_MM, MAX_VESSEL_DISTANCE_MM = 2.0, 5.0
MAX_VESSEL_RADIUS_MM = 9.0
MIN_VESSEL_CONTRAST_HU, LESION_SURFACE_MM = 300, 1.5
MAX_CRANIAL_DEG = 30.0  # beyond this, a C-arm hits the patient or the table


def measure_biopsy(
    route: dict[str, Any],
    exit_point: ExitPoint,
    target_mm: np.ndarray,
    finding: LesionFinding,
    neighborhood: Neighborhood | None,
    catheter_mm: float,
) -> dict[str, Any]:
    """Return the `biopsy` of a `route` that has its `scope` and `extension`.

    Args:
        target_mm: the (3,) LPS point that the needle aims at.
        neighborhood: the CT around the target and the route's end. Without it, the fields that need the CT are null.
    """
    points, lesion = exit_point.concatenate_profile("points"), finding.lesion
    path = np.concatenate([points, route["extension"]["points"]]) if route["extension"] else points
    start_mm = _find_needle_start(path, target_mm, lesion)
    direction, length_mm = normalize_vectors(target_mm - start_mm), float(np.linalg.norm(target_mm - start_mm))
    crosses_pleura, pleura_mm, vessels = None, np.nan, None
    if neighborhood is not None and finding.in_lung is not None:
        crosses_pleura, pleura_mm = measure_ray_pleura(start_mm, target_mm, neighborhood)
        pleura_mm = pleura_mm if finding.in_lung else np.nan
        if finding.in_lung and not crosses_pleura:  # the vessel mask lacks the heart and the great vessels
            overshoot_mm = lesion.radius_mm if lesion else 0
            vessels = _find_vessels(start_mm, direction, length_mm + overshoot_mm, lesion, neighborhood)
    stop_index, stop_reason, _ = exit_point.find_stop(catheter_mm)
    return {
        "bronchus_sign": lesion and _classify_bronchus_sign(exit_point, lesion),
        "distance_to_edge_mm": lesion and round_for_output(lesion.compute_distances_mm(points[-1:])[0]),
        "needle_line": {
            "start": round_for_output(start_mm),
            "end": round_for_output(target_mm),
            "length_mm": round_for_output(length_mm),
            "crosses_pleura": crosses_pleura,
        },
        "pleura_along_needle_mm": round_for_output(pleura_mm),
        "vessels": vessels,
        "catheter": {
            "diameter_mm": catheter_mm,
            "beyond_scope_mm": round_for_output(
                max(round_for_output(compute_arc_lengths(points)[stop_index]) - route["scope"]["reach_mm"], 0)
            ),
            "point": round_for_output(points[stop_index]),
            "stopped_by": stop_reason,
            "distance_to_target_mm": round_for_output(np.linalg.norm(target_mm - points[stop_index])),
        },
        "c_arm": compute_c_arm_angles(direction),
    }


def compute_c_arm_angles(direction: np.ndarray) -> dict[str, Any]:
    """Return the view nearest to the frontal one whose beam is perpendicular to a (3,) LPS `direction`.

    The angles are DICOM's positioner primary and secondary angle: those of the detector, relative to the patient.
    """
    lao, cranial = np.radians(np.mgrid[-90:91, -MAX_CRANIAL_DEG : MAX_CRANIAL_DEG + 1].reshape(2, -1))
    beams = np.column_stack([np.sin(lao) * np.cos(cranial), -np.cos(lao) * np.cos(cranial), np.sin(cranial)])
    is_side_on = np.abs(beams @ direction) <= np.sin(np.radians(0.5)) + 1e-6  # within half a step
    index = (is_side_on - beams[:, 1] / 2).argmax()
    lao_deg, cranial_deg = round(np.degrees(lao[index])), round(np.degrees(cranial[index]))
    labels = [f"{'LAO' if lao_deg > 0 else 'RAO'} {abs(lao_deg)}°" if lao_deg else "AP"]
    labels += [f"{'cranial' if cranial_deg > 0 else 'caudal'} {abs(cranial_deg)}°"] * bool(cranial_deg)
    return {"lao_deg": lao_deg, "cranial_deg": cranial_deg, "label": ", ".join(labels)}


def _find_needle_start(path: np.ndarray, target_mm: np.ndarray, lesion: Lesion | None) -> np.ndarray:
    """Return the last point of `path` that is outside `lesion` and at least `MIN_NEEDLE_MM` from the target."""
    arc_lengths_mm = compute_arc_lengths(path)
    points = interpolate_path(path, arc_lengths_mm, np.arange(arc_lengths_mm[-1], 0, -0.5))
    is_valid = np.linalg.norm(points - target_mm, axis=1) >= MIN_NEEDLE_MM
    return points[(is_valid & ~lesion.contains_points(points) if lesion else is_valid).argmax()]


def _classify_bronchus_sign(exit_point: ExitPoint, lesion: Lesion) -> str:
    """Return `into`, `beside` or `none`, from the points of the route at which the lumen was observed."""
    points, diameters_mm, is_bridged = map(exit_point.concatenate_profile, ("points", "diameters_mm", "bridged"))
    gaps_mm = lesion.compute_distances_mm(points) - diameters_mm / 2
    indices = np.flatnonzero(~is_bridged & (gaps_mm <= CONTACT_MM))
    if not len(indices):
        return "none"
    # A lesion ends the visible lumen of the bronchus that it fills, so a heading that hits it counts as entering it.
    arc_lengths_mm = compute_arc_lengths(points)
    chord_starts = interpolate_path(points, arc_lengths_mm, arc_lengths_mm[indices] - HEADING_CHORD_MM)
    headings = normalize_vectors(points[indices] - chord_starts)
    is_last = (indices == len(points) - 1) | np.append(is_bridged[1:], False)[indices]
    reaches_mm = is_last * (CONTACT_MM + diameters_mm[indices] / 2 + 1)
    ahead = points[indices] + np.linspace(0, 1, 10)[:, None, None] * reaches_mm[:, None] * headings
    # An outline may spare the lumen that passes through it, so being surrounded counts too.
    normals = np.linalg.svd(headings[:, None])[2][:, 1:]
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    radii_mm = diameters_mm[indices, None, None] / 2 + CONTACT_MM
    around = points[indices, None] + radii_mm * (np.column_stack([np.cos(angles), np.sin(angles)]) @ normals)
    is_inside = lesion.contains_points(around.reshape(-1, 3)).reshape(len(indices), -1)
    is_surrounded = is_inside.mean(1) >= MIN_SURROUNDED_FRACTION
    return "into" if is_surrounded.any() or lesion.contains_points(ahead.reshape(-1, 3)).any() else "beside"


def _find_vessels(
    start_mm: np.ndarray, direction: np.ndarray, length_mm: float, lesion: Lesion | None, neighborhood: Neighborhood
) -> list[dict[str, Any]]:
    """Return each connected stretch of large vessel near a line segment, the nearest first."""
    mask, spacing_mm = neighborhood.vessels.mask, neighborhood.spacing_mm
    voxels = find_voxels(mask)
    points = voxels_to_lps(voxels, neighborhood.affine)
    nearest_points = start_mm + ((points - start_mm) @ direction).clip(0, length_mm)[:, None] * direction
    distances_mm = (np.linalg.norm(points - nearest_points, axis=1) - spacing_mm.min() / 2).clip(0)
    is_kept = distances_mm <= MAX_VESSEL_DISTANCE_MM + MAX_VESSEL_RADIUS_MM
    if lesion and len(lesion_voxels := lesion.find_voxels(Grid(mask.shape, neighborhood.affine))):
        # The vessel mask may include parts of the lesion. A vessel in it or on its surface must be clearly denser.
        min_hu = np.median(neighborhood.hu[tuple(lesion_voxels.T)]) + MIN_VESSEL_CONTRAST_HU
        is_doubtful = is_kept & (neighborhood.hu[tuple(voxels.T)] < min_hu)
        is_kept[is_doubtful] = lesion.compute_distances_mm(points[is_doubtful]) > LESION_SURFACE_MM
    voxels, points, distances_mm = voxels[is_kept], points[is_kept], distances_mm[is_kept]
    if not (is_near := distances_mm <= MAX_VESSEL_DISTANCE_MM).any():
        return []
    # Those parts also inflate `radius_mm`, which the shape of the remaining voxels therefore limits.
    radii_mm = neighborhood.vessels.radius_mm[tuple(voxels.T)]
    diameters_mm = 2 * np.minimum(radii_mm, _compute_inscribed_radii_mm(voxels, spacing_mm))
    if not len(rows := np.flatnonzero(is_near & (diameters_mm >= MIN_VESSEL_DIAMETER_MM))):
        return []
    labels = label_voxel_components(encode_voxels(voxels[rows]), faces_only=False)
    nearest_rows, diameters_mm = (
        rows[argmin_by_group(labels, distances_mm[rows])],
        max_by_group(labels, diameters_mm[rows]),
    )
    return [
        {
            "diameter_mm": round_for_output(diameters_mm[label]),
            "distance_mm": round_for_output(distances_mm[nearest_rows[label]]),
            "point": round_for_output(points[nearest_rows[label]]),
        }
        for label in distances_mm[nearest_rows].argsort(kind="stable")
    ]


def _compute_inscribed_radii_mm(voxels: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return, for each of the (N, 3) `voxels` of a mask, the radius of the largest inscribed ball near it."""
    indices = tuple((voxels - voxels.min(0) + 1).T)
    background = np.ones(np.ptp(voxels, axis=0) + 3, bool)
    background[indices] = False
    depths_mm = compute_bounded_distance(background, spacing_mm, MAX_VESSEL_RADIUS_MM)
    return ndimage.maximum_filter(depths_mm, (MAX_VESSEL_RADIUS_MM / spacing_mm).astype(int) | 1)[indices]
