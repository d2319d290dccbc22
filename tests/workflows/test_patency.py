"""The check of a mask against its CT, on a phantom whose lesions have known sizes."""

import json

import nibabel as nib
import numpy as np
import pytest
from bundle import build_component, count_components, read_result
from phantom import create_phantom, run_inferer
from scipy import ndimage
from workflow_helpers import read_json, run_roadmap

from benchmarks.chest_phantom import draw_capsule
from scripts import InputError, roadmap
from scripts.io.oriented_scan import orient_scan
from scripts.io.scan import Scan

SHAPE, AFFINE = (120, 36, 140), np.eye(4)  # RAS millimeters are voxel indices
CARINA, LMB_END, RMB_END = (60, 18, 75), (30, 18, 45), (88, 18, 50)
CAPSULES = [
    ((60, 18, 150), CARINA, 8),
    (CARINA, LMB_END, 5.5),
    (CARINA, RMB_END, 6),
    (LMB_END, (8, 18, 62), 3),
    (LMB_END, (24, 18, 8), 3),
    (RMB_END, (112, 18, 66), 3),
    (RMB_END, (94, 18, 8), 1.5),
]
LUMEN = np.any([draw_capsule(*capsule, SHAPE) for capsule in CAPSULES], 0)
X, Y, Z = np.indices(SHAPE, sparse=True)
LUNGS = (np.abs(X - 60) > 20) & ~ndimage.binary_dilation(LUMEN, iterations=2)
LMB_LENGTH_MM, LMB_CENTER = np.hypot(30, 30), (42, 18, 57)
ALONG_LMB_MM = np.where(X < 56, ((X - LMB_CENTER[0]) + (Z - LMB_CENTER[2])) / np.sqrt(2), np.inf)
IN_LMB = draw_capsule(CARINA, LMB_END, 5.5, SHAPE)
WEB = LUMEN & (np.abs(Z - 110) <= 1) & (np.hypot(X - 63.5, Y - 18.5) > 2)
LPS_TARGET = [-24, -18, 10]  # in the left lower branch


def create_ct(tissue=False, blur_mm=0.5, noise_hu=20):
    """Return the phantom's HU, with the boolean volume `tissue` filled in."""
    hu = ndimage.gaussian_filter(np.select([tissue, LUMEN, LUNGS], [40, -1000, -850], 40).astype(np.float32), blur_mm)
    hu += noise_hu * np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    return hu.clip(-1024).astype(np.int16)


def run_api(hu, mask=LUMEN):
    ct = None if hu is None else nib.Nifti1Image(hu, AFFINE)
    return roadmap(nib.Nifti1Image(mask.astype(np.uint8), AFFINE), LPS_TARGET, coordinates="LPS", ct=ct)


def get_messages(result, kind):
    return [caution["message"] for caution in result.cautions if caution["kind"] == kind]


def get_branch(result, name):
    return next(branch for branch in result.tree.branches if branch.name == name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blur_mm", "noise_hu", "dilation"), [(0.5, 20, 0), (0.5, 150, 0), ((0.7, 0.7, 1.2), 20, 0), (0.5, 20, 1)]
)
def test_open_airways_pass_despite_noise_blur_or_a_wide_mask(blur_mm, noise_hu, dilation):
    mask = ndimage.binary_dilation(LUMEN) if dilation else LUMEN
    result = run_api(create_ct(False, blur_mm, noise_hu), mask)
    assert result.bridged_gaps == [] and len(result.tree.branches) == len(CAPSULES)
    assert get_messages(result, "obstruction") == get_messages(result, "doubtful_mask") == []


def test_web_is_measured_at_its_opening_and_stops_the_scope():
    result = run_api(create_ct(WEB))
    assert np.min(get_branch(result, "trachea").diameters_mm) == pytest.approx(4, abs=0.5)
    assert result.routes["targets"][0]["routes"][0]["scope"]["point"][2] == pytest.approx(110, abs=3)
    assert ["the trachea narrows" in message for message in get_messages(result, "obstruction")] == [True]
    assert result.bridged_gaps == [] and np.array_equal(result.mask.dataobj, LUMEN)


@pytest.mark.parametrize(("length_mm", "has_slit"), [(2, False), (8, False), (3, True)])
def test_closed_main_bronchus_is_bridged_without_a_false_junction(length_mm, has_slit):
    plug = IN_LMB & (np.abs(ALONG_LMB_MM) < length_mm / 2) & ~(has_slit & (Y == 22))
    result = run_api(create_ct(plug))
    bronchus = get_branch(result, "LMB")
    assert len(result.tree.branches) == len(CAPSULES) and len(result.bridged_gaps) == 1
    assert bronchus.length_mm == pytest.approx(LMB_LENGTH_MM, rel=0.1)
    assert length_mm - 1 <= bronchus.bridged_mm <= length_mm + 4
    assert [message[:17] for message in get_messages(result, "obstruction")] == ["LMB may be closed"]
    assert result.routes["targets"][0]["routes"][0]["bridged"]


def test_plug_in_a_thin_bronchus_is_bridged():
    result = run_api(create_ct(LUMEN & (X > 85) & (np.abs(Z - 30) <= 2)))
    (gap,) = result.bridged_gaps
    assert np.mean(gap["points"], 0) == pytest.approx([-91, -18, 30], abs=1)
    assert sum(branch.bridged_mm for branch in result.tree.branches) == pytest.approx(5, abs=1.5)


def test_bronchus_that_ends_at_tissue_is_named_as_closed():
    tissue = (ALONG_LMB_MM < -3) | (X < 34)
    result = run_api(create_ct(tissue), LUMEN & ~tissue)
    assert [message[:13] for message in get_messages(result, "obstruction")] == ["LMB is closed"]


@pytest.mark.slow
def test_tube_wall_is_not_lumen():
    from_axis_mm = np.hypot(X - 60, Y - 18)
    result = run_api(create_ct((from_axis_mm > 3.75) & (from_axis_mm < 5.6) & (Z > 115)))
    trachea = get_branch(result, "trachea")
    assert len(result.tree.branches) == len(CAPSULES) and trachea.length_mm == pytest.approx(64, abs=5)
    assert np.median(trachea.diameters_mm[trachea.points[:, 2] > 120]) == pytest.approx(7.5, abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("streak_hu", [0, 300])
def test_metal_gives_a_caution_only_if_its_streaks_cross_the_lumen(streak_hu):
    hu = create_ct()
    hu[:, :, 100:110] += (streak_hu * np.sin(X)).astype(np.int16)
    hu[80:86, 10:16, 100:110] = 3071
    assert len(get_messages(run_api(hu), "metal_artifact")) == (streak_hu > 0)


def test_ct_of_another_patient_or_grid_is_rejected():
    with pytest.raises(InputError, match="lies in soft tissue"):
        run_api(create_ct()[:, :, ::-1].copy())
    with pytest.raises(InputError, match="not on the grid"):
        run_api(create_ct()[:, :, 1:].copy())


def test_command_marks_tissue_in_every_export_and_records_the_check(tmp_path):
    plug = IN_LMB & (np.abs(ALONG_LMB_MM) < 3)
    nib.save(nib.Nifti1Image(LUMEN.astype(np.uint8), AFFINE), tmp_path / "mask.nii")
    nib.save(nib.Nifti1Image(create_ct(plug | WEB), AFFINE).slicer[::-1], tmp_path / "ct.nii")
    run_roadmap(tmp_path / "mask.nii", tmp_path / "out", outputs="tree")
    assert read_json(tmp_path / "out" / "mask" / "airway.json")["patency_checked"] is False

    run_roadmap(tmp_path / "out", tmp_path / "out", ct=tmp_path / "ct.nii", outputs="labels,stl,curves")
    directory = tmp_path / "out" / "mask"
    mask, _, record = read_result(directory)
    assert record["patency_checked"] is True and np.array_equal(mask, LUMEN)
    unobserved = np.asarray(nib.load(directory / "unobserved.nii.gz").dataobj) > 0
    assert unobserved[plug].all() and unobserved[WEB].mean() > 0.95
    assert not (unobserved & ~(LUMEN & ndimage.binary_dilation(plug | WEB, iterations=4))).any()

    triangles = np.frombuffer(
        (directory / "airway.stl").read_bytes(), [("points", "<f4", (4, 3)), ("rgb", "<u2")], -1, 84
    )
    marked_points = triangles["points"][triangles["rgb"] > 0, 1] * [-1, -1, 1]
    is_at_web = np.abs(marked_points[:, 2] - 110) < 4
    assert 0 < is_at_web.mean() < 1 and np.linalg.norm(marked_points[~is_at_web] - LMB_CENTER, axis=1).max() < 10
    markups = json.loads((directory / "centrelines.mrk.json").read_text())["markups"]
    assert [markup["name"] for markup in markups[len(CAPSULES) :]] == ["2 LMB unobserved 1"]


def test_segmentation_removes_tissue_that_the_network_took_for_lumen():
    true_hu = create_phantom()
    network_hu, z = true_hu.copy(), np.arange(true_hu.shape[2])
    membrane = (true_hu == -1000) & (np.abs(z - 170) <= 1)
    true_hu[membrane] = 0
    data = run_inferer(network_hu) | {"scan": orient_scan(Scan(true_hu, np.eye(4)))}
    data = build_component("to_scan_grid")(build_component("connectivity")(data))
    mask, (gap,) = data["pred"][0].numpy() > 0, data["findings"].bridged_gaps
    assert mask[membrane].sum() == 3 and count_components(mask) == 1
    assert np.mean(gap["points"], 0) == pytest.approx([-110, -45, 170], abs=1)
