"""A user's corrections, options and files across later runs."""

import json
import shutil
import warnings
from unittest.mock import Mock

import itk
import nibabel as nib
import numpy as np
import pytest
from bundle import read_result, read_summary
from small_chest import (
    AFFINE,
    LEFT_BRANCHES,
    RIGHT_LOWER_BRANCHES,
    create_small_chest,
    get_true_lumen,
    run_inference,
    save_scan,
)
from workflow_helpers import (
    LEFT_UPPER_MM,
    RIGHT_LOWER_MM,
    convert_to_lps,
    create_fast_segmenter,
    format_target,
    list_file_names,
    read_files,
    read_json,
    run_roadmap,
    save_mask,
)

from benchmarks.chest_phantom import draw_capsule
from scripts import CautionWarning, plan, roadmap
from scripts.cli import main
from scripts.workflows import SegmentWorkflow

LEFT_UPPER_TIP_MM, RIGHT_UPPER_TIP_MM = (35, 62, 145), (180, 40, 150)
SIDE_BRANCH = (49, 55, 109), (22, 72, 105), 3  # leaves the branch to `LEFT_UPPER_TIP_MM` at 40% of its length
CYST = ((168, 45, 60), (150, 68, 55), 2), ((150, 68, 55), (150, 68, 55), 10)


def draw_branch(capsule):
    return draw_capsule(*capsule)[::2, :, ::2]


def erase_right_upper_branch(voxels):
    voxels = voxels.copy()
    voxels[75:, :, 56:] = 0
    return voxels


def find_branch(tree, tip_mm):
    return min(
        tree["branches"], key=lambda item: np.linalg.norm(np.subtract(item["points"][-1], convert_to_lps(tip_mm)))
    )


def correct_name(case_dir, tip_mm, name):
    tree = read_json(case_dir / "tree.json")
    assert find_branch(tree, tip_mm)["name"] != name
    for branch in tree["branches"]:
        branch["name"] = None if branch["name"] == name else branch["name"]
    find_branch(tree, tip_mm)["name"] = name
    (case_dir / "tree.json").write_text(json.dumps(tree))


def read_name(case_dir, tip_mm):
    return find_branch(read_json(case_dir / "tree.json"), tip_mm)["name"]


def read_caution_kinds(case_dir):
    return {caution["kind"] for caution in read_json(case_dir / "airway.json")["cautions"]}


def save_segmentation(path, voxels):
    """Save `voxels` with ITK, cropped to their extent as 3D Slicer may."""
    box = tuple(slice(indices.min(), indices.max() + 1) for indices in np.nonzero(voxels))
    nib.save(nib.Nifti1Image(voxels.astype(np.uint8), AFFINE).slicer[box], nifti_path := path.with_name(".edit.nii"))
    itk.imwrite(itk.imread(nifti_path), path)
    nifti_path.unlink()
    return path


@pytest.fixture(scope="module")
def traced_dir(tmp_path_factory):
    """The output directory of `roadmap.json` on `../a.nii`, with a scope of 3 mm."""
    directory = tmp_path_factory.mktemp("traced")
    options = {"targets": format_target(LEFT_UPPER_MM), "scope_mm": 3, "planner::far_threshold_mm": 99}
    run_roadmap(save_mask(directory / "a.nii"), directory / "out", outputs="tree", **options)
    return directory / "out"


@pytest.fixture
def case_dir(traced_dir, tmp_path):
    return shutil.copytree(traced_dir, tmp_path / "out") / "a"


def update_case_in_place(case_dir, **options):
    run_roadmap(case_dir, case_dir.parent, **{"outputs": "tree"} | options)


def test_corrected_name_survives_resaving_and_editing_of_mask(case_dir):
    correct_name(case_dir, LEFT_UPPER_TIP_MM, "RB9")
    update_case_in_place(case_dir)
    expected_tree = read_json(case_dir / "tree.json")
    save_mask(case_dir / "airway.nii.gz")
    update_case_in_place(case_dir)
    assert read_json(case_dir / "tree.json") == expected_tree

    save_mask(case_dir / "airway.nii.gz", erase_right_upper_branch(get_true_lumen()) | draw_branch(SIDE_BRANCH))
    update_case_in_place(case_dir)
    tree = read_json(case_dir / "tree.json")
    distal_branch, side_branch = find_branch(tree, LEFT_UPPER_TIP_MM), find_branch(tree, SIDE_BRANCH[1])
    assert [branch["id"] for branch in tree["branches"] if branch["name"] == "RB9"] == [side_branch["parent"]]
    assert [(branch["lobe"], branch["segment"]) for branch in (distal_branch, side_branch)] == [("RLL", "RB9")] * 2
    assert read_json(case_dir / "routes.json")["targets"][0]["routes"][0]["segment"] == "RB9"


def test_correction_of_erased_branch_gives_caution(case_dir):
    correct_name(case_dir, RIGHT_UPPER_TIP_MM, "LB9")
    save_mask(case_dir / "airway.nii.gz", erase_right_upper_branch(get_true_lumen()))
    update_case_in_place(case_dir)
    assert "correction_lost" in read_caution_kinds(case_dir)


def test_invalid_correction_is_rejected_when_mask_is_traced_again(case_dir):
    correct_name(case_dir, LEFT_UPPER_TIP_MM, "LB99")
    save_mask(case_dir / "airway.nii.gz")
    original_files = read_files(case_dir)
    with pytest.raises(SystemExit, match="LB99"):
        update_case_in_place(case_dir)
    assert read_files(case_dir) == original_files


@pytest.mark.slow
@pytest.mark.parametrize("source", ["mask", "result"])
def test_rerun_on_external_input_keeps_corrected_name_and_scope(source, traced_dir, tmp_path):
    path = traced_dir / "a" if source == "result" else save_mask(tmp_path / "a.nii")
    options = {"outputs": "tree", "targets": format_target(LEFT_UPPER_MM)}
    run_roadmap(path, tmp_path / "out", scope_mm=6, **options)
    correct_name(tmp_path / "out" / "a", LEFT_UPPER_TIP_MM, "RB9")
    save_mask(tmp_path / "a.nii", 2 * get_true_lumen())
    run_roadmap(path, tmp_path / "out", **options)
    assert read_name(tmp_path / "out" / "a", LEFT_UPPER_TIP_MM) == "RB9"
    assert read_json(tmp_path / "out" / "a" / "routes.json")["scope_mm"] == 6


@pytest.mark.slow
def test_repeated_inference_keeps_corrected_name_and_targets(inference_dir, results_dir):
    correct_name(results_dir / "a", LEFT_UPPER_TIP_MM, "RB9")
    assert not run_inference(inference_dir.parent / "a.nii", results_dir, outputs="tree")[0]
    assert read_json(results_dir / "a" / "routes.json")["targets"][0]["routes"][0]["segment"] == "RB9"


def test_refused_rerun_loses_no_corrected_name_target_or_scope(case_dir, traced_dir):
    correct_name(case_dir, LEFT_UPPER_TIP_MM, "RB9")
    with pytest.raises(SystemExit, match="outside the scan"):
        run_roadmap(traced_dir.parent / "a.nii", case_dir.parent, outputs="tree", targets="LPS:999,0,0")
    run_roadmap(traced_dir.parent / "a.nii", case_dir.parent, outputs="mask")
    routes = read_json(case_dir / "routes.json")
    assert (routes["scope_mm"], routes["targets"][0]["routes"][0]["segment"]) == (3, "RB9")
    assert read_name(case_dir, LEFT_UPPER_TIP_MM) == "RB9"

    shutil.rmtree(case_dir)  # deleting a result discards its corrections
    run_roadmap(traced_dir.parent / "a.nii", case_dir.parent, outputs="tree")
    assert read_name(case_dir, LEFT_UPPER_TIP_MM) != "RB9" and not (case_dir / "routes.json").exists()


@pytest.mark.slow
def test_interrupted_inference_loses_no_corrected_name(inference_dir, results_dir, monkeypatch):
    correct_name(results_dir / "a", LEFT_UPPER_TIP_MM, "RB9")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SegmentWorkflow, "process_case", Mock(side_effect=KeyboardInterrupt))
        run_inference(inference_dir.parent / "a.nii", results_dir)
    assert not run_inference(inference_dir.parent / "a.nii", results_dir)[0]
    assert read_name(results_dir / "a", LEFT_UPPER_TIP_MM) == "RB9"


@pytest.mark.slow
def test_corrections_of_another_scan_remove_no_name(tmp_path):
    case_dir, affine = tmp_path / "out" / "a", AFFINE.copy()
    run_roadmap(save_mask(tmp_path / "a.nii"), case_dir.parent, outputs="tree")
    correct_name(case_dir, LEFT_UPPER_TIP_MM, "trachea")
    affine[2, 3] += 300
    run_roadmap(save_scan(tmp_path / "a.nii", get_true_lumen().astype(np.uint8), affine), case_dir.parent)
    assert read_json(case_dir / "tree.json")["branches"][0]["name"] == "trachea"
    assert "correction_lost" in read_caution_kinds(case_dir)


@pytest.mark.slow
def test_inference_lists_names_that_differ_from_earlier_result(inference_dir, results_dir, capsys):
    correct_name(results_dir / "a", LEFT_UPPER_TIP_MM, "RB9")
    update_case_in_place(results_dir / "a")
    record = read_json(results_dir / "a" / "airway.json")
    del record["corrected_branches"]  # version 0.4.0 did not write this field
    (results_dir / "a" / "airway.json").write_text(json.dumps(record))
    run_inference(inference_dir.parent / "a.nii", results_dir, outputs="tree", threshold=0.6)
    assert "RB9 is now" in capsys.readouterr().out


def test_cropped_edit_keeps_grid_and_target_outside_its_extent(case_dir):
    update_case_in_place(case_dir, targets=format_target((4, 4, 4)))
    nib.save(nib.Nifti1Image(get_true_lumen().astype(np.uint8), AFFINE).slicer[5:, 9:], case_dir / "airway.nii.gz")
    update_case_in_place(case_dir)
    assert np.array_equal(read_result(case_dir)[0], get_true_lumen())


@pytest.mark.slow
def test_replanning_pads_users_own_cropped_mask(tmp_path):
    mask, scan = tmp_path / "p1" / "airway.nii.gz", save_scan(tmp_path / "ct.nii")
    mask.parent.mkdir()
    nib.save(nib.Nifti1Image(get_true_lumen().astype(np.uint8), AFFINE).slicer[5:, 9:], mask)
    run_roadmap(mask, tmp_path, ct=scan, outputs="tree")
    run_roadmap(mask.parent, tmp_path, outputs="labels")
    assert np.array_equal(nib.load(mask.with_name("generations.nii.gz")).get_fdata() > 0, get_true_lumen())


def test_saved_planner_options_apply_until_others_are_given(case_dir):
    def read_options():
        routes = read_json(case_dir / "routes.json")
        return routes["scope_mm"], routes["targets"][0]["far_from_airway"]

    target = format_target((110, 45, 30))  # about 50 mm from the tree
    for _ in range(2):
        update_case_in_place(case_dir, targets=target)
        assert read_options() == (3, False)
    assert plan(case_dir / "tree.json", target)["scope_mm"] == 3
    main(["roadmap", str(case_dir), "-o", str(case_dir.parent), "--outputs", "tree", "--scope-mm", "4.2"])
    assert read_options() == (4.2, False)
    update_case_in_place(case_dir, scope_mm=5)
    update_case_in_place(case_dir, scope_mm=4.2, **{"planner::far_threshold_mm": 25})
    assert read_options() == (4.2, True)


def test_result_saved_by_api_keeps_targets_and_scope(traced_dir, tmp_path):
    roadmap(traced_dir.parent / "a.nii", format_target(RIGHT_LOWER_MM), scope_mm=6).save(tmp_path / "a", ["tree"])
    expected_routes = read_json(tmp_path / "a" / "routes.json")
    update_case_in_place(tmp_path / "a")
    assert read_json(tmp_path / "a" / "routes.json") == expected_routes


@pytest.mark.slow
@pytest.mark.parametrize("input_name", ["", "airway.nii.gz"])
def test_identical_replan_changes_no_file(input_name, inference_dir, results_dir, capsys):
    options = {"targets": format_target(RIGHT_LOWER_MM), "ct": inference_dir.parent / "a.nii"}
    modification_times = []
    for _ in range(2):
        capsys.readouterr()
        run_roadmap(results_dir / "a" / input_name, results_dir, **options)
        paths = [*results_dir.glob("a/*"), *results_dir.glob(".replaced/a/*")]
        modification_times.append({path: path.stat().st_mtime_ns for path in paths})
    assert modification_times[0] == modification_times[1] and ".replaced" not in capsys.readouterr().out


def test_files_beside_users_own_mask_are_never_replaced(tmp_path):
    voxels = 255 * get_true_lumen()
    voxels[3:5, 3:5, 3:5] = 255  # tracing removes this component
    mask = save_mask(tmp_path / "p1" / "airway.nii.gz", voxels)
    save_mask(tmp_path / "p1" / "lobes.nii.gz")
    original_files = read_files(mask.parent)
    run_roadmap(mask, tmp_path, outputs="tree")
    run_roadmap(mask.parent, tmp_path, outputs="tree,stl", targets=format_target(LEFT_UPPER_MM))
    with pytest.raises(SystemExit, match=r"contains lobes\.nii\.gz, which"):
        run_roadmap(mask, tmp_path, outputs="labels")
    assert read_files(mask.parent).items() >= original_files.items()
    new_names = {"airway.json", "tree.json", "branches.csv", "routes.json", "airway.stl"}
    assert list_file_names(mask.parent) == original_files.keys() | new_names
    run_roadmap(mask.parent, tmp_path / "copy", outputs="tree")
    assert "airway.nii.gz" in list_file_names(tmp_path / "copy" / "p1")


@pytest.mark.slow
def test_inference_does_not_replace_users_label(tmp_path):
    original_bytes = save_mask(tmp_path / "out" / "a" / "airway.nii.gz").read_bytes()
    (error,), _ = run_inference(save_scan(tmp_path / "a.nii"), tmp_path / "out")
    assert "contains airway.nii.gz" in error and read_files(tmp_path / "out" / "a") == {"airway.nii.gz": original_bytes}


@pytest.mark.slow
@pytest.mark.parametrize("input_name", ["", "Segmentation.seg.nrrd"])
def test_slicer_segmentation_beside_mask_replaces_it_once(input_name, case_dir):
    edit = erase_right_upper_branch(get_true_lumen())
    correct_name(case_dir, LEFT_UPPER_TIP_MM, "RB9")
    save_segmentation(case_dir / "Segmentation.seg.nrrd", edit)
    run_roadmap(case_dir / input_name, case_dir.parent, outputs="tree")
    mask, image, _ = read_result(case_dir)
    assert np.array_equal(mask, edit) and np.allclose(image.affine, AFFINE)
    assert read_name(case_dir, LEFT_UPPER_TIP_MM) == "RB9" and read_json(case_dir / "routes.json")["scope_mm"] == 3

    save_mask(case_dir / "airway.nii.gz")  # a later edit takes precedence
    for _ in range(2):
        update_case_in_place(case_dir)
    assert np.array_equal(read_result(case_dir)[0], get_true_lumen())
    assert "unused_edit" not in read_summary(case_dir.parent)["a"]["cautions"]


@pytest.mark.slow
def test_conflicting_edits_are_rejected_until_one_is_selected(case_dir):
    save_segmentation(case_dir / "Segmentation.seg.nrrd", erase_right_upper_branch(get_true_lumen()))
    mask = save_mask(case_dir / "airway.nii.gz", edit := get_true_lumen() | draw_branch(SIDE_BRANCH))
    with pytest.raises(SystemExit, match=r"several edits .*Segmentation\.seg\.nrrd, airway\.nii\.gz"):
        update_case_in_place(case_dir)
    run_roadmap(mask, case_dir.parent, outputs="tree")
    update_case_in_place(case_dir)
    assert np.array_equal(read_result(case_dir)[0], edit)


@pytest.mark.slow
def test_unused_edit_is_reported_but_scan_and_lesion_are_not(case_dir, capsys):
    lesion = draw_branch(CYST[1])
    save_mask(case_dir / "edited.nii", erase_right_upper_branch(get_true_lumen()))
    save_segmentation(case_dir / "Other.seg.nrrd", lesion)
    save_mask(case_dir / "lesion.nii", lesion)
    save_scan(case_dir / "ct.nii")
    update_case_in_place(case_dir)
    log = capsys.readouterr().out
    assert {path.name for path in case_dir.iterdir() if f"{path} is not used" in log} == {
        "edited.nii",
        "Other.seg.nrrd",
    }
    assert "unused_edit" in read_summary(case_dir.parent)["a"]["cautions"]
    assert np.array_equal(read_result(case_dir)[0], get_true_lumen())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        ("missing_side", {"omitted_branches": tuple(LEFT_BRANCHES)}),
        ("missing_lobe", {"omitted_branches": tuple(RIGHT_LOWER_BRANCHES)}),
        ("leak_stopped", {"extra_branches": CYST}),
    ],
)
def test_caution_is_removed_only_by_edit_that_resolves_it(kind, variant, tmp_path):
    scan, case_dir = save_scan(tmp_path / "a.nii", create_small_chest(**variant)), tmp_path / "out" / "a"
    run_inference(scan, case_dir.parent, outputs="tree")
    save_mask(case_dir / "airway.nii.gz", erase_right_upper_branch(read_result(case_dir)[0]))
    update_case_in_place(case_dir, ct=scan)
    assert kind in read_caution_kinds(case_dir)

    added_branch = draw_branch((*CYST[0][:2], 3)) if kind == "leak_stopped" else False
    save_mask(case_dir / "airway.nii.gz", get_true_lumen() | added_branch)
    update_case_in_place(case_dir)
    assert read_caution_kinds(case_dir) & {kind, "not_rechecked"} <= {"not_rechecked"}
    if kind == "missing_lobe":
        assert "not_rechecked" in read_caution_kinds(case_dir)
        update_case_in_place(case_dir, ct=scan)
        assert read_caution_kinds(case_dir).isdisjoint({kind, "not_rechecked"})


@pytest.mark.slow
def test_unjoined_airway_caution_is_removed_by_edit_that_joins_it(tmp_path):
    hu, case_dir = create_small_chest().copy(), tmp_path / "out" / "a"
    hu[:55, :, 28:39][get_true_lumen()[:55, :, 28:39]] = 30  # 22 mm of both left lower branches
    run_inference(save_scan(tmp_path / "a.nii", hu), case_dir.parent, "dense")
    original_mask, _, record = read_result(case_dir)
    assert record["unjoined_components"]
    for voxels, expected in ((erase_right_upper_branch(original_mask), True), (get_true_lumen(), False)):
        save_mask(case_dir / "airway.nii.gz", voxels)
        update_case_in_place(case_dir)
        assert ("unjoined_airway" in read_caution_kinds(case_dir)) == expected


def test_api_warns_once_for_each_caution_at_callers_line(tmp_path):
    segmenter, scan = create_fast_segmenter(tmp_path), save_scan(tmp_path / "a.nii", create_small_chest()[:, :, 12:])
    voxels = get_true_lumen().copy()
    voxels[3:5, 3:5, 3:5] = True
    for kind, function, path in (
        ("lung_cut_off", segmenter.segment, scan),
        ("doubtful_mask", roadmap, save_mask(tmp_path / "b.nii", voxels)),
    ):
        with pytest.warns(CautionWarning, match=f"^{path.stem}: {kind}: ") as records:
            result = function(path)
        assert [record.filename for record in records] == [__file__] * len(result.cautions)
    with warnings.catch_warnings(action="error", category=CautionWarning):
        assert not segmenter.segment(save_scan(scan), tree=False).cautions
