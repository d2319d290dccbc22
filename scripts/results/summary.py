"""`summary.csv`: one row for each input of every run into an output directory."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ..errors import InputError, report_write_errors
from ..io.tables import read_table, write_table

SUMMARY_FILE = "summary.csv"
NAMES_FILE = ".summary.names"  # a copy of the `case` and `input` columns that no spreadsheet program rewrites
COLUMNS = ("case", "status", "cause", "cautions", "seconds", "kept", "input")
SEGMENTED, REFUSED, FAILED, PENDING, SUPERSEDED = "segmented", "refused", "failed", "pending", "superseded"
SAVES_PER_TABLE = 20  # each save rewrites every row, so saving after each case would take quadratic time
Row = dict[str, str]


def create_summary_row(case_name: str, status: str, **cells: str) -> Row:
    """Return a row with every one of `COLUMNS`; columns missing from `cells` are empty."""
    return dict.fromkeys(COLUMNS, "") | {"case": case_name, "status": status, **cells}


def read_summary_rows(path: Path) -> list[Row]:
    """Return a summary's rows, restoring case names that a spreadsheet has changed, such as `0042` to `42`."""
    try:
        rows = read_table(path)
        written_names = _read_written_names(path)
    except csv.Error as error:
        raise InputError(f"{path}: is damaged ({error})") from error
    if rows and "case" not in rows[0] and {"case", "status", "cause"} <= set(re.split(r'[;\t"]', ";".join(rows[0]))):
        raise InputError(f"{path}: was saved with semicolons or tabs between its cells; save it with commas")
    present_names = {(row.get("case"), row.get("input")) for row in rows}
    missing_names: dict[str, list[str]] = {}
    for case_name, source in sorted(written_names - present_names):
        missing_names.setdefault(source, []).append(case_name)
    for row in rows:
        if (row.get("case"), row.get("input")) not in written_names and (
            names := missing_names.get(row.get("input", ""))
        ):
            row["case"] = names.pop(0)
    return rows


def _read_written_names(path: Path) -> set[tuple[str, str]]:
    names_path = path.with_name(NAMES_FILE)
    return {(row["case"], row["input"]) for row in read_table(names_path)} if names_path.exists() else set()


class Summary:
    """The summary of `output_dir`. Processes may add rows concurrently. Columns and rows that a user added are kept."""

    def __init__(self, output_dir: Path) -> None:
        self.path = output_dir / SUMMARY_FILE
        self.unsaved_rows: list[Row] = []
        self.row_count = 0

    @contextmanager
    def edit_rows(self) -> Iterator[dict[str, Row]]:
        """Yield the rows by case name under a file lock, and save them when the block ends."""
        with report_write_errors(self.path), FileLock(self.path.with_name(f".{SUMMARY_FILE}.lock")):
            rows, user_rows = self._read_rows()
            yield rows
            table = [rows[case_name] for case_name in sorted(rows)]
            columns = dict.fromkeys([*COLUMNS, *(column for row in table + user_rows for column in row)])
            write_table(self.path, list(columns), table + user_rows)
            if _read_written_names(self.path) != {(row["case"], row.get("input", "")) for row in table}:
                write_table(self.path.with_name(NAMES_FILE), ("case", "input"), table)
        self.row_count = len(rows)

    def add_row(self, row: Row) -> None:
        """Buffer a row, and save the buffer if it is large enough."""
        self.unsaved_rows.append(row)
        if len(self.unsaved_rows) * SAVES_PER_TABLE >= self.row_count:
            with suppress(OSError):  # the disk is full or the file is open elsewhere; the final save reports that
                self.save_rows()

    def save_rows(self) -> None:
        """Write the buffered rows."""
        if self.unsaved_rows:
            with self.edit_rows() as rows:
                for row in self.unsaved_rows:
                    rows.setdefault(row["case"], {}).update(row)
            self.unsaved_rows = []

    def _read_rows(self) -> tuple[dict[str, Row], list[Row]]:
        """Return the rows by case name, and the user's rows whose case name is empty or a duplicate."""
        table = read_summary_rows(self.path) if self.path.exists() else []
        if table and not {"case", "status"} <= table[0].keys():
            raise InputError(f"{self.path}: is not a summary of airway results; move it, or use another output_dir")
        rows = {row["case"]: row for row in reversed(table) if row["case"]}
        return rows, [row for row in table if rows.get(row["case"]) is not row and any(row.values())]
