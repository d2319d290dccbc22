"""Case discovery: find the volume files and DICOM studies under a path."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from ..constants import RECORD_FILE, RESULT_FILES
from ..errors import InputError
from . import formats
from .archives import may_contain_scan
from .case_names import assign_case_names
from .dicom.studies import find_studies

logger = logging.getLogger("airway")
PROGRESS_DELAY_SECONDS = 2
MAX_LISTED_ARCHIVES = 5
MAX_DEPTH = 64  # levels of subdirectories
T = TypeVar("T")


def find_cases(path: str | Path, *, series: int | None = None) -> list[dict[str, Any]]:
    """Return the result of `find_scans` with unique case names, sorted by name. A too deep directory raises."""
    return assign_case_names(find_scans(path, series=series, is_batch=False))


def find_label_files(directory: Path) -> dict[str, str]:
    """Return the volume files under `directory` by case name, including segmentations, which `find_scans` skips.

    Raises:
        InputError: There is no such file, a subdirectory is unreadable, or two files have the same case name.
    """
    files: dict[str, str] = {}
    for subdirectory, names in walk_directories(directory):
        if names is None:
            raise InputError(f"{subdirectory}: cannot be read")
        for file in filter(formats.is_scan_file, map(subdirectory.joinpath, names)):
            if (other_file := files.setdefault(_derive_case_name(file, directory), str(file))) != str(file):
                raise InputError(f"{file} and {other_file} are labels of the same case; keep one")
    if not files:
        raise InputError(f"{directory}: no label found (expected NIfTI, NRRD or MetaImage)")
    return files


def find_single_case(path: str | Path, *, series: int | None = None) -> dict[str, Any]:
    """Return the only case under `path`. Raises `InputError` if there are none or several, or `series` is absent."""
    case, *other_cases = find_cases(path, series=series)
    if other_cases:
        raise InputError(f"{path}: contains {1 + len(other_cases)} scans where one was expected")
    if "error" in case:
        raise InputError(case["error"])
    return case


def find_scans(path: str | Path, *, series: int | None = None, is_batch: bool = True) -> list[dict[str, Any]]:
    """List the scans under `path`. A damaged file is listed too, so that `read_scan` reports it.

    Args:
        path: A volume file, a DICOM directory, a zip archive of one scan, or a directory tree of these.
        series: The DICOM series number to select in each study. By default `rank_series` ranks the series.
        is_batch: List a directory below `MAX_DEPTH` as a case with an `"error"`, instead of raising.

    Returns:
        One dictionary per scan, with these keys:

        - `"case"`: its name, which may not be unique.
        - `"input"`: its file or directory.
        - `"image"`: the `source` for `read_scan`, a volume file, a zip archive or the files of one DICOM series.
        - `"notes"` (optional): messages about the series selection.
        - `"error"` (optional): the error message if the study lacks `series`; `"image"` is then empty.
        - `"candidates"` (optional): the result of `rank_series`, if there is a series to fall back to.
        - `"unselected_files"` (optional): the study's files that were not selected.

    Raises:
        InputError: `path` is unreadable or contains no scan.
    """
    if not str(path):
        raise InputError("path is an empty string; expected a scan file or directory")
    root = Path(path).absolute()
    scans: list[tuple[Path, dict[str, Any]]] = []

    def add_refused_directory(directory: Path, error: InputError) -> None:
        scans.append((directory, {"image": [], "error": str(error), "unselected_files": [str(directory)]}))

    try:
        root.stat()
        directory_listings: Iterable[tuple[Path, list[str] | None]] = (
            walk_directories(root, add_refused_directory if is_batch else None)
            if root.is_dir()
            else [(root.parent, [root.name])]
        )
        listings = list(_show_progress(directory_listings, "Listing", " directories"))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error

    other_files_by_directory = []
    for directory, names in listings:
        if names is None:  # a directory that cannot be listed becomes a case, so that `read_scan` reports the error
            scans.append((directory, {"image": str(directory)}))
        other_names = []
        for file in map(directory.joinpath, names or ()):
            if not formats.is_scan_file(file) and not (formats.is_zip_source(file) and may_contain_scan(file)):
                other_names.append(file.name)
            elif file == root or not formats.has_extension(file, formats.SEGMENTATION):
                scans.append((file, {"image": str(file)}))
        other_files_by_directory.append((directory, other_names))

    def iterate_other_files() -> Iterator[Path]:
        return (directory / name for directory, names in other_files_by_directory for name in names)

    if archives := [file for file in iterate_other_files() if formats.is_archive(file)]:
        archive_names = [_get_relative_name(file, root) for file in archives[:MAX_LISTED_ARCHIVES]]
        logger.warning(
            "Only zip archives with a scan are read; extract any others that contain scans. "
            f"Skipped {len(archives)}: {', '.join(archive_names)}" + ", ..." * (len(archives) > MAX_LISTED_ARCHIVES)
        )
    other_file_count = sum(len(names) for _, names in other_files_by_directory)
    scans += find_studies(_show_progress(iterate_other_files(), "Reading headers", " files", other_file_count), series)
    if not scans:
        raise InputError(f"{path}: no scan found (expected DICOM images, NIfTI, NRRD or MetaImage)")
    return [{"case": _derive_case_name(scan_path, root), "input": str(scan_path), **scan} for scan_path, scan in scans]


def check_depth(directory: Path, depth: int) -> None:
    """Raise `InputError` if `directory`, which is `depth` levels below an input directory, is below `MAX_DEPTH`."""
    if depth > MAX_DEPTH:
        raise InputError(f"{directory}: is nested too deep; the depth limit is {MAX_DEPTH} levels of directories")


def walk_directories(
    directory: Path, on_too_deep: Callable[[Path, InputError], None] | None = None, ancestors: tuple[Path, ...] = ()
) -> Iterator[tuple[Path, list[str] | None]]:
    """Walk a directory tree top-down, following symlinks and skipping hidden entries and earlier results.

    Args:
        directory: The root of the walk.
        on_too_deep: Called with each directory below `MAX_DEPTH` and its error. By default the error is raised.
        ancestors: The resolved directories that the recursion has passed through.

    Yields:
        Each directory and its sorted file names, or None instead of the names if a subdirectory cannot be listed.
    """
    try:
        check_depth(directory, len(ancestors))
    except InputError as error:
        if on_too_deep is None:
            raise
        on_too_deep(directory, error)
        return
    resolved_directory = directory.resolve()
    if any(ancestor.is_relative_to(resolved_directory) for ancestor in ancestors):  # a symlink cycle
        return
    try:
        visible_entries = (entry for entry in os.scandir(directory) if entry.name[0] != ".")
        entries = sorted(visible_entries, key=lambda entry: entry.name)
        subdirectories = [entry.name for entry in entries if entry.is_dir()]
        # A broken symlink is included, so that `read_scan` reports the error.
        names = [entry.name for entry in entries if entry.is_file() or not Path(entry).exists()]
    except OSError:
        if not ancestors:
            raise
        yield directory, None
        return
    result_files = set(RESULT_FILES) - {RECORD_FILE} if RECORD_FILE in names else set()
    yield directory, [name for name in names if name not in result_files]
    for name in subdirectories:
        yield from walk_directories(directory / name, on_too_deep, (*ancestors, resolved_directory))


def _show_progress(items: Iterable[T], description: str, unit: str, total: int | None = None) -> Iterable[T]:
    return tqdm(items, description, total, unit=unit, leave=False, delay=PROGRESS_DELAY_SECONDS)


def _get_relative_name(path: Path, root: Path) -> str:
    return (Path(os.path.normpath(root)).name or "scan") if path == root else path.relative_to(root).as_posix()


def _derive_case_name(path: Path, root: Path) -> str:
    name = _get_relative_name(path, root)
    return name if path.is_dir() else formats.strip_extension(name)
