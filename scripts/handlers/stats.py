"""Monitoring the training loss."""

import logging
import math
import time

import numpy as np
from ignite.engine import Events
from monai.engines import Trainer
from monai.engines.utils import IterationEvents

from ..utils.distributed import all_gather_list, get_rank
from .checkpoints import create_divergence_error

logger = logging.getLogger("airway")


class FiniteLossHandler:
    """Raises `InputError` for a non-finite loss. Unlike Ignite's `TerminateOnNan`, it runs before the backward pass."""

    def attach(self, trainer: Trainer) -> None:
        """Register with `trainer`."""
        trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, self._check_loss)

    def _check_loss(self, trainer: Trainer) -> None:
        if not math.isfinite(loss := trainer.state.output["loss"].item()):
            raise create_divergence_error(f"the loss is {loss}", trainer.state.epoch)


class EpochStatsHandler:
    """Logs each epoch's mean loss and the fraction of its time spent waiting for data, and stores them as metrics.

    MONAI's `StatsHandler` is not used because it logs a traceback for every exception, including `InputError`.
    """

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.epoch_start_time = self.request_time = self.wait_seconds = 0.0

    def attach(self, trainer: Trainer) -> None:
        """Register with `trainer`."""
        trainer.add_event_handler(Events.GET_BATCH_STARTED, self._start_timer)
        trainer.add_event_handler(Events.GET_BATCH_COMPLETED, self._stop_timer)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._record_loss)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._log_epoch)

    def _start_timer(self) -> None:
        self.request_time = time.perf_counter()
        if not self.losses:  # not at EPOCH_STARTED, which would include pseudo-labeling
            self.epoch_start_time, self.wait_seconds = self.request_time, 0.0

    def _stop_timer(self) -> None:
        self.wait_seconds += time.perf_counter() - self.request_time

    def _record_loss(self, trainer: Trainer) -> None:
        self.losses.append(trainer.state.output["loss"].item())

    def _log_epoch(self, trainer: Trainer) -> None:
        state, seconds = trainer.state, time.perf_counter() - self.epoch_start_time
        loss, wait_percent = np.mean(all_gather_list(self.losses)), 100 * self.wait_seconds / seconds
        self.losses.clear()
        state.metrics.update({"train/epoch_loss": loss, "train/waiting_percent": wait_percent})
        if get_rank() == 0:
            message = "epoch %d/%d: loss %.3f, %.0f s, %.0f%% of it waiting for patches"
            logger.info(message, state.epoch, state.max_epochs, loss, seconds, wait_percent)
