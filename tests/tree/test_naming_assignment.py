"""`LabelAssignmentSolver` against exhaustive enumeration."""

from itertools import product

import numpy as np
import pytest

from scripts.tree.labeling.assignment import AssignmentScores, LabelAssignmentSolver, find_regroupings


def enumerate_assignments(scores, node, pose):
    """Yield the (label set, score, role of each node) of every assignment of the subtree at `node`."""
    if node:
        members = [member for item in scores.regroupings if item.node == node for member in item.members]
        subtree = [node, *members]
        for member in subtree:
            subtree += scores.children[member]
        class_scores = [*scores.primary[node, :, pose], *scores.secondary[node, :, pose]]
        for class_index, (label_set, score) in enumerate(zip([*scores.label_sets, 0, 0], class_scores, strict=True)):
            if label_set or not members:
                yield label_set, score, dict.fromkeys(subtree, ("member", class_index))
    divisions = [(scores.children[node], None)] if scores.children[node] else []
    divisions += [([item.node, *item.siblings], item.link) for item in scores.regroupings if item.parent == node]
    for children, link in divisions:
        child_assignments = (list(enumerate_assignments(scores, child, pose)) for child in children)
        for combination in product(*child_assignments):
            label_sets, child_scores, child_roles = zip(*combination, strict=True)
            union = np.bitwise_or.reduce(label_sets)
            if union == sum(label_sets) and (union or not node):
                node_score = scores.trunk[node, union] if node else scores.prior[union, pose]
                roles = {member: role for roles in child_roles for member, role in roles.items()}
                link_roles = {link: ("trunk", 7)} if link else {}
                yield union, node_score + sum(child_scores), {node: ("trunk", union)} | roles | link_roles


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("reduction", [np.maximum, np.add])
def test_marginals_match_exhaustive_enumeration(seed, reduction):
    rng, children = np.random.default_rng(seed), [[] for _ in range(7)]
    # The last two forests have adjacent forks and a trifurcation below a root.
    parents = {4: [0, 1, 1, 2, 2, 3], 5: [0, 1, 1, 1, 2, 2]}.get(seed) or rng.integers(range(1, 7))
    for node, parent in enumerate(parents, 1):
        children[parent].append(node)
    regroupings = list(find_regroupings(children, np.ones(7, bool), np.ones(7, bool)))
    assert regroupings or seed < 4
    children += [[] for _ in regroupings]
    count = len(children)
    shapes = [(count, 4, 2), (count, 2, 2), (count, 8), (8, 2)]
    scores = AssignmentScores(
        children, np.array([1, 2, 4, 6]), *(rng.normal(size=shape) for shape in shapes), regroupings
    )
    expected = {"member": np.zeros((count, 6)), "trunk": np.zeros((count, 8))}
    for pose in range(2):
        for _, score, roles in enumerate_assignments(scores, 0, pose):
            for node, (role, column) in roles.items():
                expected[role][node, column] = reduction(expected[role][node, column], np.exp(score))
    solver = LabelAssignmentSolver(scores, reduction)
    marginals = solver.compute_marginals()
    assert solver.total_score == pytest.approx(np.log(reduction.reduce(expected["trunk"][0])))
    np.testing.assert_allclose(marginals.member, expected["member"])
    np.testing.assert_allclose(marginals.trunk, expected["trunk"])
