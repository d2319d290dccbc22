"""Minimal paths through the vessels around a target.

The adjugate of the Hessian describes a tube: it is the product of the two curvatures across the tube, times the outer
product of its axis. It vanishes at a sheet, such as a fissure.
"""

from itertools import product

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy import ndimage, sparse
from scipy.sparse.csgraph import dijkstra

from ..utils.coordinates import lps_to_voxels, voxels_to_lps
from ..utils.hessian import TENSOR_INDICES, sample_hessian
from ..utils.resampling import resample_box, respace_affine
from ..utils.sparse_voxels import find_voxels
from .neighborhood import Neighborhood

GRID_MM = 1.0
MIN_VESSELNESS = 0.05
# Of the vesselness across a tube, per square millimeter. A step's cost halves at the second.
MIN_CURVATURE, TYPICAL_CURVATURE = 0.009, 0.028
MIN_STEP_COST = 0.15  # per millimeter along a distinct vessel; a faint one costs 1 more
CROSSING_COST = 2.0  # per millimeter across a vessel, so that a path does not change to one that it only touches
MIN_AXIAL_ALIGNMENT = 0.85  # a squared cosine; one of the 26 steps is about this well aligned with any axis
STEPS = np.array([step for step in product((-1, 0, 1), repeat=3) if any(step)])


class VesselGraph:
    """The voxels of an isotropic grid at which the vesselness is tubular, and the costs of the steps between them.

    Args:
        points_mm: (k, 3) LPS points, whose bounding box the grid covers.
        margin_mm: how far the grid extends beyond that box, within `neighborhood`.

    Attributes:
        points_mm: (n, 3) LPS positions of the nodes.
        vesselness: (n,) its values at the nodes.
        roundness: (n,) of the cross-section: 1 for a circular tube, more for a blob, and 0 for a sheet.
    """

    def __init__(self, neighborhood: Neighborhood, points_mm: np.ndarray, margin_mm: float) -> None:
        vesselness, affine = _resample_vesselness(neighborhood, points_mm, margin_mm)
        is_candidate = np.pad(vesselness[1:-1, 1:-1, 1:-1] >= MIN_VESSELNESS, 1)
        voxels, strides = find_voxels(is_candidate), np.array([vesselness[0].size, vesselness.shape[2], 1])
        adjugate, trace = _compute_hessian_adjugate(ndimage.gaussian_filter(vesselness, 1, truncate=3), voxels)
        squared_curvatures = adjugate[:, :3].sum(1, keepdims=True)
        is_node = (squared_curvatures[:, 0] > MIN_CURVATURE**2) & (trace < 0)
        voxels, adjugate, squared_curvatures = voxels[is_node], adjugate[is_node], squared_curvatures[is_node]
        self.points_mm, self.vesselness = voxels_to_lps(voxels, affine), vesselness[tuple(voxels.T)]
        self.roundness = 4 * squared_curvatures[:, 0] / trace[is_node] ** 2

        lengths = np.linalg.norm(STEPS, axis=1).astype(np.float32)
        outer_products = (
            np.float32([STEPS[:, i] * STEPS[:, j] * (1 + (i != j)) for i, j in TENSOR_INDICES]) / lengths**2
        )
        misalignments = MIN_AXIAL_ALIGNMENT - (adjugate / squared_curvatures @ outer_products).clip(
            0, MIN_AXIAL_ALIGNMENT
        )
        costs = MIN_STEP_COST + 1 / (1 + squared_curvatures / TYPICAL_CURVATURE**2) + CROSSING_COST * misalignments
        node_ids = np.full(vesselness.size, -1, np.int32)
        node_ids[voxels @ strides] = np.arange(len(voxels))
        self._neighbors, self._costs = node_ids[(voxels @ strides)[:, None] + STEPS @ strides], costs * lengths

    def find_paths(self, end_costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the cheapest path from each node, given the (n,) cost of ending at each, which may be infinite.

        Returns:
            The (n,) costs of the paths, and each node's successor on its path. A path's end is its own successor.
        """
        has_edge, end_ids, count = self._neighbors >= 0, np.flatnonzero(np.isfinite(end_costs)), len(end_costs)
        graph = sparse.csr_matrix(  # the search starts at an extra node, which has an edge to every possible end
            (
                np.append(self._costs[has_edge], end_costs[end_ids] + 1e-6),
                np.append(self._neighbors[has_edge], end_ids),
                np.concatenate([[0], has_edge.sum(1), [len(end_ids)]]).cumsum(),
            ),
            (count + 1, count + 1),
        )
        costs, successors = (array[:count] for array in dijkstra(graph, indices=count, return_predecessors=True))
        return costs, np.where((successors < 0) | (successors == count), np.arange(count), successors)


def _resample_vesselness(
    neighborhood: Neighborhood, points_mm: np.ndarray, margin_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the vesselness around `points_mm` at a spacing of `GRID_MM`, and its voxel-to-RAS affine."""
    volume, affine = neighborhood.vessels.vesselness, respace_affine(neighborhood.affine, GRID_MM)
    voxels, steps = lps_to_voxels(points_mm, affine), GRID_MM / neighborhood.spacing_mm
    start = (voxels.min(0) - margin_mm / GRID_MM).astype(int).clip(0)
    stop = np.minimum(voxels.max(0) + margin_mm / GRID_MM + 1, volume.shape / steps).astype(int)
    resampled = resample_box(torch.from_numpy(volume), steps, start, (stop - start).clip(3))
    return resampled.numpy(), affine @ from_matvec(np.eye(3), start)


def _compute_hessian_adjugate(volume: np.ndarray, voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the adjugate's (n, 6) `TENSOR_INDICES` and the (n,) trace of the Hessian at (n, 3) `voxels`."""
    (xx, yy, zz, xy, xz, yz), _ = sample_hessian(volume, voxels, np.ones(3, int))
    adjugate = (
        yy * zz - yz**2,
        xx * zz - xz**2,
        xx * yy - xy**2,
        xz * yz - xy * zz,
        xy * yz - xz * yy,
        xy * xz - xx * yz,
    )
    return np.column_stack(adjugate), xx + yy + zz
