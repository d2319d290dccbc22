"""Measures simulation, training and pseudo-labeling. Durations within a run come from its log lines' timestamps."""

import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .inputs import Inputs
from .processes import Measurement, call_in_subprocess, measure_bundle, measure_call
from .rows import Row

SEED = 6_000_000  # outside the range of seeds that training uses
HILUM_BOUNDS_MM = [(-10, -40, -70), (70, 40, 10)]
STEPS_PER_EPOCH, DATASET_SIZES = 8, (10, 1000)
MAX_MEMORY_RATIO, MAX_DATA_WAIT_PERCENT = 1.05, 20
# Substrings that identify lines of the training log.
EPOCH_END_TEXT, TEACHER_START_TEXT, PSEUDO_LABEL_TEXT = "of it waiting", "Iteration 1,", "The teacher labelled"


def measure_simulation(_: Inputs) -> Iterator[Row]:
    """Measure `simulate_scan` on an 80 mm cube and on a whole chest."""
    yield from call_in_subprocess(_measure_simulation_calls)


def _measure_simulation_calls() -> list[Row]:
    from scripts.simulation.scans import simulate_scan

    regions: dict[str, Any] = {"an 80 mm cube": HILUM_BOUNDS_MM, "a whole chest": None}
    return [
        measure_call(f"Simulating {name}", partial(simulate_scan, SEED, bounds_mm=bounds_mm))[0]
        for name, bounds_mm in regions.items()
    ]


def measure_step(inputs: Inputs) -> Iterator[Row]:
    """Measure the mean step time of the second epoch. The first epoch includes the workers' startup."""
    for size in inputs.scans:
        dataset_directory = inputs.create_labeled_dataset(size)
        run = _measure_training(inputs, dataset_dir=dataset_directory, epochs=2, steps_per_epoch=STEPS_PER_EPOCH)
        (first_end_time, _), (second_end_time, _) = run.find_lines(EPOCH_END_TEXT)
        yield Row(f"Training step, {size}", (second_end_time - first_end_time) / STEPS_PER_EPOCH, run.peak_gb)


def measure_pseudo_labeling(inputs: Inputs) -> Iterator[Row]:
    """Measure the time from reading a scan to storing its pseudo-label.

    One run labels both scans, so its peak memory is reported in the large scan's row.
    """
    dataset_directory = inputs.create_directory()
    for scan in inputs.scans.values():
        shutil.copy(scan, dataset_directory)
    options = {"dataset_dir": dataset_directory, "epochs": 1, "steps_per_epoch": 1}
    for workload, careful_teacher in {"Pseudo-labeling": False, "With `careful_teacher`": True}.items():
        run = _measure_training(inputs, "semi_supervised", careful_teacher=careful_teacher, **options)
        ((previous_time, _),) = run.find_lines(TEACHER_START_TEXT)
        seconds = {}
        for timestamp, line in run.find_lines(PSEUDO_LABEL_TEXT):
            case = line.partition(PSEUDO_LABEL_TEXT)[2].partition(":")[0].strip()
            seconds[case], previous_time = timestamp - previous_time, timestamp
        yield Row(f"{workload}, small", seconds["small"])
        yield Row(f"{workload}, large", seconds["large"], run.peak_gb)


def measure_epoch(inputs: Inputs) -> Iterator[Row]:
    """Check the fraction of an epoch that is spent waiting for the data loader."""
    dataset_directory = call_in_subprocess(_write_dataset, inputs.create_directory(), 3, None)
    scan_options = {"dataset_dir": dataset_directory, "simulated_share": 0}
    for source, options in {"the simulator": {}, "three whole simulated scans": scan_options}.items():
        run = _measure_training(inputs, epochs=1, **options)
        seconds, wait_percent = map(int, re.findall(r"(\d+) s, (\d+)%", run.find_lines(EPOCH_END_TEXT)[0][1])[0])
        target, is_met = f"under {MAX_DATA_WAIT_PERCENT}% waiting for patches", wait_percent < MAX_DATA_WAIT_PERCENT
        yield Row(f"An epoch on {source}", seconds, None, target, f"{wait_percent}%", is_met)


def measure_dataset_scaling(inputs: Inputs) -> Iterator[Row]:
    """Check that training memory does not grow with the number of scans."""

    def measure_dataset(scan_count: int) -> Measurement:
        directory = call_in_subprocess(_write_dataset, inputs.create_directory(), scan_count, HILUM_BOUNDS_MM)
        return _measure_training(inputs, dataset_dir=directory, simulated_share=0, epochs=2, steps_per_epoch=15)

    small_count, large_count = DATASET_SIZES
    reference = measure_dataset(small_count)
    yield reference.to_row(f"30 steps on {small_count} scans of an 80 mm cube")
    run = measure_dataset(large_count)
    memory_ratio, target = run.peak_gb / reference.peak_gb, f"at most {MAX_MEMORY_RATIO}x the memory"
    yield run.to_row(f"On {large_count:,} scans", target, f"{memory_ratio:.2f}x", memory_ratio <= MAX_MEMORY_RATIO)


def _measure_training(inputs: Inputs, *overlays: str, **options: Any) -> Measurement:
    directory = inputs.create_directory()
    measurement = measure_bundle("train", *overlays, output_dir=directory, val_interval=0, val_share=0, **options)
    shutil.rmtree(directory)  # frees the disk space of the uncompressed scan copies
    return measurement


def _write_dataset(directory: Path, scan_count: int, bounds_mm: Any) -> Path:
    """Write a labeled dataset of `scan_count` hard links to one simulated scan, and return `directory`."""
    from scripts.io.nifti_writer import save_nifti
    from scripts.simulation.scans import simulate_scan

    scan = simulate_scan(SEED, bounds_mm=bounds_mm)
    for subdirectory, voxels in (("images", scan.hu), ("labels", scan.label.astype("uint8"))):
        first_path = directory / subdirectory / "0.nii"
        first_path.parent.mkdir()
        save_nifti(voxels, scan.affine, first_path)
        for index in range(1, scan_count):
            first_path.with_name(f"{index}.nii").hardlink_to(first_path)
    return directory
