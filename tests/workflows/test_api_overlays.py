"""The Python API runs an overlay's whole `preprocessing`."""

import nibabel as nib
import numpy as np
import pytest
from small_chest import AFFINE, create_small_chest, save_scan
from workflow_helpers import create_fast_segmenter

from scripts.errors import InputError

READER = {"_target_": "scripts.transforms.ReadScand", "keys": "image"}
ORIENT_TO_RAS = {"_target_": "Orientationd", "keys": "image", "axcodes": "RAS", "labels": None}
STOCK_READER = [
    {"_target_": "LoadImaged", "keys": "image"},
    {"_target_": "EnsureChannelFirstd", "keys": "image"},
    ORIENT_TO_RAS,
]
ORIENTATION = [[2, -1], [0, -1], [1, 1]]


def save_reoriented_chest(path, stored_offset=0):
    image = nib.Nifti1Image(create_small_chest() + stored_offset, AFFINE).as_reoriented(ORIENTATION)
    return save_scan(path, np.asarray(image.dataobj), image.affine)


def create_segmenter(directory, transforms):
    return create_fast_segmenter(directory, preprocessing={"_target_": "Compose", "transforms": transforms})


@pytest.fixture(scope="module")
def assert_default_mask(tmp_path_factory):
    """A function that compares a result's mask with the one from the default preprocessing."""
    directory = tmp_path_factory.mktemp("default")
    expected = create_fast_segmenter(directory).segment(save_reoriented_chest(directory / "a.nii"), tree=False).mask

    def assert_mask_equal(result):
        assert np.array_equal(result.mask.affine, expected.affine)
        assert np.array_equal(result.mask.dataobj, expected.dataobj)

    return assert_mask_equal


def test_transform_before_reader_runs(assert_default_mask, tmp_path):
    save_reoriented_chest(tmp_path / "corrected.nii")
    path_transform = {
        "_target_": "Lambdad",
        "keys": "image",
        "func": "$lambda path: path.replace('raw.', 'corrected.')",
    }
    invalid_scan = save_scan(tmp_path / "raw.nii", create_small_chest()[:, :, :40])
    assert_default_mask(create_segmenter(tmp_path, [path_transform, READER, ORIENT_TO_RAS]).segment(invalid_scan))


def test_transform_after_reader_runs(tmp_path):
    # Sets every voxel below -500 HU to 0 HU, which removes the trachea.
    threshold_transform = {
        "_target_": "ThresholdIntensityd",
        "keys": "image",
        "threshold": -500,
    }
    with pytest.raises(InputError, match="no trachea"):
        create_segmenter(tmp_path, [READER, threshold_transform]).segment(save_reoriented_chest(tmp_path / "a.nii"))


@pytest.mark.parametrize("config_id", ["hu_offset", "preprocessing#transforms#0#hu_offset"])
def test_overlay_hu_offset_applies_unless_argument_replaces_it(config_id, assert_default_mask, tmp_path):
    segmenter = create_fast_segmenter(tmp_path, **{config_id: -1024})
    assert_default_mask(segmenter.segment(save_reoriented_chest(tmp_path / "a.nii", 1024)))
    assert_default_mask(segmenter.segment(save_reoriented_chest(tmp_path / "b.nii", 2048), hu_offset=-2048))


def test_stock_transforms_can_replace_reader(assert_default_mask, tmp_path):
    result = create_segmenter(tmp_path, STOCK_READER).segment(save_reoriented_chest(tmp_path / "a.nii"))
    assert_default_mask(result)
    assert [branch.name for branch in result.tree.branches[:3]] == ["trachea", "RMB", "LMB"]
    assert "report.html" in {file.name for file in result.save(tmp_path / "saved")}
