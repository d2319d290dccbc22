"""Discovery of the roadmap command's inputs: masks and saved trees."""

from pathlib import Path
from typing import Any

from ..constants import MASK_FILE, TREE_FILE
from ..errors import InputError
from ..io.case_names import fold_name, list_unnumbered_names
from ..io.formats import strip_extension
from .case_directory import SavedResult
from .mask_discovery import find_mask_sources
from .saved_masks import find_saved_result

SLICER_SEGMENTATION_SUFFIX = ".seg"  # remains in the case name of an export such as a.seg.nii


def find_masks_and_trees(path: Path) -> list[dict[str, Any]]:
    """Return a {"case", "input", "image"} dict for each mask or tree under `path`.

    The input of a saved result is its tree, unless the mask was edited or `path` is the mask itself.
    """
    if (path / TREE_FILE).is_file() and not (path / MASK_FILE).exists():
        path /= TREE_FILE
    if is_tree_file(path) and path.is_file():
        return [_create_case(path.resolve().parent.name if path.name == TREE_FILE else path.stem, path.absolute())]
    cases = []
    for source in find_mask_sources(path):
        saved_result = find_saved_result(source.path)
        if saved_result and path.is_dir() and saved_result.has_file(TREE_FILE) and not _is_mask_edited(saved_result):
            cases.append(_create_case(source.case, saved_result.path / TREE_FILE))
        elif source.path.name != MASK_FILE or source.path.exists():  # a refused scan has no mask
            cases.append(_create_case(source.case.removesuffix(SLICER_SEGMENTATION_SUFFIX), source.path))
    inputs = {case["input"] for case in cases}
    # The output directory may be inside `path`.
    if not (cases := [case for case in cases if not _is_derived_from(Path(case["input"]), inputs)]):
        raise InputError(f"{path}: no mask found (expected NIfTI, NRRD or MetaImage)")
    return cases


def check_targets_unambiguous(cases: list[dict[str, Any]]) -> None:
    """Raise `InputError` if a target's case name (`ct`) also matches a case with a deduplication suffix (`ct-2`)."""
    targeted_names_by_folded_name = {fold_name(case["case"]): case["case"] for case in cases if "targets" in case}
    for case in (case for case in cases if "targets" not in case and targeted_names_by_folded_name):
        saved_result = find_saved_result(Path(case["image"]))
        scan_name = fold_name(strip_extension(Path(saved_result.read_input_field("path")).name)) if saved_result else ""
        for name in list_unnumbered_names(case["case"]) & targeted_names_by_folded_name.keys():
            if scan_name == name.rpartition("/")[2]:
                raise InputError(
                    f"targets: {targeted_names_by_folded_name[name]} and {case['case']} are from "
                    "two scans with the same file name; "
                    "list both cases in targets, or pass a single result directory as the input"
                )


def is_tree_file(file: Path) -> bool:
    """Return whether an input is a tree document rather than a mask."""
    return file.suffix.lower() == ".json"


def _is_mask_edited(saved_result: SavedResult) -> bool:
    return saved_result.has_file(MASK_FILE) and not saved_result.is_unchanged(MASK_FILE)


def _is_derived_from(file: Path, inputs: set[str]) -> bool:
    saved_result = find_saved_result(file)
    return (
        saved_result is not None and (source := saved_result.read_input_field("path")) != str(file) and source in inputs
    )


def _create_case(name: str, file: Path) -> dict[str, Any]:
    return {"case": name, "input": str(file), "image": str(file)}
