"""Per-branch features for labeling: the fraction of lung that a branch supplies, its territory and its direction."""

from collections.abc import Sequence

import numpy as np

from ...utils.vectors import normalize_vectors
from ..tree import Tree

BLIND_ENDING_FRACTION = 0.7  # a branch is blind-ending if one terminal branch has this share of its lung fraction


class BranchFeatures:
    """Features of all N branches of a tree, indexed by branch id. Points are in LPS mm.

    Attributes:
        start_points: (N, 3) first centerline points.
        end_points: (N, 3) last centerline points.
        lengths_mm: (N,) centerline lengths.
        is_terminal: (N,) whether the branch has no children.
        diameters_mm: (N,) diameters. A mostly bridged branch's diameter is estimated from its parent's.
        root_distances_mm: (N,) path lengths from the top of the tree to the start of the branch.
        lung_fractions: (N,) estimated fraction of both lungs that the branch supplies.
        subtree_lengths_mm: (N,) centerline length of the branch and its descendants.
    """

    def __init__(self, tree: Tree) -> None:
        self.tree, self.children = tree, tree.children
        self.start_points = np.array([branch.points[0] for branch in tree.branches])
        self.end_points = np.array([branch.points[-1] for branch in tree.branches])
        self.lengths_mm = np.array([branch.length_mm for branch in tree.branches])
        self.is_terminal = np.array([not children for children in self.children])
        self.diameters_mm = np.array([branch.diameter_mm for branch in tree.branches])
        self.diameters_mm[0] = np.nan_to_num(self.diameters_mm[0], nan=1.0)
        self.root_distances_mm = np.zeros(len(tree.branches))
        self.lung_fractions = np.ones(len(tree.branches))

        # In depth-first preorder, every subtree is a contiguous range.
        preorder, stack = [], [0]
        while stack:
            preorder.append(stack.pop())
            stack += self.children[preorder[-1]]
        subtree_sizes = np.ones(len(preorder), int)
        for branch in tree.branches[:0:-1]:
            subtree_sizes[branch.parent] += subtree_sizes[branch.id]
        self._preorder, self._subtree_starts = np.array(preorder), np.argsort(preorder)
        self._subtree_stops = self._subtree_starts + subtree_sizes

        for branch in tree.branches[1:]:
            # What remains of a mostly bridged branch tapers toward the gap, and is narrower than the bronchus.
            if branch.bridged.mean() > 0.5 or not self.diameters_mm[branch.id] > 0:
                self.diameters_mm[branch.id] = 0.7 * self.diameters_mm[branch.parent]
        # Subtree volume is more robust than diameter to a local stenosis, and than length to the depth of the mask.
        weights = self.sum_over_subtrees(self.diameters_mm**2 * self.lengths_mm + 1e-3) ** (2 / 3)
        for parent, children in enumerate(self.children):
            if children:
                fractions = self.lung_fractions[parent] * weights[children] / weights[children].sum()
                self.lung_fractions[children] = fractions
                self.root_distances_mm[children] = self.root_distances_mm[parent] + self.lengths_mm[parent]
        self.subtree_lengths_mm = self.sum_over_subtrees(self.lengths_mm)

    def sum_over_subtrees(self, values: np.ndarray) -> np.ndarray:
        """Sum (N, ...) per-branch `values` over each branch and its descendants. Returns the same shape."""
        prefix_sums = np.concatenate([np.zeros_like(values[:1]), values[self._preorder].cumsum(0)])
        return prefix_sums[self._subtree_stops] - prefix_sums[self._subtree_starts]

    def find_largest_branch(self, branch_ids: Sequence[int]) -> int:
        """Return the id in `branch_ids` with the largest lung fraction."""
        return max(branch_ids, key=lambda branch_id: self.lung_fractions[branch_id])

    def find_main_path(self, branch_id: int) -> list[int]:
        """Return the ids from `branch_id` to a terminal branch, following the largest child at each bifurcation."""
        path = [branch_id]
        while children := self.children[path[-1]]:
            path.append(self.find_largest_branch(children))
        return path

    def is_blind_ending(self, branch_id: int) -> bool:
        """Return whether the branch ends without dividing, ignoring small side branches."""
        terminal_id = self.find_main_path(branch_id)[-1]
        return bool(self.lung_fractions[terminal_id] >= BLIND_ENDING_FRACTION * self.lung_fractions[branch_id])

    def compute_distal_point(self, branch_id: int, distance_mm: float) -> np.ndarray:
        """Return the (3,) mean of the centerline points at `distance_mm` past the start of a branch.

        Each path through the subtree is weighted by its lung fraction. A shorter path contributes its end point.
        """
        weighted_sum, queue = np.zeros(3), [(branch_id, distance_mm)]
        for current_id, remaining_mm in queue:
            if remaining_mm <= self.lengths_mm[current_id]:
                weighted_sum += self.lung_fractions[current_id] * self.tree.branches[current_id].interpolate_point(
                    remaining_mm
                )
            elif self.is_terminal[current_id]:
                weighted_sum += self.lung_fractions[current_id] * self.end_points[current_id]
            else:
                queue += [(child, remaining_mm - self.lengths_mm[current_id]) for child in self.children[current_id]]
        return weighted_sum / self.lung_fractions[branch_id]

    def measure_origin(self, branch_id: int, offset_mm: float, chord_mm: float) -> tuple[np.ndarray, float]:
        """Return the (3,) chord and the diameter of a bronchus that starts `offset_mm` past the start of a branch."""
        branch = self.tree.branches[branch_id]
        chord = self.compute_distal_point(branch_id, offset_mm + chord_mm)
        if not offset_mm:
            return chord - self.start_points[branch_id], self.diameters_mm[branch_id]
        is_valid = (branch.arc_lengths_mm >= offset_mm) & ~branch.bridged & ~branch.in_fork
        diameter_mm = np.median(branch.diameters_mm[is_valid]) if is_valid.any() else self.diameters_mm[branch_id]
        return chord - branch.interpolate_point(offset_mm), diameter_mm

    def compute_territory_vectors(self, center: np.ndarray, radius_mm: float) -> np.ndarray:
        """Return (N, 3) sums, over each subtree's terminal branches, of lung fraction times direction from `center`.

        Terminal branches are extrapolated to about `radius_mm` from `center`, which makes shallow and deep trees
        comparable.
        """
        extensions_mm = (radius_mm - np.linalg.norm(self.end_points - center, axis=1, keepdims=True)).clip(0)
        extended_ends = self.end_points + extensions_mm * normalize_vectors(self.end_points - self.start_points)
        weights = (self.lung_fractions * self.is_terminal)[:, None]
        return self.sum_over_subtrees(normalize_vectors(extended_ends - center) * weights)

    def compute_branching_center(self, root_ids: Sequence[int]) -> tuple[np.ndarray, float]:
        """Compute the mean point at which the first half of the territory of `root_ids` leaves their main path.

        Unlike the first bifurcation, this point is stable when a small side branch is added.

        Returns:
            The (3,) point, and its path length in mm from the top of the tree.
        """
        path = self.find_main_path(self.find_largest_branch(root_ids))
        remaining_fractions = np.concatenate(
            [[1], self.lung_fractions[path] / self.lung_fractions[list(root_ids)].sum(), [0]]
        )
        weights = -2 * np.diff(remaining_fractions.clip(0.5))
        bifurcations = np.vstack([self.start_points[path], self.end_points[path[-1]]])
        root_distances_mm = self.root_distances_mm[path[0]] + np.append(0, self.lengths_mm[path].cumsum())
        return weights @ bifurcations, float(weights @ root_distances_mm)
