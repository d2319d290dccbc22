"""The tree as `tree.json` and `branches.csv`."""

from pathlib import Path

from ..constants import BRANCHES_FILE, TREE_FILE
from ..io.documents import write_document
from ..io.tables import write_table
from ..tree.document import tree_document
from ..tree.tree import Tree

NARROWEST_POINT_COLUMNS = ("narrowest_l_mm", "narrowest_p_mm", "narrowest_s_mm")


def write_tree(tree: Tree, output_directory: Path) -> None:
    """Write `tree.json`, and `branches.csv` with one row of measurements per branch."""
    write_document(tree_document(tree), output_directory / TREE_FILE)
    rows = list(map(dict, tree.branch_summaries))
    for row in rows:
        row.update(zip(NARROWEST_POINT_COLUMNS, row.pop("narrowest_point") or [None] * 3, strict=True))
    write_table(output_directory / BRANCHES_FILE, list(rows[0]), rows)
