"""Run a small ablation of both papers' components on simulated chests, using the bundle's configs.

    python -m benchmarks.ablation OUT [--seeds 0 1 2]

Prints the table in docs/papers.md. Completed runs are reused, so separate processes can each run one seed.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
from monai.bundle import run

from scripts import bundle_root
from scripts.export.score_table import SCORES_FILE
from scripts.io.tables import read_table
from scripts.networks.weights import OVERLAY_FILE

from .ablation_data import write_dataset

BASE_OPTIONS = {
    "network_def::widths": [16, 24, 32],
    "window_sampler::spacing_mm": 0.85,
    "patch_size": 32,
    "steps_per_epoch": 150,
    "simulated_share": 0,
    "val_share": 0,
    "val_interval": 0,
    "workers": 0,
    "loss": "@bronchiole_loss",
}
EPOCHS, TEACHER_ITERATIONS = 7, 2
BASELINE = "NaviAirway's loss, schedule, feature extractor and augmentation"
SCRATCH_VARIANTS: dict[str, dict[str, Any]] = {
    BASELINE: {},
    "Original Dice loss": {"loss": "@dice_loss"},
    "Radial distance loss": {"loss": "@radial_distance_loss"},
    "Our default loss": {"loss": "@thin_airway_loss"},
    "Same frequency for all cuboids": {"schedule": "same_frequency"},
    "No dilated convolution or attention": {"network_def::dilations": 0},
    "Recurrent layers": {"network_def::recurrent": True},
    "No augmentation": {"augment": False},
}
FINE_TUNED_VARIANTS: dict[str, dict[str, Any]] = {
    "Continued without a teacher": {"semi_supervised": False},
    "Continued with Algorithm 1": {},
    "Continued with `careful_teacher`": {"careful_teacher": True},
}
COLUMNS = ("dsc", "precision", "atm_bd", "atm_td")


def get_run_directory(output_root: Path, variant: str, seed: int) -> Path:
    """Return the output directory of one training run."""
    return output_root / re.sub(r"\W+", "-", f"{variant.lower()} {seed}")


def train_and_score(output_root: Path, variant: str, seed: int) -> None:
    """Train one variant with one seed and evaluate it on the test split, unless its scores already exist."""
    run_directory = get_run_directory(output_root, variant, seed)
    options = BASE_OPTIONS | (SCRATCH_VARIANTS | FINE_TUNED_VARIANTS)[variant]
    if (run_directory / "test" / SCORES_FILE).exists():
        return
    train_config, semi_supervised_config, evaluate_config = (
        f"{bundle_root()}/configs/{name}.json" for name in ("train", "semi_supervised", "evaluate")
    )
    options |= {
        "labelled_dir": f"{output_root}/data/labelled",
        "output_dir": str(run_directory),
        "seed": seed,
        "resume": True,
    }
    if variant in SCRATCH_VARIANTS:
        run(config_file=train_config, epochs=EPOCHS, **options)
    else:
        fine_tuning_options = {
            "weights": str(get_run_directory(output_root, BASELINE, seed) / "model.pt"),
            "seed": 100 + seed,
        }
        teacher_options = {"dataset_dir": f"{output_root}/data/unlabelled", "iterations": TEACHER_ITERATIONS}
        run(config_file=[train_config, semi_supervised_config], **options | fine_tuning_options | teacher_options)
    evaluation_options = {
        "weights": f"{run_directory}/model.pt",
        "dataset_dir": f"{output_root}/data/test",
        "output_dir": f"{run_directory}/test",
    }
    run(config_file=[train_config, evaluate_config, f"{run_directory}/{OVERLAY_FILE}"], **evaluation_options)


def format_table_row(output_root: Path, variant: str, seeds: list[int]) -> str:
    """Format a variant's table row: mean and sample standard deviation, over `seeds`, of the mean test scores."""
    tables = [read_table(get_run_directory(output_root, variant, seed) / "test" / SCORES_FILE) for seed in seeds]
    means = np.array([[[float(case[column]) for column in COLUMNS] for case in table] for table in tables]).mean(1)
    deviations = means.std(0, ddof=1) if len(seeds) > 1 else np.full(len(COLUMNS), np.nan)
    cells = [f"{mean:.1f} ± {deviation:.1f}" for mean, deviation in zip(means.mean(0), deviations, strict=True)]
    rejected_count = sum(case["status"] == "refused" for table in tables for case in table)
    return f"| {variant} | {' | '.join(cells)} | {rejected_count} |"


def main() -> None:
    """Run every variant with every seed, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    output_root, variants = arguments.output_directory.absolute(), [*SCRATCH_VARIANTS, *FINE_TUNED_VARIANTS]
    write_dataset(output_root / "data")
    for seed in arguments.seeds:
        for variant in variants:
            train_and_score(output_root, variant, seed)
    print(f"| Run | {' | '.join(COLUMNS)} | Refused |\n|{'---|' * (len(COLUMNS) + 2)}")
    print("\n".join(format_table_row(output_root, variant, arguments.seeds) for variant in variants))


if __name__ == "__main__":
    main()
