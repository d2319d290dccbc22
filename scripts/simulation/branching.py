"""Volume-filling trees by recursive bisection, after Tawhai et al. (2000)."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from ..utils.groups import mean_by_group
from ..utils.vectors import normalize_vectors, project_perpendicular
from .tubes import Tubes

CENTROID_STEP_RANGE = (0.3, 0.5)  # a new branch's length, as a fraction of the distance to its targets' centroid
BEND_FRACTION = 0.06  # lateral shift of a branch's midpoint, as a fraction of its length
FLARE_RATIO = 1.15  # a branch's proximal radius over its distal radius


@dataclass(frozen=True)
class Branching:
    """A tree in which node i ends the branch that starts at node `parents[i]`. Node 0 is the root.

    Attributes:
        nodes_mm: (N, 3) positions. Parents precede their children.
        parents: (N,) indices.
        radii_mm: (N,) distal radius of each branch.
    """

    nodes_mm: np.ndarray
    parents: np.ndarray
    radii_mm: np.ndarray

    def to_tubes(self, bend_noise: np.ndarray) -> Tubes:
        """Return all proximal halves of the branches, then all distal halves. (N, 3) `bend_noise` shifts midpoints."""
        start, end, radii = self.nodes_mm[self.parents[1:]], self.nodes_mm[1:], self.radii_mm[1:]
        bend_mm = BEND_FRACTION * np.linalg.norm(end - start, axis=1, keepdims=True).clip(max=30)
        midpoints = (start + end) / 2 + bend_mm * bend_noise[1:]
        proximal_radii = np.minimum(FLARE_RATIO * radii, np.maximum(self.radii_mm[self.parents[1:]], radii))
        return Tubes.concatenate(
            Tubes.from_circular(np.stack([start, midpoints], 1), np.stack([proximal_radii, radii], 1)),
            Tubes.from_circular(np.stack([midpoints, end], 1), np.stack([radii, radii], 1)),
        )


def grow_tree(tree: Branching, targets_mm: np.ndarray, taper: float, rng: np.random.Generator) -> Branching:
    """Grow the leaves of `tree` until each of the (M, 3) `targets_mm` has its own terminal branch.

    A child's radius is its parent's times (its fraction of the parent's targets) ** `taper`.
    """
    nodes, parents, radii = tree.nodes_mm, tree.parents, tree.radii_mm
    leaves = np.setdiff1d(np.arange(len(nodes)), parents)
    extrapolated_mm = nodes[leaves] + 20 * normalize_vectors(nodes[leaves] - nodes[parents[leaves]])
    assigned_node = leaves[KDTree(extrapolated_mm).query(targets_mm)[1]]
    while True:
        is_shared = np.bincount(assigned_node)[assigned_node] > 1
        if not is_shared.any():
            return Branching(nodes, parents, radii)
        targets_mm = targets_mm[is_shared]
        split_nodes, group, target_counts = np.unique(assigned_node[is_shared], return_inverse=True, return_counts=True)
        side = _bisect_groups(targets_mm, group, nodes[split_nodes], rng)
        child_keys, child, child_counts = np.unique(2 * group + side, return_inverse=True, return_counts=True)
        parent = split_nodes[child_keys // 2]
        step = rng.uniform(*CENTROID_STEP_RANGE, (len(parent), 1)) + 0.4 * (child_counts == 1)[:, None]
        assigned_node = len(nodes) + child
        nodes = np.vstack([nodes, nodes[parent] + step * (mean_by_group(child, targets_mm) - nodes[parent])])
        parents = np.concatenate([parents, parent])
        radii = np.concatenate([radii, radii[parent] * (child_counts / target_counts[child_keys // 2]) ** taper])


def _bisect_groups(
    targets_mm: np.ndarray, group: np.ndarray, origins_mm: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Split each group along its principal axis as seen from its origin, off-center so that siblings differ in size."""
    centroids = mean_by_group(group, targets_mm)
    offsets = targets_mm - centroids[group]
    offsets = 0.4 * offsets + 0.6 * project_perpendicular(offsets, normalize_vectors(centroids - origins_mm)[group])
    covariance = mean_by_group(group, (offsets[:, :, None] * offsets[:, None]).reshape(-1, 9)).reshape(-1, 3, 3)
    variances, axes = np.linalg.eigh(covariance)
    principal_axes = axes[:, :, -1] * np.sign(axes[:, :1, -1] + 1e-12)  # LAPACK builds differ in the sign
    thresholds = np.sqrt(variances[:, -1]) * rng.uniform(-0.7, 0.7, len(centroids))
    return (offsets * principal_axes[group]).sum(1) > thresholds[group]
