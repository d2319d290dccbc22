"""Connected components of a sparse mask, stored as sorted voxel keys (see `sparse_voxels.encode_voxels`).

The functions work on runs of consecutive keys, so time and memory scale with the foreground, not with the volume.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from .sparse_voxels import BITS_PER_AXIS, STRIDES, decode_voxels, encode_voxels, find_voxels


def encode_mask(mask: np.ndarray) -> np.ndarray:
    """Return the sorted (N,) keys of the foreground voxels of a 3D mask."""
    axes = np.argsort(-np.abs(mask.strides))  # memory order: a transposed traversal is far slower
    return np.sort(encode_voxels(find_voxels(mask.transpose(axes))[:, np.argsort(axes)]))


def isin_sorted(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Return `np.isin(keys, sorted_keys)`, using binary search instead of sorting."""
    if not len(sorted_keys):
        return np.zeros(keys.shape, bool)
    return sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys


def argmax_last(sizes: np.ndarray) -> int:
    """Return the index of the last maximum, which is how the ATM'22 evaluation code breaks ties."""
    return len(sizes) - 1 - int(sizes[::-1].argmax())


def extract_largest_component(keys: np.ndarray) -> np.ndarray:
    """Return the sorted keys of the largest 6-connected component of the sorted `keys`, with its holes filled."""
    if not len(keys):
        return keys
    labels = label_voxel_components(keys)
    return fill_holes(keys[labels == argmax_last(np.bincount(labels))])


def label_voxel_components(keys: np.ndarray, *, faces_only: bool = True) -> np.ndarray:
    """Return the (N,) zero-based component labels of sorted `keys`: 6-connected if `faces_only`, else 26-connected."""
    starts, stops = find_runs(keys)
    return np.repeat(_label_runs(starts, stops, faces_only=faces_only), stops - starts)


def fill_holes(keys: np.ndarray) -> np.ndarray:
    """Return the sorted `keys` merged with the keys of the background voxels that they enclose."""
    starts, stops = find_runs(keys)
    # The background runs lie between the foreground runs. Run 0 is exterior; runs not connected to it are holes.
    background_labels = _label_runs(np.append(0, stops), np.append(starts, 1 << 3 * BITS_PER_AXIS))
    is_exterior = background_labels == background_labels[0]
    return concatenate_ranges(starts[is_exterior[:-1]], stops[is_exterior[1:]])


def encode_runs(keys: np.ndarray) -> list[list[int]]:
    """Return sorted `keys` for JSON, as [i, j, k, length] for each run of voxels along the last axis."""
    if not len(keys):
        return []
    starts, stops = find_runs(keys)
    return np.column_stack([decode_voxels(starts), stops - starts]).tolist()


def decode_runs(runs: Sequence[Sequence[int]]) -> np.ndarray:
    """Return the sorted keys of the output of `encode_runs`."""
    rows = np.array(runs, int).reshape(-1, 4)
    starts = encode_voxels(rows[:, :3])
    return concatenate_ranges(starts, starts + rows[:, 3])


def concatenate_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the concatenation of `np.arange(start, stop)` for all pairs, without a Python loop."""
    lengths = stops - starts
    return np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())


def find_runs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first key and the exclusive end of each run of consecutive keys."""
    last_indices = np.flatnonzero(np.diff(keys) > 1)
    return keys[np.append(0, last_indices + 1)], keys[np.append(last_indices, -1)] + 1


def _label_runs(starts: np.ndarray, stops: np.ndarray, *, faces_only: bool = True) -> np.ndarray:
    """Return the component label of each run."""
    plane_stride, row_stride = STRIDES[:2]
    strides, margin = [plane_stride, row_stride], 0
    if not faces_only:
        strides, margin = [*strides, plane_stride + row_stride, plane_stride - row_stride], 1
    shifts = np.array(strides)[:, None]
    overlap_starts = np.searchsorted(stops, starts + (shifts - margin), "right").T.ravel()
    overlap_stops = np.searchsorted(starts, stops + (shifts + margin)).T.ravel()
    # The edges are in the order of their first run, so they need no conversion to compressed rows.
    row_starts = np.append(0, (overlap_stops - overlap_starts).cumsum()[len(strides) - 1 :: len(strides)])
    edges = np.ones(row_starts[-1]), concatenate_ranges(overlap_starts, overlap_stops), row_starts
    return connected_components(csr_array(edges, (len(starts),) * 2), directed=False)[1]
