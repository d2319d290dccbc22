"""Evaluation of windows on the predictor's workers, in an order that does not depend on their timing."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from tqdm import tqdm

from .patch_aggregator import BatchPrediction, SparsePatchAggregator, WindowIndex


class WindowQueue:
    """Windows that have been submitted to the workers. They are added to `aggregator` in the order of submission.

    Attributes:
        map_tasks: the workers' order-preserving `map`.
    """

    def __init__(
        self, aggregator: SparsePatchAggregator, threshold: float, map_tasks: Callable, progress: tqdm
    ) -> None:
        self.aggregator, self.map_tasks, self._progress = aggregator, map_tasks, progress
        self._predict_batch = partial(aggregator.predict_batch, threshold=threshold)
        self.queued_windows: set[WindowIndex] = set()
        self._results: deque[Iterator[BatchPrediction]] = deque()  # for each batch, the iterator that will yield it

    def evaluate_windows(self, windows: Iterable[WindowIndex], max_queued_count: int = 0) -> None:
        """Submit the `windows` that are not queued, and wait until at most `max_queued_count` remain queued."""
        windows, batch_size = sorted(set(windows) - self.queued_windows), self.aggregator.predictor.batch_size
        batches = [windows[start : start + batch_size] for start in range(0, len(windows), batch_size)]
        self._results.extend([self.map_tasks(self._predict_batch, batches)] * len(batches))
        self.queued_windows.update(windows)
        self._progress.total += len(windows)
        while len(self.queued_windows) > max_queued_count:
            self.aggregator.add_batch(prediction := next(self._results.popleft()))
            self.queued_windows.difference_update(prediction.windows)
            self._progress.update(len(prediction.windows))


@contextmanager
def open_window_queue(aggregator: SparsePatchAggregator, threshold: float, description: str) -> Iterator[WindowQueue]:
    """Start the predictor's workers and a progress bar, and yield their queue."""
    is_quiet = not logging.getLogger("airway").isEnabledFor(logging.INFO)  # as it is under the Python API
    with (
        tqdm(desc=description, unit=" windows", total=0, leave=False, mininterval=1, disable=is_quiet) as progress,
        aggregator.predictor.open_worker_map() as map_tasks,
    ):
        yield WindowQueue(aggregator, threshold, map_tasks, progress)
