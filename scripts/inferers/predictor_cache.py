"""Reuse of a `Predictor` between scans, because folding and quantizing a network takes as long as several windows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..networks.predictor import Predictor

_CACHE: WeakKeyDictionary[nn.Module, tuple[list, torch.Tensor, Predictor]] = WeakKeyDictionary()


@contextmanager
def acquire_predictor(network: nn.Module, **options: Any) -> Iterator[Predictor]:
    """Yield `Predictor(network, **options)` for exclusive use.

    The previous one is reused unless the options, the thread count or the network's weights, modules, hooks or scalar
    attributes have changed. Weights are compared by value, because a write to `.data` leaves no other trace.
    """
    network = getattr(network, "predictor", network)  # MONAI Deploy wraps a TorchScript module in its `Model`
    tensors = [tensor.detach().flatten() for tensor in (*network.parameters(), *network.buffers())]
    weights = torch.cat(tensors) if tensors else torch.empty(0)
    settings = [
        options,
        torch.get_num_threads(),
        weights.device,
        weights.dtype,
        *map(_describe_module, network.modules()),
    ]
    entry = _CACHE.pop(network, None)
    if entry is None or entry[0] != settings or not torch.equal(entry[1], weights):
        entry = settings, weights, Predictor(network, **options)
    yield entry[2]
    _CACHE[network] = entry


def _describe_module(module: nn.Module) -> list:
    scalars = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
    return [type(module), module.extra_repr(), scalars, list(module._forward_hooks), list(module._forward_pre_hooks)]
