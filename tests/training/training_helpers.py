"""Labeled phantoms, config overrides that shorten training to seconds, and helpers for the training tests."""

import json
import re
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from bundle import get_config_file
from monai.bundle import ConfigParser
from phantom import LUMEN_HU, create_phantom

from scripts.handlers import PrepareScansHandler
from scripts.networks.weights import load_weights

AFFINE = np.diag([2.0, 2.0, 2.0, 1.0])
TINY_MODEL_OPTIONS = {
    "network_def::widths": [16, 16],
    "network_def::dilations": [0, 2],
    "window_sampler::spacing_mm": 2,
    "inferer::window": 48,
    "inferer::overlap": 8,
}
SHORT_RUN = {"patch_size": 16, "batch_size": 2, "workers": 0, "val_interval": 0, "epochs": 2, "steps_per_epoch": 3}
TINY_RUN = TINY_MODEL_OPTIONS | SHORT_RUN
# The options of the `trained_dir` fixture.
CONVERGING_RUN = TINY_RUN | {"epochs": 3, "steps_per_epoch": 50, "learning_rate": 0.02, "simulated_share": 0}
PHANTOM_HU = create_phantom()[::2, ::2, ::2]
PHANTOM_LABEL = (PHANTOM_HU == LUMEN_HU).astype(np.uint8)


def save_volume(voxels, path, affine=AFFINE):
    """Save `voxels` as NIfTI, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, affine), path)
    return path


def create_noisy_phantom(seed):
    """Return `PHANTOM_HU` with uniform noise of up to 20 HU."""
    return PHANTOM_HU + np.random.default_rng(seed).integers(-20, 20, PHANTOM_HU.shape, dtype=np.int16)


def write_cases(directory, case_names="abc", image_subdirectory="images", label_subdirectory="labels", suffix=""):
    """Write a noisy phantom and its label for each of `case_names`, and return `directory`."""
    for seed, name in enumerate(case_names):
        save_volume(create_noisy_phantom(seed), directory / image_subdirectory / f"{name}{suffix}.nii")
        save_volume(PHANTOM_LABEL, directory / label_subdirectory / f"{name}.nii.gz")
    return directory


def parse_configs(*config_names, **overrides):
    """Return a `ConfigParser` of the merged configs with `overrides` applied."""
    parser = ConfigParser()
    parser.read_config([get_config_file(name) for name in config_names])
    parser.update({key: str(value) if isinstance(value, Path) else value for key, value in overrides.items()})
    return parser


def prepare_patches(*config_names, **overrides):
    """Return the training dataset at epoch 1, after `PrepareScansHandler` has stored its scans."""
    parser = parse_configs("train", *config_names, **overrides)
    Path(parser.get_parsed_content("output_dir")).mkdir(exist_ok=True)
    handlers = parser.get_parsed_content("train#handlers")
    next(handler for handler in handlers if isinstance(handler, PrepareScansHandler))()
    patches = parser.get_parsed_content("train#dataset")
    patches.set_epoch(1)
    return patches


def load_inference_network(*overlays, weights):
    """Return the inference config's network with `weights` loaded."""
    parser = parse_configs("inference", *overlays)
    load_weights(network := parser.get_parsed_content("network_def"), weights, parser.get_parsed_content("context"))
    return network


def build_runner_command(*config_names, **options):
    """Return the interpreter arguments that run the configs with the bundle runner."""
    arguments = [text for key, value in options.items() for text in (f"--{key}", str(value))]
    return ["-m", "monai.bundle", "run", "--config_file", json.dumps([*map(get_config_file, config_names)]), *arguments]


def parse_losses(log):
    """Return the loss of each epoch in a training log."""
    return [float(loss) for loss in re.findall(r"loss (-?[\d.]+)", log)]


def read_run_weights(directory):
    """Return the state dict in a training run's output directory."""
    return torch.load(directory / "model.pt")
