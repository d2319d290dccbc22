"""Coalescing the cohort updates that single results request, so that a loop of N saves does not rewrite N tables."""

import logging
import multiprocessing
import threading
import time
from functools import cache
from pathlib import Path

from .cohort import CohortTables

MAX_IMMEDIATE_S = 0.1  # after a longer update, the next one is deferred
DELAY_FACTOR, MAX_DELAY_S = 20, 60  # a deferred update waits for this multiple of the last one's duration


class CohortUpdater:
    """Keeps any tables of `output_dir` up to date, at a bounded fraction of the process's time."""

    def __init__(self, output_dir: Path) -> None:
        self.tables, self.duration_s = CohortTables(output_dir), 0.0
        self.waiting_thread: threading.Thread | None = None

    def request_update(self) -> list[str]:
        """Update the tables and return the error messages, or schedule an update that logs them."""
        # A daemonic process, such as a worker of `multiprocessing.Pool`, is terminated without joining its threads.
        if self.duration_s <= MAX_IMMEDIATE_S or multiprocessing.current_process().daemon:
            return self._update_tables()
        thread = self.waiting_thread
        if not (thread and thread.is_alive()):  # a forked process inherits no threads
            self.waiting_thread = threading.Thread(target=self._update_after_delay, daemon=False)
            self.waiting_thread.start()
        return []

    def _update_after_delay(self) -> None:
        threading.main_thread().join(min(DELAY_FACTOR * self.duration_s, MAX_DELAY_S))  # returns at exit
        self.waiting_thread = None  # this update may miss a result that is saved from now on
        for message in self._update_tables():
            logging.getLogger("airway").error(message)

    def _update_tables(self) -> list[str]:
        start_time = time.monotonic()
        messages = self.tables.update_files() if self.tables.has_files() else []
        self.duration_s = time.monotonic() - start_time
        return messages


@cache
def get_cohort_updater(output_dir: Path) -> CohortUpdater:
    """Return the process's one updater for the resolved path `output_dir`."""
    return CohortUpdater(output_dir)
