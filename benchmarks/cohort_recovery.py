"""Kill a batch of small phantoms, rerun it, and check its cohort tables and that its cost per case does not grow.

Needs Linux's `ps`. Exits with status 1 if a target is missed.
"""

import argparse
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from scripts.io.tables import read_table

from .checks import Check, exit_if_missed, print_header, print_row
from .speed.input_files import write_phantoms

KILL_FRACTION, POLL_SECONDS = 0.2, 0.2
MAX_MEMORY_RATIO, MAX_TIME_RATIO = 1.1, 1.25  # of the rerun's last third to its first third


def sample_batch(command: dict[str, Any], output_dir: Path, kill_count: float) -> Iterator[tuple[int, float, float]]:
    """Run the batch, and yield its result count, and the resident GB and CPU seconds of all its processes.

    The main process is killed once there are `kill_count` results.
    """
    streams: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(**command, **streams, start_new_session=True) as process:
        while process.poll() is None:
            if (result_count := len(list(output_dir.glob("[0-9]*")))) >= kill_count:
                process.kill()
            fields = subprocess.run(["ps", "-o", "rss=,times=", "-s", str(process.pid)], stdout=subprocess.PIPE).stdout
            resident_kib, cpu_seconds = np.array(fields.split(), float).reshape(-1, 2).sum(0)
            yield result_count, resident_kib * 1024 / 1e9, cpu_seconds
            time.sleep(POLL_SECONDS)


def check_tables(output_dir: Path, scan_count: int, valid_count: int) -> Iterator[Check]:
    """Check that each table has every case once. All valid phantoms are the same scan, so their figures are equal."""
    cases = read_table(output_dir / "cohort.csv")
    yield Check("one row for each case", sorted(int(row["case"]) for row in cases) == list(range(scan_count)))
    measured = [row for row in cases if row["airway_count"]]
    figures = {tuple((row | {"case": "", "input": ""}).values()) for row in measured}
    yield Check("equal figures for all valid phantoms", len(measured) == valid_count and len(figures) == 1)
    branch_counts = Counter(row["case"] for row in read_table(output_dir / "cohort_branches.csv"))
    yield Check("one row for each branch", branch_counts == {row["case"]: int(row["airway_count"]) for row in measured})
    yield Check("every case in the index", (output_dir / "index.html").read_text().count('scope="row"') == scan_count)


def main() -> None:
    """Print the peak memory and the CPU time per result in each third of the rerun."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=1000, help="the number of phantoms; a multiple of 10")
    scan_count = parser.parse_args().count
    valid_count = scan_count - scan_count // 10
    with tempfile.TemporaryDirectory() as directory:
        command, output_dir = write_phantoms(Path(directory), scan_count), Path(directory, "out")
        command["args"].append("--outputs=measurements")
        *_, (killed_count, _, _) = sample_batch(command, output_dir, KILL_FRACTION * scan_count)
        counts, resident_gb, cpu_seconds = np.array(list(sample_batch(command, output_dir, np.inf))).T
        checks = list(check_tables(output_dir, scan_count, valid_count))
    print_header("Results", "Peak resident GB, summed", "CPU seconds per result")
    rows = []
    for third in np.array_split(np.flatnonzero((counts > killed_count + 2) & (counts < valid_count - 2)), 3):
        rows.append((resident_gb[third].max(), np.ptp(cpu_seconds[third]) / np.ptp(counts[third])))
        print_row(f"{counts[third[0]]:.0f} to {counts[third[-1]]:.0f}", *(f"{value:.2f}" for value in rows[-1]))
    memory_ratio, time_ratio = np.divide(rows[-1], rows[0])
    checks.append(Check(f"at most {MAX_MEMORY_RATIO}x the memory", memory_ratio <= MAX_MEMORY_RATIO))
    checks.append(Check(f"at most {MAX_TIME_RATIO}x the time per result", time_ratio <= MAX_TIME_RATIO))
    exit_if_missed(checks)


if __name__ == "__main__":
    main()
