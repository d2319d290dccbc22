"""Training runs through the bundle runner."""

import json
import pickle
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from bundle import ROOT, compute_dice, read_result, run_bundle
from ignite.engine import Events
from monai.bundle import run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import (
    CONVERGING_RUN,
    PHANTOM_LABEL,
    SHORT_RUN,
    TINY_MODEL_OPTIONS,
    TINY_RUN,
    build_runner_command,
    parse_configs,
    prepare_patches,
    read_run_weights,
    save_volume,
    write_cases,
)

from scripts.errors import InputError
from scripts.io.tables import read_table

SHIPPED_WEIGHTS = ROOT / "models" / "model.pt"


def test_training_on_labeled_scans_scores_above_80_on_held_out_case(trained_dir):
    split = json.loads((trained_dir / "split.json").read_text())
    (row,) = read_table(trained_dir / "validation" / "scores.csv")
    assert [case["case"] for case in split["validation"]] == [row["case"]]
    assert len(split["training"]) == 2
    assert min(float(row[column]) for column in ("dsc", "atm_td", "td")) > 80
    best_record = json.loads((trained_dir / "best_model.json").read_text())
    assert best_record["epoch"] in (2, 3) and best_record["score"] > 80
    assert torch.load(trained_dir / "best_model.pt").keys() == read_run_weights(trained_dir).keys()


def test_tensorboard_log_has_scalars_and_images(trained_dir):
    events = EventAccumulator(str(trained_dir / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 151))
    assert [event.step for event in events.Scalars("validation/atm_td")] == [100, 150]
    (row,) = read_table(trained_dir / "validation" / "scores.csv")
    assert events.Scalars("validation/dsc")[-1].value == pytest.approx(float(row["dsc"]))
    assert set(events.Tags()["images"]) == {"train/patches", f"trees/{row['case']}"}


def test_logged_options_segment_with_trained_network(trained_dir, labeled_dir, tmp_path, capsys):
    directory = shutil.copytree(trained_dir, tmp_path / "run with ' quote")
    run_bundle("train", **CONVERGING_RUN, dataset_dir=labeled_dir, output_dir=directory, resume=True)
    arguments = shlex.split(capsys.readouterr().out.split("add: ")[1].splitlines()[0])
    assert arguments[::2] == ["--weights", "--config_file"]
    scan = str(labeled_dir / "images" / "a.nii")
    run(config_file=json.loads(arguments[3]), weights=arguments[1], dataset_dir=scan, output_dir=str(tmp_path / "out"))
    assert compute_dice(read_result(tmp_path / "out" / "a")[0], PHANTOM_LABEL) > 0.8
    other_spacing_options = TINY_MODEL_OPTIONS | {"window_sampler::spacing_mm": 1.5}
    with pytest.raises(SystemExit, match=r"trained with another window_sampler: add .*overlay\.json"):
        run_bundle(
            "inference", **other_spacing_options, weights=arguments[1], dataset_dir=scan, output_dir=tmp_path / "out"
        )


def test_fine_tuning_loads_shipped_weights_without_modifying_them(labeled_dir, tmp_path):
    shipped_bytes = SHIPPED_WEIGHTS.read_bytes()
    run_bundle("train", **SHORT_RUN, weights=SHIPPED_WEIGHTS, dataset_dir=labeled_dir, output_dir=tmp_path)
    initial_weights, trained_weights = torch.load(SHIPPED_WEIGHTS), read_run_weights(tmp_path)
    assert 0 < (trained_weights["head.logits.weight"] - initial_weights["head.logits.weight"]).abs().max() < 0.01
    assert torch.equal(
        trained_weights["encoders.0.first.1.running_mean"], initial_weights["encoders.0.first.1.running_mean"]
    )
    for resume in (False, True):
        with pytest.raises(SystemExit, match="never replaces"):
            run_bundle("train", **SHORT_RUN, output_dir=SHIPPED_WEIGHTS.parent, resume=resume)
    assert SHIPPED_WEIGHTS.read_bytes() == shipped_bytes
    assert list(SHIPPED_WEIGHTS.parent.iterdir()) == [SHIPPED_WEIGHTS]


@pytest.mark.parametrize("corrupted", ["loss", "weights"])
def test_non_finite_value_stops_run_and_keeps_last_checkpoint(corrupted, tmp_path):
    parser = parse_configs("train", **TINY_RUN, output_dir=tmp_path)
    trainer = parser.get_parsed_content("train#trainer")
    bias = trainer.network.head.logits.bias
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED(once=4 + 2 * (corrupted == "weights")), lambda: bias.data.fill_(np.nan)
    )
    with pytest.raises(InputError, match=f"the {corrupted} .* in epoch 2; the checkpoint of epoch 1 is kept"):
        parser.get_parsed_content("workflow").run()
    assert torch.load(tmp_path / "checkpoint.pt")["epoch"] == 1
    assert all(tensor.isfinite().all() for tensor in read_run_weights(tmp_path).values())


@pytest.mark.parametrize("workers", [0, 1])
def test_patches_are_unique_and_follow_schedule_in_each_epoch(workers, labeled_dir, tmp_path):
    options = {
        "workers": workers,
        "epochs": 3,
        "steps_per_epoch": 20,
        "simulated_share": 0,
        "beta_coarse": 1e6,
        "beta_fine": 1e3,
    }
    trainer = parse_configs(
        "train", **TINY_RUN | options, dataset_dir=labeled_dir, output_dir=tmp_path
    ).get_parsed_content("train#trainer")
    batches = []
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: batches.append(trainer.state.batch))
    trainer.run()
    images, labels = (torch.cat([batch[key] for batch in batches]).flatten(1) for key in ("image", "label"))
    assert len(images.unique(dim=0)) > 0.95 * 3 * 20 * 2
    # With these β, a non-empty cuboid's weight is far below δ in coarse epochs, and far above δ in fine epochs.
    first_coarse_fraction, fine_fraction, second_coarse_fraction = labels.any(1).reshape(3, -1).float().mean(1)
    assert max(first_coarse_fraction, second_coarse_fraction) < 0.3 < 0.7 < fine_fraction


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"augment": "false"}, "augment: must be True or False"),
        ({"epochs": 0}, "epochs: must be an integer of at least 1"),
        ({"val_share": 20}, "val_share: must be a number from 0 to 1"),
        ({"schedule": "iterate"}, "not one of iterative, coarse"),
        ({"rescan": 1}, "rescan: must be True or False"),
        ({"resume": "true"}, "resume: must be True or False"),
        ({"amp": "false"}, "amp: must be True or False"),
        ({"steps_per_epoch": "not_a_number"}, "steps_per_epoch: must be an integer"),
        ({"batch_size": 0}, "batch_size: must be an integer"),
        ({"workers": -1}, "workers: must be an integer"),
        ({"seed": -1}, "seed: must be an integer"),
        ({"val_interval": 0.5}, "val_interval: must be an integer"),
        ({"learning_rate": 0}, "learning_rate: must be a number above 0"),
        ({"beta_coarse": 0}, "beta_coarse: must be a number above 0"),
        ({"beta_fine": -1}, "beta_fine: must be a number above 0"),
        ({"delta": 2}, "delta: must be a number from 0 to 1"),
        ({"simulated_share": 50}, "simulated_share: must be a number from 0 to 1"),
        ({"threshold": 50}, "threshold: must be a number"),
        ({"hu_offset": "none"}, "hu_offset: must be a number"),
        ({"epoch": 3}, "did you mean --epochs"),
        ({"loss": "dice_loss"}, "reference a config id with @"),
        ({"patch_size": 18}, "patch_size: the network cannot take windows of 18 voxels"),
        ({"inferer::window": 50}, "window: the network cannot take"),
        ({"dataset_dir": "unlabelled", "labelled_dir": "labelled"}, r"need semi_supervised\.json"),
    ],
)
def test_invalid_option_is_rejected_before_any_file_is_written(option, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run_bundle("train", **TINY_RUN | option, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_error_lists_every_invalid_label_before_training(tmp_path):
    label_directory = write_cases(tmp_path, ["valid", "misaligned", "empty", "classes", "truncated"]) / "labels"
    save_volume(PHANTOM_LABEL, label_directory / "misaligned.nii.gz", np.diag([2.0, 2.0, 2.5, 1.0]))
    save_volume(0 * PHANTOM_LABEL, label_directory / "empty.nii.gz")
    save_volume(
        PHANTOM_LABEL * (1 + np.arange(PHANTOM_LABEL.shape[2], dtype=np.uint8) // 60),
        label_directory / "classes.nii.gz",
    )
    (label_directory / "truncated.nii.gz").write_bytes((label_directory / "truncated.nii.gz").read_bytes()[:900])
    for val_share in (0, 0.8):
        with pytest.raises(SystemExit, match="4 of 5 cases cannot be used") as error:
            run_bundle("train", **TINY_RUN, dataset_dir=tmp_path, output_dir=tmp_path / "run", val_share=val_share)
        for message in (
            "misaligned.nii.gz: the mask (",
            "empty.nii.gz: the label is empty",
            "classes.nii.gz: has several",
            "truncated.nii.gz",
        ):
            assert message in str(error.value)
    assert not (tmp_path / "run" / "model.pt").exists()


def test_unusable_split_is_rejected(tmp_path):
    options = TINY_RUN | {"dataset_dir": write_cases(tmp_path, "ab"), "output_dir": tmp_path / "run"}
    with pytest.raises(SystemExit, match="every labelled case is held out"):
        run_bundle("train", **options, val_share=1)
    shutil.copy(tmp_path / "images" / "a.nii", tmp_path / "images" / "b.nii")
    with pytest.raises(SystemExit, match="have the same scan as a training case"):
        run_bundle("train", **options)
    for name in "ab":
        save_volume(
            np.pad(np.ones((1, 1, 1), np.uint8), [(9, size - 10) for size in PHANTOM_LABEL.shape]),
            tmp_path / "labels" / f"{name}.nii.gz",
        )
    with pytest.raises(SystemExit, match=r"nii\.gz: the reference has no centerline"):
        run_bundle("train", **options)


@pytest.mark.usefixtures("retained_scan_store")
def test_modified_label_invalidates_cached_copy(tmp_path):
    options = TINY_RUN | {"dataset_dir": write_cases(tmp_path, "a"), "output_dir": tmp_path / "run", "resume": True}
    run_bundle("train", **options)
    (original_copy,) = (tmp_path / "run" / "scans").glob("*.label.npy")
    mtime_ns = original_copy.stat().st_mtime_ns
    run_bundle("train", **options)
    assert original_copy.stat().st_mtime_ns == mtime_ns
    save_volume(
        PHANTOM_LABEL * (np.arange(PHANTOM_LABEL.shape[2]) > 50).astype(np.uint8), tmp_path / "labels" / "a.nii.gz"
    )
    run_bundle("train", **options)
    (updated_copy,) = (tmp_path / "run" / "scans").glob("*.label.npy")
    assert np.load(updated_copy).sum() == PHANTOM_LABEL[..., 51:].sum()


def test_amp_is_enabled_only_on_gpu():
    assert parse_configs("train", usable_device="$torch.device('cuda')").get_parsed_content("amp") is True
    assert parse_configs("train", device="cpu").get_parsed_content("train#trainer").amp is False


def test_half_precision_update_matches_full_precision(trained_dir, labeled_dir, tmp_path):
    """Reproduces the GPU training step with CPU autocast and loss scaling."""
    patches = prepare_patches(**TINY_RUN, dataset_dir=labeled_dir, output_dir=tmp_path, simulated_share=0, delta=0)
    batch, updates = torch.utils.data.default_collate([patches[0], patches[1]]), []
    for use_half_precision in (False, True):
        parser, scaler = parse_configs("train", **TINY_RUN), torch.amp.GradScaler("cpu", 64, enabled=use_half_precision)
        network, optimizer = parser.get_parsed_content("network_def"), parser.get_parsed_content("optimizer")
        network.load_state_dict(read_run_weights(trained_dir))
        with torch.autocast("cpu", torch.float16, enabled=use_half_precision):
            loss = parser.get_parsed_content("loss")(network(batch["image"]), batch["label"])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        updates.append(
            torch.cat(
                [
                    (parameter - read_run_weights(trained_dir)[name]).flatten()
                    for name, parameter in network.named_parameters()
                ]
            )
        )
    assert torch.cosine_similarity(*updates, dim=0) > 0.9


def test_patch_dataset_is_picklable(labeled_dir, tmp_path):
    """Workers are spawned on macOS and Windows, which pickles the dataset."""
    patches = prepare_patches(**TINY_RUN, dataset_dir=labeled_dir, output_dir=tmp_path, rescan=True)
    assert torch.equal(pickle.loads(pickle.dumps(patches))[0]["image"], patches[0]["image"])


def test_missing_tensorboard_is_logged_once(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    run_bundle("train", **TINY_RUN, output_dir=tmp_path)
    assert capsys.readouterr().out.count("tensorboard is not installed") == 1
    assert (tmp_path / "model.pt").exists() and not (tmp_path / "tensorboard").exists()


def test_network_with_wrong_input_channel_count_is_rejected(tmp_path):
    network = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 2}
    network |= {"channels": [4, 8], "strides": [2]}
    with pytest.raises(SystemExit, match="network_def: has in_channels=1, but its input has 2 channels") as error:
        run_bundle("train", **SHORT_RUN, network_def=network, output_dir=tmp_path / "run")
    assert "patch_size" not in str(error.value)


def test_preprocessing_that_scales_the_training_scans_is_rejected(labeled_dir, tmp_path):
    with pytest.raises(SystemExit, match=r"preprocessing: must give one channel of HU .* not 2"):
        options = SHORT_RUN | {"window_sampler::spacing_mm": 2, "dataset_dir": labeled_dir, "output_dir": tmp_path}
        run_bundle("train", "sliding_window", **options)


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ["runner", "cli"])
@pytest.mark.parametrize(
    ("command", "options", "last_line"),
    [
        ("train", {"val_interval": 0}, "Training is done."),
        ("train", {"val_interval": -1}, "error: val_interval"),
        ("evaluate", {}, "3 cases scored into"),
    ],
)
def test_last_output_line_is_summary_or_error(entry_point, command, options, last_line, labeled_dir, tmp_path):
    """Triton's extension module reports leaks at exit if the final garbage collection is skipped."""
    options = SHORT_RUN | options | {"output_dir": str(tmp_path), "dataset_dir": str(labeled_dir)}
    options |= {"window_sampler::spacing_mm": 2}
    if entry_point == "runner":
        arguments = build_runner_command(*dict.fromkeys(["train", command]), **options)
    else:
        arguments = ["-m", "scripts", command, options.pop("dataset_dir")]
        arguments += [f"--set={config_id}={value}" for config_id, value in options.items()]
    output = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
    assert output.splitlines()[-1].startswith(last_line), output
