"""Selection of the windows to evaluate: those around the airways that are connected to the starting points."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial import KDTree

from ..segmentation.air_following import follow_air
from ..segmentation.tree_search import CELL_SIZE, FilteredForeground
from ..utils.components import isin_sorted, label_voxel_components
from ..utils.sparse_voxels import (
    coarsen_keys,
    decode_voxels,
    encode_voxels,
    find_neighbor_pairs,
    label_components,
    sort_unique,
)
from .patch_aggregator import SparsePatchAggregator, WindowIndex
from .window_queue import WindowQueue

MIN_COMPONENT_CELL_COUNT = 4
MIN_WIDE_VOXEL_COUNT = 0.6 * CELL_SIZE**3  # a terminal branch fills less of a cell than this
MIN_FRONTIER_VOXEL_COUNT = 12  # fewer airway voxels in a pending window's central box are the end of a branch, or noise
MAX_PROBE_WINDOW_COUNT = 48  # enough for the central airways; limits the time to reject a scan that has none
MAX_AIR_STEP_COUNT = 8
MIN_AIR_STEP_MM3 = 120  # less air fills a notch, and leads no farther than the windows that have been evaluated
MIN_CENTRAL_AREA_MM2 = 25  # air is followed from airways of this cross-section, measured in a cube of 3 cells
SOURCE_MARGIN_CELLS = 2.5  # and from this distance around them, which covers their surface and a tapering end
# The frontier is extended while this many windows are still queued, so that no worker is idle. A number that depended
# on the thread count would make the results depend on it.
QUEUED_WINDOW_COUNT = 3


@dataclass(eq=False, repr=False)
class TreeTraversal:
    """Evaluates windows outward from `start_mm`. `TreeFollowingInferer` documents its own parameters.

    Attributes:
        queue: runs the network on windows, and adds them to its aggregator.
        start_mm: (m, 3) starting points.
        upper_limit_mm: nothing above this z position is followed.
    """

    queue: WindowQueue
    start_mm: np.ndarray
    threshold: float
    look_ahead_mm: float
    terminal_look_ahead_mm: float
    upper_limit_mm: float = np.inf
    aggregator: SparsePatchAggregator = field(init=False)
    _start_keys: np.ndarray = field(init=False)
    _inspected_keys: np.ndarray = field(init=False)  # the voxels from which air has been followed

    def __post_init__(self) -> None:
        self.aggregator = self.queue.aggregator
        self._start_keys = sort_unique(
            encode_voxels((self.start_mm / self.aggregator.voxel_mm).astype(int) // CELL_SIZE)
        )
        self._inspected_keys = self._start_keys[:0]

    def follow_wide_airways(self) -> None:
        """Evaluate the windows at the starting points, then about `MAX_PROBE_WINDOW_COUNT` along the wide airways."""
        frontier = self._find_windows(decode_voxels(self._start_keys), 0)
        while frontier and len(self.aggregator.evaluated_windows) < MAX_PROBE_WINDOW_COUNT:
            self.queue.evaluate_windows(frontier)
            keys, counts = self.aggregator.collect_foreground_cells()
            keys = self._extend_connected_cells(
                self._start_keys, keys[counts >= MIN_WIDE_VOXEL_COUNT], self.look_ahead_mm
            )
            frontier = self._find_windows(self._decode_cells(keys), 0)

    def follow_tree(self, remove_leaks: Callable[[], FilteredForeground], check_leaks_from_ml: float) -> None:
        """Alternate between the network and connected air until neither extends the tree."""
        aggregator, queue, tree_keys = self.aggregator, self.queue, self._start_keys
        leak_keys, next_check_ml, air_step_count = self._start_keys[:0], check_leaks_from_ml, 0
        queue.evaluate_windows(self._find_windows(decode_voxels(tree_keys), self.look_ahead_mm), QUEUED_WINDOW_COUNT)
        while True:
            keys, counts = aggregator.collect_foreground_cells()
            followed_keys = _remove_small_components(keys[~isin_sorted(keys, leak_keys)])
            tree_keys = self._extend_connected_cells(tree_keys, followed_keys, self.look_ahead_mm)
            cells = self._decode_cells(tree_keys)
            rows = np.flatnonzero(isin_sorted(keys, encode_voxels(cells)))
            foreground_cells, counts = decode_voxels(keys[rows]), counts[rows]
            frontier = {
                *self._find_windows(foreground_cells, self.terminal_look_ahead_mm, counts, MIN_FRONTIER_VOXEL_COUNT),
                *self._find_windows(foreground_cells[counts >= MIN_WIDE_VOXEL_COUNT], self.look_ahead_mm),
                *queue.queued_windows,
            }
            if frontier - queue.queued_windows and aggregator.estimate_foreground_ml() > next_check_ml:
                queue.evaluate_windows([])
                leak_keys, tree_keys = self._find_leak_cells(remove_leaks()), self._start_keys
                next_check_ml = 1.5 * aggregator.estimate_foreground_ml()
            elif frontier:
                queue.evaluate_windows(frontier, min(QUEUED_WINDOW_COUNT, len(frontier) // 2))
            elif air_step_count == MAX_AIR_STEP_COUNT or self._add_connected_air(cells) < MIN_AIR_STEP_MM3:
                return
            else:
                air_step_count += 1

    def _find_windows(
        self, cells: np.ndarray, radius_mm: float, voxel_counts: np.ndarray | None = None, min_count: int = 1
    ) -> list[WindowIndex]:
        return self.aggregator.find_pending_windows(
            cells * CELL_SIZE + CELL_SIZE / 2, radius_mm / self.aggregator.voxel_mm, voxel_counts, min_count
        )

    def _extend_connected_cells(self, connected_keys: np.ndarray, keys: np.ndarray, gap_mm: float) -> np.ndarray:
        """Add to the sorted `connected_keys` the cells in `keys` that connect to them across gaps of up to `gap_mm`."""
        keys, voxel_mm = keys[~isin_sorted(keys, connected_keys)], self.aggregator.voxel_mm
        points, radius = decode_voxels(keys) * voxel_mm, gap_mm / CELL_SIZE + voxel_mm.max()
        new_tree, connected_tree = (
            KDTree(cells, balanced_tree=False, compact_nodes=False)
            for cells in (points, decode_voxels(connected_keys) * voxel_mm)
        )
        components = label_components(len(keys), *new_tree.query_pairs(radius, output_type="ndarray").T)
        is_adjacent = connected_tree.query(points, distance_upper_bound=1.01 * radius)[0] <= radius
        return np.sort(np.append(connected_keys, keys[np.isin(components, components[is_adjacent])]))

    def _decode_cells(self, keys: np.ndarray) -> np.ndarray:
        """Return the (n, 3) cells of `keys` that lie below `upper_limit_mm`."""
        cells = decode_voxels(keys)
        return cells[cells[:, 2] * CELL_SIZE * self.aggregator.voxel_mm[2] <= self.upper_limit_mm]

    def _add_connected_air(self, tree_cells: np.ndarray) -> float:
        """Add the air that opens into the central airways among `tree_cells`. Returns its volume in mm³."""
        aggregator, voxel_mm = self.aggregator, self.aggregator.voxel_mm
        if not len(voxel_keys := aggregator.blend_keys(self.threshold)[0]):
            return 0
        keys, rows, counts = np.unique(coarsen_keys(voxel_keys, CELL_SIZE), return_inverse=True, return_counts=True)
        first, second, _ = find_neighbor_pairs(cells := decode_voxels(keys))
        counts = counts + np.bincount(np.append(first, second), counts[np.append(second, first)], len(keys))
        is_central = counts * voxel_mm.prod() >= MIN_CENTRAL_AREA_MM2 * 3 * CELL_SIZE * voxel_mm.mean()
        is_central &= isin_sorted(keys, encode_voxels(tree_cells))
        # A gap of 3 voxels joins only adjacent cells, which excludes a cyst behind a narrow branch.
        central_cells = self._decode_cells(
            self._extend_connected_cells(self._start_keys, keys[is_central], 3 * voxel_mm.max())
        )
        is_source = np.isfinite(KDTree(central_cells).query(cells, distance_upper_bound=SOURCE_MARGIN_CELLS)[0])[rows]
        components = label_voxel_components(voxel_keys, faces_only=False)
        is_source &= np.isin(components, components[np.isin(keys, self._start_keys)[rows]])
        source_keys = voxel_keys[is_source]
        is_source[is_source] = ~isin_sorted(source_keys, self._inspected_keys)
        is_continuation, self._inspected_keys = len(self._inspected_keys) > 0, source_keys
        air = follow_air(
            voxel_keys,
            voxel_keys[is_source],
            voxel_mm,
            self.threshold,
            aggregator.read_points,
            aggregator.read_blocks,
            is_continuation=is_continuation,
            map_tasks=self.queue.map_tasks,
        )
        return aggregator.raise_probabilities(*air, self.threshold) * voxel_mm.prod()

    def _find_leak_cells(self, foreground: FilteredForeground) -> np.ndarray:
        """Return the keys of the foreground cells in or near a leak, except cells that contain the tree."""
        keys = self.aggregator.collect_foreground_cells()[0]
        if foreground.sections is None:
            return keys
        leak_tree = KDTree(decode_voxels(foreground.leak_cells))
        radius = self.aggregator.overlap.min() / CELL_SIZE + 1
        is_near_leak = leak_tree.query(decode_voxels(keys), distance_upper_bound=1.01 * radius)[0] <= radius
        in_tree = foreground.sections.voxel_components == foreground.sections.main_component
        return np.setdiff1d(keys[is_near_leak], coarsen_keys(foreground.keys[in_tree], CELL_SIZE))


def _remove_small_components(cell_keys: np.ndarray) -> np.ndarray:
    """Return the `cell_keys` in components of at least `MIN_COMPONENT_CELL_COUNT` cells.

    Smaller components are never attached to the tree, and following them would evaluate the whole lung.
    """
    if not len(cell_keys):
        return cell_keys
    components = label_voxel_components(cell_keys, faces_only=False)
    return cell_keys[np.bincount(components)[components] >= MIN_COMPONENT_CELL_COUNT]
