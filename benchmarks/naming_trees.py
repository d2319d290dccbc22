"""Construction, editing and rasterization of trees with ground-truth labels. Points are in LPS mm."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

import numpy as np
from scipy.spatial.transform import Rotation

from scripts.io.masks import Mask
from scripts.simulation.tubes import Tubes, compute_distance_field
from scripts.tree.anatomy import CENTRAL_BRONCHI, LOBES
from scripts.tree.tree import Branch, Tree
from scripts.utils.coordinates import Grid, convert_affine_ras_lps
from scripts.utils.vectors import normalize_vectors

POINT_FIELDS = ("points", "diameters_mm", "widths_mm", "bridged", "in_fork")  # the per-point arrays of a `Branch`
PLACEHOLDER_GRID = Grid((1, 1, 1), np.eye(4))
# The LPS axis about which the remaining lung rotates after the resection of each lobe.
RESECTION_AXES = {"RUL": (-0.3, 1, 0), "RML": (-1, 0, 0), "RLL": (0.6, -1, 0), "LUL": (0.3, -1, 0), "LLL": (0.6, 1, 0)}


def build_straight_branch(
    branch_id: int, parent_id: int | None, start: np.ndarray, end: np.ndarray, diameter_mm: float
) -> Branch:
    """Return an unlabeled branch of constant diameter from `start` to `end`."""
    point_count = int(np.linalg.norm(end - start)) + 2
    diameters_mm, all_false = np.full(point_count, diameter_mm), np.zeros(point_count, bool)
    points = np.linspace(start, end, point_count)
    return Branch(branch_id, parent_id, 0, points, diameters_mm, diameters_mm, all_false, all_false)


def assemble_tree(branches: Iterable[Branch], merge: bool = True) -> Tree:
    """Return the tree of the branches that are connected to the first. `merge` joins each only child to its parent."""
    root, *descendants = branches
    children_by_parent: dict[int | None, list[Branch]] = {}
    for branch in descendants:
        children_by_parent.setdefault(branch.parent, []).append(branch)
    renumbered_branches: list[Branch] = []
    queue: list[tuple[int | None, Branch]] = [(None, root)]
    for parent_id, branch in queue:
        while len(children := children_by_parent.get(branch.id, [])) == 1 and merge:
            merged_arrays: dict = {
                field: np.concatenate([getattr(branch, field), getattr(children[0], field)[1:]])
                for field in POINT_FIELDS
            }
            branch = replace(branch, id=children[0].id, **merged_arrays)
        queue += [(len(renumbered_branches), child) for child in children]
        generation = 0 if parent_id is None else renumbered_branches[parent_id].generation + 1
        renumbered_branches.append(
            replace(branch, id=len(renumbered_branches), parent=parent_id, generation=generation)
        )
    return Tree(tuple(renumbered_branches), PLACEHOLDER_GRID)


def find_branch(tree: Tree, name: str) -> Branch:
    """Return the branch with this anatomical `name`."""
    return next(branch for branch in tree.branches if branch.name == name)


def transform_tree(tree: Tree, matrix: np.ndarray) -> Tree:
    """Apply a (3, 3) linear map to all centerline points."""
    return replace(tree, branches=tuple(replace(branch, points=branch.points @ matrix.T) for branch in tree.branches))


def resect_region(tree: Tree, name: str, stump_mm: float = 0, rotation_deg: float = 0) -> Tree:
    """Remove a lobe, a segment, or the subtree of a main bronchus.

    Args:
        tree: a labeled tree.
        name: the name of the region's bronchus.
        stump_mm: the length of that bronchus to keep.
        rotation_deg: the rotation of the lung's other lobes about their origins.
    """
    removed_branches = [branch for branch in tree.branches if name in (branch.lobe, branch.segment)]
    removed_ids = {branch.id for branch in removed_branches or tree.beyond(find_branch(tree, name).id)}
    remaining_branches = [branch for branch in tree.branches if branch.id not in removed_ids]
    if stump_mm:
        bronchus = find_branch(tree, name)
        stump = build_straight_branch(
            bronchus.id, bronchus.parent, bronchus.points[0], bronchus.interpolate_point(stump_mm), bronchus.diameter_mm
        )
        remaining_branches.append(replace(stump, name=name, lobe=bronchus.lobe, segment=bronchus.segment))
    if rotation_deg:
        axis = normalize_vectors(np.array(RESECTION_AXES[name], float))
        rotation = Rotation.from_rotvec(rotation_deg * axis, degrees=True)
        for index, branch in enumerate(remaining_branches):
            if branch.lobe and branch.lobe != name and branch.lobe[0] == name[0]:
                origin = next(ancestor for ancestor in tree.path_to(branch.id) if ancestor.lobe).points[0]
                remaining_branches[index] = replace(branch, points=origin + rotation.apply(branch.points - origin))
    return assemble_tree(remaining_branches)


def add_side_branch(tree: Tree, parent_id: int, fraction: float, offset_mm: np.ndarray, diameter_mm: float) -> Tree:
    """Add an unnamed branch that leaves `parent_id` at `fraction` of its length and extends by (3,) `offset_mm`."""
    parent, distal_id = tree.branches[parent_id], len(tree.branches)
    split_index = int(np.clip(fraction * len(parent.points), 1, len(parent.points) - 2))
    proximal = replace(parent, **{field: getattr(parent, field)[: split_index + 1] for field in POINT_FIELDS})
    distal_arrays = {field: getattr(parent, field)[split_index:] for field in POINT_FIELDS}
    distal = replace(parent, id=distal_id, parent=parent_id, name=None, **distal_arrays)
    origin = parent.points[split_index]
    side_branch = build_straight_branch(distal_id + 1, parent_id, origin, origin + offset_mm, diameter_mm)
    branches = [replace(branch, parent=distal_id) if branch.parent == parent_id else branch for branch in tree.branches]
    branches[parent_id] = proximal
    return assemble_tree([*branches, distal, replace(side_branch, lobe=parent.lobe, segment=parent.segment)])


def enumerate_fork_swaps(tree: Tree, max_length_mm: float = 8) -> Iterator[tuple[str, Tree]]:
    """Yield each name of a short segmental bronchus, with each tree in which a child and a sibling of it are swapped.

    The bronchus then leads to parts of two segments, and each branch keeps its `segment`.
    """
    for link in tree.branches:
        if link.name and link.name == link.segment and link.length_mm < max_length_mm:
            for child_id, uncle_id in product(tree.children[link.id], tree.children[link.parent or 0]):
                if (uncle := tree.branches[uncle_id]).segment not in (None, link.segment):
                    yield link.name, _swap_forks(tree, tree.branches[child_id], uncle)


def _swap_forks(tree: Tree, child: Branch, uncle: Branch) -> Tree:
    """Let `child` leave at the start of its parent, and that parent's sibling `uncle` at the parent's end."""
    link, branches = tree.branches[child.parent or 0], list(tree.branches)
    arrays: dict = {field: np.concatenate([getattr(link, field), getattr(child, field)[1:]]) for field in POINT_FIELDS}
    arrays["diameters_mm"][: len(link.points)] = child.diameter_mm
    branches[child.id] = replace(child, parent=link.parent, **arrays)
    branches[link.id] = replace(link, name=None, segment=None)
    start_index = min(len(link.points), (len(uncle.points) - 1) // 2)
    arrays = {field: getattr(uncle, field)[start_index:].copy() for field in POINT_FIELDS}
    arrays["points"][0] = link.points[-1]
    branches[uncle.id] = replace(uncle, parent=link.id, **arrays)
    return assemble_tree(branches)


def add_spurious_branches(tree: Tree, count: int, rng: np.random.Generator) -> Tree:
    """Add `count` short false-positive branches to the central and lobar airways."""
    for _ in range(count):
        parents = [
            branch for branch in tree.branches if branch.name in (*CENTRAL_BRONCHI, *LOBES) and len(branch.points) > 5
        ]
        parent = parents[rng.integers(len(parents))]
        direction = normalize_vectors(np.cross(parent.entry_direction, rng.normal(size=3)))
        length_mm = parent.diameter_mm / 2 + rng.uniform(3, 8)
        tree = add_side_branch(tree, parent.id, rng.uniform(0.2, 0.9), length_mm * direction, rng.uniform(1.5, 2.5))
    return tree


def rasterize_tree(tree: Tree, spacing_mm: float, slice_step: int = 1) -> Mask:
    """Return a mask of straight tubes, with an in-plane `spacing_mm` and `slice_step` times that between slices."""
    end_points = np.array([branch.points[[0, -1]] for branch in tree.branches])
    radii_mm = np.array([[branch.diameter_mm / 2] * 2 for branch in tree.branches])
    lower, upper = end_points.min((0, 1)) - 14, end_points.max((0, 1)) + 14
    affine, shape = np.diag([spacing_mm] * 3 + [1.0]), tuple(((upper - lower) / spacing_mm).astype(int))
    affine[:3, 3] = lower
    distances, _ = compute_distance_field(Tubes.from_circular(end_points, radii_mm).to_voxels(affine, shape), shape, 1)
    return Mask(distances[:, :, ::slice_step] < 0, convert_affine_ras_lps(affine @ np.diag([1, 1, slice_step, 1])))
