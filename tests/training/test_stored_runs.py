"""Runs and overlays stored by version 0.4.0."""

import json
import shutil
from pathlib import Path
from pydoc import locate

import pytest
import torch
from bundle import ROOT, get_config_file, run_bundle
from monai.bundle import ConfigParser, run
from training_helpers import CONVERGING_RUN, TINY_RUN, create_noisy_phantom, read_run_weights, save_volume

from scripts.io.tables import read_table
from scripts.migrations import TARGETS, migrate_config

STORED_RUNS = ROOT / "tests" / "stored" / "0.4.0"
STORED_OVERLAYS = Path(__file__).parent / "overlays-0.4.0"
RUN_NAMES = ["training_run", "teacher_student_run"]


@pytest.fixture
def resume_run(labeled_dir, tmp_path):
    """A function that resumes a copy of a stored run for one more epoch, and returns the copy's directory."""

    def resume_stored_run(name, **overrides):
        output_dir = shutil.copytree(STORED_RUNS / name, tmp_path / "run")
        if name == "training_run":
            configs, options = ["train"], CONVERGING_RUN | {"epochs": 4, "dataset_dir": labeled_dir}
        else:
            for index in range(2):
                save_volume(create_noisy_phantom(10 + index), tmp_path / "unlabeled" / f"u{index}.nii")
            configs = ["train", "semi_supervised"]
            options = TINY_RUN | {"network_def::widths": [4, 4], "simulated_share": 0, "loss": "@dice_loss"}
            options |= {"teacher_thresholds": [0.001, 0.001], "weights": STORED_RUNS / name / "model.pt"}
            options |= {"labelled_dir": labeled_dir, "dataset_dir": tmp_path / "unlabeled"}
        run_bundle(*configs, **options | overrides, output_dir=output_dir, resume=True)
        return output_dir

    return resume_stored_run


@pytest.mark.parametrize("name", RUN_NAMES)
def test_stored_run_resumes(name, resume_run):
    stored_checkpoint, resumed_checkpoint = (
        torch.load(directory / "checkpoint.pt") for directory in (STORED_RUNS / name, resume_run(name))
    )
    iteration = stored_checkpoint["iteration"] + stored_checkpoint["fixed"]["steps_per_epoch"]
    assert (resumed_checkpoint["epoch"], resumed_checkpoint["iteration"]) == (stored_checkpoint["epoch"] + 1, iteration)
    assert (
        resumed_checkpoint["optimizer"]["state"][0]["steps"]
        == resumed_checkpoint["lr_scheduler"]["last_epoch"]
        == iteration
    )
    assert (
        0
        < (resumed_checkpoint["network"]["head.logits.weight"] - stored_checkpoint["network"]["head.logits.weight"])
        .abs()
        .max()
        < 0.3
    )


@pytest.mark.parametrize("name", RUN_NAMES)
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"seed": 7}, "seed: .*, not 7"),
        ({"loss": "@bronchiole_loss"}, "loss: .*, not BronchioleSensitiveLoss"),
        ({"network_def::dilations": [0, 3]}, "inference_overlay: |trained with another network_def"),
        ({"inferer::window": 32}, "inference_overlay: "),
        ({"split_seed": 3}, "training_cases: "),
    ],
)
def test_stored_run_rejects_changed_setting(name, override, message, resume_run):
    with pytest.raises(SystemExit, match=message):
        resume_run(name, **override)


def test_stored_split_file_flags_training_scans(labeled_dir, tmp_path):
    stored_run = STORED_RUNS / "training_run"
    configs = [get_config_file("train"), get_config_file("evaluate"), str(stored_run / "overlay.json")]
    run(
        config_file=configs,
        weights=str(stored_run / "model.pt"),
        dataset_dir=str(labeled_dir),
        output_dir=str(tmp_path),
    )
    assert [row["case"] for row in read_table(tmp_path / "scores.csv") if row["trained_on"] == "1"] == ["b", "c"]


@pytest.mark.parametrize(
    "overlays",
    [
        ["shipped_recipe"],
        ["refining_recipe"],
        ["refining_recipe", "finishing_recipe"],
        ["naviairway"],
        ["wang"],
        ["multi_gpu_train"],
    ],
    ids="+".join,
)
def test_stored_overlay_migrates_to_current_overlay(overlays):
    base_configs = [get_config_file("train"), get_config_file("semi_supervised")]
    stored_config = ConfigParser.load_config_files(
        [*base_configs, *(STORED_OVERLAYS / f"{name}.json" for name in overlays)]
    )
    current_config = ConfigParser.load_config_files([*base_configs, *map(get_config_file, overlays)])
    assert migrate_config(stored_config) | {"hide_progress_bars": None} == current_config | {"hide_progress_bars": None}


def test_stored_recipes_train_to_same_weights_as_current_recipes(trained_dir, unlabeled_dir, tmp_path):
    names = ["shipped_recipe", "refining_recipe", "finishing_recipe"]
    options = TINY_RUN | {"epochs": 1, "weights": str(trained_dir / "model.pt"), "q_t": 1}
    options |= {"dataset_dir": str(unlabeled_dir / "u0.nii")}
    for version, directory in {"stored": STORED_OVERLAYS, "current": ROOT / "configs"}.items():
        configs = [get_config_file("train"), get_config_file("semi_supervised")]
        configs += [str(directory / f"{name}.json") for name in names]
        run(config_file=configs, **options, output_dir=str(tmp_path / version))
    torch.testing.assert_close(*(read_run_weights(tmp_path / name) for name in ("stored", "current")), atol=0, rtol=0)


@pytest.mark.parametrize("config_id", ["command", "check_settings", "check_fit", "score_network"])
def test_overlay_that_sets_a_removed_id_is_rejected(config_id, tmp_path):
    (tmp_path / "custom.json").write_text(json.dumps({config_id: None}))
    with pytest.raises(SystemExit, match=f"{config_id}: .* no longer"):
        run(config_file=[get_config_file("train"), str(tmp_path / "custom.json")], output_dir=str(tmp_path / "run"))


def test_every_migrated_target_exists():
    assert [target for target in TARGETS.values() if not callable(locate(target))] == []
