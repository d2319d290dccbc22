"""A MONAI `MetaTensor` as the input of `convert_to_scan` and `convert_to_mask`."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from monai import transforms
from monai.data import MetaTensor, list_data_collate
from monai.transforms.lazy.functional import apply_pending
from scan_files import RAS_AFFINE, assert_is_phantom, create_marker_phantom, write_nifti, write_nrrd

from scripts.errors import InputError
from scripts.io.images import convert_to_mask, convert_to_scan
from scripts.io.masks import read_mask
from scripts.io.scan import read_scan

SPATIAL_TRANSFORMS = {
    "none": [],
    "orientation": [transforms.Orientation("LPS", labels=None)],
    "spacing": [transforms.Spacing(0.8)],
    "crop and flip": [transforms.CenterSpatialCrop((26, 22, 10)), transforms.Flip(0)],
    "crop and spacing": [transforms.CenterSpatialCrop((26, 22, 10)), transforms.Spacing(0.8)],
}


def load_image(path, **options):
    return transforms.LoadImage(**options)(path)


def apply_transforms(image, name):
    return transforms.Compose(SPATIAL_TRANSFORMS[name])(image)


@pytest.mark.parametrize("channel_first", [False, True])
@pytest.mark.parametrize(
    "affine", [RAS_AFFINE, RAS_AFFINE + np.eye(4, k=1) * [0, 0, 0.4, 0]], ids=["orthogonal", "sheared"]
)
def test_loaded_scan_equals_file(tmp_path, affine, channel_first):
    path = write_nifti(tmp_path / "a.nii.gz", create_marker_phantom() + 1024, sform=affine, qform=affine)
    scan = convert_to_scan(load_image(path, ensure_channel_first=channel_first), -1024)
    expected = read_scan(path, hu_offset=-1024)
    np.testing.assert_array_equal(scan.hu, expected.hu, strict=True)
    np.testing.assert_array_equal(scan.affine, expected.affine, strict=True)
    assert scan.notes == expected.notes


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32])
def test_loaded_mask_equals_file(tmp_path, dtype):
    path = write_nifti(tmp_path / "a.nii.gz", (create_marker_phantom() < -800).astype(np.uint8))
    mask, expected = convert_to_mask(load_image(path, ensure_channel_first=True).to(dtype)), read_mask(path)
    np.testing.assert_array_equal(mask.voxels, expected.voxels, strict=True)
    np.testing.assert_array_equal(mask.affine, expected.affine, strict=True)


@pytest.mark.parametrize("lps_to_ras", [False, True])
def test_space_of_itk_reader_is_applied(tmp_path, lps_to_ras):
    image = load_image(write_nrrd(tmp_path / "a.nrrd"), reader="ITKReader", affine_lps_to_ras=lps_to_ras)
    assert image.meta["space"] == ("RAS" if lps_to_ras else "LPS")
    assert_is_phantom(convert_to_scan(image, 0))


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_input_is_neither_modified_nor_aliased(device, requires_grad):
    image = (
        MetaTensor(create_marker_phantom() + np.float32(1024), affine=RAS_AFFINE.copy())
        .to(device)
        .requires_grad_(requires_grad)
    )
    meta_keys = set(image.meta)
    scan = convert_to_scan(image, -1024)
    assert_is_phantom(scan)
    scan.hu[:], scan.affine[:] = 0, 0
    np.testing.assert_array_equal(image.detach().cpu().numpy(), create_marker_phantom() + 1024)
    np.testing.assert_array_equal(image.affine, RAS_AFFINE)
    assert image.requires_grad == requires_grad and set(image.meta) == meta_keys


@pytest.mark.parametrize("name", SPATIAL_TRANSFORMS)
def test_transformed_image_keeps_its_current_affine(tmp_path, name):
    loaded_image = load_image(write_nifti(tmp_path / "a.nii"), ensure_channel_first=True)
    for source in (loaded_image, MetaTensor(create_marker_phantom()[None], affine=RAS_AFFINE)):
        image = apply_transforms(source, name)
        scan = convert_to_scan(image, 0)
        np.testing.assert_array_equal(scan.affine, image.affine)
        np.testing.assert_array_equal(scan.hu, image.numpy()[0].round().clip(-1024, 3071))


@pytest.mark.parametrize("name", SPATIAL_TRANSFORMS)
def test_default_affine_is_rejected_after_transforms(name):
    with pytest.raises(InputError, match="no orientation"):
        convert_to_scan(apply_transforms(MetaTensor(create_marker_phantom()[None]), name), 0)


def test_mask_with_default_affine_is_rejected():
    with pytest.raises(InputError, match="no orientation"):
        convert_to_mask(MetaTensor(create_marker_phantom() < -800))


@pytest.mark.parametrize(
    ("forms", "message"),
    [
        ({"sform": None, "qform": None}, "no orientation"),
        ({"qform": None}, "no orientation"),  # pixdim stays 1, so MONAI replaces the sform with the identity
        ({"qform": np.diag([-1, 1, 1, 1]) @ RAS_AFFINE}, "contradictory"),
    ],
)
def test_invalid_nifti_orientation_is_rejected_until_affine_is_replaced(tmp_path, forms, message):
    image = load_image(write_nifti(tmp_path / "a.nii", **forms))
    with pytest.raises(InputError, match=message):
        convert_to_scan(image, 0)
    image.affine = RAS_AFFINE
    assert_is_phantom(convert_to_scan(image, 0))


def test_pending_operations_are_rejected_until_applied():
    image = transforms.Flip(0, lazy=True)(MetaTensor(create_marker_phantom()[None], affine=RAS_AFFINE))
    with pytest.raises(InputError, match="pending_operations"):
        convert_to_scan(image, 0)
    assert len(image.pending_operations) == 1
    np.testing.assert_array_equal(
        convert_to_scan(apply_pending(deepcopy(image))[0], 0).hu, create_marker_phantom()[::-1]
    )


def test_batch_is_rejected_but_its_item_is_accepted(tmp_path):
    batch = list_data_collate([load_image(write_nifti(tmp_path / "a.nii"), ensure_channel_first=True)])
    with pytest.raises(InputError, match=r"batch of shape \(1, 1, 28, 24, 12\)"):
        convert_to_scan(batch, 0)
    assert_is_phantom(convert_to_scan(batch[0], 0))


@pytest.mark.parametrize(
    ("voxels", "options", "message"),
    [
        (np.stack([create_marker_phantom()] * 2), {}, "several channels"),
        (create_marker_phantom()[None, :, :, 0], {}, "single slice"),
        (create_marker_phantom() / 1000, {}, "not the Hounsfield units"),
        (np.where(create_marker_phantom() == 2000, np.nan, create_marker_phantom()), {}, "NaN"),
        (create_marker_phantom(), {"affine": np.diag([0.001, 0.001, 0.001, 1])}, "invalid spacing"),
        (create_marker_phantom(), {"affine": np.eye(3)}, r"shape \(3, 3\)"),
        (create_marker_phantom(), {"meta": {"space": "left-anterior-superior"}}, "space.*left-anterior-superior"),
    ],
)
def test_invalid_tensor_is_rejected(voxels, options, message):
    with pytest.raises(InputError, match=message):
        convert_to_scan(MetaTensor(voxels, **{"affine": RAS_AFFINE} | options), 0)


def test_plain_tensor_raises_type_error():
    with pytest.raises(TypeError, match="MetaTensor, not Tensor"):
        convert_to_scan(torch.from_numpy(create_marker_phantom()), 0)
    with pytest.raises(TypeError, match="MetaTensor, not Tensor"):
        convert_to_mask(torch.from_numpy(create_marker_phantom() < -800))
