"""Run a function on a case's scan, which may be in an archive, and fall back to the other series of its study."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ..errors import InputError, find_expected_error, unwrap_expected_errors
from . import formats
from .archives import extract_archive
from .cases import find_single_case

Case = dict[str, Any]
T = TypeVar("T")


@contextmanager
def open_candidates(case: Case, series: int | None = None) -> Iterator[list[Case]]:
    """Yield a copy of `case` per usable series, best first, with that series' "image", "notes" and "candidate_index".

    Args:
        case: As `find_scans` describes it. A zip archive is extracted for the duration of the block.
        series: The DICOM series number to select in an archive.
    """
    if not formats.is_zip_source(case["image"]):
        yield _list_candidates(case)
        return
    with extract_archive(Path(case["image"])) as directory, unwrap_expected_errors():
        extracted_case = find_single_case(directory, series=series)
        notes = [*case.get("notes", []), *extracted_case.get("notes", [])]
        extracted_fields = {key: extracted_case[key] for key in ("image", "candidates") if key in extracted_case}
        yield _list_candidates(case | extracted_fields | {"notes": notes})


def try_candidates(case: Case, series: int | None, function: Callable[[Case], T], retry_on: type[InputError]) -> T:
    """Return `function` of the first of `open_candidates(case, series)` for which it does not raise `retry_on`.

    That candidate's notes say why the earlier ones were not used.

    Raises:
        InputError: No candidate is suitable, or one is unreadable. The message has the cause for each that was tried.
    """
    with open_candidates(case, series) as candidates:
        if len(candidates) == 1:
            return function(candidates[0])
        failures: list[tuple[str, str]] = []
        for candidate in candidates:
            notes = [f"Did not use {description}: {cause}." for description, cause in failures]
            try:
                return function(candidate | {"notes": [*candidate["notes"], *notes]})
            except Exception as error:
                expected_error = find_expected_error(error)
                if not isinstance(expected_error, InputError if failures else retry_on):
                    raise
                failures.append((candidate["description"], str(expected_error)))
                error_type = type(expected_error)
            if not issubclass(error_type, retry_on):
                break
        descriptions_by_cause: dict[str, list[str]] = {}
        for description, cause in failures:
            descriptions_by_cause.setdefault(cause, []).append(description)
        raise error_type("; ".join(f"{', '.join(names)}: {cause}" for cause, names in descriptions_by_cause.items()))


def _list_candidates(case: Case) -> list[Case]:
    candidates = case.get("candidates") or [{"notes": []}]
    shared_notes = [note for note in case.get("notes", []) if note not in candidates[0]["notes"]]
    shared_fields = {key: value for key, value in case.items() if key != "candidates"}
    return [
        shared_fields | candidate | {"notes": [*candidate["notes"], *shared_notes], "candidate_index": index}
        for index, candidate in enumerate(candidates)
    ]
