"""Reading a mask together with what an earlier run recorded about it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import nibabel as nib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from ..constants import MASK_FILE, RECORD_FILE, TREE_FILE
from ..errors import GridMismatchError
from ..io.gap_comments import read_gap_comments
from ..io.masks import Mask, pad_to_grid, read_mask
from .case_directory import SavedResult
from .corrected_names import SavedTree, read_saved_tree
from .edited_masks import is_slicer_segmentation, read_edit
from .findings import Findings, get_record_notes


def find_saved_result(file: Path) -> SavedResult | None:
    """Return the result that contains `file` as its mask or tree, or None."""
    is_result = file.name in (MASK_FILE, TREE_FILE) and file.with_name(RECORD_FILE).is_file()
    return SavedResult(file.parent) if is_result else None


def read_trees_beside_mask(path: Path) -> list[SavedTree]:
    """Return the tree of the result in the directory of the mask at `path`, as a list that is empty without one."""
    saved = SavedResult(path.parent)
    return list(filter(None, [read_saved_tree(saved)])) if saved.has_file(RECORD_FILE) else []


def read_mask_and_findings(path: Path) -> tuple[Mask, list[str], Findings]:
    """Return a mask with the notes and findings of the record next to it, or else the bridged gaps in its header.

    A result's mask that an editor cropped is padded to the grid of the result's tree.
    """
    saved = SavedResult(path.parent)
    record = saved.read_record()
    edit = read_edit(path, saved) if record and is_slicer_segmentation(path) else None
    mask, notes, findings = edit or read_mask(path), list[str](), Findings()
    if edit or find_saved_result(path):
        notes, findings = get_record_notes(record), Findings.from_record(record)
        if saved_tree := read_saved_tree(saved):
            with suppress(GridMismatchError):  # a resampled mask keeps its own grid
                mask = pad_to_grid(mask, saved_tree.tree.grid.affine, saved_tree.tree.grid.shape, str(path))
    elif gaps := record.get("bridged_gaps"):  # an editor saved the mask in a result directory under another name
        notes = [f"The bridged gaps are those of the {RECORD_FILE} beside the mask."]
        findings = Findings(bridged_gaps=gaps)
    if not findings.bridged_gaps:
        with suppress(ImageFileError, HeaderDataError):  # other formats have no such comment
            findings = replace(findings, bridged_gaps=read_gap_comments(nib.load(path).header))
    return mask, notes, findings
