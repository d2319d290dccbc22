"""The public `Tree` and `Branch` types."""

from dataclasses import replace

import numpy as np

from scripts.tree import Branch, Tree
from scripts.utils.coordinates import Grid


def create_straight_branch(branch_id, parent, start, end, diameter_mm, name=None):
    points, diameters_mm, all_false = np.linspace(start, end, 61), np.full(61, diameter_mm), np.zeros(61, bool)
    return Branch(
        branch_id, parent, int(parent is not None), points, diameters_mm, diameters_mm, all_false, all_false, name
    )


TRACHEA = create_straight_branch(0, None, (0, 0, 60), (0, 0, 0), 14.0, "trachea")
BRONCHUS = create_straight_branch(1, 0, (0, 0, 0), (30, 0, -40), 9.0)


def test_branch_repr_is_one_line_without_arrays():
    assert repr(TRACHEA) == "Branch(id=0, name='trachea', parent=None, generation=0, length_mm=60.0, diameter_mm=14.0)"


def test_fully_bridged_branch_repr_shows_nan_diameter():
    assert repr(replace(BRONCHUS, bridged=np.ones(61, bool))).endswith("length_mm=50.0, diameter_mm=nan)")


def test_tree_repr_is_one_line_without_arrays():
    tree = Tree((TRACHEA, BRONCHUS), Grid((64, 64, 64), np.eye(4)))
    assert repr(tree) == "Tree(branches=2, named_branches=1, length_mm=110.0)"
