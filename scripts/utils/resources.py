"""The cores and memory that this process may use. Neither Python nor PyTorch reads a container's limits."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import torch
from threadpoolctl import ThreadpoolController

PROC_DIRECTORY, CGROUP_DIRECTORY = Path("/proc"), Path("/sys/fs/cgroup")


def count_usable_cores() -> int:
    """Return PyTorch's thread count, which follows `OMP_NUM_THREADS`, capped by the CPU affinity and cgroup quota."""
    counts = [torch.get_num_threads()]
    if sys.platform == "linux":
        quotas = [*_read_limits("", "cpu.max"), *_read_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
        counts += [len(os.sched_getaffinity(0)), *(math.ceil(quota / period) for quota, period in quotas)]
    return min(counts)


def limit_blas_threads() -> AbstractContextManager:
    """Give NumPy's and SciPy's BLAS one thread, until the returned context ends. PyTorch's OpenMP is unaffected.

    After each of our small matrix products, a thread on every core would busy-wait for the next.
    """
    return ThreadpoolController().select(threading_layer="pthreads").limit(limits=1)


def read_available_bytes() -> int:
    """Return the memory that is available on Linux without swapping, capped by the cgroup limit."""
    available_kib = re.findall(r"MemAvailable: *(\d+)", (PROC_DIRECTORY / "meminfo").read_text())[0]
    limits = [*_read_limits("", "memory.max"), *_read_limits("memory", "memory.limit_in_bytes")]
    return min([1024 * int(available_kib), *(limit for (limit,) in limits)])


def _read_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the numbers in `file_names` for this process's cgroup and each ancestor that sets a limit.

    `controller` is the name of a cgroup v1 hierarchy, or empty for cgroup v2.
    """
    with suppress(FileNotFoundError):  # a kernel without cgroups
        for line in (PROC_DIRECTORY / "self" / "cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for ancestor in (group, *group.parents) if controller in controllers.split(",") else ():
                directory = CGROUP_DIRECTORY / controller / ancestor
                with suppress(OSError):  # a container mounts its own cgroup as the root
                    words = [word for file_name in file_names for word in (directory / file_name).read_text().split()]
                    if all(map(str.isdigit, words)):  # no limit is "max" or "-1"
                        yield list(map(int, words))
