"""Batches that are killed, distributed or run concurrently."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from bundle import TORCHRUN_ARGUMENTS, TORCHRUN_VARIABLES, read_result, read_summary
from filelock import Timeout
from small_chest import build_command, create_small_chest, run_inference, save_scan
from workflow_helpers import get_column, list_mask_cases

from scripts.results.case_directory import CaseDirectory
from scripts.transforms import CheckQualityd


def save_scan_copies(scan_dir, count):
    first_scan = save_scan(scan_dir / "00.nii")
    return ["00", *(shutil.copy(first_scan, scan_dir / f"{number:02}.nii").stem for number in range(1, count))]


def test_case_is_locked_during_segmentation(scan_dir, output_dir, monkeypatch):
    check_quality, lock_errors = CheckQualityd.__call__, []

    def try_lock_and_check_quality(self, data):
        with ThreadPoolExecutor() as executor:
            lock_errors.append(
                executor.submit(CaseDirectory(output_dir, "a").get_lock().acquire, timeout=0).exception()
            )
        return check_quality(self, data)

    monkeypatch.setattr(CheckQualityd, "__call__", try_lock_and_check_quality)
    assert not run_inference(save_scan(scan_dir / "a.nii"), output_dir)[0] and isinstance(lock_errors[0], Timeout)


def test_killed_run_leaves_complete_results_and_rerun_finishes(scan_dir, output_dir):
    cases = save_scan_copies(scan_dir, 10)
    arguments = build_command(scan_dir, output_dir)
    arguments["args"].append("--jobs=1")  # test_batch_parallel.py kills a run that has workers
    with subprocess.Popen(**arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        # Wait until the process starts to write the third case.
        while not (output_dir / ".02.partial").exists() and not (output_dir / "02").exists():
            assert process.poll() is None
            time.sleep(0.001)
        process.kill()
    completed_cases = [case for case in cases if (output_dir / case).exists()]
    assert all(read_result(output_dir / case)[0].any() for case in completed_cases)
    assert list(read_summary(output_dir)) == cases and read_summary(output_dir)["09"]["status"] == "pending"

    errors, rows = run_inference(scan_dir, output_dir)
    assert not errors and [case for case in cases if rows[case]["kept"] == "yes"] == completed_cases
    assert list_mask_cases(output_dir) == cases


def list_listening_addresses(process_id):
    """Return the hexadecimal addresses on which a process and its children listen."""
    child_ids, links = [], set()
    with suppress(OSError):  # a process may exit at any time
        child_ids = Path(f"/proc/{process_id}/task/{process_id}/children").read_text().split()
        links = {str(path.readlink()) for path in Path(f"/proc/{process_id}/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    addresses = {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links}
    return addresses.union(*map(list_listening_addresses, child_ids))


@pytest.mark.skipif(sys.platform != "linux", reason="the listening sockets are read from /proc")
@pytest.mark.slow
def test_two_ranks_process_each_case_once_and_listen_only_on_loopback(scan_dir, output_dir):
    cases = save_scan_copies(scan_dir, 5)
    (scan_dir / "05.nii").write_text("not a scan")  # assigned to rank 1
    arguments, addresses = build_command(scan_dir, output_dir, TORCHRUN_ARGUMENTS), set()
    arguments["env"] |= TORCHRUN_VARIABLES | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(**arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        while process.returncode is None:
            addresses |= list_listening_addresses(process.pid)
            with suppress(subprocess.TimeoutExpired):
                stdout, stderr = process.communicate(timeout=0.2)
    assert addresses == {"0100007F"}  # 127.0.0.1
    assert process.returncode != 0 and stderr.count("error: 05: ") == 1
    assert [stdout.count(f"/3] {case}\n") for case in [*cases, "05"]] == [1] * 6
    assert "5 of 6 scans segmented" in stdout
    assert list_mask_cases(output_dir) == cases
    assert get_column(read_summary(output_dir), "status") == dict.fromkeys(cases, "segmented") | {"05": "refused"}


@pytest.mark.slow
def test_concurrent_runs_use_separate_directories_and_keep_all_rows(scan_dir, output_dir):
    inputs = [
        save_scan(scan_dir / f"p{number}" / "ct.nii", np.roll(create_small_chest(), number, 1)) for number in range(3)
    ]
    processes = [subprocess.Popen(**build_command(scan, output_dir)) for scan in inputs]
    assert [process.wait() for process in processes] == [0] * 3
    rows = read_summary(output_dir)
    assert list_mask_cases(output_dir) == ["ct", "ct-2", "ct-3"] and sorted(get_column(rows, "input").values()) == list(
        map(str, inputs)
    )
    assert all(read_result(output_dir / case)[2]["input"]["path"] == row["input"] for case, row in rows.items())
