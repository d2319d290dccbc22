"""Locating the airway tree in a probability map: confirming the trachea, and removing the larynx and leaks."""

from dataclasses import dataclass, field, replace
from typing import TypedDict

import numpy as np

from ..io.oriented_scan import OrientedScan
from ..utils.chunks import map_chunks
from ..utils.components import concatenate_ranges, find_runs, isin_sorted
from ..utils.coordinates import Grid, round_for_output, voxels_to_lps
from ..utils.sparse_voxels import (
    allocate_sparse_zeros,
    coarsen_keys,
    decode_axis,
    decode_voxels,
    encode_voxels,
    find_voxels,
    sort_unique,
)
from .leak_guard import LeakGuard
from .probability import ProbabilityMap
from .sections import GeodesicDistanceField, Sections
from .trachea import TracheaCandidate, TracheaFinder
from .trachea_axes import extract_axes

MIN_STORED_PROBABILITY = 0.02  # sparse maps treat lower values as 0
CELL_SIZE = 4  # side, in voxels, of the cells of the coarse grid on which the tree is followed
KEYS_PER_CHUNK = 1 << 16


class StoppedLeak(TypedDict):
    """A leak that was removed from the tree, as `airway.json` stores it."""

    neck: list[float]  # LPS mm
    volume_ml: float


@dataclass(frozen=True, eq=False)
class TreeSearch:
    """The trachea and the leaks that were located in a probability map.

    Attributes:
        trachea_mm: (m, 3) points from the top of the trachea down, in true mm from the map's first voxel.
        seeds_mm: the user's (k, 3) starting points, in the same coordinates.
        body_scale: true mm per adult-equivalent mm.
        stopped_leaks: the leaks that were removed from the map.
        distance_field: the geodesic distances in the map's foreground, which reconnection reuses.
        window_count: how many windows the network evaluated, if that is known.
        is_confirmed: false if `trachea_mm` is only the widest airway that a seed leads to.
    """

    trachea_mm: np.ndarray = field(repr=False)
    seeds_mm: np.ndarray = field(repr=False)
    body_scale: float
    stopped_leaks: list[StoppedLeak]
    distance_field: GeodesicDistanceField | None = field(repr=False)
    window_count: int | None = None
    is_confirmed: bool = True


@dataclass(frozen=True, eq=False, repr=False)
class FilteredForeground:
    """The foreground of a probability map after the larynx and leaks have been removed."""

    keys: np.ndarray  # sorted
    sections: Sections | None  # of `keys`, if there are any
    leak_cells: np.ndarray  # the sorted keys of the cells from which leaks were removed
    leaks: list[tuple[np.ndarray, float]]  # neck index and adult-equivalent ml of each leak from the main component
    max_z: float  # the larynx lies above this index

    def crop_to_map(
        self, keys: np.ndarray, probabilities: np.ndarray, grid: Grid, trachea: TracheaCandidate, seeds_mm: np.ndarray
    ) -> tuple[ProbabilityMap, TreeSearch]:
        """Return the dense bounding box of a sparse map on `grid`, without the larynx and leaks.

        The map has (n,) sorted `keys` and their `probabilities`, which include those below the threshold.
        """
        is_kept = np.concatenate(map_chunks(lambda rows: self._select_keys(keys[rows]), len(keys), KEYS_PER_CHUNK))
        corner, values = _rasterize_box(keys, probabilities, is_kept, grid.shape)
        affine = grid.affine
        box_affine = affine.copy()
        box_affine[:3, 3] += affine[:3, :3] @ corner
        probability = ProbabilityMap(values, box_affine)
        leaks = [
            StoppedLeak(
                neck=round_for_output(voxels_to_lps(neck, affine)), volume_ml=round(ml * trachea.body_scale**3, 3)
            )
            for neck, ml in self.leaks
        ]
        distance_field = None
        if self.sections is not None:
            distance_field = replace(self.sections.distance_field, voxels=self.sections.distance_field.voxels - corner)
        trachea_mm, seeds_mm = (
            points_mm * trachea.body_scale - corner * probability.spacing_mm
            for points_mm in (trachea.axis_mm, seeds_mm)
        )
        return probability, TreeSearch(trachea_mm, seeds_mm, trachea.body_scale, leaks, distance_field)

    def _select_keys(self, keys: np.ndarray) -> np.ndarray:
        is_kept = decode_axis(keys, 2) <= self.max_z
        if len(self.leak_cells):  # remove the leaks' sub-threshold border too, or reconnection could bridge along it
            rows = np.flatnonzero(isin_sorted(coarsen_keys(keys, CELL_SIZE), self.leak_cells))
            is_kept[rows] = isin_sorted(keys[rows], self.keys)
        return is_kept


def _rasterize_box(
    keys: np.ndarray, values: np.ndarray, is_kept: np.ndarray, grid_shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (3,) corner of the bounding box of the kept `keys`, and the box with their `values`."""
    kept_rows = np.flatnonzero(is_kept)

    def find_bounds(rows: slice) -> list[tuple[int, int]]:
        chunk = keys[kept_rows[rows]]
        return [(indices.min(), indices.max()) for indices in (decode_axis(chunk, axis) for axis in range(3))]

    def write_values(rows: slice) -> None:
        starts, stops = find_runs(keys[kept_rows[rows]])
        first_indices = np.ravel_multi_index(tuple((decode_voxels(starts) - corner).T), box.shape)
        np.put(box, concatenate_ranges(first_indices, first_indices + stops - starts), values[kept_rows[rows]])

    bounds = np.array(map_chunks(find_bounds, len(kept_rows), KEYS_PER_CHUNK))
    corner = (bounds.min((0, 2)) - 1).clip(0)  # a border of zeros keeps interpolation from extending the outer voxels
    box = allocate_sparse_zeros(np.minimum(bounds.max((0, 2)) + 2, grid_shape) - corner, np.float32)
    map_chunks(write_values, len(kept_rows), KEYS_PER_CHUNK)
    return corner, box


def remove_leaks(
    keys: np.ndarray,
    voxel_mm: np.ndarray,
    trachea_mm: np.ndarray,
    upper_limit_mm: float,
    leak_guard: LeakGuard,
) -> FilteredForeground:
    """Remove the voxels above `upper_limit_mm`, then remove leaks until `leak_guard` finds none.

    Args:
        keys: the (n,) sorted keys of the foreground.
        voxel_mm: the (3,) voxel size.
        trachea_mm: (m, 3) points from the top of the trachea down.
        upper_limit_mm: the z position of the larynx.
        leak_guard: marks the leaks.
    """
    max_z = upper_limit_mm / voxel_mm[2]
    keys = keys[decode_axis(keys, 2) <= max_z]
    is_kept = np.ones(len(keys), bool)
    leaks: list[tuple[np.ndarray, float]] = []
    while len(foreground_rows := np.flatnonzero(is_kept)):
        sections = Sections(decode_voxels(keys[foreground_rows]), voxel_mm, trachea_mm)
        trunk_mm = sections.centers_mm[sections.find_trunk()]
        if not (rows_by_neck := leak_guard(sections, trunk_mm)):
            break
        leaks += [
            (sections.centers_mm[neck] / voxel_mm, float(len(rows) * voxel_mm.prod() / 1000))
            for neck, rows in rows_by_neck.items()
            if sections.components[neck] == sections.main_component
        ]
        # Cysts can need many passes. Those on detached components do not have to include the unchanged ones.
        rows, is_detached = foreground_rows, sections.voxel_components != sections.main_component
        while rows_by_neck:
            is_kept[rows[np.concatenate(list(rows_by_neck.values()))]] = False
            is_changed = np.isin(sections.voxel_components, sections.components[list(rows_by_neck)])
            if not len(rows := rows[is_changed & is_detached & is_kept[rows]]):
                break
            sections, is_detached = Sections(decode_voxels(keys[rows]), voxel_mm, trachea_mm[-1:]), True
            rows_by_neck = leak_guard(sections, trunk_mm)
    leak_cells = sort_unique(coarsen_keys(keys[~is_kept], CELL_SIZE))
    return FilteredForeground(keys[is_kept], sections if is_kept.any() else None, leak_cells, leaks, max_z)


def search_tree(
    probability: ProbabilityMap,
    scan: OrientedScan,
    threshold: float,
    trachea_finder: TracheaFinder,
    leak_guard: LeakGuard,
) -> tuple[ProbabilityMap, TreeSearch] | None:
    """Locate the trachea and remove the leaks in the output of an inferer other than `TreeFollowingInferer`.

    Returns:
        A copy of `probability` without the larynx and leaks, and its `TreeSearch`; None if no trachea is confirmed.
    """
    voxels = find_voxels(probability.values > MIN_STORED_PROBABILITY)
    keys, values = encode_voxels(voxels), probability.values[tuple(voxels.T)]
    # Both grids have RAS axes, so their positions differ only by a translation.
    origin_mm = probability.compute_index_transform(scan.affine)[:3, 3] * scan.spacing_mm

    def propose_axes(body_scale: float, probes_mm: np.ndarray) -> list[np.ndarray]:
        shift_mm, voxel_mm = origin_mm / body_scale, probability.spacing_mm / body_scale
        return [
            axis_mm + shift_mm for axis_mm in extract_axes(voxels[values > threshold], voxel_mm, probes_mm - shift_mm)
        ]

    for candidate in trachea_finder.find_candidates(scan.hu, scan.spacing_mm, propose_axes):
        shift_mm, voxel_mm = origin_mm / candidate.body_scale, probability.spacing_mm / candidate.body_scale
        trachea_mm = candidate.axis_mm - shift_mm
        upper_limit_mm = trachea_finder.get_upper_limit_mm(trachea_mm)
        foreground = remove_leaks(keys[values > threshold], voxel_mm, trachea_mm, upper_limit_mm, leak_guard)
        sections = foreground.sections
        if sections is not None and trachea_finder.is_confirmed(
            candidate, sections, shift_mm, scan.hu, scan.spacing_mm
        ):
            grid, trachea = Grid(probability.values.shape, probability.affine), candidate._replace(axis_mm=trachea_mm)
            return foreground.crop_to_map(keys, values, grid, trachea, np.zeros((0, 3)))
    return None
