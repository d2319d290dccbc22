"""Sparse voxel sets, as (N, 3) indices or (N,) integer keys, and their adjacency graphs.

An airway tree occupies about 0.1% of its bounding box, so sparse sets are faster and smaller than dense volumes.
"""

import math
import mmap
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

BITS_PER_AXIS = 20
INDEX_OFFSET = 1 << (BITS_PER_AXIS - 1)  # makes negative indices encodable
STRIDES = np.array([1 << 2 * BITS_PER_AXIS, 1 << BITS_PER_AXIS, 1])  # the key increment along each axis


def encode_voxels(voxels: np.ndarray) -> np.ndarray:
    """Pack (N, 3) indices, which may be negative, into (N,) int64 keys that sort in C order."""
    return voxels @ STRIDES + INDEX_OFFSET * STRIDES.sum()


def decode_voxels(keys: np.ndarray) -> np.ndarray:
    """Unpack (N,) keys from `encode_voxels` into (N, 3) indices."""
    voxels = np.empty((len(keys), 3), int)
    for axis in range(3):  # broadcasting over three columns is slower
        voxels[:, axis] = decode_axis(keys, axis)
    return voxels


def decode_axis(keys: np.ndarray, axis: int) -> np.ndarray:
    """Return the (N,) indices of `keys` along one `axis`."""
    indices = keys >> (2 - axis) * BITS_PER_AXIS
    indices &= (1 << BITS_PER_AXIS) - 1
    indices -= INDEX_OFFSET
    return indices


def coarsen_keys(keys: np.ndarray, cell_size: int) -> np.ndarray:
    """Return `encode_voxels(decode_voxels(keys) // cell_size)`. `cell_size` is a power of 2."""
    cell_keys = keys & ~((cell_size - 1) * STRIDES.sum())
    cell_keys >>= cell_size.bit_length() - 1
    cell_keys += (INDEX_OFFSET - INDEX_OFFSET // cell_size) * STRIDES.sum()
    return cell_keys


def find_voxels(mask: np.ndarray) -> np.ndarray:
    """Return the same indices as `np.argwhere(mask)`, several times faster. `mask` has at least two axes."""
    rows = mask.reshape(math.prod(mask.shape[:-1]), mask.shape[-1])
    row_indices = np.flatnonzero(rows.any(1))  # `any` skips empty rows three times as fast as `flatnonzero`
    indices = np.flatnonzero(rows.take(row_indices, 0))
    voxels = np.empty((len(indices), mask.ndim), int)
    positions = indices // rows.shape[1]
    voxels[:, -1] = indices - positions * rows.shape[1]
    voxels[:, :-1] = np.column_stack(np.unravel_index(row_indices, mask.shape[:-1])).take(positions, 0)
    return voxels


def rasterize_voxels(voxels: np.ndarray, shape: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return a boolean mask of `shape` that is true at (N, 3) indices. Indices outside it are ignored."""
    mask = np.zeros(shape, bool)
    mask[tuple(voxels[((voxels >= 0) & (voxels < shape)).all(1)].T)] = True
    return mask


def allocate_sparse_zeros(shape: Sequence[int] | np.ndarray, dtype: type) -> np.ndarray:
    """Return a zero-filled array that uses physical memory only for the pages that are written.

    `np.zeros` requests huge pages, so writing an airway tree would commit nearly the whole volume.
    """
    pages = mmap.mmap(-1, math.prod(map(int, shape)) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype).reshape(tuple(shape))


def sort_unique(keys: np.ndarray) -> np.ndarray:
    """Return the sorted unique values of non-negative `keys`. Sorting is faster here than `np.unique`'s hash table."""
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) != 0]


def deduplicate_voxels(voxels: np.ndarray) -> np.ndarray:
    """Return the unique rows of (N, 3) indices, in C order."""
    return decode_voxels(sort_unique(encode_voxels(voxels)))


def find_neighbor_pairs(
    voxels: np.ndarray, *, faces_only: bool = False, spacing: float | np.ndarray = 1.0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find every pair of adjacent voxels, once each.

    Args:
        voxels: (N, 3) unique indices in C order.
        faces_only: Use 6-connectivity instead of 26-connectivity.
        spacing: The voxel spacing, as a scalar or per axis.

    Returns:
        Three (E,) arrays: the row in `voxels` of each pair's first and second voxel, and their distance in the unit of
        `spacing`.
    """
    pairs = []
    for offset, rows, has_neighbor in _find_neighbors(encode_voxels(voxels), faces_only=faces_only):
        source_rows = np.flatnonzero(has_neighbor)
        distance = np.linalg.norm(np.multiply(offset, spacing))
        pairs.append(
            (source_rows.astype(np.int32), rows[source_rows].astype(np.int32), np.full(len(source_rows), distance))
        )
    source_rows, target_rows, distances = map(np.concatenate, zip(*pairs, strict=True))
    return source_rows, target_rows, distances


def _find_neighbors(
    keys: np.ndarray, *, faces_only: bool = False
) -> Iterator[tuple[tuple[int, ...], np.ndarray, np.ndarray]]:
    """Yield each forward offset, the row in sorted `keys` of each voxel's neighbor there, and whether that exists."""
    padded_keys = np.append(keys, -1)  # the sentinel makes `len(keys)` a valid index
    for column in ((0, 0), (0, 1), (1, -1), (1, 0), (1, 1)):
        offsets = [(*column, z) for z in (-1, 0, 1) if (*column, z) > (0, 0, 0)]
        if not (offsets := [offset for offset in offsets if np.count_nonzero(offset) == 1 or not faces_only]):
            continue
        # The three neighbors in a column have consecutive keys, so one binary search finds all of them.
        neighbor_keys = keys + np.dot(offsets[0], STRIDES)
        rows = np.searchsorted(keys, neighbor_keys) if any(column) else np.arange(1, len(keys) + 1)
        for offset in offsets:
            has_neighbor = padded_keys.take(rows) == neighbor_keys
            yield offset, rows, has_neighbor
            rows += has_neighbor
            neighbor_keys += 1


def build_graph(
    node_count: int, first: np.ndarray, second: np.ndarray, costs: np.ndarray | None = None
) -> sparse.csr_matrix:
    """Return the adjacency matrix with an edge from each `first[i]` to `second[i]`, of weight `costs[i]` or 1."""
    weights = np.ones(len(first)) if costs is None else costs
    return sparse.csr_matrix((weights, (first, second)), shape=(node_count, node_count))


def label_components(node_count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (node_count,) zero-based component labels of the undirected graph with edges `first`-`second`."""
    return sparse.csgraph.connected_components(build_graph(node_count, first, second), directed=False)[1]
