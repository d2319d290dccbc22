"""NaviAirway's U-Net of feature extractors (Wang A. et al., section III-A)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from .recurrent import build_recurrent_layers

NORM_GROUPS = 8
EXCITATION_WIDTH = 8


def build_conv_block(
    in_channels: int, out_channels: int, norm: str, *, dilation: int = 1, stride: int = 1
) -> nn.Sequential:
    """Build a normalized convolution with ReLU.

    Group norm precedes the convolution, as in the paper. Batch norm follows it, so that it can be folded for inference.

    Raises:
        ValueError: if `norm` is neither "batch" nor "group".
    """
    convolution = nn.Conv3d(
        in_channels, out_channels, 2 + stride, stride, padding=dilation, dilation=dilation, bias=False
    )
    if norm == "batch":
        return nn.Sequential(convolution, nn.BatchNorm3d(out_channels), nn.ReLU(inplace=True))
    if norm == "group":
        groups = 1 if in_channels % NORM_GROUPS else NORM_GROUPS
        return nn.Sequential(nn.GroupNorm(groups, in_channels), convolution, nn.ReLU(inplace=True))
    raise ValueError(f"norm must be 'batch' or 'group', not {norm!r}")


class SqueezeExcitation(nn.Module):
    """Scales each channel by a gate computed from the whole window."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.Linear(channels, EXCITATION_WIDTH, bias=False),
            nn.ReLU(),
            nn.Linear(EXCITATION_WIDTH, channels, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Map (B, C, X, Y, Z) features to gated features of the same shape."""
        return features * self.gate(features.mean((2, 3, 4)))[:, :, None, None, None]


class FeatureExtractor(nn.Module):
    """Two convolution blocks with a residual dilated block and squeeze-and-excitation between them.

    `dilation=0` omits the residual branch. `stride` applies to the first block.
    """

    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int, norm: str, dilation: int, stride: int = 1
    ) -> None:
        super().__init__()
        self.first = build_conv_block(in_channels, hidden_channels, norm, stride=stride)
        self.context = None
        if dilation:
            self.context = nn.Sequential(
                build_conv_block(hidden_channels, hidden_channels, norm, dilation=dilation),
                SqueezeExcitation(hidden_channels),
            )
        self.last = build_conv_block(hidden_channels, out_channels, norm)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Map (B, in_channels, X, Y, Z) features to `out_channels`, with the spatial size divided by `stride`."""
        features = self.first(features)
        if self.context is not None:
            features = features + self.context(features)
        return self.last(features)


class SubVoxelHead(nn.Module):
    """Sub-pixel output layer: predicts both classes for the 2x2x2 voxels of each half-resolution feature cell."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.logits = nn.Conv3d(in_channels, 2 * 8, 1)
        with torch.no_grad():
            self.logits.get_parameter("bias")[8:] -= 4  # initialize with a low prior for the airway class

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Map (B, C, X, Y, Z) features to (B, 2, 2X, 2Y, 2Z) logits."""
        batch_size, _, x, y, z = features.shape
        # Use a matrix product: on one thread, a 1x1x1 convolution dispatches to a kernel that is ten times slower.
        cells = nn.functional.linear(features.permute(0, 2, 3, 4, 1), self.logits.weight.flatten(1), self.logits.bias)
        cells = cells.reshape(batch_size, x, y, z, 2, 2, 2, 2)
        return cells.permute(0, 4, 1, 5, 2, 6, 3, 7).reshape(batch_size, 2, 2 * x, 2 * y, 2 * z)


class NaviAirwayNet(nn.Module):
    """A 3-D U-Net of `FeatureExtractor` blocks. The defaults give the paper's network.

    The attribute names of this class and its blocks are the keys of stored state dicts, and must not change.

    Args:
        in_channels: number of input channels.
        widths: number of channels at each level, finest first. Each side of a window must be a multiple of
            `2 ** (len(widths) - 1)`, or of twice that if `compact`.
        dilations: dilation of the dilated convolution, for all levels or per level. 0 omits that convolution and its
            squeeze-and-excitation.
        norm: "group" or "batch".
        compact: run at half resolution with a `SubVoxelHead`, and add the skip connections instead of concatenating
            them. On a CPU, a wide convolution at half resolution is as fast as a narrow convolution at full
            resolution.
        recurrent: insert Wang C. et al.'s recurrent layers after the deepest encoder.

    Raises:
        ValueError: if `dilations` and `widths` differ in length, `norm` is unknown or `recurrent` is not a bool.
    """

    def __init__(
        self,
        in_channels: int = 1,
        widths: Sequence[int] = (32, 64, 128, 256),
        dilations: int | Sequence[int] = 4,
        norm: str = "group",
        compact: bool = False,
        recurrent: bool = False,
    ) -> None:
        super().__init__()
        dilations = [dilations] * len(widths) if isinstance(dilations, int) else dilations
        if len(dilations) != len(widths):
            raise ValueError(f"widths {list(widths)} and dilations {list(dilations)} must have the same length")
        if not isinstance(recurrent, bool):  # the bundle runner parses `false` as a string
            raise ValueError(f"recurrent must be True or False, not {recurrent!r}")
        self.compact = compact
        self.encoders, self.upsamplers, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, (input_width, width) in enumerate(pairwise([in_channels, *widths])):
            hidden_width, stride = (width, 1 if level else 2) if compact else (width // 2, 1)
            self.encoders.append(FeatureExtractor(input_width, hidden_width, width, norm, dilations[level], stride))
        for level in reversed(range(len(widths) - 1)):
            width, coarser_width = widths[level], widths[level + 1]
            if compact:
                self.upsamplers.append(nn.ConvTranspose3d(coarser_width, width, 2, 2))
            else:
                self.upsamplers.append(nn.ConvTranspose3d(coarser_width, coarser_width, 4, 2, 1))
            merged_width = width if compact else width + coarser_width
            self.decoders.append(FeatureExtractor(merged_width, width, width, norm, dilations[level]))
        self.recurrent = build_recurrent_layers(widths[-1]) if recurrent else nn.Identity()
        self.head = SubVoxelHead(widths[0]) if compact else nn.Conv3d(widths[0], 2, 3, padding=1)
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Map (B, in_channels, X, Y, Z) windows to (B, 2, X, Y, Z) logits of background and airway.

        The parameter name `windows` is also the input name of ONNX exports.
        """
        features = windows.contiguous(memory_format=torch.channels_last_3d)
        skips: list[torch.Tensor] = []
        for level, encoder in enumerate(self.encoders):
            if level > 0:
                skips.append(features)
                features = nn.functional.max_pool3d(features, 2)
            features = encoder(features)
        features = self.recurrent(features)
        for upsampler, decoder in zip(self.upsamplers, self.decoders):  # noqa: B905 (TorchScript has no strict zip)
            skip, features = skips.pop(), upsampler(features)
            features = decoder(skip + features if self.compact else torch.cat([skip, features], 1))
        return self.head(features)
