"""The replay-buffer overlay and its components, on a CPU with small buffers."""

import multiprocessing
from dataclasses import replace

import numpy as np
import pytest
import torch
from bundle import compute_dice, run_bundle
from ignite.engine import Engine, Events
from scipy import ndimage
from training_helpers import TINY_RUN, parse_configs, read_run_weights

from scripts.data.replay import ReplayDataset
from scripts.data.replay.ring_buffer import RingBuffer
from scripts.data.replay.scan_patches import PatchGrid
from scripts.data.replay.teacher import MultiScaleTTA
from scripts.errors import InputError
from scripts.handlers.moving_average import MovingAverageHandler
from scripts.losses import IGNORE_INDEX
from scripts.simulation.lesions import add_cysts, add_opacity
from scripts.simulation.tubes import Tubes, compute_distance_field, compute_occupancy

CONFIGS = ("train", "replay_buffer")
SMALL_BUFFERS = {
    "buffered_patch_size": 20,
    "buffer_capacities": {"simulated": 4, "scan": 4},
    "min_buffered_patches": 2,
    "chunk_size": 2,
    "epochs_per_iteration": 1,
    "teacher_labeler::zooms": [1],
    "inferer::dense": False,
    "device": "cpu",
}
NO_DEGRADATION = dict.fromkeys(("blur_prob", "sharpen_prob", "thick_prob", "motion_prob", "noise_prob"), 0)


def build_component(config_id):
    return parse_configs(*CONFIGS).get_parsed_content(config_id)


def draw_tube(radius, size=32):
    """Return the occupancy of an oblique tube."""
    ends = np.array([[(0.4, 0.3, -0.2), (0.55, 0.7, 1.2)]]) * size
    return compute_occupancy(
        *compute_distance_field(Tubes.from_circular(ends, np.full((1, 2), radius)), (size,) * 3, 2)
    )


def degrade_tube(radius, **options):
    torch.manual_seed(0)
    lumen = torch.from_numpy(draw_tube(radius)).expand(8, -1, -1, -1)
    degradation = replace(build_component("degradation"), **NO_DEGRADATION | options)
    return degradation((-1000 * lumen).short(), (lumen > 0.5).byte(), 24)


@pytest.fixture
def run_options(trained_dir, unlabeled_dir, tmp_path):
    paths = {"weights": trained_dir / "model.pt", "dataset_dir": unlabeled_dir / "u0.nii", "output_dir": tmp_path}
    return TINY_RUN | SMALL_BUFFERS | paths


def test_ring_buffer_keeps_latest_patches_with_their_labels():
    buffer = RingBuffer(3, 2, "cpu")
    for value in range(5):
        buffer.add_patch(torch.full((2, 2, 2), -value), torch.full((2, 2, 2), value))
        hu, label = buffer.sample_patches(200)
        assert set(label.unique().tolist()) == set(range(max(value - 2, 0), value + 1))
        assert torch.equal(-hu, label.short())


@pytest.mark.parametrize("effect", [None, "blur_prob", "sharpen_prob", "thick_prob", "motion_prob"])
def test_degradation_keeps_label_aligned_with_image(effect):
    hu, label = degrade_tube(5.0, **({effect: 1} if effect else {}))
    assert hu.shape == label.shape == (8, 24, 24, 24)
    assert compute_dice(hu.numpy() < -500, label.numpy() == 1) > (0.9 if effect else 0.98)
    assert len({sample.numpy().tobytes() for sample in label}) == 8


@pytest.mark.parametrize("thick_prob", [0, 1])
def test_noise_has_configured_standard_deviation(thick_prob):
    options = NO_DEGRADATION | {"noise_prob": 1, "noise_hu": (80, 80), "thick_prob": thick_prob}
    zeros = torch.zeros(8, 32, 32, 32)
    hu, _ = replace(build_component("degradation"), **options)(zeros, zeros, 24)
    assert hu.std().item() == pytest.approx(80, rel=0.05)


def test_slices_thinner_than_voxels_give_finite_image():
    assert degrade_tube(5.0, thick_prob=1, voxel_mm=5)[0].isfinite().all()


def test_blur_makes_invisible_branch_ignored_rather_than_background():
    (_, sharp_label), (_, blurred_label) = (degrade_tube(0.9, blur_prob=prob, blur_mm=(1.5, 1.5)) for prob in (0, 1))
    assert not (sharp_label == IGNORE_INDEX).any()
    assert torch.equal(blurred_label == IGNORE_INDEX, sharp_label == 1)


@pytest.mark.parametrize("step_mm", [0.7, 1.6])
def test_patch_grid_samples_rotated_positions(step_mm):
    spacing_mm, slope, center_mm = np.array([0.6, 0.8, 1.5]), np.array([1.0, -2, 3]), np.array([30.2, 33.1, 29.7])
    volume = np.moveaxis(np.indices((100, 80, 40)), 0, -1) * spacing_mm @ slope
    patch = PatchGrid(center_mm, 12, step_mm, 1.1, 0.5).resample_volume(volume, spacing_mm)
    rotation = np.array([[np.cos(0.5), np.sin(0.5), 0], [-np.sin(0.5), np.cos(0.5), 0], [0, 0, 1]])
    offsets_mm = (np.moveaxis(np.indices(patch.shape), 0, -1) - 5.5) * (step_mm, step_mm, 1.1) @ rotation
    assert np.allclose(patch, (center_mm + offsets_mm) @ slope, atol=0.3)


def test_shrunk_branch_stays_connected_until_it_is_ignored():
    label = (draw_tube(1.1, 64) > 0.5).astype(np.uint8)
    shrunk_label, subvoxel_label = (
        PatchGrid(np.full(3, 31.0), 12, step, step, 0.3).resample_label(label, 1) for step in (1.4, 4)
    )
    assert ndimage.label(shrunk_label == 1, np.ones((3, 3, 3)))[1] == 1 and (shrunk_label == 1).any((0, 1)).all()
    assert not (subvoxel_label == 1).any() and (subvoxel_label == IGNORE_INDEX).any()


@pytest.mark.parametrize("add_lesion", [add_cysts, add_opacity])
def test_lesion_changes_lung_but_not_lumen(add_lesion):
    lumen = draw_tube(4.0, 48)
    hu = (-850 - 150 * lumen).astype(np.float32)
    hu_difference = np.abs(add_lesion(hu, (lumen > 0.5).astype(np.uint8), 0.7, np.random.default_rng(1)) - hu)
    assert (hu_difference > 40).sum() > 1000
    assert hu_difference[ndimage.binary_erosion(lumen > 0.5, iterations=2)].max() < 10


def test_multi_scale_tta_preserves_pointwise_prediction():
    network = torch.nn.Conv3d(1, 2, 1)
    windows = torch.from_numpy(ndimage.gaussian_filter(draw_tube(5.0), 2))[None, None, :, :, :16]
    assert torch.allclose(MultiScaleTTA(network, (1, 1.25))(windows), network(windows), atol=0.01)


def test_low_probability_distant_branch_is_ignored_and_cyst_is_background():
    probability = np.zeros((64, 64, 64), np.float32)
    probability[6:12, 6:12], probability[50, 10:40, 10], probability[35:47, 45:57, 40:52] = 1, 0.25, 0.9
    label_builder, trachea_mm = (
        build_component("teacher_labeler::labeler::pseudo_label"),
        np.array([[6.0, 6, 44], [6, 6, 0]]),
    )
    label = label_builder(
        np.zeros_like(probability), probability, np.argwhere(probability == 1), np.full(3, 0.7), trachea_mm
    )
    assert (label[6:12, 6:12] == 1).all()
    assert (label[49:52, 10:40, 10] == IGNORE_INDEX).all()
    assert not label[35:47, 45:57, 40:52].any()


def test_moving_average_starts_from_loaded_weights():
    network, averaged_network = torch.nn.Linear(1, 1).requires_grad_(False), torch.nn.Linear(1, 1)
    trainer = Engine(lambda *_: network.weight.fill_(4))
    trainer.state.device = "cpu"
    trainer.add_event_handler(Events.STARTED, lambda: network.weight.fill_(8))
    MovingAverageHandler(network, averaged_network, 0.5).attach(trainer)
    trainer.run(range(2))
    assert averaged_network.weight.item() == 5


@pytest.mark.parametrize("workers", [0, 1])
def test_overlay_trains_from_both_buffers_and_relabels(run_options, workers, tmp_path):
    parser = parse_configs(*CONFIGS, **run_options | {"workers": workers})
    trainer, teacher, teacher_sums = *map(parser.get_parsed_content, ("train#trainer", "teacher_network")), []
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: teacher_sums.append(teacher.head.logits.weight.sum()))
    initial_processes = set(multiprocessing.active_children())
    trainer.run()
    loader = trainer.data_loader
    assert trainer.state.iteration == 6 and trainer.state.batch["image"].shape == (2, 2, 16, 16, 16)
    assert len(loader.dataset.pseudo_labeled_names) == 1 and teacher_sums[0] != teacher_sums[1]
    assert all((buffer.label[: len(buffer)] == 1).any() for buffer in loader.buffers.values())
    assert set(multiprocessing.active_children()) == initial_processes
    initial_weights, trained_weights = torch.load(run_options["weights"]), read_run_weights(tmp_path)
    assert initial_weights.keys() == trained_weights.keys() and not torch.equal(
        initial_weights["head.logits.weight"], trained_weights["head.logits.weight"]
    )


def test_overlay_resumes_under_bundle_runner(run_options, tmp_path):
    run_bundle(*CONFIGS, **run_options | {"epochs": 1})
    first_epoch_weights = read_run_weights(tmp_path)["head.logits.weight"]
    run_bundle(*CONFIGS, **run_options, resume=True)
    assert not torch.equal(first_epoch_weights, read_run_weights(tmp_path)["head.logits.weight"])


def test_cpu_recipe_trains_with_scans_labeled_concurrently(run_options, unlabeled_dir, tmp_path, capsys):
    options = {key: value for key, value in run_options.items() if key != "teacher_labeler::zooms"}
    options |= {"dataset_dir": unlabeled_dir, "teacher_threads": 2, "epochs": 1}
    run_bundle(*CONFIGS, "replay_buffer_cpu", **options)
    assert capsys.readouterr().out.count("The teacher labelled") == len(list(unlabeled_dir.iterdir())) > 1
    initial_weights = torch.load(run_options["weights"])["head.logits.weight"]
    assert not torch.equal(initial_weights, read_run_weights(tmp_path)["head.logits.weight"])


def test_worker_error_stops_training(run_options, monkeypatch):
    monkeypatch.setattr(ReplayDataset, "__getitem__", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        parse_configs(*CONFIGS, **run_options).get_parsed_content("train#trainer").run()


@pytest.mark.parametrize(
    ("option", "value"), [("buffered_patch_size", 12), ("loss", "@radial_distance_loss"), ("chunk_size", 0)]
)
def test_unsupported_option_is_rejected(run_options, option, value):
    with pytest.raises(RuntimeError) as error:
        parse_configs(*CONFIGS, **run_options | {option: value}).get_parsed_content("train#dataloader")
    assert isinstance(error.value.__cause__, InputError) and str(error.value.__cause__).startswith(option)
