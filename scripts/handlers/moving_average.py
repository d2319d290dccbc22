"""An exponential moving average of the network's weights."""

import torch
from ignite.engine import Engine, Events

from ..errors import check_number


class MovingAverageHandler:
    """Keeps the weights and batch norm statistics of `average` at a moving average of `network`.

    While the learning rate is high, the average is a better teacher than the latest weights. Unlike Ignite's
    `EMAHandler`, this handler starts from the weights that the run has loaded.

    Args:
        network: the network being trained.
        average: a network with the same architecture.
        momentum: the weight of each new iteration.
    """

    def __init__(self, network: torch.nn.Module, average: torch.nn.Module, momentum: float) -> None:
        check_number("average_momentum", momentum, 0, 1)
        self.network, self.average, self.momentum = network, average, momentum

    def attach(self, trainer: Engine) -> None:
        """Register with `trainer`, after the handlers that load weights."""
        trainer.add_event_handler(Events.STARTED, self._initialize_average)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._update_average)

    def _initialize_average(self, trainer: Engine) -> None:
        self.average.to(trainer.state.device).load_state_dict(self.network.state_dict())
        self.average_tensors, self.latest_tensors = (
            [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
            for network in (self.average, self.network)
        )

    def _update_average(self) -> None:
        torch._foreach_lerp_(self.average_tensors, self.latest_tensors, self.momentum)
