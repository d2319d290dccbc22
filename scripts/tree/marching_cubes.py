"""Sparse marching cubes. Time and memory scale with the surface area, not with the bounding box."""

from functools import cache
from itertools import product

import numpy as np

from ..utils.components import isin_sorted
from ..utils.sparse_voxels import STRIDES, decode_voxels, sort_unique

CUBE_CORNERS = np.array(list(product((0, 1), repeat=3)))
MAX_TRIANGLES_PER_CUBE = 5


def triangulate_boundary(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Build a closed mesh around a set of voxels, with one vertex at the center of each boundary face.

    Args:
        keys: sorted voxel keys, as from `encode_voxels`.

    Returns:
        The (V,) index in `keys` of each vertex's voxel; the (V, 3) outward unit offset from that voxel; the (F, 3)
        triangles, wound outward in index space; and the (F, 3) center of each triangle's cube, in voxel indices.
    """
    face_offsets = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    face_strides, corner_strides = face_offsets @ STRIDES, CUBE_CORNERS @ STRIDES
    voxel_indices, face_indices = np.nonzero(
        np.column_stack([~isin_sorted(keys + step, keys) for step in face_strides])
    )
    cube_keys = sort_unique((sort_unique(keys[voxel_indices])[:, None] - corner_strides).ravel())
    cases = np.packbits([isin_sorted(cube_keys + step, keys) for step in corner_strides], axis=0, bitorder="little")[0]
    triangle_counts, vertex_offsets = _build_case_table()
    cube_indices, triangle_indices = np.nonzero(np.arange(MAX_TRIANGLES_PER_CUBE) < triangle_counts[cases][:, None])
    # A vertex is identified by the sum of the keys of the two voxels that it lies between.
    vertex_keys = 2 * keys[voxel_indices] + face_strides[face_indices]
    triangle_keys = 2 * cube_keys[cube_indices, None] + vertex_offsets[cases[cube_indices], triangle_indices]
    order = np.argsort(vertex_keys)
    triangles = order[np.searchsorted(vertex_keys[order], triangle_keys)]
    return voxel_indices, face_offsets[face_indices], triangles, decode_voxels(cube_keys[cube_indices]) + 0.5


@cache
def _build_case_table() -> tuple[np.ndarray, np.ndarray]:
    """Return the triangle count of each of the 256 corner configurations, and its vertex keys relative to the cube."""
    from skimage.measure import marching_cubes

    triangle_counts, vertex_offsets = np.zeros(256, int), np.zeros((256, MAX_TRIANGLES_PER_CUBE, 3), np.int64)
    for case in range(1, 255):
        corners = (case >> np.arange(8) & 1).reshape(2, 2, 2)
        # Lorensen's table separates voxels that share only an edge or a corner, so the mesh is a manifold.
        vertices, faces, *_ = marching_cubes(corners, 0.5, gradient_direction="ascent", method="lorensen")
        vertex_keys = (np.floor(vertices) + np.ceil(vertices)).astype(np.int64) @ STRIDES
        triangle_counts[case], vertex_offsets[case, : len(faces)] = len(faces), vertex_keys[faces]
    return triangle_counts, vertex_offsets
