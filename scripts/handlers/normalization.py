"""Freezing batch normalization statistics."""

from typing import Any

import torch
from ignite.engine import Engine


class FreezeBatchNormHandler:
    """Makes the batch norm layers of `network` use their running statistics from `from_epoch` on; never if it is None.

    The statistics of a small batch vary widely between mediastinum and lung, and are not available in inference.
    """

    def __init__(self, network: torch.nn.Module, from_epoch: float | None) -> None:
        self.network, self.from_epoch = network, from_epoch

    def attach(self, trainer: Engine) -> None:
        """Register forward pre-hooks, because `trainer` calls `network.train()` at each iteration."""
        if self.from_epoch is None:
            return

        def update_training_mode(layer: torch.nn.Module, _: Any) -> None:
            layer.training = layer.training and trainer.state.epoch < self.from_epoch

        for layer in self.network.modules():
            if isinstance(layer, torch.nn.BatchNorm3d):
                layer.register_forward_pre_hook(update_training_mode)
