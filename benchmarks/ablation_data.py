"""Writes the ablation's simulated dataset, in the directory layout that training reads."""

from itertools import count
from pathlib import Path

import numpy as np

from scripts.io.nifti_writer import save_nifti
from scripts.simulation.scanner import Scanner
from scripts.simulation.scans import simulate_scan
from scripts.simulation.tissue import Tissues

SEEDS_BY_SPLIT = {
    "labelled": range(5_000_000, 5_000_004),
    "unlabelled": range(5_000_100, 5_000_104),
    "test": range(5_000_200, 5_000_204),
}
BOUNDS_MM = np.array([(-125, -85, -140), (120, 80, 85)])
MAX_SLICE_THICKNESS_MM = 1.5


def write_dataset(directory: Path) -> None:
    """Simulate each missing chest, with random anatomy, tissues and thin-slice scanner, into `directory`."""
    for split, seeds in SEEDS_BY_SPLIT.items():
        for seed in seeds:
            image_path, label_path = (
                directory / split / subdirectory / f"{seed}.nii" for subdirectory in ("images", "labels")
            )
            if image_path.exists():
                continue
            rng = np.random.default_rng([seed, 2])
            scanners = (Scanner.draw_random(rng) for _ in count())
            scanner = next(scanner for scanner in scanners if scanner.slice_thickness_mm <= MAX_SLICE_THICKNESS_MM)
            scan = simulate_scan(seed, tissues=Tissues.draw_random(rng), scanner=scanner, bounds_mm=BOUNDS_MM)
            # The image is written last, because its existence marks the case as complete.
            volumes = {} if split == "unlabelled" else {label_path: scan.label.astype(np.uint8)}
            for path, voxels in (volumes | {image_path: scan.hu}).items():
                path.parent.mkdir(parents=True, exist_ok=True)
                save_nifti(voxels, scan.affine, path)
