"""Scheduling validation, and keeping the weights that score best."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.engines import Evaluator
from monai.handlers import ValidationHandler

from ..utils.distributed import get_rank
from ..utils.files import atomic_write
from ..utils.option_checks import check_integer
from .checkpoints import get_cpu_state_dict, save_atomically

logger = logging.getLogger("airway")
BEST_MODEL_FILE, BEST_RECORD_FILE = "best_model.pt", "best_model.json"
METRIC_PREFIX = "validation/"  # precedes a score's column name in the evaluator's metrics


class ResumableValidationHandler(ValidationHandler):
    """MONAI's `ValidationHandler`, which also validates after the last epoch. An `interval` of 0 disables it.

    On resuming it repeats a validation that was due, since the run may have been killed right after its checkpoint.
    """

    def __init__(self, interval: int, validator: Evaluator) -> None:
        check_integer("val_interval", interval, 0)
        super().__init__(interval, validator)
        self.validated_epoch = 0

    def attach(self, engine: Engine) -> None:
        """Register with the trainer `engine`, unless validation is disabled or has no cases."""
        if self.interval and self.validator.state.epoch_length:
            super().attach(engine)
            engine.add_event_handler(Events.STARTED, self._validate_if_due)
            engine.add_event_handler(Events.COMPLETED, self)

    def __call__(self, engine: Engine) -> None:
        if engine.state.epoch != self.validated_epoch:
            self.validated_epoch = engine.state.epoch
            super().__call__(engine)

    def _validate_if_due(self, engine: Engine) -> None:
        if engine.state.epoch % self.interval == 0:
            self(engine)


class BestModelSaver:
    """Logs the `ranked_by` scores after each validation, and keeps the weights with the highest mean score.

    It writes `best_model.pt` and `best_model.json` into `output_dir`. The best score is read from the JSON file, so
    it persists when a run is resumed.
    """

    def __init__(self, network: torch.nn.Module, output_dir: str, ranked_by: Sequence[str]) -> None:
        self.network, self.output_dir, self.ranked_by = network, Path(str(output_dir)), ranked_by

    def attach(self, evaluator: Engine) -> None:
        """Register with `evaluator`."""
        evaluator.add_event_handler(Events.EPOCH_COMPLETED, self._save_if_best)

    def _save_if_best(self, evaluator: Engine) -> None:
        if get_rank() > 0:
            return
        means = _get_means(evaluator)
        logger.info("validation: %s", ", ".join(f"{column} {means[column]:.1f}" for column in self.ranked_by))
        score = compute_mean_score(evaluator, self.ranked_by)
        record_path = self.output_dir / BEST_RECORD_FILE
        if score > (json.loads(record_path.read_bytes())["score"] if record_path.exists() else 0):
            save_atomically(get_cpu_state_dict(self.network), self.output_dir / BEST_MODEL_FILE)
            record = {"epoch": evaluator.state.epoch, "score": score, "means": means}
            with atomic_write(record_path) as temporary_path:
                temporary_path.write_text(json.dumps(record, indent=1) + "\n")


def compute_mean_score(evaluator: Engine, ranked_by: Sequence[str]) -> float:
    """Return the mean of the `ranked_by` scores of the evaluator's last run. Only rank 0 has them."""
    means = _get_means(evaluator)
    return float(np.mean([means[name] for name in ranked_by]))


def _get_means(evaluator: Engine) -> dict[str, float]:
    return {name.removeprefix(METRIC_PREFIX): mean for name, mean in evaluator.state.metrics.items()}
