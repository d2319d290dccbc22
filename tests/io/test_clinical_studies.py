"""Studies as archives export them, through the inference and roadmap commands and the Python API."""

import json
import shutil

import numpy as np
import pytest
from bundle import read_result, run_bundle
from pydicom import dcmread
from scan_files import build_phantom_slices, write_dicom
from small_chest import AFFINE, compute_agreement, create_small_chest, get_fast_options, run_inference, save_scan

from scripts.api import Segmenter

HU = create_small_chest()


def build_series(hu=HU, step_mm=2, shift_mm=0, **tags):
    """Return slices on the in-plane grid of `AFFINE`."""
    geometry = {"ImageOrientationPatient": [-1, 0, 0, 0, -1, 0], "PixelSpacing": [1, 2], "FrameOfReferenceUID": "1.2.5"}
    tags = {"SeriesNumber": 2, "SliceThickness": step_mm} | geometry | tags
    return build_phantom_slices(hu, step_mm=(0, 0, step_mm), origin_mm=(97, 31, -412 + shift_mm), **tags)


def write_study_with_thinner_lower_series(directory):
    """Series 3 has thinner slices and is as long as a chest, but ends below the carina."""
    write_dicom(directory / "chest", build_series())
    write_dicom(directory / "lower", build_series(HU[..., :42].repeat(2, 2), 1.9, -70, SeriesNumber=3))
    return directory


def zip_directory(directory):
    path = shutil.make_archive(str(directory), "zip", directory)
    shutil.rmtree(directory)
    return path


@pytest.fixture(scope="module")
def batch_dir(tmp_path_factory):
    """A directory with "scans", and the results of one run on them in "out"."""
    root = tmp_path_factory.mktemp("studies")
    scans = root / "scans"
    save_scan(scans / "reference.nii")
    tags = {"SeriesInstanceUID": "1.2.4", "StudyInstanceUID": "1.2.6"}
    second_pass = build_series(np.roll(HU, 6, 1)[..., 30:], shift_mm=61, AcquisitionNumber=2, **tags)
    write_dicom(scans / "two passes", build_series(AcquisitionNumber=1, **tags) + second_pass)
    zip_directory(write_study_with_thinner_lower_series(scans / "zipped"))
    save_scan(scans / "transposed.nii", HU.T, np.eye(4))
    scans.joinpath(*["d"] * 100).mkdir(parents=True)
    errors, _ = run_inference(scans, root / "out")
    (root / "errors.txt").write_text("\n".join(errors))
    return root


def assert_is_reference_mask(case_directory, batch_dir, min_agreement=1):
    reference_mask = read_result(batch_dir / "out" / "reference")[0]
    assert compute_agreement(case_directory, reference_mask, AFFINE) >= min_agreement


@pytest.mark.parametrize(
    ("case", "expected_notes"),
    [
        ("two passes", ["Selected acquisition 1 of series 2"]),
        ("zipped", ["Selected series 2", "Did not use series 3", "no trachea"]),
    ],
)
def test_study_gives_reference_mask_and_says_what_was_used(batch_dir, case, expected_notes):
    assert_is_reference_mask(batch_dir / "out" / case, batch_dir)
    notes = " ".join(read_result(batch_dir / "out" / case)[2]["notes"])
    assert all(text in notes for text in expected_notes) and "Selected series 3" not in notes


def test_deep_directory_and_placeholder_affine_are_refused_with_their_causes(batch_dir):
    depth_error, affine_error = (batch_dir / "errors.txt").read_text().splitlines()
    assert "limit is 64 levels" in depth_error and "placeholder affine" in affine_error


@pytest.mark.slow
def test_series_option_applies_to_archive_without_fallback(batch_dir, tmp_path):
    output_directory, archive = shutil.copytree(batch_dir / "out", tmp_path / "out"), batch_dir / "scans" / "zipped.zip"
    assert run_inference(archive, output_directory)[1]["zipped"]["kept"] == "yes"
    (error,), _ = run_inference(archive, output_directory, series=3)
    assert "zipped.zip: no trachea" in error


@pytest.mark.slow
def test_fallback_result_is_kept_until_its_series_is_damaged(batch_dir, tmp_path):
    study, output_directory = write_study_with_thinner_lower_series(tmp_path / "study"), tmp_path / "out"
    for expected_kept in ("no", "yes"):
        assert run_inference(study, output_directory)[1]["study"]["kept"] == expected_kept
    assert_is_reference_mask(output_directory / "study", batch_dir)
    (study / "chest" / "IM7").unlink()
    (error,), _ = run_inference(study, output_directory)
    assert "series 3" in error and "no trachea" in error and "slices are missing" in error


@pytest.mark.slow
def test_target_outside_first_series_falls_back(tmp_path):
    study = write_study_with_thinner_lower_series(tmp_path / "study")
    errors, _ = run_inference(study, tmp_path / "out", targets="LPS:64,-32,-262")
    assert not errors and (tmp_path / "out" / "study" / "routes.json").exists()


@pytest.mark.slow
def test_changing_spacing_is_segmented_but_has_no_dicom_seg(batch_dir, tmp_path):
    slices = build_series()
    for dataset in slices[:10:2]:
        dataset.SliceThickness = 4
    write_dicom(tmp_path / "study", slices[:10:2] + slices[10:])
    assert not run_inference(tmp_path / "study", tmp_path / "out")[0]
    assert_is_reference_mask(tmp_path / "out" / "study", batch_dir, 0.98)
    (error,), _ = run_inference(tmp_path / "study", tmp_path / "seg", outputs="dicom_seg")
    assert "slice spacing changes" in error


@pytest.mark.slow
def test_api_and_roadmap_reference_the_fallback_series_of_an_archive(batch_dir, tmp_path):
    archive, options = batch_dir / "scans" / "zipped.zip", get_fast_options(tmp_path)
    weights = options.pop("weights")
    (tmp_path / "fast.json").write_text(json.dumps(options))
    Segmenter(weights, overlays=[tmp_path / "fast.json"]).segment(archive).save(tmp_path / "api", ["dicom_seg"])
    assert_is_reference_mask(tmp_path / "api", batch_dir)
    mask_path = shutil.copy(tmp_path / "api" / "airway.nii.gz", tmp_path / "mask.nii.gz")
    run_bundle("roadmap", dataset_dir=mask_path, ct=archive, outputs="dicom_seg", output_dir=tmp_path / "roadmap")
    for directory in (tmp_path / "api", tmp_path / "roadmap" / "mask"):
        assert len(dcmread(directory / "airway.dcm").ReferencedSeriesSequence[0].ReferencedInstanceSequence) == 100
