"""`cohort.csv`, `cohort_branches.csv` and `index.html`, which are derived from all results in an output directory."""

import csv
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from .. import __version__
from ..constants import COHORT_BRANCHES_FILE, COHORT_FILE, COHORT_FILES, INDEX_FILE, RECORD_FILE, REPORT_FILE, TREE_FILE
from ..errors import InputError, report_write_errors
from ..export.cohort.page import SIGNATURE, IndexEntry, write_index
from ..export.cohort.thumbnail import draw_thumbnail
from ..io.digest import hash_file
from ..io.documents import read_document
from ..io.tables import create_table, escape_cell, format_line, read_header
from ..measurements.case_columns import BRANCH_COLUMNS
from ..utils.files import atomic_write
from .case_directory import ARCHIVE_DIRECTORY, SavedResult
from .cohort_cases import (
    COHORT_COLUMNS,
    MEASURED_FILES,
    create_cohort_row,
    has_current_result,
    list_cohort_cases,
    read_measured_result,
)
from .cohort_user_cells import (
    get_branch_key,
    is_cohort_table,
    iterate_annotated_branches,
    read_branch_cells,
    read_case_cells,
)
from .summary import PENDING, Row

CACHE_DIRECTORY = ".cohort"  # each case's formatted rows and thumbnail, and the digest of each table as written
TABLE_COLUMNS = {COHORT_FILE: COHORT_COLUMNS, COHORT_BRANCHES_FILE: ("case", *BRANCH_COLUMNS)}


class CohortTables:
    """The tables and the index of `output_dir`. Processes may update them concurrently."""

    def __init__(self, output_dir: Path) -> None:
        self.output_dir, self.cache_dir = output_dir, output_dir / CACHE_DIRECTORY

    def has_files(self) -> bool:
        """Return whether an earlier run wrote tables, which every later one must keep up to date."""
        return self.cache_dir.is_dir() or _is_generated(self.output_dir / COHORT_FILE)

    def list_user_files(self) -> list[Path]:
        """Return a user's own files that have the name of a table or of the index. Updates skip them."""
        paths = (self.output_dir / name for name in COHORT_FILES)
        return [path for path in paths if os.path.lexists(path) and not _is_generated(path)]

    def update_files(self) -> list[str]:
        """Rewrite the three files, holding one case's branches in memory at a time. Returns a message for each failure.

        A file that a user edited is archived first.
        """
        try:
            with report_write_errors(self.cache_dir), FileLock(self.cache_dir / "lock"):
                cases = list_cohort_cases(self.output_dir)
                entries = [_create_index_entry(case, self._load_result(case["case"])) for case in cases]
                self._prune_cache(cases)
                writers = {
                    COHORT_FILE: partial(self._write_cases, [entry.row for entry in entries]),
                    COHORT_BRANCHES_FILE: partial(self._write_branches, cases),
                    INDEX_FILE: partial(write_index, entries, list(TABLE_COLUMNS)),
                }
                for path in self.list_user_files():
                    del writers[path.name]
                return [message for name, write in writers.items() if (message := self._replace_file(name, write))]
        except (InputError, OSError) as error:
            return [str(error)]

    def _replace_file(self, name: str, write: Callable[[Path], None]) -> str | None:
        path, digest_path = self.output_dir / name, self.cache_dir / f"{name}.sha256"
        try:
            is_edited = os.path.lexists(path) and not (digest_path.exists() and _has_digest(path, digest_path))
            if is_edited and name in TABLE_COLUMNS and "case" not in read_header(path):
                return f"{path}: was not updated, because it was not saved with commas; save it so, or move it"
            with atomic_write(path) as temporary_path:
                write(temporary_path)
                digest = hash_file(temporary_path)
                if is_edited and digest != hash_file(path):
                    self._archive_file(path)
            digest_path.write_text(digest)
        except (OSError, csv.Error) as error:
            return f"{path}: cannot be updated ({getattr(error, 'strerror', error)})"
        return None

    def _archive_file(self, path: Path) -> None:
        (directory := self.output_dir / ARCHIVE_DIRECTORY).mkdir(exist_ok=True)
        copies = (directory / f"{path.name}.{number}" for number in itertools.count(1))
        with atomic_write(next(copy for copy in copies if not copy.exists())) as temporary_path:
            shutil.copyfile(path, temporary_path)

    def _write_cases(self, rows: Sequence[Any], path: Path) -> None:
        user_columns, cells_by_case, other_rows = read_case_cells(self.output_dir / COHORT_FILE, COHORT_COLUMNS, rows)
        columns = [*COHORT_COLUMNS, *user_columns]
        own_rows = (
            {key: escape_cell(cell) for key, cell in row.items()} | cells_by_case.get(row["case"], {}) for row in rows
        )
        with create_table(path) as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(itertools.chain(own_rows, other_rows))

    def _write_branches(self, cases: Sequence[Row], path: Path) -> None:
        columns, current_path = TABLE_COLUMNS[COHORT_BRANCHES_FILE], self.output_dir / COHORT_BRANCHES_FILE
        user_columns, cells_by_key = read_branch_cells(current_path, columns)
        pending_names = {case["case"] for case in cases if user_columns and case["status"] == PENDING}
        with create_table(path) as file:
            file.write(format_line([*columns, *user_columns]) + "\r\n")
            for name, id, length_mm, line in self._iterate_branches(cases):
                if user_columns:
                    pending_names.discard(name)
                    cells = cells_by_key.get(get_branch_key(name, id, length_mm), {})
                    line += format_line(["", *map(cells.get, user_columns)])
                file.write(line + "\r\n")
            # A case has no branches while a worker recomputes it, so its user's cells are kept for a later update.
            for cells in iterate_annotated_branches(current_path, columns, pending_names):
                file.write(format_line(map(cells.get, [*columns, *user_columns])) + "\r\n")

    def _iterate_branches(self, cases: Sequence[Row]) -> Iterator[tuple[str, int, float, str]]:
        for case in cases:
            if has_current_result(case, result := self._load_result(case["case"])):
                yield from zip(itertools.repeat(case["case"]), itertools.count(), result["lengths_mm"], result["lines"])

    def _load_result(self, name: str) -> dict[str, Any]:
        """Return `read_measured_result` with a `thumbnail`, and `lines` of CSV and `lengths_mm` for its `branches`."""
        saved, cache_path = SavedResult(self.output_dir / name), self._get_cache_path(name)
        stats = [_get_file_stat(saved.path / file) for file in (RECORD_FILE, REPORT_FILE, *MEASURED_FILES)]
        signature = str([__version__, BRANCH_COLUMNS, stats])
        with suppress(OSError, ValueError):
            if (result := json.loads(cache_path.read_bytes()))["signature"] == signature:
                return result
        result = read_measured_result(saved) | {"signature": signature, "thumbnail": ""}
        branches = result.pop("branches")
        result["lengths_mm"] = [branch["length_mm"] for branch in branches]
        result["lines"] = [format_line([escape_cell(name), *map(branch.get, BRANCH_COLUMNS)]) for branch in branches]
        if saved.is_unchanged(TREE_FILE):
            with suppress(OSError):  # another process has just archived the result
                result["thumbnail"] = draw_thumbnail(read_document(saved.path / TREE_FILE)["branches"])
        cache_path.write_text(json.dumps(result))  # a truncated entry fails to parse, and is rebuilt
        return result

    def _get_cache_path(self, name: str) -> Path:
        return self.cache_dir / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.json"

    def _prune_cache(self, cases: Sequence[Row]) -> None:
        for path in set(self.cache_dir.glob("*.json")) - {self._get_cache_path(case["case"]) for case in cases}:
            path.unlink()


def _create_index_entry(case: Row, result: dict[str, Any]) -> IndexEntry:
    row, causes = create_cohort_row(case, result), [case["cause"]] if case.get("cause") else []
    if not has_current_result(case, result):
        return IndexEntry(row, causes or ["It has no result."], "", [])
    messages = [caution["message"][:1].upper() + caution["message"][1:] for caution in result["cautions"]]
    return IndexEntry(row, causes + messages, result["thumbnail"], result["file_names"])


def _is_generated(path: Path) -> bool:
    """Return whether the file is one of ours, possibly edited."""
    with suppress(OSError, csv.Error):  # a user's own file may be unreadable
        if path.name in TABLE_COLUMNS:
            return is_cohort_table(path, TABLE_COLUMNS[path.name])
        with path.open("rb") as file:
            return SIGNATURE in file.read(1000)
    return False


def _has_digest(path: Path, digest_path: Path) -> bool:
    return hash_file(path) == digest_path.read_text()


def _get_file_stat(path: Path) -> tuple[int, ...]:
    with suppress(OSError):
        stat = path.stat()
        return stat.st_size, stat.st_mtime_ns
    return ()
