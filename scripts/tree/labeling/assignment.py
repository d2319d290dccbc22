"""Assignment of a few labels to the subtrees of a forest, by dynamic programming over label sets.

An assignment partitions the forest into complete subtrees and the trunk nodes above them. A primary subtree takes a
label set that no other primary subtree may overlap; a secondary subtree takes no label. Label sets are bitmasks.
Scores depend on a pose, and one assignment uses one pose throughout. It may also use `Regrouping`s of the forest.

Shapes use N nodes, S label sets (2 to the number of labels), P poses, A primary classes and B secondary classes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, count, permutations

import numpy as np


@dataclass(frozen=True)
class Regrouping:
    """Another order of adjacent forks, in which two subtrees share a stem that the forest lacks.

    Attributes:
        node: the childless node that stands for both subtrees. It can only be the root of a primary subtree.
        members: the roots of the two subtrees.
        parent: the node whose fork is reordered.
        siblings: the children of `parent` in this order, except `node`.
        link: the child of `parent` that is the parent of one member, and that this order lacks.
    """

    node: int
    members: list[int]
    parent: int
    siblings: list[int]
    link: int


def find_regroupings(children: list[list[int]], is_member: np.ndarray, is_link: np.ndarray) -> Iterator[Regrouping]:
    """Yield a regrouping for each sibling and each child of an `is_link` node, if both are in `is_member`."""
    nodes = count(len(children))
    for parent, proximal_nodes in enumerate(children[1:], 1):  # the roots of the forest may be far apart
        for link, sibling in permutations(proximal_nodes, 2):
            for child in children[link]:
                if is_link[link] and is_member[sibling] and is_member[child]:
                    siblings = [node for node in proximal_nodes + children[link] if node not in (link, sibling, child)]
                    yield Regrouping(next(nodes), [sibling, child], parent, siblings, link)


@dataclass(frozen=True)
class AssignmentScores:
    """The log-odds terms that add up to the score of an assignment.

    Attributes:
        children: the child nodes of each node. Node 0 is a virtual root above the forest; parents precede children.
        label_sets: (A,) distinct label sets of the primary classes.
        primary: (N, A, P) score of a node as the root of a primary subtree.
        secondary: (N, B, P) score of a node as the root of a secondary subtree.
        trunk: (N, S) score of a node as a trunk whose primary subtrees take exactly that label set.
        prior: (S, P) score of an assignment that uses exactly that label set.
        regroupings: the alternatives to `children`.
    """

    children: Sequence[list[int]]
    label_sets: np.ndarray
    primary: np.ndarray
    secondary: np.ndarray
    trunk: np.ndarray
    prior: np.ndarray
    regroupings: Sequence[Regrouping] = ()


@dataclass(frozen=True)
class Marginals:
    """For each node and role, the reduced odds of all assignments that give the node that role.

    Attributes:
        primary_root: (N, A) the node is the root of a primary subtree.
        member: (N, A + B) the node belongs to a primary or a secondary subtree.
        trunk: (N, S) the node is a trunk to that label set.
    """

    primary_root: np.ndarray
    member: np.ndarray
    trunk: np.ndarray


class LabelAssignmentSolver:
    """The inside-outside algorithm over all assignments. The constructor runs the inside pass.

    Both passes multiply float64 odds, which is several times faster than `np.logaddexp` on scores. An assignment whose
    score is below about -700 underflows, and counts as impossible.

    Args:
        scores: the terms of the objective.
        reduction: combines the odds of alternative assignments: `np.maximum` selects the best, and `np.add` sums them.

    Attributes:
        pose_scores: (P,) reduced score of all assignments in each pose.
        total_score: reduced score of all assignments.
    """

    def __init__(self, scores: AssignmentScores, reduction: np.ufunc) -> None:
        self.scores, self.reduction = scores, reduction
        self._primary, self._secondary, self._trunk, self._prior = map(
            np.exp, (scores.primary, scores.secondary, scores.trunk, scores.prior)
        )
        self._secondary[[regrouping.node for regrouping in scores.regroupings]] = 0
        self._inside = np.zeros((len(scores.children), *scores.prior.shape))
        self._inside[:, 0] = reduction.reduce(self._secondary, 1)
        self._inside[:, scores.label_sets] = self._primary
        # (parent, children, link) of each way to divide a node. Parents precede children.
        self._divisions: list[tuple[int, list[int], int | None]] = [
            (node, children, None) for node, children in enumerate(scores.children) if children
        ]
        self._divisions += [(item.parent, [item.node, *item.siblings], item.link) for item in scores.regroupings]
        self._divisions.sort(key=lambda division: division[0])
        # For each division, the inside odds of its first child, its first two children, and so on.
        self._prefixes: list[list[np.ndarray]] = []
        for node, children, _ in reversed(self._divisions):
            self._prefixes.insert(0, prefixes := list(accumulate(self._inside[children], self._convolve_odds)))
            if node:
                inside = self._inside[node, 1:]
                reduction(inside, prefixes[-1][1:] * self._trunk[node, 1:, None], out=inside)
        self.pose_scores = convert_odds_to_scores(reduction.reduce(self._prefixes[0][-1] * self._prior))
        self.total_score = float(convert_odds_to_scores(reduction.reduce(np.exp(self.pose_scores))))

    def compute_marginals(self) -> Marginals:
        """Run the outside pass, and return the marginal odds of every node."""
        scores, reduction, outside = self.scores, self.reduction, np.zeros_like(self._inside)
        trunk = np.zeros(outside.shape[:2])
        for (node, children, link), prefixes in zip(self._divisions, self._prefixes, strict=True):
            prefix_outside = outside[node] * self._trunk[node, :, None] if node else self._prior
            if node:
                prefix_outside[0] = 0
            odds = reduction.reduce(prefix_outside * prefixes[-1], 1)
            trunk[node] = reduction(trunk[node], odds)
            if link:  # it has no single label in this order
                trunk[link, -1] = reduction(trunk[link, -1], reduction.reduce(odds))
            # Reversing the rows complements the label sets, which turns the outside step into a subset convolution.
            for child, prefix in zip(children[:0:-1], prefixes[-2::-1], strict=True):
                outside[child] = reduction(outside[child], self._convolve_odds(prefix_outside[::-1], prefix)[::-1])
                prefix_outside = self._convolve_odds(prefix_outside[::-1], self._inside[child])[::-1]
            outside[children[0]] = reduction(outside[children[0]], prefix_outside)
        primary_root = reduction.reduce(outside[:, scores.label_sets] * self._primary, 2)
        member = np.hstack([primary_root, reduction.reduce(outside[:, :1] * self._secondary, 2)])
        for regrouping in scores.regroupings:
            member[regrouping.members] = reduction(member[regrouping.members], member[regrouping.node])
        for node, children in enumerate(scores.children):
            if children:
                member[children] = reduction(member[children], member[node])
        return Marginals(primary_root, member, trunk)

    def _convolve_odds(self, first_odds: np.ndarray, second_odds: np.ndarray) -> np.ndarray:
        """Reduce the products of two (S, P) arrays over all splits of each label set into two disjoint sets."""
        odds = np.empty_like(first_odds)
        for unions, first_sets, second_sets in _enumerate_splits(len(odds)):
            odds[unions] = self.reduction.reduce(first_odds[first_sets] * second_odds[second_sets])
        return odds


def convert_odds_to_scores(odds: np.ndarray) -> np.ndarray:
    """Return the logarithm of `odds`. Odds of 0 give a finite score, so that a difference of scores is never NaN."""
    return np.log(np.maximum(odds, np.finfo(float).tiny))


@cache
def _enumerate_splits(set_count: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return, for each label count k, the U label sets of that size, and their (2**k, U) subsets and complements."""
    all_sets, splits = np.arange(set_count), []
    for label_count in range(set_count.bit_length()):
        unions = np.array([label_set for label_set in range(set_count) if label_set.bit_count() == label_count])
        subsets = np.column_stack([all_sets[all_sets & ~union == 0] for union in unions])
        splits.append((unions, subsets, unions - subsets))
    return splits
