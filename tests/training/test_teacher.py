"""Teacher-student training and pseudo-labels."""

import json
import re
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from bundle import ROOT, compute_dice, run_bundle
from ignite.engine import Events
from monai.data import MetaTensor
from phantom import ThresholdNet, draw_capsule
from training_helpers import (
    AFFINE,
    PHANTOM_HU,
    PHANTOM_LABEL,
    SHORT_RUN,
    TINY_MODEL_OPTIONS,
    TINY_RUN,
    create_noisy_phantom,
    parse_configs,
    save_volume,
)

from scripts.data.labelers import FlipTTA
from scripts.data.pseudo_label import PseudoLabelBuilder
from scripts.io.tables import read_table
from scripts.losses import IGNORE_INDEX

TEACHER_STUDENT_CONFIGS = ("train", "semi_supervised")
TINY_RUN_WITHOUT_EPOCHS = {key: value for key, value in TINY_RUN.items() if key != "epochs"}


def compute_checksum(network):
    return network.head.logits.weight.sum().item()


@pytest.mark.usefixtures("retained_scan_store")
def test_algorithm_1_labels_each_batch_and_updates_teacher_each_iteration(
    trained_dir, labeled_dir, unlabeled_dir, tmp_path
):
    options = {"iterations": 2, "scans_per_batch": 2, "weights": trained_dir / "model.pt", "output_dir": tmp_path}
    parser = parse_configs(
        *TEACHER_STUDENT_CONFIGS,
        **TINY_RUN_WITHOUT_EPOCHS | options,
        dataset_dir=unlabeled_dir,
        labelled_dir=labeled_dir,
    )
    trainer, epoch_records = parser.get_parsed_content("train#trainer"), []
    patches, teacher = trainer.data_loader.dataset, parser.get_parsed_content("teacher_network")

    def record_epoch():
        sampled_names = {patches.sample_cuboid(np.random.default_rng(seed))[0] for seed in range(50)}
        assert sampled_names == {*patches.labeled_names, *patches.pseudo_labeled_names}
        epoch_records.append(
            (tuple(patches.pseudo_labeled_names), compute_checksum(teacher), compute_checksum(trainer.network))
        )

    trainer.add_event_handler(Events.EPOCH_STARTED, record_epoch)
    trainer.run()
    batches, teacher_checksums, student_checksums = zip(*epoch_records, strict=True)
    first_batch, second_batch = batches[0], batches[2]
    assert batches == (first_batch, first_batch, second_batch, second_batch) * 2
    assert (len(first_batch), len(second_batch), len({*first_batch, *second_batch}), len(patches.labeled_names)) == (
        2,
        1,
        3,
        2,
    )
    assert teacher_checksums == (student_checksums[0],) * 4 + (student_checksums[4],) * 4
    assert len(set(student_checksums)) == 8
    assert len(list((tmp_path / "scans").glob("unlabelled-*.label.npy"))) == 1


def test_threshold_and_largest_component_are_sampled_with_q_t_and_q_c(unlabeled_dir, tmp_path):
    parser = parse_configs(*TEACHER_STUDENT_CONFIGS, **TINY_RUN, dataset_dir=unlabeled_dir, output_dir=tmp_path)
    teacher, calls = parser.get_parsed_content("train#handlers")[-1], []
    image_and_scan = teacher.dataset.load_case(teacher.cases[0])
    teacher.dataset.load_case = lambda case: image_and_scan
    teacher.labeler = lambda image, network, *arguments: calls.append(arguments) or np.zeros(1)
    for iteration in range(400):
        for index in range(3):
            teacher._label_scan(index, iteration, torch.device("cpu"))
    probabilities = [
        calls.count((threshold, largest_component)) / 1200
        for threshold in (0.5, 0.7)
        for largest_component in (True, False)
    ]
    assert probabilities == pytest.approx([0.9 * 0.2, 0.9 * 0.8, 0.1 * 0.2, 0.1 * 0.8], abs=0.025)


@pytest.mark.parametrize(("threshold", "largest_component"), [(0.5, False), (0.7, False), (0.5, True)])
def test_threshold_labeler_thresholds_dense_prediction(threshold, largest_component):
    hu, cyst, low_contrast = PHANTOM_HU.copy(), np.s_[6:9, 5:8, 70:73], np.s_[100:103, 36:39, 10:13]
    hu[cyst], hu[low_contrast] = -1000, -808  # ThresholdNet gives -808 HU a probability of 0.6
    expected = PHANTOM_LABEL.copy()
    expected[cyst], expected[low_contrast] = not largest_component, threshold == 0.5 and not largest_component
    labeler = parse_configs(*TEACHER_STUDENT_CONFIGS, **TINY_MODEL_OPTIONS).get_parsed_content("plain_labeller")
    label = labeler(MetaTensor(torch.from_numpy(hu)[None], affine=AFFINE), ThresholdNet(), threshold, largest_component)
    assert np.array_equal(label, expected)


@pytest.mark.parametrize("start", [0, 16], ids=["whole", "left lung cut open"])
def test_threshold_labeler_skips_room_air_and_follows_airway_through_tissue(start):
    hu, expected = (np.pad(volume[start:], [(0, 0), (0, 100), (0, 100)]) for volume in (PHANTOM_HU, PHANTOM_LABEL))
    trachea_x, trachea_y = np.argwhere(expected[..., 99]).mean(0).astype(int)
    thin_airway = np.s_[trachea_x, trachea_y, 99:]
    hu[:, -30:], hu[thin_airway], expected[thin_airway] = -1000, -1000, 1  # ThresholdNet would label the room air
    labeler = parse_configs(*TEACHER_STUDENT_CONFIGS, **TINY_MODEL_OPTIONS).get_parsed_content("plain_labeller")
    label = labeler(MetaTensor(torch.from_numpy(hu)[None], affine=AFFINE), ThresholdNet(), 0.5, False)
    assert np.array_equal(label, expected)


def test_student_learns_from_pseudo_labels(trained_dir, labeled_dir, unlabeled_dir, tmp_path, capsys):
    """The labeled scans are removed from the pool, and the output layer of the student is zeroed."""
    options = {"weights": trained_dir / "model.pt", "steps_per_epoch": 50, "learning_rate": 0.02, "val_interval": 2}
    parser = parse_configs(
        *TEACHER_STUDENT_CONFIGS,
        **TINY_RUN | options,
        dataset_dir=unlabeled_dir,
        labelled_dir=labeled_dir,
        val_share=0.9,
        output_dir=tmp_path,
    )
    trainer = parser.get_parsed_content("train#trainer")
    trainer.add_event_handler(Events.STARTED, lambda: trainer.data_loader.dataset.labeled_names.clear())
    trainer.add_event_handler(Events.ITERATION_STARTED(once=1), lambda: trainer.network.head.logits.weight.data.zero_())
    parser.get_parsed_content("workflow").run()
    assert all(float(row["dsc"]) > 75 for row in read_table(tmp_path / "validation" / "scores.csv"))


@pytest.mark.usefixtures("retained_scan_store")
@pytest.mark.slow
def test_shipped_recipe_uses_tree_labeler_and_skips_unreadable_scan(chest, tmp_path, capsys):
    save_volume(chest.hu, tmp_path / "scans" / "a.nii", chest.affine)
    (tmp_path / "scans" / "corrupt.nii").write_text("not a scan")
    run_bundle(
        *TEACHER_STUDENT_CONFIGS,
        "shipped_recipe",
        **SHORT_RUN,
        dataset_dir=tmp_path / "scans",
        output_dir=tmp_path / "run",
    )
    log = capsys.readouterr().out
    assert "skips corrupt" in log
    assert re.search(r"labelled a: [\d.]+ ml at threshold 0\.7", log)
    label = np.load(tmp_path / "run" / "scans" / "unlabelled-0.label.npy")
    index = [
        np.rint(np.arange(size) * 0.7 / spacing_mm).astype(int)
        for size, spacing_mm in zip(label.shape, (0.8, 0.8, 1), strict=True)
    ]
    assert compute_dice(label == 1, chest.label[np.ix_(*index)]) > 0.87
    assert (label == IGNORE_INDEX).any()


@pytest.mark.slow
def test_refining_and_finishing_recipes_train(chest, tmp_path):
    save_volume(chest.hu, tmp_path / "scans" / "a.nii", chest.affine)
    recipes, options = (
        ("refining_recipe", "finishing_recipe"),
        SHORT_RUN | {"careful_labeller::flip_tta": False},
    )
    run_bundle(
        *TEACHER_STUDENT_CONFIGS, *recipes, **options, dataset_dir=tmp_path / "scans", output_dir=tmp_path / "run"
    )
    trained_weights, shipped_weights = (
        torch.load(directory / "model.pt") for directory in (tmp_path / "run", ROOT / "models")
    )
    assert 0 < (trained_weights["head.logits.weight"] - shipped_weights["head.logits.weight"]).abs().max() < 0.05


def test_teacher_skips_copy_of_held_out_scan_and_tolerates_empty_batch(trained_dir, labeled_dir, tmp_path, capsys):
    (held_out_case,) = json.loads((trained_dir / "split.json").read_text())["validation"]
    (tmp_path / "scans").mkdir()
    nib.save(
        nib.load(held_out_case["image"]).as_reoriented([[1, -1], [0, 1], [2, 1]]), tmp_path / "scans" / "copy.nii.gz"
    )
    save_volume(create_noisy_phantom(20), tmp_path / "scans" / "new.nii")
    options = {"weights": trained_dir / "model.pt", "scans_per_batch": 1, "epochs_per_batch": 1, "split_seed": 3}
    run_bundle(
        *TEACHER_STUDENT_CONFIGS,
        **TINY_RUN | options,
        dataset_dir=tmp_path / "scans",
        labelled_dir=labeled_dir,
        output_dir=tmp_path / "run",
    )
    log = capsys.readouterr().out
    assert "skips copy: the scan duplicates a labelled scan" in log and "labelled new" in log
    assert json.loads((tmp_path / "run" / "split.json").read_text())["validation"] == [held_out_case]


@pytest.mark.parametrize("overlays", [("naviairway", "semi_supervised"), ("semi_supervised", "wang")])
def test_iterations_determine_epochs_in_any_overlay_order(overlays, unlabeled_dir):
    assert (
        parse_configs("train", *overlays, dataset_dir=unlabeled_dir, scans_per_batch=2).get_parsed_content("epochs")
        == 5 * 2 * 2
    )


def test_teacher_student_without_usable_scans_is_rejected(tmp_path):
    with pytest.raises(SystemExit, match=r"dataset_dir: .* needs a directory of CT scans"):
        run_bundle(*TEACHER_STUDENT_CONFIGS, **SHORT_RUN, output_dir=tmp_path / "run")
    (tmp_path / "corrupt.nii").write_text("not a scan")
    with pytest.raises(SystemExit, match="could label none of 1 scans"):
        run_bundle(
            *TEACHER_STUDENT_CONFIGS, **SHORT_RUN, dataset_dir=tmp_path / "corrupt.nii", output_dir=tmp_path / "run"
        )


def test_pseudo_label_ignores_possible_airways():
    shape = (60, 30, 100)
    tree = draw_capsule((10, 15, 79), (10, 15, 20), 2, shape) | draw_capsule((10, 15, 99), (10, 15, 80), 5, shape)
    long_component, short_component = (
        draw_capsule((25, 15, 60), (25, 15, 40), 1, shape),
        draw_capsule((25, 15, 74), (25, 15, 70), 1, shape),
    )
    probability = (
        0.95 * tree
        + 0.4 * long_component
        + 0.9 * (short_component | draw_capsule((45, 15, 40), (45, 15, 40), 8, shape))
    )
    probability[:, :, :32] *= 0.6
    hu = np.where(tree | draw_capsule((10, 15, 90), (30, 15, 90), 2, shape), -1000, 0)
    pseudo_label = PseudoLabelBuilder(
        0.8, 0.15, min_candidate_mm=14, max_distance_mm=30, max_radius_mm=2.5, tip_margin_mm=3, air_margin_mm=5
    )
    label = pseudo_label(hu, probability, np.argwhere(tree), np.ones(3), np.array([(10.0, 15, 99), (10, 15, 85)]))
    confident_lumen, wall, wide_wall = label[10, 15, 50], label[13, 15, 50], label[10, 21, 90]
    assert (confident_lumen, wall, wide_wall) == (1, 0, 0)
    uncertain_lumen, beyond_tip, missed_ostium = label[10, 15, 25], label[10, 15, 15], label[17, 15, 90]
    assert uncertain_lumen == beyond_tip == missed_ostium == label[25, 15, 50] == IGNORE_INDEX
    assert label[45, 15, 40] == label[25, 15, 72] == 0  # the wide and the short component
    extended_label = replace(pseudo_label, tip_extension_mm=9)(
        hu, probability, np.argwhere(tree), np.ones(3), np.array([(10.0, 15, 99), (10, 15, 85)])
    )
    assert (label[10, 15, 8], extended_label[10, 15, 8], extended_label[20, 15, 8]) == (0, IGNORE_INDEX, 0)
    assert np.array_equal(extended_label == 1, label == 1)


def test_flip_tta_is_equivariant_to_flips():
    teacher, window = FlipTTA(torch.nn.Conv3d(1, 2, 3, padding=1)), torch.rand(1, 1, 5, 6, 7)
    assert torch.allclose(teacher(window.flip(2, 3, 4)), teacher(window).flip(2, 3, 4), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("semi_supervised", "false"),
        ("careful_teacher", "true"),
        ("iterations", 0),
        ("scans_per_batch", 0),
        ("epochs_per_batch", 1.5),
        ("q_t", 2),
        ("q_c", -1),
    ],
)
def test_invalid_teacher_option_is_rejected(name, value, unlabeled_dir, tmp_path):
    options = TINY_RUN_WITHOUT_EPOCHS | {name: value, "dataset_dir": unlabeled_dir, "output_dir": tmp_path / "run"}
    with pytest.raises(SystemExit, match=f"{name}: must be .*{value}"):
        run_bundle(*TEACHER_STUDENT_CONFIGS, **options)
    assert not (tmp_path / "run").exists()
