"""Loading the initial weights when an engine starts."""

import torch
from ignite.engine import Engine, Events

from ..context import RunContext
from ..networks.weights import load_weights


class WeightsLoader:
    """Loads the weights at `path`, if it is not None, at `Events.STARTED`.

    Unlike MONAI's `CheckpointLoader`, it rejects weights that need another overlay: see `load_weights`.
    """

    def __init__(self, network: torch.nn.Module, path: str | None, context: RunContext) -> None:
        self.network, self.path, self.context = network, path, context

    def attach(self, engine: Engine) -> None:
        """Register with `engine`."""
        if self.path is not None:
            engine.add_event_handler(Events.STARTED, load_weights, self.network, self.path, self.context)
