"""3D Slicer segmentations as references, as airway masks and as targets."""

import json

import numpy as np
import pytest
from bundle import read_result, run_bundle
from slicer_files import write_segmentation
from small_chest import AFFINE, get_true_lumen, run_inference, save_scan

from scripts.errors import InputError
from scripts.io.masks import read_mask, reorient_to_grid
from scripts.io.tables import read_table
from scripts.planning.targets.reader import read_targets

LUMEN = get_true_lumen()
RIGHT_INDEX, LEFT_INDEX = (92, 60, 20), (20, 60, 70)
RIGHT_MM, LEFT_MM = (-87, -29, -372), (57, -29, -272)  # LPS


def draw_ball(center_index, radius_mm):
    axes = np.indices(LUMEN.shape, sparse=True)
    offsets = zip(axes, center_index, (2, 1, 2), strict=True)
    return sum(((axis - index) * spacing_mm) ** 2 for axis, index, spacing_mm in offsets) <= radius_mm**2


def read_points(path):
    return [(target.name, tuple(np.round(target.point_mm))) for target in read_targets(str(path), None, ["a"])["a"]]


@pytest.mark.slow
def test_cropped_segmentations_pair_and_score_like_whole_masks(tmp_path):
    references, predictions = tmp_path / "reference", tmp_path / "prediction"
    partial_lumen = LUMEN & (np.arange(100) >= 30)
    save_scan(references / "whole.nii", partial_lumen.astype(np.uint8))
    write_segmentation(references / "cropped.seg.nrrd", partial_lumen, AFFINE)
    write_segmentation(references / "both.nii.gz.seg.nrrd", partial_lumen, AFFINE)
    for name in ("whole", "cropped"):
        save_scan(predictions / f"{name}.nii", LUMEN.astype(np.uint8))
    write_segmentation(predictions / "both.seg.nrrd", LUMEN, AFFINE)
    run_bundle("score", prediction=predictions, reference=references, output_dir=tmp_path)
    rows = {row.pop("case"): row for row in read_table(tmp_path / "scores.csv")}
    assert rows["whole"] == rows["cropped"] == rows["both"]
    assert float(rows["whole"]["precision"]) == pytest.approx(100 * partial_lumen.sum() / LUMEN.sum(), abs=0.1)


def test_crop_is_padded_in_any_axis_order_and_may_have_empty_overhang(tmp_path):
    stored_to_scan = np.array([[0, -1, 0, 109], [0, 0, 1, 5], [1, 0, 0, -1], [0, 0, 0, 1]])
    stored_lumen = np.pad(LUMEN[::-1, 5:], ((0, 0), (0, 0), (1, 0))).transpose(2, 0, 1)
    mask = read_mask(write_segmentation(tmp_path / "a.seg.nrrd", stored_lumen, AFFINE @ stored_to_scan, crop=False))
    np.testing.assert_array_equal(reorient_to_grid(mask, AFFINE, LUMEN.shape, "a"), LUMEN)
    with pytest.raises(InputError, match="extends beyond"):
        reorient_to_grid(mask, AFFINE, (110, 90, 80), "a")


@pytest.mark.parametrize("has_ct", [False, True])
def test_roadmap_pads_cropped_mask_to_its_scan(tmp_path, has_ct):
    path = write_segmentation(tmp_path / "a.seg.nrrd", LUMEN, AFFINE, has_reference=not has_ct)
    options = {"ct": save_scan(tmp_path / "ct.nii")} if has_ct else {}
    run_bundle("roadmap", dataset_dir=path, output_dir=tmp_path / "out", outputs="tree", **options)
    mask, image, _ = read_result(tmp_path / "out" / "a")
    np.testing.assert_array_equal(mask, LUMEN)
    np.testing.assert_allclose(image.affine, AFFINE)


def test_airway_mask_may_have_empty_layers_but_not_several_segments(tmp_path):
    path = write_segmentation(tmp_path / "a.seg.nrrd", np.stack([0 * LUMEN, LUMEN]), AFFINE, crop=False)
    np.testing.assert_array_equal(read_mask(path).voxels, LUMEN)
    with pytest.raises(InputError, match="2 segments"):
        read_mask(write_segmentation(path, np.stack([draw_ball(LEFT_INDEX, 5), LUMEN]), AFFINE))


def test_segments_beside_scan_are_its_targets(tmp_path):
    labels = np.stack([2 * draw_ball(RIGHT_INDEX, 8) + draw_ball(LEFT_INDEX, 4), draw_ball(RIGHT_INDEX, 10), LUMEN])
    names = {(0, 1): "Nodule", (0, 2): "Solid core", (1, 1): "Ground glass", (2, 1): "Airway"}
    path = write_segmentation(tmp_path / "scans" / "a.seg.nrrd", labels, AFFINE, names=names)
    errors, rows = run_inference(save_scan(tmp_path / "scans" / "a.nii").parent, tmp_path / "out", targets=path)
    assert not errors and list(rows) == ["a"]
    routes_text = (tmp_path / "out" / "a" / "routes.json").read_text()
    actual = [(target["name"], tuple(target["point"])) for target in json.loads(routes_text)["targets"]]
    assert actual == [("Ground glass", RIGHT_MM), ("Solid core", RIGHT_MM), ("Nodule", LEFT_MM)]
    assert "'Airway' does not resemble a lesion" in routes_text


def test_touching_labels_of_exported_label_map_are_separate_targets(tmp_path):
    labels = np.where(draw_ball(RIGHT_INDEX, 4), 7, 300 * draw_ball((95, 60, 20), 6)).astype(np.int16)
    (_, _), small_target = read_points(save_scan(tmp_path / "a.nii", labels))
    assert small_target == ("lesion 2", RIGHT_MM)


def test_gray_levels_are_not_targets(tmp_path):
    levels = sum(draw_ball(RIGHT_INDEX, radius_mm) for radius_mm in range(1, 13)).astype(np.uint8)
    with pytest.raises(InputError, match="probability map"):
        read_points(save_scan(tmp_path / "a.nii", 20 * levels))


def test_one_slice_nodule_is_target_alone_or_beside_another(tmp_path):
    disc = draw_ball(RIGHT_INDEX, 3) & (np.arange(100) == 20)
    assert read_points(write_segmentation(tmp_path / "a.seg.nrrd", disc, AFFINE)) == [("lesion 1", RIGHT_MM)]
    thin_affine = AFFINE @ np.diag([1, 1, 0.2, 1])  # the disc then has less volume than a 3 mm sphere
    path = write_segmentation(tmp_path / "a.seg.nrrd", disc | draw_ball(LEFT_INDEX, 8), thin_affine)
    assert [point[:2] for _, point in read_points(path)] == [LEFT_MM[:2], RIGHT_MM[:2]]
