"""Accuracy of `Tracer` on tube phantoms, or its output on given masks: python -m benchmarks.tracing [MASK ...]"""

import json
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.tube_phantoms import (
    SPACINGS_MM,
    compute_errors,
    count_edges_outside,
    create_central_airways,
    create_random_phantom,
    reorient_mask,
)
from scripts.io.masks import read_mask
from scripts.tree import Tracer

RANDOM_PHANTOM_COUNT, CENTRAL_PHANTOM_COUNT = 8, 2  # at each spacing
TILT_DEG = 15  # standard deviation of the rotation about each axis


def evaluate_phantoms(spacing_mm: tuple[float, ...]) -> str:
    """Trace randomly rotated phantoms at one voxel spacing, and return their errors as a Markdown table row."""
    rng = np.random.default_rng(np.rint(np.multiply(spacing_mm, 1000)).astype(int))
    phantoms = [create_random_phantom(seed) for seed in rng.integers(1000, 1 << 30, RANDOM_PHANTOM_COUNT)]
    phantoms += [create_central_airways()] * CENTRAL_PHANTOM_COUNT
    errors = []
    for unrotated_phantom in phantoms:
        phantom = unrotated_phantom.rotate(rng.normal(0, TILT_DEG, 3))
        mask = phantom.rasterize(spacing_mm, rng.random(3))
        mask = reorient_mask(mask, rng.permutation(3), rng.choice([-1, 1], 3))
        if (phantom_errors := compute_errors(phantom, Tracer()(mask))) is not None:
            errors.append(phantom_errors)
    length_errors, diameter_errors_mm = np.abs(np.hstack(errors))
    return (
        f"| {' x '.join(map(str, spacing_mm))} | {len(errors)} of {len(phantoms)} | {len(length_errors)} "
        f"| {np.sum(length_errors > 0.05)} | {length_errors.max():.1%} "
        f"| {np.sum(diameter_errors_mm > 0.3)} | {diameter_errors_mm.max():.2f} |"
    )


def evaluate_mask(path: Path) -> str:
    """Trace a mask, with the gaps of any `airway.json` beside it, and return a Markdown table row."""
    mask, record_path = read_mask(path), path.with_name("airway.json")
    gaps = json.loads(record_path.read_text())["bridged_gaps"] if record_path.exists() else []
    start_time = time.process_time()
    tree = Tracer()(mask, gaps)
    cpu_seconds = time.process_time() - start_time
    return (
        f"| {path} | {len(tree.branches)} | {sum(branch.length_mm for branch in tree.branches):.0f} "
        f"| {count_edges_outside(tree, mask)} | {cpu_seconds:.2f} |"
    )


def main(paths: list[str]) -> None:
    """Print the table for the masks at `paths`, or for the phantoms if there are none."""
    if paths:
        print("| Mask | Branches | Length, mm | Edges outside | CPU, s |")
        print(*(evaluate_mask(Path(path)) for path in paths), sep="\n")
    else:
        print("| Spacing, mm | Exact topology | Branches | Length errors over 5% | Maximum ", end="")
        print("| Diameter errors over 0.3 mm | Maximum, mm |")
        print(*map(evaluate_phantoms, SPACINGS_MM), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
