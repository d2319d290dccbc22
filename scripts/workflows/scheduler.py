"""Runs the cases of a batch in parallel, within the usable cores and a memory budget.

Cases run in processes rather than threads: neither the DICOM reader nor a user's transform is thread-safe, no case
waits for another's GIL, and a process that runs out of memory takes no other case with it.
"""

import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Generator
from functools import cache
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch

from ..utils.option_checks import check_integer, check_positive
from ..utils.resources import count_usable_cores, limit_blas_threads, read_available_bytes
from .worker import Task, Worker, WorkerExitError, WorkerStartError

logger = logging.getLogger("airway")
DEFAULT_MEMORY_FRACTION = 0.8  # of the available memory
NON_LINUX_MEMORY_GB = 5
PROCESS_GB = 0.8  # PyTorch and MONAI in the main process or a spawned one; a forked one shares them
CUDA_PROCESS_GB, GPU_GB_PER_JOB = 2, 4  # in host memory with the CUDA libraries, and in GPU memory
MIN_SPAWN_TASK_COUNT = 8  # fewer tasks do not make up for a spawned process's imports


class Outcome(NamedTuple):
    """A finished task. `result` is a `WorkerExitError` if its process ended; `output` is what a worker printed."""

    task_index: int
    result: Any
    output: list[str]


class Scheduler:
    """Decides how many tasks run at once, and with how many threads.

    Args:
        jobs: the maximum number of concurrent tasks. None is one per usable core in a command, and 1 otherwise.
        memory_gb: the budget for this process and its workers. None is a fraction of the available memory.
        owns_process: whether this process is one of the bundle's commands, rather than a program that calls it.
    """

    def __init__(self, jobs: int | None, memory_gb: float | None, *, owns_process: bool) -> None:
        if jobs is not None:
            check_integer("jobs", jobs, 1)
        if memory_gb is not None:
            check_positive("memory_gb", memory_gb)
        self.jobs, self.memory_gb, self.owns_process = jobs, memory_gb, owns_process

    def run_tasks(
        self, task: Task, task_count: int, estimate_gb: Callable[[int], float], device: torch.device
    ) -> Generator[Outcome]:
        """Yield the outcome of `task` for each index below `task_count`, as it finishes. Closing stops the workers.

        Tasks start in order. One whose `estimate_gb` exceeds the budget runs alone. `task` computes on `device`.
        """
        pending, core_count = deque(range(task_count)), count_usable_cores()
        if self.owns_process and core_count < torch.get_num_threads():
            torch.set_num_threads(core_count)
        with limit_blas_threads():
            if (job_count := self._count_jobs(task_count, core_count, device)) > 1:
                yield from self._run_in_workers(task, pending, cache(estimate_gb), job_count, core_count, device)
            for index in pending:
                yield Outcome(index, task(index), [])

    def _count_jobs(self, task_count: int, core_count: int, device: torch.device) -> int:
        limits = [task_count, self.jobs or core_count]
        if self.jobs is None:
            if not self.owns_process or (get_start_method(device) == "spawn" and task_count < MIN_SPAWN_TASK_COUNT):
                return 1
            if device.type == "cuda":
                limits.append(int(torch.cuda.mem_get_info(device)[0] / 1e9 / GPU_GB_PER_JOB))
        return min(limits)

    def _get_budget_gb(self) -> float:
        if self.memory_gb is not None:
            return self.memory_gb
        total_gb: float = NON_LINUX_MEMORY_GB
        if sys.platform == "linux":
            total_gb = DEFAULT_MEMORY_FRACTION * read_available_bytes() / 1e9
        return total_gb / int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def _run_in_workers(
        self,
        task: Task,
        pending: deque[int],
        estimate_gb: Callable[[int], float],
        job_count: int,
        core_count: int,
        device: torch.device,
    ) -> Generator[Outcome]:
        """Run and remove the indices in `pending`. Some remain if a worker cannot be started."""
        start_method, task_count = get_start_method(device), len(pending)
        process_gb = CUDA_PROCESS_GB if device.type == "cuda" else PROCESS_GB
        budget_gb, worker_gb = self._get_budget_gb() - process_gb, process_gb * (start_method == "spawn")
        running: dict[Worker, int] = {}
        idle: list[Worker] = []

        def can_start(index: int) -> bool:
            total_gb = sum(worker_gb + estimate_gb(other) for other in [index, *running.values()])
            return not running or (len(running) < job_count and total_gb <= budget_gb)

        try:
            while running or pending:
                while pending and can_start(index := pending[0]):
                    worker = idle.pop() if idle else Worker(task, start_method)
                    running[worker] = pending.popleft()
                    slot_count = min(job_count, max(int(budget_gb / (worker_gb + estimate_gb(index))), 1))
                    worker.submit_index(index, count_threads(index, task_count, slot_count, core_count))
                while idle:  # releases their memory
                    idle.pop().stop_process()
                workers = {worker.connection: worker for worker in running}
                worker = workers[wait(list(workers))[0]]
                try:
                    result, output = worker.receive_result()
                    idle.append(worker)
                except WorkerExitError as error:
                    result, output = error, []
                    worker.stop_process()
                yield Outcome(running.pop(worker), result, output)
        except WorkerStartError as error:
            logger.warning(f"jobs: cases run one at a time, because a worker process cannot be started ({error})")
            pending.extendleft(reversed(running.values()))
        finally:
            for worker in [*running, *idle]:
                worker.stop_process()


def get_start_method(device: torch.device) -> str:
    """Return "fork", which needs no imports, where it is safe: on Linux, if the workers do not use a GPU."""
    return "fork" if sys.platform == "linux" and device.type == "cpu" else "spawn"


def count_threads(index: int, task_count: int, slot_count: int, core_count: int) -> int:
    """Return a task's share of the cores. Tasks run `slot_count` at a time, and the remainder share all the cores."""
    return max(round(core_count / min(slot_count, task_count - index // slot_count * slot_count)), 1)
