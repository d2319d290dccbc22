"""Planning new routes on a saved tree, without segmenting or tracing again."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ..constants import MASK_FILE, OUTPUT_FILES, REPORT_FILE, ROUTES_FILE, TREE_FILE
from ..errors import InputError
from ..export.report.page import rewrite_report
from ..export.scan_masks import SCAN_MASKS, write_scan_masks
from ..export.tree_files import write_tree
from ..io.digest import hash_scan
from ..io.documents import read_document, write_document
from ..results.case_directory import SavedResult
from ..results.corrected_names import CAUTION_SUBJECT, SavedTree, apply_corrected_names, find_corrected_ids
from ..results.findings import Findings, get_record_notes
from ..results.saved_planning import read_tree_mask, restore_saved_ct
from ..results.saved_scans import read_scan_digest
from ..results.writer import (
    NETWORK_OUTPUTS,
    SCAN_OUTPUTS,
    TREE_WRITERS,
    CaseResult,
    restore_measurements,
    write_tree_outputs,
)
from ..transforms import BuildRoadmapd, SaveImageResultsd
from ..transforms.base import find_lungs
from ..tree.document import hash_tree_geometry, parse_tree_document

# These outputs are made from the plan, or may be measured on another scan, so they are not simply copied.
REWRITTEN_OUTPUTS = {"report", "curves", "lesions", "measurements"}
DIRECTORY_FIELDS = ("mask_is_input", "resolved_edits")  # these describe a directory, so a copy does not inherit them
MEASURED_SCAN_FIELD = "measured_ct_digest"
NO_MASK_NOTE = "The tree came without its mask, so only the tree's own files and the routes are written."


class Replanner:
    """Writes a case's result from a saved result, copying the files that do not depend on the targets.

    Args:
        roadmap: provides the planner and the namer.
        writer: provides the output directory and the outputs.
    """

    def __init__(self, roadmap: BuildRoadmapd, writer: SaveImageResultsd) -> None:
        self.roadmap, self.writer = roadmap, writer.result_writer

    def __call__(self, data: Mapping[str, Any], tree_path: Path, provenance: dict[str, Any]) -> None:
        """Plan the routes to the "targets" in `data` on the tree at `tree_path`.

        `provenance` has the fields of the record that differ from the saved record. Without a "scan" in `data`, the
        routes are planned on the result's own, which is also searched for under any "scan_path". A caller that
        has already planned them on this tree passes them as "routes".

        Raises:
            InputError: if the saved mask and tree no longer correspond.
        """
        tree, saved = parse_tree_document(read_document(tree_path), tree_path), SavedResult(tree_path.parent)
        is_unchanged, scan = cache(saved.is_unchanged), data.get("scan")
        saved_record = saved.read_record() if tree_path.name == TREE_FILE else {}
        has_mask = tree_path.name == TREE_FILE and saved.has_file(MASK_FILE)
        if has_mask and not is_unchanged(MASK_FILE):
            raise InputError(f"{tree_path}: the mask beside it has changed since it was traced; give the mask instead")
        if has_mask and saved_record.get("tree", {}).get("shape_sha256") != hash_tree_geometry(tree):
            raise InputError(f"{tree_path}: differs in more than names from its mask's tree; give the mask instead")
        notes = get_record_notes(saved_record)
        if not has_mask and NO_MASK_NOTE not in notes:
            notes.append(NO_MASK_NOTE)
        findings, is_renamed = Findings.from_record(saved_record), not is_unchanged(TREE_FILE)
        corrected_ids = find_corrected_ids(saved, tree) if saved_record else frozenset()
        findings = replace(findings, corrected_branches=sorted(corrected_ids) or None)
        if other_trees := [other for other in data.get("saved_trees", ()) if other.corrected_ids]:
            tree, findings = apply_corrected_names(tree, findings, [*other_trees, SavedTree(tree, corrected_ids)])
            is_renamed = True
        elif is_renamed:
            findings = findings.replace_cautions(CAUTION_SUBJECT, [])
        load_mask = cache(lambda: read_tree_mask(saved, tree))
        lungs = find_lungs(data, load_mask()) if has_mask and scan else None
        data = {**data, "lungs": lungs}
        if has_mask and data.get("targets") and scan is None:
            data |= restore_saved_ct(saved, tree, data["targets"], load_mask(), data.get("scan_path"))
        routes = data.get("routes") or self.roadmap.plan_routes(data, tree)
        findings = findings.add_tree(tree, self.roadmap.namer.find_cautions(tree))
        saved_record = {field: value for field, value in saved_record.items() if field not in DIRECTORY_FIELDS}
        record = saved_record | findings.to_record(data["case"], notes) | provenance
        if new_scan_digest := _hash_unmeasured_scan(data, saved):
            record[MEASURED_SCAN_FIELD] = new_scan_digest
        outputs = self.writer.outputs.union(data.get("extra_outputs", ()), ("mask", "tree")) if has_mask else set()
        # Editing the tree, for example to correct a name, invalidates the files that were made from it.
        reusable_outputs = outputs & {"mask", *SCAN_OUTPUTS, *NETWORK_OUTPUTS} if is_renamed else outputs

        with self.writer.stage_result(record) as directory:
            for files in (OUTPUT_FILES[name] for name in reusable_outputs - REWRITTEN_OUTPUTS):
                for file in files if all(map(is_unchanged, files)) else ():
                    shutil.copyfile(saved.path / file, directory / file)
            keeps_measurements = "measurements" in outputs and not new_scan_digest
            measurements = (
                restore_measurements(saved, tree if is_renamed else None, directory) if keeps_measurements else None
            )
            # The viewer passes the result's own scan. It changes the report only by adding measurements or slices.
            adds_content = "ct" in data or (scan and "measurements" in outputs and not measurements)
            if "report" in reusable_outputs and is_unchanged(REPORT_FILE) and not adds_content:
                with suppress(InputError):  # its embedded data does not fit, so it is regenerated below
                    rewrite_report(
                        saved.path / REPORT_FILE, record, tree, routes, directory, measurements, check_slices=bool(scan)
                    )
            if not (directory / TREE_FILE).exists():
                write_tree(tree, directory)
            writable_outputs = outputs - SCAN_OUTPUTS if scan is None else outputs
            if missing_outputs := [
                name
                for name in writable_outputs & {*TREE_WRITERS, *SCAN_MASKS}
                if not (directory / OUTPUT_FILES[name][0]).exists()
            ]:
                mask, dicom_files = load_mask(), data.get("dicom_files", ())
                result = CaseResult(
                    record=record,
                    mask=mask,
                    tree=tree,
                    routes=routes,
                    scan=scan,
                    lungs=lungs,
                    dicom_files=dicom_files,
                    measurements=measurements,
                )
                write_scan_masks(lungs, missing_outputs, directory)
                write_tree_outputs(result, missing_outputs, directory)
            if routes:
                write_document(routes, directory / ROUTES_FILE)


def _hash_unmeasured_scan(data: Mapping[str, Any], saved: SavedResult) -> str:
    """Return the digest of the "ct" in `data`; empty if there is none, or the measurements of `saved` are from it."""
    digest = hash_scan(data["ct"]["image"]) if "ct" in data else ""
    measured_digest = saved.read_record().get(MEASURED_SCAN_FIELD) or read_scan_digest(saved)
    return "" if measured_digest.startswith(digest) else digest
