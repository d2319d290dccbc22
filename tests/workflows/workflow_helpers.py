"""Inputs for the workflow tests, and readers for the output files."""

import json

import numpy as np
from bundle import run_bundle
from phantom import LUMEN_HU
from small_chest import AFFINE, create_small_chest, get_fast_options, get_true_lumen, save_scan

from scripts.api import Segmenter

RAS_TO_LPS = np.array([-1, -1, 1])
RIGHT_LOWER_MM, LEFT_UPPER_MM = (192, 68, 20), (33, 63, 150)  # RAS offsets from the small chest's first voxel
DEFAULT_FILES = {"airway.nii.gz", "airway.json", "tree.json", "branches.csv", "report.html"}


def convert_to_lps(offset_mm):
    """Return the LPS point at a RAS offset from the small chest's first voxel."""
    return (np.add(offset_mm, AFFINE[:3, 3]) * RAS_TO_LPS).tolist()


def format_target(offset_mm):
    """Return the value of the `targets` option for the point at `offset_mm`."""
    return "LPS:" + ",".join(map(str, convert_to_lps(offset_mm)))


def create_occluded_chest():
    """Return the small chest with 4 mm of tissue across the left main bronchus."""
    hu = create_small_chest().copy()
    hu[41:43][hu[41:43] < LUMEN_HU + 150] = 30
    return hu


def save_mask(path, voxels=None):
    """Save `voxels`, by default the small chest's lumen, as a uint8 mask."""
    return save_scan(path, (get_true_lumen() if voxels is None else voxels).astype(np.uint8))


def create_fast_segmenter(directory, **overlay):
    """Return a `Segmenter` with the options of `run_inference`, and then `overlay`."""
    options = get_fast_options(directory)
    weights = options.pop("weights")
    (directory / "fast.json").write_text(json.dumps(options | overlay))
    return Segmenter(weights, overlays=[directory / "fast.json"])


def run_roadmap(source, output_dir, **options):
    """Run `roadmap.json` on `source` in this process."""
    run_bundle("roadmap", dataset_dir=source, output_dir=output_dir, **options)


def read_json(path):
    return json.loads(path.read_text())


def list_file_names(directory):
    return {file.name for file in directory.iterdir()}


def read_files(directory):
    """Return each file's bytes by name."""
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def list_mask_cases(output_dir):
    """Return the sorted names of the cases that have a mask."""
    return sorted(file.parent.relative_to(output_dir).as_posix() for file in output_dir.rglob("airway.nii.gz"))


def get_column(rows, name):
    """Return one column of a summary by case name."""
    return {case: row[name] for case, row in rows.items()}


def get_best_route_end(directory):
    """Return the LPS exit point of the first target's best route."""
    return read_json(directory / "routes.json")["targets"][0]["routes"][0]["points"][-1]
