"""Helpers that run the inference command on the small chest of `benchmarks.chest_phantom`, in under a second.

Only the network is replaced, by `ThresholdNet`.
"""

import nibabel as nib
import numpy as np
from bundle import read_result, read_summary, run_bundle

from benchmarks.chest_phantom import (
    AFFINE,
    LEFT_BRANCHES,
    LUMEN_HU,
    RIGHT_BRANCHES,
    RIGHT_LOWER_BRANCHES,
    TRACHEA_BRANCHES,
    build_command,
    create_small_chest,
    get_fast_options,
    save_scan,
)

__all__ = [
    "AFFINE",
    "LEFT_BRANCHES",
    "RIGHT_BRANCHES",
    "RIGHT_LOWER_BRANCHES",
    "TRACHEA_BRANCHES",
    "build_command",
    "compute_agreement",
    "create_small_chest",
    "get_fast_options",
    "get_true_lumen",
    "run_inference",
    "save_scan",
]


def get_true_lumen():
    """Return the ground-truth mask of the default small chest."""
    return create_small_chest() < LUMEN_HU + 50


def run_inference(input_path, output_directory, *overlays, **overrides):
    """Run `inference.json` in this process. Returns its error lines, and the summary's rows by case."""
    paths = {"dataset_dir": input_path, "output_dir": output_directory}
    try:
        run_bundle("inference", *overlays, **get_fast_options(output_directory.parent) | paths | overrides)
    except SystemExit as error:
        return error.code.splitlines(), read_summary(output_directory)
    return [], read_summary(output_directory)


def compute_agreement(case_directory, mask, affine):
    """Return the minimum of the precision and recall of a saved mask against `mask`, which may be on another grid."""
    saved_mask, image, _ = read_result(case_directory)
    return min(
        _compute_overlap_fraction(saved_mask, image.affine, mask, affine),
        _compute_overlap_fraction(mask, affine, saved_mask, image.affine),
    )


def _compute_overlap_fraction(mask, affine, other_mask, other_affine):
    voxels = np.rint(nib.affines.apply_affine(np.linalg.inv(other_affine) @ affine, np.argwhere(mask))).astype(int)
    in_bounds = ((voxels >= 0) & (voxels < other_mask.shape)).all(1)
    return np.count_nonzero(other_mask[tuple(voxels[in_bounds].T)]) / len(voxels)
