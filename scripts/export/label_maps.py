"""Label maps: the mask by lobe, by generation and by whether the lumen was observed, and the targets' lesions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..constants import COLOR_TABLE_FILE, GENERATIONS_FILE, LESIONS_FILE, LOBES_FILE, UNOBSERVED_FILE
from ..io.nifti_writer import save_nifti
from ..planning.targets.lesion import Lesion
from ..tree.anatomy import CENTRAL_BRONCHI, LOBES
from ..tree.tree import Tree
from ..utils.coordinates import Grid
from ..utils.sparse_voxels import decode_voxels
from .case_data import CaseData
from .colors import get_lobe_color

LOBE_LABELS = {name: label for label, name in enumerate((*LOBES, "central", "unassigned"), 1)}
UNASSIGNED_COLOR = (110, 110, 110)
NO_GENERATION_LABEL = 255


def write_label_maps(case_data: CaseData, output_directory: Path) -> None:
    """Write the three label maps, which are uint8 on the mask's grid, and the color table of the lobes."""
    tree, affine = case_data.tree, case_data.mask.affine
    lobe_labels = _compute_lobe_labels(tree)
    generation_labels = [min(branch.generation + 1, NO_GENERATION_LABEL - 1) for branch in tree.branches]
    for file_name, branch_labels, default_label in (
        (LOBES_FILE, lobe_labels, LOBE_LABELS["unassigned"]),
        (GENERATIONS_FILE, generation_labels, NO_GENERATION_LABEL),
    ):
        save_nifti(_build_label_map(case_data, branch_labels, default_label), affine, output_directory / file_name)
    save_nifti(_build_unobserved_map(case_data), affine, output_directory / UNOBSERVED_FILE)
    (output_directory / COLOR_TABLE_FILE).write_text(_format_color_table(), encoding="utf-8")


def write_lesion_map(case_data: CaseData, output_directory: Path) -> None:
    """Write each target's lesion as the target's number, from 1, on the mask's grid. Later targets overwrite."""
    label_map, affine = np.zeros_like(case_data.mask.voxels, np.uint8), case_data.mask.affine
    for number, target in enumerate(case_data.plan["targets"] if case_data.plan else (), 1):
        if lesion := target.get("lesion"):
            label_map[tuple(Lesion.from_dict(lesion["outline"]).find_voxels(Grid(label_map.shape, affine)).T)] = number
    save_nifti(label_map, affine, output_directory / LESIONS_FILE)


def _compute_lobe_labels(tree: Tree) -> list[int]:
    """Return each branch's label. A branch in no lobe is central if its subtree has a lobe or a central airway."""
    has_labeled_subtree = [bool(branch.lobe) or branch.name in CENTRAL_BRONCHI for branch in tree.branches]
    for branch in reversed(tree.branches):
        if branch.parent is not None:
            has_labeled_subtree[branch.parent] |= has_labeled_subtree[branch.id]
    return [
        LOBE_LABELS[branch.lobe or ("central" if has_labeled_subtree[branch.id] else "unassigned")]
        for branch in tree.branches
    ]


def _build_label_map(case_data: CaseData, branch_labels: Sequence[int], default_label: int) -> np.ndarray:
    """Give each mask voxel the label of its branch, or `default_label` if it is not connected to the tree."""
    mask_voxels, assignment = case_data.mask.voxels, case_data.voxel_assignment
    label_map = mask_voxels * np.uint8(default_label)
    indices = tuple(decode_voxels(assignment.keys).T)
    label_map[indices] = np.take(branch_labels, assignment.branch_ids) * mask_voxels[indices]
    return label_map


def _build_unobserved_map(case_data: CaseData) -> np.ndarray:
    """Return 1 at the mask voxels that are in a bridged gap or in tissue, and 0 elsewhere."""
    mask_voxels, assignment = case_data.mask.voxels, case_data.voxel_assignment
    label_map = np.zeros_like(mask_voxels, np.uint8)
    indices = tuple(decode_voxels(assignment.keys[assignment.bridged]).T)
    label_map[indices] = mask_voxels[indices]
    return label_map


def _format_color_table() -> str:
    """Return the lobe labels' names and colors in 3D Slicer's `.ctbl` format."""
    colors = [*map(get_lobe_color, (*LOBES, None)), UNASSIGNED_COLOR]
    rows = [
        f"{label} {name} {red} {green} {blue} 255\n"
        for (name, label), (red, green, blue) in zip(LOBE_LABELS.items(), colors, strict=True)
    ]
    return f"# Color table file {COLOR_TABLE_FILE}\n0 background 0 0 0 0\n{''.join(rows)}"
