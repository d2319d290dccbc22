"""Training that a MONAI Label server starts on the copy of the bundle that it serves."""

import itertools
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from monai.engines import Trainer

from ..context import RunContext
from ..data.history import SPLIT_FILE
from ..errors import InputError
from ..handlers.checkpoints import MODEL_FILE
from ..handlers.validation import compute_mean_score
from ..networks.weights import read_torch_file
from ..utils.distributed import all_gather_list, get_rank
from .evaluator import AirwayEvaluator

logger = logging.getLogger("airway")
ARCHIVE_DIRECTORY = "archive"  # in models/


class MonaiLabelRun:
    """The paths of a training run under the server.

    Attributes:
        weights: the initial weights.
        output_dir: a temporary directory in the bundle.
        served_path: the weights that the server uses.
    """

    def __init__(self, bundle_directory: Path, weights: str) -> None:
        self.weights, self.output_dir = weights, str(bundle_directory / "training")
        self.served_path = bundle_directory / "models" / MODEL_FILE

    def train_and_serve(self, trainer: Trainer, evaluator: AirwayEvaluator, ranked_by: Sequence[str]) -> None:
        """Run `trainer`, and serve its weights unless they score lower than the served ones on the held-out scans.

        The weights that are not served afterwards are archived. `output_dir` is always deleted.

        Args:
            trainer: writes its files into `output_dir`.
            evaluator: scores the trainer's network. Simulated chests do not decide which weights are served.
            ranked_by: the scores whose mean is compared.
        """
        models_directory = self.served_path.parent
        if models_directory.resolve() != models_directory.parents[2].resolve() / models_directory.relative_to(
            models_directory.parents[2]
        ):
            raise InputError(
                f"{models_directory} is behind a symbolic link, whose target training would modify: serve a copy"
            )
        if not trainer.data_loader.dataset.data:
            raise InputError("there is no scan to train on: submit a label first, or lower val_split")
        self._remove_output_dir()  # the server stops a run by killing it, which skips the cleanup below
        all_gather_list([])  # barrier: no rank may start until the directory is removed
        try:
            trainer.run()
            is_accepted = self._compare_weights(evaluator, ranked_by)
            if get_rank() == 0 and is_accepted:
                self._serve_new_weights()
            elif get_rank() == 0:
                logger.warning(
                    "Training is done, but the new weights validate worse, so %s is unchanged. They are in %s.",
                    self.served_path,
                    self._archive_weights(Path(self.output_dir), "rejected"),
                )
        finally:
            self._remove_output_dir()  # after a failure it contains copies of patient scans

    def _compare_weights(self, evaluator: AirwayEvaluator, ranked_by: Sequence[str]) -> bool:
        """Return false on rank 0 if the new weights score lower than the served ones on held-out real scans."""
        if not self.served_path.exists() or not any("label" in case for case in evaluator.dataset.data):
            return True
        scores = []
        for path in (Path(self.output_dir, MODEL_FILE), self.served_path):
            evaluator.pipeline.network.load_state_dict(read_torch_file(path))
            evaluator.run()
            if get_rank() == 0:
                scores.append(compute_mean_score(evaluator, ranked_by))
        if not scores:
            return True
        new_score, served_score = scores
        logger.info("On the held-out scans the new weights score %.2f, and the served ones %.2f.", *scores)
        return new_score >= served_score

    def _serve_new_weights(self) -> None:
        if self.served_path.exists():
            logger.info("The earlier weights are in %s.", self._archive_weights(self.served_path.parent, "replaced"))
        # split.json lets evaluation flag the scans that the served weights were trained on.
        for name in (SPLIT_FILE, MODEL_FILE):
            Path(self.output_dir, name).replace(self.served_path.with_name(name))
        logger.info("Training is done. The next request uses the new %s.", self.served_path)

    def _archive_weights(self, source_directory: Path, reason: str) -> Path:
        """Copy `model.pt` and any `split.json` to a new directory `<number>-<reason>`, and return that directory."""
        archive_path = self.served_path.with_name(ARCHIVE_DIRECTORY)
        number = next(number for number in itertools.count(1) if not any(archive_path.glob(f"{number}-*")))
        (directory := archive_path / f"{number}-{reason}").mkdir(parents=True)
        for file in filter(Path.exists, (source_directory / MODEL_FILE, source_directory / SPLIT_FILE)):
            shutil.copyfile(file, directory / file.name)
        return directory

    def _remove_output_dir(self) -> None:
        if get_rank() == 0 and Path(self.output_dir).exists():
            shutil.rmtree(self.output_dir)


def detect_monai_label_run(bundle_root: str, context: RunContext) -> MonaiLabelRun | None:
    """Return the run if `bundle_root` is in the app directory of a MONAI Label server that started this process."""
    bundle_directory, app_directory = Path(bundle_root), os.environ.get("MONAI_LABEL_APP_DIR")
    if not app_directory or bundle_directory.parent != Path(app_directory, "model"):
        return None
    # The server prepends a CheckpointLoader for the file that the user selected in the client.
    loader = context.config["train"]["handlers"][0]
    return MonaiLabelRun(bundle_directory, loader.get("load_path", str(bundle_directory / "models" / MODEL_FILE)))
