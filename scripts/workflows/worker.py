"""A process that runs the tasks of a batch one at a time, and does not outlive its parent."""

import gc
import io
import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..utils.resources import limit_blas_threads

Task = Callable[[int], Any]  # maps an index to a picklable result


class WorkerStartError(Exception):
    """The task cannot be transferred to a spawned process."""


class WorkerExitError(OSError):
    """The process ended during a task."""


class Worker:
    """Starts a process that calls `task` with each submitted index.

    Args:
        task: inherited by a forked process, and pickled for a spawned one.
        start_method: "fork" or "spawn".

    Attributes:
        connection: becomes readable when `receive_result` would not block.

    Raises:
        WorkerStartError: if `task` cannot be pickled.
    """

    def __init__(self, task: Task, start_method: str) -> None:
        # The process keeps its temporary files here, so that an extracted archive is deleted even if it is killed.
        self._directory = tempfile.TemporaryDirectory(prefix="airway-", ignore_cleanup_errors=True)
        directory = Path(self._directory.name)
        try:
            # As an argument, a pickle would block `start` until the process has imported MONAI.
            source = task if start_method == "fork" else _save_task(task, directory / "task.pickle")
        except Exception as error:
            self._directory.cleanup()
            raise WorkerStartError(error) from error
        context: Any = multiprocessing.get_context(start_method)
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_run_process, args=(source, child_connection, directory))
        with child_connection:
            self.process.start()

    def submit_index(self, index: int, thread_count: int) -> None:
        """Start the task for `index`, with `thread_count` PyTorch threads."""
        with suppress(OSError):  # `receive_result` reports that the process has ended
            self.connection.send((index, thread_count))

    def receive_result(self) -> tuple[Any, list[str]]:
        """Return the task's result and the lines that it printed or logged, or raise one of this module's errors."""
        try:
            reply = self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            raise WorkerExitError(_describe_exit(self.process.exitcode)) from None
        if isinstance(reply, WorkerStartError):
            raise reply
        return reply

    def stop_process(self) -> None:
        """Kill the process, and delete its temporary files."""
        self.process.kill()
        self.process.join()
        self.connection.close()
        self._directory.cleanup()


def _save_task(task: Task, path: Path) -> Path:
    path.write_bytes(pickle.dumps(task))
    return path


def _describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"its worker process exited with code {exit_code}"
    hint = ", which usually means out of memory; run again, with fewer --jobs" * (-exit_code == signal.SIGKILL)
    return f"its worker process was ended by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"


def _run_process(source: Task | Path, connection: Connection, directory: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and the parent handles it
    gc.freeze()  # a collection would copy every page that is shared with the parent
    tempfile.tempdir = str(directory)
    tqdm.set_lock(threading.RLock())  # a killed process would never release the default, which is shared
    logging.getLogger("airway").setLevel(logging.WARNING)  # disables the inferer's progress bars
    # GNU OpenMP keeps a pool for each calling thread. The forked thread's pool has lost its threads, and would hang.
    threading.Thread(target=_serve_tasks, args=(source, connection), daemon=True).start()
    if parent := multiprocessing.parent_process():
        parent.join()
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)


def _serve_tasks(source: Task | Path, connection: Connection) -> None:
    try:
        try:
            task = pickle.loads(source.read_bytes()) if isinstance(source, Path) else source
        except Exception as error:  # a class that cannot be imported, or a GPU that admits only one process
            connection.recv()
            connection.send(WorkerStartError(str(error)))
            return
        limit_blas_threads()  # a spawned process does not inherit the limit
        while True:
            index, thread_count = connection.recv()
            torch.set_num_threads(thread_count)
            with io.StringIO() as output, redirect_stdout(output), redirect_stderr(output):
                logging.root.handlers = [logging.StreamHandler(output)]
                result = task(index)
                # A progress bar redraws its line after a carriage return.
                lines = [line.rpartition("\r")[2] for line in output.getvalue().split("\n")]
            connection.send((result, list(filter(str.strip, lines))))
    except (EOFError, ConnectionError):  # the parent has ended, so the main thread is about to exit
        return
    except BaseException:
        traceback.print_exc()
        os._exit(1)
