"""Runs and measures subprocesses.

The benchmark's main process must not import large libraries, because a child inherits its peak memory.
"""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .memory import sample_peak_gb
from .rows import Row

ROOT = Path(__file__).resolve().parents[2]


class Measurement(NamedTuple):
    """Resource usage and output of one command.

    Attributes:
        seconds: wall-clock time.
        peak_gb: the larger of any one process's peak resident memory and `sample_peak_gb` of all of them.
        cpu_seconds: user plus system time.
        output_lines: (seconds since the start, text) of each line on stdout or stderr.
    """

    seconds: float
    peak_gb: float
    cpu_seconds: float
    output_lines: list[tuple[float, str]]

    def to_row(self, workload: str, target: str = "", value: str = "", is_met: bool = True) -> Row:
        """Return a `Row` with this measurement's time and memory."""
        return Row(workload, self.seconds, self.peak_gb, target, value, is_met)

    def find_lines(self, text: str) -> list[tuple[float, str]]:
        """Return the `output_lines` that contain `text`."""
        return [(timestamp, line) for timestamp, line in self.output_lines if text in line]


def measure_command(
    *arguments: object,
    env: Mapping[str, str] = os.environ,
    expected_status: int = 0,
    core_count: int | None = None,
    root: Path = ROOT,
) -> Measurement:
    """Run a command in the checkout `root`, with its CPU affinity set to `core_count` cores if given.

    Raises:
        RuntimeError: if the exit status is not `expected_status`, or fewer than `core_count` cores are available.
    """
    command, set_affinity, stop_event = list(map(str, arguments)), None, threading.Event()
    if core_count:
        if len(cores := sorted(os.sched_getaffinity(0))) < core_count:
            raise RuntimeError(f"core_count is {core_count}, but only {len(cores)} cores are available")
        set_affinity = partial(os.sched_setaffinity, 0, cores[:core_count])
    start_time = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=root, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, preexec_fn=set_affinity
    )
    with process, ThreadPoolExecutor(1) as executor:
        sampled_peak_gb = executor.submit(sample_peak_gb, process.pid, stop_event)
        try:
            lines = [(time.perf_counter() - start_time, line.decode(errors="replace")) for line in process.stdout or ()]
        finally:
            stop_event.set()
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    if (status := os.waitstatus_to_exitcode(wait_status)) != expected_status:
        output_tail = "".join(line for _, line in lines[-20:])
        raise RuntimeError(f"{' '.join(command)} exited with status {status}, not {expected_status}:\n{output_tail}")
    peak_gb = max(get_peak_gb(usage), sampled_peak_gb.result())
    return Measurement(seconds, peak_gb, usage.ru_utime + usage.ru_stime, lines)


def measure_bundle(
    *config_names: str, core_count: int | None = None, root: Path = ROOT, **options: object
) -> Measurement:
    """Call `measure_command` on `python -m monai.bundle run` with the named configs and `options` as overrides."""
    options["config_file"] = [f"configs/{name}.json" for name in config_names]
    arguments = [argument for name, value in options.items() for argument in (f"--{name}", value)]
    return measure_command(sys.executable, "-m", "monai.bundle", "run", *arguments, core_count=core_count, root=root)


def measure_alternately(repeat_count: int, *functions: Callable[[], Measurement]) -> list[Measurement]:
    """Return the median time and the maximum peak memory of each of `functions`, and print each round to stderr.

    They are called in turn, so that a temporary slowdown of the machine affects all of them equally.
    """
    rounds = []
    for index in range(repeat_count):
        rounds.append([function() for function in functions])
        figures = ", ".join(f"{item.seconds:.1f} s and {item.peak_gb:.2f} GB" for item in rounds[-1])
        print(f"Round {index + 1} of {repeat_count}: {figures}", file=sys.stderr)
    return [
        items[0]._replace(
            seconds=statistics.median(item.seconds for item in items), peak_gb=max(item.peak_gb for item in items)
        )
        for items in zip(*rounds, strict=True)
    ]


def estimate_baseline_seconds(core_count: int) -> float:
    """Estimate the ATM'22 baseline's time for `nsclcrg-r01-001` on `core_count` cores of this machine."""
    measurement = measure_command(sys.executable, "benchmarks/peer_seconds.py", core_count=core_count)
    return float(measurement.output_lines[-1][1])


def call_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, computed in a newly spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_call[T](workload: str, function: Callable[..., T], *arguments: Any) -> tuple[Row, T]:
    """Time `function(*arguments)`, and return its row and its result.

    The row has the current process's peak memory so far, so use this within `call_in_subprocess`.
    """
    start_time = time.perf_counter()
    result = function(*arguments)
    seconds = time.perf_counter() - start_time
    return Row(workload, seconds, get_peak_gb(resource.getrusage(resource.RUSAGE_SELF))), result


def get_peak_gb(usage: resource.struct_rusage) -> float:
    """Return `ru_maxrss` in GB. macOS reports it in bytes, and Linux in KiB."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
