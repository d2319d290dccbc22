"""Separation of the right upper lobe's bronchus from the main bronchus, in a tree that has no bronchus intermedius."""

from dataclasses import fields, replace

import numpy as np

from ...utils.vectors import normalize_vectors
from ..tree import Branch, Tree


def split_right_main_bronchus(tree: Tree) -> Tree:
    """Split an `RMB` whose children are all in the upper lobe at its bend, and name the distal part `RUL`.

    Without a stump of `BI` there is no junction between the two bronchi, so they are traced as one branch. Any other
    labeled `tree` is returned unchanged.
    """
    main = next((branch for branch in tree.branches if branch.name == "RMB"), None)
    children = [tree.branches[child] for child in tree.children[main.id]] if main else []
    if main is None or len(main.points) < 3 or len(children) < 2 or any(child.lobe != "RUL" for child in children):
        return tree
    chord_offsets = np.cross(main.points - main.points[0], normalize_vectors(main.points[-1] - main.points[0]))
    bend_index = 1 + int(np.linalg.norm(chord_offsets[1:-1], axis=1).argmax())
    lobar_id, distal_ids = main.id + 1, {branch.id for branch in tree.beyond(main.id)[1:]}
    lobar = replace(
        _slice_branch(main, slice(bend_index, None)),
        id=lobar_id,
        parent=main.id,
        generation=main.generation + 1,
        name="RUL",
        lobe="RUL",
    )
    later_branches = (
        replace(
            branch,
            id=branch.id + 1,
            parent=branch.parent + 1 if branch.parent is not None and branch.parent >= main.id else branch.parent,
            generation=branch.generation + (branch.id in distal_ids),
            name=None if branch.name == "RUL" else branch.name,
        )
        for branch in tree.branches[lobar_id:]
    )
    proximal = _slice_branch(main, slice(bend_index + 1))
    return replace(tree, branches=(*tree.branches[: main.id], proximal, lobar, *later_branches))


def _slice_branch(branch: Branch, point_slice: slice) -> Branch:
    values = {field.name: getattr(branch, field.name) for field in fields(branch)}
    arrays: dict = {name: value[point_slice] for name, value in values.items() if isinstance(value, np.ndarray)}
    return replace(branch, **arrays)
