"""The airway wall as one smooth, closed mesh.

Smoothing runs in index space, where the staircase artifacts have the same size along every axis.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from ..io.masks import Mask
from ..utils.components import extract_largest_component
from ..utils.coordinates import lps_to_voxels, voxels_to_lps
from ..utils.sparse_voxels import build_graph, decode_voxels
from ..utils.vectors import normalize_vectors
from .marching_cubes import triangulate_boundary
from .tree import Tree
from .voxel_assignment import VoxelAssignment, assign_voxels

SMOOTHING_ITERATIONS = 7
DIFFUSION_STEPS = 5  # the volume lost to smoothing is restored within this many mesh edges
MAX_ANISOTROPY = 3  # caps the anisotropy that scales the iteration and step counts for thick slices
NORMAL_COHERENCE_RANGE = (0.55, 0.8)  # length of the local mean normal, from thin to wide branches
MAX_SHIFT_VOXELS = 0.5  # maximum displacement of a vertex by smoothing, along each axis
CLEARANCE_VOXELS = 0.15  # minimum distance between a centerline and the wall
CLEARANCE_ITERATIONS = 10


@dataclass(frozen=True, eq=False)
class Surface:
    """A triangle mesh of the airway wall."""

    vertices: np.ndarray  # (V, 3) float32, LPS millimeters
    faces: np.ndarray  # (F, 3) vertex indices, counterclockwise seen from outside
    branch_ids: np.ndarray  # (V,) id of the branch that each vertex belongs to
    bridged: np.ndarray  # (V,) bool: the vertex belongs to a bridged gap


def extract_surface(mask: Mask, tree: Tree, assignment: VoxelAssignment | None = None) -> Surface:
    """Mesh the connected component of `mask` that contains `tree`.

    Args:
        mask: the airway mask.
        tree: its tree.
        assignment: the result of `assign_voxels(mask, tree)`; computed if it is not given.

    Returns:
        A closed manifold that encloses the centerlines and approximately preserves the mask's volume.
    """
    assignment = assignment or assign_voxels(mask, tree)
    keys = extract_largest_component(assignment.keys)
    voxel_indices, outward_offsets, faces, cube_centers = triangulate_boundary(keys)
    operators = _MeshOperators(faces, len(voxel_indices))
    spacing_mm = np.linalg.norm(mask.affine[:3, :3], axis=0)
    anisotropy = min(spacing_mm.max() / np.median(spacing_mm), MAX_ANISOTROPY)
    vertices = decode_voxels(keys[voxel_indices]) + outward_offsets / 2
    vertices = _smooth_vertices(vertices, operators, cube_centers, anisotropy)
    points_and_midpoints = np.concatenate(
        [points for branch in tree.branches for points in (branch.points, (branch.points[1:] + branch.points[:-1]) / 2)]
    )
    vertices = _enforce_clearance(lps_to_voxels(points_and_midpoints, mask.affine), vertices, operators)
    is_left_handed = np.linalg.det(mask.affine) < 0
    assignment_indices = np.searchsorted(assignment.keys, keys[voxel_indices])
    return Surface(
        voxels_to_lps(vertices, mask.affine).astype(np.float32),
        np.ascontiguousarray(faces[:, ::-1] if is_left_handed else faces, np.int32),
        assignment.branch_ids[assignment_indices],
        assignment.bridged[assignment_indices],
    )


class _MeshOperators:
    """Sparse linear operators on a closed mesh with V vertices and F faces.

    Attributes:
        corners: (3, F) vertex indices of the faces.
        neighbor_mean: (V, V) matrix that averages each vertex with its neighbors.
        face_to_vertex: (V, F) matrix that gives each vertex a third of each adjacent face's value.
    """

    def __init__(self, faces: np.ndarray, vertex_count: int) -> None:
        self.corners = np.ascontiguousarray(faces.T)
        adjacency = build_graph(vertex_count, faces.ravel(), np.roll(faces, 1, axis=1).ravel())
        adjacency = adjacency + sparse.identity(vertex_count)
        self.neighbor_mean = (sparse.diags(1 / adjacency.getnnz(axis=1)) @ adjacency).astype(np.float32)
        corner_weights = np.full(faces.size, 1 / 3, np.float32)
        self.face_to_vertex = sparse.csr_matrix((corner_weights, (faces.ravel(), np.arange(faces.size) // 3)))

    def compute_vertex_area_vectors(self, vertices: np.ndarray) -> np.ndarray:
        """Return the (V, 3) outward normal of each vertex, scaled by a third of the area of its faces."""
        return self.face_to_vertex @ _compute_area_vectors(vertices.take(self.corners, axis=0))

    def diffuse_values(self, values: np.ndarray, step_count: int) -> np.ndarray:
        """Apply `neighbor_mean` to the (V, ...) `values` `step_count` times."""
        for _ in range(step_count):
            values = self.neighbor_mean @ values
        return values


def _smooth_vertices(
    initial_vertices: np.ndarray, operators: _MeshOperators, cube_centers: np.ndarray, anisotropy: float
) -> np.ndarray:
    """Apply Laplacian smoothing that restores the lost volume locally, so that thin branches keep their diameter."""
    vertices = initial_vertices = initial_vertices.astype(np.float32)
    triangles, diffusion_steps = initial_vertices.take(operators.corners, axis=0), round(DIFFUSION_STEPS * anisotropy)
    # Marching cubes bevels the edges of voxels, which removes half the volume of a branch that is one voxel wide.
    bevel_volumes = _compute_dot_products(
        cube_centers.astype(np.float32) - triangles[0], _compute_area_vectors(triangles)
    )
    volume_deficit = operators.face_to_vertex @ bevel_volumes / 2
    area_vectors = operators.compute_vertex_area_vectors(vertices)
    mean_areas = operators.diffuse_values(_compute_norms(area_vectors), 3)
    # Normals cancel around a thin branch. Its volume must be restored in place, or it would pinch off at its origin.
    coherence = _compute_norms(operators.diffuse_values(area_vectors, 3)) / mean_areas
    thin_weight = np.interp(coherence, NORMAL_COHERENCE_RANGE, (1, 0)).astype(np.float32)
    for _ in range(round(SMOOTHING_ITERATIONS * anisotropy**0.5)):
        step, areas = operators.neighbor_mean @ vertices - vertices, _compute_norms(area_vectors)
        lost_volume = operators.neighbor_mean @ (volume_deficit - _compute_dot_products(step, area_vectors))
        inflation = (
            thin_weight * lost_volume / (operators.neighbor_mean @ areas)
            + (1 - thin_weight) * operators.diffuse_values(lost_volume, diffusion_steps) / mean_areas
        )
        step += area_vectors * (inflation / areas)[:, None]
        new_vertices = initial_vertices + (vertices + step - initial_vertices).clip(-MAX_SHIFT_VOXELS, MAX_SHIFT_VOXELS)
        new_area_vectors = operators.compute_vertex_area_vectors(new_vertices)
        volume_deficit -= _compute_dot_products(new_vertices - vertices, area_vectors + new_area_vectors) / 2
        vertices, area_vectors = new_vertices, new_area_vectors
    return vertices


def _enforce_clearance(points: np.ndarray, vertices: np.ndarray, operators: _MeshOperators) -> np.ndarray:
    """Move the wall outward where smoothing brought it too close to the centerline `points`, as at a tip."""
    kdtree = KDTree(vertices.take(operators.corners, axis=0).mean(0), 32, balanced_tree=False, compact_nodes=False)
    points = points[np.isfinite(kdtree.query(points, distance_upper_bound=0.8)[0])]
    corners, vertices = operators.corners[:, kdtree.query(points, 12)[1].clip(max=kdtree.n - 1)], vertices.copy()
    vertex_normals = normalize_vectors(operators.compute_vertex_area_vectors(vertices))
    for _ in range(CLEARANCE_ITERATIONS):
        nearest_faces = np.linalg.norm(vertices[corners].mean(0) - points[:, None], axis=2).argsort(1)[:, :2]
        nearest_corners = np.take_along_axis(corners, nearest_faces[None], 2)  # (corner, point, triangle)
        triangles, smooth_normals = vertices[nearest_corners], normalize_vectors(vertex_normals[nearest_corners].sum(0))
        # Both normals are tested: by its face normal alone, a flipped triangle would be moved in every iteration.
        signed_distances = [
            _compute_dot_products(points[:, None] - triangles.mean(0), normals)
            for normals in (normalize_vectors(_compute_area_vectors(triangles)), smooth_normals)
        ]
        violations = CLEARANCE_VOXELS + np.minimum(*signed_distances)
        shifts = np.zeros(len(vertices), np.float32)
        np.maximum.at(shifts, nearest_corners.ravel(), np.tile(violations.ravel(), 3))
        shifted_indices, is_too_close = np.flatnonzero(shifts), (violations > 0).any(1)
        points, corners = points[is_too_close], corners[:, is_too_close]
        vertices[shifted_indices] += vertex_normals[shifted_indices] * shifts[shifted_indices, None].clip(
            max=CLEARANCE_VOXELS
        )
    return vertices


def _compute_area_vectors(triangles: np.ndarray) -> np.ndarray:
    """Return the outward normals of (3 corners, ..., 3) `triangles`, scaled by their areas."""
    return np.cross(triangles[1] - triangles[0], triangles[2] - triangles[0]) / 2


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(_compute_dot_products(vectors, vectors) + 1e-12)


def _compute_dot_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", first, second)
