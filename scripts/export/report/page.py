"""Assembly of `report.html` from the template, styles, scripts and payloads.

The mesh and the CT slices form one JSON block with a checksum, the imaging block, which replanning copies from an
earlier report without decoding it. Its start tag, checksum and JSON keys are therefore a stored format: changing them
requires a new `IMAGING_FORMAT_VERSION`.
"""

import hashlib
import html
import json
import zlib
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from ...constants import REPORT_FILE
from ...errors import InputError
from ...tree.tree import Tree
from ...utils.coordinates import round_for_output
from ..case_data import CaseData
from .encoding import encode_base64, measure_json_bytes
from .mesh_payload import build_mesh_payload
from .slice_payload import build_slice_payload, contains_points
from .tree_payload import build_plan_payload, build_tree_payload

IMAGING_FORMAT_VERSION = 1
IMAGING_BLOCK_START, IMAGING_BLOCK_END = b'<script type="application/json" id="heavy" data-check="', b"</script>"

# With 0.7 MB of assets, the notes and the cautions, these limits keep the file under 10 MB.
MAX_CASE_BYTES = 8_000_000  # tree, mesh and slices together; the slices get the remainder
MAX_TREE_BYTES = 2_500_000
BASE_TREE_BYTES, BYTES_PER_BRANCH, BYTES_PER_POINT = 20_000, 400, 8  # a high estimate of the tree's payload
MAX_MESH_BYTES = 3_000_000
MAX_PLAN_BYTES = 800_000
MAX_LIST_ITEMS, MAX_TEXT_CHARACTERS = 40, 500

ASSET_DIRECTORY = Path(__file__).parent
# Concatenated in this order into one JavaScript module, so they share a scope. The last is the entry point.
SCRIPT_NAMES = (
    *("decoding", "dom", "formatting", "geometry", "lesions", "model", "volume", "colors", "camera_path", "rendering"),
    *("ray_casting", "openings", "overlay", "tree_view", "bronchoscopy_view", "playback_controls", "slice_view"),
    *("branch_panel", "measurement_panels", "route_panel", "tracing_sheet", "tables", "main"),
)
UNCHECKED_PATENCY_MESSAGE = (
    "Patency was not checked against the CT: a blocked airway may appear open. Run roadmap on the mask with --ct."
)


def write_report(case_data: CaseData, output_directory: Path) -> None:
    """Write `report.html`. It has no CT slices if `case_data.scan` is None.

    Raises:
        InputError: If the tree exceeds `MAX_TREE_BYTES`.
    """
    tree, gaps = case_data.tree, case_data.record.get("bridged_gaps", ())
    # The imaging is encoded first, because the tree's payload may have to wait for the measurements.
    branch_bytes = sum(BYTES_PER_BRANCH + BYTES_PER_POINT * len(branch.points) for branch in tree.branches)
    reserved_bytes = min(BASE_TREE_BYTES + branch_bytes, MAX_TREE_BYTES)
    imaging_json = _encode_imaging(case_data, MAX_CASE_BYTES - reserved_bytes)
    tree_payload = build_tree_payload(tree, gaps, MAX_TREE_BYTES, case_data.get_measurements())
    if (tree_bytes := measure_json_bytes(tree_payload)) > reserved_bytes:
        imaging_json = _encode_imaging(case_data, MAX_CASE_BYTES - tree_bytes)
    checksum = _compute_checksum(imaging_json, tree)
    _write_page(output_directory, case_data.record, tree_payload, case_data.plan, checksum, imaging_json)


def _encode_imaging(case_data: CaseData, max_bytes: int) -> bytes:
    surface = case_data.surface
    mesh_payload = build_mesh_payload(surface, MAX_MESH_BYTES)
    slice_payload: dict[str, Any]
    if case_data.scan is None:
        slice_payload = {"missing": "This mask came without its CT, so there are no slices to check it on."}
    else:
        points_mm = np.vstack([surface.vertices, _list_target_points(case_data.plan)])
        remaining_bytes = max_bytes - measure_json_bytes(mesh_payload)
        slice_payload = build_slice_payload(case_data.scan, case_data.mask, points_mm, remaining_bytes)
    return json.dumps({"mesh": mesh_payload, "slices": slice_payload}).encode()


def rewrite_report(
    previous_report: Path,
    record: dict,
    tree: Tree,
    plan: dict | None,
    output_directory: Path,
    measurements: dict | None = None,
    *,
    check_slices: bool = False,
) -> None:
    """Write `report.html` for a new plan, reusing the mesh and the CT slices of an earlier report.

    Args:
        previous_report: The path of a report of the same tree.
        record: The content of `airway.json`.
        tree: The airway tree.
        plan: The content of `routes.json`, or None if there are no targets.
        output_directory: The directory to write to.
        measurements: The content of `measurements.json`, or None if the case has none.
        check_slices: Raise `InputError` unless the earlier CT slices contain every target.

    Raises:
        InputError: If `previous_report` is missing or corrupt, or has another tree or format version.
    """
    page = previous_report.read_bytes() if previous_report.is_file() else b""
    block, end_tag, _ = page.partition(IMAGING_BLOCK_START)[2].partition(IMAGING_BLOCK_END)
    checksum, _, imaging_json = block.partition(b'">')
    if not end_tag or checksum != _compute_checksum(imaging_json, tree):
        raise InputError(
            f"{previous_report}: its surface and slices are missing, corrupt, or of another tree or format version; "
            "regenerate the report from the scan or the mask"
        )
    if check_slices and not contains_points(json.loads(imaging_json)["slices"], _list_target_points(plan)):
        raise InputError(f"{previous_report}: its slices do not contain every target")
    tree_payload = build_tree_payload(tree, record.get("bridged_gaps", ()), MAX_TREE_BYTES, measurements)
    _write_page(output_directory, record, tree_payload, plan, checksum, imaging_json)


def _list_target_points(plan: dict | None) -> np.ndarray:
    return np.reshape([target["point"] for target in plan["targets"]] if plan else [], (-1, 3))


def _compute_checksum(imaging_json: bytes, tree: Tree) -> bytes:
    """Return the format version and a CRC-32 of the branch endpoints and the block, which ties the block to `tree`."""
    endpoints = str(round_for_output(np.array([branch.points[-1] for branch in tree.branches]))).encode()
    return f"layout {IMAGING_FORMAT_VERSION}, {zlib.crc32(imaging_json, zlib.crc32(endpoints)):08x}".encode()


def _write_page(
    output_directory: Path, record: dict, tree_payload: dict, plan: dict | None, checksum: bytes, imaging_json: bytes
) -> None:
    style = _read_asset("web/report.css") + _read_asset("web/print.css")
    library_script = _read_asset("vendor/three.min.js")
    application_script = "".join(_read_asset(f"web/{name}.js") for name in SCRIPT_NAMES)
    obstructions: list[str] = []
    cautions: list[str] = []
    for caution in record.get("cautions", []):
        message = caution["message"]
        (obstructions if caution.get("kind") == "obstruction" else cautions).append(message[:1].upper() + message[1:])
    notes = [note for note in record.get("notes", []) if not (record.get("cautions") and note.startswith("Caution: "))]
    # Substitution is a single pass, so a placeholder in user-supplied text is never expanded.
    page = Template(_read_asset("web/report.html")).substitute(
        case_name=_escape_text(record["case"]),
        version=_escape_text(record.get("version") or ""),
        volume_ml=_escape_text(record.get("volume_ml") or ""),
        patency_warning="" if record.get("patency_checked") else UNCHECKED_PATENCY_MESSAGE,
        obstructions=_format_list_items(obstructions),
        cautions=_format_list_items(cautions),
        notes=_format_list_items(notes),
        content_security_policy="default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
        f"style-src {_compute_csp_hash(style)}; "
        f"script-src {_compute_csp_hash(library_script)} {_compute_csp_hash(application_script)}",
        style=style,
        library_script=library_script,
        library_license=_read_asset("vendor/three.LICENSE"),
        application_script=application_script,
        findings=json.dumps({"tree": tree_payload, "plan": build_plan_payload(plan, MAX_PLAN_BYTES)}),
    )
    # A lone surrogate becomes a character reference, which browsers display as U+FFFD.
    prefix, body_end_tag, suffix = page.encode("utf-8", "xmlcharrefreplace").rpartition(b"</body>")
    imaging_block = [IMAGING_BLOCK_START, checksum, b'">', imaging_json, IMAGING_BLOCK_END]
    (output_directory / REPORT_FILE).write_bytes(b"".join([prefix, *imaging_block, body_end_tag, suffix]))


def _read_asset(relative_path: str) -> str:
    return (ASSET_DIRECTORY / relative_path).read_text("utf-8")


def _compute_csp_hash(source: str) -> str:
    """Return the Content Security Policy source expression that allows an inline script or style."""
    return f"'sha256-{encode_base64(hashlib.sha256(source.encode()).digest())}'"


def _escape_text(value: object) -> str:
    """Truncate `value` to `MAX_TEXT_CHARACTERS` and escape it for HTML."""
    text = str(value)
    return html.escape(text if len(text) <= MAX_TEXT_CHARACTERS else text[:MAX_TEXT_CHARACTERS] + "…")


def _format_list_items(texts: list[str]) -> str:
    """Return `<li>` elements for the first `MAX_LIST_ITEMS` texts, and a final element with the omitted count."""
    overflow = [f"And {len(texts) - MAX_LIST_ITEMS} more: see airway.json."] if len(texts) > MAX_LIST_ITEMS else []
    return "".join(f"<li>{_escape_text(text)}</li>" for text in texts[:MAX_LIST_ITEMS] + overflow)
