"""The inference, planning and scoring benchmarks that have a target. Each measures a complete bundle command."""

import csv
import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .input_files import write_phantoms, write_series, write_uncropped_pair
from .inputs import TARGET_CASE, Inputs
from .processes import Measurement, call_in_subprocess, measure_alternately, measure_bundle, measure_command
from .rows import Row

REPEAT_COUNT = 3
MAX_OVERHEAD_SECONDS, MAX_REPLANNING_SECONDS, MAX_SCORING_SECONDS = 3, 1, 10
SLICE_COUNTS, SCAN_COUNTS, PHANTOM_COUNTS = (200, 2000), (3, 30), (50, 1000)
MAX_BATCH_MEMORY_RATIO = 1.1
TARGET_POINT = "LPS:-80,-140,-190"  # in the right lower lobe of `TARGET_CASE`


def measure_options(inputs: Inputs) -> Iterator[Row]:
    """Measure one scan as NIfTI, as DICOM, and with the default outputs and a target added in turn."""

    def measure_scan(**options: Any) -> Measurement:
        return measure_bundle("inference", dataset_dir=scan, output_dir=inputs.create_directory(), **options)

    scan = inputs.target_scan
    series = call_in_subprocess(write_series, scan, inputs.create_directory())
    nifti, dicom, report, defaults, planned = measure_alternately(
        inputs.repeat_count or REPEAT_COUNT,
        partial(measure_masks, inputs, scan),
        partial(measure_masks, inputs, series),
        partial(measure_scan, outputs="preview,tree,report"),
        lambda: inputs.run_inference(scan).measurement,
        partial(measure_scan, targets=TARGET_POINT),
    )
    yield nifti.to_row(f"`{TARGET_CASE}`")
    for workload, measurement, reference, reference_name in (
        ("The same as DICOM", dicom, nifti, "NIfTI"),
        ("With `preview`, `tree` and `report`", report, nifti, "the mask"),
        ("With `measurements` too: the default outputs", defaults, report, "without"),
        ("With one target too", planned, defaults, "without"),
    ):
        yield check_overhead(workload, measurement, reference, MAX_OVERHEAD_SECONDS, reference_name)


def measure_slice_scaling(inputs: Inputs) -> Iterator[Row]:
    """Check that time and memory grow at most linearly with the number of DICOM slices."""

    def measure_series(slice_count: int) -> Measurement:
        series = call_in_subprocess(write_series, inputs.target_scan, inputs.create_directory(), slice_count)
        return measure_masks(inputs, series)

    small_count, large_count = SLICE_COUNTS
    reference, ratio = measure_series(small_count), large_count / small_count
    yield reference.to_row(f"The same scan as {small_count} DICOM slices")
    yield check_scaling(f"As {large_count:,} slices", measure_series(large_count), reference, ratio, ratio)


def measure_batch_scaling(inputs: Inputs) -> Iterator[Row]:
    """Check that time grows at most linearly with the number of scans, and that memory stays constant."""

    def measure_scan_copies(count: int) -> Measurement:
        return measure_masks(inputs, inputs.copy_scan(inputs.scans["small"], count), count)

    small_count, large_count = SCAN_COUNTS
    reference, ratio = measure_scan_copies(small_count), large_count / small_count
    yield reference.to_row(f"{small_count} copies of the small scan")
    yield check_scaling(
        f"{large_count} copies", measure_scan_copies(large_count), reference, ratio, MAX_BATCH_MEMORY_RATIO
    )


def measure_phantom_batches(inputs: Inputs) -> Iterator[Row]:
    """Measure a batch that is long enough to reveal a small memory leak, or quadratic time in writing the summary."""

    def measure_phantoms(count: int) -> Measurement:
        directory = inputs.create_directory()
        command = call_in_subprocess(write_phantoms, directory, count)
        measurement = measure_command(*command["args"], env=command["env"], expected_status=1)
        _check_summary(directory / "out", segmented=count - count // 10, refused=count // 10)
        return measurement

    small_count, large_count = PHANTOM_COUNTS
    reference, ratio = measure_phantoms(small_count), large_count / small_count
    yield reference.to_row(f"{small_count} small phantoms, with a stub network")
    measurement = measure_phantoms(large_count)
    yield check_scaling(f"{large_count:,} phantoms", measurement, reference, ratio, MAX_BATCH_MEMORY_RATIO)


def measure_replanning(inputs: Inputs) -> Iterator[Row]:
    """Measure new routes and additional exports on a saved result."""
    case_directory = inputs.get_inference_run(inputs.target_scan).case_directory
    output_directory = case_directory.parent
    branches = json.loads((case_directory / "tree.json").read_bytes())["branches"]
    targets = ("LPS:{},{},{}".format(*branch["points"][-1]) for branch in reversed(branches))
    paths: dict[str, Any] = {"dataset_dir": case_directory, "output_dir": output_directory}
    startup, routes = measure_alternately(
        inputs.repeat_count or REPEAT_COUNT,
        _measure_startup,
        lambda: measure_bundle("roadmap", **paths, targets=next(targets)),
    )
    yield startup.to_row("Startup only, mostly importing MONAI")
    workload = "New routes on a saved result, by `roadmap.json`"
    yield check_overhead(workload, routes, startup, MAX_REPLANNING_SECONDS, "startup")
    rerun = measure_bundle(
        "inference", dataset_dir=inputs.target_scan, output_dir=output_directory, targets=next(targets)
    )
    yield rerun.to_row("New routes by the same inference command")
    exports = measure_bundle("roadmap", **paths, outputs="labels,stl,glb,curves")
    yield exports.to_row("Adding `labels`, `stl`, `glb`, `curves`")


def measure_aeropath_scoring(inputs: Inputs) -> Iterator[Row]:
    """Measure `score.json` on the AeroPath pair, padded to the size of a full scan."""
    prediction, reference = call_in_subprocess(write_uncropped_pair, inputs.data_directory, inputs.create_directory())
    scoring = measure_bundle("score", prediction=prediction, reference=reference, output_dir=inputs.create_directory())
    workload = "Scoring the AeroPath pair on a full-size grid"
    yield check_overhead(workload, scoring, _measure_startup(), MAX_SCORING_SECONDS, "startup")


def _measure_startup() -> Measurement:
    return measure_bundle("roadmap", run=[])


def measure_masks(inputs: Inputs, input_path: Path, scan_count: int = 1, **options: Any) -> Measurement:
    """Measure inference with `--outputs mask`. `options` go to `measure_bundle`."""
    output_directory = inputs.create_directory()
    options |= {"dataset_dir": input_path, "output_dir": output_directory, "outputs": "mask"}
    measurement = measure_bundle("inference", **options)
    _check_summary(output_directory, segmented=scan_count)
    return measurement


def _check_summary(output_directory: Path, **expected_counts: int) -> None:
    """Verify the number of cases per status, because skipped scans would make a run appear faster."""
    with (output_directory / "summary.csv").open(encoding="utf-8") as file:
        counts = Counter("kept" if row["kept"] == "yes" else row["status"] for row in csv.DictReader(file))
    if counts != Counter(expected_counts):
        raise RuntimeError(f"summary.csv has status counts {dict(counts)}, expected {expected_counts}")


def check_overhead(
    workload: str, measurement: Measurement, reference: Measurement, max_seconds: float, reference_name: str
) -> Row:
    """Compare the time with that of `reference`."""
    overhead_seconds = measurement.seconds - reference.seconds
    target = f"at most {max_seconds} s more than {reference_name}"
    return measurement.to_row(workload, target, f"{overhead_seconds:+.1f} s", overhead_seconds <= max_seconds)


def check_scaling(
    workload: str, measurement: Measurement, reference: Measurement, max_time_ratio: float, max_memory_ratio: float
) -> Row:
    """Compare with `reference`. The time ratio is the larger of the wall-clock ratio and the CPU-time ratio."""
    time_ratio = max(measurement.seconds / reference.seconds, measurement.cpu_seconds / reference.cpu_seconds)
    memory_ratio = measurement.peak_gb / reference.peak_gb
    target = f"at most {max_time_ratio:g}x the time and {max_memory_ratio:g}x the memory"
    is_met = time_ratio <= max_time_ratio and memory_ratio <= max_memory_ratio
    return measurement.to_row(workload, target, f"{time_ratio:.1f}x and {memory_ratio:.2f}x", is_met)
