"""The artery's diameter, and the figures of a branch and of a case, against values that are known by construction."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.cohort_arteries import draw_pair
from scripts.io.masks import Mask
from scripts.measurements.case_arteries import measure_arteries
from scripts.measurements.case_branches import count_occlusions, describe_branches
from scripts.measurements.document import measure_case, summarize_case
from scripts.segmentation.lung_segmentation import Lungs
from scripts.tree.tree import Branch, Tree
from scripts.utils.coordinates import Grid
from scripts.utils.sparse_voxels import rasterize_voxels

SEGMENTS = ("RB1", "RB4", "RB10", "LB1+2", "LB10", "LB6")


def build_tree(specs):
    """Return a tree of straight branches of 20 mm, from each one's parent, name and diameter."""
    branches = []
    for id, (parent, name, diameter_mm) in enumerate(specs):
        start = np.zeros(3) if parent is None else branches[parent].points[-1]
        points = start + np.outer(np.arange(21), [np.cos(id), np.sin(id), 0])
        diameters_mm, flags = np.full(21, float(diameter_mm)), np.zeros(21, bool)
        segment = name if name in SEGMENTS else (parent and branches[parent].segment) or None
        labels = {"name": name, "segment": segment, "diameter_source": "cross_section"}
        branches.append(Branch(id, parent, 0, points, diameters_mm, diameters_mm, flags, flags, **labels))
    return Tree(tuple(branches), Grid((1, 1, 1), np.eye(4)))


def replace_branch(tree, id, **fields):
    return replace(tree, branches=tuple(replace(b, **fields) if b.id == id else b for b in tree.branches))


@pytest.fixture
def tree():
    """Nine central bronchi of 8 mm, and six segmental ones of 4 mm, each with subsegments of 1.5 and 2.5 mm."""
    specs = [(None, "trachea", 8), *((0, name, 8) for name in ["RMB", "LMB", "BI", "RUL", "RML", "RLL", "LUL", "LLL"])]
    for name in SEGMENTS:
        specs += [(1, name, 4), (len(specs), None, 1.5), (len(specs), None, 2.5)]
    return build_tree(specs)


def summarize_tree(tree, slice_mm=1):
    """Summarize walls on the line sqrt(area) = 1 + 0.2 perimeter, but for those outside 6 to 20 mm."""
    perimeters_mm = [np.pi * branch.diameter_mm for branch in tree.branches]
    branches = [
        {
            "lumen_perimeter_mm": perimeter_mm,
            "wall_area_mm2": (1 + 0.2 * perimeter_mm) ** 2 if 6 < perimeter_mm < 20 else 50,
            "wall_area_percent": {9: 70, 12: 80}.get(id, 55) if 12 < perimeter_mm < 13 else 10,
            "wall_coverage": {9: 1, 12: 0.2}.get(id, 0.7),
            "airway_artery_ratio": perimeter_mm / np.pi / 2,
        }
        for id, perimeter_mm in enumerate(perimeters_mm)
    ]
    return summarize_case(
        tree,
        {"case": {"pixel_mm": 1, "slice_mm": slice_mm, "lung_volume_ml": 8000}, "cautions": [], "branches": branches},
    )


def test_case_figures_follow_their_definitions(tree):
    document = summarize_tree(replace_branch(tree, 4, diameter_source="fitted_tube"))
    expected = {"pi10_mm": 3, "wall_area_percent": 60, "airway_artery_ratio": 1.25, "total_length_mm": 27 * 20}
    expected["airway_lung_ratio"] = (8**9 * 4**5 * 2**5) ** (1 / 19) / 200
    assert {column: document["case"][column] for column in expected} == pytest.approx(expected, rel=1e-4)
    assert document["case"]["fitted_diameters"] == "RUL" and not document["cautions"]


def test_removed_name_nulls_dependent_figures_until_it_is_restored(tree):
    document = summarize_tree(tree)
    unnamed = summarize_case(replace_branch(tree, 9, name=None), document)
    columns = ["wall_area_percent", "airway_lung_ratio"]
    assert [unnamed["case"][column] for column in [*columns, "RB1_diameter_mm"]] == [None] * 3
    assert [caution["message"].split(":")[0].split()[-1] for caution in unnamed["cautions"]] == columns
    assert summarize_case(tree, unnamed) == document


def test_thick_slices_null_diameters_that_they_do_not_resolve(tree):
    figures = summarize_tree(tree, slice_mm=5)["case"]
    assert (figures["RMB_diameter_mm"], figures["RB1_diameter_mm"], figures["airway_lung_ratio"]) == (8, None, None)


def test_shape_of_tapering_semicircle(tree):
    angles = np.linspace(0, np.pi, 21)
    points = 20 / np.pi * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    records = describe_branches(replace_branch(tree, 9, points=points, diameters_mm=np.linspace(5, 3, 21)), 0)
    expected = {"tortuosity": np.pi / 2, "tapering_percent_per_mm": 2, "interbranch_tapering_percent": 50}
    assert {column: records[9][column] for column in expected} == pytest.approx(expected, rel=0.01)
    assert [records[id]["segment_generation"] for id in (1, 9, 10)] == [None, 0, 1]


def test_plug_across_junction_is_one_occlusion_and_is_not_measured(tree):
    indices = np.arange(21)
    for id, bridged in {9: indices > 17, 10: indices < 3, 11: indices >= 0}.items():
        tree = replace_branch(tree, id, bridged=bridged)
    closures = [tree.branches[id].points[index] for id, index in [(9, 19), (10, 1), (11, 5), (10, 20)]]
    assert [count_occlusions(tree, closures[:count]) for count in (0, 3, 4)] == [0, 1, 2]
    document = summarize_case(tree, {"case": {"pixel_mm": 1, "slice_mm": 1}, "cautions": [], "branches": [{}] * 27})
    assert (document["case"]["airway_count"], document["case"]["total_length_mm"]) == (26, 27 * 20 - 25)
    assert document["branches"][11]["diameter_mm"] is document["branches"][10]["tortuosity"] is None


@pytest.mark.parametrize(
    ("lumen_mm", "vessels", "options", "expected_mm"),
    [
        (3, [(3.5, 0, 0)], {"blur_mm": 0.8, "noise_hu": 60}, 3.5),
        (8, [(4.5, 0, 15)], {"blood_hu": 350}, 4.5),
        (4, [], {}, None),
        (4, [(4, 0, 0), (4, 180, 0)], {}, None),  # either could be a vein
        (4, [(4, 0, 70)], {}, None),  # a vessel that crosses
    ],
)
def test_artery_has_its_true_diameter_or_none(lumen_mm, vessels, options, expected_mm):
    artery = measure_arteries(*draw_pair(lumen_mm, vessels, **options), {0: lumen_mm}).get(0)
    assert (artery and artery.diameter_mm) == (expected_mm and pytest.approx(expected_mm, rel=0.04))


def test_child_has_true_dimensions_or_none_if_slices_are_too_thick_for_its_size():
    tree, scan = draw_pair(2.5, [(3, 0, 0)])
    airways, (branch,) = rasterize_voxels(np.array([scan.hu.shape]) // 2, scan.hu.shape), tree.branches
    tree = replace_branch(tree, 0, **{k: 0.4 * getattr(branch, k) for k in ("points", "diameters_mm", "widths_mm")})
    scan = replace(scan, affine=np.diag([0.4, 0.4, 0.4, 1]) @ scan.affine, slice_thickness_mm=0.4)
    mask = Mask(airways, scan.affine)
    (record,) = measure_case(tree, Lungs(scan, mask), lambda: 1, {"body_scale": 0.4})["branches"]
    expected = {"lumen_diameter_mm": 1, "wall_thickness_mm": 0.24, "artery_diameter_mm": 1.2}
    assert {column: record[column] for column in expected} == pytest.approx(expected, rel=0.12)
    assert record["lumen_area_mm2"] == pytest.approx(np.pi / 4 * record["lumen_diameter_mm"] ** 2, rel=1e-3)
    assert np.mean(record["section"]["inner_mm"]) == pytest.approx(0.5, abs=0.05)
    for point, expected_mm in ((record["section"]["center"], 0), (record["artery_point"], 1.34)):
        assert np.linalg.norm(tree.branches[0].points - point, axis=1).min() == pytest.approx(expected_mm, abs=0.2)
    document = measure_case(tree, Lungs(replace(scan, slice_thickness_mm=1), mask), lambda: 1, {"body_scale": 0.4})
    assert document["branches"][0]["wall_thickness_mm"] is None and "child" in document["cautions"][0]["message"]
