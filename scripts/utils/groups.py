"""Group-by reductions. `groups` is an (N,) array of labels that uses every value from 0 to G - 1."""

import numpy as np


def mean_by_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the (G, D) mean of each group's rows of the (N, D) `values`."""
    return np.stack([np.bincount(groups, column) for column in values.T], 1) / np.bincount(groups)[:, None]


def max_by_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the (G,) maximum of each group's entries of the (N,) `values`, as float64. N may be 0."""
    maxima = np.full(groups.max(initial=-1) + 1, -np.inf)
    np.maximum.at(maxima, groups, values.astype(float))
    return maxima


def argmin_by_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the (G,) indices of each group's first minimum in the (N,) `values`."""
    minima = np.full(groups.max() + 1, np.inf)
    np.minimum.at(minima, groups, values)
    indices = np.flatnonzero(values == minima[groups])
    return indices[np.unique(groups[indices], return_index=True)[1]]
