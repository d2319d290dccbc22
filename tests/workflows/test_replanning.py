"""Planning new routes on a saved result, and updating an edited one."""

import json
from unittest.mock import Mock

import jsonschema
import nibabel as nib
import pytest
from bundle import ROOT, read_result, read_summary
from small_chest import create_small_chest, run_inference, save_scan
from workflow_helpers import (
    DEFAULT_FILES,
    LEFT_UPPER_MM,
    RIGHT_LOWER_MM,
    convert_to_lps,
    format_target,
    get_best_route_end,
    list_file_names,
    read_files,
    read_json,
    run_roadmap,
)

from scripts.io.tables import read_table
from scripts.results import writer


def test_inference_with_new_targets_replans_without_segmenting(inference_dir, results_dir):
    original_files, scan = read_files(results_dir / "a"), inference_dir.parent / "a.nii"
    options = {"outputs": "tree,report,preview"}
    assert run_inference(scan, results_dir, targets=format_target(LEFT_UPPER_MM), **options)[1]["a"]["kept"] == "yes"
    assert not (results_dir / ".replaced").exists()

    _, rows = run_inference(scan, results_dir, targets=format_target(RIGHT_LOWER_MM), scope_mm=7.5, **options)
    assert rows["a"]["kept"] == "yes"
    updated_files = read_files(results_dir / "a")
    assert {name for name in original_files if original_files[name] != updated_files[name]} == {
        "routes.json",
        "report.html",
        "airway.json",
    }
    assert get_best_route_end(results_dir / "a") == pytest.approx(convert_to_lps((190, 66, 25)), abs=5)
    assert read_json(results_dir / "a" / "routes.json")["scope_mm"] == 7.5
    assert (results_dir / ".replaced" / "a" / "routes.json.1").read_bytes() == original_files["routes.json"]
    assert (
        updated_files["report.html"].partition(b'id="heavy"')[2]
        == original_files["report.html"].partition(b'id="heavy"')[2]
    )

    assert not run_inference(scan, results_dir, scope_mm=2, **options)[0]
    assert read_json(results_dir / "a" / "routes.json")["scope_mm"] == 2
    assert get_best_route_end(results_dir / "a") == pytest.approx(convert_to_lps((190, 66, 25)), abs=5)


def test_invalid_target_keeps_result_without_tree(tmp_path):
    scan, output_dir = save_scan(tmp_path / "a.nii"), tmp_path / "out"
    run_inference(scan, output_dir)
    original_files = read_files(output_dir / "a")
    assert "outside the scan" in run_inference(scan, output_dir, targets="LPS:0,0,9999")[0][0]
    assert read_files(output_dir / "a") == original_files


def test_replanning_without_targets_keeps_saved_targets(results_dir):
    run_roadmap(results_dir, results_dir, scope_mm=3)
    routes = read_json(results_dir / "a" / "routes.json")
    assert (routes["scope_mm"], routes["targets"][0]["point"]) == (3, convert_to_lps(LEFT_UPPER_MM))


def test_tree_with_edited_geometry_is_rejected(results_dir):
    tree = read_json(results_dir / "a" / "tree.json")
    tree["branches"][0]["widths_mm"][3] = 1
    (results_dir / "a" / "tree.json").write_text(json.dumps(tree))
    with pytest.raises(SystemExit, match="more than names"):
        run_roadmap(results_dir, results_dir)


def test_in_place_replanning_keeps_provenance_of_scan(inference_dir, results_dir):
    run_roadmap(results_dir, results_dir, targets=format_target(RIGHT_LOWER_MM), outputs="stl")
    assert list_file_names(results_dir / "a") == DEFAULT_FILES | {"preview.png", "routes.json", "airway.stl"}
    assert get_best_route_end(results_dir / "a") == pytest.approx(convert_to_lps((190, 66, 25)), abs=5)
    _, rows = run_inference(
        inference_dir.parent / "a.nii",
        results_dir,
        outputs="tree,report,preview",
        targets=format_target(RIGHT_LOWER_MM),
    )
    assert {case: row["kept"] for case, row in rows.items()} == {"a": "yes"}


@pytest.mark.slow
def test_measurements_are_taken_again_only_on_another_scan(inference_dir, results_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "measure_case", measure_case := Mock(wraps=writer.measure_case))
    own_scan, other_scan = inference_dir.parent / "a.nii", save_scan(tmp_path / "a.nii", create_small_chest() + 1)
    for scan, expected_count in ((own_scan, 1), (own_scan, 1), (other_scan, 2), (own_scan, 3)):
        run_roadmap(results_dir, results_dir, ct=scan, outputs="measurements")
        assert measure_case.call_count == expected_count


def test_rejected_target_leaves_saved_result_unchanged(results_dir):
    original_files = read_files(results_dir / "a")
    with pytest.raises(SystemExit, match="outside the scan"):
        run_roadmap(results_dir / "a", results_dir, targets="LPS:0,0,900")
    assert read_files(results_dir / "a") == original_files
    row = read_summary(results_dir)["a"]
    assert row["status"] == "segmented" and "outside" in row["cause"]


def test_edited_mask_is_traced_again_and_stale_tree_is_rejected(results_dir):
    mask, image, _ = read_result(results_dir / "a")
    mask[:, :, :25] = 0
    nib.save(nib.Nifti1Image(mask, image.affine), results_dir / "a" / "airway.nii.gz")
    with pytest.raises(SystemExit, match="has changed since it was traced"):
        run_roadmap(results_dir / "a" / "tree.json", results_dir)
    run_roadmap(results_dir / "a", results_dir)
    branches = read_json(results_dir / "a" / "tree.json")["branches"]
    assert min(point[2] for branch in branches for point in branch["points"]) > convert_to_lps((0, 0, 48))[2]
    assert branches[2]["bridged_mm"] > 0 and (read_result(results_dir / "a")[0] == mask).all()


def test_name_edited_in_saved_tree_propagates_to_other_files(results_dir):
    tree = read_json(results_dir / "a" / "tree.json")
    for branch in tree["branches"]:
        branch["name"] = "LB10" if branch["id"] == 2 else None
    (results_dir / "a" / "tree.json").write_text(json.dumps(tree))
    run_roadmap(results_dir / "a", results_dir, targets=format_target(LEFT_UPPER_MM))
    assert read_table(results_dir / "a" / "branches.csv")[2]["name"] == "LB10"
    route = read_json(results_dir / "a" / "routes.json")["targets"][0]["routes"][0]
    assert (route["steps"][1]["name"], route["lobe"], route["segment"]) == ("LB10", "LLL", "LB10")
    assert "preview.png" in list_file_names(results_dir / "a")


def test_format_version_1_round_trips_and_reproduces_routes(tmp_path):
    stored_directory = ROOT / "tests" / "stored"
    run_roadmap(stored_directory / "tree-1.json", tmp_path, targets=format_target(LEFT_UPPER_MM))
    for name in ("tree", "routes"):
        jsonschema.validate(
            read_json(stored_directory / f"{name}-1.json"), read_json(ROOT / "docs" / f"{name}.schema.json")
        )
    tree = read_json(tmp_path / "tree-1" / "tree.json")
    for branch in tree["branches"]:
        del branch["subsegment"], branch["diameter_source"]  # added in 0.5.0
    assert tree == read_json(stored_directory / "tree-1.json")
    routes = [
        read_json(file)["targets"][0]["routes"]
        for file in (tmp_path / "tree-1" / "routes.json", stored_directory / "routes-1.json")
    ]
    assert [route["points"] for route in routes[0]] == [route["points"] for route in routes[1]]
