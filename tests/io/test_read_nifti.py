"""Reading NIfTI scans: storage variants, geometry and damaged files."""

import gzip
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scan_files import (
    MARKER_RAS_MM,
    RAS_AFFINE,
    assert_is_phantom,
    assert_refused,
    create_marker_phantom,
    find_marker_mm,
    truncate_file,
    write_nifti,
)

from scripts.io.scan import read_scan


def edit_header(path, **fields):
    data = path.read_bytes()
    header = nib.Nifti1Header(data[:348])
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + data[348:])
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"image_class": nib.Nifti2Image},
        {"sform": None},
        {"qform": None},
        {"hu": create_marker_phantom() + np.float32(0.3)},
        {"hu": create_marker_phantom()[..., None]},
    ],
)
@pytest.mark.parametrize("name", ["a.nii", "scan#2 (é).NII.GZ"])
def test_storage_variants_give_same_scan(tmp_path, name, options):
    assert_is_phantom(read_scan(write_nifti(tmp_path / name, **options)))


def test_slope_and_intercept_are_applied(tmp_path):
    path = write_nifti(tmp_path / "a.nii", ((create_marker_phantom() + 1024) * 2).astype(np.uint16))
    assert_is_phantom(read_scan(edit_header(path, scl_slope=0.5, scl_inter=-1024)))


@pytest.mark.parametrize(("dtype", "slope", "intercept"), [("u1", 8, -1024), ("i4", -3, 30000), ("u2", 1, -32767)])
def test_integer_rescale_is_exact_if_intermediate_values_exceed_int16(tmp_path, dtype, slope, intercept):
    stored = ((create_marker_phantom().astype(int).clip(max=1000) - intercept) // slope).astype(dtype)
    path = edit_header(write_nifti(tmp_path / "a.nii", stored), scl_slope=slope, scl_inter=intercept)
    assert np.array_equal(read_scan(path).hu, (stored.astype(int) * slope + intercept).clip(-1024))


def test_meters_are_converted_to_millimeters(tmp_path):
    affine_meters = np.diag([0.001, 0.001, 0.001, 1]) @ RAS_AFFINE
    assert_is_phantom(
        read_scan(edit_header(write_nifti(tmp_path / "a.nii", sform=affine_meters, qform=None), xyzt_units=1))
    )


def test_permuted_flipped_oblique_grid_is_preserved(tmp_path):
    rotation = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3, 0.1, -0.2))
    image = nib.Nifti1Image(create_marker_phantom(), rotation @ RAS_AFFINE).as_reoriented([[2, -1], [0, 1], [1, 1]])
    path = write_nifti(tmp_path / "a.nii", np.asarray(image.dataobj), sform=image.affine, qform=image.affine)
    scan = read_scan(path)
    np.testing.assert_array_equal(scan.affine, nib.load(path).affine)
    np.testing.assert_array_equal(scan.hu, image.dataobj)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_sheared_grid_is_resampled(tmp_path, order):
    sheared_affine = RAS_AFFINE.copy()
    sheared_affine[1, 2] = 0.4
    sheared_affine = sheared_affine[:, [*order, 3]]
    scan = read_scan(
        write_nifti(
            tmp_path / "a.nii", create_marker_phantom().transpose(order), sform=sheared_affine, qform=sheared_affine
        )
    )
    np.testing.assert_allclose(scan.affine[:3, :3], RAS_AFFINE[:3, order], atol=1e-5)
    np.testing.assert_allclose(find_marker_mm(scan), np.add(MARKER_RAS_MM, (0, 9 * 0.4, 0)), atol=0.05)


def test_padding_becomes_air_and_metal_is_clipped(tmp_path):
    hu = create_marker_phantom().astype(np.int32)
    hu[:2], hu[15, 10, 5] = -3024, 70000
    scan = read_scan(write_nifti(tmp_path / "a.nii", hu))
    assert (scan.hu[:2] == -1024).all() and scan.hu[15, 10, 5] == 3071


@pytest.mark.parametrize("padding", [24, -2000])
def test_values_offset_by_1024_require_hu_offset(tmp_path, padding):
    hu = create_marker_phantom() + 1024
    hu[:2] = padding
    path = write_nifti(tmp_path / "a.nii", hu)
    assert_refused(path, "hu_offset to -1024")
    np.testing.assert_array_equal(read_scan(path, hu_offset=-1024).hu[2:], create_marker_phantom()[2:])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hu": create_marker_phantom()[:, :, :1]}, "single slice"),
        ({"hu": create_marker_phantom()[:, :, 0]}, "single slice"),
        ({"hu": np.stack([create_marker_phantom()] * 2, axis=-1)}, "time series"),
        ({"hu": ((create_marker_phantom() + 1024) // 12).astype(np.uint8)}, "8-bit"),
        ({"hu": create_marker_phantom() / 1000}, "normalized"),
        ({"hu": create_marker_phantom() - 1024}, "not the Hounsfield units"),
        ({"hu": create_marker_phantom().astype(np.complex64)}, "complex"),
        ({"hu": np.where(create_marker_phantom() == 2000, np.nan, create_marker_phantom())}, "NaN"),
        ({"sform": None, "qform": None}, "no orientation"),
        ({"qform": np.diag([-1, 1, 1, 1]) @ RAS_AFFINE}, "contradictory"),
        ({"qform": RAS_AFFINE + np.eye(4, k=3) * 5}, "contradictory"),
        ({"qform": None, "sform": np.diag([0.001, 0.001, 0.001, 1])}, "invalid spacing"),
        ({"qform": None, "sform": RAS_AFFINE[:, [0, 0, 2, 3]]}, "invalid orientation"),
    ],
)
def test_unusable_volume_is_refused(tmp_path, options, cause):
    assert_refused(write_nifti(tmp_path / "a.nii.gz", **options), cause)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, "too large"),
        ({"pixdim": [1, 0.7, 0.9, 0, 1, 1, 1, 1], "sform_code": 0}, "invalid spacing"),
        ({"datatype": 77}, "damaged header"),
    ],
)
def test_invalid_header_is_refused_without_printing(tmp_path, capfd, fields, cause):
    assert_refused(edit_header(write_nifti(tmp_path / "a.nii"), **fields), cause)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("keep_bytes", [0, 100, 3000, -1])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_truncated_file_is_refused(tmp_path, name, keep_bytes):
    truncate_file(write_nifti(tmp_path / name), keep_bytes)
    assert_refused(tmp_path / name, "truncated")


def test_gzip_checksum_mismatch_is_refused(tmp_path):
    gzip_data = bytearray(gzip.compress(write_nifti(tmp_path / "a.nii").read_bytes(), compresslevel=0))
    gzip_data[5000] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(gzip_data)
    assert_refused(tmp_path / "a.nii.gz", "damaged")


def test_missing_file_is_refused(tmp_path):
    assert_refused(tmp_path / "a.nii", "No such file")


def test_nifti_is_read_without_itk_or_pydicom(tmp_path):
    write_nifti(tmp_path / "a.nii")
    (tmp_path / "notes.txt").write_text("not a scan")
    code = (
        "import sys; sys.modules.update(itk=None, pydicom=None);"  # None makes the import raise
        "from scripts.io.scan import read_scan; read_scan(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize(("index", "value"), [((2, 3), 160), ((2, 2), 3)], ids=["origin", "spacing"])
def test_sheared_sform_that_contradicts_qform_is_refused(tmp_path, index, value):
    sheared_affine, qform = RAS_AFFINE.copy(), RAS_AFFINE.copy()
    sheared_affine[1, 2], qform[index] = 0.3, value
    assert_refused(write_nifti(tmp_path / "a.nii", sform=sheared_affine, qform=qform), "contradictory")
