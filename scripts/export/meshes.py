"""The airway surface as STL and as binary glTF."""

from pathlib import Path
from typing import Any

import numpy as np

from ..constants import GLB_FILE, STL_FILE
from ..tree.surface import Surface
from .case_data import CaseData
from .colors import BRIDGED_COLOR, get_lobe_color

STL_HEADER = b"Airway tree in millimetres. SPACE=LPS".ljust(80)  # 3D Slicer parses SPACE as the coordinate system
STL_TRIANGLE = np.dtype([("normal_and_vertices", "<f4", 12), ("attribute", "<u2")])
STL_COLOR_FLAG = 1 << 15  # VisCAM's convention: the other 15 bits of the attribute are RGB
# glTF is in meters, with +Y up and +Z to the front.
LPS_TO_GLTF = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1000]]) / 1000


def write_stl(case_data: CaseData, output_directory: Path) -> None:
    """Write `airway.stl`: binary, in LPS mm. The triangles of unobserved lumen have a color in their attribute word."""
    surface = case_data.surface
    stl = bytearray(_build_trimesh(surface).export(file_type="stl"))
    stl[: len(STL_HEADER)] = STL_HEADER
    triangles = np.frombuffer(stl, STL_TRIANGLE, offset=len(STL_HEADER) + 4)
    red, green, blue = (channel >> 3 for channel in BRIDGED_COLOR)
    triangles["attribute"][surface.bridged[surface.faces].any(1)] = STL_COLOR_FLAG | red << 10 | green << 5 | blue
    (output_directory / STL_FILE).write_bytes(stl)


def write_glb(case_data: CaseData, output_directory: Path) -> None:
    """Write `airway.glb`, colored by lobe. Vertices are in LPS mm, and the node's matrix maps them to glTF's axes."""
    import trimesh

    surface = case_data.surface
    vertex_colors = np.array([get_lobe_color(branch.lobe) for branch in case_data.tree.branches])[surface.branch_ids]
    vertex_colors[surface.bridged] = BRIDGED_COLOR
    mesh = _build_trimesh(surface, _convert_srgb_to_linear(vertex_colors))
    scene = trimesh.Scene()
    scene.add_geometry(mesh, "airway", "airway", transform=LPS_TO_GLTF)
    glb = scene.export(file_type="glb", include_normals=True, tree_postprocessor=_set_matte_material)
    (output_directory / GLB_FILE).write_bytes(glb)


def _build_trimesh(surface: Surface, vertex_colors: np.ndarray | None = None) -> Any:
    import trimesh

    return trimesh.Trimesh(surface.vertices, surface.faces, process=False, vertex_colors=vertex_colors)


def _convert_srgb_to_linear(srgb: np.ndarray) -> np.ndarray:
    """Convert 8-bit sRGB to 8-bit linear RGB, which glTF specifies for vertex colors."""
    normalized = srgb / 255
    linear = np.where(normalized > 0.04045, ((normalized + 0.055) / 1.055) ** 2.4, normalized / 12.92)
    return np.rint(255 * linear).astype(np.uint8)


def _set_matte_material(gltf: dict[str, Any]) -> None:
    """Replace glTF's default material, which is metallic and single-sided, so invisible from inside the lumen."""
    gltf["materials"] = [{"pbrMetallicRoughness": {"metallicFactor": 0, "roughnessFactor": 0.7}, "doubleSided": True}]
    gltf["meshes"][0]["primitives"][0]["material"] = 0
