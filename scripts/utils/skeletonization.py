"""The 3D thinning of Lee, Kashyap and Chu (1994), revisiting only the voxels whose neighborhood has changed.

scikit-image scans the whole bounding box about a hundred times, which takes seconds for an airway tree and minutes
for a mask with a parenchymal leak.

A neighborhood code is a uint32 with one bit for each row of `NEIGHBOR_OFFSETS`, set where that neighbor is foreground.
The bit of the center voxel is always 0.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from .chunks import split_rows
from .components import isin_sorted
from .sparse_voxels import sort_unique

NEIGHBOR_OFFSETS = np.array(list(product((-1, 0, 1), repeat=3)))  # 3 x 3 x 3, including the center
PRECEDING_BITS, FOLLOWING_BITS = list(range(13)), list(range(14, 27))  # relative to the center, in C order
# One subiteration for each direction, in the order that scikit-image uses.
BORDER_DIRECTIONS = np.array([(0, -1, 0), (0, 1, 0), (0, 0, 1), (0, 0, -1), (1, 0, 0), (-1, 0, 0)])
VOXELS_PER_CHUNK = 1024
BACKGROUND, FOREGROUND, QUEUED = 0, 1, 2  # voxel states; a queued voxel is foreground that must be tested again


def skeletonize_lee(voxels: np.ndarray) -> np.ndarray:
    """Return the rows of the (N, 3) `voxels` that `skimage.morphology.skeletonize` keeps.

    Like scikit-image, this can delete an entire tube whose axis lies between voxel centers.
    """
    return _thin_voxels(voxels, _delete_sequentially)


def skeletonize_preserving_tubes(voxels: np.ndarray, *, keep_new_endpoints: bool = False) -> np.ndarray:
    """Thin in a subfield order, which cannot erode an axis-aligned tube from its end.

    Args:
        voxels: (N, 3) indices of the foreground.
        keep_new_endpoints: Keep a voxel that becomes an endpoint within a subiteration. This preserves thin
            diagonal tubes, but leaves more spurs.

    Returns:
        The (M, 3) rows of `voxels` that form the skeleton.
    """
    return _thin_voxels(voxels, partial(_delete_by_subfield, keep_new_endpoints=keep_new_endpoints))


class _StateVolume:
    """The state of each voxel in the padded bounding box of the foreground, addressed by flat index."""

    def __init__(self, voxels: np.ndarray) -> None:
        self.origin = voxels.min(0) - 1
        self.shape = tuple(voxels.max(0) - self.origin + 2)
        self.strides = np.array([self.shape[1] * self.shape[2], self.shape[2], 1])
        self.neighbor_offsets = NEIGHBOR_OFFSETS @ self.strides
        self.state = np.zeros(np.prod(self.shape), np.uint8)

    def get_flat_indices(self, voxels: np.ndarray) -> np.ndarray:
        return voxels @ self.strides - self.origin @ self.strides

    def encode_neighborhoods(
        self, indices: np.ndarray, bits: list[int] = PRECEDING_BITS + FOLLOWING_BITS
    ) -> np.ndarray:
        offsets, weights = self.neighbor_offsets[bits, None], (1 << np.array(bits, np.uint32))[:, None]
        codes = np.empty(len(indices), np.uint32)
        for rows in split_rows(len(indices), VOXELS_PER_CHUNK):
            ((self.state.take(indices[rows] + offsets) != BACKGROUND) * weights).sum(0, out=codes[rows])
        return codes

    def enqueue_voxels(self, indices: np.ndarray) -> np.ndarray:
        """Change the `FOREGROUND` voxels among the unique `indices` to `QUEUED`, and return their indices."""
        indices = indices[self.state.take(indices) == FOREGROUND]
        self.state[indices] = QUEUED
        return indices


def _thin_voxels(
    voxels: np.ndarray, delete_voxels: Callable[[_StateVolume, np.ndarray, np.ndarray], None]
) -> np.ndarray:
    """Iterate until convergence. `delete_voxels` gets each subiteration's sorted candidates and their codes."""
    volume = _StateVolume(voxels)
    indices, border_offsets = volume.get_flat_indices(voxels), BORDER_DIRECTIONS @ volume.strides
    volume.state[indices] = FOREGROUND
    queue = np.concatenate(
        [volume.enqueue_voxels(indices[volume.state.take(indices + offset) == BACKGROUND]) for offset in border_offsets]
    )
    has_changed = True
    while has_changed:
        has_changed = False
        for border_offset in border_offsets:
            is_border = volume.state.take(queue + border_offset) == BACKGROUND
            border_indices = np.sort(queue[is_border])
            volume.state[border_indices] = FOREGROUND
            codes = volume.encode_neighborhoods(border_indices)
            is_candidate = (codes != _get_lowest_bit(codes)) & _is_simple_point(codes)  # endpoints are kept
            delete_voxels(volume, border_indices[is_candidate], codes[is_candidate])
            deleted_indices = border_indices[volume.state[border_indices] == BACKGROUND]
            neighbors = [volume.enqueue_voxels(deleted_indices + offset) for offset in volume.neighbor_offsets]
            queue = np.concatenate([queue[~is_border], *neighbors])
            has_changed |= len(deleted_indices) > 0
    return voxels[volume.state[indices] != BACKGROUND]


def _delete_sequentially(volume: _StateVolume, indices: np.ndarray, codes: np.ndarray) -> None:
    """Delete candidates as if one at a time in C order, keeping any whose removal would disconnect its neighbors.

    All candidates are deleted at once, and wrong decisions are then reversed until a fixed point. The loop terminates
    because each decision depends only on preceding voxels.
    """
    volume.state[indices] = BACKGROUND
    following_codes, rows = codes & np.uint32(sum(1 << bit for bit in FOLLOWING_BITS)), np.arange(len(indices))
    while len(rows):
        must_keep = ~_is_connected(following_codes[rows] | volume.encode_neighborhoods(indices[rows], PRECEDING_BITS))
        toggled_indices = indices[rows[must_keep != (volume.state[indices[rows]] == FOREGROUND)]]
        volume.state[toggled_indices] ^= FOREGROUND
        affected_indices = sort_unique((toggled_indices[:, None] + volume.neighbor_offsets[FOLLOWING_BITS]).ravel())
        rows = np.searchsorted(indices, affected_indices[isin_sorted(affected_indices, indices)])


def _delete_by_subfield(volume: _StateVolume, indices: np.ndarray, _: np.ndarray, *, keep_new_endpoints: bool) -> None:
    """Delete candidates in eight parallel passes. Voxels with equal index parities are never adjacent."""
    i, j, k = np.unravel_index(indices, volume.shape)
    parities = (i & 1) * 4 + (j & 1) * 2 + (k & 1)
    for parity in np.flatnonzero(np.bincount(parities)):
        subfield = indices[parities == parity]
        codes = volume.encode_neighborhoods(subfield)
        is_deletable = _is_simple_point(codes) & ~(keep_new_endpoints & (codes == _get_lowest_bit(codes)))
        volume.state[subfield[is_deletable]] = BACKGROUND


def _pack_bits(flags: np.ndarray) -> np.uint32:
    return np.uint32(sum(1 << int(bit) for bit in np.flatnonzero(flags)))


# Each offset also denotes the face, edge or vertex (a cell) of the center voxel in that direction. The Euler
# characteristic is vertices - edges + faces; one lookup table covers the preceding cells and one the following cells.
CELL_SIGNS = np.array([0, 1, -1, 1])[np.count_nonzero(NEIGHBOR_OFFSETS, axis=1)]
HALF_CODE_BITS = np.arange(1 << len(PRECEDING_BITS))[:, None] >> np.arange(len(PRECEDING_BITS)) & 1
PRECEDING_EULER_TABLE, FOLLOWING_EULER_TABLE = (
    (HALF_CODE_BITS @ CELL_SIGNS[bits]).astype(np.int8) for bits in (PRECEDING_BITS, FOLLOWING_BITS)
)
# For each axis: the bit shift to the next neighbor, and the masks of the bits that have a next and a previous bit.
AXIS_SHIFTS = [
    (np.uint32(3 ** (2 - axis)), _pack_bits(NEIGHBOR_OFFSETS[:, axis] < 1), _pack_bits(NEIGHBOR_OFFSETS[:, axis] > -1))
    for axis in range(3)
]


def _is_simple_point(codes: np.ndarray) -> np.ndarray:
    """Return whether deleting the center voxel preserves the numbers of components, tunnels and cavities."""
    shared_cells = codes
    for shift, has_next, has_previous in AXIS_SHIFTS:
        # A cell with offset 0 along this axis is bounded by the cells at offsets -1 and +1.
        centered_cells = shared_cells & (has_next & has_previous)
        shared_cells = shared_cells | centered_cells << shift | centered_cells >> shift
    preceding_euler = PRECEDING_EULER_TABLE.take(shared_cells & (len(HALF_CODE_BITS) - 1))
    is_simple = preceding_euler + FOLLOWING_EULER_TABLE.take(shared_cells >> FOLLOWING_BITS[0]) == 1
    is_simple[is_simple] = _is_connected(codes[is_simple])
    return is_simple


def _is_connected(codes: np.ndarray) -> np.ndarray:
    """Return whether the foreground neighbors are 26-connected without the center, by a bitwise flood fill."""
    visited_bits = _get_lowest_bit(codes)
    while True:
        dilated_bits = visited_bits
        for shift, has_next, has_previous in AXIS_SHIFTS:
            dilated_bits = dilated_bits | (dilated_bits & has_next) << shift | (dilated_bits & has_previous) >> shift
        dilated_bits &= codes
        if np.array_equal(dilated_bits, visited_bits):
            return visited_bits == codes
        visited_bits = dilated_bits


def _get_lowest_bit(codes: np.ndarray) -> np.ndarray:
    return codes & (~codes + np.uint32(1))
