"""Extraction of candidate axes for the trachea from the network's prediction."""

import numpy as np
from scipy.spatial import KDTree

from ..utils.components import label_voxel_components
from ..utils.sparse_voxels import encode_voxels
from .sections import Sections, find_components_near

MAX_AXIS_COUNT = 2
PROBE_TOLERANCE_MM = 10  # a component within this distance of a probe point is a candidate
MIN_MAIN_BRONCHUS_MM = 20  # a branch that gets this far from the main path is not the space around a tracheal tube
MIN_ROOT_RADIUS_FRACTION = 0.4  # of the widest sections' radius; narrower branches may rise above a truncated trachea


def extract_axes(voxels: np.ndarray, voxel_mm: np.ndarray, probes_mm: np.ndarray) -> list[np.ndarray]:
    """Return the axis of each of the largest components near `probes_mm`, from its top to its first bifurcation.

    Args:
        voxels: (n, 3) foreground indices in C order.
        voxel_mm: the (3,) voxel size.
        probes_mm: (k, 3) points.

    Returns:
        Up to `MAX_AXIS_COUNT` arrays of (m, 3) points, largest component first.
    """
    if not len(voxels):
        return []
    components = label_voxel_components(encode_voxels(voxels), faces_only=False)
    candidates = find_components_near(voxels * voxel_mm, components, probes_mm, PROBE_TOLERANCE_MM)
    candidates = candidates[np.argsort(-np.bincount(components)[candidates], kind="stable")[:MAX_AXIS_COUNT]]
    return [_extract_axis(voxels[components == component], voxel_mm) for component in candidates]


def _extract_axis(voxels: np.ndarray, voxel_mm: np.ndarray) -> np.ndarray:
    sections = Sections(voxels, voxel_mm, voxels[voxels[:, 2].argmax(), None] * voxel_mm)
    is_wide = sections.radii_mm >= MIN_ROOT_RADIUS_FRACTION * sections.radii_mm.max()
    wide_mm = sections.centers_mm[is_wide]
    sections = Sections(voxels, voxel_mm, wide_mm[wide_mm[:, 2].argmax(), None])
    path = [sections.root]
    while len(children := np.flatnonzero(sections.parents == path[-1])):
        path.append(int(children[sections.subtree_sizes[children].argmax()]))
    path_mm, attachments = sections.centers_mm[path], np.full(len(sections.parents), -1)
    attachments[path] = np.arange(len(path))  # for each section, the index in `path` at which its branch leaves it
    for section in np.flatnonzero(attachments < 0):
        attachments[section] = attachments[sections.parents[section]]
    is_bronchus = KDTree(path_mm).query(sections.centers_mm)[0] >= MIN_MAIN_BRONCHUS_MM
    is_bronchus &= sections.centers_mm[:, 2] < path_mm[attachments, 2]  # a tube continues above the root
    return path_mm[: attachments[is_bronchus].min(initial=len(path)) + 1]
