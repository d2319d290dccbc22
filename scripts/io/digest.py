"""Content hashes of files and scans."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import formats
from .cases import find_cases
from .itk_volume import find_data_file

MAX_HASHED_BYTES = 2**31


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_scan(source: str | Path | Sequence[str]) -> str:
    """Return a SHA-256 of the files that `read_scan(source)` reads, independent of their names and order.

    Above `MAX_HASHED_BYTES`, the paths, sizes and modification times are hashed instead of the content, so that an
    oversized scan is rejected quickly. Returns an empty string if a file is unreadable.
    """
    try:
        paths = _list_scan_files(source)
        stats = [path.stat() for path in paths]
        if sum(stat.st_size for stat in stats) > MAX_HASHED_BYTES:
            signatures = [f"{path} {stat.st_size} {stat.st_mtime_ns}" for path, stat in zip(paths, stats, strict=True)]
        else:
            signatures = [hash_file(path) for path in paths]
    except (OSError, InputError):  # `read_scan` reports the cause
        return ""
    return hashlib.sha256(ascii(sorted(signatures)).encode()).hexdigest()


def hash_fallbacks(case: dict[str, Any]) -> str:
    """Return the `hash_scan` of all series that a case of `find_scans` can fall back to."""
    return hash_scan([file for candidate in case.get("candidates", [])[1:] for file in candidate["image"]])


def _list_scan_files(source: str | Path | Sequence[str]) -> list[Path]:
    if not isinstance(source, str | Path):
        return [file for path in source for file in _list_scan_files(path)]
    path = Path(source)
    if path.is_dir():
        return [file for case in find_cases(path) for file in _list_scan_files(case["image"])]
    if formats.has_extension(path, formats.NRRD + formats.METAIMAGE):
        return list({path, find_data_file(path)})
    return [path]
