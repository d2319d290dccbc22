"""Group the files of a directory tree into DICOM studies, and build one case per study."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from ...errors import InputError
from .header import DAMAGED_MESSAGE, PREAMBLE_BYTES, Header, StudyKey, read_header, suppress_pydicom_warnings
from .selection import rank_series
from .series import MIN_SLICES, Series, get_image_plane

SeriesKey = tuple[str, int | None]  # series UID and image plane
# The damaged files of one directory, grouped by study, series UID and file name pattern.
DamagedGroups = dict[tuple[StudyKey, str, str], list[Header]]
MIN_DUPLICATE_FRACTION = 0.9  # a directory that repeats this fraction of a series' slices is a copy of the study


@dataclass
class Study:
    """The series of one DICOM study of one patient."""

    key: StudyKey = field(repr=False)
    series: dict[SeriesKey, Series] = field(default_factory=dict, repr=False)

    def is_duplicated_by(self, new_series: dict[SeriesKey, Series], directory: Path) -> bool:
        """Return whether `new_series`, found in `directory`, is a copy of this study and thus a separate case.

        Slices that were first found in an ancestor of `directory` do not count as duplicates.
        """
        is_series_duplicated, ancestors = [], set(directory.parents)
        for key in new_series.keys() & self.series.keys():
            known_slices, new_slices = self.series[key].directory_by_location, new_series[key].directory_by_location
            if (slice_count := max(len(known_slices), len(new_slices))) > 1 and key[1] is not None:
                duplicate_count = sum(
                    known_slices[location] not in ancestors for location in new_slices if location in known_slices
                )
                is_series_duplicated.append(duplicate_count >= MIN_DUPLICATE_FRACTION * slice_count)
        return bool(is_series_duplicated) and all(is_series_duplicated)

    def add_images(self, headers: list[Header]) -> None:
        """Add images to their series, except localizers of a series that the study already has.

        Such a localizer may start a copy of the study, and would move this study's common directory up the tree.
        """
        new_headers = [
            header
            for header in headers
            if get_image_plane(header) is not None or (header.series_uid, None) not in self.series
        ]
        _add_to_series(self.series, new_headers)

    def assign_damaged_files(self, groups: list[list[Header]]) -> None:
        """Assign each group of damaged files to every series that it may belong to, or else to a new series."""
        series_patterns = (
            [(series, _collect_name_patterns(series)) for series in self.series.values()] if groups else []
        )
        for group in groups:
            first_header = group[0]
            if first_header.series_uid:  # possibly truncated
                matches = [
                    series
                    for series, _ in series_patterns
                    if series.header.series_uid.startswith(first_header.series_uid)
                ]
            else:
                pattern = first_header.path.parent, _get_name_pattern(first_header.path)
                matches = [series for series, patterns in series_patterns if pattern in patterns]
            if not matches and first_header.study_key == self.key:
                matches = [self.series.setdefault((first_header.series_uid, None), Series(first_header))]
            for series in matches:
                series.damaged_files += [header.path for header in group]


def find_studies(files: Iterable[Path], series_number: int | None) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Group files into studies and select one series of each.

    A damaged file is listed with the series that it may belong to, so that reading the series fails instead of
    omitting a slice. Damaged files that match no series form a separate case.

    Args:
        files: Candidate files, grouped by directory, in top-down order.
        series_number: Passed to `rank_series`.

    Yields:
        The common path of each study's files, and its case as described in `find_scans`, without `"case"`.
    """
    studies, damaged_by_directory = _group_files(files)
    damaged_by_study = defaultdict(list)
    for groups in damaged_by_directory.values():
        for (study_key, *_), group in groups.items():
            damaged_by_study[study_key].append(group)
    study_directories = [
        (study, {directory for series in study.series.values() for directory in series.file_names}) for study in studies
    ]
    intact_locations = {(study.key, directory) for study, directories in study_directories for directory in directories}

    cases, assigned_files = [], set[Path]()
    for study, directories in study_directories:
        local_groups = [
            group for directory in sorted(directories) for group in damaged_by_directory[directory].values()
        ]
        external_groups = [
            group for group in damaged_by_study[study.key] if (study.key, group[0].path.parent) not in intact_locations
        ]
        study.assign_damaged_files(local_groups + external_groups)
        assigned_files.update(path for series in study.series.values() for path in series.damaged_files)
        cases.append(_build_case(list(study.series.values()), series_number))
    for groups in damaged_by_directory.values():
        damaged_files = [header.path for group in groups.values() for header in group]
        if unassigned_files := [path for path in damaged_files if path not in assigned_files]:
            cases.append((_get_common_path(unassigned_files), {"image": [str(path) for path in unassigned_files]}))

    # Studies that share a directory are identified by their first file instead.
    case_counts = Counter(path for path, _ in cases)
    for path, case in cases:
        yield (
            path,
            case | ({"input": min(case["image"] + case.get("unselected_files", []))} if case_counts[path] > 1 else {}),
        )


def _build_case(study: list[Series], series_number: int | None) -> tuple[Path, dict[str, Any]]:
    all_files = dict.fromkeys(path for series in study for path in series.paths + series.damaged_files)
    try:
        candidates, error_message = rank_series(_merge_single_slice_series(study), series_number), ""
    except InputError as error:
        candidates, error_message = [{"image": [], "notes": []}], str(error)
    selected_files = candidates[0]["image"]
    optional_fields = {
        "notes": candidates[0]["notes"],
        "error": error_message,
        "candidates": candidates if len(candidates) > 1 else None,
        "unselected_files": sorted(set(map(str, all_files)).difference(selected_files)),
    }
    case = {"image": selected_files} | {key: value for key, value in optional_fields.items() if value}
    return _get_common_path(list(all_files)), case


def _merge_single_slice_series(study: list[Series]) -> list[Series]:
    """Merge the slices to which an anonymizer gave a series UID each, so that `read_dicom` reports that cause."""
    single_slice_series = [series for series in study if len(series.slices) == 1]
    for indices in _find_slice_groups([series.header for series in single_slice_series]):
        merged_series, *other_series = (single_slice_series[index] for index in indices)
        for series in other_series:
            merged_series.add_image(series.header)
        merged_parts = set(other_series)
        study = [series for series in study if series not in merged_parts]
    return study


def _merge_single_slice_studies(headers_by_study: dict[StudyKey, list[Header]]) -> None:
    """Merge, in place, the slices of one directory to which an anonymizer gave a study UID each."""
    single_headers = [headers[0] for headers in headers_by_study.values() if len(headers) == 1]
    for first_index, *other_indices in _find_slice_groups(single_headers):
        for index in other_indices:
            headers_by_study[single_headers[first_index].study_key] += headers_by_study.pop(
                single_headers[index].study_key
            )


def _find_slice_groups(headers: list[Header]) -> list[list[int]]:
    """Return the indices of each group of at least `MIN_SLICES` CT slices with the same plane, size and spacing."""
    groups = defaultdict(list)
    for index, header in enumerate(headers):
        if header.modality == "CT" and len(header.frames) == 1 and (plane := get_image_plane(header)) is not None:
            groups[plane, header.size, *header.frames[0].spacing_mm].append(index)
    return [indices for indices in groups.values() if len(indices) >= MIN_SLICES]


@suppress_pydicom_warnings()
def _group_files(files: Iterable[Path]) -> tuple[list[Study], dict[Path, DamagedGroups]]:
    """Read every header. Returns the studies of the intact images, and the damaged files by directory."""
    studies: list[Study] = []
    latest_studies: dict[StudyKey, Study] = {}
    name_patterns: dict[Path, set[str]] = {}  # file name patterns of the intact images, by directory
    damaged_headers, unrecognized_files = [], []
    for directory, paths in groupby(files, lambda path: path.parent):
        headers_by_study: dict[StudyKey, list[Header]] = defaultdict(list)
        for path in paths:
            if (header := read_header(path)) is None:
                unrecognized_files.append(path)
            elif header.error:
                damaged_headers.append(header)
            else:
                headers_by_study[header.study_key].append(header)
                name_patterns.setdefault(directory, set()).add(_get_name_pattern(path))
        _merge_single_slice_studies(headers_by_study)
        for key, headers in headers_by_study.items():
            if key not in latest_studies or latest_studies[key].is_duplicated_by(
                _add_to_series({}, headers), directory
            ):
                latest_studies[key] = Study(key)
                studies.append(latest_studies[key])
            latest_studies[key].add_images(headers)

    # An interrupted copy leaves slices without a DICOM preamble, which can be recognized only by their file names.
    sibling_patterns = {
        (directory.parent, pattern) for directory, patterns in name_patterns.items() for pattern in patterns
    }
    for path in unrecognized_files:
        directory, pattern = path.parent, _get_name_pattern(path)
        if directory in name_patterns:
            has_slice_name = pattern in name_patterns[directory]
        else:
            has_slice_name = (directory.parent, pattern) in sibling_patterns
        if has_slice_name and _is_blank_file(path):
            damaged_headers.append(Header(path, DAMAGED_MESSAGE))

    damaged_by_directory: dict[Path, DamagedGroups] = defaultdict(dict)
    for header in damaged_headers:
        group_key = header.study_key, header.series_uid, _get_name_pattern(header.path)
        damaged_by_directory[header.path.parent].setdefault(group_key, []).append(header)
    return studies, damaged_by_directory


def _is_blank_file(path: Path) -> bool:
    """Return whether the file is unreadable, or its first `PREAMBLE_BYTES` bytes are incomplete or all zero."""
    try:
        with path.open("rb") as file:
            preamble = file.read(PREAMBLE_BYTES)
    except OSError:
        return True
    return len(preamble) < PREAMBLE_BYTES or not any(preamble)


def _add_to_series(series: dict[SeriesKey, Series], headers: list[Header]) -> dict[SeriesKey, Series]:
    for header in headers:
        series.setdefault((header.series_uid, get_image_plane(header)), Series(header)).add_image(header)
    return series


def _collect_name_patterns(series: Series) -> set[tuple[Path, str]]:
    return {
        (directory, _get_name_pattern(Path(name))) for directory, names in series.file_names.items() for name in names
    }


def _get_name_pattern(path: Path) -> str:
    """Replace the numbers, UIDs and hashes in a file name with `#`, so that `IM9.dcm` matches `IM10.dcm`."""
    return re.sub(r"[0-9a-f-]{16,}|[0-9][0-9.]*", "#", path.name.lower())


def _get_common_path(paths: list[Path]) -> Path:
    return Path(os.path.commonpath(paths))
