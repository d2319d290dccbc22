"""Data-parallel training under `torchrun`."""

import torch
from ignite.engine import Events
from monai.engines import Trainer
from torch.nn.parallel import DistributedDataParallel

from ..errors import InputError
from ..utils.distributed import init_distributed, is_torchrun_launched


def wrap_distributed(network: torch.nn.Module, device: torch.device) -> DistributedDataParallel:
    """Initialize the process group, and return `network` on `device` wrapped in `DistributedDataParallel`."""
    if not is_torchrun_launched():
        raise InputError("multi_gpu_train.json must be run with torchrun")
    init_distributed(device)
    return DistributedDataParallel(network.to(device), device_ids=[device] if device.type == "cuda" else None)


class BroadcastBuffersHandler:
    """Broadcasts rank 0's batch norm statistics after each epoch, so all ranks validate and label with one network."""

    def attach(self, trainer: Trainer) -> None:
        """Register for the last iteration of each epoch, which precedes all `EPOCH_COMPLETED` handlers."""
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=trainer.state.epoch_length), self._broadcast_buffers)

    def _broadcast_buffers(self, trainer: Trainer) -> None:
        for buffer in trainer.network.buffers():
            torch.distributed.broadcast(buffer, 0)
