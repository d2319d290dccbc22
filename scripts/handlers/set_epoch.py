"""Per-epoch state of the data loader and the random number generator."""

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import Trainer

from ..utils.distributed import get_rank


class SetEpochHandler:
    """Calls `set_epoch()` on the sampler and the dataset at `EPOCH_STARTED`, and reseeds PyTorch.

    MONAI calls it only on a `DistributedSampler`, so every epoch would otherwise repeat the patches of epoch 1.
    """

    def attach(self, trainer: Trainer) -> None:
        """Register with `trainer`."""
        trainer.add_event_handler(Events.EPOCH_STARTED, self._set_epoch)

    def _set_epoch(self, trainer: Trainer) -> None:
        loader, epoch = trainer.data_loader, trainer.state.epoch
        loader.sampler.set_epoch(epoch)
        loader.dataset.set_epoch(epoch)
        # Makes dropout reproducible in a resumed run.
        torch.manual_seed(np.random.default_rng([loader.dataset.seed, epoch, get_rank()]).integers(2**31))
