"""Allocation of output directories to inputs, as the inputs and the summary change between runs."""

import json
import shutil

import pytest
from scan_files import build_phantom_slices, create_marker_phantom, write_dicom, write_nifti

from scripts.errors import InputError
from scripts.io.cases import find_scans
from scripts.io.digest import hash_scan
from scripts.io.tables import read_table
from scripts.results.mask_discovery import find_mask_sources
from scripts.results.name_allocation import allocate_case_directories
from scripts.results.summary import Summary, create_summary_row


@pytest.fixture(autouse=True)
def empty_output_dir(tmp_path):
    (tmp_path / "out").mkdir()


def simulate_run(root, input_path="scans"):
    """Allocate the scans' names, write a stub result for each, and return their inputs by name."""
    summary = Summary(root / "out")
    cases = allocate_case_directories(find_scans(root / input_path), root / "out", summary, is_complete_listing=True)
    for case in cases:
        (directory := root / "out" / case["case"]).mkdir(parents=True, exist_ok=True)
        (directory / "airway.nii.gz").touch()
        record = {"input": {"path": case["input"], "digest": hash_scan(case["image"])}}
        (directory / "airway.json").write_text(json.dumps(record))
        summary.add_row(create_summary_row(case["case"], "segmented", input=case["input"]))
    summary.save_rows()
    return {case["case"]: case["input"].removeprefix(str(root))[1:].replace("\\", "/") for case in cases}


def list_scored_cases(root):
    return [source.case for source in find_mask_sources(root / "out")]


def read_statuses(root):
    return {row["case"]: row["status"] for row in read_table(root / "out" / "summary.csv")}


def test_series_that_joins_a_study_is_superseded(tmp_path):
    write_dicom(tmp_path / "scans/p/thick", build_phantom_slices(step_mm=(0, 0, 3)))
    assert simulate_run(tmp_path) == {"p/thick": "scans/p/thick"}
    write_dicom(tmp_path / "scans/p/thin")
    for _ in range(2):
        assert simulate_run(tmp_path) == {"p": "scans/p"} and list_scored_cases(tmp_path) == ["p"]
        assert read_statuses(tmp_path) == {"p": "segmented", "p/thick": "superseded"}
    assert (tmp_path / "out/.replaced/p/thick/airway.nii.gz.1").exists()

    shutil.rmtree(tmp_path / "scans/p/thin")
    assert simulate_run(tmp_path) == {"p-2/thick": "scans/p/thick"} and list_scored_cases(tmp_path) == [
        "p",
        "p-2/thick",
    ]


@pytest.mark.parametrize("keep_summary", [True, False])
def test_results_of_moved_or_deleted_scans_are_kept(tmp_path, keep_summary):
    for number, name in enumerate(["scans/p1/ct.nii", "scans/p2/ct.nii", "scans/p3/ct.nii"]):
        write_nifti(tmp_path / name, create_marker_phantom() + number)
    simulate_run(tmp_path, "scans/p1")
    simulate_run(tmp_path, "scans/p2")
    shutil.rmtree(tmp_path / "scans/p1")
    (tmp_path / "scans/p2").rename(tmp_path / "moved")
    if not keep_summary:
        (tmp_path / "out/summary.csv").unlink()
    assert list(simulate_run(tmp_path, "scans/p3")) == ["ct-3"] and list(simulate_run(tmp_path, "moved")) == ["ct-2"]
    assert list(simulate_run(tmp_path)) == ["p3/ct"]
    assert list_scored_cases(tmp_path) == ["ct", "ct-2", "ct-3", "p3/ct"] and not (tmp_path / "out/.replaced").exists()


def test_results_of_different_runs_are_not_nested(tmp_path):
    for name in ("first/a.nii", "first/b/c.nii", "scans/a/c.nii", "scans/b.nii"):
        write_nifti(tmp_path / name)
    simulate_run(tmp_path, "first")
    assert simulate_run(tmp_path) == simulate_run(tmp_path) == {"a-2/c": "scans/a/c.nii", "b-2": "scans/b.nii"}


def test_studies_in_one_directory_keep_names_when_others_are_added_or_removed(tmp_path):
    first_study_paths = write_dicom(tmp_path / "scans/mixed", build_phantom_slices(PatientID="B"), "b")
    assert simulate_run(tmp_path) == {"mixed": "scans/mixed"}
    write_dicom(tmp_path / "scans/mixed", build_phantom_slices(PatientID="A"), "a")
    assert simulate_run(tmp_path) == {"mixed": "scans/mixed/b0", "mixed-2": "scans/mixed/a0"}
    for path in first_study_paths:
        path.unlink()
    assert simulate_run(tmp_path) == {"mixed-2": "scans/mixed"} and list_scored_cases(tmp_path) == ["mixed", "mixed-2"]


def test_summary_saved_by_spreadsheet_keeps_its_rows_and_cells(tmp_path):
    converted_names = {"0042": "42", "1-2": "02-Jan", "1.1": "1.1", "1.10": "1.1"}
    for name in converted_names:
        write_nifti(tmp_path / f"scans/{name}.nii")
    simulate_run(tmp_path)
    header, *lines = (table := tmp_path / "out/summary.csv").read_text().splitlines()
    lines = [
        f"{line.replace(name, converted_names[name], 1)},of {name}"
        for name, line in zip(converted_names, lines, strict=True)
    ]
    table.write_text("\n".join([f"{header},remark", *lines[::-1], ",,,,,,,total", ",,,,,,,,no header"]))
    assert list_scored_cases(tmp_path) == list(converted_names)

    simulate_run(tmp_path, "scans/1.1.nii")
    rows = [(row["case"], row["remark"], row["column 9"]) for row in read_table(table)]
    assert rows == [*((name, f"of {name}", "") for name in converted_names), ("", "total", ""), ("", "", "no header")]


def test_summary_with_semicolon_delimiters_is_rejected(tmp_path):
    write_nifti(tmp_path / "scans/a.nii")
    simulate_run(tmp_path)
    (table := tmp_path / "out/summary.csv").write_text(table.read_text().replace(",", ";"))
    for command in (simulate_run, list_scored_cases):
        with pytest.raises(InputError, match="semicolons"):
            command(tmp_path)
