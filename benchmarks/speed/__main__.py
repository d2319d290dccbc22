"""Measure the time and peak memory of every interface, and print Markdown tables.

    python -m benchmarks.speed DATA OUT [--parts ...] [--repeats N]

Run it on an idle machine, with 4 GB free in OUT. Exits with status 1 if a target is missed or a part fails.
The parts of the "Long runs" table run only when named in --parts.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from . import cohort, interfaces, release, server, targets, training, viewer
from .inputs import Inputs
from .rows import Row, format_heading

Part = Callable[[Inputs], Iterator[Row]]
TARGETS, INTERFACES, LONG_RUNS = "Targets", "Interfaces", "Long runs"
TABLES: dict[str, dict[str, Part]] = {
    TARGETS: {
        "scan": release.measure_single_scan,
        "folder": release.measure_directory,
        "cores": release.measure_core_scaling,
        "options": targets.measure_options,
        "voxels": targets.measure_slice_scaling,
        "batch": targets.measure_batch_scaling,
        "replanning": targets.measure_replanning,
        "aeropath": targets.measure_aeropath_scoring,
    },
    INTERFACES: {
        "runner": interfaces.measure_runner,
        "cli": interfaces.measure_cli,
        "api": interfaces.measure_api,
        "sliding_window": interfaces.measure_sliding_window,
        "lesion": interfaces.measure_lesion_planning,
        "viewer": viewer.measure_viewer,
        "cohort_page": cohort.measure_cohort_page,
        "server": server.measure_server,
        "roadmap": interfaces.measure_roadmap,
        "score": interfaces.measure_scoring,
        "evaluate": interfaces.measure_evaluation,
        "simulation": training.measure_simulation,
        "step": training.measure_step,
        "teacher": training.measure_pseudo_labeling,
    },
    LONG_RUNS: {
        "phantoms": targets.measure_phantom_batches,
        "cohort": cohort.measure_cohort_scaling,
        "epoch": training.measure_epoch,
        "dataset": training.measure_dataset_scaling,
    },
}


def print_table(title: str, parts: dict[str, Part], inputs: Inputs) -> list[str]:
    """Run `parts`, printing each row as it is measured. A part that raises does not stop the others.

    Returns:
        A message for each missed target and each failed part.
    """
    failures, has_targets = [], title != INTERFACES
    print(format_heading(title, has_targets), flush=True)
    for name, part in parts.items():
        try:
            for row in part(inputs):
                print(row.format_markdown(has_targets), flush=True)
                if not row.is_met:
                    failures.append(f"missed: {row.workload}: {row.target}")
        except Exception:
            traceback.print_exc()
            failures.append(f"failed: part {name}")
    return failures


def main() -> None:
    """Run the selected parts in a temporary directory under OUT."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    part_names = [name for parts in TABLES.values() for name in parts]
    parser.add_argument("--parts", nargs="+", choices=part_names, default=[*TABLES[TARGETS], *TABLES[INTERFACES]])
    parser.add_argument("--repeats", type=int, metavar="N", help="the runs of each median; default: the part's own")
    arguments, failures, start_time = parser.parse_args(), [], time.perf_counter()
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error(f"--repeats: must be at least 1, not {arguments.repeats}")
    for variable in ("OMP_NUM_THREADS", "PYTHONDONTWRITEBYTECODE"):  # the commands must run with their defaults
        os.environ.pop(variable, None)
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.output_directory) as directory:
        inputs = Inputs(arguments.data_directory.absolute(), Path(directory).absolute(), arguments.repeats)
        for title, parts in TABLES.items():
            if selected_parts := {name: part for name, part in parts.items() if name in arguments.parts}:
                failures += print_table(title, selected_parts, inputs)
    print(f"\nTotal time: {time.perf_counter() - start_time:.0f} s.", file=sys.stderr)
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
