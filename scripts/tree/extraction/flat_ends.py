"""Extension of centerlines to flat ends, such as a trachea truncated by the field of view.

Tube fitting models every end as a hemisphere, so a fitted centerline terminates before a flat end.
"""

import numpy as np

from ...utils.vectors import normalize_vectors
from .centerlines import Centerlines
from .cross_sections import cast_rays, compute_radial_directions
from .lumen import Lumen

MAX_FLAT_ROUNDNESS = 0.4  # a plane has roundness 0 and a hemisphere 1
MIN_RESOLVED_RADIUS_VOXELS = 3.0  # at a smaller radius, rays cannot distinguish flat ends from round ends
FLAT_END_OFFSET_RADII = 0.7  # a fitted hemisphere's center lies this far before a flat end, where the volumes match
# Thin ends are flat if the flat model's error count is at most this ratio times the round model's, minus the margin.
MAX_ERROR_RATIO, ERROR_MARGIN_VOXELS = 0.5, 3


def extend_flat_ends(centerlines: Centerlines, lumen: Lumen) -> Centerlines:
    """Extend the root and the terminal branches to the end of the lumen wherever that end is flat.

    A single thin end has too few voxels to show its shape. Thin ends are therefore classified together, on the
    assumption that one tool produced them all.
    """
    endpoints = np.append(0, centerlines.last_indices[centerlines.is_terminal])
    branch_ids, radii_mm = centerlines.branch_ids[endpoints], centerlines.radii_mm[endpoints]
    inward_signs = np.where(endpoints == 0, 1, -1)
    # An end may be dilated, so its radius is bounded by the mean of its branch.
    tube_radii_mm = np.minimum(radii_mm, centerlines.average_per_branch(centerlines.radii_mm)[branch_ids])
    setbacks_mm = np.minimum(tube_radii_mm, centerlines.lengths_mm[branch_ids] / 2)
    origins = centerlines.interpolate_at_offset(endpoints, inward_signs * setbacks_mm)
    inner_points = centerlines.interpolate_at_offset(endpoints, inward_signs * (setbacks_mm + 2 * tube_radii_mm))
    directions = normalize_vectors(origins - inner_points)

    spacing_mm = np.where(endpoints == 0, lumen.mean_spacing_mm, lumen.max_spacing_mm)
    is_thin = radii_mm < MIN_RESOLVED_RADIUS_VOXELS * spacing_mm
    are_thin_ends_flat = _are_thin_ends_flat(
        lumen, centerlines.points[endpoints[is_thin]], directions[is_thin], radii_mm[is_thin]
    )
    distances_mm = np.where(is_thin & are_thin_ends_flat, setbacks_mm + FLAT_END_OFFSET_RADII * radii_mm, np.nan)
    distances_mm[~is_thin] = [
        _measure_flat_end_distance(lumen, origin, direction)
        for origin, direction in zip(origins[~is_thin], directions[~is_thin], strict=True)
    ]

    points, is_kept = centerlines.points.copy(), np.ones(len(centerlines.points), bool)
    for end_index in np.flatnonzero(np.isfinite(distances_mm)):
        point_index = endpoints[end_index]
        from_end_mm = np.abs(centerlines.arc_lengths_mm - centerlines.arc_lengths_mm[point_index])
        is_kept &= (centerlines.branch_ids != branch_ids[end_index]) | (from_end_mm >= setbacks_mm[end_index])
        points[point_index], is_kept[point_index] = (
            origins[end_index] + directions[end_index] * distances_mm[end_index],
            True,
        )
    return centerlines.replace_points(points).select_points(is_kept)


def _measure_flat_end_distance(lumen: Lumen, origin: np.ndarray, direction: np.ndarray) -> float:
    """Return the distance in mm to the end of the lumen if that end is a plane at any tilt, or NaN if it is round."""
    radius_mm = lumen.compute_wall_distance(origin)
    # Parallel rays from 6 concentric rings of 12 points each.
    ring_radii = np.sqrt(np.linspace(0.02, 0.8, 6))
    offsets = (ring_radii[:, None, None] * compute_radial_directions(direction[None], 12)).reshape(-1, 3)
    directions, limit_mm = np.tile(direction, (len(offsets), 1)), np.full(len(offsets), 6 * radius_mm)
    lengths_mm, _ = cast_rays(lumen, origin + radius_mm * offsets, directions, 0 * limit_mm, limit_mm)
    hemisphere_mm = radius_mm * np.sqrt(1 - (offsets**2).sum(1))
    roundness = np.polyfit(hemisphere_mm, lengths_mm, 1)[0]  # a tilt of the plane cancels within each ring
    return float(lengths_mm[:12].mean()) - lumen.min_spacing_mm / 4 if roundness < MAX_FLAT_ROUNDNESS else np.nan


def _are_thin_ends_flat(lumen: Lumen, tips: np.ndarray, directions: np.ndarray, radii_mm: np.ndarray) -> bool:
    """Return whether flat ends predict the voxels around `tips` clearly better than the fitted hemispheres."""
    flat_errors = round_errors = 0
    for tip, direction, radius_mm in zip(tips, directions, radii_mm, strict=True):
        half_size = np.ceil(np.linalg.norm(lumen.inverse_axes, axis=1) * 1.25 * radius_mm).astype(int)
        center = np.rint(lumen.mm_to_voxels(tip)).astype(int)
        voxels = np.indices(2 * half_size + 1).reshape(3, -1).T - half_size + center
        offsets = (lumen.voxels_to_mm(voxels) - tip) / radius_mm
        axial_offsets, squared_norms = offsets @ direction, (offsets**2).sum(1)
        in_flat_model = axial_offsets < FLAT_END_OFFSET_RADII
        models_differ = (
            (axial_offsets > 0) & (squared_norms - axial_offsets**2 < 0.9) & (in_flat_model != (squared_norms < 1))
        )
        matches_flat = lumen.contains(voxels[models_differ]) == in_flat_model[models_differ]
        flat_errors, round_errors = flat_errors + (~matches_flat).sum(), round_errors + matches_flat.sum()
    return flat_errors <= MAX_ERROR_RATIO * round_errors - ERROR_MARGIN_VOXELS
