"""Edits of a result's mask that an editor saved in the result's directory under another name."""

from collections.abc import Container
from pathlib import Path

import numpy as np

from ..constants import MASK_FILE, RESULT_FILES
from ..errors import InputError, MissingDependencyError
from ..io import formats
from ..io.digest import hash_file
from ..io.masks import Mask, read_mask, reorient_to_grid
from .case_directory import SavedResult

MIN_EDIT_DICE = 0.5  # a mask that overlaps the result's less shows another structure, such as a lesion


def is_slicer_segmentation(path: Path) -> bool:
    """Return whether `path` has the extension with which 3D Slicer saves a segmentation."""
    return formats.has_extension(path, formats.SEGMENTATION)


def list_other_volumes(saved: SavedResult) -> list[Path]:
    """Return the volume files in the result's directory that do not have the name of a result file."""
    paths = (path for path in sorted(saved.path.glob("[!.]*")) if path.name not in RESULT_FILES)
    return [path for path in paths if formats.has_extension(path, formats.VOLUME) and path.is_file()]


def hash_slicer_segmentations(saved: SavedResult) -> dict[str, str]:
    """Return the digests of the directory's segmentations by name, for the record's `resolved_edits`."""
    return {path.name: hash_file(path) for path in filter(is_slicer_segmentation, list_other_volumes(saved))}


def read_edit(path: Path, saved: SavedResult) -> Mask | None:
    """Return the mask at `path` on the grid of the result's mask, or None if it is not a version of that mask.

    A cropped mask is padded. One with other voxel centers is not resampled, and gives None.
    """
    try:
        mask = read_mask(saved.path / MASK_FILE)
        voxels = reorient_to_grid(read_mask(path), mask.affine, mask.voxels.shape, str(path))
    except (InputError, MissingDependencyError):
        return None
    total_count = np.count_nonzero(voxels) + np.count_nonzero(mask.voxels)
    is_similar = 2 * np.count_nonzero(voxels & mask.voxels) >= MIN_EDIT_DICE * total_count
    return Mask(np.asfortranarray(voxels), mask.affine) if is_similar else None


def select_edit(saved: SavedResult) -> Path | None:
    """Return the 3D Slicer segmentation that replaces the result's mask, or None if there is no new one.

    Raises:
        InputError: if there are several edits, so that the user has to select one.
    """
    if not saved.owns_mask():
        return None
    edits = [path for path in _list_unresolved(saved) if is_slicer_segmentation(path) and _compare_edit(path, saved)]
    if edits and not saved.is_unchanged(MASK_FILE):
        edits.append(saved.path / MASK_FILE)
    if len(edits) > 1:
        names = ", ".join(path.name for path in edits)
        raise InputError(f"{saved.path}: has several edits of the mask ({names}); give one of them as the input")
    return edits[0] if edits else None


def describe_unused_edits(saved: SavedResult, used_paths: Container[Path]) -> list[str]:
    """Return a message for each file beside the mask that may be an edit of it, except the resolved `used_paths`."""
    messages = []
    for path in (path for path in _list_unresolved(saved) if path.resolve() not in used_paths):
        is_different = _compare_edit(path, saved)
        if is_different and is_slicer_segmentation(path) and saved.owns_mask():
            messages.append(f"{path} is an edit of the mask that this result does not use; run roadmap on it.")
        elif is_different or (is_different is None and is_slicer_segmentation(path)):
            action = f"save it on the scan's grid as {MASK_FILE}, with one label, and run roadmap on the directory"
            messages.append(f"{path} is not used. If it is an edit of the mask, {action}.")
    return messages


def _list_unresolved(saved: SavedResult) -> list[Path]:
    digests = saved.read_record().get("resolved_edits") or {}
    paths = list_other_volumes(saved)
    return [path for path in paths if path.name not in digests or digests[path.name] != hash_file(path)]


def _compare_edit(path: Path, saved: SavedResult) -> bool | None:
    """Return whether the edit at `path` differs from the result's mask, or None if it is not an edit."""
    edit = read_edit(path, saved)
    return None if edit is None else not np.array_equal(edit.voxels, read_mask(saved.path / MASK_FILE).voxels)
