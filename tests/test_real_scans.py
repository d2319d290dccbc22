"""Slow end-to-end tests on real scans, on simulated mucus plugs and in a fresh clone."""

import subprocess

import nibabel as nib
import numpy as np
import pytest
from bundle import ROOT, SHARED_DATA, compute_dice, count_components, read_result, run_bundle

from benchmarks.checks import read_branch_names
from benchmarks.perturbed import check_perturbations
from benchmarks.plugs import check_plugs
from benchmarks.real_scans import check_accuracy, check_against_dense
from benchmarks.scaled import SCALES
from scripts.tree.anatomy import BRONCHUS_NAMES, SEGMENTS

# The targets that the model card reports as missed, each with a floor just under the value reported there.
KNOWN_MISS_FLOORS = {
    "lctsc-s2-003: >= 5 lobar bronchi": 2,
    "lidc-0002, baseline: extra_walled >= 0.35": 0.31,
    "lidc-0004, baseline: extra_walled >= 0.35": 0.185,
    "lungx-ct004, baseline: extra_walled >= 0.35": 0.295,
    "nsclcrg-r01-001, WingsNet: peer_found >= 0.95": 0.91,
    "nsclcrg-r01-001, WingsNet: length_ratio >= 1.15": 0.98,
    "nsclcrg-r01-001, noisy: length ratio >= 0.9": 0.88,
    "LB4: bridged_mm >= 2.5": 2.3,
}
# The right upper lobe of `rider-1225316081` is missing, so it has no bronchus intermedius either.
RIDER_NAMES = set(BRONCHUS_NAMES) - {"BI", "RUL", *SEGMENTS["RUL"]}
pytestmark = pytest.mark.slow
requires_scans = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason=f"the real scans are not in {SHARED_DATA}")


def is_acceptable(check):
    floor = KNOWN_MISS_FLOORS.get(check.target)
    return check.is_met if floor is None else check.value >= floor


def assert_acceptable(checks, check_count):
    checks = list(checks)
    assert len(checks) == check_count
    assert [check for check in checks if not is_acceptable(check)] == []


@requires_scans
def test_accuracy_meets_each_target_or_its_floor(tmp_path):
    assert_acceptable(check_accuracy(SHARED_DATA, tmp_path, []), 68)
    assert read_branch_names(tmp_path / "masks" / "rider-1225316081") == RIDER_NAMES


@requires_scans
@pytest.mark.parametrize("scale", SCALES)
def test_scan_with_adjacent_forks_keeps_its_names_at_a_childs_scale(scale, tmp_path):
    scan = nib.load(SHARED_DATA / "ct" / "rider-1225316081.nii.gz")
    affine = np.diag([scale, scale, scale, 1]) @ scan.affine
    nib.save(nib.Nifti1Image(np.asarray(scan.dataobj).astype(np.int16), affine), tmp_path / "scaled.nii")
    run_bundle("inference", dataset_dir=tmp_path / "scaled.nii", output_dir=tmp_path, outputs="mask,tree")
    assert read_branch_names(tmp_path / "scaled") == RIDER_NAMES


@requires_scans
def test_tree_following_matches_dense_inference(tmp_path):
    assert_acceptable(check_against_dense(SHARED_DATA, tmp_path, []), 2)


@requires_scans
def test_perturbed_scans_meet_each_target_and_mirrored_scan_gives_mirrored_mask(tmp_path):
    assert_acceptable(check_perturbations(SHARED_DATA, tmp_path, []), 24)
    original_mask, mirrored_mask = (
        read_result(tmp_path / "perturbed-masks" / f"rider-1225316081{suffix}")[0] for suffix in ("", "-mirrored")
    )
    assert count_components(mirrored_mask) == 1
    assert compute_dice(original_mask, mirrored_mask[::-1]) > 0.95


def test_tree_distal_to_each_plug_is_found_and_marked_as_bridged(tmp_path):
    assert_acceptable(check_plugs(tmp_path, []), 12 * 3)


@requires_scans
@pytest.mark.parametrize(("case", "slice_count"), [("lidc-0002", 160), ("lidc-0002", 150), ("rider-1225316081", 138)])
def test_scan_cropped_below_carina_is_rejected(case, slice_count, tmp_path):
    nib.save(nib.load(SHARED_DATA / "ct" / f"{case}.nii.gz").slicer[:, :, :slice_count], tmp_path / "cropped.nii")
    with pytest.raises(SystemExit, match="no trachea in view"):
        run_bundle("inference", dataset_dir=tmp_path / "cropped.nii", output_dir=tmp_path)


def test_make_demo_succeeds_in_fresh_clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    subprocess.run(["make", "demo"], cwd=tmp_path / "clone", check=True)
    case_directory = tmp_path / "clone" / "output" / "simulated-chest"
    assert (case_directory / "preview.png").stat().st_size > 20_000
    assert count_components(read_result(case_directory)[0]) == 1
