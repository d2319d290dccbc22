"""The recurrent convolutional layers of Wang C. et al.'s spatial FCN (section 2.2)."""

import torch
from torch import nn

SPATIAL_AXES = (2, 3, 4)


class RecurrentLayer(nn.Module):
    """Adds to each slice the rectified convolution of the previous, already updated slice (Eq. 1).

    Args:
        channels: number of input and output channels.
        axis: axis of the (B, C, X, Y, Z) features along which slices are taken: 2, 3 or 4.
        reverse: iterate from the last slice to the first.
        kernel_size: size of the in-plane kernel.
    """

    def __init__(self, channels: int, axis: int, reverse: bool, kernel_size: int) -> None:
        super().__init__()
        self.axis, self.reverse = axis, reverse
        shape = [1 if spatial_axis == axis else kernel_size for spatial_axis in SPATIAL_AXES]
        self.convolution = nn.Conv3d(channels, channels, shape, padding="same", bias=False)  # type: ignore[arg-type]
        with torch.no_grad():
            self.convolution.weight *= 0.3  # the updates are non-negative and accumulate over all slices of six layers

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Map (B, C, X, Y, Z) features to features of the same shape."""
        slices = list(features.split(1, self.axis))
        if self.reverse:
            slices.reverse()
        for index in range(1, len(slices)):
            slices[index] = slices[index] + self.convolution(slices[index - 1]).relu()
        if self.reverse:
            slices.reverse()
        return torch.cat(slices, self.axis)


def build_recurrent_layers(channels: int, kernel_size: int = 3) -> nn.Sequential:
    """Build six `RecurrentLayer`s, one in each direction along each spatial axis."""
    return nn.Sequential(
        *(RecurrentLayer(channels, axis, reverse, kernel_size) for axis in SPATIAL_AXES for reverse in (False, True))
    )


def with_recurrent_layers(network: nn.Module, after: str, channels: int, kernel: int = 3) -> nn.Module:
    """Insert the six recurrent layers into any network, in place.

    Args:
        network: the network to modify.
        after: dotted name of the submodule whose output the layers receive.
        channels: number of output channels of that submodule.
        kernel: size of the in-plane kernel.

    Returns:
        `network`.

    Raises:
        AttributeError: if `network` has no submodule named `after`.
    """
    block = network.get_submodule(after)
    extended_block = nn.Sequential(block, build_recurrent_layers(channels, kernel))
    # Some networks, such as DynUNet, register one block under two names.
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if module is block:
            parent_name, _, child_name = name.rpartition(".")
            setattr(network.get_submodule(parent_name), child_name, extended_block)
    return network
