"""Checks of inference: the masks against the CPU's, and the warm time."""

import statistics
import timeit
from collections.abc import Iterator
from itertools import count

import nibabel as nib
import numpy as np

from scripts import Segmenter
from scripts.constants import MASK_FILE
from scripts.io.scan import read_scan

from .inputs import Inputs, Outcome, segment_to_array

MAX_ARRAY_SECONDS, MAX_FILE_SECONDS, REPEAT_COUNT = 1, 3, 5  # the targets are for an H100
MIN_DEVICE_DICE, MIN_INFERER_DICE, MIN_LABEL_DICE = 0.99, 0.97, 0.85


def check_tree_following(inputs: Inputs) -> Iterator[Outcome]:
    """Run `inference.json`, and compare its mask with the CPU's and with the simulator's label."""
    scan, label = inputs.get_simulated_case()
    mask, label_image = _run_inference(inputs), nib.Nifti1Image.from_filename(label)
    yield _check_dice("`inference.json`", mask, "the label", np.asarray(label_image.dataobj), MIN_LABEL_DICE)
    yield _check_dice("`inference.json`", mask, "the CPU's mask", inputs.get_cpu_mask(scan), MIN_DEVICE_DICE)


def check_sliding_window(inputs: Inputs) -> Iterator[Outcome]:
    """Run `sliding_window.json`, and compare its mask with that of tree following on the CPU."""
    mask, cpu_mask = _run_inference(inputs, "sliding_window"), inputs.get_cpu_mask(inputs.get_simulated_case()[0])
    yield _check_dice("`sliding_window.json`", mask, "the CPU's default mask", cpu_mask, MIN_INFERER_DICE)


def check_warm_inference(inputs: Inputs) -> Iterator[Outcome]:
    """Time a warm `Segmenter` from array to mask and from file to file, and compare its mask with the CPU's."""
    path = inputs.scan or inputs.get_simulated_case(is_whole=inputs.is_gpu)[0]
    segmenter, run_indices = Segmenter(device=inputs.device), count()
    mask = segment_to_array(segmenter, path)  # also warms up the device
    yield _check_dice(f"`Segmenter` on {path.name}", mask, "the CPU's mask", inputs.get_cpu_mask(path), MIN_DEVICE_DICE)
    scan = read_scan(path)
    image = nib.Nifti1Image(scan.hu, scan.affine)

    def segment_file() -> None:
        segmenter.segment(path, tree=False).save(inputs.output_directory / str(next(run_indices)), outputs=["mask"])

    for workload, function, max_seconds in (
        ("Warm, array to mask", lambda: segment_to_array(segmenter, image), MAX_ARRAY_SECONDS),
        ("Warm, file to file", segment_file, MAX_FILE_SECONDS),
    ):
        seconds = statistics.median(timeit.repeat(function, number=1, repeat=REPEAT_COUNT if inputs.is_gpu else 1))
        is_met = seconds <= max_seconds or not inputs.is_gpu
        yield Outcome(workload, f"{seconds:.2f} s (at most {max_seconds} on a GPU)", is_met)


def _run_inference(inputs: Inputs, *overlays: str) -> np.ndarray:
    inputs.run_bundle("inference", *overlays, dataset_dir=inputs.get_simulated_case()[0], outputs="mask")
    (path,) = inputs.output_directory.glob(f"*/{MASK_FILE}")
    return np.asarray(nib.Nifti1Image.from_filename(path).dataobj)


def _check_dice(workload: str, mask: np.ndarray, reference_name: str, reference: np.ndarray, minimum: float) -> Outcome:
    dice = 2 * np.count_nonzero(mask & reference) / (np.count_nonzero(mask) + np.count_nonzero(reference))
    return Outcome(workload, f"Dice {dice:.4f} with {reference_name} (at least {minimum})", bool(dice >= minimum))
