"""Resuming a run from its checkpoint."""

import shutil
import subprocess
import sys
import time

import pytest
import torch
from bundle import ROOT, run_bundle
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import (
    CONVERGING_RUN,
    TINY_RUN,
    build_runner_command,
    read_run_weights,
)


@pytest.mark.slow
def test_killed_teacher_student_run_resumes_to_same_weights(trained_dir, labeled_dir, unlabeled_dir, tmp_path):
    """The run is killed within an iteration, when the teacher differs from the student."""
    options = TINY_RUN | {
        "dataset_dir": unlabeled_dir,
        "labelled_dir": labeled_dir,
        "weights": trained_dir / "model.pt",
    }
    options |= {"epochs": 6, "scans_per_batch": 2, "steps_per_epoch": 8, "learning_rate": 0.01}
    config_names = ("train", "semi_supervised")
    command = build_runner_command(*config_names, **options, output_dir=tmp_path / "resumed")
    with subprocess.Popen([sys.executable, *command], cwd=ROOT) as process:
        while not (tmp_path / "resumed" / "checkpoint.pt").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert torch.load(tmp_path / "resumed" / "checkpoint.pt")["epoch"] < 4
    time.sleep(1)  # TensorBoard sorts event files by a timestamp in whole seconds
    run_bundle(*config_names, **options | {"workers": 1}, output_dir=tmp_path / "resumed", resume=True)
    run_bundle(*config_names, **options, output_dir=tmp_path / "uninterrupted")
    torch.testing.assert_close(
        read_run_weights(tmp_path / "resumed"), read_run_weights(tmp_path / "uninterrupted"), atol=2e-3, rtol=1e-2
    )
    events = EventAccumulator(str(tmp_path / "resumed" / "tensorboard")).Reload()
    steps = [event.step for event in events.Scalars("train/loss")]
    assert steps == sorted(set(steps)) and steps[-1] == 48


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"resume": False}, "output_dir: .* already contains a model"),
        ({"learning_rate": 0.1}, r"learning_rate: .* 0\.02, not 0\.1"),
        ({"dataset_dir": None}, "training_cases: .* other cases"),
        ({"split_seed": 3}, "training_cases: .* other cases"),
        ({"window_sampler::spacing_mm": 1}, "inference_overlay: "),
        ({"loss": "@dice_loss"}, "loss: .* WeightedSumLoss, not DiceLoss"),
        ({"simulated_share": 1}, "simulated_share: .* 0, not 1"),
        ({"epochs": 2}, "epochs: must be at least 3"),
    ],
)
def test_resume_rejects_changed_setting(override, message, trained_dir, labeled_dir):
    original_bytes = (trained_dir / "checkpoint.pt").read_bytes()
    options = CONVERGING_RUN | {"epochs": 4, "dataset_dir": labeled_dir, "resume": True}
    with pytest.raises(SystemExit, match=message):
        run_bundle("train", **options | override, output_dir=trained_dir)
    assert (trained_dir / "checkpoint.pt").read_bytes() == original_bytes


@pytest.mark.parametrize("name", ["seed", "training_cases", "fixed"])
def test_resume_rejects_checkpoint_that_lacks_a_fixed_setting(name, trained_dir, labeled_dir, tmp_path):
    checkpoint = torch.load(trained_dir / "checkpoint.pt")
    del (checkpoint if name == "fixed" else checkpoint["fixed"])[name]
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    with pytest.raises(SystemExit, match=f"{'seed' if name == 'fixed' else name}.*: recorded in only one"):
        run_bundle("train", **CONVERGING_RUN, dataset_dir=labeled_dir, output_dir=tmp_path, resume=True)


def test_resume_repeats_validation_that_was_due(trained_dir, labeled_dir, tmp_path, capsys):
    shutil.copy(trained_dir / "checkpoint.pt", tmp_path)
    options = CONVERGING_RUN | {"val_interval": 3, "epochs": 4}
    run_bundle("train", **options, dataset_dir=labeled_dir, output_dir=tmp_path, resume=True)
    assert capsys.readouterr().out.count("validation: ") == 2
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("validation/dsc")] == [150, 200]
