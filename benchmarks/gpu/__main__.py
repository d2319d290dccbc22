"""Run inference and each kind of training on a GPU, check their results, and print one Markdown table.

    python -m benchmarks.gpu OUT [--scan SCAN] [--device cpu] [--parts ...]

Each part writes its log into OUT. Exits with status 1 if any row fails. With `--device cpu` the workloads are small
and the time targets do not apply.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from ..checks import print_header, print_row
from . import inference, training
from .inputs import Inputs, Outcome
from .worker import TIMEOUT_SECONDS, Check, get_gpu_name, run_check

PARTS: dict[str, Check] = {
    "inference": inference.check_tree_following,
    "warm": inference.check_warm_inference,
    "sliding_window": inference.check_sliding_window,
    "training": training.check_training,
    "teacher_student": training.check_teacher_student,
    "naviairway": partial(training.check_paper_overlay, overlay="naviairway"),
    "wang": partial(training.check_paper_overlay, overlay="wang"),
    "torchrun_1": partial(training.check_torchrun, process_count=1),
    "torchrun_2": partial(training.check_torchrun, process_count=2),
    "replay_buffer": training.check_replay_buffer,
}


def run_parts(parts: dict[str, Check], device: str, scan: Path | None, log_directory: Path) -> list[str]:
    """Run `parts` in a worker process and print their rows. Returns the names of the parts that failed.

    The worker is replaced after an error, because a CUDA error can leave its context unusable.

    Raises:
        SystemExit: if `device` is "cuda" and no GPU is usable.
    """
    create_worker = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    worker, failed_names = create_worker(), []
    if (device_name := worker.submit(get_gpu_name).result() if device == "cuda" else "CPU") is None:
        raise SystemExit(f"error: PyTorch {torch.__version__} finds no usable GPU; --device cpu runs the CPU form")
    print(f"{device_name}, PyTorch {torch.__version__}, {torch.get_num_threads()} CPU threads\n")
    print_header("Work", "Result", "Status", "Seconds")
    log_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        for name, check in parts.items():
            start_time, log_path = time.perf_counter(), log_directory / f"{name}.log"
            inputs = Inputs(device, scan, Path(directory), Path(directory, name), log_path)
            try:
                outcomes, error = worker.submit(run_check, check, inputs).result()
            except BrokenExecutor:
                outcomes, error = [], f"the process crashed or exceeded {TIMEOUT_SECONDS} s"
            if error:
                outcomes.append(Outcome(name, f"{error} (see {log_path})", is_met=False))
                worker.shutdown()
                worker = create_worker()
            for outcome in outcomes:
                seconds = f"{time.perf_counter() - start_time:.0f}" if outcome is outcomes[-1] else ""
                print_row(outcome.workload, outcome.result, "passed" if outcome.is_met else "**failed**", seconds)
            if not all(outcome.is_met for outcome in outcomes):
                failed_names.append(name)
        worker.shutdown()
    return failed_names


def main(argv: Sequence[str] | None = None) -> None:
    """Run the selected parts."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log_directory", type=Path, metavar="OUT")
    parser.add_argument("--scan", type=Path, help="the scan of the part `warm`; default: a simulated chest")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    arguments, start_time = parser.parse_args(argv), time.perf_counter()
    if arguments.scan and not arguments.scan.exists():
        parser.error(f"--scan: {arguments.scan} does not exist")
    parts = {name: PARTS[name] for name in arguments.parts}
    failed_names = run_parts(parts, arguments.device, arguments.scan, arguments.log_directory)
    print(f"\nTotal time: {time.perf_counter() - start_time:.0f} s.")
    if failed_names:
        raise SystemExit(f"failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
