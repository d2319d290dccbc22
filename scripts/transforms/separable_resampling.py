"""An optional preprocessing step that resamples a whole scan in a fraction of MONAI's time and memory."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import LazyTransform
from scipy import ndimage

from ..utils.affines import get_affine
from ..utils.resampling import apply_along_axes
from .base import CaseTransform

TILE_SIZE = 128  # output voxels per axis; larger tiles have mostly zero weights
MIN_WEIGHT = 1e-6  # a spline's weights decay exponentially, and smaller ones are ignored


class ApplyPendingSeparablyd(CaseTransform, LazyTransform):
    """Applies the pending operations of lazy transforms, such as `Spacingd`, one axis at a time.

    It interpolates as MONAI does with `mode=3` and `padding_mode="nearest"`, and has no inverse. Operations that do
    more than scale, flip and shift the axes stay pending, so `Compose` applies them.

    Args:
        keys: the key of the (channel, x, y, z) volume.
    """

    def __init__(self, keys: KeysCollection) -> None:
        CaseTransform.__init__(self, keys)
        LazyTransform.__init__(self, lazy=True)  # otherwise `Compose` applies the operations before this step

    def __call__(self, data: Mapping[Hashable, Any], lazy: bool | None = None) -> dict[Hashable, Any]:
        """Return a copy of `data` with the resampled volume. `Compose` passes `lazy`, which has no effect."""
        return super().__call__(data)

    def compute_entries(self, data: Mapping[Hashable, Any], key: Hashable) -> dict[Hashable, Any]:
        """Return the float32 volume on the pending grid."""
        image = data[key]
        affine, shape = image.peek_pending_affine(), image.peek_pending_shape()
        transform = np.linalg.solve(get_affine(image), affine.numpy())
        step = transform.diagonal()[:3]
        if not image.pending_operations or not np.allclose(transform[:3, :3], np.diag(step), 0, 1e-6):
            return {}
        output = torch.from_numpy(np.empty((len(image), *shape), np.float32))  # NumPy requests huge pages
        for tiles in product(*map(_split_spline_weights, image.shape[1:], shape, step, transform[:3, 3])):
            source_box, target_box, matrices = zip(*tiles, strict=True)
            for source, target in zip(image.as_tensor(), output, strict=True):
                target[target_box] = apply_along_axes(source[source_box], matrices)
        return {key: MetaTensor(output, meta={**image.meta, "affine": affine})}


def _split_spline_weights(
    input_size: int, output_size: int, step: float, offset: float
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Yield the input range, output range and weight matrix of each tile along one axis."""
    positions = offset + step * np.arange(output_size)[None]
    weights = np.column_stack([ndimage.map_coordinates(row, positions, mode="nearest") for row in np.eye(input_size)])
    for start in range(0, output_size, TILE_SIZE):
        rows = slice(start, start + TILE_SIZE)
        indices = np.flatnonzero((np.abs(weights[rows]) > MIN_WEIGHT).any(0))
        columns = slice(indices[0], indices[-1] + 1)
        yield columns, rows, weights[rows, columns]
