"""Reading DICOM series: geometry, transfer syntaxes and damaged files."""

import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import uid
from scan_files import (
    ENCODERS,
    MARKER_RAS_MM,
    assert_is_phantom,
    assert_refused,
    build_phantom_slices,
    compress_dataset,
    create_marker_phantom,
    find_marker_mm,
    merge_into_enhanced,
    truncate_file,
    write_dicom,
)

from scripts.io.dicom.header import read_header
from scripts.io.dicom.pixels import read_pixels
from scripts.io.scan import read_scan

PYDICOM_SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


def test_slices_are_sorted_by_position_and_rescaled_individually(tmp_path):
    paths = write_dicom(tmp_path, build_phantom_slices(InstanceNumber=1, SliceThickness=3))
    assert_is_phantom(read_scan(sorted(map(str, paths))))
    assert read_scan(tmp_path).notes == []


@pytest.mark.parametrize(
    ("axes", "step_mm", "expected_ras_mm"),
    [
        ([-1, 0, 0, 0, 1, 0], (0, 0, -1.5), (25, 16.7, -53.5)),  # feet first
        ([-1, 0, 0, 0, -1, 0], (0, 0, 1.5), (25, 29.3, -26.5)),  # prone
        ([1, 0, 0, 0, 1, 0], (0, 0, -1.5), (-3, 16.7, -53.5)),  # superior to inferior
        ([1, 0, 0, 0, 0, -1], (0, 1.5, 0), (-3, 9.5, -46.3)),  # coronal
        ([1, 0, 0, 0, 0.96, -0.28], (0, 0, 1.5), (-3, 16.952, -28.264)),  # gantry tilt
    ],
)
def test_marker_position_is_preserved_for_every_orientation(tmp_path, axes, step_mm, expected_ras_mm):
    write_dicom(tmp_path, build_phantom_slices(ImageOrientationPatient=axes, step_mm=step_mm))
    scan = read_scan(tmp_path)
    np.testing.assert_allclose(find_marker_mm(scan), expected_ras_mm, atol=0.05)
    gram_matrix = scan.affine[:3, :3].T @ scan.affine[:3, :3]
    np.testing.assert_allclose(gram_matrix, np.diag(np.diag(gram_matrix)), atol=1e-9)
    assert scan.hu.shape[2] == 12
    assert ("tilted by 16.3 degrees" in "".join(scan.notes)) == (0.96 in axes)


def test_rounded_positions_are_not_treated_as_gaps_or_tilt(tmp_path):
    slices = build_phantom_slices(step_mm=(0.001, 0, 0.625))
    for dataset in slices:
        dataset.ImagePositionPatient[2] = round(dataset.ImagePositionPatient[2], 1)
    write_dicom(tmp_path, slices)
    np.testing.assert_array_equal(read_scan(tmp_path).hu, create_marker_phantom())


def test_nested_series_is_read_ignoring_duplicates_and_unrelated_files(tmp_path):
    slices = build_phantom_slices()
    paths = write_dicom(tmp_path / "a", slices[:5])
    write_dicom(tmp_path / "b", slices[5:])
    shutil.copy(paths[2], tmp_path / "a" / "copy")
    scout = build_phantom_slices(
        ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], SeriesInstanceUID=slices[0].SeriesInstanceUID
    )
    write_dicom(tmp_path / "a", scout[:1], "scout")
    report = build_phantom_slices(SOPClassUID=uid.RTStructureSetStorage, Modality="RTSTRUCT")[0]
    del report.PixelData
    write_dicom(tmp_path / "a", [report], "IM9")
    shutil.copy(PYDICOM_SAMPLES / "dicomdirtests" / "DICOMDIR", tmp_path)
    (tmp_path / "a" / "README").write_text("not DICOM")
    (tmp_path / "a" / "LOCKFILE").touch()
    scan = read_scan(tmp_path)
    assert_is_phantom(scan)
    assert "duplicates" in scan.notes[-1]


def test_files_without_preamble_are_read(tmp_path):
    slices = build_phantom_slices()
    for dataset in slices:
        dataset.preamble, dataset.file_meta = None, pydicom.dataset.FileMetaDataset()
    write_dicom(tmp_path, slices)
    assert_is_phantom(read_scan(tmp_path))


def test_enhanced_multi_frame_file_is_read(tmp_path):
    assert_is_phantom(read_scan(write_dicom(tmp_path, [merge_into_enhanced(build_phantom_slices()[::-1])])[0]))


def test_rle_compression_is_decoded(tmp_path):
    slices = build_phantom_slices()
    for dataset in slices:
        dataset.compress(uid.RLELossless)
    write_dicom(tmp_path, slices)
    assert_is_phantom(read_scan(tmp_path))


@pytest.mark.parametrize("multi_frame", [False, True])
@pytest.mark.parametrize("syntax", ENCODERS)
def test_lossless_jpeg_is_decoded_unless_truncated(tmp_path, capfd, syntax, multi_frame):
    slices = [merge_into_enhanced(build_phantom_slices())] if multi_frame else build_phantom_slices()
    paths = write_dicom(tmp_path, [compress_dataset(dataset, syntax) for dataset in slices])
    assert_is_phantom(read_scan(tmp_path))
    truncate_file(paths[-1], -50)
    assert_refused(paths[-1] if multi_frame else tmp_path, "truncated", paths[-1].name)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["jpeg_ls_lossless", "jp2klossless", "bigendian", "implicit"])
def test_signed_pixels_from_other_encoders_are_decoded(name):
    pixels, _ = read_pixels(read_header(PYDICOM_SAMPLES / f"MR_small_{name}.dcm"))
    np.testing.assert_array_equal(pixels[0], pydicom.dcmread(PYDICOM_SAMPLES / "MR_small.dcm").pixel_array)


def test_padding_above_hu_range_becomes_air(tmp_path):
    slices = build_phantom_slices()
    for dataset in slices:
        dataset.add_new("PixelPaddingValue", "US", 63536)
        dataset.PixelData = (63536).to_bytes(2, "little") + dataset.PixelData[2:]
    write_dicom(tmp_path, slices)
    scan = read_scan(tmp_path)
    assert (scan.hu[0, 0] == -1024).all()
    np.testing.assert_allclose(find_marker_mm(scan), MARKER_RAS_MM)


def test_gaps_and_lossy_compression_add_notes(tmp_path):
    write_dicom(tmp_path, build_phantom_slices(SliceThickness=0.75, LossyImageCompression="01"))
    gap_note, lossy_note = read_scan(tmp_path).notes
    assert "0.75 mm thick but 1.5 mm apart" in gap_note and "lossy" in lossy_note


@pytest.mark.parametrize("index", [1, 6, 10])
def test_missing_slice_is_refused(tmp_path, index):
    write_dicom(tmp_path)[index].unlink()
    assert_refused(tmp_path, "missing")


def test_last_slice_truncated_at_any_offset_is_refused(tmp_path):
    last_path = write_dicom(tmp_path, build_phantom_slices(create_marker_phantom(3)))[-1]
    for keep_bytes in [-2, *range(800, -1, -10)]:
        truncate_file(last_path, keep_bytes)
        assert_refused(tmp_path, "truncated", last_path.name)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"Modality": "MR", "SOPClassUID": uid.MRImageStorage}, "is MR, not CT"),
        ({"Modality": "PT", "SOPClassUID": uid.PositronEmissionTomographyImageStorage}, "is PET, not CT"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "scout"),
        ({"hu": create_marker_phantom()[:, :, :1]}, "single slice"),
        ({"ImageOrientationPatient": None}, "no orientation"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "invalid orientation"),
        ({"PixelSpacing": [0.7, -0.7]}, "invalid spacing"),
        ({"Rows": 60000, "Columns": 60000}, "too large"),
        ({"RescaleType": "MGML"}, "RescaleType"),
        ({"RescaleType": "100ug/cm3"}, "RescaleType"),
        ({"RescaleType": "Z_EFF"}, "RescaleType"),
    ],
)
def test_unusable_series_is_refused(tmp_path, tags, cause):
    write_dicom(tmp_path, build_phantom_slices(**tags))
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"PixelSpacing": [0.5, 0.5]}, "pixel spacing"),
        ({"ImageOrientationPatient": [-1, 0, 0, 0, -1, 0]}, "orientation"),
        ({"ImagePositionPatient": None}, "no orientation"),
        ({"ImagePositionPatient": [-8, -23, -23.5]}, "unevenly"),
        ({"RescaleIntercept": None}, "rescale"),
    ],
)
def test_one_inconsistent_slice_is_refused(tmp_path, tags, cause):
    slices = build_phantom_slices()
    slices[-1].update(tags)
    write_dicom(tmp_path, slices)
    assert_refused(tmp_path, cause)


def test_time_series_is_refused(tmp_path):
    phases = [build_phantom_slices(create_marker_phantom() + offset, SeriesInstanceUID="1.2.4") for offset in (0, 1)]
    write_dicom(tmp_path, phases[0] + phases[1])
    assert_refused(tmp_path, "time series")


def test_interleaved_series_are_not_merged(tmp_path):
    paths = write_dicom(tmp_path, build_phantom_slices()[::2] + build_phantom_slices()[1::2])
    assert_refused([str(path) for path in paths], "in series", tmp_path.name)


@pytest.mark.filterwarnings("ignore:.*(VR|length)")
def test_invalid_header_values_are_not_logged(tmp_path, caplog, recwarn):
    write_dicom(tmp_path, build_phantom_slices(PatientID="secret" * 20, StudyInstanceUID="secret"))
    caplog.clear()
    recwarn.clear()
    assert_is_phantom(read_scan(tmp_path))
    assert not caplog.text and not recwarn.list


def create_noisy_slices(padded_rows=0):
    """Return HU and datasets whose compressed frames are longer than a disk block."""
    hu = create_marker_phantom(3).repeat(5, 0).repeat(5, 1) + np.random.default_rng(0).integers(
        0, 40, (140, 120, 3), np.int16
    )
    hu[:, :padded_rows] = -1024
    return hu, build_phantom_slices(hu)


CORRUPTIONS = {
    "zeroed suffix": lambda codestream: codestream[:6000].ljust(len(codestream), b"\0"),
    "zeroed block": lambda codestream: codestream[:4000] + bytes(4096) + codestream[8096:],
    "zeroed sector": lambda codestream: codestream[:4000] + bytes(512) + codestream[4512:],
    "premature end marker": lambda codestream: codestream[:6000] + b"\xff\xd9",
    "no end marker": lambda codestream: codestream[:6000],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("syntax", ENCODERS)
def test_corrupt_compressed_pixels_are_refused(tmp_path, capfd, syntax, corruption):
    slices = create_noisy_slices()[1]
    codestream = bytes(ENCODERS[syntax](slices[1].pixel_array))
    slices = [compress_dataset(dataset, syntax) for dataset in slices]
    slices[1].PixelData = pydicom.encaps.encapsulate([CORRUPTIONS[corruption](codestream)])
    assert_refused(tmp_path, "damaged", write_dicom(tmp_path, slices)[1].name)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("syntax", ENCODERS)
def test_zero_encoded_padding_and_fragmented_frames_are_accepted(tmp_path, syntax):
    hu, slices = create_noisy_slices(padded_rows=60)
    for dataset in slices:
        codestream = bytes(ENCODERS[syntax](dataset.pixel_array))
        compress_dataset(dataset, syntax).PixelData = pydicom.encaps.encapsulate([codestream], fragments_per_frame=3)
    write_dicom(tmp_path, slices)
    np.testing.assert_array_equal(read_scan(tmp_path).hu, hu)


def test_zero_filled_files_at_end_of_series_are_refused(tmp_path):
    for path in write_dicom(tmp_path)[-4:]:
        path.write_bytes(bytes(path.stat().st_size))
    assert_refused(tmp_path, "truncated")


@pytest.mark.parametrize("kept_bytes", [0, 700])
@pytest.mark.parametrize("slice_count", [1, 3])
def test_slices_with_zeroed_pixels_are_refused(tmp_path, kept_bytes, slice_count):
    slices = build_phantom_slices()
    for dataset in slices[5 : 5 + slice_count]:
        dataset.PixelData = dataset.PixelData[:kept_bytes].ljust(len(dataset.PixelData), b"\0")
    assert_refused(tmp_path, "blank", write_dicom(tmp_path, slices)[5].name)


def test_blank_border_slices_and_rows_are_accepted_as_padding(tmp_path):
    hu = create_marker_phantom()
    hu[:, :, :2] = hu[:, :, -2:] = hu[:, 12:, 2] = hu[:, 16:, 3] = hu[:, 14:, -3] = hu[:, 19:] = -1024
    write_dicom(tmp_path, build_phantom_slices(hu))
    np.testing.assert_array_equal(read_scan(tmp_path).hu, hu)


def test_screen_capture_within_series_is_ignored(tmp_path):
    slices = build_phantom_slices(SeriesInstanceUID="1.2.4")
    capture = build_phantom_slices(SeriesInstanceUID="1.2.4", ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"])[0]
    del capture.ImagePositionPatient
    write_dicom(tmp_path, [*slices, capture])
    assert_is_phantom(read_scan(tmp_path))


@pytest.mark.parametrize("rescale_type", ["HU", "US", "", "HU_MOD", "Hounsfield Unit"])
def test_common_rescale_types_are_accepted(tmp_path, rescale_type):
    write_dicom(tmp_path, build_phantom_slices(RescaleType=rescale_type))
    assert_is_phantom(read_scan(tmp_path))


def test_cached_header_contains_no_patient_name_or_id(tmp_path):
    path = write_dicom(tmp_path, build_phantom_slices(PatientID="secret-1", PatientName="Secret^Name")[:1])[0]
    assert "secret" not in repr(vars(read_header(path))).casefold()


def test_header_is_read_again_after_file_is_rewritten(tmp_path):
    for series_number in (1, 2):
        path = write_dicom(tmp_path, build_phantom_slices(SeriesNumber=series_number)[:1])[0]
        assert read_header(path).series_number == series_number
