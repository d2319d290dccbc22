"""The content of `report.html`, parsed without a browser."""

import json
from dataclasses import replace

import numpy as np
import pytest
from bundle import ROOT
from nibabel.affines import apply_affine
from report_helpers import FIDUCIAL_LPS, INJECTION_TEXT, ParsedReport, build_case, decode_integers, decode_slices

from scripts.errors import InputError
from scripts.export.report import page
from scripts.export.report.encoding import STEPS_PER_MM, encode_integers, measure_json_bytes
from scripts.export.report.mesh_payload import build_mesh_payload
from scripts.export.report.page import REPORT_FILE, rewrite_report, write_report
from scripts.export.report.slice_payload import build_slice_payload
from scripts.export.report.tree_payload import build_tree_payload
from scripts.io.masks import Mask
from scripts.io.scan import Scan
from scripts.planning.routes import Planner
from scripts.planning.targets.target import Target
from scripts.tree.document import parse_tree_document, round_as_stored
from scripts.tree.tree import Tree
from scripts.utils.coordinates import Grid

STORED_RESULT = ROOT / "tests" / "stored" / "0.4.0" / "results" / "chest"


@pytest.fixture(scope="module")
def case_data():
    """The synthetic case, with two targets."""
    return build_case()


@pytest.fixture(scope="module")
def report_directory(case_data, tmp_path_factory):
    """A directory with the report of `case_data`."""
    write_report(case_data, directory := tmp_path_factory.mktemp("report"))
    return directory


@pytest.mark.parametrize("row_count", [0, 1, 500])
def test_integer_encoding_round_trips(row_count):
    rows = np.random.default_rng(row_count).integers(-(10**9), 10**9, (row_count, 3))
    assert np.array_equal(decode_integers(encode_integers(rows), 3), rows)


def test_small_surface_is_not_decimated(case_data, report_directory):
    mesh, surface = ParsedReport(report_directory).imaging["mesh"], case_data.surface
    assert np.abs(decode_integers(mesh["vertices"], 3) / STEPS_PER_MM - surface.vertices).max() < 0.01
    assert np.array_equal(decode_integers(mesh["faces"], 3), surface.faces)
    assert np.array_equal(decode_integers(mesh["branch"])[:, 0], surface.branch_ids)


def test_oversized_surface_is_decimated_and_keeps_bridged_vertices(case_data):
    max_bytes = measure_json_bytes(build_mesh_payload(case_data.surface, 10**7)) // 4
    mesh = build_mesh_payload(case_data.surface, max_bytes)
    assert measure_json_bytes(mesh) <= max_bytes and mesh["cell_mm"] > 0
    vertices = decode_integers(mesh["vertices"], 3) / STEPS_PER_MM
    assert np.abs(np.ptp(vertices, axis=0) - np.ptp(case_data.surface.vertices, axis=0)).max() < 2 * mesh["cell_mm"]
    assert set(decode_integers(mesh["branch"])[:, 0]) == set(range(7)) and decode_integers(mesh["bridged"]).any()


@pytest.mark.parametrize("axis_codes", ["LPS", "RAS", "IAL", "PSR"])
def test_slices_have_lps_axes_for_any_scan_orientation(axis_codes):
    case_data = build_case(axis_codes=axis_codes, targets=[])
    slices = build_slice_payload(case_data.scan, case_data.mask, case_data.tree.branches[0].points, 10**7)
    gray, mask = decode_slices(slices)
    voxel_to_lps = np.array(slices["voxel_to_lps"])
    assert np.allclose(voxel_to_lps[:3, :3], np.diag([0.8, 0.8, 1.5]))
    assert np.allclose(apply_affine(voxel_to_lps, np.argwhere(gray > 200).mean(0)), FIDUCIAL_LPS, atol=0.3)
    assert np.array_equal(mask, gray < 94)  # -1000 HU is gray level 59, and -600 HU is 127


def test_oversized_scan_is_downsampled_and_keeps_its_geometry():
    hu = np.random.default_rng(0).integers(-1000, -500, (200, 160, 300), np.int16)
    hu[40:60, 100:120, 200:240] = 1000
    affine = np.diag([-0.4, -0.4, 0.4, 1])
    slices = build_slice_payload(Scan(hu, affine), Mask(hu > 0, affine), np.array([[0, 0, 0], [80, 64, 120]]), 100_000)
    assert 30_000 < measure_json_bytes(slices) <= 100_000
    gray, mask = decode_slices(slices)
    for foreground in (gray > 200, mask):
        voxel = (np.argwhere(foreground).mean(0) + 0.5) / foreground.shape * mask.shape - 0.5
        assert np.allclose(apply_affine(slices["voxel_to_lps"], voxel), (19.8, 43.8, 87.8), atol=0.9)


def test_report_without_scan_states_that_slices_are_missing(case_data, tmp_path):
    write_report(replace(case_data, scan=None), tmp_path)
    assert "without its CT" in ParsedReport(tmp_path).imaging["slices"]["missing"]


@pytest.mark.parametrize("record", [{}, {"patency_checked": False}, {"patency_checked": True}])
def test_report_states_that_patency_was_not_checked(case_data, report_directory, tmp_path, record):
    rewrite_report(report_directory / REPORT_FILE, case_data.record | record, case_data.tree, None, tmp_path)
    warning = "".join(ParsedReport(tmp_path).texts.get("patency-warning", []))
    assert warning.startswith("Patency was not checked") != record.get("patency_checked", False)


def test_obstruction_cautions_come_first_and_are_not_displaced(case_data, report_directory, tmp_path):
    cautions = [{"kind": "other", "message": "other"}] * 50 + [{"kind": "obstruction", "message": "the LMB is closed"}]
    record = case_data.record | {"cautions": cautions}
    rewrite_report(report_directory / REPORT_FILE, record, case_data.tree, None, tmp_path)
    assert ParsedReport(tmp_path).texts["li"][:2] == ["The LMB is closed", "Other"]


@pytest.mark.parametrize(
    ("bridged_points", "gap_points", "expected_count"),
    [  # branch 0 ends at (0, 0, 5), where branches 1 and 2 start
        ({1: [2, 3], 2: [2, 3]}, [[(2, 0, 3), (-2, 0, 3)]], 1),
        ({0: [-2, -1], 1: [0, 1], 2: [0, 1]}, [], 1),
        ({0: [5, 6, 9, 10]}, [[(0, 0, 41), (0, 0, 34)]], 1),
        ({0: [5, 6, 7, 8]}, [[(0, 0, 41), (0, 0, 39)], [(0, 0, 38), (0, 0, 36)]], 2),
        ({0: [5, 6, 30, 31]}, [[(0, 0, 41), (0, 0, 38)]], 2),
        ({}, [], 0),
    ],
    ids=["two siblings", "across a junction", "two runs of one gap", "two gaps in one run", "unrecorded run", "none"],
)
def test_each_gap_is_one_bridge(case_data, report_directory, tmp_path, bridged_points, gap_points, expected_count):
    branches = []
    for branch in case_data.tree.branches:
        bridged = np.zeros_like(branch.bridged)
        bridged[bridged_points.get(branch.id, [])] = True
        branches.append(replace(branch, bridged=bridged, diameters_mm=np.where(bridged, np.nan, 5)))
    record = case_data.record | {"bridged_gaps": [{"points": points} for points in gap_points]}
    tree = replace(case_data.tree, branches=tuple(branches))
    rewrite_report(report_directory / REPORT_FILE, record, tree, None, tmp_path)
    bridges = ParsedReport(tmp_path).tree["bridges"]
    assert len(bridges) == expected_count and all(bridge["branch"] in bridged_points for bridge in bridges)


def test_report_references_no_external_resource(report_directory):
    tags = ParsedReport(report_directory).tags
    assert [value for _, attrs in tags for name, value in attrs.items() if name in ("src", "href")] == ["data:,"]
    (policy,) = (attrs["content"] for _, attrs in tags if attrs.get("http-equiv") == "Content-Security-Policy")
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy


def test_user_text_is_escaped(report_directory, tmp_path):
    text = INJECTION_TEXT + "\udce9"
    cautions = [{"kind": "test_caution", "message": text}]
    targets = [Target(text, (35.0, 0.0, -57.0))]
    write_report(build_case(text, targets=targets, notes=[text, f"Caution: {text}"], cautions=cautions), tmp_path)
    report, displayed_text = ParsedReport(tmp_path), INJECTION_TEXT + "\ufffd"
    assert report.texts["h1"] == [displayed_text] and report.texts["li"] == [displayed_text, displayed_text]
    assert report.plan["targets"][0]["name"] == text
    assert [tag for tag, _ in report.tags if tag != "li"] == [tag for tag, _ in ParsedReport(report_directory).tags]


def test_input_paths_are_not_embedded(case_data, tmp_path):
    record = case_data.record | {
        "input": {"path": "/scans/Patient_Name"},
        "settings": {"targets": "/scans/Patient_Name.csv"},
    }
    write_report(replace(case_data, record=record), tmp_path)
    assert b"Patient_Name" not in (tmp_path / REPORT_FILE).read_bytes()


def test_size_limits_keep_report_under_10_mb(case_data, tmp_path):
    texts = ["\udce9" * 5000] * 100
    record = {"case": texts[0], "notes": texts, "cautions": [{"message": text} for text in texts]}
    write_report(replace(case_data, record=record), tmp_path)
    report = ParsedReport(tmp_path)
    payload_bytes = measure_json_bytes(report.imaging) + measure_json_bytes(report.findings)
    overhead_bytes = (tmp_path / REPORT_FILE).stat().st_size - payload_bytes
    assert overhead_bytes + page.MAX_CASE_BYTES + page.MAX_PLAN_BYTES < 9_900_000
    assert page.MAX_TREE_BYTES + page.MAX_MESH_BYTES < page.MAX_CASE_BYTES


def test_targets_over_size_limit_are_dropped_and_counted(case_data, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_PLAN_BYTES", 4000)
    points = np.random.default_rng(0).uniform(-35, 35, (40, 3))
    plan = Planner()(case_data.tree, [Target(str(i), tuple(point)) for i, point in enumerate(points)])
    write_report(replace(case_data, plan=plan, scan=None), tmp_path)
    report = ParsedReport(tmp_path)
    assert measure_json_bytes(report.findings["plan"]) <= 4000
    assert 0 < len(report.plan["targets"]) == 40 - report.plan["left_out"] < 40


def test_oversized_tree_is_rejected(case_data):
    with pytest.raises(InputError, match=r"7 branches .* 100\b.*`outputs`"):
        build_tree_payload(case_data.tree, [], 100)


def test_rewrite_reuses_imaging_block_and_replaces_plan(case_data, report_directory, tmp_path):
    tree = round_as_stored(case_data.tree)
    plan = Planner(2.0)(tree, [Target("new", (-50.0, 0.0, 7.0))])
    rewrite_report(report_directory / REPORT_FILE, {"case": "rewritten"}, tree, plan, tmp_path)
    rewrite_report(tmp_path / REPORT_FILE, {"case": "rewritten"}, tree, plan, tmp_path)
    report = ParsedReport(tmp_path)
    assert report.imaging == ParsedReport(report_directory).imaging
    assert report.texts["h1"] == ["rewritten"] and [target["name"] for target in report.plan["targets"]] == ["new"]


def test_rewrite_checks_that_slices_contain_targets(case_data, report_directory, tmp_path):
    arguments = report_directory / REPORT_FILE, case_data.record, case_data.tree
    rewrite_report(*arguments, case_data.plan, tmp_path, check_slices=True)
    assert ParsedReport(tmp_path).imaging == ParsedReport(report_directory).imaging
    distant_plan = case_data.plan | {"targets": [case_data.plan["targets"][0] | {"point": [0, 0, -900]}]}
    with pytest.raises(InputError, match="slices do not contain every target"):
        rewrite_report(*arguments, distant_plan, tmp_path, check_slices=True)
    write_report(replace(case_data, scan=None), tmp_path)
    with pytest.raises(InputError, match="slices do not contain every target"):
        rewrite_report(tmp_path / REPORT_FILE, *arguments[1:], case_data.plan, tmp_path, check_slices=True)


def test_rewrite_reuses_imaging_block_of_stored_0_4_0_report(tmp_path):
    record, tree_json = (json.loads((STORED_RESULT / name).read_bytes()) for name in ("airway.json", "tree.json"))
    tree = parse_tree_document(tree_json, "tree.json")
    plan = Planner()(tree, [Target("new", (45.0, -30.0, -385.0))])
    rewrite_report(STORED_RESULT / REPORT_FILE, record, tree, plan, tmp_path)
    stored_block, new_block = (
        (directory / REPORT_FILE).read_bytes().partition(b'id="heavy"')[2] for directory in (STORED_RESULT, tmp_path)
    )
    assert stored_block and new_block == stored_block
    assert [target["name"] for target in ParsedReport(tmp_path).plan["targets"]] == ["new"]


def test_imaging_block_has_same_keys_as_stored_0_4_0_report(report_directory):
    stored_keys, current_keys = (
        {name: list(payload) for name, payload in ParsedReport(directory).imaging.items()}
        for directory in (STORED_RESULT, report_directory)
    )
    assert current_keys == stored_keys


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda data: b"",
        lambda data: data[:-1000],
        lambda data: data[:-1000] + data[-999:],
        lambda data: data.replace(b'data-check="layout 1', b'data-check="layout 2'),
    ],
    ids=["empty", "truncated", "byte deleted", "other format version"],
)
def test_rewrite_rejects_corrupt_report(case_data, report_directory, tmp_path, corrupt_bytes):
    (previous_report := tmp_path / "previous.html").write_bytes(
        corrupt_bytes((report_directory / REPORT_FILE).read_bytes())
    )
    with pytest.raises(InputError, match=r"previous\.html: its surface and slices"):
        rewrite_report(previous_report, case_data.record, case_data.tree, None, tmp_path)
    assert not (tmp_path / REPORT_FILE).exists()


def test_rewrite_rejects_missing_report_and_report_of_another_tree(case_data, report_directory, tmp_path):
    shifted_branches = tuple(replace(branch, points=branch.points + 1) for branch in case_data.tree.branches)
    shifted_tree = Tree(shifted_branches, Grid((1, 1, 1), np.eye(4)))
    with pytest.raises(InputError, match="another tree"):
        rewrite_report(report_directory / REPORT_FILE, case_data.record, shifted_tree, None, tmp_path)
    with pytest.raises(InputError, match="missing"):
        rewrite_report(tmp_path / "missing.html", case_data.record, case_data.tree, None, tmp_path)


def test_rewrite_keeps_measurements_and_accepts_stored_0_4_0_routes(tmp_path):
    record, tree_json, plan = (
        json.loads((STORED_RESULT / name).read_bytes()) for name in ("airway.json", "tree.json", "routes.json")
    )
    tree, measurements = parse_tree_document(tree_json, "tree.json"), {"case": {"pi10_mm": 3.7}}
    rewrite_report(STORED_RESULT / REPORT_FILE, record, tree, plan, tmp_path, measurements)
    report = ParsedReport(tmp_path)
    assert report.tree["measurements"]["case"] == {"pi10_mm": 3.7} and len(report.plan["targets"]) == len(
        plan["targets"]
    )
