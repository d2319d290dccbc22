"""Joint least-squares fit of chains of tapered, round-ended tubes to the wall of all branches.

Thinning places a junction where the lumens separate, well distal to where their axes meet, and leaves a tip anywhere in
its end cap. After the fit, a junction is the intersection of the axes, and a tip is the center of its cap.

The points of the fitted centerlines are called knots. Tube `i` runs from knot `i` to knot `i + 1`.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree

from ...utils.chunks import split_rows
from ...utils.components import concatenate_ranges
from ...utils.groups import argmin_by_group
from ...utils.sparse_voxels import build_graph
from .centerlines import Centerlines
from .lumen import Lumen

MAX_TUBE_RADII, MAX_TUBE_VOXELS = 4.0, 6.0  # the larger of the two limits bounds a tube's length
MIN_SAMPLES_PER_TUBE, MAX_SAMPLES_PER_TUBE = 30, 400  # wall points for the thinnest and the widest tubes
TERMINAL_SAMPLE_FACTOR = 3  # oversampling of a terminal tube, whose length depends on the few points on its cap
ITERATIONS, POINTS_PER_CHUNK = 3, 1 << 13
BEND_WEIGHT, TAPER_WEIGHT, DAMPING_WEIGHT = 0.03, 0.05, 0.003  # relative to the weight of one tube's wall points
ROBUST_SCALE_VOXELS = 0.7  # wall points with larger residuals are down-weighted
OUTLIER_RADII = 1.0  # wall points this far outside their tube belong to another branch, and are ignored


def fit_tubes(centerlines: Centerlines, lumen: Lumen, sample_stride: int) -> Centerlines:
    """Fit knot positions and radii to the wall by damped, iteratively reweighted Gauss-Newton steps.

    Args:
        centerlines: the initial estimate.
        lumen: the mask.
        sample_stride: subsampling factor for the wall points; above 1 the fit is faster and coarser.

    Returns:
        Centerlines with the same topology, whose points and radii are the fitted knots.
    """
    spacing_mm = lumen.mean_spacing_mm
    knots = centerlines.resample(np.maximum(MAX_TUBE_RADII * centerlines.radii_mm, MAX_TUBE_VOXELS * spacing_mm))
    wall_points, tube_indices = _sample_wall(knots, lumen, sample_stride)
    knot_indices, edges = np.arange(len(knots.points)), knots.edge_indices

    # The parameters are a position for each node, which the knots at a junction share, and a radius for each knot.
    representatives = knot_indices.copy()
    representatives[knots.first_indices[1:]] = knots.last_indices[knots.parents[1:]]
    nodes = np.unique(representatives, return_inverse=True)[1]
    columns = np.column_stack([3 * nodes[:, None] + np.arange(3), 3 * (nodes.max() + 1) + knot_indices])
    position_columns, radius_columns = columns[:, :3], columns[:, 3]
    parameters = np.zeros(columns.max() + 1)
    parameters[columns] = np.column_stack([knots.points, knots.radii_mm])

    incidence = sparse.csr_matrix((np.ones(2 * len(edges)), (np.tile(edges, 2), nodes[np.append(edges, edges + 1)])))
    adjacency = (incidence @ incidence.T).tocsr()
    sample_counts = knots.average_per_branch(np.bincount(tube_indices, minlength=len(knot_indices)))
    knot_weights = (sample_counts + MIN_SAMPLES_PER_TUBE / sample_stride)[knots.branch_ids]
    regularizer = _build_regularizer(knots, columns, knot_weights)
    damping = sparse.diags(np.bincount(columns.ravel(), np.repeat(DAMPING_WEIGHT * knot_weights, 4)))

    tube_columns = np.hstack([columns[:-1], columns[1:]], dtype=np.int32)
    for _ in range(ITERATIONS):
        spheres = parameters[columns].T.astype(np.float32)
        for chunk in split_rows(len(tube_indices), POINTS_PER_CHUNK):
            tube_indices[chunk] = _reassign_wall_points(wall_points[:, chunk], tube_indices[chunk], spheres, adjacency)
        residuals_mm, fractions, normals = _project_onto_tubes(wall_points, tube_indices, spheres)
        radii_mm = spheres[3, tube_indices]
        weights = 1 / np.sqrt(1 + (residuals_mm / (ROBUST_SCALE_VOXELS * spacing_mm + 0.1 * radii_mm)) ** 2)
        weights *= residuals_mm < OUTLIER_RADII * radii_mm + lumen.max_spacing_mm
        gradients = np.vstack([normals, np.ones(len(tube_indices))]) * weights
        jacobian = sparse.csr_matrix(
            (
                np.vstack([gradients * (1 - fractions), gradients * fractions]).T.ravel(),
                tube_columns[tube_indices].ravel(),
                8 * np.arange(len(tube_indices) + 1, dtype=np.int32),
            ),
            (len(tube_indices), len(parameters)),
        )
        hessian = (jacobian.T @ jacobian + regularizer + damping).tocsc()
        update = spsolve(hessian, jacobian.T @ (weights * residuals_mm) - regularizer @ parameters, "MMD_AT_PLUS_A")
        max_update_mm = np.zeros(len(parameters))
        max_update_mm[columns] = parameters[radius_columns[:, None]] / 2 + spacing_mm / 2
        update = update.clip(-max_update_mm, max_update_mm)
        update[position_columns[_would_exit_lumen(lumen, parameters[position_columns], update[position_columns])]] = 0
        parameters += update
        parameters[radius_columns] = parameters[radius_columns].clip(lumen.min_spacing_mm / 2)
    return replace(knots, points=parameters[position_columns], radii_mm=parameters[radius_columns])


def _would_exit_lumen(lumen: Lumen, points: np.ndarray, displacements_mm: np.ndarray) -> np.ndarray:
    """Return whether each displacement would move its point through the wall, or farther outside it."""
    start_occupancy, midpoint_occupancy, end_occupancy = (
        lumen.sample_occupancy(lumen.mm_to_voxels(points + fraction * displacements_mm).T) for fraction in (0, 0.5, 1)
    )
    return np.minimum(midpoint_occupancy, end_occupancy) < np.minimum(start_occupancy, 0.4)


def _sample_wall(knots: Centerlines, lumen: Lumen, sample_stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a seeded random subset of (3, S) wall points, and the (S,) index of a nearby tube for each."""
    edges, wall_points = knots.edge_indices, lumen.wall_points[::sample_stride]
    axis_points = np.concatenate(
        [knots.points[edges] * (1 - fraction) + knots.points[edges + 1] * fraction for fraction in (0.15, 0.5, 0.85)]
    )
    tube_indices = edges[KDTree(axis_points).query(wall_points, eps=1, workers=2)[1] % len(edges)]
    quotas = np.clip(
        MIN_SAMPLES_PER_TUBE * (knots.radii_mm / lumen.mean_spacing_mm) ** 2, MIN_SAMPLES_PER_TUBE, MAX_SAMPLES_PER_TUBE
    )
    quotas[knots.last_indices[knots.is_terminal] - 1] *= TERMINAL_SAMPLE_FACTOR
    is_sampled = (
        np.random.default_rng(0).random(len(tube_indices)) * np.bincount(tube_indices)[tube_indices]
        < quotas[tube_indices] / sample_stride
    )
    return wall_points[is_sampled].T.astype(np.float32, order="C"), tube_indices[is_sampled]


def _build_regularizer(knots: Centerlines, columns: np.ndarray, knot_weights: np.ndarray) -> sparse.csr_matrix:
    """Return the matrix of the quadratic penalty on bends and on changes of radius."""

    def build_selector(selected_columns: np.ndarray) -> sparse.csr_matrix:
        square_matrix = build_graph(columns.size, np.arange(selected_columns.size), selected_columns.ravel())
        return square_matrix[: selected_columns.size, : columns.max() + 1]

    interior_indices, edges, position_columns, radius_columns = (
        knots.interior_indices,
        knots.edge_indices,
        columns[:, :3],
        columns[:, 3],
    )
    bends = (
        build_selector(position_columns[interior_indices - 1])
        - 2 * build_selector(position_columns[interior_indices])
        + build_selector(position_columns[interior_indices + 1])
    )
    tapers = build_selector(radius_columns[edges]) - build_selector(radius_columns[edges + 1])
    weights = np.append(BEND_WEIGHT * np.repeat(knot_weights[interior_indices], 3), TAPER_WEIGHT * knot_weights[edges])
    differences = sparse.vstack([bends, tapers])
    return differences.T @ sparse.diags(weights) @ differences


def _reassign_wall_points(
    wall_points: np.ndarray, tube_indices: np.ndarray, spheres: np.ndarray, adjacency: sparse.csr_matrix
) -> np.ndarray:
    """Assign each wall point to the tube with the smallest signed distance, among its current and adjacent tubes."""
    starts, stops = adjacency.indptr[tube_indices], adjacency.indptr[tube_indices + 1]
    point_indices = np.repeat(np.arange(len(tube_indices)), stops - starts)
    candidates = adjacency.indices[concatenate_ranges(starts, stops)]
    distances_mm = _project_onto_tubes(wall_points.take(point_indices, 1), candidates, spheres)[0]
    return candidates[argmin_by_group(point_indices, distances_mm.astype(float))]


def _project_onto_tubes(
    wall_points: np.ndarray, tube_indices: np.ndarray, spheres: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Project the (3, S) wall points onto their tubes, given the (4, K) position and radius of each knot.

    Returns:
        The (S,) signed distance to the tube's surface in mm, the (S,) position along its axis from 0 to 1, and the
        (3, S) outward unit normal.
    """
    starts, deltas = spheres.take(tube_indices, 1), np.diff(spheres).take(tube_indices, 1)
    offsets, axes = wall_points - starts[:3], deltas[:3]
    fractions = ((offsets * axes).sum(0) / ((axes * axes).sum(0) + 1e-6)).clip(0, 1)
    offsets -= fractions * axes
    from_axis_mm = np.sqrt((offsets * offsets).sum(0)) + 1e-6
    return from_axis_mm - starts[3] - fractions * deltas[3], fractions, offsets / from_axis_mm
