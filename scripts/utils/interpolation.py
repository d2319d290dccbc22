"""Linear interpolation at scattered points, more than twice as fast as `scipy.ndimage.map_coordinates`."""

import numpy as np

from .chunks import split_rows

POINTS_PER_CHUNK = 1 << 14


def interpolate_linear(array: np.ndarray, coordinates: np.ndarray, fill_value: float | None = None) -> np.ndarray:
    """Return the float32 values of `array` at (array.ndim, ...) fractional indices.

    Points outside `array` get `fill_value`, or the value at the nearest edge if it is None. An `array` that is not
    contiguous in some axis order is copied.
    """
    axes = np.argsort(-np.abs(array.strides), kind="stable")
    array = np.ascontiguousarray(array.transpose(axes))
    last_indices, strides = np.array(array.shape)[:, None] - 1.0, np.cumprod([1, *array.shape[:0:-1]])[::-1]
    corner_offsets = strides @ np.indices((2,) * array.ndim).reshape(array.ndim, -1)
    points = coordinates.reshape(array.ndim, -1)
    values = np.empty(points.shape[1], np.float32)
    for columns in split_rows(len(values), POINTS_PER_CHUNK):
        chunk = points[axes, columns]
        clipped = chunk.clip(0, last_indices)
        lower = np.floor(clipped)
        # A corner past the last index has a weight of 0.
        corners = array.take((strides @ lower).astype(int) + corner_offsets[:, None], mode="clip").astype(np.float32)
        for fractions in (clipped - lower).astype(np.float32):
            first, corners = corners.reshape(2, -1, len(fractions))
            corners -= first
            corners *= fractions
            corners += first
        if fill_value is not None:
            corners[:, (clipped != chunk).any(0)] = fill_value
        values[columns] = corners[0]
    return values.reshape(coordinates.shape[1:])
