"""The lungs out to the pleura. The topology is decided on a coarse grid of cells, and the boundary on the scan's.

Lengths are adult-equivalent millimeters (see `body_scale`).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from ..io.masks import Mask
from ..io.oriented_scan import OrientedScan
from ..utils.chunks import process_halves
from ..utils.morphology import add_neighbors, find_bounding_box, smooth_mask
from .body_scale import MAX_AERATED_HU, estimate_body_scale
from .lung_filling import MIN_LESION_HU, fill_lung
from .lungs import MIN_LATERAL_MM, find_padding, map_mask_voxels

CELL_MM = 2.4  # thinner than the diaphragm and bowel wall together
AIR_HU, THRESHOLD_RANGE_HU = -1000, (-450, -200)
MAX_AMBIENT_HU, MAX_GAS_HU = -975, -900  # mean densities; a lung's vessels keep it above the first
CORE_RATIO = 1.5  # of the threshold of a core to that of the pleura
GAS_REACH_CELLS = 6
HILAR_REACH_MM = np.array([55, 25, 25])  # both lungs enter this box around the tree's median point
MIN_LUNG_FRACTION = 0.08  # of the largest component's cells, or of the cells at branches
JUNCTION_REACH_MM = 40  # the lungs touch within this distance of the midline
# Of the smoothed cell mask. Between the two, the HU decide.
MIN_OCCUPANCY, INTERIOR_OCCUPANCY = 0.17, 0.76
SOLID_WEIGHT = 0.4  # added for solid cells, so that a lesion, whose HU show no boundary, is filled to its edge


@dataclass(frozen=True, eq=False, repr=False)
class LungCells:
    """The lungs on a grid of cells, each a block of the scan's voxels.

    Attributes:
        shape: the (3,) voxel counts of a cell.
        size_mm: the (3,) adult-equivalent size of a cell.
        hu: each cell's float32 mean.
        occupancy: the smoothed float32 mask of the lungs, in Fortran order.
        box: the slices around its nonzero cells.
        pleura_hu: the threshold at the surface of the aerated lung.
    """

    shape: np.ndarray
    size_mm: np.ndarray
    hu: np.ndarray
    occupancy: np.ndarray
    box: tuple[slice, ...]
    pleura_hu: int


@dataclass(frozen=True, eq=False, repr=False)
class Lungs:
    """The lungs of one case, with the vessels, bronchi and lesions in them. Each part is computed once, on first use.

    Attributes:
        airways: the whole airway mask, on the grid of `scan` in any axis order; not empty.
    """

    scan: OrientedScan
    airways: Mask

    @cached_property
    def airway_voxels(self) -> np.ndarray:
        """The (n, 3) indices into `scan.hu` of `airways`."""
        return map_mask_voxels(self.scan.affine, self.airways.voxels, self.airways.affine)

    @cached_property
    def mask(self) -> np.ndarray:
        """The boolean mask of the whole scan. Callers must not modify it."""
        return self.compute_mask(np.s_[:, :, :])

    @cached_property
    def cells(self) -> LungCells:
        """The lungs on the coarse grid."""
        return _segment_cells(self.scan, self.airway_voxels)

    def compute_mask(self, box: tuple[slice, ...]) -> np.ndarray:
        """Return `mask[box]` for three slices, at the cost of only these voxels."""
        cells, hu = self.cells, self.scan.hu[box]
        lungs = np.zeros(hu.shape, bool, order="F")
        positions = [
            (np.arange(length)[span] + 0.5) / size - 0.5
            for length, span, size in zip(self.scan.hu.shape, box, cells.shape, strict=True)
        ]
        x, y, z = (
            slice(*np.searchsorted(axis_positions, (span.start - 1, span.stop)))
            for axis_positions, span in zip(positions, cells.box, strict=True)
        )
        z_weights = _compute_weights(positions[2])
        x_weights, y_weights = _compute_weights(positions[0][x]), _compute_weights(positions[1][y])
        for k in range(z.start, z.stop):
            plane = _interpolate_rows(cells.occupancy.T, *(array[k, None] for array in z_weights))[0]
            plane = _interpolate_rows(_interpolate_rows(plane.T, *x_weights).T, *y_weights).T
            lungs[x, y, k] = (plane > INTERIOR_OCCUPANCY) | (plane > MIN_OCCUPANCY) & (hu[x, y, k] < cells.pleura_hu)
        return lungs


class _Components:
    """The connected components of a mask, with label 0 empty. Their statistics are taken over runs of equal labels."""

    def __init__(self, mask: np.ndarray) -> None:
        self.labels = ndimage.label(mask)[0]
        self._starts = np.flatnonzero(np.diff(mask, prepend=~mask[..., :1]))
        self._lengths, self._run_labels = np.diff(self._starts, append=mask.size), self.labels.take(self._starts)
        self.cell_counts = self._sum_runs(self._lengths)

    def sum_values(self, volume: np.ndarray) -> np.ndarray:
        """Return the sum of a boolean or float32 `volume` over each component."""
        return self._sum_runs(np.add.reduceat(volume.ravel(), self._starts, dtype=np.result_type(volume, np.int16)))

    def select_cells(self, is_selected: np.ndarray) -> np.ndarray:
        """Return the mask of the components whose entries in `is_selected` are true."""
        return is_selected[self._run_labels].repeat(self._lengths).reshape(self.labels.shape)

    def select_overlapping(self, mask: np.ndarray) -> np.ndarray:
        """Return the mask of the components that overlap `mask`."""
        return self.select_cells(self.sum_values(mask) > 0)

    def _sum_runs(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._run_labels, values * (self._run_labels > 0))


def _segment_cells(scan: OrientedScan, airway_voxels: np.ndarray) -> LungCells:
    spacing_mm = scan.spacing_mm / estimate_body_scale(scan.hu, scan.spacing_mm)
    cell_shape = np.rint(CELL_MM / spacing_mm).astype(int).clip(1, scan.hu.shape)
    hu, cell_mm = _average_cells(scan.hu, cell_shape), cell_shape * spacing_mm
    tree_cells = (airway_voxels // cell_shape).clip(0, np.array(hu.shape) - 1)
    in_tree = np.zeros(hu.shape, bool)
    in_tree[tuple(tree_cells.T)] = True
    midline = np.median(tree_cells[tree_cells[:, 2] >= np.percentile(tree_cells[:, 2], 75), 0])
    lateral_mm = (np.arange(len(hu)) - midline) * cell_mm[0]
    in_branches = in_tree & (np.abs(lateral_mm) > MIN_LATERAL_MM)[:, None, None]
    near_tree = add_neighbors(in_tree)
    near_branches = add_neighbors(in_branches, 3) & ~near_tree
    parenchyma_hu = np.percentile(hu[near_branches], 25) if near_branches.any() else AIR_HU
    threshold_hu = round(np.clip(parenchyma_hu / 2, *THRESHOLD_RANGE_HU))  # blur does not move the half maximum

    is_padding = ndimage.binary_dilation(find_padding(hu))[..., None]
    is_air = (hu < max(threshold_hu, MAX_AERATED_HU)) & ~is_padding & ~near_tree
    # Erosion cuts the necks that partial volume opens through the wall of the esophagus or the diaphragm.
    cores = ~add_neighbors(~is_air | (hu > CORE_RATIO * threshold_hu))
    cores, gas = _classify_cores(hu, cores, near_branches, np.median(tree_cells, 0), cell_mm)
    is_lung_air = is_air & ~add_neighbors(gas, GAS_REACH_CELLS, is_air & ~add_neighbors(cores))
    aerated = _Components(is_lung_air).select_overlapping(cores | near_branches)

    sides = list(zip((-1, 1), _split_sides(hu, aerated, lateral_mm), strict=True))

    def fill_sides(indices: slice) -> np.ndarray:
        filled = np.zeros(hu.shape, bool)
        for side, lung in sides[indices]:
            if lung.any():
                box = find_bounding_box(lung)
                filled[box][::side] |= fill_lung(lung[box][::side], hu[box][::side], cell_mm)
        return filled

    lungs = np.logical_or(*process_halves(fill_sides, len(sides)))
    occupancy = smooth_mask(lungs) + SOLID_WEIGHT * smooth_mask(lungs & (hu > MIN_LESION_HU))
    occupancy[~lungs & (in_tree | is_air & ~aerated)] = 0
    box = find_bounding_box(occupancy > 0)
    return LungCells(cell_shape, cell_mm, hu, np.asfortranarray(occupancy), box, threshold_hu)


def _classify_cores(
    hu: np.ndarray, cores: np.ndarray, near_branches: np.ndarray, center: np.ndarray, cell_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the components of `cores` that are lung, and those that are other gas.

    A lung is entered by branches, or is large and lies beside the `center` of the tree.
    """
    components, corners = _Components(cores), np.ix_([0, -1], [0, -1])
    is_ambient = np.zeros_like(cores)
    is_ambient[corners] = cores[corners] & (hu[corners] < MAX_AMBIENT_HU)
    contact_counts = components.sum_values(near_branches)
    if contact_counts[components.labels[is_ambient]].any():  # a lung is open to the outside
        is_ambient = ndimage.binary_propagation(is_ambient, mask=cores & (hu < MAX_AMBIENT_HU))
        components = _Components(cores & ~is_ambient)
        contact_counts = components.sum_values(near_branches)
    counts = components.cell_counts
    mean_hu = components.sum_values(hu) / counts.clip(1)
    has_tissue = (mean_hu > MAX_AMBIENT_HU) & (counts > 0)
    start, stop = np.rint([center - HILAR_REACH_MM / cell_mm, center + HILAR_REACH_MM / cell_mm + 1]).astype(int)
    is_beside = np.isin(np.arange(len(counts)), components.labels[tuple(map(slice, start.clip(0), stop))])
    is_lung = has_tissue & (
        is_beside & (counts >= MIN_LUNG_FRACTION * counts[has_tissue].max(initial=0)) | (contact_counts > 0)
    )
    is_lung |= contact_counts > MIN_LUNG_FRACTION * contact_counts.sum()
    return components.select_cells(is_lung), components.select_cells(~is_lung & (mean_hu < MAX_GAS_HU)) | is_ambient


def _split_sides(hu: np.ndarray, aerated: np.ndarray, lateral_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the left and the right lung of `aerated`. Where they touch, they part along the densest cells."""
    from skimage.segmentation import watershed

    sides = aerated * np.where(lateral_mm < 0, 1, 2).astype(np.uint8)[:, None, None]
    rows = slice(*np.searchsorted(lateral_mm, (-JUNCTION_REACH_MM, JUNCTION_REACH_MM)))
    markers = sides[rows].copy()
    markers[1:-1] = 0
    flooded = watershed(hu[rows], markers, mask=aerated[rows])
    np.copyto(sides[rows], flooded, "unsafe", flooded > 0)
    return sides == 1, sides == 2


def _average_cells(hu: np.ndarray, cell_shape: np.ndarray) -> np.ndarray:
    """Return the float32 mean HU of each complete cell."""
    shape = np.array(hu.shape) // cell_shape
    sums = np.empty(shape[::-1], np.float32)
    voxels, (nx, ny, nz) = hu[tuple(map(slice, shape * cell_shape))].T, cell_shape

    def sum_planes(indices: slice) -> None:
        for k in range(indices.start, indices.stop):
            rows = voxels[k * nz : (k + 1) * nz].reshape(nz, -1, ny, voxels.shape[2]).sum((0, 2), np.int32)
            sums[k] = sum(rows[:, i::nx] for i in range(nx))

    process_halves(sum_planes, len(sums))
    return np.divide(sums.T, np.float32(cell_shape.prod()), order="C")


def _compute_weights(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the integer part of (n,) `positions`, and their (n, 1) float32 fractional part."""
    indices = np.floor(positions).astype(int)
    return indices, (positions - indices).astype(np.float32)[:, None]


def _interpolate_rows(array: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Interpolate `array` linearly along its first axis, repeating its ends, given a result of `_compute_weights`."""
    rows = array.take(indices, 0, mode="clip")
    return rows + (array.take(indices + 1, 0, mode="clip") - rows) * weights
