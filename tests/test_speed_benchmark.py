"""Reporting of the speed benchmark. These tests measure no timings."""

import sys
from functools import partial

import pytest

pytest.importorskip("resource")

from benchmarks.speed.__main__ import TARGETS, print_table
from benchmarks.speed.processes import call_in_subprocess, measure_command
from benchmarks.speed.rows import Row


def test_table_reports_failed_part_and_missed_target_and_keeps_all_rows(capsys):
    def run_failing_command(_):
        yield Row("met_row", 0.5, 1, "under 1 s", "0.5 s", is_met=True)
        # Concatenated, so that only the command's output contains the message, and the command line does not.
        measure_command(sys.executable, "-c", "raise SystemExit('error ' + 'message')")

    def miss_target(_):
        yield Row("missed_row", 2, None, "under 1 s", "2 s", is_met=False)

    failures = print_table(TARGETS, {"failing": run_failing_command, "slow": miss_target}, None)
    stdout, stderr = capsys.readouterr()
    assert failures == ["failed: part failing", "missed: missed_row: under 1 s"]
    assert "error message" in stderr
    assert stdout.splitlines()[-2:] == [
        "| met_row | 0.50 | 1.00 | under 1 s | 0.5 s: met |",
        "| missed_row | 2.0 |  | under 1 s | 2 s: **missed** |",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="CPU affinity and /proc")
def test_command_runs_on_one_core_and_peak_memory_counts_shared_pages_once():
    code = """
import os, time
shared = b"a" * 100_000_000
is_parent = os.fork()
private = b"b" * 100_000_000
os.write(1, b"%d\\n" % len(os.sched_getaffinity(0)))
time.sleep(1)
if is_parent:
    os.wait()
"""
    # A process inherits its parent's peak memory, so a small process must do the measuring.
    measurement = call_in_subprocess(partial(measure_command, core_count=1), sys.executable, "-c", code)
    assert [line for _, line in measurement.output_lines] == ["1\n", "1\n"]
    assert measurement.peak_gb == pytest.approx(0.31, abs=0.02)
