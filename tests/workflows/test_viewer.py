"""The viewer's server: access control, the identity of the scan, and saving. The page has its own tests."""

import json
import shutil
import weakref
from itertools import product

import numpy as np
import pytest
from scan_files import build_phantom_slices, write_dicom
from small_chest import create_small_chest, run_inference, save_scan
from viewer_helpers import TOKEN, ViewerClient, build_workflow, create_target
from workflow_helpers import (
    RIGHT_LOWER_MM,
    convert_to_lps,
    create_occluded_chest,
    read_files,
    read_json,
    run_roadmap,
    save_mask,
)

from scripts.cli import main
from scripts.errors import InputError
from scripts.planning import Planner
from scripts.planning.targets.lesion import Lesion

NEW_TARGET = create_target("nodule", convert_to_lps(RIGHT_LOWER_MM), diameter_mm=9.0)


@pytest.fixture(scope="module")
def shared_viewer(inference_dir):
    """A client for tests that do not save."""
    return ViewerClient(inference_dir)


def edit_json(path, edit):
    edit(document := read_json(path))
    path.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("prefix", "headers"),
    [
        ("", {}),
        ("/wrong-token", {}),
        ("/é", {}),
        (f"/{TOKEN}", {"Origin": "http://localhost:8000"}),
        (f"/{TOKEN}", {"Origin": "null"}),
        (f"/{TOKEN}", {"Host": "example.test", "Origin": "http://example.test"}),
    ],
)
def test_request_without_token_or_from_other_origin_is_refused(shared_viewer, prefix, headers):
    case_path = shared_viewer.case_url.removeprefix(f"/{TOKEN}")
    for path in ("/", "/cases", case_path, f"{case_path}/report", f"{case_path}/scans/0", f"{case_path}/save"):
        method = "POST" if path.endswith("save") else "GET"
        response = shared_viewer.client.open(prefix + path, method=method, headers=headers)
        assert response.status_code == 403 and TOKEN not in response.text


def test_scan_and_report_are_served_without_caching(shared_viewer, inference_dir):
    case = shared_viewer.get_case().json
    scan = shared_viewer.client.get(f"{shared_viewer.case_url}/scans/{case['scan_id']}")
    report = shared_viewer.client.get(f"{shared_viewer.case_url}/report")
    assert np.array_equal(np.frombuffer(scan.data, "<i2").reshape(case["shape"], order="F"), create_occluded_chest())
    assert report.data == (inference_dir / "a" / "report.html").read_bytes()
    for response in (scan, report, shared_viewer.get_case()):
        assert (response.headers["Cache-Control"], response.headers["Referrer-Policy"]) == ("no-store", "no-referrer")


def test_files_outside_output_directory_are_not_served(results_dir, inference_dir):
    (results_dir / "linked").symlink_to(inference_dir / "a")
    viewer = ViewerClient(results_dir)
    assert len(viewer.case_ids) == 1
    (results_dir / "a" / "report.html").unlink()
    (results_dir / "a" / "report.html").symlink_to(inference_dir / "a" / "report.html")
    assert viewer.client.get(f"{viewer.case_url}/report").status_code == 422
    for path in ("cases/a/report", "web/..%2Fcases.py", "report/web/..%2Fpage.py"):
        assert viewer.client.get(f"/{TOKEN}/{path}").status_code in (404, 422)


def test_saved_plan_equals_preview_and_command_line(results_dir, inference_dir, tmp_path):
    expected_dir, viewer = shutil.copytree(results_dir, tmp_path / "expected"), ViewerClient(results_dir)
    (results_dir / "a" / "notes.txt").write_text("mine")
    draft, right_id, left_id = viewer.create_draft(), viewer.find_branch("RMB"), viewer.find_branch("LMB")
    new_target = NEW_TARGET | {"waypoints_mm": [convert_to_lps((188, 64, 28))]}
    draft |= {"targets": [*draft["targets"], new_target], "labels": {right_id: "LMB", left_id: "RMB"}}
    draft["instruments"]["scope_mm"] = 3
    preview = viewer.post_draft("plan", draft).json
    assert viewer.post_draft("save", draft).status_code == 200
    assert viewer.post_draft("save", draft | {"targets": []}).status_code == 409  # as from a second tab

    for branch_id, name in draft["labels"].items():
        edit_json(expected_dir / "a" / "tree.json", lambda tree: tree["branches"][int(branch_id)].update(name=name))  # noqa: B023
    objects = [{key: target[key] for key in target.keys() - {"lesion", "notes"}} for target in draft["targets"]]
    scan = inference_dir.parent / "a.nii"
    run_roadmap(expected_dir, expected_dir, targets=objects, coordinates="LPS", scope_mm=3, ct=scan)
    assert read_files(results_dir / "a") == read_files(expected_dir / "a") | {"notes.txt": b"mine"}
    assert read_json(results_dir / "a" / "routes.json") == preview
    restarted_viewer = ViewerClient(results_dir / "a")
    assert restarted_viewer.find_branch("LMB") == right_id
    assert restarted_viewer.create_draft()["targets"] == draft["targets"]


@pytest.mark.parametrize("outputs", ["report", "report,measurements"])
def test_saving_reuses_plans_and_equals_command_line(results_dir, inference_dir, tmp_path, monkeypatch, outputs):
    scan = inference_dir.parent / "a.nii"
    run_roadmap(results_dir, results_dir, ct=scan, outputs=outputs)
    expected_dir, viewer = shutil.copytree(results_dir, tmp_path / "expected"), ViewerClient(results_dir)
    target = {key: NEW_TARGET[key] for key in ("name", "point_mm")}
    run_roadmap(expected_dir, expected_dir, targets=[target], coordinates="LPS", ct=scan)
    draft = viewer.create_draft() | {"targets": [target | {"lesion": None, "notes": []}]}
    viewer.post_draft("plan", draft)
    monkeypatch.delattr(Planner, "_plan_target")
    if "measurements" in outputs:  # otherwise saving adds them to the report
        monkeypatch.delattr("scripts.export.report.page._encode_imaging")
    assert viewer.post_draft("save", draft).status_code == 200
    assert read_files(results_dir / "a") == read_files(expected_dir / "a")


def test_preview_plans_only_changed_targets_and_equals_a_new_preview(inference_dir, monkeypatch):
    viewer, names, plan_target = ViewerClient(inference_dir), [], Planner._plan_target
    monkeypatch.setattr(Planner, "_plan_target", lambda *args: names.append(args[2].name) or plan_target(*args))
    draft = viewer.create_draft() | {"targets": [NEW_TARGET | {"name": "first"}]}
    viewer.post_draft("plan", draft)
    for changes, expected_names in [
        ({"targets": [NEW_TARGET | {"diameter_mm": 5.0}, *draft["targets"]]}, ["nodule"]),
        ({"targets": [NEW_TARGET, *draft["targets"]]}, ["nodule"]),
        ({}, []),
        ({"instruments": {"scope_mm": 15, "catheter_mm": 2}}, ["nodule", "first"]),
        ({"labels": {viewer.find_branch("RMB"): None}}, ["nodule", "first"]),
    ]:
        names.clear()
        plan = viewer.post_draft("plan", draft := draft | changes).json
        assert names == expected_names
    assert plan == ViewerClient(inference_dir).post_draft("plan", draft).json


def test_failed_save_changes_nothing(results_dir):
    viewer = ViewerClient(results_dir)
    draft, right_id = viewer.create_draft(), viewer.find_branch("RMB")
    draft["labels"], files = {right_id: None}, read_files(results_dir / "a")
    for changes, status, text in [
        ({"targets": [create_target("far", (0, 0, 5000))]}, 422, "outside the scan"),
        ({"targets": [NEW_TARGET | {"diameter_mm": -1}]}, 422, "diameter"),
        ({"labels": {right_id: "LMB"}}, 422, "more than one branch"),
        ({"labels": {"-1": "LMB"}}, 422, "'-1'"),
        ({"instruments": {"scope_mm": 0, "catheter_mm": 2}}, 422, "scope_mm"),
    ]:
        response = viewer.post_draft("save", draft | changes)
        assert response.status_code == status and text in response.text
    assert read_files(results_dir / "a") == files
    edit_json(results_dir / "a" / "tree.json", lambda tree: tree["branches"][0].update(name=None))
    assert viewer.post_draft("save", draft).status_code == 409


def test_malformed_draft_gets_status_400_and_the_name_of_the_field(shared_viewer):
    draft, lesion = shared_viewer.create_draft(), Lesion.from_sphere(np.array(NEW_TARGET["point_mm"]), 8).to_dict()
    lesion_changes = {"bits": "AAAA"}, {"shape": [41, 41]}, {"affine": [0] * 15 + [1]}, {"radius_mm": None}
    target_changes = [{"lesion": value} for value in ({"a": 1}, [], *(lesion | change for change in lesion_changes))]
    target_changes += [{"waypoints_mm": None}, {"waypoints_mm": [1]}, {"notes": [1]}, {"point_mm": None}]
    bodies = [("{", "JSON"), ("[]", "object"), (json.dumps(draft | {"targets": None}), "targets")]
    bodies += [(json.dumps(draft | {"targets": [NEW_TARGET | change]}), *change) for change in target_changes]
    for (body, expected_text), action in product(bodies, ("branches", "plan", "save")):
        response = shared_viewer.client.post(f"{shared_viewer.case_url}/{action}", data=body)
        assert (response.status_code, response.mimetype) == (400, "text/plain") and expected_text in response.text
    assert (
        shared_viewer.post_draft("branches", draft | {"targets": [NEW_TARGET | {"lesion": lesion}]}).status_code == 200
    )


def test_label_moves_with_its_subtree(shared_viewer):
    right_id, left_id = shared_viewer.find_branch("RMB"), shared_viewer.find_branch("LMB")
    branches = shared_viewer.get_case().json["branches"]
    child_id = next(str(branch["id"]) for branch in branches if str(branch["parent"]) == left_id)
    unnamed = {str(branch["id"]): None for branch in branches[1:]}
    draft = shared_viewer.create_draft() | {"labels": unnamed | {left_id: "LB6", child_id: "LB6a"}}
    labels = {
        str(branch["id"]): (branch["label"], branch["lobe"], branch["segment"])
        for branch in shared_viewer.post_draft("branches", draft).json
    }
    assert labels[right_id] == (None, None, None)
    assert (labels[left_id], labels[child_id]) == (("LB6", "LLL", "LB6"), ("LB6a", "LLL", "LB6"))


def test_only_the_recorded_scan_is_shown(results_dir, inference_dir, scan_dir):
    other_scan = save_scan(scan_dir / "a.nii")  # it has the same name and grid
    edit_json(results_dir / "a" / "airway.json", lambda record: record["input"].update(path=str(other_scan)))
    for options in ({}, {"ct": str(other_scan)}):
        response = ViewerClient(results_dir, **options).get_case()
        assert response.status_code == 422 and "--ct" in response.text
    shutil.copy(inference_dir.parent / "a.nii", scan_dir / "renamed.nii")
    assert ViewerClient(results_dir, ct=str(scan_dir)).get_case().status_code == 200


def test_scan_cache_is_bounded(results_dir):
    for name in "bc":
        shutil.copytree(results_dir / "a", results_dir / "site" / name)
    viewer = ViewerClient(results_dir)
    scans = [weakref.ref(viewer.workflow.store.open_case(case_id).scan) for case_id in viewer.case_ids]
    assert [scan() is not None for scan in scans] == [False, True, True]


def test_unusable_options_are_rejected(tmp_path, inference_dir):
    with pytest.raises(SystemExit, match="contains no result"):
        main(["view", str(tmp_path)])
    for option, value in (("port", 70000), ("ct", "missing.nii")):
        with pytest.raises(RuntimeError) as error:
            build_workflow(inference_dir, **{option: value})
        assert isinstance(error.value.__cause__, InputError) and option in str(error.value.__cause__)


@pytest.mark.slow
def test_last_target_can_be_removed(results_dir):
    viewer = ViewerClient(results_dir)
    assert viewer.post_draft("save", viewer.create_draft() | {"targets": []}).json["targets"] == []
    assert not (results_dir / "a" / "routes.json").exists() and (results_dir / "a" / "preview.png").exists()


@pytest.mark.slow
def test_target_from_mask_is_kept(results_dir, tmp_path):
    lesion = np.zeros(create_small_chest().shape, bool)
    lesion[92:97, 62:72, 14:19] = True
    run_roadmap(results_dir, results_dir, targets=save_mask(tmp_path / "lesion.nii", lesion))
    targets = read_json(results_dir / "a" / "airway.json")["planned_with"]["targets"]
    viewer = ViewerClient(results_dir)
    draft = viewer.create_draft()
    assert viewer.post_draft("save", draft | {"targets": [*draft["targets"], NEW_TARGET]}).status_code == 200
    assert read_json(results_dir / "a" / "airway.json")["planned_with"]["targets"][:1] == targets


@pytest.mark.slow
def test_scan_of_external_mask_must_be_recorded(output_dir, scan_dir):
    mask, scan = save_mask(output_dir / "p1" / "airway.nii.gz"), save_scan(scan_dir / "p1.nii")
    run_roadmap(mask, output_dir)
    assert "without a scan" in ViewerClient(output_dir, ct=str(scan)).get_case().text
    run_roadmap(mask, output_dir, ct=scan)
    assert "--ct" in ViewerClient(output_dir).get_case().text
    viewer, mask_bytes = ViewerClient(output_dir, ct=str(scan)), mask.read_bytes()
    assert viewer.post_draft("save", viewer.create_draft() | {"targets": [NEW_TARGET]}).status_code == 200
    assert mask.read_bytes() == mask_bytes
    save_mask(mask, np.ones(create_small_chest().shape))
    assert "has changed" in ViewerClient(output_dir, ct=str(scan)).get_case().text


@pytest.mark.slow
@pytest.mark.parametrize("is_zip", [False, True])
def test_dicom_scan_is_found(output_dir, scan_dir, tmp_path, is_zip):
    hu = create_small_chest()[::-1, ::-1]
    write_dicom(scan_dir, build_phantom_slices(hu, step_mm=(0, 0, 2), PixelSpacing=[1, 2]))
    source = shutil.make_archive(tmp_path / "study", "zip", scan_dir) if is_zip else scan_dir
    assert not run_inference(source, output_dir, outputs="tree")[0]
    assert ViewerClient(output_dir).get_case().json["shape"] == list(hu.shape)
