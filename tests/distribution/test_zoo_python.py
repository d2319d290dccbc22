"""The unpacked release zip on the model zoo's Python with the pins of `metadata.json`, also under MONAI Deploy."""

import json
import os
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from bundle import ROOT, compute_dice, read_result

from benchmarks.dicom_writer import build_dicom_slices, write_dicom_slices
from release.pins import METADATA_FILE, ZOO_PYTHON_VERSION, list_pins

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="the make target needs a POSIX shell")]
ENVIRONMENT_DIRECTORY = "release/.venv"
DEPLOY_APP = Path(__file__).with_name("deploy_app.py")
RUNNER = ("-m", "monai.bundle")
INFERENCE_FILES = ("--meta_file=configs/metadata.json", "--config_file=configs/inference.json")
IMPORT_ALL_MODULES = """
import importlib, importlib.metadata, pkgutil, platform, scripts
for module in pkgutil.walk_packages(scripts.__path__, "scripts."):
    importlib.import_module(module.name)
print(*(f"{package.name}=={package.version}".lower() for package in importlib.metadata.distributions()))
print(platform.python_version())
"""


@pytest.fixture(scope="module")
def run_python(bundle_dir):
    """A function that runs the zoo's Python, by default in the bundle, checks its exit code and returns its output."""
    subprocess.run(["make", f"{ENVIRONMENT_DIRECTORY}/installed"], cwd=ROOT, check=True)

    def run_interpreter(*arguments, cwd=bundle_dir, python_path="", expect_failure=False):
        process = subprocess.run(
            [ROOT / ENVIRONMENT_DIRECTORY / "bin" / "python", *arguments],
            cwd=cwd,
            # The environment is installed without bytecode, and compiling PyTorch at every start takes 10 s.
            env=os.environ | {"PYTHONPATH": str(python_path), "PYTHONDONTWRITEBYTECODE": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert bool(process.returncode) == expect_failure, process.stdout
        return process.stdout

    return run_interpreter


def write_series(directory, chest):
    """Write `chest` with the usual axes of DICOM, which are LPS."""
    spacing_mm = nib.affines.voxel_sizes(chest.affine).round(4).tolist()
    slices = build_dicom_slices(
        chest.hu[::-1, ::-1],
        step_mm=(0, 0, spacing_mm[2]),
        PixelSpacing=spacing_mm[1::-1],
        SliceThickness=spacing_mm[2],
        FrameOfReferenceUID="1.2.3.4",
        **dict.fromkeys(("PatientSex", "AccessionNumber", "StudyID", "StudyTime"), ""),
    )
    write_dicom_slices(directory, slices)
    for path in directory.iterdir():
        path.rename(path.with_suffix(".dcm"))
    return directory


@pytest.fixture(scope="module")
def series_directory(chest, tmp_path_factory):
    return write_series(tmp_path_factory.mktemp("scans") / "chest", chest)


@pytest.fixture(scope="module")
def runner_result(run_python, series_directory, tmp_path_factory):
    """The case directory that the bundle runner writes with the shipped weights."""
    output_directory = tmp_path_factory.mktemp("output")
    paths = f"--dataset_dir={series_directory}", f"--output_dir={output_directory}"
    run_python(
        *RUNNER, "run", *INFERENCE_FILES, *paths, "--outputs=preview,tree,report,stl,glb,labels,curves,dicom_seg"
    )
    return output_directory / "chest"


def test_every_module_imports_with_pinned_versions(run_python, bundle_dir):
    *installed_pins, python_version = run_python("-c", IMPORT_ALL_MODULES).replace("_", "-").split()
    assert python_version.startswith(f"{ZOO_PYTHON_VERSION}.")
    assert set(list_pins(json.loads((bundle_dir / METADATA_FILE).read_bytes()))) <= set(installed_pins)


def test_runner_segments_simulated_chest(runner_result, chest):
    assert compute_dice(read_result(runner_result)[0], chest.label[::-1, ::-1]) > 0.8
    assert {"tree.json", "report.html", "airway.dcm"} <= {path.name for path in runner_result.iterdir()}


def test_runner_trains(run_python, tmp_path):
    options = [
        "--epochs=1",
        "--steps_per_epoch=2",
        "--batch_size=2",
        "--patch_size=16",
        "--val_interval=0",
        "--workers=0",
    ]
    run_python(*RUNNER, "run", "--config_file=configs/train.json", f"--output_dir={tmp_path}", *options)
    assert (tmp_path / "model.pt").exists()


def test_runner_imports_scripts_of_working_directory_unless_safe_path_is_set(run_python, bundle_dir, tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "__init__.py").touch()
    arguments = [*RUNNER, "run", f"--config_file={bundle_dir}/configs/inference.json", "--dataset_dir=missing"]
    options = {"cwd": tmp_path, "python_path": bundle_dir, "expect_failure": True}
    assert "Cannot locate class or function path: 'scripts." in run_python(*arguments, **options)
    assert run_python("-P", *arguments, **options).splitlines()[-1].startswith("error: missing")


def read_deploy_mask(output_directory, runner_result):
    """Check that the application's files agree with each other and lie on the series' grid, and return the mask."""
    assert len(list(output_directory.iterdir())) == 3, "the bundle must write no file of its own"
    mask, affine = np.load(output_directory / "mask.npz").values()
    np.testing.assert_allclose(affine, read_result(runner_result)[1].affine, atol=1e-3)
    [seg_path] = output_directory.glob("*.dcm")
    assert pydicom.dcmread(seg_path).pixel_array.sum() == mask.sum()
    return mask


def test_deploy_with_bundle_directory_matches_runner(run_python, bundle_dir, series_directory, runner_result, tmp_path):
    output = run_python(DEPLOY_APP, "-i", series_directory, "-o", "output", "--bundle", bundle_dir, cwd=tmp_path)
    expected_mask, _, expected_record = read_result(runner_result)
    assert np.array_equal(read_deploy_mask(tmp_path / "output", runner_result), expected_mask)
    metadata = json.loads((tmp_path / "output" / "metadata.json").read_text())
    assert {"row_pixel_spacing", "nifti_affine_transform"} <= metadata.keys()  # Deploy's STL operator reads these
    cautions = metadata["airway"]["cautions"]
    assert "lung_cut_off" in [caution["kind"] for caution in cautions] and "Caution (lung_cut_off)" in output
    assert cautions == expected_record["cautions"]


def test_deploy_with_torchscript_and_lps_space_matches_runner(
    run_python, bundle_dir, series_directory, runner_result, tmp_path
):
    export_flags = "--net_id=network_def", "--ckpt_file=models/model.pt", f"--filepath={tmp_path}/model.ts"
    run_python(*RUNNER, "ckpt_export", *INFERENCE_FILES, *export_flags)
    arguments = "-i", series_directory, "-o", "output", "-m", "model.ts", "--lps"
    run_python(DEPLOY_APP, *arguments, cwd=tmp_path, python_path=bundle_dir)
    mask = read_deploy_mask(tmp_path / "output", runner_result)
    assert compute_dice(mask, read_result(runner_result)[0]) > 0.98  # float32 against int8
