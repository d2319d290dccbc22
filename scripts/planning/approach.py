"""A target's lesion and the exit points that lead to it: found on the CT, or restored from a plan that was."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..segmentation.lung_segmentation import Lungs
from .biopsy import CONTACT_MM
from .exit_points import ExitPoint, ExitPointSelector, Extension
from .extension import (
    SEARCH_MARGIN_MM,
    extend_along_vessels,
    extend_through_waypoints,
    find_search_indices,
    rank_exits_by_direction,
)
from .lesion_finding import OUTSIDE_NOTE, LesionFinding, find_lesion
from .neighborhood import Neighborhood
from .pleura import leaves_lungs
from .pleural_cavity import is_in_opaque_cavity
from .targets.lesion import Lesion
from .targets.target import Target

POINT_MARGIN_MM, LESION_MARGIN_MM = 35.0, 25.0  # a neighborhood covers this much around a point and a lesion's sphere
NO_VESSEL_NOTE = "No vessel was found that leads to it from an airway, so no route is extended."
OPAQUE_NOTE = (
    "It is in a part of the chest without aerated lung, such as a collapsed lobe, a large mass or an effusion. The "
    "pleura and the vessels are not visible there, and no outline is grown."
)
WAYPOINTS_NOTE = "The path through its waypoints leaves the lungs. Check them."


@dataclass(frozen=True, eq=False)
class Approach:
    """What is known about the way to one target, beyond its distance from the tree.

    Attributes:
        exits: the exit points from which an airway, a vessel or the waypoints lead to it, the best first.
        neighborhood: the CT around it and all these exit points, if there is one.
    """

    finding: LesionFinding
    exits: list[ExitPoint]
    neighborhood: Neighborhood | None = None


def find_approach(
    selector: ExitPointSelector,
    target: Target,
    nearest_exits: Sequence[ExitPoint],
    lungs: Lungs | None,
) -> Approach:
    """Find the lesion and the exit points. `lungs` is None without the CT."""
    target_mm, waypoints_mm = np.array(target.point_mm), np.reshape(target.waypoints_mm, (-1, 3))
    exits = [extend_through_waypoints(selector, target_mm, waypoints_mm)] if len(waypoints_mm) else []
    finding = find_lesion(target, None)
    if lungs is None:
        return Approach(finding, exits)
    finding = find_lesion(target, _create_neighborhood(lungs, target_mm, finding.lesion))
    if finding.in_lung is False and is_in_opaque_cavity(lungs, selector.tree.branches[0].points[-1], target_mm):
        notes = (note for note in finding.notes if note != OUTSIDE_NOTE)
        finding = replace(finding, in_lung=None, notes=(OPAQUE_NOTE, *notes))
    indices = find_search_indices(selector, target_mm, finding.lesion.radius_mm if finding.lesion else 0)
    ends_mm = [exit_point.path[-1].points[exit_point.point_index] for exit_point in (*exits, *nearest_exits)]
    neighborhood = _create_neighborhood(
        lungs, target_mm, finding.lesion, *ends_mm, selector.points[indices], waypoints_mm[-1:]
    )
    if exits and finding.in_lung and leaves_lungs(np.vstack([ends_mm[0], waypoints_mm, target_mm]), neighborhood):
        finding = replace(finding, notes=(*finding.notes, WAYPOINTS_NOTE))
    exits = exits or _find_contacts(selector, target_mm, finding.lesion)
    if not exits and finding.in_lung is not False:
        exits = extend_along_vessels(selector, indices, target_mm, finding.lesion, neighborhood)
        if not exits:
            exits = rank_exits_by_direction(selector, indices, target_mm, neighborhood)
            finding = replace(finding, notes=(*finding.notes, NO_VESSEL_NOTE))
    return Approach(finding, exits, neighborhood)


def restore_approach(
    selector: ExitPointSelector, target: Target, saved_plan: dict[str, Any], route_notes: Collection[str]
) -> Approach:
    """Return the approach in a target's `saved_plan`, whose notes include `route_notes`, which are not restored."""
    notes = tuple(note for note in saved_plan["notes"] if note not in (*route_notes, *target.notes))
    finding = LesionFinding(None, "grown", saved_plan["in_lung"], notes=notes)
    if lesion := saved_plan["lesion"]:
        pleura_mm = np.nan if lesion["pleural_distance_mm"] is None else lesion["pleural_distance_mm"]
        outline = Lesion.from_dict(lesion["outline"])
        finding = LesionFinding(outline, lesion["source"], finding.in_lung, lesion["type"], pleura_mm, notes)
    exits = []
    for route in saved_plan["routes"]:
        distances_mm = np.linalg.norm(selector.points - route["points"][-1], axis=1)
        index = int(np.where(selector.branch_ids == route["branches"][-1], distances_mm, np.inf).argmin())
        extension = route["extension"] and Extension(
            route["extension"]["source"], np.array(route["extension"]["points"])
        )
        exits.append(replace(selector.create_exit(index, np.array(target.point_mm)), extension=extension))
    return Approach(finding, exits)


def restore_biopsy_measures(routes: Sequence[dict[str, Any]], saved_routes: Sequence[dict[str, Any]]) -> None:
    """Copy the biopsy measures that need the CT to each of `routes` from the saved route with the same points."""
    for route in routes:
        for saved_route in saved_routes:
            if saved_route["points"] == route["points"]:
                fields = ("needle_line", "pleura_along_needle_mm", "vessels")
                route["biopsy"] |= {field: saved_route["biopsy"][field] for field in fields}


def _create_neighborhood(
    lungs: Lungs, target_mm: np.ndarray, lesion: Lesion | None, *other_points_mm: np.ndarray
) -> Neighborhood:
    """Return the CT around the target, the whole of its `lesion`, and other (3,) or (n, 3) LPS points."""
    points_mm = np.vstack([target_mm, lesion.boundary_points_mm if lesion else target_mm, *other_points_mm])
    margins_mm = np.full(len(points_mm), SEARCH_MARGIN_MM)
    margins_mm[0] = max(POINT_MARGIN_MM, (lesion.radius_mm if lesion else 0) + LESION_MARGIN_MM)
    return Neighborhood.from_points(lungs, points_mm, margins_mm)


def _find_contacts(selector: ExitPointSelector, target_mm: np.ndarray, lesion: Lesion | None) -> list[ExitPoint]:
    """Return the exit point nearest to `target_mm` of each branch that touches the target, the nearest first."""
    distances_mm = np.linalg.norm(selector.points - target_mm, axis=1)
    extent_mm = np.linalg.norm(lesion.boundary_points_mm - target_mm, axis=1).max() if lesion else 0
    reaches_mm = selector.radii_mm + CONTACT_MM
    indices = np.flatnonzero(distances_mm <= extent_mm + reaches_mm)
    if lesion and len(indices):
        indices = indices[lesion.compute_distances_mm(selector.points[indices]) <= reaches_mm[indices]]
    indices = indices[distances_mm[indices].argsort(kind="stable")]
    first_rows = np.unique(selector.branch_ids[indices], return_index=True)[1]
    return [selector.create_exit(index, target_mm) for index in indices[np.sort(first_rows)]]
