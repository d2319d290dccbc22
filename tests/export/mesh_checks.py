"""Mesh readers and checks that use only NumPy and SciPy, to be independent of trimesh, which writes the files."""

import json
import struct

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def read_stl(path):
    """Return the (V, 3) vertices and (F, 3) faces of a binary STL file, with duplicate vertices merged."""
    data = path.read_bytes()
    triangles = np.frombuffer(data, STL_TRIANGLE, offset=84)
    assert struct.unpack_from("<I", data, 80) == (len(triangles),)
    vertices, faces = np.unique(triangles["corners"].reshape(-1, 3), axis=0, return_inverse=True)
    return vertices.astype(float), faces.reshape(-1, 3)


def read_glb(path):
    """Return the (4, 4) node matrix, the vertex attributes by name and the (F, 3) faces of a single-mesh GLB file."""
    data = path.read_bytes()
    magic, version, size, json_size = struct.unpack_from("<4sIII", data)
    assert (magic, version, size) == (b"glTF", 2, len(data))
    gltf = json.loads(data[20 : 20 + json_size])

    def read_accessor(index):
        accessor = gltf["accessors"][index]
        start = 28 + json_size + gltf["bufferViews"][accessor["bufferView"]]["byteOffset"]
        component_count = {"SCALAR": 1, "VEC3": 3, "VEC4": 4}[accessor["type"]]
        dtype = {5121: "u1", 5125: "<u4", 5126: "<f4"}[accessor["componentType"]]
        return np.frombuffer(data, dtype, accessor["count"] * component_count, start).reshape(-1, component_count)

    [node] = [node for node in gltf["nodes"] if "mesh" in node]
    [primitive] = gltf["meshes"][node["mesh"]]["primitives"]
    attributes = {name: read_accessor(index) for name, index in primitive["attributes"].items()}
    return (
        np.reshape(node["matrix"], (4, 4)).T,
        attributes,
        read_accessor(primitive["indices"]).reshape(-1, 3).astype(int),
    )


def assert_is_one_closed_manifold(vertices, faces):
    """Assert that the mesh is connected, closed, consistently wound and manifold, with no duplicate vertices."""
    vertex_count = len(vertices)
    assert len(np.unique(vertices, axis=0)) == vertex_count
    start, end, opposite = (np.roll(faces, -shift, axis=1).ravel().astype(np.int64) for shift in range(3))
    edges = start * vertex_count + end
    order = np.argsort(edges)
    assert np.diff(edges[order]).all() and np.array_equal(edges[order], np.sort(end * vertex_count + start))
    assert _count_components(vertex_count, start, end) == 1
    # The triangles around each vertex form a single fan.
    next_edges = order[np.searchsorted(edges[order], start * vertex_count + opposite)]
    assert _count_components(len(edges), np.arange(len(edges)), next_edges) == vertex_count


def _count_components(node_count, sources, targets):
    graph = sparse.coo_matrix((np.ones(len(sources)), (sources, targets)), (node_count, node_count))
    return sparse.csgraph.connected_components(graph, directed=False)[0]


def compute_mesh_volume(vertices, faces):
    """Return the signed volume of a closed mesh, which is negative if the faces are wound inward."""
    return np.linalg.det((vertices - vertices.mean(0, dtype=float))[faces]).sum() / 6


def is_inside_mesh(vertices, faces, points):
    """Return whether each of the (N, 3) `points` is inside the mesh, by the winding number along a ray in z."""
    corners, points = vertices.astype(float)[faces], points + np.array([1e-5, 2.3e-5, 0])
    centroids = corners[..., :2].mean(1)
    radii = np.linalg.norm(corners[..., :2] - centroids[:, None], axis=2).max(1)
    candidates = KDTree(points[:, :2]).query_ball_point(centroids, radii)
    face_indices = np.repeat(np.arange(len(faces)), list(map(len, candidates)))
    point_indices = np.concatenate(candidates).astype(int)
    x, y, z = (corners[face_indices] - points[point_indices, None]).T
    weights = np.roll(x, -1, 0) * np.roll(y, -2, 0) - np.roll(x, -2, 0) * np.roll(y, -1, 0)
    sign_sums = np.sign(weights).sum(0)
    is_hit = (np.abs(sign_sums) == 3) & ((weights * z).sum(0) * sign_sums > 0)
    return np.bincount(point_indices, is_hit * sign_sums / 3, len(points)) == 1
