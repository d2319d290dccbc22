"""DICOM-SEG export for series with various orientations, frame layouts and missing attributes."""

import sys
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from asymmetric_phantom import build_asymmetric_phantom
from export_checks import check_dicom_seg_file
from scan_files import build_phantom_slices, merge_into_enhanced, write_dicom, write_nifti

from scripts.errors import InputError, MissingDependencyError
from scripts.export.case_data import CaseData
from scripts.export.dicom_seg import check_dicom_seg, write_dicom_seg
from scripts.io.masks import Mask
from scripts.io.scan import read_scan

pytest.importorskip("highdicom")
TREE = build_asymmetric_phantom().tree  # required by CaseData, but not used by this export


def create_series(**overrides):
    """Return the datasets of a series with a frame of reference."""
    return build_phantom_slices(**{"FrameOfReferenceUID": "1.2.3.4"} | overrides)


def remove_attributes(slices, *keywords):
    """Delete the attributes from every dataset, and return `slices`."""
    for dataset in slices:
        for keyword in keywords:
            del dataset[keyword]
    return slices


def build_case_from_series(slices, directory):
    """Write a series to `directory`, and return a `CaseData` whose mask is a threshold of it."""
    files = sorted(map(str, write_dicom(directory, slices)))
    scan = read_scan(files)
    voxels = (np.abs(scan.hu + 850) < 30) | (scan.hu > 1000)
    return CaseData({"bridged_gaps": []}, Mask(voxels, scan.affine), TREE, dicom_files=files)


def create_series_with_odd_slice(**attributes):
    """Return a series in which only the second slice has `attributes`."""
    slices = create_series()
    slices[1].update(attributes)
    return slices


def create_multi_frame_series_without_shared_groups():
    """Return one enhanced dataset that repeats the orientation and the pixel spacing for each frame."""
    dataset = merge_into_enhanced(create_series())
    for frame_group in dataset.PerFrameFunctionalGroupsSequence:
        frame_group.update(deepcopy(dataset.SharedFunctionalGroupsSequence[0]))
    dataset.SharedFunctionalGroupsSequence = []
    return [dataset]


SUPPORTED_SERIES = {
    "rounded orientation": lambda: create_series_with_odd_slice(ImageOrientationPatient=[1, 1e-6, 0, -1e-6, 1, 0]),
    "multi-frame without shared groups": create_multi_frame_series_without_shared_groups,
    "axial": lambda: create_series(SliceThickness=1.5, PatientSex="F"),
    "head first": lambda: create_series(step_mm=(0, 0, -1.5)),
    "flipped": lambda: create_series(ImageOrientationPatient=[-1, 0, 0, 0, 1, 0]),
    "sagittal": lambda: create_series(ImageOrientationPatient=[0, 1, 0, 0, 0, -1], step_mm=(1.5, 0, 0)),
    "oblique": lambda: create_series(
        ImageOrientationPatient=[0.8, 0.6, 0, -0.48, 0.64, 0.6], step_mm=(0.54, -0.72, 1.2)
    ),
    "duplicates": lambda: (slices := create_series()) + deepcopy(slices[3:6]),
    "multi-frame": lambda: [merge_into_enhanced(create_series()[::-1])],
    "shuffled multi-frame, duplicated": lambda: (
        [merge_into_enhanced((slices := create_series())[::2] + slices[1::2])] * 2
    ),
    "anonymized": lambda: remove_attributes(
        create_series(), "PatientName", "PatientID", "PatientBirthDate", "StudyDate"
    ),
}


@pytest.mark.parametrize("variant", SUPPORTED_SERIES)
def test_frames_align_with_source_slices(variant, tmp_path):
    case_data = build_case_from_series(SUPPORTED_SERIES[variant](), tmp_path / "ct")
    check_dicom_seg(case_data.dicom_files)
    write_dicom_seg(case_data, tmp_path)
    check_dicom_seg_file(tmp_path / "airway.dcm", case_data.dicom_files, case_data.mask)


def test_transposed_mask_is_exported_with_patient_and_segment_metadata(tmp_path):
    case_data = build_case_from_series(
        create_series(SpecificCharacterSet="ISO_IR 192", PatientName="山田^Zoë"), tmp_path / "ct"
    )
    transposed_mask = Mask(case_data.mask.voxels.transpose(2, 0, 1), case_data.mask.affine[:, [2, 0, 1, 3]])
    write_dicom_seg(replace(case_data, mask=transposed_mask, record={"bridged_gaps": [{}]}), tmp_path)
    seg = check_dicom_seg_file(tmp_path / "airway.dcm", case_data.dicom_files, case_data.mask)
    [segment] = seg.SegmentSequence
    assert (seg.Modality, seg.SegmentationType, seg.PatientName) == ("SEG", "BINARY", "山田^Zoë")
    assert segment.SegmentAlgorithmType == "AUTOMATIC" and "may not be open" in segment.SegmentDescription
    assert segment.SegmentedPropertyTypeCodeSequence[0].CodeValue == "110726009"


def create_series_with_duplicate_uid():
    """Return a series in which two slices have the same SOPInstanceUID."""
    slices = create_series()
    slices[1].SOPInstanceUID = slices[0].SOPInstanceUID
    return slices


UNSUPPORTED_SERIES = {  # keyed by a part of the expected error message
    "tilted": lambda: create_series(step_mm=(0, 0.4, 1.5)),
    "no FrameOfReferenceUID": build_phantom_slices,
    "differ in FrameOfReferenceUID": lambda: create_series_with_odd_slice(FrameOfReferenceUID="1.2.9"),
    "share a SOPInstanceUID": create_series_with_duplicate_uid,
    "several multi-frame files": lambda: [
        merge_into_enhanced((slices := create_series())[:6]),
        merge_into_enhanced(slices[6:]),
    ],
}


@pytest.mark.parametrize("expected_message", UNSUPPORTED_SERIES)
def test_unsupported_series_is_rejected_by_check_and_by_export(expected_message, tmp_path):
    case_data = build_case_from_series(UNSUPPORTED_SERIES[expected_message](), tmp_path / "ct")
    with pytest.raises(InputError, match=expected_message):
        check_dicom_seg(case_data.dicom_files)
    with pytest.raises(InputError, match=expected_message):
        write_dicom_seg(case_data, tmp_path)
    assert not (tmp_path / "airway.dcm").exists()


def test_mask_offset_from_series_grid_is_rejected(tmp_path):
    case_data = build_case_from_series(create_series(), tmp_path / "ct")
    case_data.mask.affine[2, 3] += 0.75
    with pytest.raises(InputError, match="not on the grid"):
        write_dicom_seg(case_data, tmp_path)


def test_non_dicom_input_is_rejected(tmp_path):
    for files in ([], [str(write_nifti(tmp_path / "ct.nii.gz"))]):
        with pytest.raises(InputError, match="needs a DICOM series"):
            check_dicom_seg(files)


def test_missing_highdicom_error_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(MissingDependencyError, match="pip install highdicom"):
        check_dicom_seg([])
