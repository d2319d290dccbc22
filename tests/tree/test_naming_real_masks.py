"""Anatomical labeling of third-party masks of real scans."""

from dataclasses import replace

import numpy as np
import pytest
from bundle import SHARED_DATA

from benchmarks.naming import AXIS_ROTATIONS
from benchmarks.naming_cuts import enumerate_cuts, evaluate_cut, summarize_cuts
from benchmarks.naming_metrics import find_wrong_names, get_names
from benchmarks.naming_trees import find_branch, resect_region, transform_tree
from scripts.io.masks import read_mask
from scripts.io.oriented_scan import load_scan, orient_scan
from scripts.planning import Planner
from scripts.results.findings import Findings
from scripts.transforms.roadmap import BuildRoadmapd, create_mask_entries
from scripts.tree import Namer, Tracer
from scripts.tree.anatomy import CENTRAL_BRONCHI, LOBES, SEGMENTS
from scripts.utils.vectors import normalize_vectors

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SHARED_DATA.is_dir(), reason=f"the real masks are not in {SHARED_DATA}"),
]
FIVE_LOBE_MASKS = [
    "labels/aeropath-1",
    *(f"peer/{case}" for case in ("lidc-0002", "lidc-0004", "lungx-ct004", "nsclcrg-r01-001")),
]
ATM22_TEAMS = ("deeptree-damo", "neu204", "sanmedai", "timi", "yanglab")
# (first, second, LPS axis): the direction of the first segment has the larger component along that axis.
SEGMENT_ORDER = [("RB1", "RB3", 2), ("RB2", "RB3", 1), ("RB5", "RB4", 0), ("RB7", "RB8", 0), ("RB10", "RB8", 1)]
SEGMENT_ORDER += [("RB6", "RB10", 2), ("LB1+2", "LB3", 1), ("LB4", "LB5", 2), ("LB10", "LB7+8", 1), ("LB9", "LB10", 0)]


def load_labeled_tree(mask_name):
    return Namer()(Tracer()(read_mask(SHARED_DATA / f"{mask_name}.nii.gz")))


def compute_subtree_direction(tree, name):
    root = find_branch(tree, name)
    return normalize_vectors(np.vstack([branch.points for branch in tree.beyond(root.id)]).mean(0) - root.points[0])


@pytest.fixture(scope="module", params=FIVE_LOBE_MASKS)
def tree(request):
    return load_labeled_tree(request.param)


def test_all_lobes_and_most_segments_are_named_in_anatomical_order(tree):
    names = get_names(tree)
    assert names >= {*CENTRAL_BRONCHI, *LOBES} and len(names) >= 9 + 15
    directions = {name: compute_subtree_direction(tree, name) for name in names}
    misordered_pairs = [
        (first_name, second_name)
        for first_name, second_name, axis in SEGMENT_ORDER
        if {first_name, second_name} <= names and directions[first_name][axis] < directions[second_name][axis]
    ]
    assert misordered_pairs == []


def test_names_are_invariant_to_rotation(tree):
    for rotation in AXIS_ROTATIONS:
        rotated_tree = Namer()(transform_tree(tree, rotation))
        assert [branch.name for branch in rotated_tree.branches] == [branch.name for branch in tree.branches]


@pytest.mark.parametrize("lobe", LOBES)
def test_resection_of_one_lobe_preserves_the_other_segments(tree, lobe):
    resected_tree = resect_region(tree, lobe)
    branch_pairs = list(zip(resected_tree.branches, Namer()(resected_tree).branches, strict=True))
    assert all(
        relabeled_branch.lobe == original_branch.lobe
        for original_branch, relabeled_branch in branch_pairs
        if original_branch.segment
    )
    assert all(
        relabeled_branch.segment in (original_branch.segment, None)
        for original_branch, relabeled_branch in branch_pairs
        if original_branch.segment
    )


def test_mirrored_tree_gets_no_lobes(tree):
    assert get_names(Namer()(transform_tree(tree, np.diag([-1, 1, 1])))) == {"trachea"}


def test_missing_right_upper_lobe_is_not_named():
    names = get_names(load_labeled_tree("peer/rider-1225316081"))
    assert names >= {"RML", "RLL", "RB6", "LUL", "LLL"} and not names & {"RUL", *SEGMENTS["RUL"]}


@pytest.mark.parametrize("scale", [0.35, 0.55])
def test_names_are_invariant_to_body_size(tree, scale):
    branches = (
        replace(branch, points=scale * branch.points, diameters_mm=scale * branch.diameters_mm)
        for branch in tree.branches
    )
    scaled_tree = Namer()(replace(tree, branches=tuple(branches)))
    assert [(branch.name, branch.lobe, branch.segment) for branch in scaled_tree.branches] == [
        (branch.name, branch.lobe, branch.segment) for branch in tree.branches
    ]


def test_cutting_any_bronchus_keeps_the_other_names():
    tree = load_labeled_tree("peer/lidc-0004")
    results = [evaluate_cut(Namer(), tree, *cut) for cut in enumerate_cuts(tree)]
    summary = summarize_cuts(results)
    assert summary.wrong_lobe_count == 0
    assert summary.wrong_segment_percent <= 2 and summary.retained_percent >= 90
    assert all(result.retained_names >= set(SEGMENTS["RLL"][1:]) for result in results if result.name == "RB6")


@pytest.mark.parametrize("case", ["atm305", "atm307"])
def test_masks_of_one_chest_agree_on_17_segments(case):
    first_tree, *other_trees = (load_labeled_tree(f"labels/atm22/{case}-{team}") for team in ATM22_TEAMS)
    agreeing_names = get_names(first_tree) - {*CENTRAL_BRONCHI, *LOBES}
    for tree in other_trees:
        agreeing_names &= get_names(tree) - set(find_wrong_names(tree, first_tree))
    assert len(agreeing_names) >= 17


@pytest.mark.parametrize(
    ("case", "has_ct"), [("lidc-0002", False), ("nsclcrg-r01-001", False), ("lidc-0004", False), ("lidc-0004", True)]
)
def test_upper_lobe_is_named_without_the_bronchus_intermedius(case, has_ct):
    data = create_mask_entries(read_mask(SHARED_DATA / f"labels/without-bi/{case}.nii.gz"), [], Findings())
    if has_ct:
        data["scan"] = orient_scan(load_scan(SHARED_DATA / f"ct/{case}.nii.gz", 0))
    result = BuildRoadmapd("pred", Tracer(), Namer(), Planner(), always_trace=True, require_tree=True)(data)
    assert {name for name in get_names(result["tree"]) if name.startswith("R")} == {"RMB", "RUL", *SEGMENTS["RUL"]}
    assert [caution["kind"] for caution in result["findings"].cautions].count("lobe_not_found") == 2
    assert find_wrong_names(result["tree"], load_labeled_tree(f"peer/{case}")) == []
