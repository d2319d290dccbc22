"""Loading weights into a network, after checking that they belong to it."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch

from ..context import RunContext
from ..errors import InputError
from ..migrations import migrate_config
from ..utils.config import restore_bundle_targets
from ..utils.threads import limit_to_one_thread
from .upstream_checkpoint import convert_upstream_checkpoint, is_upstream_checkpoint

OVERLAY_FILE = "overlay.json"  # written by training next to weights that need a non-default network or sampler


def read_torch_file(path: Path) -> Any:
    """Return the tensors and plain values in a file saved by `torch.save`, on the CPU. No code in it is executed."""
    if not path.is_file():
        raise InputError(f"{path}: the weights file is missing")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        raise InputError(f"{path}: not a weights file (damaged, truncated, or a Git LFS pointer)") from error


def load_weights(network: torch.nn.Module, path: str | Path, context: RunContext) -> None:
    """Load a bare state dict, or a checkpoint saved by NaviAirway's authors, into `network`.

    Raises:
        InputError: if the file is unreadable, has non-finite values, does not match `network`, or has an
            `overlay.json` next to it that the config in `context` does not apply.
    """
    path = Path(str(path))
    state = read_torch_file(path)
    _check_overlay(path, context)
    hint = "pass the overlays and overrides that the weights were trained with"
    if is_upstream_checkpoint(state):
        state, hint = convert_upstream_checkpoint(state), "a checkpoint of NaviAirway's authors needs naviairway.json"
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise InputError(f"{path}: the weights must be a bare state dict that maps names to tensors")
    expected_shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    actual_shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    for name in [*expected_shapes, *actual_shapes]:
        if expected_shapes.get(name) != actual_shapes.get(name):
            raise InputError(
                f"{path}: the weights do not match the network: {name} is {actual_shapes.get(name, 'absent')} "
                f"in the file and {expected_shapes.get(name, 'absent')} in network_def; {hint}"
            )
    with limit_to_one_thread():
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise InputError(f"{path}: the weights contain values that are not finite")
        network.load_state_dict(state)


def _check_overlay(weights_path: Path, context: RunContext) -> None:
    """Raise `InputError` if the config in `context` differs from the `overlay.json` next to `weights_path`.

    A different spacing, HU range or dilation changes no tensor's shape, and would give a plausible but wrong mask.
    """
    overlay_path = weights_path.with_name(OVERLAY_FILE)
    if overlay_path.is_file():
        trained_config = migrate_config(restore_bundle_targets(json.loads(overlay_path.read_bytes())))
        running_config = json.loads(json.dumps(context.config, default=str))
        for id in ("network_def", "window_sampler"):
            if id in trained_config and trained_config[id] != running_config.get(id):
                hint = context.format_overlay_hint(overlay_path)
                raise InputError(f"{weights_path} was trained with another {id}: {hint}")
