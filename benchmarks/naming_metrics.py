"""Comparison of a tree's anatomical names with those of a reference tree."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
from scipy.spatial import KDTree

from scripts.tree.anatomy import CENTRAL_BRONCHI
from scripts.tree.tree import Branch, Tree


def get_names(tree: Tree) -> set[str]:
    """Return the anatomical names that occur in `tree`."""
    return {branch.name for branch in tree.branches if branch.name}


def find_wrong_names(tree: Tree, reference: Tree) -> list[str]:
    """Return the names in `tree` that are on a different bronchus than in `reference`, which is in the same frame.

    A lobar or segmental name is correct on a branch that supplies only that region, unless its parent is unnamed and
    also supplies only that region, or the branch has less than a third of the region's centerline points.
    """
    nearest_branches = _find_nearest_branches(tree, reference)

    def measure_overlap(branch_ids: Sequence[int], name: str) -> tuple[int, float]:
        """Return the count and the fraction of these branches' distal-half points that are in the region `name`."""
        is_in_region = [
            name in (match.lobe, match.segment)
            for branch_id in branch_ids
            for match in nearest_branches[branch_id][len(nearest_branches[branch_id]) // 2 :]
        ]
        return sum(is_in_region), float(np.mean(is_in_region))

    def get_subtree_ids(root_ids: Sequence[int]) -> list[int]:
        return [branch.id for root_id in root_ids for branch in tree.beyond(root_id)]

    def is_name_correct(branch: Branch, name: str) -> bool:
        if name in CENTRAL_BRONCHI:
            point_count = len(branch.points)
            return any(
                match.name == name
                for match in nearest_branches[branch.id][point_count // 4 : point_count - point_count // 4]
            )
        point_count, fraction = measure_overlap(get_subtree_ids([branch.id]), name)
        parent = tree.branches[branch.parent or 0]
        sibling_ids = [child for child in tree.children[parent.id] if child != branch.id]
        is_most_proximal = parent.name is not None or measure_overlap(get_subtree_ids(sibling_ids), name)[1] < 0.9
        return (
            fraction >= 0.9
            and is_most_proximal
            and 3 * point_count >= measure_overlap(range(len(nearest_branches)), name)[0]
        )

    return [branch.name for branch in tree.branches if branch.name and not is_name_correct(branch, branch.name)]


def find_wrong_lobe_branches(tree: Tree, reference: Tree) -> list[int]:
    """Return the ids of the branches of `tree` whose distal half lies mostly in another lobe of `reference`."""
    return [
        branch.id
        for branch, matches in zip(tree.branches, _find_nearest_branches(tree, reference), strict=True)
        if branch.lobe
        and np.mean([match.lobe not in (None, branch.lobe) for match in matches[len(matches) // 2 :]]) > 0.5
    ]


def _find_nearest_branches(tree: Tree, reference: Tree) -> list[list[Branch]]:
    """Return the nearest branch of `reference` for each point of each branch of `tree`."""
    reference_branches = [branch for branch in reference.branches for _ in range(len(branch.points))]
    kd_tree = KDTree(np.vstack([branch.points for branch in reference.branches]))
    indices = iter(kd_tree.query(np.vstack([branch.points for branch in tree.branches]))[1].tolist())
    return [[reference_branches[index] for index in islice(indices, len(branch.points))] for branch in tree.branches]
