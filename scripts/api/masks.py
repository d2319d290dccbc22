"""API functions that start from a mask or a tree."""

import os
from pathlib import Path
from typing import Any

from ..constants import MASK_FILE
from ..context import RunContext
from ..errors import InputError, check_hu_offset
from ..io.documents import read_document
from ..io.gap_comments import read_gap_comments
from ..io.images import convert_to_mask
from ..io.masks import reorient_to_grid
from ..io.oriented_scan import load_scan, orient_scan
from ..planning import Planner
from ..results.findings import Findings
from ..results.saved_masks import find_saved_result, read_mask_and_findings, read_trees_beside_mask
from ..results.saved_planning import read_planner_options, read_tree_mask, restore_saved_ct
from ..transforms.roadmap import create_mask_entries
from ..tree.document import parse_tree_document
from ..tree.tree import Tree
from .inputs import Image, PathLike, Targets, create_case, load_config
from .result import Result, warn_about_cautions


def roadmap(
    mask: Image,
    targets: Targets | None = None,
    *,
    ct: Image | None = None,
    coordinates: str | None = None,
    scope_mm: float | None = None,
    catheter_mm: float | None = None,
    hu_offset: float = 0,
) -> Result:
    """Return the tree of any tool's airway mask, and the routes to `targets`.

    `mask` is a file, a nibabel NIfTI image, an `itk.Image` or a `MetaTensor` that holds 0 and one other value.
    `ct` is its scan, on the same grid, which the mask's patency is checked against.
    `Segmenter.segment` documents the forms of a scan and the other parameters.
    """
    case = create_case(mask, targets, coordinates, scope_mm=scope_mm, catheter_mm=catheter_mm)
    if isinstance(mask, str | os.PathLike):
        airway_mask, notes, findings = read_mask_and_findings(Path(mask))
        case |= {"saved_trees": read_trees_beside_mask(Path(mask))} | _read_saved_options(Path(mask))
    else:
        findings = Findings(bridged_gaps=read_gap_comments(getattr(mask, "header", None)))
        airway_mask, notes = convert_to_mask(mask), []
    if ct is not None:
        check_hu_offset(hu_offset)
        scan = load_scan(ct, hu_offset)
        case["scan"], notes = orient_scan(scan), [*notes, *scan.notes]
        reorient_to_grid(airway_mask, scan.affine, scan.hu.shape, "mask")
    case |= create_mask_entries(airway_mask, notes, findings)
    parser = load_config("roadmap")
    data = parser.get_parsed_content("cautions")(parser.get_parsed_content("roadmap")(case))
    warn_about_cautions(data)
    return Result(data)


def plan(
    tree: Tree | PathLike,
    targets: Targets,
    *,
    coordinates: str | None = None,
    scope_mm: float | None = None,
    catheter_mm: float | None = None,
) -> dict[str, Any]:
    """Return the content of `routes.json` for `targets` on a `Tree` or a `tree.json`.

    The `tree.json` of a saved result is planned on that result's CT, as the roadmap command does.
    """
    case = create_case(tree, targets, coordinates, scope_mm=scope_mm, catheter_mm=catheter_mm)
    if not isinstance(tree, Tree):
        case |= _read_saved_options(Path(tree))
        saved, tree = find_saved_result(Path(tree)), read_tree(tree)
        if saved and saved.is_unchanged(MASK_FILE):
            case |= restore_saved_ct(saved, tree, case.get("targets", ()), read_tree_mask(saved, tree))
    transform = load_config("roadmap").get_parsed_content("roadmap")
    if (routes := transform.plan_routes(case, tree)) is None:
        raise InputError(f"targets: {targets!r} contains no target for case {case['case']!r}")
    return routes


def read_tree(path: PathLike) -> Tree:
    """Return the tree in a `tree.json` of this or any earlier release."""
    return parse_tree_document(read_document(Path(path)), path)


def _read_saved_options(path: Path) -> dict[str, Any]:
    """Return the "planner_options" of the saved result that contains `path`, if there is one."""
    saved = find_saved_result(path)
    return {"planner_options": read_planner_options(saved, Planner(), RunContext({}))} if saved else {}
