"""Evaluation of a network on selected windows of a fixed lattice, and blending of the predictions."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product, starmap
from operator import add, mul
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage

from ..errors import InputError
from ..networks.predictor import Predictor
from ..networks.window_sampler import Size, WindowSampler
from ..segmentation.air_following import BLOCK_SIZE
from ..segmentation.tree_search import CELL_SIZE, MIN_STORED_PROBABILITY
from ..utils.components import isin_sorted
from ..utils.resampling import compute_resampled_shape, copy_to_device, resample_box
from ..utils.sparse_voxels import STRIDES, decode_voxels, encode_voxels, find_voxels

FIXED_POINT_SCALE = 2**30  # integer sums do not depend on the order of their terms, which a GPU does not fix
WindowIndex = tuple[int, ...]  # a position in the lattice


class BatchPrediction(NamedTuple):
    """The sparse prediction of a batch of windows. Voxels and cells are given as keys of `encode_voxels`."""

    windows: list[WindowIndex]
    keys: torch.Tensor  # each window's voxels above MIN_STORED_PROBABILITY, on the network's device
    terms: torch.Tensor  # int32 probability at each of `keys`, times its blending weight and FIXED_POINT_SCALE
    cells: np.ndarray  # each window's cells with a voxel above the threshold
    voxel_counts: np.ndarray  # the number of such voxels in each of `cells`
    foreground_weight: float  # the sum of the blending weights of the voxels above the threshold


class SparsePatchAggregator:
    """Accumulates the airway probability on the network's grid from the windows evaluated so far.

    Blending weights taper across each overlap and sum to 1, so a voxel has its final value as soon as all windows that
    cover it have been added, in any order. Windows are extracted, sparsified and blended on the predictor's device.
    For each batch, the host receives only the coarse cells that contain airway.

    Args:
        hu: the (x, y, z) scan.
        scan_spacing_mm: the (3,) voxel size of `hu`.
        predictor: runs the network.
        sampler: extracts a window, and defines the network's grid.
        size: the window size in voxels.
        overlap: the voxels that neighboring windows share.
        anchor: the (3,) grid index on which one window is centered.
        gain: the factor applied to the HU.
        offset: the position of the grid's first voxel relative to the scan's, in grid voxels.
        kernels: the filters of `Sharpener`, which apply to the network's input only.
    """

    def __init__(
        self,
        hu: torch.Tensor,
        scan_spacing_mm: np.ndarray,
        predictor: Predictor,
        sampler: WindowSampler,
        size: Size,
        overlap: Size,
        anchor: np.ndarray,
        gain: float = 1.0,
        offset: np.ndarray | float = 0.0,
        kernels: Sequence[np.ndarray] = (),
    ) -> None:
        self.hu, self.host_hu, self.scan_spacing_mm = hu.to(predictor.device), hu.cpu(), scan_spacing_mm
        self.predictor, self.sampler, self.gain, self.offset, self.kernels = predictor, sampler, gain, offset, kernels
        self.size, self.overlap = sampler.get_ras_shape(size), sampler.get_ras_shape(overlap)
        self.margin, self.stride = self.overlap // 2, self.size - self.overlap
        self.voxel_mm = sampler.get_grid_spacing_mm(scan_spacing_mm)
        self.grid_shape = compute_resampled_shape(hu.shape, scan_spacing_mm, self.voxel_mm)
        self.origin = -((self.stride // 2 - anchor) % self.stride)
        self.lattice_shape = -((self.origin - self.grid_shape) // self.stride)
        self.ramps = [np.sin(np.pi / 2 * (np.arange(width) + 0.5) / width) ** 2 for width in self.overlap]
        self.evaluated_windows: set[WindowIndex] = set()
        self._batches: list[BatchPrediction] = []
        self._cells, self._voxel_counts = np.zeros((2, 0), int)
        self._lower_bounds: list[tuple[np.ndarray, np.ndarray]] = []  # keys and probabilities
        self._blended: tuple[np.ndarray, np.ndarray] | None = None  # keys and probabilities

    def list_pending_windows(self) -> list[WindowIndex]:
        """Return all windows that have not been evaluated."""
        return [window for window in product(*map(range, self.lattice_shape)) if window not in self.evaluated_windows]

    def find_pending_windows(
        self, voxels: np.ndarray, radius: float | np.ndarray, weights: np.ndarray | None = None, min_weight: float = 1
    ) -> list[WindowIndex]:
        """Return the pending windows whose central box is within `radius` voxels, per axis, of the (n, 3) `voxels`.

        A window needs `voxels` with a total of `min_weight`. Their (n,) `weights` default to 1.
        """
        shifts = np.linspace(-radius * np.ones(3), radius, int((2 * radius / self.stride).max()) + 2).T
        indices = [
            np.floor((voxels[:, axis] - self.origin[axis] + shifts[axis, :, None]) / self.stride[axis])
            .astype(int)
            .clip(0, self.lattice_shape[axis] - 1)
            for axis in range(3)
        ]
        is_selected = np.zeros(self.lattice_shape.prod(), bool)
        for x, y, z in product(*indices):
            flat_indices = (x * self.lattice_shape[1] + y) * self.lattice_shape[2] + z
            is_selected |= np.bincount(flat_indices, weights, len(is_selected)) >= min_weight
        windows = map(tuple, np.argwhere(is_selected.reshape(self.lattice_shape)).tolist())
        return [window for window in windows if window not in self.evaluated_windows]

    def predict_batch(self, windows: list[WindowIndex], threshold: float) -> BatchPrediction:
        """Run the network on `windows`. This does not modify the aggregator, so it is thread-safe."""
        corners = self.origin + np.array(windows) * self.stride - self.margin
        batch = self.sampler(self.hu, self.scan_spacing_mm, corners + self.offset, self.size, self.gain, self.kernels)
        probabilities = self.predictor(list(batch))
        if probabilities.shape[1:] != batch.shape[2:]:
            raise InputError(
                f"inferer::window: for {tuple(batch.shape[2:])} voxels, the network outputs "
                f"{tuple(probabilities.shape[1:])}; each side must be divisible by 2 at each of its levels"
            )
        return self._sparsify_batch(windows, corners, self.sampler.from_network_axes(probabilities), threshold)

    def add_batch(self, prediction: BatchPrediction) -> None:
        """Record the result of `predict_batch`."""
        self.evaluated_windows.update(prediction.windows)
        self._batches.append(prediction)
        self._add_cells(prediction.cells, prediction.voxel_counts)
        self._blended = None

    def raise_probabilities(self, voxels: np.ndarray, probabilities: np.ndarray, threshold: float) -> int:
        """Set (n,) lower bounds on the probabilities of (n, 3) `voxels`. Returns the foreground's growth in voxels."""
        is_kept = (probabilities > MIN_STORED_PROBABILITY) & self._is_in_grid(voxels)
        if not is_kept.any():
            return 0
        previous_count = np.count_nonzero(self._get_blended()[1] > threshold)
        foreground_cells = encode_voxels(voxels[is_kept & (probabilities > threshold)] // CELL_SIZE)
        self._add_cells(*np.unique(foreground_cells, return_counts=True))
        self._lower_bounds.append((encode_voxels(voxels[is_kept]), probabilities[is_kept]))
        self._blended = _merge_maximum(*self._get_blended(), *self._lower_bounds[-1])
        return int(np.count_nonzero(self._blended[1] > threshold) - previous_count)

    def read_points(self, voxels: np.ndarray) -> np.ndarray:
        """Return the (n,) HU at (n, 3) grid `voxels`, interpolated linearly, times `gain`; 0 outside the grid."""
        positions = (voxels + self.offset) * self.voxel_mm / self.scan_spacing_mm
        hu = ndimage.map_coordinates(self.host_hu.numpy(), positions.T, np.float32, order=1, mode="nearest")
        return hu * self.gain * self._is_in_grid(voxels)

    def read_blocks(self, corner: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """Return the HU of a box of blocks of `BLOCK_SIZE` grid voxels, times `gain`; 0 outside the grid."""
        start, stop = corner.clip(0), np.minimum(corner + shape, -(-self.grid_shape // BLOCK_SIZE))
        first_position = start + (self.offset + (BLOCK_SIZE - 1) / 2) / BLOCK_SIZE
        hu = resample_box(self.hu, BLOCK_SIZE * self.voxel_mm / self.scan_spacing_mm, first_position, stop - start)
        return np.pad(hu.cpu().numpy() * self.gain, np.column_stack([start - corner, corner + shape - stop]))

    def estimate_foreground_ml(self) -> float:
        """Return the approximate volume above the threshold."""
        return sum(batch.foreground_weight for batch in self._batches) * self.voxel_mm.prod() / 1000

    def collect_foreground_cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted keys of the cells with airway, and the most voxels that any window predicted in each."""
        order = np.argsort(self._cells, kind="stable")
        starts = np.flatnonzero(np.diff(self._cells[order], prepend=-1))
        self._cells, self._voxel_counts = (
            self._cells[order[starts]],
            np.maximum.reduceat(self._voxel_counts[order], starts),
        )
        return self._cells, self._voxel_counts

    def blend_predictions(self, threshold: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, 3) voxels with a probability above `threshold`, in C order, and the float32 probabilities."""
        keys, probabilities = self.blend_keys(threshold)
        return decode_voxels(keys), probabilities

    def blend_keys(self, threshold: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `blend_predictions` with sorted keys instead of voxels. Do not modify it."""
        keys, probabilities = self._get_blended()
        is_kept = probabilities > threshold
        return (keys, probabilities) if is_kept.all() else (keys[is_kept], probabilities[is_kept])

    def _get_blended(self) -> tuple[np.ndarray, np.ndarray]:
        if self._blended is None:
            keys, probabilities = zip(*starmap(_copy_to_host, self._sum_slabs()), strict=True)
            self._blended = np.concatenate(keys), np.concatenate(probabilities)
            for bounds in self._lower_bounds:
                self._blended = _merge_maximum(*self._blended, *bounds)
        return self._blended

    def _sum_slabs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield the sorted keys and their summed terms in slabs along x, each of which a CPU sorts within its cache."""
        keys, sums = self._batches[0].keys[:0], self._batches[0].terms[:0]
        for position in range(self.lattice_shape[0]):
            batches = [batch for batch in self._batches if min(batch.windows)[0] == position]
            keys, rows = torch.cat([keys, *(batch.keys for batch in batches)]).unique(return_inverse=True)
            terms = torch.cat([sums, *(batch.terms for batch in batches)])
            sums = terms.new_zeros(len(keys)).scatter_add_(0, rows, terms)
            # The voxels that the next windows overlap are carried over to the next slab.
            next_corner = self.origin + (position + 1, 0, 0) * self.stride - self.margin
            count = int(torch.searchsorted(keys, int(encode_voxels(next_corner))))
            yield keys[:count], sums[:count]
            keys, sums = keys[count:], sums[count:]
        yield keys, sums

    def _add_cells(self, cells: np.ndarray, voxel_counts: np.ndarray) -> None:
        self._cells = np.append(self._cells, cells)
        self._voxel_counts = np.append(self._voxel_counts, voxel_counts)

    def _is_in_grid(self, voxels: np.ndarray) -> np.ndarray:
        return ((voxels >= 0) & (voxels < self.grid_shape)).all(1)

    def _sparsify_batch(
        self, windows: list[WindowIndex], corners: np.ndarray, probabilities: torch.Tensor, threshold: float
    ) -> BatchPrediction:
        """Reduce (B, X, Y, Z) `probabilities`. The number of kernels and synchronizations does not depend on B."""
        batch_size, width, height, depth = probabilities.shape
        lines = probabilities.reshape(-1, depth)
        # Most lines along z are empty, and a maximum takes a tenth of the time of `nonzero` on a CPU.
        line_indices = (lines.amax(1) > MIN_STORED_PROBABILITY).nonzero()[:, 0]
        lines = lines.index_select(0, line_indices)
        rows, z = (lines > MIN_STORED_PROBABILITY).nonzero().T
        values, xy_indices = lines.take(rows * depth + z), line_indices.index_select(0, rows)
        z_indices = (line_indices // (width * height) * depth).index_select(0, rows) + z

        def gather_separable(tables: list[np.ndarray], combine: Callable) -> torch.Tensor:
            """Return, for each voxel, its entries of three (B, axis length) `tables`, combined."""
            xy_table, z_table = (
                copy_to_device(table.ravel(), lines.device)
                for table in (combine(tables[0][:, :, None], tables[1][:, None]), tables[2])
            )
            return combine(xy_table.index_select(0, xy_indices), z_table.index_select(0, z_indices))

        cell_shape = (self.size - 2) // CELL_SIZE + 2
        weight_tables, key_tables, cell_tables = [], [], []
        for axis, size in enumerate(self.size):
            indices = corners[:, axis, None] + np.arange(size)
            weight_tables.append(
                np.array([self._compute_weights(axis, window[axis]) for window in windows], np.float32)
            )
            key_tables.append(indices * STRIDES[axis])
            cell_tables.append((indices // CELL_SIZE - indices[:, :1] // CELL_SIZE) * cell_shape[axis + 1 :].prod())
        key_tables[0] += encode_voxels(np.zeros(3, int))
        cell_tables[0] += np.arange(batch_size)[:, None] * cell_shape.prod()
        weights = gather_separable(weight_tables, mul)
        foreground_weights = weights * (values > threshold)
        counts = lines.new_zeros(batch_size * int(cell_shape.prod()), dtype=torch.int32)
        counts.scatter_add_(0, gather_separable(cell_tables, add), (foreground_weights > 0).int())
        keys, terms = gather_separable(key_tables, add), (values * weights * FIXED_POINT_SCALE).int()
        foreground_weight = (foreground_weights * FIXED_POINT_SCALE).long().sum().item() / FIXED_POINT_SCALE
        host_counts = counts.cpu().numpy().reshape(batch_size, *cell_shape)
        cells = find_voxels(is_occupied := host_counts > 0)
        cell_keys = encode_voxels(cells[:, 1:] + corners[cells[:, 0]] // CELL_SIZE)
        return BatchPrediction(windows, keys, terms, cell_keys, host_counts[is_occupied], foreground_weight)

    def _compute_weights(self, axis: int, position: int) -> np.ndarray:
        """Return the blending weights along `axis` of the window at `position`; they are 0 outside the grid."""
        size, ramp = self.size[axis], self.ramps[axis]
        weights = np.ones(size)
        if position > 0:
            weights[: len(ramp)] = ramp
        if position < self.lattice_shape[axis] - 1:
            weights[size - len(ramp) :] = 1 - ramp
        indices = self.origin[axis] + position * self.stride[axis] - self.margin[axis] + np.arange(size)
        return weights * ((indices >= 0) & (indices < self.grid_shape[axis]))


def _copy_to_host(keys: torch.Tensor, sums: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys with positive fixed-point `sums`, and their probabilities. A sum is 0 outside the grid."""
    probabilities = (sums.float() / FIXED_POINT_SCALE).cpu().numpy()
    is_positive = probabilities > 0
    return keys.cpu().numpy()[is_positive], probabilities[is_positive]


def _merge_maximum(
    keys: np.ndarray, values: np.ndarray, bound_keys: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted union of `keys` and `bound_keys`, with the larger of `values` and `bounds` for each."""
    new_keys = np.sort(bound_keys[~isin_sorted(bound_keys, keys)])
    positions = np.searchsorted(keys, new_keys)
    keys, values = np.insert(keys, positions, new_keys), np.insert(values, positions, 0)
    rows = np.searchsorted(keys, bound_keys)
    values[rows] = np.maximum(values[rows], bounds)
    return keys, values
