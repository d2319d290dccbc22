"""Post-processing after an inferer other than the default one, with `sliding_window.json`."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch
from bundle import (
    SHARED_DATA,
    build_component,
    compute_dice,
    count_components,
    get_config_file,
    read_result,
    run_bundle,
)
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.transforms import Compose, Spacingd, SpatialPadd
from nibabel.affines import from_matvec
from phantom import LUMEN_HU, create_phantom, draw_capsule
from small_chest import AFFINE, create_small_chest, get_fast_options, get_true_lumen, save_scan

from scripts.errors import InputError
from scripts.io.oriented_scan import orient_scan
from scripts.io.scan import Scan
from scripts.transforms import ApplyPendingSeparablyd

CYST = (((168, 45, 60), (150, 68, 55), 2), ((150, 68, 55), (150, 68, 55), 10))
MIN_PHANTOM_DICE = 0.9  # ThresholdNet puts the boundary at -800 HU, inside the interpolated wall
RIGHT_LUNG = np.s_[84:106, 8:82, 5:80]  # of the small chest; several branches enter it separately


def segment_with_overlay(tmp_path, hu, affine=AFFINE, overlays=("sliding_window",), **overrides):
    """Run the inference command, and return the mask and the record."""
    options = {
        config_id: value
        for config_id, value in get_fast_options(tmp_path).items()
        if not config_id.startswith("inferer")
    }
    scan = save_scan(tmp_path / "scan.nii", hu, affine)
    run_bundle("inference", *overlays, **options | overrides, dataset_dir=scan, output_dir=tmp_path / "output")
    mask, image, record = read_result(tmp_path / "output" / "scan")
    assert mask.shape == hu.shape and np.allclose(image.affine, affine, atol=1e-4)
    return mask > 0, record


def get_caution_kinds(record):
    return [caution["kind"] for caution in record["cautions"]]


def test_whole_chest_gives_true_lumen_and_named_tree(tmp_path):
    mask, record = segment_with_overlay(tmp_path, create_small_chest(), outputs="tree")
    assert compute_dice(mask, get_true_lumen()) > MIN_PHANTOM_DICE
    assert count_components(mask) == 1
    assert record["missed_lungs"] == [] and "no_trachea" not in get_caution_kinds(record)
    tree = json.loads((tmp_path / "output" / "scan" / "tree.json").read_bytes())
    assert {"trachea", "RMB", "LMB"} <= {branch["name"] for branch in tree["branches"]}


@pytest.mark.parametrize("network_axes", ["RAS", "SPL"])
def test_mask_is_on_stored_grid_for_any_axis_order(tmp_path, network_axes):
    affine = AFFINE[:, [2, 0, 1, 3]] @ np.diag([-1, 1, 1, 1])
    hu = create_small_chest().transpose(2, 0, 1)[::-1]
    mask, record = segment_with_overlay(tmp_path, hu, affine, **{"window_sampler::axes": network_axes})
    assert compute_dice(mask, get_true_lumen().transpose(2, 0, 1)[::-1]) > MIN_PHANTOM_DICE
    assert record["cautions"] == []


def test_padding_does_not_change_mask(tmp_path):
    mask, _ = segment_with_overlay(tmp_path, create_small_chest())
    padded_hu = np.pad(create_small_chest(), [(1, 0), (5, 0), (0, 0)], mode="edge")
    padded_mask, _ = segment_with_overlay(tmp_path, padded_hu, AFFINE @ from_matvec(np.eye(3), (-1, -5, 0)))
    assert compute_dice(mask, padded_mask[1:, 5:]) > 0.999


def test_leak_is_removed_and_reported(tmp_path):
    mask, record = segment_with_overlay(tmp_path, create_small_chest(extra_branches=CYST))
    assert not mask[75, 68, 27]  # the cyst's center
    assert get_caution_kinds(record) == ["leak_stopped"]


def test_cropped_lung_keeps_each_entering_branch_and_gets_no_tree(tmp_path):
    hu, expected = create_small_chest()[RIGHT_LUNG].copy(), get_true_lumen()[RIGHT_LUNG]
    isolated_tube = draw_capsule((12, 10, 20), (12, 25, 20), 2, hu.shape)
    hu[isolated_tube] = LUMEN_HU
    mask, record = segment_with_overlay(tmp_path, hu, outputs="tree")
    assert compute_dice(mask, expected) > 0.85
    assert count_components(mask) == count_components(expected) > 1
    assert not (mask & isolated_tube).any()
    assert {"no_trachea", "no_tree"} <= set(get_caution_kinds(record))
    assert not (tmp_path / "output" / "scan" / "tree.json").exists()


def test_cropped_lung_with_targets_is_rejected(tmp_path):
    with pytest.raises(SystemExit, match="no trachea"):
        segment_with_overlay(tmp_path, create_small_chest()[66:, :, :50], targets="RAS:-60,10,-380")


def test_scan_without_airways_is_rejected(tmp_path):
    with pytest.raises(SystemExit, match=r"no airway was found.*threshold=0\.99"):
        segment_with_overlay(tmp_path, create_phantom([])[::2, :, ::2], threshold=0.99)


def test_replacing_only_the_inferer_is_rejected_for_unscaled_hu(tmp_path):
    scan = save_scan(tmp_path / "scan.nii")
    with pytest.raises(SystemExit, match=r"1 channel\(s\) of unscaled HU.*sliding_window\.json"):
        inferer = {"_target_": "SlidingWindowInferer", "roi_size": 32}
        run_bundle("inference", inferer=inferer, dataset_dir=scan, output_dir=tmp_path / "output")


@pytest.mark.parametrize("hu_ranges", [[[-1050, -550]], [[-1050, -550], [-1000, 0], [-500, 500]]])
def test_overlay_scales_intensity_as_window_sampler_does(hu_ranges):
    parser = ConfigParser()
    parser.read_config([get_config_file("inference"), get_config_file("sliding_window")])
    parser.update({"window_sampler::hu_ranges": hu_ranges, "window_sampler::spacing_mm": 2})
    hu = np.random.default_rng(0).integers(-1024, 600, (20, 20, 20), np.int16)
    hu[:5], hu[5:10] = -1000, 40
    image = parser.get_parsed_content("preprocessing")({"image": nib.Nifti1Image(hu, np.diag([2, 2, 2, 1]))})["image"]
    assert np.allclose(image, [np.interp(hu, hu_range, (-1, 1)) for hu_range in hu_ranges], atol=1e-3)


def test_separable_resampling_equals_monai_spline():
    affine = from_matvec(np.diag([0.9, 0.5, 2.5]), (-40, 7, 3))
    hu = np.random.default_rng(0).uniform(-1000, 1000, (1, 120, 12, 7))
    steps = [SpatialPadd("image", (125, 12, 7), lazy=True), Spacingd("image", 0.7, lazy=True)]
    expected, output = (
        Compose(steps + last_steps, lazy=None, overrides={"image": {"mode": 3, "padding_mode": "nearest"}})(
            {"image": MetaTensor(hu, affine=affine)}
        )["image"]
        for last_steps in ([], [ApplyPendingSeparablyd("image")])
    )
    assert not output.applied_operations and torch.allclose(output.affine, expected.affine)
    assert output.shape == expected.shape and np.allclose(output, expected, atol=0.01)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("_target_", "scripts.networks.PercentileWindowSampler", "window_sampler: "),
        ("spacing_mm", None, "spacing_mm: "),
    ],
)
def test_sampler_that_overlay_cannot_reproduce_is_rejected(tmp_path, option, value, message):
    sampler = {"_target_": "scripts.networks.WindowSampler", "spacing_mm": 2, "hu_ranges": [[-1050, -550]]}
    with pytest.raises(SystemExit, match=f"^error: {message}"):
        run_bundle("inference", "sliding_window", window_sampler=sampler | {option: value}, output_dir=tmp_path)


def test_preprocessing_that_rotates_the_scan_is_rejected(tmp_path):
    rotation = from_matvec(nib.eulerangles.euler2mat(z=0.2))
    with pytest.raises(SystemExit, match="preprocessing: must not rotate"):
        overrides = {"preprocessing::transforms::4::diagonal": True}
        segment_with_overlay(tmp_path, create_small_chest(), rotation @ AFFINE, **overrides)


def reconnect_output(channels):
    data = {"scan": orient_scan(Scan(create_phantom(), np.eye(4))), "pred": MetaTensor(torch.stack(channels))}
    segmentation = build_component("connectivity")(data)["segmentation"]
    return nib.affines.apply_affine(segmentation.grid.affine, segmentation.voxels)


def test_logits_softmax_and_probability_give_same_voxels():
    logit = torch.from_numpy(np.where(create_phantom() == LUMEN_HU, 4, -6)).float()
    expected = np.argwhere(create_phantom() == LUMEN_HU)
    for channels in [-logit / 2, logit / 2], [(-logit).sigmoid(), logit.sigmoid()], [logit.sigmoid()]:
        assert np.array_equal(reconnect_output(channels), expected)


@pytest.mark.parametrize(
    ("values", "message"), [([-3.0], "not 1 with values from -3"), ([0.2] * 3, "not 3 with"), ([0.0, np.nan], "NaN")]
)
def test_output_that_is_not_two_class_is_rejected(values, message):
    with pytest.raises(InputError, match=f"^inferer: .*{message}"):
        reconnect_output([torch.full((4, 4, 4), value) for value in values])


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the real scans in ../shared/data")
def test_100_mm_crop_of_real_lung_agrees_with_whole_scan(tmp_path):
    path = SHARED_DATA / "ct" / "lidc-0004.nii.gz"
    run_bundle("inference", dataset_dir=path, output_dir=tmp_path / "whole", outputs="mask")
    whole_mask, scan = read_result(tmp_path / "whole" / "lidc-0004")[0], nib.load(path)
    center = nib.affines.apply_affine(np.linalg.inv(scan.affine), (78, -45, -175))  # RAS, in the right lower lobe
    half_shape = 50 / np.array(scan.header.get_zooms())
    box = tuple(map(slice, np.rint(center - half_shape).astype(int), np.rint(center + half_shape).astype(int)))
    scan.slicer[box].to_filename(tmp_path / "crop.nii")
    run_bundle("inference", "sliding_window", dataset_dir=tmp_path / "crop.nii", output_dir=tmp_path / "output")
    mask, _, record = read_result(tmp_path / "output" / "crop")
    assert "no_trachea" in get_caution_kinds(record)
    assert compute_dice(mask, whole_mask[box]) > 0.94
