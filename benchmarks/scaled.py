"""Adult scans with their voxel spacing scaled down, as stand-ins for children."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import nibabel as nib
import numpy as np

from scripts.tree.anatomy import BRONCHUS_NAMES, CENTRAL_BRONCHI

from .checks import Check, print_header, print_row, read_branch_names, run_inference
from .perturbed import HELD_OUT_CASES

SCALES = (0.35, 0.55)


def check_scaled_scans(data_directory: Path, output_directory: Path, options: Sequence[str]) -> Iterator[Check]:
    """Check that each held-out scan keeps its lobar and segmental names at `SCALES`, and gains no caution."""
    scan_directory, result_directory = output_directory / "scaled", output_directory / "scaled-masks"
    scan_directory.mkdir(parents=True, exist_ok=True)
    for case in HELD_OUT_CASES:
        image = nib.Nifti1Image.from_filename(data_directory / "ct" / f"{case}.nii.gz")
        hu = np.asarray(image.dataobj).astype(np.int16)
        for scale in (1, *SCALES):
            affine = np.diag([scale, scale, scale, 1]) @ image.affine
            nib.save(nib.Nifti1Image(hu, affine), scan_directory / f"{case}-{100 * scale:.0f}.nii")
    run_inference(scan_directory, result_directory, "--outputs", "mask,tree", *options)

    print_header("Scan", "Scale", "Lobar and segmental names", "Changed names", "New cautions")
    for case in HELD_OUT_CASES:
        expected_names, expected_cautions = _read_findings(result_directory / f"{case}-100")
        for scale in SCALES:
            names, cautions = _read_findings(result_directory / f"{case}-{100 * scale:.0f}")
            changed_names, new_cautions = sorted(names ^ expected_names), sorted(cautions - expected_cautions)
            print_row(case, scale, len(names), ", ".join(changed_names), ", ".join(new_cautions))
            yield Check(f"{case}, scale {scale}: same names", not changed_names)
            yield Check(f"{case}, scale {scale}: no new caution", not new_cautions)


def _read_findings(case_directory: Path) -> tuple[set[str], set[str]]:
    """Return a result's lobar and segmental names, and the kinds of its cautions."""
    cautions = json.loads((case_directory / "airway.json").read_text())["cautions"]
    return read_branch_names(case_directory) & set(BRONCHUS_NAMES).difference(CENTRAL_BRONCHI), {
        caution["kind"] for caution in cautions
    }
