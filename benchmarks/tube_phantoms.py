"""Airway phantoms made of straight, tapered, round-ended tubes, and the errors of trees extracted from their masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from nibabel.orientations import apply_orientation, inv_ornt_aff
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from scripts.io.masks import Mask
from scripts.simulation.anatomy import CENTRAL_AIRWAYS
from scripts.tree.tree import Tree
from scripts.utils.coordinates import convert_affine_ras_lps, lps_to_voxels
from scripts.utils.vectors import normalize_vectors

SPACINGS_MM = [(0.5, 0.5, 0.5), (0.7, 0.7, 0.7), (0.6, 0.6, 1.0), (1.0, 1.0, 1.0), (0.7, 0.7, 1.25), (1.25, 1.25, 1.25)]
MAX_SPLIT_ATTEMPTS = 20


@dataclass(frozen=True)
class TubePhantom:
    """A tree of B tubes, with parents before their children."""

    parents: list[int | None]  # None for the root
    endpoints: np.ndarray  # (B, 2, 3) proximal and distal end of each axis, in LPS millimeters
    radii_mm: np.ndarray  # (B, 2) radius at each of `endpoints`

    @classmethod
    def from_branches(cls, root_start: ArrayLike, *branches: tuple[int | None, ArrayLike, ArrayLike]) -> "TubePhantom":
        """Build a phantom from `(parent, distal end, radius)` tuples. A pair of radii makes a tapered tube."""
        endpoints = [(root_start if parent is None else branches[parent][1], end) for parent, end, _ in branches]
        radii_mm = [np.ones(2) * radius_mm for _, _, radius_mm in branches]
        return cls([parent for parent, _, _ in branches], np.array(endpoints, float), np.array(radii_mm))

    def rotate(self, rotation_vector_deg: ArrayLike) -> "TubePhantom":
        """Return a copy that is rotated about the origin."""
        rotation = Rotation.from_rotvec(rotation_vector_deg, degrees=True).as_matrix()
        return replace(self, endpoints=self.endpoints @ rotation.T)

    def rasterize(
        self, spacing_mm: ArrayLike = (0.8, 0.8, 0.8), shift_voxels: ArrayLike = (0, 0, 0), padding_mm: float = 3.0
    ) -> Mask:
        """Return the mask of the voxels whose centers are in a tube. Without a shift, the origin is a voxel center."""
        spacing, margin_mm = np.array(spacing_mm), self.radii_mm.max() + padding_mm
        corner = (np.floor((self.endpoints.min((0, 1)) - margin_mm) / spacing) + shift_voxels) * spacing
        voxels = np.zeros(((self.endpoints.max((0, 1)) + margin_mm - corner) / spacing + 2).astype(int), bool)
        for endpoints, radii_mm in zip(self.endpoints - corner, self.radii_mm, strict=True):
            lower = (endpoints.min(0) - radii_mm.max()) / spacing
            upper = (endpoints.max(0) + radii_mm.max()) / spacing + 2
            box = tuple(map(slice, lower.astype(int), upper.astype(int)))
            indices, axis = np.ogrid[box], endpoints[1] - endpoints[0]
            offsets = [indices[i] * spacing[i] - endpoints[0, i] for i in range(3)]
            fractions = (sum(offsets[i] * axis[i] for i in range(3)) / (axis @ axis)).clip(0, 1)
            squared_distances = sum((offsets[i] - fractions * axis[i]) ** 2 for i in range(3))
            voxels[box] |= squared_distances <= (radii_mm[0] + fractions * (radii_mm[1] - radii_mm[0])) ** 2
        affine = np.diag([*spacing, 1.0])
        affine[:3, 3] = corner
        return Mask(voxels, convert_affine_ras_lps(affine))


BIFURCATION_BRANCHES = (None, (0, 0, 0), 7), (0, (-25, 0, -25), 5), (0, (30, 0, -25), 4)
BIFURCATION = TubePhantom.from_branches((0, 0, 60), *BIFURCATION_BRANCHES)


def create_central_airways() -> TubePhantom:
    """Return the simulator's typical adult tree, down to the segmental bronchi."""
    names, (root, *branches) = list(CENTRAL_AIRWAYS)[1:], CENTRAL_AIRWAYS.values()
    ras_to_lps = np.array([-1, -1, 1])
    return TubePhantom.from_branches(
        root[1] * ras_to_lps,
        *(
            (names.index(parent) if parent in names else None, end * ras_to_lps, radius_mm)
            for parent, end, radius_mm in branches
        ),
    )


def create_random_phantom(seed: int, generations: int = 4) -> TubePhantom:
    """Return a random tree whose tubes touch only at junctions, about 20% of which are trifurcations."""
    rng = np.random.default_rng(seed)
    phantom = TubePhantom.from_branches((0, 0, rng.uniform(50, 90)), (None, (0, 0, 0), rng.uniform(6, 9)))
    depths = [0]
    for parent, depth in enumerate(depths):
        for _ in range(MAX_SPLIT_ATTEMPTS if depth < generations else 0):
            candidate = _add_children(phantom, parent, 3 if depth and rng.random() < 0.2 else 2, rng)
            if not _has_collision(candidate, len(depths)):
                phantom = candidate
                depths += [depth + 1] * (len(phantom.parents) - len(depths))
                break
    return phantom


def _add_children(phantom: TubePhantom, parent: int, count: int, rng: np.random.Generator) -> TubePhantom:
    start, junction = phantom.endpoints[parent]
    axis = normalize_vectors(junction - start)
    normal = normalize_vectors(np.cross(axis, rng.normal(size=3)))
    azimuths = 2 * np.pi * (np.arange(count) + rng.uniform(-0.05, 0.05, count))[:, None] / count
    angles = np.radians(rng.uniform(25, 55, (count, 1)) + 5 * (count - 2))
    radial_directions = np.cos(azimuths) * normal + np.sin(azimuths) * np.cross(axis, normal)
    directions = np.cos(angles) * axis + np.sin(angles) * radial_directions
    radii_mm = (phantom.radii_mm[parent, 1] * rng.uniform(0.62, 0.85, (count, 1)) * [1, rng.uniform(0.88, 1)]).clip(1.0)
    lengths_mm = (radii_mm[:, :1] * rng.uniform(5, 8, (count, 1))).clip(12)
    endpoints = np.stack([np.tile(junction, (count, 1)), junction + lengths_mm * directions], 1)
    return TubePhantom(
        [*phantom.parents, *[parent] * count],
        np.vstack([phantom.endpoints, endpoints]),
        np.vstack([phantom.radii_mm, radii_mm]),
    )


def _has_collision(phantom: TubePhantom, first_new_index: int) -> bool:
    """Return whether a new tube comes within 2.5 mm of an existing tube other than its parent."""
    points = np.linspace(phantom.endpoints[:, 0], phantom.endpoints[:, 1], 12, axis=1)
    for index in range(first_new_index, len(points)):
        distances_mm = cdist(points[index], points[:first_new_index].reshape(-1, 3)).min(0).reshape(-1, 12).min(1)
        distances_mm[phantom.parents[index]] = np.inf
        if (distances_mm < phantom.radii_mm[:first_new_index, 0] + phantom.radii_mm[index, 0] + 2.5).any():
            return True
    return False


def fill_region(mask: Mask, value: bool, predicate: Callable[..., np.ndarray]) -> Mask:
    """Return a copy of an axis-aligned mask with `value` wherever `predicate(x, y, z)` holds, in LPS millimeters."""
    voxels = mask.voxels.copy()
    affine, indices = convert_affine_ras_lps(mask.affine), np.indices(voxels.shape, sparse=True)
    coordinates = [index * affine[axis, axis] + affine[axis, 3] for axis, index in enumerate(indices)]
    voxels[np.broadcast_to(predicate(*coordinates), voxels.shape)] = value
    return Mask(voxels, mask.affine)


def reorient_mask(mask: Mask, axis_order: Sequence[int], axis_signs: Sequence[int]) -> Mask:
    """Return the same mask with its array axes permuted and flipped, and its affine adjusted to match."""
    orientation = np.column_stack([axis_order, axis_signs])
    affine = mask.affine @ inv_ornt_aff(orientation, mask.voxels.shape)
    return Mask(apply_orientation(mask.voxels, orientation), affine)


def compute_errors(phantom: TubePhantom, tree: Tree) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each tube's relative length error and its diameter error in mm, or None if the topologies differ."""
    branch_ends = np.array([branch.points[-1] for branch in tree.branches])
    matches = [tree.branches[index] for index in cdist(phantom.endpoints[:, 1], branch_ends).argmin(1)]
    if sorted(branch.id for branch in matches) != list(range(len(tree.branches))):
        return None
    expected_parents = [None if parent is None else matches[parent].id for parent in phantom.parents]
    if [branch.parent for branch in matches] != expected_parents:
        return None
    expected_lengths_mm = np.linalg.norm(phantom.endpoints[:, 1] - phantom.endpoints[:, 0], axis=1)
    lengths_mm, diameters_mm = np.array([(branch.length_mm, branch.diameter_mm) for branch in matches]).T
    return lengths_mm / expected_lengths_mm - 1, diameters_mm - phantom.radii_mm.sum(1)


def count_edges_outside(tree: Tree, mask: Mask) -> int:
    """Count the centerline edges that pass through a background voxel, after rounding as in `tree.json`."""
    edges = np.concatenate([np.stack([branch.points[:-1], branch.points[1:]], 1) for branch in tree.branches]).round(2)
    voxels = np.rint(lps_to_voxels(np.linspace(edges[:, 0], edges[:, 1], 41), mask.affine)).astype(int)
    return int((~mask.voxels[tuple(voxels.T)]).any(1).sum())
