"""Check the accuracy of the inference command on real scans against the project's targets.

    python -m benchmarks.real_scans DATA OUT [--parts accuracy perturbed scaled dense sliding_window] [--weights FILE]

DATA contains ct/*.nii.gz, dicom/*.tar.xz, the ATM'22 baseline's masks as peer/*.nii.gz, and WingsNet's as
wingsnet/*.nii.gz.
Exits with status 1 if a target is missed.
"""

import statistics
import tarfile
from collections.abc import Iterator, Sequence
from itertools import batched, chain
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from scipy import ndimage

from scripts.tree.anatomy import LOBES, SEGMENTS

from .checks import (
    Check,
    build_parser,
    check_minimum,
    print_header,
    print_row,
    read_branch_names,
    run_inference,
    run_parts,
)
from .extra_branches import draw_extra_branches
from .judge_mask import Centreline, judge
from .perturbed import HELD_OUT_CASES, check_perturbations
from .scaled import check_scaled_scans

RESERVED_CASES = (*HELD_OUT_CASES, "tcgaluad-17-z058", "lctsc-s2-003")
# The lobar bronchi that the CT of a difficult scan shows open (model-labelled). The first has a closed left lower lobe.
OPEN_LOBE_COUNTS = {"tcgaluad-17-z058": 4, "lctsc-s2-003": 5, "tcgaluad-50-5072-lowdose": 5}
MIN_BRANCH_COUNTS = {"lidc-0001": 80, "qin-0003": 80}
MASK_COLUMNS = ("volume_ml", "length_mm", "branches", "pieces")
COMPARISON_COLUMNS = ("dice", "peer_found", "length_ratio", "extra_ml", "extra_walled")
MIN_BASELINE_METRICS = {"dice": 0.88, "peer_found": 0.95, "extra_walled": 0.35}
MIN_WINGSNET_METRICS = {"peer_found": 0.95, "length_ratio": 1.15, "extra_walled": 0.35}
# Points in LPS mm that the CT shows inside an airway, and the tolerance in mm.
LUMEN_POINTS = {"nsclcrg-r01-001": ((8, -142, -127), 0.7), "rider-1225316081": ((74.7, 0, -173.75), 1.5)}


def check_accuracy(data_directory: Path, output_directory: Path, options: Sequence[str]) -> Iterator[Check]:
    """Segment every scan, print the metrics and yield the checks. Writes `extra_branches.png`."""
    for archive_path in (data_directory / "dicom").glob("*.tar.xz"):
        with tarfile.open(archive_path) as archive:
            archive.extractall(output_directory / "dicom", filter="data")
    nifti_results, dicom_results = output_directory / "masks", output_directory / "dicom-masks"
    run_inference(data_directory / "ct", nifti_results, *options)
    run_inference(output_directory / "dicom", dicom_results, *options)
    draw_extra_branches(data_directory, nifti_results, HELD_OUT_CASES, output_directory / "extra_branches.png")

    mask_paths = {
        path.parent.name: path
        for directory in (nifti_results, dicom_results)
        for path in sorted(directory.glob("*/airway.nii.gz"))
    }
    comparisons = {
        reference: {
            case: judge(str(data_directory / "ct" / reference_path.name), str(mask_path), str(reference_path))
            for case, mask_path in mask_paths.items()
            if (reference_path := data_directory / reference / f"{case}.nii.gz").exists()
        }
        for reference in ("peer", "wingsnet")
    }
    print_header("Scan", *MASK_COLUMNS, "Lobar bronchi", "Segmental bronchi")
    for case, mask_path in mask_paths.items():
        yield from _check_mask(case, mask_path, comparisons["wingsnet"].get(case) or _measure_mask(mask_path))
    for reference, metrics_by_case in comparisons.items():
        print_header(f"Against {reference}/", *COMPARISON_COLUMNS)
        for case, metrics in metrics_by_case.items():
            print_row(_format_case(case), *map(metrics.get, COMPARISON_COLUMNS))
    print("† used for training, without labels.")
    yield from _check_comparisons(comparisons["peer"], comparisons["wingsnet"])


def _format_case(case: str) -> str:
    return case if case in RESERVED_CASES else f"{case} †"


def _check_mask(case: str, mask_path: Path, metrics: dict) -> Iterator[Check]:
    names = read_branch_names(mask_path.parent)
    name_counts = (len(names.intersection(level)) for level in (LOBES, chain(*SEGMENTS.values())))
    print_row(_format_case(case), *map(metrics.get, MASK_COLUMNS), *name_counts)
    yield Check(f"{case}: one component under 150 ml", metrics["pieces"] == 1 and metrics["volume_ml"] < 150)
    yield Check(f"{case}: trachea and both main bronchi", names >= {"trachea", "RMB", "LMB"})
    if minimum := OPEN_LOBE_COUNTS.get(case):
        yield check_minimum(f"{case}: >= {minimum} lobar bronchi", len(names.intersection(LOBES)), minimum)
    if minimum := MIN_BRANCH_COUNTS.get(case):
        yield check_minimum(f"{case}: >= {minimum} branches", metrics["branches"], minimum)
    if case in LUMEN_POINTS:
        image, (point_mm, tolerance_mm) = nib.Nifti1Image.from_filename(mask_path), LUMEN_POINTS[case]
        lumen_mm = apply_affine(image.affine, np.argwhere(np.asarray(image.dataobj))) * (-1, -1, 1)
        yield Check(
            f"{case}: lumen at LPS {point_mm}", np.linalg.norm(lumen_mm - point_mm, axis=1).min() <= tolerance_mm
        )


def _check_comparisons(baseline: dict[str, dict], wingsnet: dict[str, dict]) -> Iterator[Check]:
    for case, metrics in baseline.items():
        yield Check(f"{case}, baseline: extra_ml < 20", metrics["extra_ml"] < 20)
        for column, minimum in MIN_BASELINE_METRICS.items():
            yield check_minimum(f"{case}, baseline: {column} >= {minimum}", metrics[column] or 0, minimum)
    median_ratio = statistics.median(metrics["length_ratio"] for metrics in baseline.values())
    yield check_minimum("baseline: median length_ratio >= 1.5", median_ratio, 1.5)
    for case in HELD_OUT_CASES:
        for column, minimum in MIN_WINGSNET_METRICS.items():
            yield check_minimum(f"{case}, WingsNet: {column} >= {minimum}", wingsnet[case][column] or 0, minimum)


def _measure_mask(path: Path) -> dict:
    """Return the `MASK_COLUMNS` of `judge`, without reading the CT."""
    image = nib.as_closest_canonical(nib.load(path))
    mask, spacing_mm = np.asarray(image.dataobj) > 0, voxel_sizes(image.affine)
    centerline, volume_ml = Centreline(mask, spacing_mm), round(float(mask.sum() * spacing_mm.prod() / 1000), 1)
    values = volume_ml, round(centerline.length), centerline.branches, ndimage.label(mask)[1]
    return dict(zip(MASK_COLUMNS, values, strict=True))


def check_against_dense(data_directory: Path, output_directory: Path, options: Sequence[str]) -> Iterator[Check]:
    """Compare the centerline length of tree-following inference with that of `dense.json`."""
    for case in HELD_OUT_CASES:
        ct_path, lengths_mm = data_directory / "ct" / f"{case}.nii.gz", {}
        for mode, overlays in (("following", []), ("dense", ["dense"])):
            run_inference(ct_path, output_directory / mode, "--outputs", "mask", *options, overlays=overlays)
            lengths_mm[mode] = judge(str(ct_path), str(output_directory / mode / case / "airway.nii.gz"))["length_mm"]
            print(f"{case}, {mode}: {lengths_mm[mode]} mm")
        target = f"{case}: tree following finds >= 98% of the dense length"
        yield check_minimum(target, lengths_mm["following"], 0.98 * lengths_mm["dense"])


def check_sliding_window(data_directory: Path, output_directory: Path, options: Sequence[str]) -> Iterator[Check]:
    """Compare the masks of `sliding_window.json` with those of the default inferer."""
    shared_options = [token for pair in batched(options, 2) if not pair[0].startswith("--inferer") for token in pair]
    for case in HELD_OUT_CASES:
        ct_path, masks = data_directory / "ct" / f"{case}.nii.gz", []
        for mode, overlays, mode_options in (
            ("following", [], options),
            ("sliding", ["sliding_window"], shared_options),
        ):
            run_inference(ct_path, output_directory / mode, "--outputs", "mask", *mode_options, overlays=overlays)
            masks.append(
                np.asarray(nib.Nifti1Image.from_filename(output_directory / mode / case / "airway.nii.gz").dataobj) > 0
            )
        dice = float(2 * (masks[0] & masks[1]).sum() / (masks[0].sum() + masks[1].sum()))
        print(f"{case}: Dice of sliding_window.json with the default: {dice:.3f}")
        yield check_minimum(f"{case}: Dice of sliding_window.json with the default >= 0.97", dice, 0.97)


if __name__ == "__main__":
    parts = {
        "accuracy": check_accuracy,
        "perturbed": check_perturbations,
        "scaled": check_scaled_scans,
        "dense": check_against_dense,
        "sliding_window": check_sliding_window,
    }
    run_parts(parts, build_parser(__doc__, parts, "data", "out").parse_args())
