"""The voxels that are added to a mask to close the gap of a link."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.graph import MCP_Geometric

from ..utils.vectors import normalize_vectors, project_perpendicular

PATH_MARGIN = 3  # a path stays within this many voxels of the bounding box of its ends
OFFSET_COST_PER_MM = 0.1  # of a path's distance from the straight line, relative to a probability deficit of 1


class Bridge(NamedTuple):
    """A one-voxel-wide path that was added to close a gap."""

    voxels: np.ndarray  # (k, 3) from the tree's last voxel to the first voxel of the attached component
    threshold: float  # the lowest probability on the path; 0 if it was bridged without lumen


def find_path(
    probability: np.ndarray,
    threshold: float,
    voxel_mm: float | np.ndarray,
    parent_voxel: np.ndarray,
    child_voxel: np.ndarray,
    radius_mm: float,
) -> np.ndarray:
    """Return the (k, 3) voxels of the most probable path between two airways of `radius_mm`, from axis to axis.

    It starts near `parent_voxel` and ends near `child_voxel`. A path along the rim of a wide airway would turn each
    blind end into a false branch.
    """
    start, stop = (
        _find_axis_voxel(probability, threshold, voxel_mm, voxel, radius_mm) for voxel in (parent_voxel, child_voxel)
    )
    corner = (np.minimum(start, stop) - PATH_MARGIN).clip(0)
    box = probability[tuple(map(slice, corner, np.maximum(start, stop) + PATH_MARGIN + 1))]
    offsets_mm = (np.moveaxis(np.indices(box.shape), 0, -1) + corner - start) * voxel_mm
    offsets_mm = project_perpendicular(offsets_mm, normalize_vectors((stop - start) * voxel_mm))
    search = MCP_Geometric(1.2 - box + OFFSET_COST_PER_MM * np.linalg.norm(offsets_mm, axis=-1))
    search.find_costs([tuple(start - corner)], [tuple(stop - corner)])
    return np.array(search.traceback(tuple(stop - corner))) + corner


def extract_bridge(path: np.ndarray, probability: np.ndarray, threshold: float) -> Bridge:
    """Return the part of `path` that is outside the mask, with one voxel of the mask at each end."""
    values = probability[tuple(path.T)]
    gap_indices = np.flatnonzero(values <= threshold)
    return Bridge(path[gap_indices[0] - 1 : gap_indices[-1] + 2], round(float(values.min()), 2))


def _find_axis_voxel(
    probability: np.ndarray, threshold: float, voxel_mm: float | np.ndarray, voxel: np.ndarray, radius_mm: float
) -> np.ndarray:
    """Return the voxel of the lumen around `voxel` that is closest to its centroid, within `radius_mm` per axis."""
    half_size = (np.full(3, radius_mm) / voxel_mm).astype(int)
    corner = (voxel - half_size).clip(0)
    is_lumen = probability[tuple(map(slice, corner, voxel + half_size + 1))] > threshold
    labels = ndimage.label(is_lumen, np.ones((3, 3, 3)))[0]
    lumen_voxels = np.argwhere(labels == labels[tuple(voxel - corner)])
    return corner + lumen_voxels[np.linalg.norm(lumen_voxels - lumen_voxels.mean(0), axis=1).argmin()]
