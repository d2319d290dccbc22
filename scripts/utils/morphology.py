"""Morphology with balls measured in millimeters, on anisotropic grids."""

import numpy as np

MAX_SQUARED_DISTANCE = 2**14 - 1  # in integer units; the sum of two fits int16


def compute_bounded_distance(mask: np.ndarray, spacing_mm: np.ndarray, max_mm: float) -> np.ndarray:
    """Return the float32 Euclidean distance in mm from each voxel to the nearest voxel of `mask`, at most `max_mm`.

    For a bound of a few voxels, this is much faster than `scipy.ndimage.distance_transform_edt`.
    """
    return _convert_to_mm(_compute_squared_distance(mask, spacing_mm, max_mm), max_mm)


def _convert_to_mm(squared: np.ndarray, max_mm: float) -> np.ndarray:
    distances_mm = np.multiply(squared, np.float32(max_mm**2 / MAX_SQUARED_DISTANCE), dtype=np.float32, order="C")
    return np.sqrt(distances_mm, out=distances_mm)


def _compute_squared_distance(mask: np.ndarray, spacing_mm: np.ndarray, max_mm: float) -> np.ndarray:
    """Return the int16 squared distances to `mask`, in the unit in which `max_mm` gives `MAX_SQUARED_DISTANCE`."""
    unit = max_mm**2 / MAX_SQUARED_DISTANCE
    squared = ~mask * np.int16(MAX_SQUARED_DISTANCE)
    for axis, step_mm in enumerate(spacing_mm):
        # With `axis` outermost in memory, each operation is one contiguous loop.
        source = np.ascontiguousarray(squared.swapaxes(0, axis))
        result, shifted = source.copy(), np.empty_like(source)
        for offset in range(1, int(max_mm / step_mm) + 1):
            np.add(source, np.int16(round((offset * step_mm) ** 2 / unit)), out=shifted)
            np.minimum(result[offset:], shifted[:-offset], out=result[offset:])
            np.minimum(result[:-offset], shifted[offset:], out=result[:-offset])
        squared = result.swapaxes(0, axis)
    return squared


def dilate_mask(mask: np.ndarray, spacing_mm: np.ndarray, radius_mm: float) -> np.ndarray:
    """Return the voxels within `radius_mm` of `mask`."""
    max_mm = 1.01 * radius_mm
    limit = np.count_nonzero(_convert_to_mm(np.arange(MAX_SQUARED_DISTANCE + 1), max_mm) <= radius_mm)
    return np.ascontiguousarray(_compute_squared_distance(mask, spacing_mm, max_mm) < int(limit))


def close_mask(mask: np.ndarray, spacing_mm: np.ndarray, radius_mm: float) -> np.ndarray:
    """Return the voxels that no ball of `radius_mm` outside `mask` covers. Space beyond the array is outside."""
    margins = (radius_mm / spacing_mm).astype(int) + 1
    dilated = dilate_mask(np.pad(mask, margins[:, None]), spacing_mm, radius_mm)
    return ~dilate_mask(~dilated, spacing_mm, radius_mm)[tuple(slice(margin, -margin) for margin in margins)]


def find_bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """Return the slices of the smallest box around the foreground of a 3D `mask`. They are empty if there is none."""
    plane = mask.any(0)
    profiles = mask.any((1, 2)), plane.any(1), plane.any(0)
    return tuple(slice(row.argmax(), len(row) - row[::-1].argmax()) if row.any() else slice(0, 0) for row in profiles)


def add_neighbors(mask: np.ndarray, iterations: int = 1, within: np.ndarray | None = None) -> np.ndarray:
    """Dilate a 3D `mask` by the six face neighbors, optionally `within` another mask. It is faster than SciPy's."""
    for _ in range(iterations):
        source, mask = mask, mask.copy()
        for axis in range(3):
            mask.swapaxes(0, axis)[1:] |= source.swapaxes(0, axis)[:-1]
            mask.swapaxes(0, axis)[:-1] |= source.swapaxes(0, axis)[1:]
        if within is not None:
            mask &= within
    return mask


def smooth_mask(mask: np.ndarray) -> np.ndarray:
    """Return the float32 mean of a 3D `mask` over each voxel's 3 x 3 x 3 neighborhood, with binomial weights."""
    sums = np.pad(mask, 1, "edge").view(np.uint8)
    for axis in range(3):
        rows = sums.swapaxes(0, axis)
        sums = (rows[:-2] + 2 * rows[1:-1] + rows[2:]).swapaxes(0, axis)
    return sums / np.float32(4**3)
