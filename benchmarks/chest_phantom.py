"""A small chest phantom with a known airway tree, and a stub network that segments it in a fraction of a second.

Only the network is replaced; every other part of the inference config runs unchanged.
"""

import os
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch

Point = tuple[float, float, float]
Capsule = tuple[Point, Point, float]  # start, end and radius, in millimeters

ROOT = Path(__file__).resolve().parents[1]
SHAPE = (220, 90, 200)  # of `create_phantom`, in voxels of 1 mm
LUMEN_HU, LUNG_HU = -1000, -700
AFFINE = np.array([[2.0, 0, 0, -97], [0, 1, 0, -31], [0, 0, 2, -412], [0, 0, 0, 1]])  # of `create_small_chest`
TRACHEA_BRANCHES: list[Capsule] = [((110, 45, 199), (110, 45, 125), 8)]
RIGHT_BRANCHES: list[Capsule] = [
    ((110, 45, 125), (160, 45, 105), 5),
    ((160, 45, 105), (180, 40, 150), 3),
    ((160, 45, 105), (195, 68, 100), 3),
    ((160, 45, 105), (185, 20, 95), 3),
]
RIGHT_LOWER_BRANCHES: list[Capsule] = [
    ((160, 45, 105), (168, 45, 60), 3.5),
    ((168, 45, 60), (190, 66, 25), 3),
    ((168, 45, 60), (160, 22, 22), 3),
]
LEFT_BRANCHES: list[Capsule] = [
    ((110, 45, 125), (58, 50, 85), 4.5),
    ((58, 50, 85), (35, 62, 145), 3),
    ((58, 50, 85), (55, 22, 135), 3),
    ((58, 50, 85), (25, 28, 45), 3),
    ((58, 50, 85), (55, 64, 22), 3),
]


def draw_capsule(start: Point, end: Point, radius: float, shape: tuple[int, ...] = SHAPE) -> np.ndarray:
    """Return a boolean mask of `shape` with the voxels within `radius` of the segment from `start` to `end`."""
    start_point, end_point = np.array(start, float), np.array(end, float)
    axis = end_point - start_point
    box_start = (np.minimum(start_point, end_point) - radius).astype(int).clip(0)
    box_stop = np.minimum((np.maximum(start_point, end_point) + radius).astype(int) + 2, shape)
    offsets = np.moveaxis(np.indices(box_stop - box_start), 0, -1) + box_start - start_point
    fractions = (offsets @ axis / max(axis @ axis, 1e-9)).clip(0, 1)
    mask = np.zeros(shape, bool)
    mask[tuple(map(slice, box_start, box_stop))] = (
        np.linalg.norm(offsets - fractions[..., None] * axis, axis=-1) <= radius
    )
    return mask


def create_phantom(tree: Sequence[Capsule]) -> np.ndarray:
    """Return int16 Hounsfield units of `SHAPE`: two box-shaped lungs, and `tree` with walls of 2.5 mm."""
    hu = np.zeros(SHAPE, np.int16)
    hu[8:88, 6:84, 6:170] = hu[132:212, 6:84, 6:170] = LUNG_HU
    for start, end, radius in tree:
        hu[draw_capsule(start, end, radius + 2.5)] = 0
    for capsule in tree:
        hu[draw_capsule(*capsule)] = LUMEN_HU
    return hu


@cache
def create_small_chest(
    *, omitted_branches: tuple[Capsule, ...] = (), extra_branches: tuple[Capsule, ...] = ()
) -> np.ndarray:
    """Return a read-only noisy phantom on the grid `AFFINE`, asymmetric along every axis.

    Args:
        omitted_branches: Capsules to remove from the default tree.
        extra_branches: Capsules to add to the default tree.
    """
    branches = [*TRACHEA_BRANCHES, *RIGHT_BRANCHES, *RIGHT_LOWER_BRANCHES, *LEFT_BRANCHES, *extra_branches]
    hu = create_phantom([branch for branch in branches if branch not in omitted_branches])
    hu = hu[::2, :, ::2] + np.random.default_rng(0).integers(-12, 12, (110, 90, 100), np.int16)
    hu.flags.writeable = False
    return hu


def save_scan(path: Path, hu: np.ndarray | None = None, affine: np.ndarray = AFFINE) -> Path:
    """Write `hu`, by default `create_small_chest()`, as NIfTI. Returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(create_small_chest() if hu is None else hu, affine), path)
    return path


class ThresholdNet(torch.nn.Module):
    """Predicts airway below -800 HU, which is the center of the first input channel's intensity window."""

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Map (B, C, x, y, z) windows to (B, 2, x, y, z) logits."""
        return torch.stack([torch.zeros_like(windows[:, 0]), -12 * windows[:, 0]], 1)


def get_fast_options(directory: Path) -> dict[str, Any]:
    """Return the config overrides that select `ThresholdNet`. Writes its empty weights file into `directory`."""
    if not (weights := directory / "empty.pt").exists():
        torch.save({}, weights)
    return {
        "network_def": {"_target_": "benchmarks.chest_phantom.ThresholdNet"},
        "weights": str(weights),
        "window_sampler::spacing_mm": 1.5,
        "inferer::window": 48,
        "inferer::overlap": 4,
        "outputs": "mask",
    }


def build_command(dataset_dir: Path, output_dir: Path, launcher: Sequence[str] = ()) -> dict[str, Any]:
    """Return the `subprocess.run` arguments for inference with `get_fast_options`.

    `launcher` holds the interpreter arguments that precede `-m monai.bundle`, such as those of `torchrun`.
    """
    options = [f"--{name}={value}" for name, value in get_fast_options(output_dir.parent).items()]
    runner_arguments = ["-m", "monai.bundle", "run", "--config_file", str(ROOT / "configs" / "inference.json")]
    path_arguments = ["--dataset_dir", dataset_dir, "--output_dir", output_dir]
    return {
        "args": [sys.executable, *launcher, *runner_arguments, *path_arguments, *options],
        "env": os.environ | {"PYTHONPATH": str(ROOT)},
        "cwd": output_dir.parent,
        "text": True,
    }
