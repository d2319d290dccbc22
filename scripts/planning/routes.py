"""Route planning. A plan is the JSON-compatible content of routes.json, which docs/routes.schema.json defines."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..errors import InputError, check_number
from ..segmentation.lung_segmentation import Lungs
from ..tree.tree import DIRECTION_CHORD_MM, Tree, compute_angle_deg, compute_arc_lengths, interpolate_path
from ..utils.coordinates import round_for_output
from ..utils.option_checks import check_integer
from .approach import find_approach, restore_approach, restore_biopsy_measures
from .biopsy import measure_biopsy
from .exit_points import ExitPoint, ExitPointSelector, Extension, merge_exits
from .instructions import describe_turn
from .targets.lesion import Lesion
from .targets.target import Target

FORMAT_VERSION = 1
MAX_SCOPE_MM = 20.0  # wider than any rigid bronchoscope
MIN_ANGLE_DISTANCE_MM = 1.0  # within this distance, the direction to a target is unstable and its angle is 0


@dataclass(frozen=True)
class Planner:
    """Find, rank and measure the routes to each target. docs/planning.md states the ranking rule.

    Args:
        scope_mm: the outer diameter of the bronchoscope.
        catheter_mm: the outer diameter of the catheter that is advanced beyond the scope.
        max_routes: the maximum number of routes per target.
        min_divergence_mm: two routes are distinct only if each is at least this long after they separate.
        max_extra_distance_mm: how much farther from the target an alternative may end than the best route.
        far_threshold_mm: a point or lesion boundary farther than this from every centerline is `far_from_airway`.
        bend_chord_mm: a bend is the angle between the chords of this length before and after a point.

    Raises:
        InputError: if a parameter is not a number in its valid range.
    """

    scope_mm: float = 4.2
    _: KW_ONLY
    catheter_mm: float = 2.0
    max_routes: int = 3
    min_divergence_mm: float = 10.0
    max_extra_distance_mm: float = 20.0
    far_threshold_mm: float = 25.0
    bend_chord_mm: float = 8.0

    def __post_init__(self) -> None:
        for name in ("scope_mm", "catheter_mm"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= MAX_SCOPE_MM:
                raise InputError(f"--{name}: must be a diameter above 0 and up to {MAX_SCOPE_MM:g} mm, not {value!r}")
            object.__setattr__(self, name, float(value))  # routes.json has 3.0 for both 3 and 3.0
        check_integer("max_routes", self.max_routes, 1)
        for name in ("min_divergence_mm", "max_extra_distance_mm", "far_threshold_mm", "bend_chord_mm"):
            check_number(name, getattr(self, name), 0, math.inf)

    def __call__(
        self,
        tree: Tree,
        targets: Sequence[Target],
        lungs: Lungs | None = None,
        saved_plans: Mapping[str, dict[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """Return the plan for `targets`, in LPS mm and degrees. Every target gets at least one route.

        The fields that need the CT are null unless `lungs` gives the scan and the tree's mask.
        Without it, a target keeps those of its entry in `saved_plans`: by name, the plans that were made with the CT
        for the same targets on the same centerlines.
        """
        selector, saved_plans = ExitPointSelector(tree), saved_plans or {}
        return {
            "format_version": FORMAT_VERSION,
            "coordinate_system": "LPS",
            "scope_mm": self.scope_mm,
            "catheter_mm": self.catheter_mm,
            "targets": [self._plan_target(selector, target, lungs, saved_plans.get(target.name)) for target in targets],
        }

    def _plan_target(
        self,
        selector: ExitPointSelector,
        target: Target,
        lungs: Lungs | None,
        saved_plan: dict[str, Any] | None,
    ) -> dict[str, Any]:
        target_mm = np.array(target.point_mm)
        nearest_exits = selector.select_exits(
            target_mm, self.max_routes, self.min_divergence_mm, self.max_extra_distance_mm
        )
        if lungs is None and saved_plan:
            approach = restore_approach(selector, target, saved_plan, _build_route_notes(saved_plan["routes"]))
        else:
            approach = find_approach(selector, target, nearest_exits, lungs)
        max_routes, lesion = 1 if target.waypoints_mm else self.max_routes, approach.finding.lesion
        routes = []
        for rank, exit_point in enumerate(
            merge_exits(approach.exits, nearest_exits, max_routes, self.min_divergence_mm), 1
        ):
            route = {"rank": rank, **self._build_route(selector.tree, exit_point, target)}
            route["extension"] = exit_point.extension and _measure_extension(exit_point.extension, target_mm, lesion)
            route["biopsy"] = measure_biopsy(
                route, exit_point, target_mm, approach.finding, approach.neighborhood, self.catheter_mm
            )
            routes.append(route)
        if lungs is None and saved_plan:
            restore_biopsy_measures(routes, saved_plan["routes"])
        distance_mm = nearest_exits[0].distance_mm
        if target.lesion:
            distance_mm = target.lesion.compute_distances_mm(selector.points).min()
        is_far, used_ct = bool(distance_mm > self.far_threshold_mm), bool(lungs or saved_plan)
        far_note = f"It is far from any airway: the nearest is {distance_mm:.0f} mm away."
        needs_far_note = is_far and not used_ct and not target.waypoints_mm  # the CT gives more specific notes
        return {
            "name": target.name,
            "point": round_for_output(target_mm),
            "radius_mm": round_for_output(target.lesion.radius_mm) if target.lesion else None,
            "nearest_airway_mm": round_for_output(nearest_exits[0].distance_mm),
            "far_from_airway": is_far,
            "used_ct": used_ct,
            "in_lung": approach.finding.in_lung,
            "lesion": approach.finding.to_dict(),
            "notes": [
                *[far_note] * needs_far_note,
                *approach.finding.notes,
                *_build_route_notes(routes),
                *target.notes,
            ],
            "routes": routes,
        }

    def _build_route(self, tree: Tree, exit_point: ExitPoint, target: Target) -> dict[str, Any]:
        path = exit_point.path
        points, is_bridged = exit_point.concatenate_profile("points"), exit_point.concatenate_profile("bridged")
        diameters_mm, widths_mm = map(exit_point.concatenate_profile, ("diameters_mm", "widths_mm"))
        arc_lengths_mm, last_index = compute_arc_lengths(points), len(points) - 1
        end_indices = np.minimum(np.cumsum([len(branch.points) - 1 for branch in path]), last_index)
        start_indices = np.append(0, end_indices[:-1])
        steps = [
            {
                "branch": branch.id,
                "name": branch.name,
                "subsegment": branch.subsegment,
                "generation": branch.generation,
                "from_mm": round_for_output(arc_lengths_mm[start]),
                "length_mm": round_for_output(arc_lengths_mm[end] - arc_lengths_mm[start]),
                "diameter_mm": round_for_output(branch.diameter_mm),
                "narrowest_diameter_mm": round_for_output(np.fmin.reduce(diameters_mm[start + (start > 0) : end + 1])),
                "turn_deg": round_for_output(tree.angle_deg(branch.id)),
                "bridged": bool(is_bridged[start + (start > 0) : end + 1].any()),
                "instruction": describe_turn(tree, path[index:], end - start + 1),
            }
            for index, (branch, start, end) in enumerate(zip(path, start_indices, end_indices, strict=True))
        ]
        stop_index, stop_reason, blocking_width_mm = exit_point.find_stop(self.scope_mm)
        return {
            "branches": [branch.id for branch in path],
            "lobe": path[-1].lobe,
            "segment": path[-1].segment,
            "subsegment": path[-1].subsegment,
            "steps": steps,
            "points": round_for_output(points),
            "length_mm": round_for_output(arc_lengths_mm[-1]),
            "narrowest_diameter_mm": round_for_output(np.fmin.reduce(diameters_mm)),
            "max_scope_mm": round_for_output(widths_mm.min()),  # a bridged point has the width NaN
            "sharpest_bend_deg": round_for_output(self._compute_max_bend_deg(points, arc_lengths_mm)),
            "bridged": exit_point.is_bridged,
            **_measure_target_offset(target, points, arc_lengths_mm, last_index),
            "scope": {
                "reach_mm": round_for_output(arc_lengths_mm[stop_index]),
                "point": round_for_output(points[stop_index]),
                "branch": path[np.searchsorted(end_indices, stop_index)].id,
                "stopped_by": stop_reason,
                "blocking_width_mm": round_for_output(blocking_width_mm),
                **_measure_target_offset(target, points, arc_lengths_mm, stop_index),
            },
        }

    def _compute_max_bend_deg(self, points: np.ndarray, arc_lengths_mm: np.ndarray) -> float:
        chord_mm = self.bend_chord_mm
        is_interior = (arc_lengths_mm >= chord_mm) & (arc_lengths_mm <= arc_lengths_mm[-1] - chord_mm)
        chord_starts, chord_ends = (
            interpolate_path(points, arc_lengths_mm, arc_lengths_mm[is_interior] + sign * chord_mm) for sign in (-1, 1)
        )
        return float(
            compute_angle_deg(points[is_interior] - chord_starts, chord_ends - points[is_interior]).max(initial=0)
        )


def describe_routes(plan: dict[str, Any]) -> list[str]:
    """Return console lines for `plan`: one for each target's best route, and one for its notes if it has any."""
    lines = []
    for target in plan["targets"]:
        best_route, route_count = target["routes"][0], len(target["routes"])
        names, scope = [step["name"] for step in best_route["steps"] if step["name"]], best_route["scope"]
        reach_text = (
            f"stops {scope['distance_to_target_mm']:.0f} mm from it" if scope["stopped_by"] else "gets to the end"
        )
        reach_text += f" ({route_count} route{'s' * (route_count > 1)})"
        if extension := best_route.get("extension"):
            course = "along a vessel" if extension["source"] == "vessel" else "through the waypoints"
            reach_text += f"; it continues {extension['length_mm']:.0f} mm {course}, where no airway was observed"
        lines.append(
            f"{target['name']}: {' > '.join(names) or 'unnamed branches'}, {best_route['length_mm']:.0f} mm, "
            f"ends {best_route['distance_to_target_mm']:.0f} mm from the target; "
            f"a {plan['scope_mm']:g} mm scope {reach_text}"
        )
        if target["notes"]:
            lines.append(f"{target['name']}: {' '.join(target['notes'])}")
    if names := [target["name"] for target in plan["targets"] if target.get("used_ct") is False]:
        subject = "The routes were" if len(names) == len(plan["targets"]) else f"The routes to {', '.join(names)} were"
        lines.append(f"{subject} planned without the CT, so without grown outlines, vessels or the pleura; give --ct.")
    return lines


def _measure_extension(extension: Extension, target_mm: np.ndarray, lesion: Lesion | None) -> dict[str, Any]:
    """Return a route's `extension`, measured on the rounded points so that a restored one gives the same values."""
    points = np.array(round_for_output(extension.points))
    return {
        "source": extension.source,
        "points": points.tolist(),
        "length_mm": round_for_output(compute_arc_lengths(points)[-1]),
        "distance_to_target_mm": round_for_output(np.linalg.norm(points[-1] - target_mm)),
        "distance_to_edge_mm": lesion and round_for_output(lesion.compute_distances_mm(points[-1:])[0]),
    }


def _measure_target_offset(
    target: Target, points: np.ndarray, arc_lengths_mm: np.ndarray, point_index: int
) -> dict[str, Any]:
    """Return the fields for the distances and the angle from `points[point_index]` of a route to `target`."""
    start_mm = max(arc_lengths_mm[point_index] - DIRECTION_CHORD_MM, 0)
    chord_start, chord_end = interpolate_path(
        points, arc_lengths_mm, np.array([start_mm, start_mm + DIRECTION_CHORD_MM])
    )
    offset = np.array(target.point_mm) - points[point_index]
    distance_mm = float(np.linalg.norm(offset))
    angle_deg = compute_angle_deg(chord_end - chord_start, offset) if distance_mm > MIN_ANGLE_DISTANCE_MM else 0
    edge_distance_mm = None
    if target.lesion:
        edge_distance_mm = round_for_output(target.lesion.compute_distances_mm(points[[point_index]])[0])
    return {
        "distance_to_target_mm": round_for_output(distance_mm),
        "distance_to_edge_mm": edge_distance_mm,
        "angle_to_target_deg": round_for_output(angle_deg),
    }


def _build_route_notes(routes: list[dict[str, Any]]) -> list[str]:
    notes = []
    if ranks := [str(route["rank"]) for route in routes if route["bridged"]]:
        subject = f"Routes {', '.join(ranks[:-1])} and {ranks[-1]} cross" if ranks[1:] else f"Route {ranks[0]} crosses"
        notes.append(f"{subject} a stretch without observed lumen, which may not be open.")
    lobes = list(dict.fromkeys(route["lobe"] for route in routes if route["lobe"]))
    if len(lobes) > 1:
        notes.append(f"The routes end in different lobes ({', '.join(lobes)}): check the CT for a fissure in between.")
    return notes
