"""The workflows of `train.json` and `evaluate.json`."""

import logging
from collections.abc import Sequence
from pathlib import Path

from monai.engines import Trainer
from torch.nn.parallel import DistributedDataParallel

from ..context import RunContext
from ..errors import InputError
from ..export.score_table import format_score_summary
from ..handlers.checkpoints import MODEL_FILE
from ..handlers.inference_overlay import format_inference_options
from ..handlers.validation import BEST_MODEL_FILE
from ..networks.weights import load_weights
from ..utils.distributed import destroy_distributed, get_rank, get_world_size, init_distributed
from ..utils.option_checks import check_boolean, check_positive
from .evaluator import AirwayEvaluator
from .monai_label_training import MonaiLabelRun

logger = logging.getLogger("airway")


def check_training_options(learning_rate: float, amp: bool, dataset_dir: str | None, labeled_dir: str | None) -> None:
    """Raise `InputError` for an invalid option that only stock components receive, or for an unused `dataset_dir`."""
    check_positive("learning_rate", learning_rate)
    check_boolean("amp", amp)
    if dataset_dir not in (None, labeled_dir):
        raise InputError("dataset_dir: unlabelled scans in addition to labelled_dir need semi_supervised.json")


class TrainingWorkflow:
    """Runs `trainer`, and logs the options that make inference use the result.

    Args:
        trainer: writes its files into `output_dir` through its handlers.
        output_dir: the run's directory.
        context: selects the flag syntax in messages.
        server: if given, the result replaces the weights that MONAI Label serves, unless it validates worse.
        evaluator: compares the result with the served weights.
        ranked_by: the scores whose mean decides that comparison.
    """

    def __init__(
        self,
        trainer: Trainer,
        output_dir: str,
        context: RunContext,
        server: MonaiLabelRun | None,
        evaluator: AirwayEvaluator,
        ranked_by: Sequence[str],
    ) -> None:
        self.evaluator, self.ranked_by = evaluator, ranked_by
        self.trainer, self.output_dir, self.context, self.server = trainer, Path(str(output_dir)), context, server

    def run(self) -> None:
        """Train. Raises `InputError` for invalid data or a diverged run."""
        init_distributed(self.trainer.state.device)
        if get_world_size() > 1 and not isinstance(self.trainer.network, DistributedDataParallel):
            raise InputError(f"under torchrun, {self.context.format_overlay_hint('multi_gpu_train.json')}")
        self.trainer.network.to(self.trainer.state.device)
        if self.server:
            self.server.train_and_serve(self.trainer, self.evaluator, self.ranked_by)
        else:
            self.trainer.run()
        if get_rank() == 0 and not self.server:
            options = format_inference_options(self.output_dir / MODEL_FILE, self.context)
            logger.info("Training is done. To segment with its weights, add: %s", options)
            if (self.output_dir / BEST_MODEL_FILE).exists():
                logger.info("The weights that validated best are %s.", self.output_dir / BEST_MODEL_FILE)
        destroy_distributed()


class EvaluationWorkflow:
    """Loads the file `weights` into the network of `evaluator`, runs it, and logs the summary of the scores."""

    def __init__(self, evaluator: AirwayEvaluator, weights: str | None, context: RunContext) -> None:
        if weights is None:
            raise InputError("weights: must name the file to evaluate, not None")
        if not evaluator.dataset.data:
            raise InputError("dataset_dir: there is no case to score")
        self.evaluator, self.weights, self.context = evaluator, weights, context

    def run(self) -> None:
        """Evaluate. Raises `InputError` for invalid weights or labels."""
        evaluator, network = self.evaluator, self.evaluator.pipeline.network
        load_weights(network, self.weights, self.context)
        init_distributed(evaluator.state.device)
        network.to(evaluator.state.device)
        evaluator.clear_results()  # an invalid label must not leave an earlier run's tables behind
        evaluator.check_labels()
        evaluator.run()
        if get_rank() == 0:
            summary = format_score_summary(evaluator.state.metric_details["summary"])
            logger.info("%s\n%d cases scored into %s", summary, len(evaluator.dataset.data), evaluator.scores_dir)
        destroy_distributed()
