"""Grouping of cases by DICOM patient. The identifiers are compared in memory, and are never returned or stored."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.utils import ensure_tuple

from ..io.archives import read_first_header
from ..io.dicom.header import read_header
from ..io.formats import VOLUME, has_extension, is_zip_source


def group_by_patient(cases: Sequence[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Return the cases of each patient, in order of first appearance. A case that is not DICOM is its own group."""
    groups = defaultdict(list)
    for index, case in enumerate(cases):
        groups[_read_patient_key(case["image"]) or index].append(case)
    return list(groups.values())


def find_cases_of_same_patients(
    cases: Sequence[dict[str, Any]], other_cases: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Return those of `cases` whose DICOM patient also has a scan in `other_cases`."""
    patient_keys = {_read_patient_key(case["image"]) for case in other_cases} - {b""}
    return [case for case in cases if patient_keys and _read_patient_key(case["image"]) in patient_keys]


def _read_patient_key(source: str | list[str]) -> bytes:
    """Return the `Header.patient_key` of the first intact DICOM image; empty if there is none."""
    paths = list(map(Path, ensure_tuple(source)))
    if len(paths) == 1 and paths[0].is_dir():
        paths = sorted(filter(Path.is_file, paths[0].rglob("*")))
    files = (path for path in paths if not has_extension(path, VOLUME))
    headers = (read_first_header(path) if is_zip_source(path) else read_header(path) for path in files)
    return next((header.patient_key for header in headers if header and not header.error), b"")
