"""The cost of the cohort tables."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from .input_files import write_phantoms
from .inputs import Inputs
from .processes import call_in_subprocess, measure_call, measure_command
from .rows import Row
from .targets import MAX_BATCH_MEMORY_RATIO, PHANTOM_COUNTS, check_scaling

RESULT_COUNTS = (10, 200)


def measure_cohort_page(inputs: Inputs) -> Iterator[Row]:
    """Measure writing `index.html` and the tables for copies of a real result, and updating them from their cache."""
    case_directory = inputs.get_inference_run(inputs.scans["small"]).case_directory
    yield from call_in_subprocess(_measure_cohort_updates, case_directory, inputs.create_directory())


def _measure_cohort_updates(case_directory: Path, directory: Path) -> list[Row]:
    from scripts.results.cohort import CohortTables

    rows = []
    for count in RESULT_COUNTS:
        for index in range(count):
            shutil.copytree(case_directory, directory / str(count) / str(index), copy_function=os.link)
        for action in ("writing", "updating"):
            tables = CohortTables(directory / str(count))
            row, errors = measure_call(f"Cohort page: {action}, {count} results", tables.update_files)
            if errors:
                raise RuntimeError("\n".join(errors))
            rows.append(row)
    return rows


def measure_cohort_scaling(inputs: Inputs) -> Iterator[Row]:
    """Measure two batches of phantoms with `measurements`, and then one of their scans again in each directory."""
    small_count, large_count = PHANTOM_COUNTS
    batches = []
    for count in PHANTOM_COUNTS:
        directory = inputs.create_directory()
        command = call_in_subprocess(write_phantoms, directory, count)
        arguments = [*command["args"], "--outputs=measurements"]
        batches.append(measure_command(*arguments, env=command["env"], expected_status=1))
        if (row_count := len((directory / "out" / "cohort.csv").read_bytes().splitlines()) - 1) != count:
            raise RuntimeError(f"cohort.csv has {row_count} rows, expected {count}")
        rerun = measure_command(*arguments, f"--dataset_dir={directory / 'scans' / '1.nii'}", env=command["env"])
        yield rerun.to_row(f"One scan again, in the directory of {count:,} results")
    yield batches[0].to_row(f"{small_count} small phantoms with `measurements`")
    ratio = large_count / small_count
    yield check_scaling(f"{large_count:,} phantoms", batches[1], batches[0], ratio, MAX_BATCH_MEMORY_RATIO)
