"""Simulated trees with ground-truth labels, in the anatomical variants that labeling must handle."""

from dataclasses import replace

import numpy as np

from scripts.simulation.anatomy import CENTRAL_AIRWAYS, MIN_LABELED_AIRWAY_RADIUS_MM, Thorax
from scripts.simulation.branching import Branching, grow_tree
from scripts.tree.anatomy import BRONCHUS_NAMES, LOBES, SEGMENTS
from scripts.tree.tree import Branch, Tree
from scripts.utils.coordinates import to_lps
from scripts.utils.vectors import normalize_vectors

from .naming_trees import add_spurious_branches, assemble_tree, build_straight_branch, resect_region

SEGMENT_LOBES = {segment: lobe for lobe, segments in SEGMENTS.items() for segment in segments}
TRUNK_LOBES = {lobe: lobe for lobe in LOBES} | {"upper division": "LUL", "lingula": "LUL", "right basal": "RLL"}
# Overrides of the simulator's template: (parent, distal end in RAS mm, radius), a new parent, or None to remove the
# airway. A name with a prime is a duplicate bronchus of that segment.
BRANCHING_VARIANTS: dict[str, dict[str, tuple | str | None]] = {
    "typical": {},
    "RB1+2, RB3": {"stem": ("RUL", (39, -4, -7), 3.3), "RB1": "stem", "RB2": ("stem", (48, -16, -2), 2.4)},
    "RB1+3, RB2": {
        "stem": ("RUL", (40, 2, -7), 3.4),
        "RB1": ("stem", (43, 1, 8), 2.5),
        "RB3": ("stem", (49, 15, -7), 2.7),
    },
    "RB1, RB2+3": {
        "stem": ("RUL", (42, -1, -11), 3.4),
        "RB2": ("stem", (52, -12, -6), 2.4),
        "RB3": ("stem", (52, 12, -11), 2.7),
    },
    "duplicate RB2": {"RB2": ("RUL", (41, -14, -3), 2.1), "RB2'": ("RUL", (49, -10, -10), 1.6)},
    "left upper trifurcation": {
        "upper division": None,
        "LB1+2": ("LUL", (-56, -5, -10), 2.8),
        "LB3": ("LUL", (-63, 12, -20), 2.6),
    },
    "LB3 from the lingula": {
        "upper division": None,
        "stem": ("LUL", (-58, 4, -28), 3.5),
        "LB1+2": ("LUL", (-56, -5, -10), 2.8),
        "LB3": ("stem", (-66, 17, -20), 2.6),
        "lingula": ("stem", (-64, 10, -38), 2.8),
    },
    "no LUL stem": {
        "LUL": None,
        "upper division": ("LMB", (-52, -1, -17), 3.5),
        "lingula": ("LMB", (-56, 7, -35), 2.8),
    },
    "no RLL stem": {"RLL": None, "RB6": ("BI", (36, -20, -43), 2.6), "right basal": "BI"},
    "no RB7": {"RB7": None},
    "RB7 from RB8": {
        "stem": ("right basal", (42, -8, -72), 2.8),
        "RB7": ("stem", (37, -4, -88), 1.8),
        "RB8": ("stem", (56, -2, -84), 2.3),
    },
    "B8+9, B10": {
        "RB9+10": ("right basal", (46, -13, -74), 3.0),
        "RB8": ("RB9+10", (58, -5, -86), 2.3),
        "RB9": ("RB9+10", (58, -21, -87), 2.1),
        "RB10": ("right basal", (42, -27, -85), 2.6),
        "LB9+10": ("left basal", (-59, -17, -66), 3.1),
        "LB7+8": ("LB9+10", (-69, -8, -79), 2.5),
        "LB9": ("LB9+10", (-70, -26, -79), 2.1),
        "LB10": ("left basal", (-53, -31, -78), 2.6),
    },
    "subsuperior": {
        "stem": ("RLL", (36, -12, -59), 3.9),
        "right basal": "stem",
        "RB*": ("stem", (44, -25, -66), 1.6),
        "left stem": ("LLL", (-50, -16, -52), 3.9),
        "left basal": "left stem",
        "LB*": ("left stem", (-57, -29, -59), 1.6),
    },
    "cardiac bronchus": {
        "stem": ("RMB", (23, -3, -26), 5.2),
        "BI": None,
        "RML": "lower",
        "RLL": "lower",
        "lower": ("stem", (30, -5, -43), 5.2),
        "cardiac": ("stem", (12, -3, -42), 3.0),
    },
    "tracheal RB1": {"stem": ("larynx", (0, 3, 16), 8.5), "trachea": "stem", "RB1": ("stem", (26, 2, 24), 2.5)},
    "tracheal extra": {"stem": ("larynx", (0, 3, 20), 8.5), "trachea": "stem", "RB1'": ("stem", (22, 2, 28), 1.7)},
    "tracheal RUL": {
        "stem": ("larynx", (0, 3, 16), 8.5),
        "trachea": "stem",
        "RUL": ("stem", (28, 1, 10), 4.4),
        "RB1": ("RUL", (35, 0, 25), 2.5),
        "RB2": ("RUL", (40, -11, 12), 2.4),
        "RB3": ("RUL", (40, 14, 7), 2.7),
    },
}
# A textbook schematic, with exaggerated angles and all basal segments at one branch point.
# Values are (parent, RAS direction, length_mm, radius_mm).
SCHEMATIC_AIRWAYS = {
    "trachea": ("larynx", (0, 0, -1), 100, 9.0),
    "RMB": ("trachea", (5, 0, -8), 22, 7.0),
    "RUL": ("RMB", (10, 0, 3), 14, 4.5),
    "RB1": ("RUL", (2, 0, 10), 25, 2.2),
    "RB2": ("RUL", (5, -8, 3), 25, 2.2),
    "RB3": ("RUL", (5, 9, 0), 25, 2.2),
    "BI": ("RMB", (3, 0, -10), 25, 5.5),
    "RML": ("BI", (5, 8, -4), 16, 3.2),
    "RB4": ("RML", (9, 2, -3), 25, 2.0),
    "RB5": ("RML", (0, 9, -4), 25, 2.0),
    "RLL": ("BI", (3, -2, -9), 10, 4.5),
    "RB6": ("RLL", (2, -10, 1), 25, 2.2),
    "right basal": ("RLL", (3, -1, -9), 16, 4.0),
    "RB7": ("right basal", (-5, 2, -9), 25, 2.0),
    "RB8": ("right basal", (5, 6, -7), 25, 2.0),
    "RB9": ("right basal", (8, -1, -6), 25, 2.0),
    "RB10": ("right basal", (1, -6, -8), 25, 2.2),
    "LMB": ("trachea", (-7, 0, -7), 48, 6.0),
    "LUL": ("LMB", (-9, 2, 3), 13, 4.5),
    "upper division": ("LUL", (-4, 0, 9), 12, 3.5),
    "LB1+2": ("upper division", (-2, -4, 9), 25, 2.2),
    "LB3": ("upper division", (-4, 9, 2), 25, 2.2),
    "lingula": ("LUL", (-6, 6, -5), 14, 3.0),
    "LB4": ("lingula", (-8, 5, 0), 25, 2.0),
    "LB5": ("lingula", (-3, 5, -8), 25, 2.0),
    "LLL": ("LMB", (-4, -3, -9), 12, 4.5),
    "LB6": ("LLL", (-2, -10, 1), 25, 2.2),
    "left basal": ("LLL", (-3, -1, -9), 16, 4.0),
    "LB7+8": ("left basal", (-3, 6, -7), 25, 2.2),
    "LB9": ("left basal", (-8, -1, -6), 25, 2.0),
    "LB10": ("left basal", (-1, -6, -8), 25, 2.2),
}
# The arguments of `resect_region` for each variant.
RESECTIONS = {
    **{f"no {lobe}{', stump' * stump}": (lobe, 9 * stump, 25) for lobe in LOBES for stump in (False, True)},
    **{f"no {main}{', stump' * stump}": (main, 16 * stump, 0) for main in ("RMB", "LMB") for stump in (False, True)},
}
VARIANTS = (*BRANCHING_VARIANTS, *RESECTIONS, "missing segments", "spurious branches", "schematic")


def simulate_variant(variant: str, seed: int, terminal_count: int = 300) -> Tree:
    """Return a labeled tree of one of `VARIANTS`. With `terminal_count=0` it ends at the segmental bronchi."""
    rng = np.random.default_rng(seed)
    airways = _build_schematic() if variant == "schematic" else _build_template(BRANCHING_VARIANTS.get(variant, {}))
    tree = _grow_tree(airways, terminal_count, rng)
    if variant in RESECTIONS:
        return resect_region(tree, *RESECTIONS[variant])
    # Segments of an ambiguous pair are never removed, because the remaining bronchus would get no name.
    if variant == "missing segments":
        for segments in (("RB1", "RB2", "RB3"), ("RB6", "RB7", "RB8"), ("LB6", "LB7+8")):
            tree = resect_region(tree, str(rng.choice(segments)))
    return add_spurious_branches(tree, 6, rng) if variant == "spurious branches" else tree


def _build_template(overrides: dict[str, tuple | str | None]) -> dict[str, tuple]:
    """Return the simulator's central airways with `overrides` applied, parents before children."""
    airways: dict[str, tuple] = dict(CENTRAL_AIRWAYS)
    for name, override in overrides.items():
        if override is None:
            del airways[name]
        else:
            airways[name] = (override, *airways[name][1:]) if isinstance(override, str) else override
    order = ["larynx"]
    for parent in order:
        order += [name for name, airway in airways.items() if airway[0] == parent != name]
    return {name: airways[name] for name in order}


def _build_schematic() -> dict[str, tuple]:
    airways: dict[str, tuple] = {"larynx": ("larynx", np.array([0, 0, 100]), 9.0)}
    for name, (parent, direction, length_mm, radius_mm) in SCHEMATIC_AIRWAYS.items():
        airways[name] = (parent, airways[parent][1] + length_mm * normalize_vectors(np.array(direction)), radius_mm)
    return airways


def _grow_tree(airways: dict[str, tuple], terminal_count: int, rng: np.random.Generator) -> Tree:
    """Perturb `airways` at random, and extend them toward `terminal_count` points in the lungs."""
    names, axis_scales = list(airways), rng.uniform(0.85, 1.1) * rng.uniform(0.92, 1.08, 3)
    parents, end_points, radii_mm = zip(*airways.values(), strict=True)
    nodes = axis_scales * (end_points + rng.normal(0, 1.6, (len(names), 3)))
    radius_scales = rng.uniform(0.75, 1.2) * rng.uniform(0.88, 1.12, len(names))
    tree = Branching(nodes, np.array([names.index(parent) for parent in parents]), radii_mm * radius_scales)
    if terminal_count:
        thorax = Thorax(axis_scales, np.array([17, 10]), np.zeros((6, 4)))
        tree = grow_tree(tree, thorax.sample_lung_points(terminal_count, rng), 0.4, rng)
    return _convert_to_labeled_tree(tree, names)


def _convert_to_labeled_tree(tree: Branching, names: list[str]) -> Tree:
    """Convert a simulated tree whose first nodes have `names`. The other nodes inherit their lobe and segment."""
    nodes, branches = to_lps(tree.nodes_mm, "RAS"), dict[int, Branch]()
    for node, parent_node in list(enumerate(tree.parents))[1:]:
        diameter_mm = 2 * tree.radii_mm[node]
        branch = build_straight_branch(node, parent_node or None, nodes[parent_node], nodes[node], diameter_mm)
        parent = branches.get(parent_node, branch)
        if node < len(names):
            # If a side branch splits the trachea or the bronchus intermedius, the proximal part has the name.
            airway = "trachea" if not parent_node else names[node]
            if (parent.name, airway) == ("RMB", "stem"):
                airway = "BI"
            segment = airway.rstrip("'") if airway.rstrip("'") in SEGMENT_LOBES else None
            lobe = SEGMENT_LOBES.get(segment or "") or TRUNK_LOBES.get(airway) or parent.lobe
            name = airway if airway in BRONCHUS_NAMES and airway != parent.name else None
            branches[node] = replace(branch, name=name, lobe=lobe, segment=segment)
        elif parent.segment and tree.radii_mm[node] >= MIN_LABELED_AIRWAY_RADIUS_MM:
            branches[node] = replace(branch, lobe=parent.lobe, segment=parent.segment)
    return assemble_tree(branches.values())
