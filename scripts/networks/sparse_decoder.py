"""Int8 evaluation of a compact network's finest decoder and head, only in and around airways.

Nine tenths of their output is background. A cell is a voxel of their half-resolution feature maps.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn

from .onednn import Encoding, StaticInt8Convolution

POINTWISE = ([1] * 3, [0] * 3, [1] * 3)  # stride, padding and dilation
MIN_EXPANDED_PROBABILITY = 0.05
BATCH_STEP, MAX_BATCH_SIZE = 48, 960  # in cells; oneDNN compiles a kernel for each size
KERNEL_OFFSETS = np.array(list(product((-1, 0, 1), repeat=3)))
IS_FACE_OFFSET = np.abs(KERNEL_OFFSETS).sum(1) == 1


class SparseDecoder:
    """Evaluates the cells that a gate selects, and then repeatedly the neighbors of those that may be airway.

    The gate only has to select one cell near each part of an airway. It does not contribute to any probability.

    Args:
        decoder: a `FeatureExtractor` with folded batch norms and no dilated branch.
        head: a `SubVoxelHead`.
        gate: see `Calibration`. Its output is positive where an airway is likely.
        encodings: of the feature maps "merged" (the input), "gate_hidden" and "decoder_hidden".
        max_weight: see `Int8Convolution`.
    """

    def __init__(
        self,
        decoder: Any,
        head: Any,
        gate: Sequence[tuple[torch.Tensor, torch.Tensor]],
        encodings: Mapping[str, Encoding],
        max_weight: int,
    ) -> None:
        merged, hidden, gate_hidden = encodings["merged"], encodings["decoder_hidden"], encodings["gate_hidden"]
        self.padding_codes = merged.zero_points.byte().numpy()
        self.gate_first, self.gate_last = (
            StaticInt8Convolution(weight[..., None, None, None], bias, POINTWISE, max_weight, *layer_encodings)
            for (weight, bias), layer_encodings in zip(gate, [(merged, gate_hidden), (gate_hidden, None)], strict=True)
        )
        # The 27 neighbors of each cell are gathered along the first two axes of a volume whose third axis is the cells.
        self.first, self.last = (
            StaticInt8Convolution(layer.weight.flatten(2, 3)[..., None], layer.bias, POINTWISE, max_weight, *pair)
            for layer, pair in [(decoder.first[0], (merged, hidden)), (decoder.last[0], (hidden, None))]
        )
        self.head_weight, self.head_bias = (
            parameter.unflatten(0, (2, 8)).diff(dim=0)[0]  # airway minus background
            for parameter in (head.logits.weight.flatten(1), head.logits.bias)
        )

    def compute_probabilities(self, codes: np.ndarray) -> torch.Tensor:
        """Map the (X, Y, Z, C) `codes` of the input to the (2X, 2Y, 2Z) airway probability."""
        x, y, z, channel_count = codes.shape
        # Cells are flat indices into the grid with a padding of 1.
        padded_shape, offsets = (x + 2, y + 2, z + 2), (KERNEL_OFFSETS @ ((y + 2) * (z + 2), z + 2, 1))[:, None]
        inputs = np.tile(self.padding_codes, z + 2)[None].repeat((x + 2) * (y + 2), 0).reshape(-1, channel_count)
        inputs.reshape(*padded_shape, channel_count)[1:-1, 1:-1, 1:-1] = codes
        hidden, face_offsets = np.zeros_like(inputs), offsets[IS_FACE_OFFSET]
        lacks_hidden = _pad_flags(np.ones((x, y, z), bool))
        lacks_output = lacks_hidden.copy()
        candidates = _pad_flags(self.gate_last(self.gate_first(codes))[..., 0] > 0).nonzero()[0]
        rounds = [(candidates[:0], np.zeros((0, 8), np.float32))]
        while len(cells := _take_pending_cells(lacks_output, candidates)):
            if len(new_cells := _take_pending_cells(lacks_hidden, cells + offsets)):
                hidden[new_cells] = _convolve_cells(self.first, inputs, new_cells, offsets)
            outputs = torch.from_numpy(_convolve_cells(self.last, hidden, cells, offsets)).relu_()
            values = nn.functional.linear(outputs, self.head_weight, self.head_bias).sigmoid_().numpy()
            rounds.append((cells, values))
            # A cell's eight flags are read as one integer, because a reduction over a short axis is slow.
            is_expanded = (values > MIN_EXPANDED_PROBABILITY).view(np.uint64)[:, 0] > 0
            candidates = cells.compress(is_expanded) + face_offsets
        cells, values = map(np.concatenate, zip(*rounds, strict=True))
        i, j, k = np.unravel_index(cells - offsets[-1], padded_shape)
        probabilities = np.zeros((x, 2, y, 2, z, 2), np.float32)
        probabilities.view(np.uint64)[i, :, j, :, k, 0] = values.view(np.uint64).reshape(-1, 2, 2)  # pairs along z
        return torch.from_numpy(probabilities).view(2 * x, 2 * y, 2 * z)


def _convolve_cells(
    convolution: StaticInt8Convolution, codes: np.ndarray, cells: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return the (n, out_channels) output at n `cells`, whose neighbors at (27, 1) `offsets` index rows of `codes`."""
    padded_cells, outputs = cells.take(np.arange(len(cells) + -len(cells) % BATCH_STEP), mode="clip"), []
    for start in range(0, len(cells), MAX_BATCH_SIZE):
        batch = codes.take(padded_cells[start : start + MAX_BATCH_SIZE] + offsets, 0, mode="clip")
        outputs.append(convolution(batch.reshape(9, 3, *batch.shape[1:]))[0, 0])
    return (np.concatenate(outputs) if len(outputs) > 1 else outputs[0])[: len(cells)]


def _pad_flags(flags: np.ndarray) -> np.ndarray:
    """Return `np.pad(flags, 1).ravel()`, without the overhead of `np.pad`."""
    padded = np.zeros([size + 2 for size in flags.shape], bool)
    padded[1:-1, 1:-1, 1:-1] = flags
    return padded.ravel()


def _take_pending_cells(is_pending: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return the distinct `cells` that are set in `is_pending`, in ascending order, and clear them there."""
    was_pending = is_pending.copy()
    is_pending[cells.ravel()] = False
    return (was_pending != is_pending).nonzero()[0]
