"""Volumes whose values or affine are not those of the original CT."""

import nibabel as nib
import numpy as np
import pytest
from scan_files import assert_is_phantom, assert_refused, create_marker_phantom, write_nifti

from benchmarks.chest_phantom import create_phantom
from scripts.io.oriented_scan import load_scan
from scripts.io.scan import read_scan

PHANTOM = create_marker_phantom().astype(np.int32)


@pytest.mark.parametrize("offset", [-1024, 500, 2048, 8192, 16384, 32768])
def test_refusal_gives_stored_range_and_working_offset(tmp_path, offset):
    path = write_nifti(tmp_path / "a.nii", PHANTOM + offset)
    assert_refused(path, f"({PHANTOM.min() + offset} to {2000 + offset})")
    assert_refused(path, f"hu_offset to {-offset}")
    assert_is_phantom(read_scan(path, hu_offset=-offset))


@pytest.mark.parametrize("window", [(-160, 240), (0, 80), (-500, 1300), (-750, 750), (-1000, -400)])
def test_display_window_is_refused(tmp_path, window):
    assert_refused(write_nifti(tmp_path / "a.nii", PHANTOM.clip(*window)), "display window")


def test_window_that_keeps_air_and_tissue_is_accepted(tmp_path):
    assert read_scan(write_nifti(tmp_path / "a.nii", PHANTOM.clip(-1000, 150))).notes == []


def test_full_range_uint16_is_read_with_note(tmp_path):
    scan = read_scan(write_nifti(tmp_path / "a.nii.gz", ((PHANTOM + 1024) * 16).astype(np.uint16)))
    assert_is_phantom(scan)
    assert "value / 16 - 1024" in scan.notes[0]


@pytest.mark.parametrize("scale", [4, 10, 20])
def test_other_scales_are_refused(tmp_path, scale):
    assert_refused(write_nifti(tmp_path / "a.nii", ((PHANTOM + 1024) * scale).astype(np.uint16)), "not the Hounsfield")


@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image])
def test_vox_offset_of_zero_means_end_of_header(tmp_path, image_class):
    path = write_nifti(tmp_path / "a.nii", image_class=image_class)
    content, header_size = path.read_bytes(), image_class.header_class.sizeof_hdr
    header = image_class.header_class(content[:header_size])
    header["vox_offset"] = 0
    path.write_bytes(header.binaryblock + content[header_size:])
    assert_is_phantom(read_scan(path))


def test_placeholder_affine_is_refused_unless_it_fits_the_lungs(tmp_path):
    def write_scan(hu, origin_mm=(0, 0, 0)):
        affine = nib.affines.from_matvec(np.diag([-1.0, -1, 1]), origin_mm)
        return write_nifti(tmp_path / "a.nii", hu, sform=affine, qform=affine)

    hu = create_phantom([])
    hu[:4] = -1000
    assert "placeholder" in read_scan(write_scan(hu)).notes[0]
    assert read_scan(write_scan(hu, (5, 5, 5))).notes == []
    thick_slices_hu = hu[..., ::3].repeat(2, 0)
    for wrong_hu in (thick_slices_hu, thick_slices_hu.T):
        assert_refused(write_scan(wrong_hu), "placeholder affine")
    assert_refused(write_scan(thick_slices_hu, (5, 5, 5)), "placeholder affine")


@pytest.mark.parametrize("region", [np.s_[:, :36], np.s_[60:100, 70:110, 8:48]], ids=["foam pad", "bowel gas"])
def test_torso_resampled_to_one_millimeter_is_not_refused(tmp_path, region):
    hu = np.pad(create_phantom([]), ((0, 0), (40, 0), (260, 0)))
    hu[:, :40] = -1000
    hu[region] = -900
    affine = nib.affines.from_matvec(np.eye(3), (-97, -31, -412))
    assert read_scan(write_nifti(tmp_path / "a.nii", hu, sform=affine, qform=affine)).notes == []


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("dtype", "shift"), [("i2", 0), (">i2", 0), ("u2", 3000), ("u2", 60000), ("i8", 0), ("f4", 0)])
def test_image_in_memory_is_clipped_for_any_dtype_and_memory_order(order, dtype, shift):
    hu = PHANTOM.copy()
    hu[0, 0, :2] = -2048, 4000
    image = nib.Nifti1Image((hu + shift).astype(dtype, order), np.diag([2, 2, 2, 1]), dtype=dtype)
    assert np.array_equal(load_scan(image, -shift).hu, hu.clip(-1024, 3071))
