"""Reading masks, aligning them with a grid, and pairing them by name."""

import itertools

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from scoring_helpers import RAS_AFFINE, SHAPE, draw_boxes, reorient_mask, write_mask
from slicer_files import write_segmentation

from scripts.errors import InputError
from scripts.io.masks import Mask, read_mask, reorient_to_grid
from scripts.io.pairing import pair_names
from scripts.results.mask_discovery import pair_mask_sources

VOXELS = draw_boxes(np.s_[3:9, 4:6, 2:30], np.s_[9:20, 5, 7])


def create_two_valued_mask(foreground_value, extra_value, dtype):
    """Return `VOXELS` with `foreground_value`, and one more voxel with `extra_value`."""
    voxels = (VOXELS * foreground_value).astype(dtype)
    voxels[40, 20, 40] = extra_value  # in an otherwise empty slice
    return voxels


@pytest.mark.parametrize("value", [np.uint8(1), np.uint8(255), np.int16(7), np.float32(1), np.float64(0.5)])
def test_any_single_nonzero_value_is_foreground(value, tmp_path):
    mask = read_mask(write_mask(tmp_path / "a.nii.gz", (VOXELS * value)[..., None]))
    assert mask.voxels.dtype == bool and np.array_equal(mask.voxels, VOXELS) and np.array_equal(mask.affine, RAS_AFFINE)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_float_mask_stored_as_scaled_integers_is_read(dtype, tmp_path):
    nib.save(nib.Nifti1Image(VOXELS.astype(float), RAS_AFFINE, dtype=dtype), tmp_path / "a.nii")
    assert np.array_equal(read_mask(tmp_path / "a.nii").voxels, VOXELS)


def test_nrrd_and_metaimage_masks_are_read(tmp_path):
    headers = {
        "a.nrrd": "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 61 31 50\nencoding: raw\nspace: RAS\n"
        "space directions: (1,0,0) (0,1,0) (0,0,1)\nspace origin: (-30,7,100)\n\n",
        "a.mha": "ObjectType = Image\nNDims = 3\nDimSize = 61 31 50\nTransformMatrix = -1 0 0 0 -1 0 0 0 1\n"
        "Offset = 30 -7 100\nElementSpacing = 1 1 1\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n",
    }
    for name, header in headers.items():
        (tmp_path / name).write_bytes(header.encode() + (VOXELS * np.uint8(255)).tobytes("F"))
        mask = read_mask(tmp_path / name)
        assert np.array_equal(mask.voxels, VOXELS) and np.allclose(mask.affine, RAS_AFFINE)


@pytest.mark.parametrize(
    ("voxels", "expected_message"),
    [
        (create_two_valued_mask(1, 2, np.uint8), "several labels"),
        (create_two_valued_mask(1, 0.4, np.float32), "probability map"),
        (create_two_valued_mask(1, np.nan, np.float32), "NaN"),
        (create_two_valued_mask(40, -1000, np.int16), "looks like a CT"),
        (np.stack([VOXELS, ~VOXELS], 3), "several channels"),
        (~VOXELS, "inverted"),
    ],
)
def test_non_binary_or_inverted_mask_is_rejected(voxels, expected_message, tmp_path):
    with pytest.raises(InputError, match=f"a.nii: .*{expected_message}"):
        read_mask(write_mask(tmp_path / "a.nii", voxels, np.diag([5, 5, 5, 1])))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_truncated_or_missing_file_is_rejected(name, tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        read_mask(tmp_path / name)
    path = write_mask(tmp_path / name)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="truncated"):
        read_mask(path)


def test_every_orientation_is_reoriented_to_grid_despite_qform_rounding(tmp_path):
    affine = RAS_AFFINE @ np.diag([-0.683594, -0.683594, 1.25, 1])
    affine[:3, :3] = Rotation.from_rotvec([2e-4, 3e-4, 4e-4]).as_matrix() @ affine[:3, :3]
    for axes, flips in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        voxels, stored_affine = reorient_mask(VOXELS, np.c_[axes, flips], affine)
        header = nib.Nifti1Header()
        header.set_qform(stored_affine)
        assert np.array_equal(reorient_to_grid(Mask(voxels > 0, header.get_qform()), affine, SHAPE, "a"), VOXELS)


@pytest.mark.parametrize(
    "mask",
    [
        Mask(VOXELS, RAS_AFFINE @ nib.affines.from_matvec(np.eye(3), (1, 0, 0))),
        Mask(VOXELS[1:], RAS_AFFINE @ nib.affines.from_matvec(np.eye(3), (1.5, 0, 0))),
        Mask(VOXELS[1:], RAS_AFFINE @ nib.affines.from_matvec(np.eye(3), (50, 0, 0))),
        Mask(VOXELS, RAS_AFFINE @ nib.affines.from_matvec(np.eye(3), (0, 0.5, 0))),
        Mask(VOXELS, RAS_AFFINE @ np.diag([1, 1.01, 1, 1])),
        Mask(VOXELS, RAS_AFFINE @ np.diag([-1, 1, 1, 1])),
        Mask(VOXELS, RAS_AFFINE @ nib.affines.from_matvec(Rotation.from_rotvec([0.01, 0, 0]).as_matrix())),
    ],
)
def test_mask_on_another_grid_is_rejected(mask):
    with pytest.raises(InputError, match=r"case 7: .* not on the grid of "):
        reorient_to_grid(mask, RAS_AFFINE, SHAPE, "case 7")


def test_exact_name_match_takes_precedence_over_channel_suffix_match():
    pairing = pair_names(["a_0000", "b", "c", "c_0000", "d_0001"], ["d", "c_0000", "b_0000", "a"])
    assert pairing == ({"a_0000": "a", "b": "b_0000", "c_0000": "c_0000"}, ["c", "d_0001"], ["d"])


@pytest.mark.parametrize("names", [(["a", "a"], ["a"]), (["a_0000"], ["a", "a_0000_0000"])])
def test_ambiguous_names_are_rejected(names):
    for first_names, second_names in names, names[::-1]:
        with pytest.raises(InputError, match="ambiguous"):
            pair_names(first_names, second_names)


def test_scan_beside_its_segmentation_is_not_a_reference_but_second_mask_is_ambiguous(tmp_path):
    segmentation = write_segmentation(tmp_path / "reference" / "p1.seg.nrrd", VOXELS, RAS_AFFINE)
    prediction = write_mask(tmp_path / "p1.nii", VOXELS.astype(np.uint8))
    write_mask(segmentation.with_name("p1.nii"), np.where(VOXELS, -1000, 40).astype(np.int16))
    ((_, reference),), _ = pair_mask_sources(prediction, segmentation.parent)
    assert reference.path == segmentation
    write_mask(segmentation.with_name("p1.nii"), VOXELS.astype(np.uint8))
    with pytest.raises(InputError, match="p1: ambiguous"):
        pair_mask_sources(prediction, segmentation.parent)
