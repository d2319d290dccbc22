"""The targets, planner options and CT of a saved result, which apply until a later run gives others."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from ..constants import MASK_FILE, ROUTES_FILE
from ..context import RunContext
from ..errors import InputError
from ..io.documents import read_document
from ..io.masks import Mask, pad_to_grid, read_mask
from ..migrations import migrate_config
from ..planning import INSTRUMENT_IDS, Planner, Target
from ..segmentation.lung_segmentation import Lungs
from ..tree.document import hash_tree_geometry
from ..tree.tree import Tree
from .case_directory import SavedResult
from .saved_scans import read_saved_scan


def restore_saved_targets(case: dict[str, Any], saved: SavedResult) -> dict[str, Any]:
    """Return `case` with the targets of its saved result, unless it has targets of its own."""
    stored_targets = (saved.read_record().get("planned_with") or {}).get("targets")
    return {"targets": list(map(Target.from_dict, stored_targets))} | case if stored_targets else case


def restore_saved_ct(
    saved: SavedResult, tree: Tree, targets: Sequence[Target], mask: Mask, ct: str | None = None
) -> dict[str, Any]:
    """Return the entries with which `plan_routes` plans on the CT of `saved`, whose mask is `mask`.

    That is its "lungs" if the scan is at the recorded path or under `ct`, and otherwise the "saved_plans" that were
    made on it for any of `targets`. There are none if `tree` does not have the saved centerlines.
    """
    if saved.read_record().get("tree", {}).get("shape_sha256") != hash_tree_geometry(tree):
        return {}
    with suppress(InputError):  # the plan's `used_ct` reports that the scan is missing
        return {"lungs": Lungs(read_saved_scan(saved, mask, ct), mask)}
    if not saved.is_unchanged(ROUTES_FILE):
        return {}
    plans = {plan["name"]: plan for plan in read_document(saved.path / ROUTES_FILE)["targets"] if plan.get("used_ct")}
    # Names are not compared, because an unnamed target's number changes with its position in the list.
    return {
        "saved_plans": {
            target.name: plans[saved_target.name]
            for saved_target in restore_saved_targets({}, saved).get("targets", ())
            for target in targets
            if saved_target.name in plans
            and replace(target, name=saved_target.name).to_dict() == saved_target.to_dict()
        }
    }


def read_tree_mask(saved: SavedResult, tree: Tree) -> Mask:
    """Read the mask that `tree` was traced from, on the tree's grid: a user's own mask may be cropped."""
    return pad_to_grid(read_mask(saved.path / MASK_FILE), tree.grid.affine, tree.grid.shape, MASK_FILE)


def read_planner_options(saved: SavedResult, planner: Planner, context: RunContext) -> dict[str, float]:
    """Return the saved values of the parameters of `planner` that differ from its own, unless the run sets them."""
    settings = (saved.read_record().get("planned_with") or {}).get("settings", {})
    saved_options = _get_numbers({id: settings.get(id) for id in INSTRUMENT_IDS})
    saved_options |= _get_numbers(migrate_config(settings.get("planner")))
    given_names = set(_get_numbers(context.config.get("planner")))
    given_names |= {id for id in INSTRUMENT_IDS if id in context.given_ids}
    return {
        field.name: saved_options[field.name]
        for field in fields(planner)
        if field.name in saved_options.keys() - given_names
        and getattr(planner, field.name) == field.default != saved_options[field.name]
    }


def _get_numbers(block: object) -> dict[str, float]:
    """Return the entries of a config block that are numbers, rather than references or expressions."""
    items = block.items() if isinstance(block, dict) else ()
    return {name: value for name, value in items if isinstance(value, int | float)}
