"""Assign unique case names, so that no two output directories are equal or nested."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any


def assign_case_names(
    scans: list[dict[str, Any]],
    existing_names: Mapping[int, str] | None = None,
    reserved_names: Iterable[str] = (),
    is_forbidden: Callable[[str], bool] = lambda name: False,
) -> list[dict[str, Any]]:
    """Resolve name collisions by appending `-2`, `-3`, ... to a path component.

    Args:
        scans: The result of `find_scans`. Each `"case"` is the preferred name.
        existing_names: Names that scans already have and keep, by index in `scans`.
        reserved_names: Names of results that belong to none of `scans`.
        is_forbidden: Returns True for any other name that must not be assigned.

    Returns:
        Copies of `scans` without `"unselected_files"`, sorted by their unique `"case"`. A renamed case gets a note.
    """
    existing_names = existing_names or {}
    used_names = {fold_name(name) for name in [*existing_names.values(), *reserved_names]}
    preferred_names = {fold_name(scan["case"]) for scan in scans}
    parent_names = {parent for name in preferred_names | used_names for parent in list_parent_names(name)}

    def find_available_name(preferred_name: str) -> str:
        *directories, basename = preferred_name.split("/")
        prefix = ""
        for directory in directories:
            candidates = _generate_candidates(prefix + directory)
            prefix = next(name for name in candidates if fold_name(name) not in used_names and not is_forbidden(name))
            prefix += "/"
        for name in _generate_candidates(prefix + basename):
            folded_name = fold_name(name)
            has_collision = (
                folded_name in used_names
                or folded_name in parent_names
                or (name != preferred_name and folded_name in preferred_names)
            )
            if not has_collision and not is_forbidden(name):
                break
        return name

    cases = []
    for index, scan in enumerate(scans):
        preferred_name = scan["case"]
        name = existing_names.get(index) or find_available_name(preferred_name)
        used_names.add(fold_name(name))
        parent_names.update(list_parent_names(fold_name(name)))
        case = {key: value for key, value in scan.items() if key != "unselected_files"} | {"case": name}
        if name != preferred_name:
            source = scan["image"] or scan["input"]
            file_name = Path(source if isinstance(source, str | Path) else source[0]).name
            note = f"The scan in {file_name} is named {name}, because another input has the name {preferred_name}."
            case["notes"] = [*scan.get("notes", []), note]
        cases.append(case)
    return sorted(cases, key=lambda case: case["case"])


def fold_name(name: str) -> str:
    """Normalize Unicode and case, so that names compare as they do on macOS and Windows file systems."""
    return unicodedata.normalize("NFC", name).casefold()


def list_parent_names(name: str) -> list[str]:
    """Return the ancestors of a case name: `a/b/c` gives `a/b`, `a` and `.`."""
    return [str(parent) for parent in PurePosixPath(name).parents]


def list_unnumbered_names(name: str) -> set[str]:
    """Return the folded names from which `assign_case_names` could have derived `name`, including `name` itself."""
    variants = [{part, re.sub(r"-\d+$", "", part)} for part in fold_name(name).split("/")]
    return set(map("/".join, itertools.product(*variants)))


def _generate_candidates(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}-{number}" for number in itertools.count(2))
