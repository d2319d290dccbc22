"""Sampling weights, label preparation and the patch dataset."""

from collections import Counter

import nibabel as nib
import numpy as np
import pytest
import torch
from bundle import build_component
from phantom import draw_capsule
from scipy import ndimage
from training_helpers import AFFINE, PHANTOM_HU, PHANTOM_LABEL, TINY_RUN, parse_configs, prepare_patches, save_volume

from scripts.data.cuboids import SamplingSchedule, compute_surface_fractions, estimate_tube_surface_fractions
from scripts.data.labels import radial_map, resample_label
from scripts.utils.resampling import compute_resampled_shape, resample_box

SURFACE_FRACTIONS = np.array([0, 0.25, 0.5, 1])
COARSE, FINE, UNIFORM = [0.01, 0.4, 0.2, 0.1], [0.01, 0.25, 0.5, 1], [1, 1, 1, 1]


def find_surface_voxels(mask):
    return mask & ~ndimage.binary_erosion(mask)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [COARSE, FINE, COARSE, FINE, COARSE, COARSE]),
        ({"schedule": "coarse"}, [COARSE] * 6),
        ({"schedule": "coarse", "beta_coarse": 1}, [[0.01, 4, 2, 1]] * 6),
        ({"schedule": "fine"}, [FINE] * 6),
        ({"schedule": "fine", "beta_fine": 10}, [[0.01, 2.5, 5, 10]] * 6),
        ({"schedule": "coarse_then_fine"}, [COARSE] * 3 + [FINE] * 3),
        ({"schedule": "fine_then_coarse"}, [FINE] * 3 + [COARSE] * 3),
        ({"schedule": "same_frequency"}, [UNIFORM] * 6),
    ],
)
def test_weights_match_equation_8_for_each_schedule(options, expected):
    schedule = build_component("cuboid_schedule", "train", epochs=6, delta=0.01, **options)
    assert np.allclose([schedule.compute_weights(SURFACE_FRACTIONS, epoch) for epoch in range(1, 7)], expected)


@pytest.mark.parametrize("seed", range(5))
def test_surface_fraction_matches_binary_erosion(seed):
    rng = np.random.default_rng(seed)
    mask = ndimage.gaussian_filter(rng.random(rng.integers(5, 30, 3)), 2) > 0.5
    shape = 2 * rng.integers(2, 8, 3)
    fractions = compute_surface_fractions(np.argwhere(mask), mask.shape, shape)
    assert ((np.array(fractions.shape) + 1) * shape // 2 >= mask.shape).all()
    for lattice_index in np.ndindex(fractions.shape):
        box = tuple(map(slice, lattice_index * shape // 2, lattice_index * shape // 2 + shape))
        assert fractions[lattice_index] == pytest.approx(find_surface_voxels(mask)[box].sum() / max(mask[box].sum(), 1))


@pytest.mark.parametrize("radius", [1.5, 3, 8])
def test_tube_surface_fraction_estimate_matches_voxel_count(radius):
    tube = draw_capsule((0, 3, 10), (59, 50, 44), radius, (60, 60, 60))
    expected = find_surface_voxels(tube)[15:45].sum() / tube[15:45].sum()
    assert estimate_tube_surface_fractions(np.array(radius)) == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize("epoch", [1, 2])
def test_cuboids_of_all_scans_are_sampled_by_equation_8(epoch, tmp_path):
    labels = {"whole": PHANTOM_LABEL > 0, "thin": (PHANTOM_LABEL > 0) & (np.arange(PHANTOM_LABEL.shape[2]) < 40)}
    for name, label in labels.items():
        save_volume(PHANTOM_HU, tmp_path / "images" / f"{name}.nii")
        save_volume(label.astype(np.uint8), tmp_path / "labels" / f"{name}.nii")
    options = {"patch_size": 64, "epochs": 3, "val_share": 0, "delta": 0.05}
    patches = prepare_patches(**TINY_RUN | options, dataset_dir=tmp_path, output_dir=tmp_path / "run")
    patches.set_epoch(epoch)
    expected_weights = {}
    for name, case in zip(patches.labeled_names, patches.data, strict=True):
        for lattice_index in np.ndindex(3, 1, 3):
            box, label = tuple(slice(32 * index, 32 * index + 64) for index in lattice_index), labels[case["case"]]
            surface_fraction = find_surface_voxels(label)[box].sum() / max(label[box].sum(), 1)
            expected_weights[name, *lattice_index] = (
                0.05 if surface_fraction == 0 else 1 / (10 * surface_fraction) if epoch == 1 else surface_fraction
            )
    rng = np.random.default_rng(0)
    sample_counts = Counter(
        (name, *lattice_index) for name, lattice_index in (patches.sample_cuboid(rng) for _ in range(4000))
    )
    probabilities = np.array(list(expected_weights.values())) / sum(expected_weights.values())
    assert [sample_counts[key] / 4000 for key in expected_weights] == pytest.approx(probabilities, abs=0.012)


def test_schedule_reweights_simulated_patches_by_airway_radius():
    patches = parse_configs("train", patch_size=8, augment=False).get_parsed_content("train#dataset")
    volumes = []
    for name in ("coarse", "same_frequency", "fine"):
        patches.schedule = SamplingSchedule(name, 1, 10, 1, 0.01)
        volumes.append(np.mean([patches[7 * index]["label"].mean() for index in range(32)]))
    assert volumes == sorted(volumes, reverse=True) and volumes[0] > 2 * volumes[2]


@pytest.mark.parametrize("overlay", [(), ("naviairway",), ("wang",)])
@pytest.mark.parametrize("simulated_share", [0, 1])
def test_label_stays_aligned_with_lumen(overlay, simulated_share, chest, tmp_path):
    """Covers a label stored in another axis order, the network's axis order, and every augmentation."""
    save_volume(chest.hu, tmp_path / "images" / "a.nii", chest.affine)
    reoriented_label = nib.Nifti1Image(chest.label.astype(np.uint8) * 255, chest.affine).as_reoriented(
        [[1, -1], [0, 1], [2, -1]]
    )
    save_volume(np.asarray(reoriented_label.dataobj), tmp_path / "labels" / "a.nii", reoriented_label.affine)
    options = {"simulated_share": simulated_share, "patch_size": [16, 24, 32], "augment": True, "schedule": "coarse"}
    patches = prepare_patches(*overlay, **options, rescan=True, dataset_dir=tmp_path, output_dir=tmp_path / "run")
    patches.store.sampler.scale_intensity = lambda hu: hu[None]
    sampled_patches = [patches[7 * index] for index in range(25)]
    assert {(*patch["image"].shape, *patch["label"].shape) for patch in sampled_patches} == {
        (1, 16, 24, 32, 1 + (overlay == ("wang",)), 16, 24, 32)
    }
    lumen_hu = torch.cat([patch["image"][0][patch["label"][0] == 1] for patch in sampled_patches])
    assert len(lumen_hu) > 3000
    assert lumen_hu.quantile(0.6) < -850
    if overlay == ("wang",):
        classes, radial_weights = torch.stack([patch["label"] for patch in sampled_patches], 1)
        assert not radial_weights[classes == 0].any()
        assert radial_weights.max() > 0.95 and 0.3 < radial_weights[classes == 1].mean() < 0.8


def test_radial_map_is_1_on_centerline_and_normalized_by_max_radius():
    shape = (40, 21, 60)
    airway = draw_capsule((10, 10, 0), (10, 10, 59), 8, shape) | draw_capsule((30, 10, 0), (30, 10, 59), 2, shape)
    airway[35:37, 2:4] = True  # a tube of even width, which plain thinning erases
    radial_weights = radial_map(airway, np.ones(3))[:, :, 30]
    max_radius = 1 / (1 - radial_weights[11, 10])
    assert 8 <= max_radius < 12  # the tube's truncated ends are farther from the centerline than its wall
    assert radial_weights[[10, 14, 18, 30, 32], 10] == pytest.approx(
        1 - np.array([0, 4, 8, 0, 2]) / max_radius, abs=0.01
    )
    assert radial_weights[35:37, 2:4].min() > 0.8
    assert not radial_weights[~airway[:, :, 30]].any()


@pytest.mark.parametrize("seed", range(5))
def test_resampling_label_bounding_box_matches_full_volume(seed):
    rng = np.random.default_rng(seed)
    spacing_mm, grid_mm = rng.uniform(0.4, 3, 3), np.full(3, 0.7)
    label = draw_capsule(*rng.integers(0, 30, (2, 3)), 3, (30, 30, 30))
    expected = resample_box(
        torch.from_numpy(label),
        grid_mm / spacing_mm,
        [0] * 3,
        compute_resampled_shape(label.shape, spacing_mm, grid_mm),
    )
    assert np.array_equal(resample_label(label, spacing_mm, grid_mm), expected >= 0.5)


def test_scan_smaller_than_patch_is_padded(tmp_path):
    save_volume(PHANTOM_HU, tmp_path / "images" / "a.nii", AFFINE)
    save_volume(PHANTOM_LABEL, tmp_path / "labels" / "a.nii", AFFINE)
    options = {"patch_size": 128, "simulated_share": 0, "augment": False}
    patch = prepare_patches(**TINY_RUN | options, dataset_dir=tmp_path, output_dir=tmp_path / "run")[0]
    assert torch.equal(patch["label"][0] == 1, patch["image"][0] < -0.5)
    assert np.array_equal(patch["label"][0, :110, :45, :100], PHANTOM_LABEL)
