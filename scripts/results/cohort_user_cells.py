"""The columns and rows that a user added to the cohort tables. Their cells are copied verbatim."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..io.tables import iterate_raw_rows, read_header, unescape_cell

Cells = dict[str, str]


def is_cohort_table(path: Path, columns: Sequence[str]) -> bool:
    """Return whether the file has `case` and most of the other `columns`, rather than being a user's own.

    That includes a table that a spreadsheet saved with semicolons or tabs.
    """
    header = set(re.findall(r"[\w+]+", ",".join(read_header(path))))
    return "case" in header and 2 * len(header.intersection(columns)) > len(columns)


def get_branch_key(case_name: str, id: object, length_mm: object) -> tuple[object, ...]:
    """Return a key that identifies a branch. The length tells it from the branch of that id in another tracing."""
    return tuple(_normalize_cell(str(cell)) for cell in (case_name, id, length_mm))


def read_branch_cells(path: Path, columns: Sequence[str]) -> tuple[list[str], dict[tuple[object, ...], Cells]]:
    """Return the columns of a branch table that are not in `columns`, and their cells by `get_branch_key`."""
    user_columns, cells_by_key = _list_user_columns(path, columns), {}
    for row, cells in _iterate_user_cells(path, columns) if user_columns else ():
        if cells:
            cells_by_key[get_branch_key(unescape_cell(row["case"]), row.get("id"), row.get("length_mm"))] = cells
    return user_columns, cells_by_key


def iterate_annotated_branches(path: Path, columns: Sequence[str], case_names: Iterable[str]) -> Iterator[Cells]:
    """Yield the key columns and the user's cells of each row of `case_names` that has cells outside `columns`."""
    names = set(map(_normalize_cell, case_names))
    for row, cells in _iterate_user_cells(path, columns) if names else ():
        if cells and _normalize_cell(unescape_cell(row["case"])) in names:
            yield {column: row.get(column, "") for column in ("case", "id", "length_mm")} | cells


def read_case_cells(
    path: Path, columns: Sequence[str], rows: Sequence[Mapping[str, Any]]
) -> tuple[list[str], dict[str, Cells], list[Cells]]:
    """Return the columns of a case table that are not in `columns`, their cells by case, and the remaining rows.

    A name that a spreadsheet has changed, such as `0042` to `42`, is matched to one of `rows` by its `input`. The
    remaining rows match no case; they keep only their `case`, their `input` and the user's cells.
    """
    names = {(_normalize_cell(row["case"]), row["input"]): row["case"] for row in rows}
    unmatched_names = {row["case"] for row in rows}
    user_columns, cells_by_case, other_rows = _list_user_columns(path, columns), {}, []
    for row, cells in _iterate_user_cells(path, columns):
        name = unescape_cell(row["case"])
        name = names.get((_normalize_cell(name), unescape_cell(row.get("input", ""))), name)
        user_columns += [column for column in cells if column not in user_columns]  # these have no header
        if name in unmatched_names:
            unmatched_names.remove(name)
            cells_by_case[name] = cells
        elif cells:
            other_rows.append({"case": row["case"], "input": row.get("input", "")} | cells)
    return user_columns, cells_by_case, other_rows


def _list_user_columns(path: Path, columns: Sequence[str]) -> list[str]:
    return [column for column in dict.fromkeys(read_header(path)) if column and column not in columns]


def _iterate_user_cells(path: Path, columns: Sequence[str]) -> Iterator[tuple[Cells, Cells]]:
    """Yield each row, and its non-empty cells outside `columns`."""
    own_columns = set(columns)
    for row in iterate_raw_rows(path) if path.exists() else ():
        yield row, {column: cell for column, cell in row.items() if cell and column not in own_columns}


def _normalize_cell(cell: str) -> object:
    with suppress(ValueError):
        return repr(float(cell))
    return cell
