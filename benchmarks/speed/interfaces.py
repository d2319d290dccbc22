"""Measures the commands and the Python API on the small and the large input."""

import sys
from collections.abc import Iterator
from pathlib import Path

from .inputs import NODULE_LPS_MM, Inputs
from .processes import call_in_subprocess, measure_bundle, measure_call, measure_command
from .rows import Row


def measure_runner(inputs: Inputs) -> Iterator[Row]:
    """Measure `inference.json` under the bundle runner."""
    for size, scan in inputs.scans.items():
        yield inputs.get_inference_run(scan).measurement.to_row(f"Bundle runner, {size}")


def measure_cli(inputs: Inputs) -> Iterator[Row]:
    """Measure `airway-ct segment` through `python -m scripts`, which has the same entry point."""
    for size, scan in inputs.scans.items():
        measurement = measure_command(sys.executable, "-m", "scripts", "segment", scan, "-o", inputs.create_directory())
        yield measurement.to_row(f"`airway-ct segment`, {size}")


def measure_api(inputs: Inputs) -> Iterator[Row]:
    """Measure the construction of a `Segmenter` and its `segment` calls, and the measurements of their results."""
    yield from call_in_subprocess(_measure_api_calls, inputs.scans)


def _measure_api_calls(scans: dict[str, Path]) -> list[Row]:
    import scripts

    # The lambda defers the attribute access, so that the lazy import of the API is timed too.
    startup_row, segmenter = measure_call("Python: import and `Segmenter()`", lambda: scripts.Segmenter())
    rows = [startup_row]
    for size, scan in scans.items():
        row, result = measure_call(f"Python: `segment`, {size}", segmenter.segment, scan)
        rows += row, measure_call(f"Python: `measurements`, {size}", getattr, result, "measurements")[0]
    return rows


def measure_sliding_window(inputs: Inputs) -> Iterator[Row]:
    """Measure `sliding_window.json` with `--outputs mask`."""
    for size, scan in inputs.scans.items():
        measurement = measure_bundle(
            "inference", "sliding_window", dataset_dir=scan, output_dir=inputs.create_directory(), outputs="mask"
        )
        yield measurement.to_row(f"`sliding_window.json`, {size}")


def measure_lesion_planning(inputs: Inputs) -> Iterator[Row]:
    """Measure `roadmap.json` on a saved result, with a point in a nodule as its target."""
    for size, scan in inputs.scans.items():
        case_directory, target = inputs.copy_result(scan), "LPS:{},{},{}".format(*NODULE_LPS_MM)
        measurement = measure_bundle(
            "roadmap", dataset_dir=case_directory, output_dir=case_directory.parent, targets=target
        )
        yield measurement.to_row(f"Planning to a nodule, {size}")


def measure_evaluation(inputs: Inputs) -> Iterator[Row]:
    """Measure `evaluate.json` with the baseline's masks as labels."""
    for size in inputs.scans:
        measurement = measure_bundle(
            "train", "evaluate", dataset_dir=inputs.create_labeled_dataset(size), output_dir=inputs.create_directory()
        )
        yield measurement.to_row(f"`evaluate.json`, {size}")


def measure_roadmap(inputs: Inputs) -> Iterator[Row]:
    """Measure `roadmap.json` on the baseline's masks."""
    for size, mask in inputs.baseline_masks.items():
        measurement = measure_bundle("roadmap", dataset_dir=mask, output_dir=inputs.create_directory())
        yield measurement.to_row(f"`roadmap.json`, {size}")


def measure_scoring(inputs: Inputs) -> Iterator[Row]:
    """Measure `score.json` with the baseline's masks as references."""
    for size, reference in inputs.baseline_masks.items():
        prediction, directory = inputs.get_inference_run(inputs.scans[size]).mask_path, inputs.create_directory()
        measurement = measure_bundle("score", prediction=prediction, reference=reference, output_dir=directory)
        yield measurement.to_row(f"`score.json`, {size}")
