"""Directories and a saved inference result that the workflow tests share."""

import shutil

import pytest
from small_chest import run_inference, save_scan
from workflow_helpers import LEFT_UPPER_MM, create_occluded_chest, format_target


@pytest.fixture
def scan_dir(tmp_path):
    return tmp_path / "scans"


@pytest.fixture
def output_dir(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def inference_dir(tmp_path_factory):
    """The output directory of inference on `../a.nii`, which has one occlusion. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("inference")
    scan, target = save_scan(directory / "a.nii", create_occluded_chest()), format_target(LEFT_UPPER_MM)
    assert not run_inference(scan, directory / "out", outputs="tree,report,preview", targets=target)[0]
    return directory / "out"


@pytest.fixture
def results_dir(inference_dir, tmp_path):
    """A modifiable copy of `inference_dir`."""
    return shutil.copytree(inference_dir, tmp_path / "out")
