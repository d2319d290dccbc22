"""Masks of one-voxel-wide lines, whose scores can be derived analytically, and helpers that run `score.json`."""

import nibabel as nib
import numpy as np
import pytest
from bundle import run_bundle

from scripts.io.tables import read_table

SHAPE = (61, 31, 50)
RAS_AFFINE = np.array([[1, 0, 0, -30], [0, 1, 0, 7], [0, 0, 1, 100], [0, 0, 0, 1]], float)
SCORE_COLUMNS = (
    "dsc",
    "sensitivity",
    "precision",
    "fpr",
    "bd",
    "td",
    "br",
    "tr",
    "centreline_overlap",
    "atm_bd",
    "atm_td",
)


def draw_boxes(*regions, shape=SHAPE):
    """Return a boolean mask that is True in each of the index expressions `regions`."""
    mask = np.zeros(shape, bool)
    for region in regions:
        mask[region] = True
    return mask


TRACHEA_BOX, RIGHT_BRONCHUS_BOX, LEFT_BRONCHUS_BOX = np.s_[30, 15, 10:45], np.s_[30:51, 15, 10], np.s_[10:31, 15, 10]
TREE_MASK = draw_boxes(TRACHEA_BOX, RIGHT_BRONCHUS_BOX, LEFT_BRONCHUS_BOX)  # an inverted T of 75 voxels


def write_mask(path, voxels=TREE_MASK, affine=RAS_AFFINE):
    """Save `voxels` as NIfTI, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels.astype(np.uint8) if voxels.dtype == bool else voxels, affine), path)
    return path


def reorient_mask(voxels, orientation, affine=RAS_AFFINE):
    """Return the voxels and affine of the same mask in the nibabel `orientation`, with unchanged world coordinates."""
    image = nib.Nifti1Image(voxels.astype(np.uint8), affine).as_reoriented(np.array(orientation))
    return np.asarray(image.dataobj), image.affine


def parse_score_row(row):
    """Convert a CSV row's numeric columns to float."""
    return {column: cell if column in ("case", "status", "cause") else float(cell) for column, cell in row.items()}


def run_scoring(prediction, reference, output_dir):
    """Run `score.json`, and return the rows of `scores.csv` by case name."""
    run_bundle("score", prediction=prediction, reference=reference, output_dir=output_dir)
    return {row["case"]: parse_score_row(row) for row in read_table(output_dir / "scores.csv")}


def score_arrays(directory, prediction, reference, affine=RAS_AFFINE):
    """Save two mask arrays in `directory`, score them, and return the row."""
    files = (
        write_mask(directory / "predicted.nii", prediction, affine),
        write_mask(directory / "reference.nii", reference, affine),
    )
    return run_scoring(*files, directory)["reference"]


def get_scoring_errors(prediction, reference, output_dir):
    """Assert that `score.json` exits with errors and writes no table. Return the error lines."""
    with pytest.raises(SystemExit) as exit_info:
        run_bundle("score", prediction=prediction, reference=reference, output_dir=output_dir)
    lines = exit_info.value.code.splitlines()
    assert all(line.startswith("error: ") for line in lines) and not (output_dir / "scores.csv").exists()
    return lines
