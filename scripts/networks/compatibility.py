"""Checks that a network accepts the windows it will be given and returns two-class logits."""

from collections.abc import Callable, Mapping
from copy import deepcopy

import numpy as np
import torch
from torch import nn

from ..errors import InputError
from .window_sampler import Size, WindowSampler


def check_input_channels(network: nn.Module, channel_count: int) -> None:
    """Raise `InputError` if the first convolution of `network` does not take `channel_count` channels.

    Call this only to explain a failed forward pass: a network may change its input before that convolution.
    """
    first_conv = next((layer for layer in network.modules() if isinstance(layer, nn.Conv3d)), None)
    if first_conv is not None and first_conv.in_channels != channel_count:
        raise InputError(
            f"network_def: has in_channels={first_conv.in_channels}, but its input has {channel_count} "
            f"channel{'s' * (channel_count != 1)}. TreeFollowingInferer and training give one channel for each of "
            "window_sampler::hu_ranges; other inferers give the channels of preprocessing (see sliding_window.json)"
        )


def check_network_compatibility(
    network: nn.Module, sampler: WindowSampler, sizes: Mapping[str, Size], loss: Callable
) -> None:
    """Raise `InputError` unless `network` maps the sampler's windows to (batch, 2, x, y, z) logits.

    Args:
        network: the network to check. A copy runs on the meta device, so nothing is computed.
        sampler: determines the channel count.
        sizes: window sizes in voxels, by the name of the option that sets each.
        loss: the training loss, which must be callable.
    """
    if not callable(loss):
        raise InputError(f"loss: {loss!r} is not a loss; reference a config id with @, as in --loss @dice_loss")
    meta_network, channel_count = deepcopy(network).to("meta").eval(), len(sampler.hu_ranges)
    for option, size in sizes.items():
        if np.shape(size) not in ((), (3,)) or np.asarray(size).dtype.kind != "i" or np.min(size) < 2:
            raise InputError(f"{option}: must be one integer or three, each at least 2 voxels, not {size!r}")
        shape = np.broadcast_to(size, 3).tolist()
        try:
            logits = meta_network(torch.empty(2, channel_count, *shape, device="meta"))
        except NotImplementedError:  # the network has an operator without a meta implementation
            return
        except (RuntimeError, ValueError) as error:
            check_input_channels(network, channel_count)
            raise InputError(
                f"{option}: the network cannot take windows of {size} voxels; each side must be divisible by 2 "
                f"at each of its levels ({str(error).splitlines()[0]})"
            ) from error
        if isinstance(logits, torch.Tensor) and logits.shape[1] != 2:
            raise InputError(f"network_def: must have out_channels=2, for background and airway, not {logits.shape[1]}")
        if list(getattr(logits, "shape", ())) != [2, 2, *shape]:
            raise InputError(
                f"{option}: for {size} voxels, the network must output two channels of the input's size, "
                f"not {getattr(logits, 'shape', type(logits).__name__)}"
            )
