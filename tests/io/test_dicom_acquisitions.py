"""Series with several acquisitions or a changing spacing, and headers that an export has corrupted."""

import numpy as np
import pytest
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from scan_files import (
    assert_is_phantom,
    assert_refused,
    build_phantom_slices,
    build_sequence,
    create_marker_phantom,
    merge_into_enhanced,
    write_dicom,
)

from scripts.io.cases import find_cases
from scripts.io.scan import read_scan

PHANTOM = create_marker_phantom()
OTHER_PHANTOM = np.roll(PHANTOM, 3, 1)  # another breath-hold


def build_pass(hu=PHANTOM, shift_mm=0, numbers=(), **tags):
    """Return slices of one shared series. `numbers` has each slice's `AcquisitionNumber`."""
    tags = {"SeriesInstanceUID": "1.2.4", "SliceThickness": 1.5} | tags
    slices = build_phantom_slices(hu, origin_mm=(-11, -23, -40 + shift_mm), **tags)
    for dataset, number in zip(slices, numbers, strict=False):
        dataset.AcquisitionNumber = int(number)
    return slices


@pytest.mark.parametrize("shift_mm", [0, 0.75, 0.4], ids=["same positions", "interleaved", "unevenly interleaved"])
@pytest.mark.parametrize(
    ("first_tags", "second_tags"),
    [
        ({"AcquisitionNumber": 1}, {"AcquisitionNumber": 2}),
        ({"AcquisitionTime": "101500.25"}, {"AcquisitionTime": "101520"}),
        ({"numbers": 1 + np.arange(12) // 4}, {"numbers": 4 + np.arange(12) // 4}),
        ({"numbers": range(1, 13)}, {"numbers": range(13, 25)}),
        (
            {"numbers": 1 + np.arange(12) // 4, "AcquisitionTime": "101500"},
            {"numbers": 1 + np.arange(12) // 4, "AcquisitionTime": "101520"},
        ),
    ],
    ids=["number", "time", "number per rotation", "number per slice", "repeated numbers"],
)
def test_first_of_two_passes_is_read_with_note(tmp_path, shift_mm, first_tags, second_tags):
    write_dicom(tmp_path, build_pass(**first_tags) + build_pass(OTHER_PHANTOM, shift_mm, **second_tags))
    scan = read_scan(tmp_path)
    assert_is_phantom(scan)
    assert scan.notes[0].startswith("Selected ") and "acquisition" in scan.notes[0]


def test_acquisitions_are_split_in_file_list_and_within_enhanced_file(tmp_path):
    slices = build_pass(AcquisitionNumber=1) + build_pass(OTHER_PHANTOM, 0.75, AcquisitionNumber=2)
    enhanced = merge_into_enhanced(slices)
    for group, dataset in zip(enhanced.PerFrameFunctionalGroupsSequence, slices, strict=True):
        group.FrameContentSequence = build_sequence(FrameAcquisitionNumber=int(dataset.AcquisitionNumber))
    write_dicom(tmp_path / "enhanced", [enhanced])
    for source in (tmp_path / "enhanced", list(map(str, write_dicom(tmp_path / "classic", slices)))):
        scan = read_scan(source)
        assert_is_phantom(scan)
        assert "selected acquisition 1" in scan.notes[0]


@pytest.mark.parametrize(
    "numbers", [[1] * 6 + [2] * 6, [3] * 4 + [1] * 4 + [2] * 4, range(12, 0, -1), [1] * 4 + [2] * 3 + [1] * 5]
)
def test_consecutive_ranges_are_joined_unless_slice_is_missing(tmp_path, numbers):
    paths = write_dicom(tmp_path, build_pass(numbers=numbers))
    scan = read_scan(tmp_path)
    assert_is_phantom(scan)
    assert f"acquisitions 1 to {max(numbers)}" in scan.notes[0]
    paths[numbers.index(2)].unlink()
    assert_refused(tmp_path, "missing")


@pytest.mark.parametrize("overlap_count", [1, 3])
def test_superior_range_supplies_overlapping_slices(tmp_path, overlap_count):
    inferior_hu = np.dstack([PHANTOM[..., :5], OTHER_PHANTOM[..., 5 : 5 + overlap_count]])
    write_dicom(tmp_path, build_pass(inferior_hu, AcquisitionNumber=1) + build_pass(AcquisitionNumber=2)[5:])
    scan = read_scan(tmp_path)
    assert_is_phantom(scan)
    assert scan.notes[0].endswith(f"ignored: {overlap_count}.")


def test_separate_body_region_and_monitoring_slices_are_skipped(tmp_path):
    chest = build_pass(create_marker_phantom(20), step_mm=(0, 0, 15), AcquisitionNumber=2)
    pelvis = build_pass(shift_mm=-400, step_mm=(0, 0, 15), AcquisitionNumber=3)
    write_dicom(tmp_path, build_pass(PHANTOM[..., :1], 100, AcquisitionNumber=1) + chest + pelvis)
    np.testing.assert_array_equal(read_scan(tmp_path).hu, create_marker_phantom(20))


@pytest.mark.parametrize(("shift_mm", "cause"), [(0.75, "alternate between two scans"), (0.3, "spacing alternates")])
def test_interleaved_passes_without_any_distinguishing_attribute_are_refused(tmp_path, shift_mm, cause):
    write_dicom(tmp_path, build_pass() + build_pass(OTHER_PHANTOM, shift_mm))
    assert_refused(tmp_path, cause)


def write_ramp_series(directory, offsets_mm, thicknesses_mm, instance_numbers=None):
    """Write slices whose tissue has 10 HU per millimeter of `offsets_mm`, which linear interpolation reproduces."""
    hu = np.where(PHANTOM[..., :1] > -500, np.rint(10 * np.array(offsets_mm)), -1000)
    slices = build_pass(hu)
    for index, dataset in enumerate(slices):
        dataset.ImagePositionPatient[2] = -40 + offsets_mm[index]
        dataset.SliceThickness = np.broadcast_to(thicknesses_mm, len(slices)).tolist()[index]
        dataset.InstanceNumber = instance_numbers[index] if instance_numbers else index + 1
    write_dicom(directory, slices)


@pytest.mark.parametrize(
    ("offsets_mm", "thicknesses_mm", "expected_mm"),
    [
        ([0, 4, 8, 12, 14, 16, 18, 20], [4] * 3 + [2] * 5, range(0, 21, 2)),
        ([0, 4, 8, 12, 14, 16, 18, 20], None, range(0, 21, 2)),
        ([0, 1, 2, 3, 5.5, 8], 2.5, range(9)),
        ([0.8, 2, 4, 6, 8, 10], 2, range(0, 11, 2)),
    ],
    ids=["two thicknesses", "unknown thickness", "overlapping slices", "short last step"],
)
def test_changing_spacing_is_resampled_with_note(tmp_path, offsets_mm, thicknesses_mm, expected_mm):
    write_ramp_series(tmp_path, offsets_mm, thicknesses_mm)
    scan = read_scan(tmp_path)
    z_mm = scan.affine[2, 3] + scan.affine[2, 2] * np.arange(scan.hu.shape[2])
    np.testing.assert_allclose(z_mm + 40, expected_mm, atol=1e-6)
    np.testing.assert_array_equal(scan.hu[15, 10], 10 * np.maximum(expected_mm, offsets_mm[0]))
    assert "resampled" in scan.notes[0]


@pytest.mark.parametrize(
    ("thickness_mm", "instance_numbers", "cause"),
    [(2, None, "gap of 4 mm"), (None, None, "gap of 4 mm"), (4, [1, 2, 3, 5, 6, 7], "skips from 3 to 5")],
)
def test_gap_is_refused(tmp_path, thickness_mm, instance_numbers, cause):
    write_ramp_series(tmp_path, [0, 2, 4, 8, 10, 12], thickness_mm, instance_numbers)
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("SliceThickness", b"1,50"),
        ("PixelSpacing", rb"0,9\0,7 "),
        ("ImagePositionPatient", rb"-11\-23\-40,5 "),
        ("RescaleIntercept", b"-1024,00"),
    ],
)
def test_decimal_comma_is_refused_with_its_attribute(tmp_path, keyword, value):
    slices = build_pass()
    for dataset in slices:
        dataset[keyword] = RawDataElement(Tag(keyword), "DS", len(value), value, 0, False, True)
    write_dicom(tmp_path, slices)
    assert_refused(tmp_path, f"{keyword} has a decimal comma")


@pytest.mark.parametrize(
    ("keywords", "has_subdirectories"),
    [
        (["SeriesInstanceUID"], False),
        (["SeriesInstanceUID"], True),
        (["SeriesInstanceUID", "StudyInstanceUID"], False),
        (["StudyInstanceUID"], False),
    ],
)
def test_uid_per_slice_is_one_refusal(tmp_path, keywords, has_subdirectories):
    for index, dataset in enumerate(build_pass()):
        dataset.update({keyword: uid.generate_uid() for keyword in keywords})
        write_dicom(tmp_path / str(index) if has_subdirectories else tmp_path, [dataset], f"{index}-")
    (case,) = find_cases(tmp_path)
    assert "notes" not in case
    assert_refused(tmp_path, f"12 slices has its own {keywords[0]}")
