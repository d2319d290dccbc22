"""Batches whose cases run in worker processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from bundle import run_bundle
from scan_files import build_phantom_slices, write_dicom
from small_chest import build_command, create_small_chest, run_inference, save_scan
from threadpoolctl import ThreadpoolController, threadpool_limits
from worker_stages import get_probe_options, read_probes, wait_until
from workflow_helpers import get_column, list_mask_cases, read_files, run_roadmap, save_mask

from scripts.utils import resources
from scripts.workflows import scheduler
from scripts.workflows.memory_estimate import estimate_case_gb

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the tests use fork, signals and /proc"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]
CPU = torch.device("cpu")


def time_task(index):
    start_time = time.monotonic()
    time.sleep(0.03)
    return start_time, time.monotonic(), os.getpid()


def run_timed_tasks(estimates_gb, **options):
    outcomes = scheduler.Scheduler(**options).run_tasks(time_task, len(estimates_gb), estimates_gb.__getitem__, CPU)
    return [outcome.result for outcome in sorted(outcomes)]


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_killed_worker_fails_only_its_case(scan_dir, output_dir, tmp_path, capsys):
    for name in ("killed", "paired_a", "paired_b"):
        save_scan(scan_dir / f"{name}.nii")
    errors, rows = run_inference(scan_dir, output_dir, jobs=2, memory_gb=10, **get_probe_options(tmp_path))
    assert list(get_column(rows, "status").values()) == ["failed", "segmented", "segmented"]
    assert len(errors) == 1 and "killed.nii" in errors[0] and "signal 9" in errors[0]
    assert list_mask_cases(output_dir) == ["paired_a", "paired_b"] and not multiprocessing.active_children()
    output = capsys.readouterr().out
    assert all(f"/3] {name}\n  probing {name}\n" in output for name in ("paired_a", "paired_b"))


def test_tasks_that_exceed_memory_budget_together_run_in_turn():
    first, large, last = run_timed_tasks([1, 20, 1], jobs=3, memory_gb=10, owns_process=False)
    assert first[1] < large[0] and large[1] < last[0]


@pytest.mark.parametrize("owns_process", [False, True])
def test_default_uses_workers_only_in_command(owns_process, monkeypatch):
    monkeypatch.setattr(scheduler, "count_usable_cores", lambda: 1024)
    results = run_timed_tasks([1, 1], jobs=None, memory_gb=10, owns_process=owns_process)
    assert len({process_id for *_, process_id in results} - {os.getpid()}) == 2 * owns_process


@pytest.mark.parametrize("jobs", [1, 2])
def test_blas_has_one_thread_only_during_tasks(jobs):
    def get_thread_counts(index):
        return {pool["num_threads"] for pool in ThreadpoolController().select(threading_layer="pthreads").info()}

    with threadpool_limits(2, "blas"):
        outcomes = scheduler.Scheduler(jobs, 10, owns_process=False).run_tasks(get_thread_counts, 2, lambda _: 1, CPU)
        assert [outcome.result for outcome in outcomes] == [{1}, {1}] and get_thread_counts(0) == {2}


def test_unpicklable_task_runs_in_main_process(monkeypatch):
    monkeypatch.setattr(scheduler, "get_start_method", lambda device: "spawn")
    outcomes = scheduler.Scheduler(2, 10, owns_process=True).run_tasks(lambda index: -index, 3, float, CPU)
    assert [outcome.result for outcome in outcomes] == [0, -1, -2]


@pytest.mark.parametrize(
    ("slot_count", "core_count", "expected"), [(2, 2, [1, 1, 1, 1]), (2, 2, [1, 1, 2]), (4, 8, [2, 2, 2, 2, 4, 4])]
)
def test_last_tasks_use_idle_cores(slot_count, core_count, expected):
    indices = range(len(expected))
    assert [scheduler.count_threads(index, len(expected), slot_count, core_count) for index in indices] == expected


@pytest.mark.parametrize(
    "files",
    [
        {"self/cgroup": "0::/job/step", "job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}
        | {"job/memory.max": "3000000000", "job/step/memory.max": "max"},
        {"self/cgroup": "2:memory:/docker/a\n1:cpu,cpuacct:/docker/a", "memory/memory.limit_in_bytes": "3000000000"}
        | {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"},
    ],
)
def test_cgroup_limits_cap_cores_and_memory(files, tmp_path, monkeypatch):
    for name, text in (files | {"meminfo": "MemAvailable:   8000000 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert (resources.count_usable_cores(), resources.read_available_bytes()) == (1, 3_000_000_000)


def test_memory_estimate_reads_voxel_count_from_header(scan_dir):
    path, slices = save_scan(scan_dir / "a.nii.gz", create_small_chest()[:10]), build_phantom_slices()
    assert estimate_case_gb(str(path)) == pytest.approx(0.6 + 8e-9 * 10 * 90 * 100)
    write_dicom(scan_dir / "b", slices)
    files = list(map(str, (scan_dir / "b").iterdir()))
    assert estimate_case_gb(files) == pytest.approx(0.6 + 8e-9 * len(slices) * slices[0].Rows * slices[0].Columns)
    path.write_text("damaged")
    assert estimate_case_gb(str(path)) > 2


@pytest.mark.parametrize("option", ["jobs", "memory_gb"])
def test_zero_resource_option_is_rejected(option, scan_dir, output_dir):
    with pytest.raises(SystemExit, match=f"{option}: must be .* not 0"):
        run_bundle("roadmap", dataset_dir=scan_dir, output_dir=output_dir, **{option: 0})


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_parallel_results_equal_sequential_results(start_method, scan_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "get_start_method", lambda device: start_method)
    save_scan(scan_dir / "a.nii")
    save_scan(scan_dir / "b.nii", create_small_chest()[::-1])
    options = {"outputs": "preview,tree,measurements,report", "memory_gb": 10} | get_probe_options(tmp_path)
    for jobs in (1, 2):
        assert not run_inference(scan_dir, tmp_path / f"out{jobs}", jobs=jobs, **options)[0]
    assert len(set(read_probes(tmp_path, "process_id").values()) - {os.getpid()}) == 2
    assert all(read_files(tmp_path / "out1" / name) == read_files(tmp_path / "out2" / name) for name in "ab")
    assert (tmp_path / "out1" / "cohort.csv").read_bytes() == (tmp_path / "out2" / "cohort.csv").read_bytes()


@pytest.mark.slow
def test_parallel_roadmap_equals_sequential_roadmap(scan_dir, tmp_path):
    for name in "ab":
        save_mask(scan_dir / f"{name}.nii")
    for jobs in (1, 2):
        run_roadmap(scan_dir, tmp_path / f"out{jobs}", jobs=jobs, outputs="tree")
    assert all(read_files(tmp_path / "out1" / name) == read_files(tmp_path / "out2" / name) for name in "ab")


@pytest.mark.slow
@pytest.mark.parametrize("is_interrupt", [False, True])
def test_workers_end_with_parent_and_rerun_finishes(is_interrupt, scan_dir, output_dir, tmp_path):
    cases = [save_scan(scan_dir / f"{name}.nii").stem for name in ("a", "blocked_b", "blocked_c")]
    arguments, options = build_command(scan_dir, output_dir), get_probe_options(tmp_path)
    arguments["args"] += ["--jobs=2", "--memory_gb=10", f"--check_targets={options['check_targets']}"]
    (temporary_directory := tmp_path / "temporary").mkdir()
    arguments["env"]["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent)
    arguments["env"] |= {"TMPDIR": str(temporary_directory), "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(**arguments, start_new_session=True) as process:
        wait_until(lambda: len(read_probes(tmp_path, "process_id")) == 3 or process.poll() is not None)
        if is_interrupt:
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.kill()
    assert process.returncode != 0
    wait_until(lambda: not any(map(is_running, read_probes(tmp_path, "process_id").values())), timeout_s=20)
    assert not list(temporary_directory.glob("airway-*"))
    (tmp_path / "release").touch()
    errors, rows = run_inference(scan_dir, output_dir, **options)
    assert not errors and get_column(rows, "kept") == dict(zip(cases, ["yes", "no", "no"], strict=True))
