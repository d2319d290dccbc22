"""Int8 and float32 convolutions for single-window inference on x86 CPUs.

This is the only module that calls PyTorch's private oneDNN operators, which `torch.compile` emits on these CPUs.
Check `is_onednn_available` before using anything else in it.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

REQUIRED_OPERATORS = {
    "mkldnn": ("_convolution_pointwise", "_convolution_transpose_pointwise"),
    "onednn": ("qconv_prepack", "qconv_pointwise"),
}
UINT8_MAX = 255
EPSILON = 1e-12
CHUNK_ELEMENTS = 2**16  # a chunk of this many floats stays in a core's cache between scaling and casting


def is_onednn_available() -> bool:
    """Return whether the CPU has AVX2 or AVX-512 and this PyTorch build has all `REQUIRED_OPERATORS`."""
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and all(
            hasattr(getattr(torch.ops, namespace), name)
            for namespace, names in REQUIRED_OPERATORS.items()
            for name in names
        )
    )


def detect_max_int8_weight() -> int:
    """Return the largest quantized weight that cannot overflow on this CPU: 127 with VNNI, otherwise 63.

    Without VNNI, pairs of products are accumulated in 16 bits and saturate. A test convolution detects this.
    """
    ones = torch.ones(32, 32, 3, 3, 3)
    output = Int8Convolution(ones, None, ([1] * 3, [0] * 3, [1] * 3), 127)(ones[:1])
    return 127 if torch.allclose(output, ones[0].sum(), rtol=0.01) else 63


class FloatConvolution(nn.Module):
    """Runs a zero-padded float32 convolution on oneDNN, for the layers of an int8 network that are not quantized.

    For a batch of one, `nn.Conv3d` dispatches to a kernel that is ten times slower.
    """

    def __init__(self, convolution: nn.Conv3d | nn.ConvTranspose3d) -> None:
        super().__init__()
        self.convolution, self.weight, self.bias = convolution, convolution.weight, convolution.bias
        ops, is_transposed = torch.ops.mkldnn, convolution.transposed
        self.operator = ops._convolution_transpose_pointwise if is_transposed else ops._convolution_pointwise
        paddings = [convolution.padding, *[convolution.output_padding] * is_transposed]
        self.geometry = (*paddings, convolution.stride, convolution.dilation, convolution.groups)

    def forward(self, features: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        """Convolve (B, C, X, Y, Z) features, with the same arguments and result as the wrapped module."""
        if output_size is not None:  # `nn.ConvTranspose3d` derives its output padding from `output_size`
            return self.convolution(features, output_size)
        return self.operator(features, self.weight, self.bias, *self.geometry, "none", [], "")


class _Int8Kernel:
    """A kernel that is quantized per output channel. `Int8Convolution` documents the arguments."""

    def __init__(self, weight: torch.Tensor, geometry: tuple, max_weight: int) -> None:
        self.geometry = (*geometry, 1)
        self.scales = weight.flatten(1).abs().amax(1).clamp(min=EPSILON) / max_weight
        scaled_kernels = (weight.flatten(2) / self.scales[:, None, None]).clamp(-max_weight, max_weight)
        self.values = _round_preserving_sum(scaled_kernels).reshape(weight.shape)
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)
        self._packed_values: dict[tuple[bool, torch.Size], torch.Tensor] = {}

    def convolve_codes(
        self, inputs: torch.Tensor, scale: float, zero_point: int, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        """Convolve (1, C, X, Y, Z) uint8 `inputs`. An output `dtype` of uint8 rounds and saturates."""
        cache_key = (zero_point > 0, inputs.shape)  # the optimal weight layout depends on both
        if cache_key not in self._packed_values:
            self._packed_values[cache_key] = torch.ops.onednn.qconv_prepack(
                self.values, self.scales, scale, zero_point, *self.geometry, inputs.shape
            )
        weights = (self._packed_values[cache_key], self.scales, self._zero_points, bias)
        output_format = (1.0, 0, None if dtype == torch.uint8 else dtype)  # scale, zero point and dtype
        return torch.ops.onednn.qconv_pointwise.default(
            inputs, scale, zero_point, *weights, *self.geometry, *output_format, "none", [], ""
        )


class Encoding(NamedTuple):
    """The uint8 encoding of C channels: `value = (code - zero_points) * scales`."""

    scales: torch.Tensor
    zero_points: torch.Tensor

    @classmethod
    def from_range(cls, low: torch.Tensor, high: torch.Tensor) -> "Encoding":
        """Return the encoding that spans the (C,) `low` and `high`, and 0."""
        low = low.clamp(max=0)
        scales = (high.clamp(min=EPSILON) - low) / UINT8_MAX
        return cls(scales, (-low / scales).round())

    def encode_values(self, values: torch.Tensor) -> np.ndarray:
        """Return the saturated uint8 codes of (..., C) `values`."""
        return torch.addcdiv(self.zero_points + 0.5, values, self.scales).clamp_(0, UINT8_MAX).numpy().astype(np.uint8)


class StaticInt8Convolution:
    """A statically quantized 3-D convolution from codes to codes, which needs no pass over float32 features.

    Padding is with code 0, so the caller pads an input that has zero points. An output without them includes a ReLU.

    Args:
        weight: see `Int8Convolution`, also for `bias`, `geometry` and `max_weight`.
        input_encoding: the encoding of the input.
        output_encoding: the encoding of the output. None gives float32 values.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor,
        geometry: tuple,
        max_weight: int,
        input_encoding: Encoding,
        output_encoding: Encoding | None,
    ) -> None:
        self.dtype = torch.float32 if output_encoding is None else torch.uint8
        scales, zero_points = output_encoding or (torch.ones_like(bias), 0)
        factors = input_encoding.scales / scales[:, None]
        self.kernel = _Int8Kernel(weight * factors[..., None, None, None], geometry, max_weight)
        zero_response = self.kernel.values.sum((2, 3, 4)).float() @ input_encoding.zero_points * self.kernel.scales
        self.bias = bias / scales + zero_points - zero_response

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        """Convolve contiguous (X, Y, Z, C) `codes`. The result has its channels last too."""
        inputs = torch.from_numpy(codes[None].transpose(0, 4, 1, 2, 3))
        return self.kernel.convolve_codes(inputs, 1.0, 0, self.bias, self.dtype).numpy()[0].transpose(1, 2, 3, 0)


class Int8Convolution(nn.Module):
    """A dynamically quantized 3-D convolution with float32 input and output, two to four times as fast as float32.

    It needs no calibration. Each window is quantized over its own range, so its result is independent of other windows.

    Args:
        weight: (out_channels, in_channels, X, Y, Z) float32 kernel.
        bias: (out_channels,) float32 bias, or None.
        geometry: stride, zero padding and dilation, with three values each.
        max_weight: largest magnitude of a quantized weight; see `detect_max_int8_weight`.
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, geometry: tuple, max_weight: int) -> None:
        super().__init__()
        # All input channels share one quantization range. Each is first multiplied by the norm of its weights, so that
        # a channel with large values and small weights does not dominate the range.
        channel_norms = weight.square().sum((0, 2, 3, 4)).sqrt().clamp(min=EPSILON)
        self.channel_norms, self.bias = channel_norms.numpy(), bias
        self.kernel = _Int8Kernel(weight / channel_norms[:, None, None, None], geometry, max_weight)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Convolve (B, C, X, Y, Z) float32 features, quantizing each batch item separately."""
        if len(features) > 1:  # a network may stack several views of one window
            return torch.cat([self(item) for item in features.split(1)])
        return self.kernel.convolve_codes(*self._quantize_input(features), self.bias, torch.float32)

    def _quantize_input(self, features: torch.Tensor) -> tuple[torch.Tensor, float, int]:
        """Quantize (1, C, X, Y, Z) features times `channel_norms`. Returns the uint8 tensor, scale and zero point."""
        (channels_last,) = features.movedim(1, -1)
        rows = channels_last.reshape(-1, *channels_last.shape[-2:])  # long rows vectorize well
        # Most inputs follow a ReLU, and a global minimum is faster than one per channel.
        low = 0 if rows.numpy().min() >= 0 else float((rows.amin(0).numpy() * self.channel_norms).min())
        high = max(float((rows.amax(0).numpy() * self.channel_norms).max()), EPSILON)
        scale = (high - low) / (UINT8_MAX - 1)  # one level is reserved, because the zero point is rounded up
        if not np.isfinite(scale):  # e.g. weights from a diverged run: propagate NaN, as float32 would
            return features.to(torch.uint8), np.nan, 0
        zero_point = int(np.ceil(-low / scale))
        factors = torch.from_numpy((self.channel_norms[None] / np.float32(scale)).repeat(rows.shape[1], 0))
        offsets, quantized = torch.full_like(factors, zero_point + 0.5), np.empty(rows.shape, np.uint8)
        rows_per_chunk = max(CHUNK_ELEMENTS // factors.numel(), 1)
        for start in range(0, len(rows), rows_per_chunk):
            chunk = slice(start, start + rows_per_chunk)
            quantized[chunk] = torch.addcmul(offsets, rows[chunk], factors).numpy()
        return torch.from_numpy(quantized).view(1, *channels_last.shape).movedim(-1, 1), scale, zero_point


def _round_preserving_sum(kernels: torch.Tensor) -> torch.Tensor:
    """Round to int8 by the largest remainder method, which preserves the sum along the last axis.

    Feature maps are smooth, so an error in a kernel's sum matters more than errors in its individual weights.
    """
    floors = kernels.contiguous().floor()
    remainders, order = (kernels - floors).sort(descending=True, stable=True)
    rounds_up = torch.arange(kernels.shape[-1]) < remainders.sum(-1, keepdim=True).round()
    return floors.scatter_add_(-1, order, rounds_up.float()).to(torch.int8)
