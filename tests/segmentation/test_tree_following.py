"""`TreeFollowingInferer` with its trachea finder, leak guard and post-processing, on geometric phantoms."""

import numpy as np
import pytest
import torch
from bundle import build_component, compute_dice, count_components
from monai.data import MetaTensor
from phantom import LUMEN_HU, LUNG_HU, TREE, ThresholdNet, create_phantom, draw_capsule, run_inferer, segment_phantom

from scripts.errors import InputError, TracheaNotFoundError

TIPS = [(150, 45, 17), (193, 45, 114), (70, 45, 17), (27, 45, 114)]


def has_all_tips(mask):
    return all(mask[tip] for tip in TIPS)


def test_tree_following_matches_dense_inference_with_fewer_windows():
    hu = create_phantom()
    (mask, record), (dense_mask, dense_record) = segment_phantom(hu), segment_phantom(hu, dense=True)
    assert np.array_equal(mask, dense_mask)
    assert compute_dice(mask, hu == LUMEN_HU) > 0.97
    assert record["windows"] < dense_record["windows"] / 2
    assert record["bridged_gaps"] == record["stopped_leaks"] == []


def test_disconnected_air_is_excluded_even_if_larger_than_tree():
    hu = create_phantom()
    air_pocket = draw_capsule((110, 20, 10), (110, 20, 85), 13)
    hu[air_pocket] = LUMEN_HU
    mask, _ = segment_phantom(hu, dense=True)
    assert has_all_tips(mask)
    assert not (mask & air_pocket).any()


@pytest.mark.parametrize("gap_mm", [1, 4])
def test_short_occlusion_is_bridged_and_recorded(gap_mm):
    hu = create_phantom()
    hu[145:156, 40:51, 70 : 70 + gap_mm] = 0
    mask, record = segment_phantom(hu)
    assert has_all_tips(mask)
    assert count_components(mask) == 1
    (gap,) = record["bridged_gaps"]
    assert gap["threshold"] == 0
    assert gap_mm <= gap["length_mm"] <= gap_mm + 3
    assert np.allclose(np.mean(gap["points"], 0), (-150, -45, 69.5 + gap_mm / 2), atol=3)
    assert mask[145:156, 40:51, 70].sum() <= 4  # the bridge is much narrower than the lumen


def test_long_occlusion_terminates_branch():
    hu = create_phantom()
    hu[145:156, 40:51, 55:75] = 0
    mask, record = segment_phantom(hu)
    assert not mask[140:160, :, :70].any()
    assert record["bridged_gaps"] == []


@pytest.mark.parametrize(("center", "length_mm"), [((110, 45, 150), 8), ((130, 45, 110), 5), ((150, 45, 60), 5)])
def test_tree_distal_to_stenosis_is_not_removed_as_leak(center, length_mm):
    hu = create_phantom()
    x, y, z = center
    region = hu[x - 14 : x + 15, y - 10 : y + 11, z - length_mm // 2 : z + length_mm // 2 + 1]
    region[region == LUMEN_HU] = 0
    hu[draw_capsule((x, y, z - length_mm), (x, y, z + length_mm), 1.2)] = LUMEN_HU
    mask, record = segment_phantom(hu)
    assert has_all_tips(mask)
    assert mask[110, 45, 190]
    assert record["stopped_leaks"] == []


@pytest.mark.parametrize("dense", [False, True])
def test_parenchymal_leak_is_removed_at_its_neck(dense):
    hu = create_phantom()
    true_mask = hu == LUMEN_HU
    lung_base = hu[:88, :, :45]
    lung_base[lung_base == LUNG_HU] = LUMEN_HU
    hu[draw_capsule((70, 45, 15), (70, 45, 9), 1.5)] = LUMEN_HU
    mask, record = segment_phantom(hu, dense=dense)
    assert has_all_tips(mask)
    assert (mask & ~true_mask).sum() < 500  # the leak has 240,000 voxels
    (leak,) = record["stopped_leaks"]
    assert np.allclose(leak["neck"], (-70, -45, 11), atol=6)
    assert leak["volume_ml"] > 100


def test_leak_check_during_search_skips_windows_without_changing_mask():
    hu = np.pad(create_phantom(), [(0, 0), (0, 0), (250, 0)])
    hu[55:85, 30:60, 5:256] = hu[draw_capsule((70, 45, 265), (70, 45, 250), 1.5, hu.shape)] = LUMEN_HU
    unchecked_mask, unchecked_record = segment_phantom(hu, check_leaks_from_ml=1000)
    mask, record = segment_phantom(hu, check_leaks_from_ml=60)
    assert np.array_equal(mask, unchecked_mask)
    assert record["windows"] <= unchecked_record["windows"] - 8


def test_cyst_on_terminal_branch_is_removed():
    hu = create_phantom()
    cyst = draw_capsule((150, 70, 30), (150, 70, 30), 7)
    hu[cyst | draw_capsule((150, 45, 30), (150, 70, 30), 1.2)] = LUMEN_HU
    mask, record = segment_phantom(hu)
    assert has_all_tips(mask)
    assert (mask & cyst).sum() < 0.05 * cyst.sum()
    assert len(record["stopped_leaks"]) == 1


def test_tree_distal_to_leak_is_kept():
    hu = create_phantom()
    true_mask, bulla = hu == LUMEN_HU, draw_capsule((163, 45, 62), (163, 45, 62), 14)
    hu[bulla] = LUMEN_HU
    mask, record = segment_phantom(hu)
    assert has_all_tips(mask)
    assert mask[150, 45, 17:95].all()
    assert (mask & ~true_mask).sum() < 0.1 * bulla.sum()
    assert (len(record["stopped_leaks"]), record["bridged_gaps"]) == (1, [])


def test_long_trachea_is_confirmed_with_one_lung():
    mask, record = segment_phantom(create_phantom([TREE[index] for index in (0, 1, 3, 4)]))
    assert mask[TIPS[0]] and mask[TIPS[1]]
    assert record["missed_lungs"] == ["left"]


@pytest.mark.parametrize("z", [138, 150, 170])
@pytest.mark.parametrize("gap_mm", [2, 5])
def test_tracheal_gap_is_bridged(z, gap_mm):
    hu = create_phantom()
    hu[98:123, 33:58, z : z + gap_mm] = 0
    mask, record = segment_phantom(hu)
    assert has_all_tips(mask) and mask[110, 45, 197]
    assert len(record["bridged_gaps"]) == 1


def test_oblique_gap_in_main_bronchus_is_bridged():
    hu = create_phantom([*TREE, ((70, 45, 60), (40, 45, 40), 1.5), ((70, 45, 40), (50, 65, 20), 1.5)])
    hu[90:93, 30:60, 95:125] = 0
    mask, record = segment_phantom(hu)
    assert has_all_tips(mask)
    assert (len(record["bridged_gaps"]), record["missed_lungs"]) == (1, [])


def test_narrow_trachea_is_found():
    mask, _ = segment_phantom(create_phantom([(start, end, min(radius, 4.2)) for start, end, radius in TREE]))
    assert has_all_tips(mask)


@pytest.mark.parametrize(
    "create_scan",
    [
        pytest.param(lambda: create_phantom([]), id="no airways"),
        pytest.param(lambda: create_phantom()[:, :, :110], id="below the carina"),
        pytest.param(lambda: create_phantom([((110, 45, 199), (110, 45, 20), 8)]), id="esophagus only"),
        pytest.param(lambda: create_phantom()[:, :, ::-1].copy(), id="flipped z axis"),
        pytest.param(lambda: np.where((hu := create_phantom()) == LUNG_HU, 0, hu).astype(np.int16), id="no lungs"),
        pytest.param(lambda: np.full((60, 60, 60), -1000, np.int16), id="air only"),
        pytest.param(lambda: np.zeros((2, 2, 2), np.int16), id="eight voxels"),
    ],
)
def test_scan_without_trachea_is_rejected(create_scan):
    with pytest.raises(TracheaNotFoundError, match="no trachea in view"):
        run_inferer(create_scan())


@pytest.mark.parametrize("shape", [(2, 1, 8, 8, 8), (1, 2, 8, 8, 8)])
def test_input_with_several_scans_or_channels_is_rejected(shape):
    with pytest.raises(InputError) as error:
        build_component("inferer")(torch.zeros(shape), ThresholdNet())
    assert str(shape) in str(error.value)


def test_input_without_ras_axes_is_rejected():
    image = MetaTensor(torch.zeros(1, 1, 8, 8, 8), affine=torch.diag(torch.tensor([-1.0, -1, 1, 1])))
    with pytest.raises(InputError, match=r"RAS.*LPS"):
        build_component("inferer")(image, ThresholdNet())
