"""The augmentation transforms."""

import numpy as np
import pytest
import torch
from bundle import build_component
from monai.data import MetaTensor
from monai.transforms import MapTransform, RandomizableTransform
from phantom import draw_capsule
from scipy import ndimage
from training_helpers import PHANTOM_HU, PHANTOM_LABEL

from scripts import transforms

PARAMETERS = {
    "RandBlurd": {"max_voxels": 2},
    "RandMotiond": {"max_voxels": 3, "max_fraction": 0.5},
    "RandHeartbeatd": {"max_voxels": 4},
    "RandSpiked": {"max_hu": 100},
    "RandLungDensityd": {"lung_hu": [-920, -900]},
    "RandRescand": {"voxel_mm": 0.7},
    "RandShrinkd": {"scales": [0.7, 0.9], "label_key": "mask"},
    "RandGraftd": {"max_branches": 4, "voxel_mm": 0.7, "label_key": "mask", "slice_mm_key": "thickness"},
}


def create_patch():
    hu = torch.from_numpy(np.random.default_rng(0).normal(-850, 20, (1, 32, 32, 32))).float()
    image = MetaTensor(hu, affine=torch.diag(torch.tensor([2.0, 2, 2, 1])))
    return {"ct": image, "other": hu.clone(), "mask": torch.zeros_like(hu), "thickness": 1.0}


@pytest.mark.parametrize("name", PARAMETERS)
def test_transform_follows_monai_contract(name):
    transform, patch = getattr(transforms, name)("ct", prob=1, **PARAMETERS[name]), create_patch()
    assert isinstance(transform, MapTransform) and isinstance(transform, RandomizableTransform)
    first_result, repeated_result = (transform.set_random_state(1)(patch) for _ in range(2))
    assert torch.equal(first_result["ct"], repeated_result["ct"]) and not torch.equal(
        first_result["ct"], transform(patch)["ct"]
    )
    assert torch.equal(patch["ct"], create_patch()["ct"]) and first_result["other"] is patch["other"]
    assert torch.equal(first_result["ct"].affine, patch["ct"].affine) and first_result["ct"].dtype == torch.float32
    assert getattr(transforms, name)("ct", prob=0, **PARAMETERS[name])(patch)["ct"] is patch["ct"]


@pytest.mark.parametrize("name", sorted(PARAMETERS.keys() - {"RandGraftd"}))
def test_all_keys_get_the_same_random_draws(name):
    transform = getattr(transforms, name)(
        ["ct", "other", "missing_key"], prob=1, allow_missing_keys=True, **PARAMETERS[name]
    )
    result = transform.set_random_state(0)(create_patch())
    assert torch.equal(result["ct"], result["other"])


@pytest.mark.parametrize(
    ("index", "changes_label"),
    [(0, True), (1, True), (2, True), (3, True), (4, False), (5, False), (6, False), (7, False)],
)
def test_augmentation_changes_image_and_preserves_lumen_hu(index, changes_label):
    transform = build_component("augmentation", "train", **{f"augmentation#transforms#{index}#prob": 1}).transforms[
        index
    ]
    box = np.s_[None, 45:85, 10:30, 30:80]
    patch = {"image": torch.from_numpy(PHANTOM_HU[box]).float(), "label": torch.from_numpy(PHANTOM_LABEL[box]).float()}
    augmented_patch = max(
        (transform.set_random_state(seed)(patch) for seed in range(3)),
        key=lambda result: (result["image"] - patch["image"]).abs().max(),
    )
    assert (augmented_patch["image"] - patch["image"]).abs().max() > 10
    assert torch.equal(augmented_patch["label"], patch["label"]) != changes_label
    assert augmented_patch["image"][augmented_patch["label"] == 1].median() == pytest.approx(-1000, abs=120)
    assert set(augmented_patch["label"].unique().tolist()) == {0, 1}


def test_spike_has_one_spatial_frequency():
    spike = build_component("augmentation", "train", **{"augmentation#transforms#7#prob": 1}).transforms[7]
    spectrum = torch.fft.fftn(spike.set_random_state(0)({"image": torch.zeros(1, 12, 10, 8)})["image"][0]).abs()
    assert (spectrum > 1e-3 * spectrum.max()).sum() == 2  # the frequency and its complex conjugate


def test_shrink_scales_image_and_label_together():
    lumen = torch.from_numpy(draw_capsule((22, 25, -5), (25, 22, 55), 3, (48, 48, 48))).float()[None]
    patch = {"image": -1000 * lumen, "label": lumen}
    result = transforms.RandShrinkd("image", 1, (0.75, 0.75)).set_random_state(0)(patch)
    airway = result["label"] == 1
    assert airway.sum() / patch["label"].sum() == pytest.approx(0.75**2, rel=0.15)
    assert (airway != (result["image"] < -500)).sum() < 0.2 * airway.sum()


@pytest.mark.parametrize("seed", range(6))
def test_graft_adds_walled_lumen_only_within_lung(seed):
    hu, label = torch.full((1, 48, 48, 48), -850.0), torch.zeros(1, 48, 48, 48)
    hu[:, :12] = 40
    transform = transforms.RandGraftd("image", 1, 8, 0.7).set_random_state(seed)
    patch = transform({"image": hu, "label": label, "slice_mm": 1.0})
    grafted_hu, lumen = patch["image"][0].numpy(), patch["label"][0].numpy() == 1
    depth, distance = ndimage.distance_transform_edt(lumen), ndimage.distance_transform_edt(~lumen)
    assert lumen.sum() > 30 and lumen[:10].mean() < 0.01
    assert grafted_hu[depth >= min(depth.max(), 2)].mean() < grafted_hu[(distance > 0) & (distance < 1.5)].mean() - 20
    assert np.median(grafted_hu[14:]) == pytest.approx(-850, abs=1)
    assert not label.any() and hu.unique().tolist() == [-850, 40]


@pytest.mark.parametrize("seed", range(3))
def test_heartbeat_blurs_vessel_and_preserves_its_mass_and_centroid(seed):
    x, y, _ = np.indices((48, 40, 6))
    vessel = 900 * np.exp(-((x - 24) ** 2 + (y - 20) ** 2) / 4, dtype=np.float32)
    static_hu, moving_hu = (
        transforms.RandHeartbeatd("image", 1, max_voxels).transform_volume(vessel - 850, np.random.default_rng(seed))
        for max_voxels in (0, 5)
    )
    assert np.allclose(static_hu + 850, vessel, atol=0.01)
    assert np.allclose((moving_hu + 850).sum((0, 1)), vessel.sum((0, 1)), rtol=1e-3)
    assert np.abs(moving_hu - static_hu).max() > 30 and moving_hu.max() < static_hu.max()
    assert np.allclose(ndimage.center_of_mass((moving_hu + 750).clip(0))[:2], (24, 20), atol=1)
