"""Compare the scoring command's metrics on the AeroPath pair with those of the ATM'22 organizers' code.

    python -m benchmarks.scoring DATA OUT

DATA contains labels/aeropath-1.nii.gz and labels/aeropath-1-degraded.nii.gz. Exits with status 1 if a metric differs
by more than its tolerance.
"""

import argparse
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
from monai.bundle import run

from scripts import bundle_root
from scripts.export.score_table import SCORES_FILE
from scripts.io.masks import read_mask
from scripts.io.tables import read_table

# Column: (value from the organizers' code, tolerance).
EXPECTED_SCORES = {"dsc": (92.45, 0.2), "precision": (94.83, 0.2), "atm_td": (47.67, 0.2), "atm_bd": (33.73, 1)}
SCAN_SHAPE = (512, 512, 700)


def get_aeropath_paths(data_directory: Path) -> tuple[Path, Path]:
    """Return the paths of the prediction and the reference."""
    return data_directory / "labels" / "aeropath-1-degraded.nii.gz", data_directory / "labels" / "aeropath-1.nii.gz"


def write_padded_mask(mask_path: Path, output_directory: Path) -> Path:
    """Pad a mask symmetrically to `SCAN_SHAPE`, save it in `output_directory` and return the new path."""
    mask = read_mask(mask_path)
    padding = np.subtract(SCAN_SHAPE, mask.voxels.shape)
    voxels = np.pad(mask.voxels, np.column_stack([padding // 2, padding - padding // 2]))
    nib.save(nib.Nifti1Image(voxels.view(np.uint8), mask.affine), output_directory / mask_path.name)
    return output_directory / mask_path.name


def check_scores(name: str, prediction: Path, reference: Path, output_directory: Path) -> bool:
    """Score one pair, print the metrics and return whether all match `EXPECTED_SCORES`."""
    config_file = f"{bundle_root()}/configs/score.json"
    run(config_file=config_file, prediction=str(prediction), reference=str(reference), output_dir=str(output_directory))
    (row,) = read_table(output_directory / SCORES_FILE)
    cells = [f"{column} {float(row[column]):.2f} ({expected})" for column, (expected, _) in EXPECTED_SCORES.items()]
    print(f"{name}: {', '.join(cells)}", file=sys.stderr)
    return all(
        abs(float(row[column]) - expected) <= tolerance for column, (expected, tolerance) in EXPECTED_SCORES.items()
    )


def main() -> None:
    """Score the pair on its cropped grid and on a full-size grid."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    arguments = parser.parse_args()
    output_directory = arguments.output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    prediction, reference = get_aeropath_paths(arguments.data_directory)
    all_match = check_scores("cropped", prediction, reference, output_directory)
    prediction, reference = (
        write_padded_mask(prediction, output_directory),
        write_padded_mask(reference, output_directory),
    )
    all_match &= check_scores("uncropped", prediction, reference, output_directory)
    sys.exit(0 if all_match else 1)


if __name__ == "__main__":
    main()
