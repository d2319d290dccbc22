"""Input scans and cached results, shared by the benchmark's parts and created on first use."""

import shutil
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from .processes import ROOT, Measurement, call_in_subprocess, measure_bundle, measure_command

RELEASE_COMMIT = "2e1bf8b"  # version 0.4.0
TARGET_CASE = "nsclcrg-r01-001"  # the scan for which the speed targets are defined
RESAMPLED_CASE = "rider-1225316081"  # also held out from training
NODULE_LPS_MM, NODULE_RADIUS_MM, NODULE_HU = (-85, 40, -175), 8, 30  # in the right lower lobe of `RESAMPLED_CASE`
ZOOM_FACTORS = {"small": (1, 1, 0.5), "large": (1.25, 1.25, 2.5)}


class InferenceRun(NamedTuple):
    """The measurement and the result directory of inference on one scan."""

    measurement: Measurement
    case_directory: Path

    @property
    def mask_path(self) -> Path:
        """The predicted mask's file."""
        return self.case_directory / "airway.nii.gz"


class Inputs:
    """Derives the benchmark's inputs from `data_directory`, and stores them in `temporary_directory`.

    `repeat_count` replaces the default of each part that reports a median.
    """

    def __init__(self, data_directory: Path, temporary_directory: Path, repeat_count: int | None) -> None:
        self.repeat_count = repeat_count
        self.data_directory, self.temporary_directory = data_directory, temporary_directory
        self.target_scan = data_directory / "ct" / f"{TARGET_CASE}.nii.gz"
        self._runs: dict[Path, InferenceRun] = {}

    def create_directory(self) -> Path:
        """Create an empty directory. Each run needs its own, because commands reuse existing results."""
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))

    @cached_property
    def release_root(self) -> Path:
        """A checkout of `RELEASE_COMMIT`, after compiling both versions' bytecode and one run to warm the caches."""
        directory = self.create_directory()
        archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, "configs", "models", "scripts"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=directory, check=True)
        measure_command(sys.executable, "-m", "compileall", "-q", directory / "scripts", ROOT / "scripts")
        measure_bundle("inference", run=[], root=directory)
        return directory

    @cached_property
    def scans(self) -> dict[str, Path]:
        """`RESAMPLED_CASE` with an added nodule, on each grid of `ZOOM_FACTORS`."""
        return self._resample_case("ct", "linear")

    @cached_property
    def baseline_masks(self) -> dict[str, Path]:
        """The ATM'22 baseline's mask for each of `scans`."""
        return self._resample_case("peer", "nearest")

    def get_inference_run(self, scan: Path) -> InferenceRun:
        """Return the cached run on `scan`, calling `run_inference` if there is none."""
        return self._runs.get(scan) or self.run_inference(scan)

    def run_inference(self, scan: Path, core_count: int | None = None) -> InferenceRun:
        """Run the bundle on `scan` with the default outputs, and cache the run."""
        output_directory = self.create_directory()
        measurement = measure_bundle("inference", dataset_dir=scan, output_dir=output_directory, core_count=core_count)
        self._runs[scan] = InferenceRun(measurement, output_directory / scan.name.removesuffix(".nii.gz"))
        return self._runs[scan]

    def copy_result(self, scan: Path) -> Path:
        """Return the case directory in a new copy of the cached run on `scan`, which a part may modify."""
        case_directory = self.get_inference_run(scan).case_directory
        return shutil.copytree(case_directory.parent, self.create_directory() / "results") / case_directory.name

    def create_labeled_dataset(self, size: str) -> Path:
        """Return a new dataset directory with `scans[size]`, labeled with the baseline's mask."""
        directory = self.create_directory()
        for subdirectory, source in {"images": self.scans[size], "labels": self.baseline_masks[size]}.items():
            (directory / subdirectory).mkdir()
            shutil.copy(source, directory / subdirectory)
        return directory

    def copy_scan(self, scan: Path, count: int) -> Path:
        """Return a new directory with `count` copies of `scan`."""
        directory = self.create_directory()
        for index in range(count):
            shutil.copyfile(scan, directory / f"{index}.nii.gz")
        return directory

    def _resample_case(self, subdirectory: str, mode: str) -> dict[str, Path]:
        source = self.data_directory / subdirectory / f"{RESAMPLED_CASE}.nii.gz"
        return call_in_subprocess(write_resampled_volumes, source, self.create_directory(), mode)


def write_resampled_volumes(source: Path, directory: Path, mode: str) -> dict[str, Path]:
    """Resample `source` by each of `ZOOM_FACTORS`, and return the paths by size.

    `mode` is "linear" for a CT, which also gets the nodule, or "nearest" for a mask.
    """
    import nibabel as nib
    import numpy as np

    image, paths = nib.Nifti1Image.from_filename(source), {size: directory / f"{size}.nii.gz" for size in ZOOM_FACTORS}
    source_voxels = image.get_fdata(dtype=np.float32).T
    if mode == "linear":
        center = nib.affines.apply_affine(np.linalg.inv(image.affine), np.multiply(NODULE_LPS_MM, (-1, -1, 1)))
        axes = zip(np.indices(image.shape, sparse=True), center, image.header.get_zooms(), strict=True)
        squared_distances = sum(((index - position) * step_mm) ** 2 for index, position, step_mm in axes)
        source_voxels.T[squared_distances <= NODULE_RADIUS_MM**2] = NODULE_HU
    for size, factors in ZOOM_FACTORS.items():
        voxels = source_voxels
        for axis, factor in zip((2, 1, 0), factors, strict=True):
            positions = np.arange(0, voxels.shape[axis] - 1, 1 / factor, dtype=np.float32)
            indices = positions.astype(int)
            weights = np.expand_dims(positions % 1, [other_axis for other_axis in range(3) if other_axis != axis])
            weights = weights if mode == "linear" else weights.round()
            voxels = voxels.take(indices, axis) * (1 - weights) + voxels.take(indices + 1, axis) * weights
        nib.save(nib.Nifti1Image(voxels.round().astype(np.int16).T, image.affine / (*factors, 1)), paths[size])
    return paths
