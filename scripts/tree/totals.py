"""Aggregate statistics of a tree: overall, per lobe and per generation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..utils.coordinates import round_for_output
from .anatomy import LOBES
from .tree import Branch, Tree


def compute_totals(tree: Tree) -> dict[str, Any]:
    """Return the `totals` of `tree.json`. Lobe None covers the central airways and branches of unknown lobe."""
    generation_count = max(branch.generation for branch in tree.branches) + 1
    return {
        "tree": _aggregate_branches(tree, tree.branches),
        "lobes": [
            {"lobe": lobe, **_aggregate_branches(tree, [branch for branch in tree.branches if branch.lobe == lobe])}
            for lobe in (*LOBES, None)
        ],
        "generations": [
            {
                "generation": generation,
                **_aggregate_branches(tree, [branch for branch in tree.branches if branch.generation == generation]),
            }
            for generation in range(generation_count)
        ],
    }


def _aggregate_branches(tree: Tree, branches: Sequence[Branch]) -> dict[str, Any]:
    diameters_mm = [branch.diameter_mm for branch in branches if not np.isnan(branch.diameter_mm)]
    return {
        "branches": len(branches),
        "tips": sum(not tree.children[branch.id] for branch in branches),
        "length_mm": round_for_output(sum(branch.length_mm for branch in branches)),
        "bridged_mm": round_for_output(sum(branch.bridged_mm for branch in branches)),
        "mean_diameter_mm": round_for_output(np.mean(diameters_mm)) if diameters_mm else None,
        "highest_generation": max((branch.generation for branch in branches), default=None),
    }
