"""The metrics, compared with values that were derived analytically or computed by the ATM'22 code."""

import numpy as np
import pytest
from bundle import SHARED_DATA
from phantom import TREE as CAPSULES
from phantom import draw_capsule
from PIL import Image
from pytest import approx
from scoring_helpers import (
    LEFT_BRONCHUS_BOX,
    RAS_AFFINE,
    RIGHT_BRONCHUS_BOX,
    SCORE_COLUMNS,
    TRACHEA_BOX,
    TREE_MASK,
    draw_boxes,
    reorient_mask,
    run_scoring,
    score_arrays,
    write_mask,
)

from scripts.export.comparison_image import LEGEND_COLORS
from scripts.export.score_table import get_comparison_image_path


def draw_capsules(capsules):
    """Return the union of (start, end, radius) capsules as a mask."""
    return np.any([draw_capsule(*capsule) for capsule in capsules], 0)


def compute_total_length_mm(capsules):
    """Return the total axis length of (start, end, radius) capsules."""
    return sum(np.linalg.norm(np.subtract(start, end)) for start, end, _ in capsules)


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the AeroPath pair in ../shared/data/labels is absent")
def test_aeropath_scores_match_atm_reference_implementation(tmp_path):
    prediction, reference = (SHARED_DATA / "labels" / f"aeropath-1{suffix}.nii.gz" for suffix in ("-degraded", ""))
    row = run_scoring(prediction, reference, tmp_path)["aeropath-1"]
    expected = {"dsc": 92.45, "precision": 94.83, "sensitivity": 90.18, "atm_bd": 33.73, "atm_td": 47.67}
    assert {column: row[column] for column in expected} == approx(expected, abs=0.006)
    assert (row["atm_branches"], row["atm_branches_detected"]) == (166, 56)


def test_perfect_prediction_has_perfect_scores(tmp_path):
    row = score_arrays(tmp_path, TREE_MASK, TREE_MASK)
    assert [row[column] for column in SCORE_COLUMNS] == [0 if column == "fpr" else 100 for column in SCORE_COLUMNS]
    assert (row["status"], row["reference_branches"], row["reference_generations"]) == ("scored", 3, 1)


def test_missed_branch_lowers_overlap_branch_and_length_scores(tmp_path):
    row = score_arrays(tmp_path, draw_boxes(TRACHEA_BOX, RIGHT_BRONCHUS_BOX), TREE_MASK)
    assert [row["dsc"], row["sensitivity"], row["precision"]] == approx([100 * 110 / 130, 100 * 55 / 75, 100], abs=1e-3)
    assert [row["bd"], row["br"]] == approx([200 / 3, 100 / 3], abs=1e-3)
    assert row["atm_td"] == approx(100 * 54 / 74, abs=1e-3)  # thinning removes the junction voxel
    assert [row["td"], row["tr"], row["centreline_overlap"]] == approx([5400 / 74, 5400 / 74, 10800 / 128], abs=1.5)


@pytest.mark.parametrize(("covered_voxel_count", "expected_branch_count"), [(16, 3), (15, 2)])
def test_atm_detection_needs_80_percent_and_bd_needs_only_spur_length(
    covered_voxel_count, expected_branch_count, tmp_path
):
    # This branch contains the junction, so ATM'22 parsing merges it with the trachea, whose only child it is.
    inferior_branch = np.s_[30, 15, 2:10]
    partial_right_bronchus = np.s_[31 : 31 + covered_voxel_count, 15, 10]
    prediction = draw_boxes(TRACHEA_BOX, LEFT_BRONCHUS_BOX, inferior_branch, partial_right_bronchus)
    row = score_arrays(tmp_path, prediction, TREE_MASK | draw_boxes(inferior_branch))
    assert (row["atm_branches"], row["atm_branches_detected"]) == (3, expected_branch_count)
    assert (row["reference_branches"], row["bd"]) == (4, 100)


def test_fpr_counts_only_voxels_in_reference_bounding_box(tmp_path):
    inside_box, outside_box = np.s_[31:41, 15, 30], np.s_[30, 16:26, 20]
    row = score_arrays(tmp_path, TREE_MASK | draw_boxes(inside_box, outside_box), TREE_MASK)
    assert row["fpr"] == approx(100 * 10 / (41 * 35 - 75), abs=1e-3)
    assert row["precision"] == approx(100 * 75 / 95, abs=1e-3)
    assert (row["prediction_branches"], row["bd"], row["td"]) == (7, 100, 100)


def test_only_hole_filled_largest_component_is_scored_and_detached_volume_is_reported(tmp_path):
    tube = draw_boxes(np.s_[28:33, 13:18, 5:45])
    hole = draw_boxes(np.s_[30, 15, 10:20])
    detached_component = draw_boxes(np.s_[33:38, 18:23, 5:9])  # touches the tube only along an edge
    prediction = tube & ~hole | detached_component
    row = score_arrays(tmp_path, prediction, tube)
    assert (row["dsc"], row["atm_td"], row["prediction_detached_ml"]) == (100, 100, 0.1)
    assert row["dsc_as_given"] == approx(100 * 2 * 990 / 2090, abs=1e-3)


def test_voxels_beyond_gap_are_not_scored(tmp_path):
    row = score_arrays(tmp_path, TREE_MASK & ~draw_boxes(np.s_[32, 15, 10]), TREE_MASK)
    assert row["sensitivity"] == approx(100 * 56 / 75, abs=1e-3) and row["bd"] == approx(200 / 3, abs=1e-3)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("width", [2, 3, 4])
def test_tube_length_is_in_mm_for_even_and_odd_widths(axis, width, tmp_path):
    tube = np.moveaxis(draw_boxes(np.s_[5:85, 3 : 3 + width, 3 : 3 + width], shape=(90, 10, 10)), 0, axis)
    spacing_mm = (0.5, 0.8, 1.25)
    row = score_arrays(tmp_path, tube, tube, np.diag([*spacing_mm, 1]))
    assert 75 - width <= row["reference_length_mm"] / spacing_mm[axis] <= 80  # thinning shortens both ends
    assert (row["reference_branches"], row["reference_generations"], row["td"], row["atm_bd"]) == (1, 0, 100, 100)


def test_oblique_tree_with_spur_missed_and_extra_branch_matches_analytic_scores(tmp_path):
    spur, extra_branch = ((110, 45, 170), (117, 45, 170), 2), ((150, 45, 50), (150, 80, 30), 2)
    predicted_capsules = [*CAPSULES[:-1], extra_branch]
    row = score_arrays(tmp_path, draw_capsules(predicted_capsules), draw_capsules([*CAPSULES, spur]))
    assert (row["reference_branches"], row["reference_generations"], row["prediction_generations"]) == (7, 2, 3)
    assert [row["bd"], row["br"], row["atm_bd"]] == approx([600 / 7, 100, 600 / 7], abs=1e-3)
    reference_mm, detected_mm = compute_total_length_mm(CAPSULES), compute_total_length_mm(CAPSULES[:-1])
    predicted_mm = compute_total_length_mm(predicted_capsules)
    assert [row["reference_length_mm"], row["prediction_length_mm"]] == approx([reference_mm, predicted_mm], rel=0.03)
    assert row["td"] == approx(100 * detected_mm / reference_mm, abs=2)
    assert row["centreline_overlap"] == approx(200 * detected_mm / (reference_mm + predicted_mm), abs=2)


@pytest.mark.parametrize("seed", range(4))
def test_axis_order_affects_only_atm_columns(seed, tmp_path):
    rng, affine = np.random.default_rng(seed), RAS_AFFINE @ np.diag([0.5, 0.75, 1.25, 1])
    capsules = [((30, 15, 25), rng.uniform(2, np.array(TREE_MASK.shape) - 3), rng.uniform(1, 3)) for _ in range(6)]
    masks = [
        np.any([draw_capsule(*capsule, TREE_MASK.shape) for capsule in subset], 0)
        for subset in (capsules[:4], capsules[2:])
    ]
    original_row = score_arrays(tmp_path / "original", *masks, affine)
    files = [
        write_mask(tmp_path / name, *reorient_mask(mask, np.c_[rng.permutation(3), rng.choice([-1, 1], 3)], affine))
        for name, mask in zip(("predicted.nii", "reference.nii"), masks, strict=True)
    ]
    reoriented_row = run_scoring(*files, tmp_path)["reference"]
    assert all(
        reoriented_row[column] == original_row[column] for column in original_row if not column.startswith("atm_")
    )
    assert all(0 <= reoriented_row[column] <= 100 for column in SCORE_COLUMNS if column not in ("br", "tr"))


def test_comparison_image_shows_each_category_on_its_anatomical_side(tmp_path):
    right_anterior_branch = np.s_[45, 15:30, 10]
    prediction = draw_boxes(TRACHEA_BOX, RIGHT_BRONCHUS_BOX, np.s_[45, 15, 10:30], right_anterior_branch)
    orientation = [(2, -1), (0, -1), (1, 1)]
    reoriented_prediction, affine = reorient_mask(prediction, orientation)
    score_arrays(tmp_path, reoriented_prediction, reorient_mask(TREE_MASK, orientation)[0], affine)
    image = np.asarray(Image.open(get_comparison_image_path(tmp_path, "reference")), float)[110:]  # below the legend
    hues = image / np.linalg.norm(image, axis=2, keepdims=True).clip(1)
    detected_pixels, missed_pixels, extra_pixels = (
        np.argwhere(hues @ (LEGEND_COLORS[category] / np.linalg.norm(LEGEND_COLORS[category])) > 0.9995)
        for category in ("found", "missed", "extra")
    )
    top_pixels = detected_pixels[detected_pixels[:, 0] == detected_pixels[:, 0].min()]
    frontal_trachea_x, lateral_trachea_x = top_pixels[:, 1].min(), top_pixels[:, 1].max()
    assert missed_pixels[:, 0].min() > top_pixels[0, 0] + 300  # superior is up
    # In the frontal view, the patient's right is on the left.
    assert extra_pixels[:, 1].min() < frontal_trachea_x < missed_pixels[:, 1].min()
    # In the lateral view, anterior is on the left.
    anterior_branch_x = np.median(extra_pixels[extra_pixels[:, 0] >= missed_pixels[:, 0].min(), 1])
    assert lateral_trachea_x - 300 < anterior_branch_x < lateral_trachea_x
