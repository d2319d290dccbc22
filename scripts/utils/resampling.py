"""Separable cubic resampling between axis-aligned grids, with one weight matrix per axis.

The contract for axes and spacing: after preprocessing, a volume has the orientation closest to RAS that permuting and
flipping its stored axes can give. Every derived grid has the same axis directions and the same origin (the center of
the first voxel), so an index times the grid's spacing is an offset from that origin in millimeters.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

BAND_ROW_COUNT = 16  # rows of a weight matrix per product; fewer skip more zeros, but multiply less efficiently


def respace_affine(affine: np.ndarray, spacing_mm: float | np.ndarray) -> np.ndarray:
    """Return the (4, 4) affine with the axis directions and origin of `affine`, and a spacing of `spacing_mm`."""
    return affine @ np.diag([*(spacing_mm / np.linalg.norm(affine[:3, :3], axis=0)), 1.0])


def compute_resampled_shape(
    shape: Sequence[int], spacing_mm: np.ndarray, new_spacing_mm: float | np.ndarray
) -> np.ndarray:
    """Return the (3,) shape of the grid at `new_spacing_mm` whose last voxel is nearest to that of the input grid."""
    return np.rint((np.array(shape) - 1) * spacing_mm / new_spacing_mm).astype(int) + 1


def compute_cubic_weights(positions: np.ndarray, length: int, step: float = 1.0) -> tuple[slice, np.ndarray]:
    """Compute Catmull-Rom interpolation weights along one axis.

    Args:
        positions: (P,) continuous input indices to sample. Those outside the axis are clamped to its ends.
        length: The number of input voxels along the axis.
        step: The output spacing in input voxels. Above 1, it widens the kernel to prevent aliasing.

    Returns:
        The slice of the S input voxels that the kernel covers, and the (P, S) weights, whose rows sum to 1.
    """
    width = max(step, 1.0)
    positions = np.clip(positions, 0, length - 1)
    span = slice(max(int(positions.min() - 2 * width) + 1, 0), min(int(positions.max() + 2 * width) + 1, length))
    x = np.abs(positions[:, None] - np.arange(span.start, span.stop)) / width
    weights = np.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0))
    return span, weights / weights.sum(1, keepdims=True)


def apply_along_axes(volume: torch.Tensor, matrices: Sequence[np.ndarray]) -> torch.Tensor:
    """Multiply each axis of an (x, y, z) volume by its (output length, input length) matrix. Returns float32."""
    volume = volume.float()
    for matrix in matrices:
        volume = torch.tensordot(volume, copy_to_device(matrix.astype(np.float32), volume.device), dims=([0], [1]))
    return volume


def resample_box(
    volume: torch.Tensor,
    step: np.ndarray,
    corner: Sequence[int] | np.ndarray,
    shape: Sequence[int] | np.ndarray,
    kernels: Sequence[np.ndarray] = (),
) -> torch.Tensor:
    """Resample one box of a volume, or a batch of boxes, with Catmull-Rom interpolation.

    Args:
        volume: (x, y, z) input. Only the voxels that the boxes need are read.
        step: (3,) output spacing, in input voxels.
        corner: (3,) or (B, 3) index of each box's first voxel on the output grid.
        shape: (3,) size of the box, in output voxels.
        kernels: odd-length filters that are applied to the first axes of `volume` before it is interpolated.

    Returns:
        A float32 tensor of `shape` or (B, *shape), on the device of `volume`.
    """
    corners = np.reshape(corner, (-1, 3))
    x_axis, y_axis, z_axis = (
        _get_axis_weights(tuple(starts), size, axis_step, length, tuple(kernel))
        for starts, size, axis_step, length, kernel in zip(
            corners.T.tolist(), shape, step, volume.shape, [*kernels, (), (), ()][:3], strict=True
        )
    )
    crops = [volume[spans] for spans in zip(x_axis.spans, y_axis.spans, z_axis.spans, strict=True)]
    boxes = (torch.stack(crops) if len(crops) > 1 else crops[0][None]).float()
    # The products read the boxes in memory order, because a transposing copy would take longer than they do.
    if boxes.stride(2) < boxes.stride(3):
        boxes = _multiply_banded(x_axis, boxes.mT).mT
    else:
        boxes = _multiply_banded(x_axis, boxes)
    boxes = _multiply_banded(y_axis, boxes.transpose(1, 2))
    output = boxes.new_empty((*boxes.shape[:3], shape[2]))  # with `out`, a caller's autocast does not apply
    torch.bmm(boxes.flatten(1, 2), copy_to_device(z_axis.matrices, volume.device).mT, out=output.flatten(1, 2))
    boxes = output.transpose(1, 2).contiguous()
    return boxes if np.ndim(corner) > 1 else boxes[0]


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return `array` as a tensor on `device`, without waiting for a CUDA device's queued work."""
    # Only CUDA has copied the source when a non-blocking transfer returns. MPS might read it after it is freed.
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


class _AxisWeights(NamedTuple):
    """The interpolation along one axis of a batch of boxes."""

    spans: list[slice]  # the S input voxels that each box reads
    matrices: np.ndarray  # (B, output length, S)
    bands: list[tuple[slice, slice]]  # the rows and columns of blocks that cover all nonzero weights


@lru_cache(64)  # the windows of a lattice share a few positions along each axis
def _get_box_weights(
    start: float, size: int, step: float, length: int, kernel: tuple[float, ...]
) -> tuple[slice, np.ndarray]:
    span, weights = compute_cubic_weights((start + np.arange(size)) * step, length, step)
    return _prepend_filter(span, weights, np.array(kernel), length) if kernel else (span, weights)


@lru_cache(64)
def _get_axis_weights(
    starts: tuple[float, ...], size: int, step: float, length: int, kernel: tuple[float, ...]
) -> _AxisWeights:
    items = [_get_box_weights(start, size, step, length, kernel) for start in starts]
    width = max(weights.shape[1] for _, weights in items)
    spans, matrices, bands = [], np.zeros((len(starts), size, width), np.float32), []
    for matrix, (span, weights) in zip(matrices, items, strict=True):
        first = min(span.start, length - width)
        spans.append(slice(first, first + width))
        matrix[:, span.start - first : span.stop - first] = weights
    for row in range(0, size, BAND_ROW_COUNT):
        rows = slice(row, row + BAND_ROW_COUNT)
        columns = np.flatnonzero(matrices[:, rows].any((0, 1))).tolist()
        bands.append((rows, slice(columns[0], columns[-1] + 1)))
    return _AxisWeights(spans, matrices, bands)


def _multiply_banded(weights: _AxisWeights, boxes: torch.Tensor) -> torch.Tensor:
    """Interpolate (B, S, M, N) `boxes` along their second axis."""
    matrices, inputs = copy_to_device(weights.matrices, boxes.device), boxes.flatten(2)
    output = boxes.new_empty((*matrices.shape[:2], inputs.shape[2]))
    for rows, columns in weights.bands:
        torch.bmm(matrices[:, rows, columns], inputs[:, columns], out=output[:, rows])
    return output.unflatten(2, boxes.shape[2:])


def _prepend_filter(span: slice, weights: np.ndarray, kernel: np.ndarray, length: int) -> tuple[slice, np.ndarray]:
    """Combine a result of `compute_cubic_weights` with a filter that repeats the ends of an axis of `length`."""
    taps = (np.arange(span.start, span.stop)[:, None] + np.arange(len(kernel)) - len(kernel) // 2).clip(0, length - 1)
    start, stop = int(taps[0, 0]), int(taps[-1, -1]) + 1
    matrix = np.zeros((len(taps), stop - start))
    np.add.at(matrix, (np.arange(len(taps))[:, None], taps - start), kernel)
    return slice(start, stop), weights @ matrix
