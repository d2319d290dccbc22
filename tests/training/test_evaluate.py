"""`evaluate.json`, and the scoring that validation shares with it."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from bundle import get_config_file, run_bundle
from monai.bundle import run
from training_helpers import (
    AFFINE,
    PHANTOM_HU,
    PHANTOM_LABEL,
    TINY_MODEL_OPTIONS,
    TINY_RUN,
    save_volume,
    write_cases,
)

from scripts.data.labels import is_label_cropped
from scripts.io.oriented_scan import load_scan, orient_scan
from scripts.io.tables import read_table

# Neither crop contains the carina. The first truncates a main bronchus, the second only two lower bronchi.
LATERAL_CROP, INFERIOR_CROP = np.s_[62:], np.s_[..., :40]


def write_cropped_case(directory, name, crop):
    save_volume(PHANTOM_HU[crop], directory / "images" / f"{name}.nii")
    save_volume(PHANTOM_LABEL[crop], directory / "labels" / f"{name}.nii.gz")
    return directory


def test_evaluate_flags_training_scans(trained_dir, labeled_dir, tmp_path, capsys):
    dataset_copy = shutil.copytree(labeled_dir, tmp_path / "copy")
    run_bundle(
        "train",
        "evaluate",
        **TINY_MODEL_OPTIONS,
        weights=trained_dir / "model.pt",
        dataset_dir=dataset_copy,
        output_dir=tmp_path,
    )
    assert "Caution: the weights were trained on 2 of the 3 scans" in capsys.readouterr().out
    training_names = [case["case"] for case in json.loads((trained_dir / "split.json").read_text())["training"]]
    assert [row["case"] for row in read_table(tmp_path / "scores.csv") if row["trained_on"] == "1"] == training_names
    save_volume(0 * PHANTOM_LABEL, dataset_copy / "labels" / "a.nii.gz")
    with pytest.raises(SystemExit, match="the label is empty"):
        run_bundle(
            "train",
            "evaluate",
            **TINY_MODEL_OPTIONS,
            weights=trained_dir / "model.pt",
            dataset_dir=dataset_copy,
            output_dir=tmp_path,
        )
    assert not (tmp_path / "scores.csv").exists()


def test_evaluate_scores_rejected_scans_as_zero(trained_dir, tmp_path):
    image_directory = write_cases(tmp_path, ["valid", "no_trachea", "corrupt"]) / "images"
    no_trachea_hu = np.asarray(nib.load(image_directory / "no_trachea.nii").dataobj).copy()
    no_trachea_hu[45:65] = 0
    save_volume(no_trachea_hu, image_directory / "no_trachea.nii")
    (image_directory / "corrupt.nii").write_text("not a scan")
    run_bundle(
        "train",
        "evaluate",
        **TINY_MODEL_OPTIONS,
        weights=trained_dir / "model.pt",
        dataset_dir=tmp_path,
        output_dir=tmp_path / "out",
    )
    rows = {row["case"]: row for row in read_table(tmp_path / "out" / "scores.csv")}
    assert [(name, row["status"], float(row["dsc"]) > 80) for name, row in rows.items()] == [
        ("corrupt", "refused", False),
        ("no_trachea", "refused", False),
        ("valid", "scored", True),
    ]
    assert {row["sliding_window"] for row in rows.values()} == {"0"}
    assert "no trachea" in rows["no_trachea"]["cause"]
    summary = {row["score"]: row for row in read_table(tmp_path / "out" / "scores_summary.csv")}
    assert float(summary["dsc"]["mean"]) == pytest.approx(float(rows["valid"]["dsc"]) / 3, abs=1e-3)


def test_evaluate_on_split_file_reproduces_validation(trained_dir, tmp_path):
    options = {
        "weights": str(trained_dir / "model.pt"),
        "dataset_dir": str(trained_dir / "split.json"),
        "output_dir": str(tmp_path),
    }
    run(
        config_file=[get_config_file("train"), get_config_file("evaluate"), str(trained_dir / "overlay.json")],
        **options,
    )
    assert read_table(tmp_path / "scores.csv") == read_table(trained_dir / "validation" / "scores.csv")


@pytest.mark.slow
def test_evaluate_defaults_to_shipped_weights_and_simulated_chest(tmp_path):
    run_bundle("train", "evaluate", output_dir=tmp_path)
    (row,) = read_table(tmp_path / "scores.csv")
    assert row["case"] == "simulated-1000000"
    assert float(row["dsc"]) > 90 and float(row["atm_td"]) > 80


def test_evaluate_segments_cropped_scan_with_sliding_window(trained_dir, tmp_path, capsys):
    write_cropped_case(write_cases(tmp_path, ["whole"]), "cropped", LATERAL_CROP)
    options = {"weights": trained_dir / "model.pt", "dataset_dir": tmp_path, "output_dir": tmp_path / "out"}
    run_bundle("train", "evaluate", **TINY_MODEL_OPTIONS, **options)
    rows = read_table(tmp_path / "out" / "scores.csv")
    assert [(row["case"], row["status"], row["sliding_window"]) for row in rows] == [
        ("cropped", "scored", "1"),
        ("whole", "scored", "0"),
    ]
    assert min(float(row["dsc"]) for row in rows) > 75
    assert "sliding_window.json segmented them: cropped\n" in capsys.readouterr().out


def test_validation_segments_cropped_scan_with_sliding_window(trained_dir, tmp_path):
    write_cropped_case(write_cropped_case(tmp_path, "a", LATERAL_CROP), "b", np.s_[:48])
    options = TINY_RUN | {"epochs": 1, "val_interval": 1, "weights": trained_dir / "model.pt"}
    run_bundle("train", **options, dataset_dir=tmp_path, output_dir=tmp_path / "run")
    (row,) = read_table(tmp_path / "run" / "validation" / "scores.csv")
    assert row["sliding_window"] == "1" and float(row["dsc"]) > 75
    assert (tmp_path / "run" / "best_model.pt").exists()


@pytest.mark.parametrize(
    ("override", "config_id"),
    [
        ({"window_sampler::_target_": "scripts.networks.PercentileWindowSampler"}, "window_sampler"),
        ({"window_sampler::spacing_mm": "$None"}, "window_sampler"),
        ({"preprocessing::transforms::0::hu_offset": 5}, "preprocessing"),
    ],
)
def test_cropped_scan_scores_zero_if_sliding_window_would_scale_it_differently(
    override, config_id, trained_dir, tmp_path
):
    weights = shutil.copy(trained_dir / "model.pt", tmp_path)  # without its overlay.json
    write_cropped_case(tmp_path, "cropped", LATERAL_CROP)
    run_bundle(
        "train", "evaluate", **TINY_MODEL_OPTIONS | override, weights=weights, dataset_dir=tmp_path, output_dir=tmp_path
    )
    (row,) = read_table(tmp_path / "scores.csv")
    assert (row["status"], row["sliding_window"], float(row["dsc"])) == ("refused", "0", 0)
    assert f"sliding_window.json cannot reproduce this {config_id}" in row["cause"]


def test_evaluate_accepts_sliding_window_overlay(trained_dir, labeled_dir, tmp_path):
    model_options = {
        config_id: value for config_id, value in TINY_MODEL_OPTIONS.items() if not config_id.startswith("inferer")
    }
    options = {"weights": trained_dir / "model.pt", "dataset_dir": trained_dir / "split.json", "output_dir": tmp_path}
    run_bundle("train", "evaluate", "sliding_window", **model_options, **options)
    (row,) = read_table(tmp_path / "scores.csv")
    assert float(row["dsc"]) > 75


@pytest.mark.parametrize(
    ("crop", "expected"),
    [
        pytest.param(np.s_[:], False, id="whole chest"),
        pytest.param(np.s_[..., :75], False, id="cut through the trachea"),
        pytest.param(LATERAL_CROP, True, id="lateral face"),
        pytest.param(np.s_[:, 22:], True, id="posterior face"),
        pytest.param(np.s_[..., 70:], True, id="inferior face"),
        pytest.param(INFERIOR_CROP, True, id="two subtrees through the superior face"),
        pytest.param(np.s_[60:, :, :40], True, id="one bronchus through the superior face"),
    ],
)
def test_cropped_label_is_detected(crop, expected):
    scan = orient_scan(load_scan(nib.Nifti1Image(PHANTOM_HU[crop].copy(), AFFINE), 0))
    assert is_label_cropped(PHANTOM_LABEL[crop], scan) is expected
