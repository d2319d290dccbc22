"""Logging scalars and images to TensorBoard."""

import logging
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.engines import Trainer
from monai.handlers import TensorBoardStatsHandler
from PIL import Image

from ..utils.distributed import get_rank

logger = logging.getLogger("airway")
TRUE_POSITIVE_RGB, FALSE_NEGATIVE_RGB, FALSE_POSITIVE_RGB = (0.2, 0.8, 0.3), (0.2, 0.5, 1.0), (1.0, 0.3, 0.2)
MAX_PATCH_COUNT, MAX_CASE_COUNT, ZOOM_FACTOR = 4, 3, 3


class TensorBoardLogger:
    """Logs a run to the subdirectory `tensorboard` of `output_dir`, with the training iteration as the step.

    MONAI's `TensorBoardStatsHandler` writes the loss, the learning rate and the metrics of both engines. This class
    creates that handler at `STARTED`, on rank 0 and only if TensorBoard is installed, so that building the config
    writes no file. It also logs images of each epoch's last batch and of the first validation cases.
    """

    def __init__(self, output_dir: str, evaluator: Engine) -> None:
        self.log_dir, self.evaluator = Path(str(output_dir), "tensorboard"), evaluator

    def attach(self, trainer: Trainer) -> None:
        """Register with `trainer`."""
        trainer.add_event_handler(Events.STARTED, self._start_logging)

    def _start_logging(self, trainer: Trainer) -> None:
        if get_rank() > 0:
            return
        if find_spec("tensorboard") is None:
            logger.info("No curves are written, because tensorboard is not installed (pip install tensorboard).")
            return
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides the iterations that a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(self.log_dir, purge_step=trainer.state.iteration + 1)

        def get_step(_epoch: int) -> int:
            return trainer.state.iteration

        def get_iteration_scalars(output: dict) -> dict:
            return {"train/loss": output["loss"], "train/learning_rate": trainer.optimizer.param_groups[0]["lr"]}

        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._log_patches)
        self.evaluator.add_event_handler(Events.EPOCH_COMPLETED, self._log_comparison_images, trainer)
        TensorBoardStatsHandler(
            self.writer, output_transform=get_iteration_scalars, global_epoch_transform=get_step
        ).attach(trainer)
        TensorBoardStatsHandler(self.writer, iteration_log=False, global_epoch_transform=get_step).attach(
            self.evaluator
        )
        trainer.add_event_handler(Events.COMPLETED, lambda: self.writer.close())

    def _log_patches(self, trainer: Trainer) -> None:
        output = trainer.state.output
        batches = (output[key][:MAX_PATCH_COUNT].detach().float().cpu() for key in ("image", "label", "pred"))
        pixels = np.hstack([_render_patch(*patch) for patch in zip(*batches, strict=True)])
        pixels = pixels.repeat(ZOOM_FACTOR, 0).repeat(ZOOM_FACTOR, 1)
        self.writer.add_image("train/patches", pixels, trainer.state.iteration, dataformats="HWC")

    def _log_comparison_images(self, evaluator: Engine, trainer: Trainer) -> None:
        paths = evaluator.state.metric_details.get("comparison_images", {})
        for case_name, path in islice(paths.items(), MAX_CASE_COUNT):
            with Image.open(path) as image:
                pixels = np.asarray(image.convert("RGB"))
            self.writer.add_image(f"trees/{case_name}", pixels, trainer.state.iteration, dataformats="HWC")


def _render_patch(image: torch.Tensor, label: torch.Tensor, logits: torch.Tensor) -> np.ndarray:
    """Return an RGB image of the slice with the most airway, above a copy with the prediction's errors in color."""
    slice_index = int((label[0] == 1).sum((1, 2)).argmax())
    intensity, classes = image[-1, slice_index].numpy(), label[0, slice_index].numpy()
    is_predicted = (logits[1, slice_index] > logits[0, slice_index]).numpy()
    grayscale = np.repeat(((intensity - intensity.min()) / max(np.ptp(intensity), 1e-6))[..., None], 3, 2)
    overlay = grayscale.copy()
    overlay[classes == 1] = FALSE_NEGATIVE_RGB
    overlay[is_predicted & (classes == 1)] = TRUE_POSITIVE_RGB
    overlay[is_predicted & (classes == 0)] = FALSE_POSITIVE_RGB
    return np.vstack([grayscale, overlay])
