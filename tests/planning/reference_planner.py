"""A brute-force implementation of the ranking rule in docs/planning.md, which shares no code with `Planner`."""

import json
import math
from typing import NamedTuple

import jsonschema
import pytest
from bundle import ROOT

SCHEMA = json.loads((ROOT / "docs" / "routes.schema.json").read_text())


class ReferenceRoute(NamedTuple):
    """A route to one exit point. Routes sort by their distance to the target."""

    distance_mm: float
    branch_ids: tuple[int, ...]
    lengths_mm: tuple[float, ...]
    exit_point: list[float]
    is_bridged: bool
    lung: str | None
    reach_mm: float


def enumerate_routes(tree, target_mm, scope_mm):
    """Return the sorted routes to every point that is nearer to `target_mm` than all preceding points on its path."""
    routes, end_states = [], {None: ((), (), math.inf, False, None, 0.0, False)}
    for branch in tree.branches:
        branch_ids, lengths_mm, nearest_mm, is_bridged, lung, reach_mm, is_stopped = end_states[branch.parent]
        side = (branch.lobe or branch.name or "-")[0]
        branch_ids, lung = (*branch_ids, branch.id), lung or (side if side in "RL" else None)
        length_mm, points = 0, branch.points.tolist()
        for index, point in enumerate(points):
            if index or branch.parent is None:
                length_mm += math.dist(point, points[max(index - 1, 0)])
                is_bridged = is_bridged or bool(branch.bridged[index])
                is_stopped = is_stopped or is_bridged or branch.widths_mm[index] < scope_mm
                reach_mm = reach_mm if is_stopped else sum(lengths_mm) + length_mm
            if index and (distance_mm := math.dist(point, target_mm)) < nearest_mm:
                nearest_mm = distance_mm
                routes.append(
                    ReferenceRoute(distance_mm, branch_ids, (*lengths_mm, length_mm), point, is_bridged, lung, reach_mm)
                )
        end_states[branch.id] = branch_ids, (*lengths_mm, length_mm), nearest_mm, is_bridged, lung, reach_mm, is_stopped
    return sorted(routes)


def select_routes(tree, target_mm, scope_mm=4.2):
    """Return the best route and its alternatives, by rank."""
    routes = enumerate_routes(tree, target_mm, scope_mm)
    best_route, selected_routes = routes[0], routes[:1]

    def compute_divergence_mm(route, other):
        steps = zip(route.branch_ids, route.lengths_mm, strict=True)
        return sum(length_mm for branch_id, length_mm in steps if branch_id not in other.branch_ids)

    def are_distinct(route, other):
        divergence_mm = min(compute_divergence_mm(route, other), compute_divergence_mm(other, route))
        return route.branch_ids[:-1] != other.branch_ids[:-1] and divergence_mm >= 10

    def is_in_same_lung(route):
        return (
            route.lung == best_route.lung
            if route.lung and best_route.lung
            else route.branch_ids[:2] == best_route.branch_ids[:2]
        )

    routes = list(filter(is_in_same_lung, routes))
    if best_route.is_bridged:
        selected_routes += [
            route for route in routes if not route.is_bridged and compute_divergence_mm(route, best_route) >= 10
        ][:1]
    for route in routes:
        if route.distance_mm <= best_route.distance_mm + 20 and all(
            are_distinct(route, other) for other in selected_routes
        ):
            selected_routes.append(route)
    return sorted(selected_routes[:3])


def assert_matches_reference(tree, targets, plan):
    """Assert that `plan` conforms to the schema and has the routes of `select_routes`."""
    jsonschema.validate(json.loads(json.dumps(plan | {"targets": plan["targets"][:5]}, allow_nan=False)), SCHEMA)
    for target, target_plan in zip(targets, plan["targets"], strict=True):
        routes, references = target_plan["routes"], select_routes(tree, target.point_mm, plan["scope_mm"])
        assert [tuple(route["branches"]) for route in routes] == [reference.branch_ids for reference in references]
        for route, reference in zip(routes, references, strict=True):
            actual = [
                *route["points"][-1],
                route["distance_to_target_mm"],
                route["length_mm"],
                route["scope"]["reach_mm"],
            ]
            expected = [*reference.exit_point, reference.distance_mm, sum(reference.lengths_mm), reference.reach_mm]
            assert actual == pytest.approx(expected, abs=0.006)
            assert route["bridged"] == reference.is_bridged
