"""Formats the speed benchmark's Markdown tables."""

from dataclasses import dataclass

COLUMNS, TARGET_COLUMNS = ("Work", "Seconds", "Peak GB"), ("Target", "Result")


@dataclass(frozen=True)
class Row:
    """One table row.

    Attributes:
        workload: description of what was measured.
        seconds: wall-clock time.
        peak_gb: peak memory, or None if it was not measured.
        target: description of the target, or "" if there is none.
        value: the formatted value that `target` constrains.
        is_met: whether the target is met.
    """

    workload: str
    seconds: float
    peak_gb: float | None = None
    target: str = ""
    value: str = ""
    is_met: bool = True

    def format_markdown(self, has_targets: bool) -> str:
        """Return the row as Markdown, with the `TARGET_COLUMNS` if `has_targets`."""
        seconds = f"{self.seconds:.{2 if self.seconds < 1 else 1}f}"
        cells = [self.workload, seconds, "" if self.peak_gb is None else f"{self.peak_gb:.2f}"]
        result = f"{self.value}: {'met' if self.is_met else '**missed**'}" if self.target else ""
        return _join_cells(*cells, self.target, result) if has_targets else _join_cells(*cells)


def format_heading(title: str, has_targets: bool) -> str:
    """Return a table's title and header, with the `TARGET_COLUMNS` if `has_targets`."""
    columns = COLUMNS + TARGET_COLUMNS * has_targets
    return f"\n### {title}\n\n{_join_cells(*columns)}\n{'|---' * len(columns)}|"


def _join_cells(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
