"""Anatomical labeling of simulated trees with ground-truth labels."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from bundle import ROOT
from scipy.spatial.transform import Rotation

from benchmarks.naming_cuts import STUMP_FRACTIONS, cut_tree, evaluate_cut
from benchmarks.naming_metrics import find_wrong_names, get_names
from benchmarks.naming_trees import (
    assemble_tree,
    build_straight_branch,
    enumerate_fork_swaps,
    find_branch,
    rasterize_tree,
    resect_region,
    transform_tree,
)
from benchmarks.naming_variants import BRANCHING_VARIANTS, RESECTIONS, simulate_variant
from scripts.errors import InputError
from scripts.io.masks import read_mask
from scripts.tree import Namer, Tracer
from scripts.tree.anatomy import BRONCHUS_NAMES, CENTRAL_BRONCHI, LOBES, SEGMENTS
from scripts.tree.document import parse_tree_document, tree_document

namer = Namer()


def get_labels(tree):
    return [(branch.name, branch.lobe, branch.segment) for branch in tree.branches]


def get_caution_kinds(tree):
    return [caution[0] for caution in namer.find_cautions(namer(tree))]


@pytest.mark.parametrize("variant", ["typical", "schematic"])
@pytest.mark.parametrize("terminal_count", [0, 150])
def test_every_branch_gets_its_true_name_lobe_and_segment(variant, terminal_count):
    reference = simulate_variant(variant, 0, terminal_count)
    unlabeled_tree = replace(
        reference, branches=tuple(replace(branch, name=None, lobe=None, segment=None) for branch in reference.branches)
    )
    tree = namer(unlabeled_tree)
    assert [(branch.name, branch.segment) for branch in tree.branches] == [
        (branch.name, branch.segment) for branch in reference.branches
    ]
    assert get_names(tree) == set(BRONCHUS_NAMES)
    for branch in tree.branches:
        assert (branch.lobe is None) == (branch.name in CENTRAL_BRONCHI)
        assert branch.segment is None or branch.segment in SEGMENTS[branch.lobe]
    assert namer.find_cautions(tree) == []


@pytest.mark.parametrize("variant", [*BRANCHING_VARIANTS, *RESECTIONS, "missing segments", "spurious branches"])
def test_anatomical_variant_gets_no_wrong_or_duplicate_name(variant):
    reference = simulate_variant(variant, 1, 100)
    tree = namer(reference)
    assert find_wrong_names(tree, reference) == []
    assert len(get_names(reference) - get_names(tree)) <= 2
    assert max(Counter(branch.name for branch in tree.branches if branch.name).values()) == 1


def shorten_bronchus(tree, name, length_mm):
    """Move the fork at the end of the bronchus `name` to `length_mm` from its start."""
    bronchus, branches = find_branch(tree, name), list(tree.branches)
    fork = bronchus.interpolate_point(length_mm)
    for branch in (bronchus, *(branches[child] for child in tree.children[bronchus.id])):
        start, end = (branch.points[0], fork) if branch is bronchus else (fork, branch.points[-1])
        moved_branch = build_straight_branch(branch.id, branch.parent, start, end, branch.diameter_mm)
        branches[branch.id] = replace(moved_branch, name=branch.name, lobe=branch.lobe, segment=branch.segment)
    return assemble_tree(branches)


@pytest.mark.parametrize("name", ["LB3", "LB5"])
def test_segment_whose_halves_leave_at_adjacent_forks_is_named(name):
    _, reference = next(enumerate_fork_swaps(shorten_bronchus(simulate_variant("typical", 0, 150), name, 5)))
    tree = namer(reference)
    assert get_names(tree) == set(BRONCHUS_NAMES)
    assert [branch.segment for branch in tree.branches] == [branch.segment for branch in reference.branches]


def test_tree_traced_from_a_mask_gets_all_names():
    reference = simulate_variant("typical", 2, 0)
    tree = namer(Tracer()(rasterize_tree(reference, 1.2)))
    assert get_names(tree) == set(BRONCHUS_NAMES)
    assert find_wrong_names(tree, reference) == []


def test_single_lung_is_labeled_without_a_bend_at_the_carina():
    reference = simulate_variant("no LMB", 0, 100)
    trunk, *descendants = reference.branches
    straight_trunk = replace(trunk, points=np.linspace(trunk.points[0], trunk.points[-1], len(trunk.points)))
    assert get_labels(namer(replace(reference, branches=(straight_trunk, *descendants)))) == get_labels(
        namer(reference)
    )


def test_find_wrong_names_detects_swapped_and_shifted_names():
    reference = simulate_variant("typical", 0, 100)
    swaps = {"RB9": "RB10", "RB10": "RB9", "LB6": "LLL", "LLL": None, "RMB": "BI", "BI": None}
    tree = replace(
        reference,
        branches=tuple(replace(branch, name=swaps.get(branch.name, branch.name)) for branch in reference.branches),
    )
    assert sorted(find_wrong_names(tree, reference)) == ["BI", "LLL", "RB10", "RB9"]


@pytest.mark.parametrize(("variant", "lobe", "segment"), [("no RLL stem", "RLL", "RB6"), ("no LUL stem", "LUL", "LB4")])
def test_lobe_without_a_lobar_bronchus_is_named_on_its_largest_trunk(variant, lobe, segment):
    tree = namer(simulate_variant(variant, 0, 100))
    trunk = find_branch(tree, lobe)
    assert tree.branches[trunk.parent].name in CENTRAL_BRONCHI and trunk.segment is None
    assert find_branch(tree, segment).lobe == lobe and trunk not in tree.path_to(find_branch(tree, segment).id)


def test_segment_with_two_bronchi_is_named_on_the_larger():
    tree = namer(simulate_variant("duplicate RB2", 0, 0))
    smaller_branch, larger_branch = sorted(
        (branch for branch in tree.branches if branch.segment == "RB2"), key=lambda branch: branch.diameter_mm
    )
    assert (smaller_branch.name, larger_branch.name) == (None, "RB2")


def test_undivided_lingula_is_not_named_as_a_segment():
    tree = namer(
        assemble_tree(
            branch for branch in simulate_variant("typical", 0, 0).branches if branch.name not in ("LB4", "LB5")
        )
    )
    assert {"LB1+2", "LB3"} <= get_names(tree) and not {"LB4", "LB5"} & get_names(tree)


def test_single_bronchus_of_an_ambiguous_pair_is_not_named():
    reference = simulate_variant("typical", 0, 100)
    assert get_names(namer(resect_region(reference, "LB4"))) == set(BRONCHUS_NAMES) - {"LB4", "LB5"}


@pytest.mark.parametrize("seed", [2500, 2502, 2504, 2506])
def test_displaced_lingula_is_not_labeled_as_the_lower_lobe(seed):
    reference = simulate_variant("no LLL", seed, 0)
    assert find_wrong_names(namer(reference), reference) == []


def test_labels_are_unchanged_when_the_trachea_aligns_with_a_main_bronchus():
    reference = simulate_variant("typical", 0, 100)
    trachea, *descendants = reference.branches
    carina = trachea.points[-1]
    bent_points = trachea.points + np.outer((trachea.points[:, 2] - carina[2] - 15).clip(0), (1.6, 0, 0))
    tree = replace(reference, branches=(replace(trachea, points=bent_points), *descendants))
    assert get_labels(namer(tree)) == get_labels(namer(reference))


def test_lung_is_labeled_when_the_other_does_not_match_the_atlas():
    reference = simulate_variant("typical", 0, 100)
    hilum, rotation = find_branch(reference, "RMB").points[-1], Rotation.from_rotvec([0, 120, 0], degrees=True)
    right_ids = {branch.id for branch in reference.beyond(find_branch(reference, "RMB").id)[1:]}
    branches = [
        replace(branch, points=hilum + rotation.apply(branch.points - hilum)) if branch.id in right_ids else branch
        for branch in reference.branches
    ]
    left_names = {name for name in BRONCHUS_NAMES if name.startswith("L")}
    assert get_names(namer(replace(reference, branches=tuple(branches)))) == left_names | {"trachea", "RMB"}


def test_larger_margin_only_removes_names():
    tree = simulate_variant("RB7 from RB8", 3, 100)
    default_tree, strict_tree = namer(tree), Namer(segment_margin=6)(tree)
    assert get_names(strict_tree) < get_names(default_tree)
    assert all(
        branch.name in (None, default_branch.name)
        for default_branch, branch in zip(default_tree.branches, strict_tree.branches, strict=True)
    )


@pytest.mark.parametrize("seed", range(3))
def test_labels_are_invariant_to_rotation_and_scale(seed):
    tree, rng = simulate_variant("typical", seed, 100), np.random.default_rng(seed)
    scale = rng.uniform(0.4, 1.3)
    rotated_tree = transform_tree(tree, scale * Rotation.from_rotvec(rng.uniform(-20, 20, 3), degrees=True).as_matrix())
    scaled_tree = replace(
        rotated_tree,
        branches=tuple(replace(branch, diameters_mm=scale * branch.diameters_mm) for branch in rotated_tree.branches),
    )
    assert get_labels(namer(scaled_tree)) == get_labels(namer(tree))


@pytest.mark.parametrize("flip", [(-1, 1, 1), (1, -1, 1), (-1, -1, 1)])
@pytest.mark.parametrize("variant", ["typical", "no RUL", "no LLL"])
def test_flipped_tree_gets_a_caution_and_no_lobes(variant, flip):
    tree = transform_tree(simulate_variant(variant, 0, 100), np.diag(flip))
    assert get_names(namer(tree)) == {"trachea"}
    assert get_caution_kinds(tree) == ["mirror_image"]


@pytest.mark.parametrize("variant", ["no RMB", "no LMB", "no RMB, stump", "no LMB, stump"])
def test_mirrored_single_lung_gets_no_lobes(variant):
    assert get_names(namer(transform_tree(simulate_variant(variant, 0, 100), np.diag([-1, 1, 1])))) == {"trachea"}


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("no RML", ["lobe_not_found"]),
        ("no RUL, stump", ["lobe_ends_blind"]),
        ("no LMB", ["lobe_not_found"] * 2),
        ("tracheal RB1", ["tracheal_bronchus"]),
        ("tracheal RUL", ["tracheal_bronchus"]),
        ("spurious branches", []),
    ],
)
def test_variant_gets_the_expected_cautions(variant, expected):
    assert get_caution_kinds(simulate_variant(variant, 0, 100)) == expected


def test_tree_that_ends_at_the_main_bronchi_gets_only_their_names():
    tree = assemble_tree(branch for branch in simulate_variant("typical", 0, 0).branches if branch.generation < 2)
    assert get_names(namer(tree)) == {"trachea", "RMB", "LMB"}
    assert get_caution_kinds(tree) == ["lobes_unclear"]


def test_sparse_symmetric_tree_keeps_its_main_bronchi_without_any_one_branch():
    phantom_tree = Tracer()(read_mask(ROOT / "tests/stored/0.4.0/results/chest/airway.nii.gz"))
    for branch in phantom_tree.branches[3:]:
        tree = namer(cut_tree(phantom_tree, branch, 0))
        assert [central_branch.name for central_branch in tree.branches[:3]] == ["trachea", "RMB", "LMB"], branch.id


def test_lung_with_one_terminal_branch_per_lobe_gets_no_lobes():
    reference = simulate_variant("typical", 0, 0)
    tree = assemble_tree(
        branch
        for branch in reference.branches
        if branch.lobe not in ("RUL", "RML", "RLL") or branch.name == branch.lobe
    )
    assert {branch.lobe for branch in namer(tree).branches} == {None, "LUL", "LLL"}
    assert get_caution_kinds(tree) == ["lobe_not_found"] * 3


def test_tube_or_inverted_tree_gets_no_names():
    tube = assemble_tree([build_straight_branch(0, None, np.array([0, 0, 90.0]), np.zeros(3), 16)])
    for tree in (tube, transform_tree(simulate_variant("typical", 0, 0), np.diag([1, -1, -1]))):
        assert get_names(namer(tree)) == set()
        assert get_caution_kinds(tree) == ["no_carina"]


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("lobe_margin", "1"),
        ("segment_margin", True),
        ("flipped_cost", float("nan")),
        ("territory_std_deg", 0),
        ("lobe_reward", 500),
    ],
)
def test_invalid_parameter_is_rejected(parameter, value):
    with pytest.raises(InputError, match=f"{parameter}: .* not {value!r}"):
        Namer(**{parameter: value})


def test_bridged_bronchi_are_named():
    reference = simulate_variant("typical", 0, 100)
    branches = [
        replace(branch, diameters_mm=branch.diameters_mm * np.nan, bridged=~branch.bridged)
        if branch.name in LOBES
        else branch
        for branch in reference.branches
    ]
    assert get_names(namer(replace(reference, branches=tuple(branches)))) == set(BRONCHUS_NAMES)


@pytest.mark.parametrize("variant", ["typical", "RB1, RB2+3"])
@pytest.mark.parametrize("stump_fraction", STUMP_FRACTIONS)
def test_upper_lobe_keeps_its_names_without_the_bronchus_intermedius(variant, stump_fraction):
    reference = simulate_variant(variant, 0, 100)
    tree = namer(cut_tree(reference, find_branch(reference, "BI"), stump_fraction))
    assert {name for name in get_names(tree) if name.startswith("R")} == {"RMB", "RUL", *SEGMENTS["RUL"]}
    for name in ("RMB", "RUL", *SEGMENTS["RUL"]):
        branch, expected_branch = find_branch(tree, name), find_branch(reference, name)
        assert branch.generation == expected_branch.generation
        assert branch.length_mm == pytest.approx(expected_branch.length_mm, abs=2)
    assert [caution[0] for caution in namer.find_cautions(tree)] == ["lobe_not_found"] * 2
    assert get_labels(parse_tree_document(tree_document(tree), "tree.json")) == get_labels(tree)


@pytest.mark.parametrize("name", ["RB6", "RB8", "RB9", "RB10", "LB7+8", "LB9", "LB10"])
def test_stump_of_a_lower_lobe_segment_changes_no_other_name(name):
    reference = simulate_variant("typical", 0, 100)
    result = evaluate_cut(namer, reference, find_branch(reference, name), 0.6)
    assert (result.wrong_names, result.retained_names) == (set(), set(BRONCHUS_NAMES) - {name})


def test_lower_lobe_is_not_labeled_in_the_apex_above_a_base_without_airways():
    reference = simulate_variant("typical", 0, 100)
    lung_points = np.array([branch.points[-1] for branch in reference.branches if branch.segment])
    assert get_labels(namer(reference, lung_points)) == get_labels(namer(reference))
    right_points = lung_points[lung_points[:, 0] < 0]
    base_points = np.vstack([right_points - (0, 0, offset_mm) for offset_mm in (250, 300)])
    lobes = {branch.lobe for branch in namer(reference, np.vstack([lung_points, base_points])).branches}
    assert lobes >= {"LUL", "LLL"} and not lobes & {"RML", "RLL"}


@pytest.mark.parametrize("bridged_fraction", [0, 0.7])
def test_narrowed_bronchus_intermedius_is_named(bridged_fraction):
    reference = simulate_variant("typical", 0, 100)
    branch = find_branch(reference, "BI")
    bridged = np.linspace(0, 1, len(branch.points)) < bridged_fraction
    narrowed_branch = replace(branch, diameters_mm=np.where(bridged, np.nan, 3.0), bridged=bridged)
    branches = tuple(narrowed_branch if other is branch else other for other in reference.branches)
    assert get_labels(namer(replace(reference, branches=branches))) == get_labels(namer(reference))
