"""Extract a zip archive into a temporary directory, within limits on its size and its number of entries."""

import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import InputError
from . import formats
from .dicom.header import PREAMBLE_BYTES, Header, may_be_dicom, read_header

MAX_ENTRIES = 50_000
MAX_EXTRACTED_BYTES = 8 * 2**30
# CT compresses by a factor of 2 to 10. An archive that extracts to less than `RATIO_CHECK_BYTES` is harmless.
MAX_COMPRESSION_RATIO, RATIO_CHECK_BYTES = 100, 2**28
MAX_ENTRY_DEPTH = 32
ENCRYPTED_FLAG = 0x1


def may_contain_scan(path: Path) -> bool:
    """Return False if a zip archive is readable and has no volume or DICOM file. Nothing is extracted."""
    try:
        with _open_archive(path) as (archive, entries):
            for entry, relative_path in entries:
                with archive.open(entry) as file:
                    if formats.is_scan_file(relative_path) or may_be_dicom(relative_path, file.read(PREAMBLE_BYTES)):
                        return True
    except InputError:  # `extract_archive` reports the cause
        return True
    return False


def read_first_header(path: Path) -> Header | None:
    """Return the header of the first intact DICOM image in a zip archive, or None if it has none or is unreadable."""
    with suppress(InputError), tempfile.TemporaryDirectory() as directory, _open_archive(path) as (archive, entries):
        for entry, relative_path in entries:
            if not formats.is_scan_file(relative_path):
                _extract_entry(archive, entry, file_path := Path(directory, relative_path.name))
                if (header := read_header(file_path)) and not header.error:
                    return header
                file_path.unlink()
    return None


@contextmanager
def extract_archive(path: Path) -> Iterator[Path]:
    """Yield a temporary directory with the files of a zip archive, except hidden files and nested archives.

    An `InputError` from the block names `path` instead of that directory.

    Raises:
        InputError: The archive is damaged or encrypted, exceeds a limit, or cannot be written to the directory.
    """
    with tempfile.TemporaryDirectory(prefix="airway-ct-") as directory:
        with _open_archive(path) as (archive, entries):
            for index, (entry, relative_path) in enumerate(entries):
                file_path = directory / relative_path
                if file_path.exists():  # an archive may repeat a name, or differ from the file system in case folding
                    file_path = file_path.with_name(f"{index}-{file_path.name}")
                _extract_entry(archive, entry, file_path)
        try:
            yield Path(directory)
        except InputError as error:
            raise type(error)(str(error).replace(directory, str(path))) from error.__cause__


@contextmanager
def _open_archive(path: Path) -> Iterator[tuple[zipfile.ZipFile, list[tuple[zipfile.ZipInfo, Path]]]]:
    """Yield the archive and the entries to extract, each with its relative path. Any failure is an `InputError`."""
    try:
        with zipfile.ZipFile(path) as archive:
            _check_limits(archive.infolist(), path)
            entries = [(entry, _get_relative_path(entry, path)) for entry in archive.infolist()]
            yield archive, [(entry, name) for entry, name in entries if _is_input_file(entry, name)]
    except InputError:
        raise
    except NotImplementedError as error:
        raise InputError(f"{path}: uses an unsupported compression, such as Deflate64; extract it first") from error
    except Exception as error:  # each decompressor has its own exception type
        reason = getattr(error, "strerror", None)
        cause = f"cannot be extracted ({reason})" if reason else "is truncated or damaged, or is not a zip archive"
        raise InputError(f"{path}: {cause}") from error


def _extract_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, file_path: Path) -> None:
    file_path.parent.mkdir(parents=True, exist_ok=True)
    with archive.open(entry) as source, file_path.open("xb") as target:
        shutil.copyfileobj(source, target)  # `source` ends at the size that the entry declares


def _check_limits(entries: list[zipfile.ZipInfo], path: Path) -> None:
    if len(entries) > MAX_ENTRIES:
        raise InputError(f"{path}: has {len(entries):,} entries; the limit for an archive is {MAX_ENTRIES:,}")
    total_bytes = sum(entry.file_size for entry in entries)
    if total_bytes > min(MAX_EXTRACTED_BYTES, max(RATIO_CHECK_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size)):
        raise InputError(
            f"{path}: is too large when extracted ({total_bytes / 2**30:.3g} GiB); the limit is "
            f"{MAX_EXTRACTED_BYTES / 2**30:g} GiB, and {MAX_COMPRESSION_RATIO} times the archive's size"
        )
    if any(entry.flag_bits & ENCRYPTED_FLAG for entry in entries):
        raise InputError(f"{path}: is encrypted; extract it with its password first")


def _get_relative_path(entry: zipfile.ZipInfo, path: Path) -> Path:
    """Return the entry's path without any root, drive or parent reference, so that it cannot leave a directory."""
    parts = [part.replace(":", "_") for part in re.split(r"[/\\]", entry.filename) if part.strip(". ")]
    if len(parts) > MAX_ENTRY_DEPTH:
        raise InputError(f"{path}: has an entry nested {len(parts)} levels deep; the limit is {MAX_ENTRY_DEPTH}")
    return Path(*parts)


def _is_input_file(entry: zipfile.ZipInfo, relative_path: Path) -> bool:
    is_directory = entry.filename.endswith(("/", "\\")) or not relative_path.parts
    is_hidden = any(part.startswith(".") for part in relative_path.parts)
    return not is_directory and not is_hidden and not formats.has_extension(relative_path, formats.ZIP)
