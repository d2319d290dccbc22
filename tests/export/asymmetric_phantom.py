"""A small asymmetric airway phantom with a known tree, rasterized on any grid."""

import numpy as np
from scipy.spatial.transform import Rotation

from scripts.export.case_data import CaseData
from scripts.io.masks import Mask
from scripts.tree.tree import Branch, Tree
from scripts.utils.coordinates import Grid, convert_affine_ras_lps

ORIGIN = np.array([40.0, -120.0, 300.0])
# (parent, endpoint in LPS mm relative to ORIGIN, radius in mm, name, lobe)
BRANCH_SPECS = (
    (None, (0, 0, -10), 6.0, "trachea", None),
    (0, (0, 0, -26), 6.0, None, None),
    (0, (9.5, 0, -10), 1.2, None, None),
    (2, (8.5, 0, 0), 1.2, None, None),  # runs superiorly, close to the tracheal wall
    (1, (-15, 4, -38), 3.5, "RUL", "RUL"),
    (1, (12, -6, -46), 3.0, "LLL", "LLL"),
    (5, (20, -2, -54), 1.5, None, "LLL"),
)
BRIDGED_BRANCH_ID = 6
AXES = {  # (3, 3) voxel-to-LPS matrices
    "diagonal": np.diag([0.7, 0.8, 1.0]),
    "flipped": np.diag([-0.7, 0.8, 1.0]),
    "permuted": np.array([[0, 0, 0.7], [0, -0.8, 0], [-1.0, 0, 0]]),
    "oblique": Rotation.from_euler("xyz", [20, -35, 50], degrees=True).as_matrix() * [0.7, 0.8, 1.0],
}


def build_straight_branch(branch_id, parent, generation, start, end, radius_mm, *names, bridged=False):
    """Return a straight `Branch` of constant radius between two LPS points. `names` are its name and lobe."""
    points = np.linspace(start, end, int(np.linalg.norm(np.subtract(end, start))) + 2)
    diameters = np.full(len(points), np.nan if bridged else 2 * radius_mm)
    all_false = np.zeros(len(points), bool)
    return Branch(branch_id, parent, generation, points, diameters, diameters, all_false | bridged, all_false, *names)


def compute_axis_distances_mm(points, branch):
    """Return the distance in mm from each of (..., 3) points to the axis of a straight branch."""
    start, chord = branch.points[0], branch.points[-1] - branch.points[0]
    fraction = ((points - start) @ chord / (chord @ chord)).clip(0, 1)
    return np.linalg.norm(points - start - fraction[..., None] * chord, axis=-1)


def build_asymmetric_phantom(axes=AXES["diagonal"]):
    """Return the phantom as a `CaseData` on a grid with the voxel-to-LPS matrix `axes`."""
    branches = []
    for branch_id, (parent, end, radius_mm, *names) in enumerate(BRANCH_SPECS):
        start = ORIGIN if parent is None else branches[parent].points[-1]
        generation = 0 if parent is None else branches[parent].generation + 1
        geometry, bridged = (start, ORIGIN + end, radius_mm), branch_id == BRIDGED_BRANCH_ID
        branches.append(build_straight_branch(branch_id, parent, generation, *geometry, *names, bridged=bridged))
    indices = np.concatenate([branch.points for branch in branches]) @ np.linalg.inv(axes).T
    box_start, box_stop = indices.min(0) - 11, indices.max(0) + 12
    lps_affine = np.block([[axes, (axes @ box_start)[:, None]], [0, 0, 0, 1]])
    centers = np.moveaxis(np.indices((box_stop - box_start).astype(int)), 0, -1) @ axes.T + lps_affine[:3, 3]
    voxels = np.any(
        [
            compute_axis_distances_mm(centers, branch) <= spec[2]
            for branch, spec in zip(branches, BRANCH_SPECS, strict=True)
        ],
        0,
    )
    mask = Mask(voxels, convert_affine_ras_lps(lps_affine))
    return CaseData({"case": "phantom"}, mask, Tree(tuple(branches), Grid(voxels.shape, mask.affine)))
