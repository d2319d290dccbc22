"""The finite-difference Hessian of a volume at sparse voxels."""

import numpy as np

TENSOR_INDICES = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))  # the components of a symmetric 3 x 3 matrix


def sample_hessian(volume: np.ndarray, voxels: np.ndarray, steps: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Differentiate `volume` at (n, 3) `voxels`, with the (3,) `steps` in voxels as the unit. Its edges are repeated.

    Returns:
        An (n,) array for each of `TENSOR_INDICES`, and the (n,) maxima of the samples around and at each voxel.
    """
    padded = np.pad(np.ascontiguousarray(volume), steps[:, None], "edge")
    strides = np.array([padded[0].size, padded.shape[2], 1])
    centers, offsets = (voxels + steps) @ strides, steps * strides
    values = padded.take(centers)
    maxima = values.copy()

    def sum_opposite_samples(offset: int) -> np.ndarray:
        ahead, behind = padded.take(centers + offset), padded.take(centers - offset)
        np.maximum(maxima, np.maximum(ahead, behind), out=maxima)
        return ahead + behind

    hessian = [
        sum_opposite_samples(offsets[i]) - 2 * values
        if i == j
        else (sum_opposite_samples(offsets[i] + offsets[j]) - sum_opposite_samples(offsets[i] - offsets[j])) / 4
        for i, j in TENSOR_INDICES
    ]
    return hessian, maxima
