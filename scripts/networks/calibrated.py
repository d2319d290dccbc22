"""Int8 inference of a compact `NaviAirwayNet` whose finest level has been calibrated.

That level makes two thirds of the multiplications. Its feature maps stay in uint8, with their channels last.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from .calibration import Calibration
from .onednn import UINT8_MAX, Encoding, StaticInt8Convolution
from .sparse_decoder import POINTWISE, SparseDecoder

INPUT_ZERO_POINT = 127


class CalibratedNetwork(nn.Module):
    """Evaluates `network` with a `SparseDecoder`. It stores no activations, so threads can share it.

    Args:
        network: a compact `NaviAirwayNet` with folded batch norms, and no dilated branch at its finest level. That
            level is removed from it.
        calibration: measured on `network`.
        max_weight: see `Int8Convolution`.
    """

    def __init__(self, network: Any, calibration: Calibration, max_weight: int) -> None:
        super().__init__()
        encodings = {name: Encoding.from_range(*bounds) for name, bounds in calibration["ranges"].items()}
        build_convolution = partial(StaticInt8Convolution, max_weight=max_weight)
        first, last, upsampler = network.encoders[0].first[0], network.encoders[0].last[0], network.upsamplers[-1]
        input_zero_points = torch.full((2 * first.in_channels,), float(INPUT_ZERO_POINT))
        # oneDNN multiplies four channels at a time, so two voxels along z become the channels of one.
        self.first = build_convolution(
            first.weight.unflatten(4, (2, 2)).permute(0, 5, 1, 2, 3, 4).flatten(1, 2),
            first.bias,
            ([2, 2, 1], [0] * 3, [1] * 3),
            input_encoding=Encoding(1 / input_zero_points, input_zero_points),
            output_encoding=encodings["encoder_hidden"],
        )
        # The skip connection and the upsampled features have the scales of their sum, so their codes can be added.
        merged = encodings["merged"]
        self.skip_scales, self.coarse_encoding = merged.scales, encodings["coarse"]
        self.last = build_convolution(
            last.weight,
            last.bias,
            ([1] * 3,) * 3,
            input_encoding=encodings["encoder_hidden"],
            output_encoding=Encoding(merged.scales, torch.zeros_like(merged.scales)),
        )
        self.upsampler = build_convolution(
            upsampler.weight.permute(2, 3, 4, 1, 0).flatten(0, 3)[..., None, None, None],
            upsampler.bias.repeat(8),
            POINTWISE,
            input_encoding=self.coarse_encoding,
            output_encoding=Encoding(*(values.repeat(8) for values in merged)),
        )
        self.decoder = SparseDecoder(network.decoders[-1], network.head, calibration["gate"], encodings, max_weight)
        self.coarse_levels = network
        del network.encoders[0], network.upsamplers[-1], network.decoders[-1]
        network.head = nn.Identity()

    def forward(self, window: torch.Tensor) -> torch.Tensor:
        """Map a (C, X, Y, Z) window with values in [-1, 1] to its (X, Y, Z) airway probability."""
        codes = np.full((*np.add(window.shape[1:], 2), len(window)), INPUT_ZERO_POINT, np.uint8)
        for index, channel in enumerate(window):
            scaled = channel.clamp(-1, 1).mul_(INPUT_ZERO_POINT).add_(INPUT_ZERO_POINT + 0.5)
            codes[1:-1, 1:-1, 1:-1, index] = scaled.numpy()
        skip = self.last(self.first(codes.reshape(*codes.shape[:2], -1, 2 * len(window))))
        pooled = np.maximum(skip[::2], skip[1::2])
        pooled = np.maximum(pooled[:, ::2], pooled[:, 1::2])
        pooled = np.maximum(pooled[:, :, ::2], pooled[:, :, 1::2])
        coarse = self.coarse_levels((torch.from_numpy(pooled).float() * self.skip_scales).movedim(-1, 0)[None])
        cells = self.upsampler(self.coarse_encoding.encode_values(coarse[0].movedim(0, -1)))
        merged = cells.reshape(*cells.shape[:3], 2, 2, -1).transpose(0, 3, 1, 4, 2, 5).reshape(skip.shape)
        merged += np.minimum(skip, UINT8_MAX - merged)
        return self.decoder.compute_probabilities(merged)
