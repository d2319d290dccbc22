"""Saving a checkpoint after each epoch, and resuming from it."""

import logging
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events

from .. import bundle_root
from ..context import RunContext
from ..errors import InputError
from ..migrations import migrate_fixed_settings
from ..networks.weights import read_torch_file
from ..utils.distributed import all_gather_list, get_rank
from ..utils.files import atomic_write
from ..utils.option_checks import check_boolean

logger = logging.getLogger("airway")
MODEL_FILE, CHECKPOINT_FILE = "model.pt", "checkpoint.pt"


class CheckpointHandler:
    """Saves `model.pt`, a bare state dict, and `checkpoint.pt`, the state to resume from, after each epoch.

    Unlike MONAI's `CheckpointSaver` and `CheckpointLoader`, it rejects resuming with different settings.

    Args:
        output_dir: the directory of both files.
        state: the objects with a state dict that the next epoch depends on, including the "network".
        fixed: the settings that must not change on resuming. A module is recorded by its class name.
        resume: resume from the checkpoint, if there is one. If false, an `output_dir` with a model is rejected.
        context: selects the flag syntax in error messages.
    """

    def __init__(
        self, output_dir: str, state: dict[str, Any], fixed: dict[str, Any], resume: bool, context: RunContext
    ) -> None:
        check_boolean("resume", resume)
        self.output_dir, self.state, self.resume, self.context = Path(str(output_dir)), state, resume, context
        self.fixed = {name: _serialize_setting(value) for name, value in fixed.items()}

    def attach(self, trainer: Engine) -> None:
        """Register with `trainer`."""
        trainer.add_event_handler(Events.STARTED, self._start_run)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save_checkpoint)

    def _start_run(self, trainer: Engine) -> None:
        directory = self.output_dir
        if directory.resolve() == Path(bundle_root(), "models"):
            raise InputError(f"output_dir: {directory} contains the bundle's weights, which training never replaces")
        has_checkpoint = (directory / CHECKPOINT_FILE).exists()
        if self.resume and has_checkpoint:
            self._load_checkpoint(trainer)
        elif has_checkpoint or (directory / MODEL_FILE).exists():
            resume_flag = "--resume True" if self.context.under_runner else "--resume"
            hint = f", or add {resume_flag}" if has_checkpoint else ""
            raise InputError(f"output_dir: {directory} already contains a model; choose another{hint}")
        elif self.resume:
            logger.info("%s contains no checkpoint: starting at epoch 1.", directory)
        directory.mkdir(parents=True, exist_ok=True)
        all_gather_list([])  # barrier: no rank may save until all have checked the directory

    def _load_checkpoint(self, trainer: Engine) -> None:
        checkpoint = read_torch_file(self.output_dir / CHECKPOINT_FILE)
        if trainer.state.max_epochs < checkpoint.get("epochs", 0):
            raise InputError(
                f"epochs: must be at least {checkpoint['epochs']}, as in the checkpoint, not {trainer.state.max_epochs}"
            )
        self._check_fixed_settings(migrate_fixed_settings(checkpoint.get("fixed", {})))
        try:
            for name, component in self.state.items():
                component.load_state_dict(checkpoint[name])
        except (RuntimeError, ValueError, KeyError) as error:
            raise InputError(f"{self.output_dir}: the checkpoint is of a different network or optimizer") from error
        trainer.state.epoch, trainer.state.iteration = checkpoint["epoch"], checkpoint["iteration"]
        if get_rank() == 0:
            # model.pt is an epoch behind if the run was killed between the two writes.
            save_atomically(get_cpu_state_dict(self.state["network"]), self.output_dir / MODEL_FILE)
            logger.info("Resuming after epoch %d.", checkpoint["epoch"])

    def _check_fixed_settings(self, stored_settings: dict[str, Any]) -> None:
        hint = "start a new run with the checkpoint's model.pt as --weights"
        for name, value in self.fixed.items():
            if name in stored_settings and (stored_value := stored_settings[name]) != value:
                change = "has other cases" if name.endswith("_cases") else f"has {stored_value}, not {value}"
                raise InputError(f"{name}: the checkpoint {change}; restore the setting, or {hint}")
        if unmatched_names := sorted(self.fixed.keys() ^ stored_settings.keys()):
            raise InputError(
                f"{', '.join(unmatched_names)}: recorded in only one of the checkpoint and fixed_on_resume, "
                f"so it cannot be compared; use the original overlays, or {hint}"
            )

    def _save_checkpoint(self, trainer: Engine) -> None:
        weights = get_cpu_state_dict(self.state["network"])
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise create_divergence_error("the weights are not finite", trainer.state.epoch)
        if get_rank() == 0:
            checkpoint = {name: component.state_dict() for name, component in self.state.items()}
            checkpoint.update(epoch=trainer.state.epoch, iteration=trainer.state.iteration)
            checkpoint.update(epochs=trainer.state.max_epochs, fixed=self.fixed)
            save_atomically(checkpoint, self.output_dir / CHECKPOINT_FILE)
            save_atomically(weights, self.output_dir / MODEL_FILE)


def save_atomically(content: object, path: Path) -> None:
    """Call `torch.save` so that `path` never holds a partial file."""
    with atomic_write(path) as temporary_path:
        torch.save(content, temporary_path)


def get_cpu_state_dict(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the state dict of `network` as contiguous CPU tensors."""
    return {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}


def create_divergence_error(symptom: str, epoch: int) -> InputError:
    """Return the error for a run that showed `symptom` in `epoch`."""
    outcome = f"the checkpoint of epoch {epoch - 1} is kept" if epoch > 1 else "nothing was saved"
    return InputError(f"{symptom} in epoch {epoch}; {outcome}. Start a new run with a lower --learning_rate")


def _serialize_setting(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_serialize_setting(item) for item in value]
    return type(value).__name__ if callable(value) else value
