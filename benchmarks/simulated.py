"""Check the accuracy on held-out simulated chests, with and without mucus plugs, against the project's targets.

    python -m benchmarks.simulated OUT [--parts chests plugs] [--weights FILE] [--precision full]

The simulated scans are cached in OUT. Exits with status 1 if a target is missed.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy.spatial import KDTree

from scripts.io.nifti_writer import save_nifti
from scripts.metrics.airway import prepare_airway
from scripts.metrics.scores import compute_scores
from scripts.simulation.anatomy import Chest, generate_chest
from scripts.simulation.disease import DISEASES, diseased
from scripts.simulation.scans import simulate_scan
from scripts.simulation.tissue import Tissues

from .checks import Check, build_parser, check_minimum, run_inference, run_parts
from .plugs import check_plugs

HEALTHY_SEEDS, DISEASED_SEEDS = range(3000, 3010), range(3010, 3020)
LUNG_DISEASES = {
    "emphysema": {"emphysema": 0.5, "lung_hu": -900},
    "ground glass": {"ground_glass": 0.5},
    "consolidation": {"consolidation": 0.3},
    "cysts": {"cysts": True, "septa": 0.15},
    "hilar mass": {"cuff_mm": 5},
}
MIN_MEAN_SCORES = {"atm_td": 96, "atm_bd": 95, "dsc": 94}
DIAMETER_BINS_MM = {"under 2 mm": (0, 2), "2-4 mm": (2, 4), "4-8 mm": (4, 8), "over 8 mm": (8, np.inf)}
MAX_BIAS_MM = 0.2


def create_subject(seed: int) -> tuple[Chest, Tissues, str]:
    """Return the anatomy, tissues and description of a simulated subject.

    Over `DISEASED_SEEDS`, each airway disease and each lung disease occurs twice, in different pairs.
    """
    chest = generate_chest(seed)
    if seed not in DISEASED_SEEDS:
        return chest, Tissues(), "healthy"
    repetition, disease_index = divmod(seed - DISEASED_SEEDS[0], len(DISEASES))
    airway_disease = list(DISEASES)[disease_index]
    lung_disease = list(LUNG_DISEASES)[(disease_index + 2 * repetition) % len(LUNG_DISEASES)]
    rng = np.random.default_rng(seed)
    points_mm, radii_mm, _ = chest.airways.sample_centerlines(3.0)
    sites_mm = points_mm[radii_mm < 0.8] if airway_disease == "honeycombing" else points_mm[abs(radii_mm - 2.5) < 1]
    diseased_chest = diseased(chest, [airway_disease], rng.choice(sites_mm), rng)
    tissues = replace(Tissues(), **LUNG_DISEASES[lung_disease])  # type: ignore[arg-type]
    return diseased_chest, tissues, f"{airway_disease}, {lung_disease}"


def compute_diameter_errors(tree: dict, chest: Chest) -> np.ndarray:
    """Return (N, 2) true diameters and errors in mm, for the branches of `tree.json` that follow a true airway."""
    points_mm, radii_mm, _ = chest.airways.sample_centerlines(0.5)
    centerline_kd_tree, rows = KDTree(points_mm), []
    for branch in tree["branches"]:
        distances_mm, nearest_indices = centerline_kd_tree.query(np.array(branch["points"]) * (-1, -1, 1))
        if branch["diameter_mm"] and np.mean(distances_mm <= np.maximum(radii_mm[nearest_indices], 1)) > 0.8:
            true_mm = 2 * np.median(radii_mm[nearest_indices])
            rows.append((true_mm, branch["diameter_mm"] - true_mm))
    return np.array(rows)


def check_chests(output_directory: Path, options: Sequence[str]) -> Iterator[Check]:
    """Segment the healthy and diseased chests, and check the mean scores and the diameter bias."""
    subjects = {seed: create_subject(seed) for seed in (*HEALTHY_SEEDS, *DISEASED_SEEDS)}
    scan_directory, label_directory = output_directory / "ct", output_directory / "labels"
    for directory in (scan_directory, label_directory):
        directory.mkdir(parents=True, exist_ok=True)
    for seed, (chest, tissues, _) in subjects.items():
        if not (label_path := label_directory / f"{seed}.nii.gz").exists():
            scan = simulate_scan(seed, chest=chest, tissues=tissues)
            save_nifti(scan.hu, scan.affine, scan_directory / f"{seed}.nii")
            save_nifti(scan.label.astype(np.uint8), scan.affine, label_path)
    run_inference(scan_directory, output_directory / "results", "--outputs", "mask,tree", *options)

    columns, scores, errors = [*MIN_MEAN_SCORES, "precision", "tr"], {}, []
    print("| Chests |", " | ".join(f"`{column}`" for column in columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for seed, (chest, _, description) in subjects.items():
        case_directory = output_directory / "results" / str(seed)
        mask_paths = case_directory / "airway.nii.gz", label_directory / f"{seed}.nii.gz"
        masks = [nib.Nifti1Image.from_filename(path) for path in mask_paths]
        prediction, reference = (prepare_airway(np.asarray(mask.dataobj), mask.affine) for mask in masks)
        metrics = compute_scores(prediction, reference, masks[0].shape)
        scores[seed] = [metrics[column] for column in columns]
        errors.append(compute_diameter_errors(json.loads((case_directory / "tree.json").read_text()), chest))
        print(f"| {seed}: {description} |", " | ".join(f"{score:.1f}" for score in scores[seed]), "|", flush=True)
    for group, seeds in (("Healthy", HEALTHY_SEEDS), ("Diseased", DISEASED_SEEDS), ("All", subjects)):
        means = np.mean([scores[seed] for seed in seeds], 0)
        print(f"| {group}, {len(seeds)} |", " | ".join(f"{mean:.1f}" for mean in means), "|")
    for (column, minimum), mean in zip(MIN_MEAN_SCORES.items(), means, strict=False):
        yield check_minimum(f"mean {column} >= {minimum}", mean, minimum)

    true_mm, errors_mm = np.vstack(errors).T
    for name, (min_mm, max_mm) in {"any": (0, np.inf), **DIAMETER_BINS_MM}.items():
        bin_errors_mm = errors_mm[(true_mm >= min_mm) & (true_mm < max_mm)]
        bias_mm, deviation_mm = bin_errors_mm.mean(), bin_errors_mm.std()
        print(
            f"diameter {name}: bias {bias_mm:+.2f} mm, deviation {deviation_mm:.2f} mm, {len(bin_errors_mm)} branches"
        )
        yield Check(f"diameter {name}: bias under {MAX_BIAS_MM} mm", abs(bias_mm) < MAX_BIAS_MM)


if __name__ == "__main__":
    parts = {"chests": check_chests, "plugs": check_plugs}
    run_parts(parts, build_parser(__doc__, parts, "out").parse_args())
