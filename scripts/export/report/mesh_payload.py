"""The report's payload for the airway surface. Its keys are a stored format: see `page.py`."""

from typing import Any

import numpy as np

from ...tree.surface import Surface
from .encoding import encode_integers, encode_points, measure_json_bytes

INITIAL_CELL_MM = 0.7
CELL_GROWTH_FACTOR = 1.35
MIN_BYTES_PER_VERTEX = 6  # a lower bound, to skip encoding a mesh that cannot fit


def build_mesh_payload(surface: Surface, max_bytes: int) -> dict[str, Any]:
    """Encode `surface`, decimated by vertex clustering if that is necessary to fit in `max_bytes`.

    Returns:
        The encoded `vertices` and `faces`, the encoded per-vertex `branch` and `bridged`, and `cell_mm`: the smallest
        clustering cell size that fits, or 0 for the original surface.
    """
    mesh, cell_mm = surface, 0.0
    while True:
        if len(mesh.vertices) * MIN_BYTES_PER_VERTEX <= max_bytes:
            payload = {
                "cell_mm": cell_mm,
                "vertices": encode_points(mesh.vertices),
                "faces": encode_integers(mesh.faces),
                "branch": encode_integers(mesh.branch_ids),
                "bridged": encode_integers(mesh.bridged),
            }
            if measure_json_bytes(payload) <= max_bytes:
                return payload
        cell_mm = cell_mm * CELL_GROWTH_FACTOR or INITIAL_CELL_MM
        mesh = _cluster_vertices(surface, cell_mm)


def _cluster_vertices(surface: Surface, cell_mm: float) -> Surface:
    """Replace the vertices in each cubic cell by their mean, and drop the faces that become degenerate."""
    cells = ((surface.vertices - surface.vertices.min(0)) / cell_mm).astype(int)
    cell_keys = np.ravel_multi_index(tuple(cells.T), cells.max(0) + 1)
    _, first_vertices, cluster_ids, cluster_sizes = np.unique(
        cell_keys, return_index=True, return_inverse=True, return_counts=True
    )
    faces = cluster_ids[surface.faces]
    return Surface(
        vertices=np.stack([np.bincount(cluster_ids, column) / cluster_sizes for column in surface.vertices.T], 1),
        faces=faces[(faces != np.roll(faces, 1, 1)).all(1)],
        branch_ids=surface.branch_ids[first_vertices],
        bridged=np.bincount(cluster_ids, surface.bridged) > 0,
    )
