"""Dividing the CPU cores between the network and the data loader."""

import torch
from ignite.engine import Events
from monai.engines import Trainer


class ThreadLimitHandler:
    """Lowers PyTorch's thread count by the loader's worker count during each iteration, to avoid oversubscription."""

    def attach(self, trainer: Trainer) -> None:
        """Register with `trainer`."""
        thread_count = torch.get_num_threads()
        reduced_count = max(thread_count - trainer.data_loader.num_workers, 1)
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: torch.set_num_threads(reduced_count))
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: torch.set_num_threads(thread_count))
