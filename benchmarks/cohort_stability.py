"""Compare the cohort figures of real thin scans with those of their smoothed and noisy copies.

Each copy is segmented again, unless --results names a directory of results whose masks the copies share.
Exits with status 1 if a target is missed.
"""

import argparse
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes

from scripts.api import CautionWarning, Segmenter, roadmap

from .checks import Check, exit_if_missed, print_header, print_row
from .perturbed import HELD_OUT_CASES, perturb_scan

THIN_CASES = ("lidc-0002", "lidc-0004", "lidc-0314", "lungx-ct004", "tcgaluad-50-5072", *HELD_OUT_CASES)
MAX_CHANGES = {"pi10_mm": 0.03, "wall_area_percent": 0.05, "airway_artery_ratio": 0.08, "lung_volume_ml": 0.01}


def main() -> None:
    """Print each scan's figures, and their relative change in each copy."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    parser.add_argument("--cases", nargs="+", default=THIN_CASES)
    parser.add_argument("--results", type=Path)
    arguments, segmenter, checks = parser.parse_args(), Segmenter(), []
    warnings.simplefilter("ignore", CautionWarning)

    def measure_scan(case: str, hu: np.ndarray, affine: np.ndarray) -> list[float]:
        scan = nib.Nifti1Image(hu, affine)
        mask_path = arguments.results and arguments.results / case / "airway.nii.gz"
        result = roadmap(mask_path, ct=scan) if mask_path else segmenter.segment(scan)
        return [result.measurements["case"][column] or np.nan for column in MAX_CHANGES]

    print_header("Scan", "Copy", *MAX_CHANGES)
    for case in arguments.cases:
        image = nib.Nifti1Image.from_filename(arguments.data_directory / "ct" / f"{case}.nii.gz")
        hu = image.get_fdata(dtype=np.float32)
        originals = measure_scan(case, hu.astype(np.int16), image.affine)
        print_row(case, "original", *(f"{value:.4g}" for value in originals))
        for copy in ("smoothed", "noisy"):
            copy_hu = perturb_scan(hu, voxel_sizes(image.affine), copy)[0]
            changes = np.divide(measure_scan(case, copy_hu, image.affine), originals) - 1
            print_row(case, copy, *(f"{change:+.1%}" for change in changes))
            for (column, limit), change in zip(MAX_CHANGES.items(), changes, strict=True):
                checks.append(Check(f"{case}, {copy}: {column} within {limit:.0%}", abs(change) <= limit))
    exit_if_missed(checks)


if __name__ == "__main__":
    main()
