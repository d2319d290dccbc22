"""Samples the total memory of a process and its descendants from Linux's `/proc`."""

import re
import threading
import time
from contextlib import suppress
from pathlib import Path

POLL_SECONDS, MAX_SAMPLE_INTERVAL_SECONDS, MIN_GROWTH_RATIO = 0.1, 2, 1.01


def sample_peak_gb(pid: int, stop_event: threading.Event) -> float:
    """Return the peak of the proportional set size summed over `pid` and its descendants, until `stop_event` is set.

    It is 0 if `pid` never has a child. Reading a proportional set size walks the page tables and slows the process,
    so that is done only when the summed resident set size reaches a new peak, or after `MAX_SAMPLE_INTERVAL_SECONDS`.
    """
    peak_gb = peak_resident_gb = due_time = 0.0
    while not stop_event.wait(POLL_SECONDS):
        if len(pids := _list_process_tree(pid)) > 1:
            resident_gb = _sum_field_gb(pids, "status", "VmRSS")
            if resident_gb > MIN_GROWTH_RATIO * peak_resident_gb or time.monotonic() > due_time:
                peak_gb = max(peak_gb, _sum_field_gb(pids, "smaps_rollup", "Pss"))
                peak_resident_gb = max(peak_resident_gb, resident_gb)
                due_time = time.monotonic() + MAX_SAMPLE_INTERVAL_SECONDS
    return peak_gb


def _list_process_tree(pid: int) -> list[int]:
    child_pids = " ".join(map(_read_proc_file, Path(f"/proc/{pid}/task").glob("*/children"))).split()
    return [pid, *(descendant for child_pid in child_pids for descendant in _list_process_tree(int(child_pid)))]


def _sum_field_gb(pids: list[int], file_name: str, field: str) -> float:
    text = "".join(_read_proc_file(Path(f"/proc/{pid}/{file_name}")) for pid in pids)
    return sum(map(int, re.findall(rf"^{field}:\s+(\d+) kB", text, re.MULTILINE))) * 1024 / 1e9


def _read_proc_file(path: Path) -> str:
    with suppress(OSError):  # the process has exited
        return path.read_text()
    return ""
