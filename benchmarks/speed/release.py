"""The targets for one scan and for a directory on two cores, most of them relative to release 0.4.0."""

from collections.abc import Iterator
from functools import partial

from .inputs import RELEASE_COMMIT, TARGET_CASE, Inputs
from .processes import Measurement, estimate_baseline_seconds, measure_alternately
from .rows import Row
from .targets import check_overhead, measure_masks

CORE_COUNT, REPEAT_COUNT, DIRECTORY_SCAN_COUNT = 2, 5, 8
MIN_SCAN_SPEEDUP, MIN_DIRECTORY_SPEEDUP, MIN_CORE_SPEEDUP = 1.25, 1.55, 1.8
MAX_SCAN_GB, MAX_DEFAULT_OUTPUTS_SECONDS = 1.3, 4


def measure_single_scan(inputs: Inputs) -> Iterator[Row]:
    """Measure one scan's mask against the release's, and the default outputs against the mask."""
    yield Row("ATM'22 baseline, estimated", estimate_baseline_seconds(CORE_COUNT))
    scan = inputs.target_scan
    release, current, defaults = measure_alternately(
        inputs.repeat_count or REPEAT_COUNT,
        partial(measure_masks, inputs, scan, core_count=CORE_COUNT, root=inputs.release_root),
        partial(measure_masks, inputs, scan, core_count=CORE_COUNT),
        lambda: inputs.run_inference(scan, CORE_COUNT).measurement,
    )
    yield release.to_row(f"`{TARGET_CASE}` by commit `{RELEASE_COMMIT}`")
    yield _check_speedup("By this version", current, release, MIN_SCAN_SPEEDUP, MAX_SCAN_GB)
    yield check_overhead("With the default outputs", defaults, current, MAX_DEFAULT_OUTPUTS_SECONDS, "the mask")


def measure_directory(inputs: Inputs) -> Iterator[Row]:
    """Measure a directory of copies of one scan against the release."""
    measure = _prepare_directory(inputs)
    release, current = measure_alternately(
        inputs.repeat_count or REPEAT_COUNT, partial(measure, root=inputs.release_root), measure
    )
    yield release.to_row(f"A directory of {DIRECTORY_SCAN_COUNT} copies by commit `{RELEASE_COMMIT}`")
    yield _check_speedup("The directory by this version", current, release, MIN_DIRECTORY_SPEEDUP)


def measure_core_scaling(inputs: Inputs) -> Iterator[Row]:
    """Measure that directory on one core and on two."""
    measure = _prepare_directory(inputs)
    one_core, two_cores = measure_alternately(inputs.repeat_count or 1, partial(measure, core_count=1), measure)
    yield one_core.to_row(f"A directory of {DIRECTORY_SCAN_COUNT} copies on one core")
    yield _check_speedup("On two cores", two_cores, one_core, MIN_CORE_SPEEDUP)


def _prepare_directory(inputs: Inputs) -> partial[Measurement]:
    directory = inputs.copy_scan(inputs.target_scan, DIRECTORY_SCAN_COUNT)
    return partial(measure_masks, inputs, directory, DIRECTORY_SCAN_COUNT, core_count=CORE_COUNT)


def _check_speedup(
    workload: str, measurement: Measurement, reference: Measurement, min_speedup: float, max_gb: float | None = None
) -> Row:
    speedup = reference.seconds / measurement.seconds
    target = f"at least {min_speedup}x as fast" + (f", under {max_gb} GB" if max_gb else "")
    is_met = speedup >= min_speedup and (max_gb is None or measurement.peak_gb < max_gb)
    return measurement.to_row(workload, target, f"{speedup:.2f}x", is_met)
