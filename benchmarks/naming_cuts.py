"""Stability of the anatomical names when one bronchus is cut out of a labeled tree or its mask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from scripts.io.masks import Mask
from scripts.tree.anatomy import CENTRAL_BRONCHI, LOBES
from scripts.tree.extraction.tracer import Tracer
from scripts.tree.labeling.namer import Namer
from scripts.tree.tree import Branch, Tree
from scripts.tree.voxel_assignment import assign_voxels
from scripts.utils.coordinates import voxels_to_lps
from scripts.utils.sparse_voxels import decode_voxels

from .naming_metrics import find_wrong_lobe_branches, find_wrong_names, get_names
from .naming_trees import POINT_FIELDS, assemble_tree

STUMP_FRACTIONS = (0.0, 0.6)  # fraction of the bronchus's length that a cut leaves


@dataclass(frozen=True)
class CutResult:
    """The names after one cut, compared with those of the uncut tree.

    Attributes:
        name: the name of the bronchus that was cut.
        stump_fraction: the fraction of its length that was left.
        remaining_names: the names of the uncut tree that are not on or distal to that bronchus.
        assigned_names: the names of the cut tree.
        wrong_names: the assigned names that are on another bronchus than in the uncut tree.
        wrong_lobe_count: the number of branches whose lobe differs from their lobe in the uncut tree.
    """

    name: str
    stump_fraction: float
    remaining_names: set[str]
    assigned_names: set[str]
    wrong_names: set[str]
    wrong_lobe_count: int

    @property
    def retained_names(self) -> set[str]:
        """The remaining names that are still on their bronchus."""
        return self.remaining_names & self.assigned_names - self.wrong_names


@dataclass(frozen=True)
class CutSummary:
    """Pooled results, which print as the cells of a Markdown table.

    Attributes:
        cut_count: the number of cuts.
        wrong_lobe_count: the number of cuts after which any branch is in a wrong lobe.
        wrong_segment_percent: of the segmental names assigned.
        retained_percent: of the remaining names.
    """

    cut_count: int
    wrong_lobe_count: int
    wrong_segment_percent: float
    retained_percent: float

    def __str__(self) -> str:
        percentages = f"{self.wrong_segment_percent:.1f} | {self.retained_percent:.1f}"
        return f"{self.cut_count} | {self.wrong_lobe_count} | {percentages}"


def cut_tree(tree: Tree, bronchus: Branch, stump_fraction: float, merge: bool = True) -> Tree:
    """Remove the subtree of `bronchus`, except for `stump_fraction` of its length. `merge` goes to `assemble_tree`."""
    branches = [branch for branch in tree.branches if bronchus.id not in (branch.id, branch.parent)]
    if stump_fraction:
        point_count = max(2, round(stump_fraction * len(bronchus.points)))
        arrays: dict = {field: getattr(bronchus, field)[:point_count] for field in POINT_FIELDS}
        arrays["diameters_mm"] = np.full(point_count, bronchus.diameter_mm)
        branches.append(replace(bronchus, **arrays))
    return assemble_tree(branches, merge)


def cut_mask(mask: Mask, tree: Tree, bronchus: Branch, stump_fraction: float) -> Mask:
    """Remove the voxels of the subtree of `bronchus`, except for those along `stump_fraction` of its length."""
    assignment = assign_voxels(mask, tree)
    voxels, cut_mm = decode_voxels(assignment.keys), stump_fraction * bronchus.length_mm
    is_removed = np.isin(assignment.branch_ids, [branch.id for branch in tree.beyond(bronchus.id)])
    in_bronchus = assignment.branch_ids == bronchus.id
    offsets_mm = voxels_to_lps(voxels[in_bronchus], mask.affine)[:, None] - bronchus.points
    is_removed[in_bronchus] = bronchus.arc_lengths_mm[(offsets_mm**2).sum(2).argmin(1)] >= cut_mm
    remaining_voxels = np.zeros_like(mask.voxels)
    remaining_voxels[tuple(voxels[~is_removed].T)] = 1
    return replace(mask, voxels=remaining_voxels & mask.voxels)


def evaluate_cut(
    namer: Namer, tree: Tree, bronchus: Branch, stump_fraction: float, mask: Mask | None = None
) -> CutResult:
    """Cut `bronchus` out of the labeled `tree` and label the rest. With a `mask`, cut its voxels and trace again."""
    if mask is None:
        relabeled_tree = namer(cut_tree(tree, bronchus, stump_fraction))
    else:
        relabeled_tree = namer(Tracer()(cut_mask(mask, tree, bronchus, stump_fraction)))
    # Tracing may find a stump where `stump_fraction` is 0.
    reference = cut_tree(tree, bronchus, max(stump_fraction, 0.1), merge=False)
    return CutResult(
        name=bronchus.name or "",
        stump_fraction=stump_fraction,
        remaining_names=get_names(reference) - {bronchus.name},
        assigned_names=get_names(relabeled_tree),
        wrong_names=set(find_wrong_names(relabeled_tree, reference)),
        wrong_lobe_count=len(find_wrong_lobe_branches(relabeled_tree, reference)),
    )


def enumerate_cuts(tree: Tree) -> Iterator[tuple[Branch, float]]:
    """Yield each named bronchus of `tree` except the trachea, with each of `STUMP_FRACTIONS`."""
    for branch in tree.branches[1:]:
        for stump_fraction in STUMP_FRACTIONS if branch.name else ():
            yield branch, stump_fraction


def summarize_cuts(results: Sequence[CutResult]) -> CutSummary:
    """Pool the names of all `results`."""
    nonsegmental_names = {*CENTRAL_BRONCHI, *LOBES}
    segment_count = sum(len(result.assigned_names - nonsegmental_names) for result in results)
    wrong_segment_count = sum(len(result.wrong_names - nonsegmental_names) for result in results)
    remaining_count = sum(len(result.remaining_names) for result in results)
    return CutSummary(
        cut_count=len(results),
        wrong_lobe_count=sum(result.wrong_lobe_count > 0 for result in results),
        wrong_segment_percent=100 * wrong_segment_count / max(segment_count, 1),
        retained_percent=100 * sum(len(result.retained_names) for result in results) / max(remaining_count, 1),
    )
