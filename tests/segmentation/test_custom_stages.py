"""Stock transforms that an overlay adds to the default pipeline take effect, or are rejected with their cause."""

import json

import numpy as np
import pytest
from bundle import get_config_file, read_result
from monai.bundle import run
from small_chest import get_fast_options, run_inference, save_scan

CONNECTIVITY, TO_SCAN_GRID, WRITER = "@connectivity", "@to_scan_grid", "@writer"


def segment_chest(tmp_path, name, **overrides):
    """Return the error lines and the case's directory."""
    errors, _ = run_inference(save_scan(tmp_path / "chest.nii"), tmp_path / name, **overrides)
    return errors, tmp_path / name / "chest"


def create_step(target, **parameters):
    return {"_target_": target, "keys": "pred", **parameters}


@pytest.mark.parametrize(
    "steps",
    [
        [CONNECTIVITY, create_step("Lambdad", func="$lambda x: 0.55 * x"), TO_SCAN_GRID, WRITER],
        [CONNECTIVITY, TO_SCAN_GRID, create_step("Lambdad", func="$lambda x: x * x.roll(1, 1)"), WRITER],
    ],
    ids=["probability", "mask"],
)
def test_step_that_shrinks_segmentation_changes_mask_and_recorded_volume(tmp_path, steps):
    default_mask = read_result(segment_chest(tmp_path, "default")[1])[0]
    mask, _, record = read_result(segment_chest(tmp_path, "edited", **{"postprocessing::transforms": steps})[1])
    assert 0 < mask.sum() < 0.9 * default_mask.sum()
    assert record["volume_ml"] == pytest.approx(mask.sum() * 4 / 1000, abs=0.05)  # 4 mm³ voxels


@pytest.mark.parametrize(
    ("steps", "outputs", "message"),
    [
        (
            [create_step("Activationsd", sigmoid=True), CONNECTIVITY, TO_SCAN_GRID, WRITER],
            "mask",
            "remove Activationsd",
        ),
        (
            [CONNECTIVITY, create_step("Flipd", spatial_axis=0), TO_SCAN_GRID, WRITER],
            "mask",
            "must not change the grid",
        ),
        ([CONNECTIVITY, WRITER], "mask", "@to_scan_grid before @writer"),
        ([CONNECTIVITY, TO_SCAN_GRID, WRITER], "tree", "@roadmap before @writer"),
        ([CONNECTIVITY, TO_SCAN_GRID], "mask", "must include @writer"),
    ],
)
def test_invalid_postprocessing_is_rejected(tmp_path, steps, outputs, message):
    (error,), directory = segment_chest(tmp_path, "output", outputs=outputs, **{"postprocessing::transforms": steps})
    assert "postprocessing: " in error and message in error
    assert not directory.exists()


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        ({"_target_": "SpatialCropd", "roi_start": [0, 0, 24], "roi_end": [110, 90, 100]}, "lung_cut_off"),
        ({"_target_": "Spacingd", "pixdim": [2, 1, 3]}, "thick_slices"),
    ],
)
def test_preprocessing_that_discards_data_gives_caution(tmp_path, step, kind):
    _, directory = segment_chest(tmp_path, "output", **{"preprocessing::transforms::1": step | {"keys": "image"}})
    mask, _, record = read_result(directory)
    assert mask.shape == (110, 90, 100)
    assert [caution["kind"] for caution in record["cautions"]] == [kind]


def test_override_takes_precedence_over_old_parameter_name_in_overlay(tmp_path):
    (overlay := tmp_path / "overlay.json").write_text(json.dumps({"cautions#thick_mm": 5}))
    paths = {"dataset_dir": str(save_scan(tmp_path / "chest.nii")), "output_dir": str(tmp_path / "output")}
    options = get_fast_options(tmp_path) | paths | {"cautions::max_slice_mm": 1}
    run(config_file=[get_config_file("inference"), str(overlay)], **options)
    mask, _, record = read_result(tmp_path / "output" / "chest")
    assert np.any(mask) and [caution["kind"] for caution in record["cautions"]] == ["thick_slices"]


def test_old_parameter_name_in_override_is_rejected_with_new_name(tmp_path):
    with pytest.raises(SystemExit, match="--planner::apart_mm: was renamed to planner::min_divergence_mm"):
        run(config_file=get_config_file("inference"), output_dir=str(tmp_path), **{"planner::apart_mm": 5})
