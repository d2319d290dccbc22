"""Training as MONAI Label 0.8.5 starts it. Its overrides are reproduced here, so it need not be installed."""

import shutil

import pytest
import torch
from bundle import ROOT
from monai.bundle import ConfigParser, run
from training_helpers import TINY_MODEL_OPTIONS, write_cases

from scripts.data import read_history

SHIPPED_WEIGHTS = ROOT / "models" / "model.pt"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def run_server_training(served_bundle_dir, cases, initial_file="model.pt", **options):
    config = served_bundle_dir / "configs" / "train.json"
    loader = {
        "_target_": "CheckpointLoader",
        "load_path": str(served_bundle_dir / "models" / initial_file),
        "strict": False,
    }
    loader["load_dict"] = {"model": "$@network"}
    overrides = {
        "bundle_root": str(served_bundle_dir),
        "device": "cpu",
        "train#trainer#max_epochs": 2,
        "train#dataset#data": cases,
        "validate#dataset#data": [],
        "train#handlers": [loader, *ConfigParser.load_config_file(config)["train"]["handlers"]],
    }
    short_run = {"steps_per_epoch": 2, "patch_size": 16, "batch_size": 2, "workers": 0, "simulated_share": 0}
    run(config_file=str(config), run_id="run", **overrides | short_run | options)
    return torch.load(served_bundle_dir / "models" / "model.pt")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    directory = write_cases(tmp_path_factory.mktemp("studies"), "a")
    return [{"image": str(directory / "images" / "a.nii"), "label": str(directory / "labels" / "a.nii.gz")}]


def compute_max_difference(weights, other_weights):
    return max(float((weights[name] - other_weights[name]).abs().max()) for name in weights)


def test_training_starts_from_selected_weights_and_changes_only_served_files(served_bundle_dir, cases, tmp_path):
    original_files = read_files(tmp_path)
    (served_bundle_dir / "training").mkdir()
    shutil.copy(SHIPPED_WEIGHTS, served_bundle_dir / "training" / "model.pt")  # left by a killed run
    first_weights = run_server_training(served_bundle_dir, cases)
    assert 0 < compute_max_difference(first_weights, torch.load(SHIPPED_WEIGHTS)) < 0.01
    changed_paths = {path for path, _ in read_files(tmp_path).items() ^ original_files.items()}
    expected_names = ("model.pt", "split.json", "archive/1-replaced/model.pt")
    assert changed_paths == {served_bundle_dir / "models" / name for name in expected_names}
    assert len(read_history(str(served_bundle_dir / "models" / "model.pt"))["trained_on"]) == 1
    assert compute_max_difference(run_server_training(served_bundle_dir, cases), first_weights) > 0
    assert compute_max_difference(run_server_training(served_bundle_dir, cases, "shipped.pt"), first_weights) == 0
    archive_path = served_bundle_dir / "models" / "archive"
    assert (archive_path / "1-replaced" / "model.pt").read_bytes() == SHIPPED_WEIGHTS.read_bytes()
    assert compute_max_difference(torch.load(archive_path / "2-replaced" / "model.pt"), first_weights) == 0
    assert len(read_history(str(archive_path / "2-replaced" / "model.pt"))["trained_on"]) == 1


@pytest.mark.parametrize(
    ("degraded_file", "expected_archive"), [("shipped.pt", "1-rejected"), ("model.pt", "1-replaced")]
)
def test_new_weights_are_served_only_if_they_validate_no_worse(
    degraded_file, expected_archive, served_bundle_dir, trained_dir, labeled_dir
):
    """Training starts from `shipped.pt`. The weights in `degraded_file` predict no airway."""
    models_dir, weights = served_bundle_dir / "models", torch.load(trained_dir / "model.pt")
    degraded_bias = weights["head.logits.bias"].clone()
    degraded_bias[8:] -= 1000  # the airway class
    for name in ("model.pt", "shipped.pt"):
        torch.save(
            weights | {"head.logits.bias": degraded_bias} if name == degraded_file else weights, models_dir / name
        )
    shutil.copy(trained_dir / "overlay.json", models_dir)
    original_bytes = (models_dir / "model.pt").read_bytes()
    first_case, second_case = (
        {"image": str(labeled_dir / "images" / f"{name}.nii"), "label": str(labeled_dir / "labels" / f"{name}.nii.gz")}
        for name in "ab"
    )
    options = TINY_MODEL_OPTIONS | {"validate#dataset#data": [second_case], "val_interval": 0}
    served_weights = run_server_training(served_bundle_dir, [first_case], "shipped.pt", **options)
    assert compute_max_difference(served_weights, weights) < 0.01
    assert ((models_dir / "model.pt").read_bytes() == original_bytes) == (expected_archive == "1-rejected")
    assert compute_max_difference(torch.load(models_dir / "archive" / expected_archive / "model.pt"), weights) > 999
    assert not (served_bundle_dir / "training").exists()


def test_failed_training_keeps_served_weights_and_removes_scan_copies(served_bundle_dir, cases, tmp_path):
    original_files = read_files(tmp_path)
    with pytest.raises(SystemExit, match="submit a label first"):
        run_server_training(served_bundle_dir, [])
    with pytest.raises(SystemExit, match="1 of 2 cases cannot be used"):
        run_server_training(served_bundle_dir, [*cases, cases[0] | {"label": cases[0]["image"]}])
    assert read_files(tmp_path) == original_files


def test_symlinked_bundle_is_rejected(served_bundle_dir, cases, tmp_path):
    served_bundle_dir.symlink_to(served_bundle_dir.rename(tmp_path / "checkout"), target_is_directory=True)
    with pytest.raises(SystemExit, match="serve a copy"):
        run_server_training(served_bundle_dir, cases)


def test_bundle_outside_app_directory_keeps_its_weights(served_bundle_dir, cases, tmp_path):
    moved_bundle = served_bundle_dir.rename(tmp_path / "checkout")
    assert compute_max_difference(run_server_training(moved_bundle, cases), torch.load(SHIPPED_WEIGHTS)) == 0
    assert (tmp_path / "cwd" / "runs" / "simulation" / "model.pt").exists()
