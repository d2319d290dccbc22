"""The `score.json` workflow: pairing of predictions with references, output files and errors."""

import sys

import pytest
from bundle import run_bundle
from scoring_helpers import (
    RAS_AFFINE,
    RIGHT_BRONCHUS_BOX,
    SCORE_COLUMNS,
    TRACHEA_BOX,
    TREE_MASK,
    draw_boxes,
    get_scoring_errors,
    parse_score_row,
    run_scoring,
    write_mask,
)

from scripts.export.score_table import get_comparison_image_path
from scripts.io.tables import read_table, write_table

PARTIAL_TREE_MASK = draw_boxes(TRACHEA_BOX, RIGHT_BRONCHUS_BOX)


@pytest.fixture
def directories(tmp_path):
    """The prediction, reference and output directories. None exists yet."""
    return tmp_path / "predicted", tmp_path / "reference", tmp_path / "scores"


def write_masks(directory, *names):
    """Write `TREE_MASK` under each name."""
    for name in names:
        write_mask(directory / f"{name}.nii.gz")


def write_inference_output(directory, cases_with_mask, statuses):
    """Imitate an inference output directory. `statuses` are the (case, status) rows of its `summary.csv`."""
    for case in cases_with_mask:
        write_mask(directory / case / "airway.nii.gz")
        (directory / case / "airway.json").write_text("{}")
    rows = [
        {"case": case, "status": status, "cause": "no trachea" * (status == "refused")} for case, status in statuses
    ]
    write_table(directory / "summary.csv", ("case", "status", "cause"), rows)


def test_directories_pair_by_name_and_summary_includes_every_row(directories, capsys):
    prediction_dir, reference_dir, output_dir = directories
    write_masks(reference_dir, "a", "b_0000", "site/=c")
    write_masks(prediction_dir, "a_0000", "0-unlabelled")
    write_mask(prediction_dir / "b.nii", draw_boxes())
    write_mask(prediction_dir / "site/=c.nii", PARTIAL_TREE_MASK)
    rows = run_scoring(*directories)
    sensitivities = {case: row["sensitivity"] for case, row in rows.items()}
    assert sensitivities == {"a": 100, "b_0000": 0, "site/=c": 73.3333}
    assert rows["b_0000"]["status"] == "empty" and not any(rows["b_0000"][column] for column in SCORE_COLUMNS)
    assert all(get_comparison_image_path(output_dir, case).is_file() for case in rows)
    summary = {row.pop("score"): parse_score_row(row) for row in read_table(output_dir / "scores_summary.csv")}
    assert summary["precision"] == {"mean": 66.6667, "deviation": 47.1405, "cases": 3}
    assert "because there is no reference: 0-unlabelled" in capsys.readouterr().out


def test_inference_output_directory_is_valid_prediction_and_output_directory(directories):
    prediction_dir, reference_dir, _ = directories
    write_masks(reference_dir, "a", "p1/1.10", "stale", "refused")
    statuses = [("a_0000", "segmented"), ("p1/1.10", "segmented"), ("stale", "refused"), ("refused", "refused")]
    write_inference_output(prediction_dir, ["a_0000", "p1/1.10", "stale"], statuses)
    write_masks(prediction_dir / "a_0000", "ct")
    original_summary = (prediction_dir / "summary.csv").read_bytes()
    rows = run_scoring(prediction_dir, reference_dir, prediction_dir)
    assert {case: row["dsc"] for case, row in rows.items()} == {"a": 100, "p1/1.10": 100, "stale": 0, "refused": 0}
    for row in rows["stale"], rows["refused"]:
        assert (row["status"], row["cause"], row["reference_branches"]) == ("refused", "no trachea", 3)
        assert not any(row[column] for column in SCORE_COLUMNS)
    assert run_scoring(prediction_dir, reference_dir, prediction_dir) == rows
    assert (prediction_dir / "summary.csv").read_bytes() == original_summary
    for relative_path in "stale", "stale/airway.nii.gz":
        stale_rows = run_scoring(prediction_dir / relative_path, reference_dir / "stale.nii.gz", prediction_dir)
        assert stale_rows["stale"]["status"] == "refused"


def test_all_missing_predictions_are_reported_before_scoring(directories):
    prediction_dir, reference_dir, output_dir = directories
    write_masks(reference_dir, "valid", "unlisted", "errored", "queued", "deleted")
    statuses = [("valid", "segmented"), ("errored", "failed"), ("queued", "pending"), ("deleted", "segmented")]
    write_inference_output(prediction_dir, ["valid", "errored", "unmatched"], statuses)
    (line,) = get_scoring_errors(*directories)
    assert all(
        substring in line
        for substring in ("unlisted", "errored (status 'failed' in summary.csv)", "queued (", "deleted (")
    )
    assert "without a reference: unmatched" in line and not output_dir.exists()


def test_all_invalid_files_are_reported_and_stale_tables_are_deleted(directories):
    prediction_dir, reference_dir, _ = directories
    for directory in prediction_dir, reference_dir:
        write_masks(directory, "a", "b", "c", "d", "e")
    run_scoring(*directories)
    write_mask(prediction_dir / "a.nii.gz", TREE_MASK, RAS_AFFINE + (RAS_AFFINE > 50) * 0.5)
    write_mask(reference_dir / "b.nii.gz", draw_boxes())
    write_mask(reference_dir / "c.nii.gz", draw_boxes((3, 3, 3)))
    (prediction_dir / "e.nii.gz").write_text("not a mask")
    expected_messages = (
        "not on the grid",
        "b: the reference is empty",
        "c: the reference has no centerline",
        "e.nii.gz: is not a NIfTI",
    )
    error_lines = get_scoring_errors(*directories)
    assert all(message in line for message, line in zip(expected_messages, error_lines, strict=True))


@pytest.mark.parametrize("label_directory", ["labels", "labelsTr"])
def test_dataset_root_resolves_to_its_label_directory(directories, label_directory):
    prediction_dir, reference_dir, _ = directories
    write_masks(reference_dir, f"{label_directory}/a", "imagesTr/a_0000")
    write_masks(prediction_dir, "a_0000")
    (prediction_dir / "summary.csv").write_text("case,dice\na,0.9\n")  # written by another tool
    assert list(run_scoring(*directories)) == ["a"]


def test_file_against_directory_scores_only_matching_case(directories):
    prediction_dir, reference_dir, output_dir = directories
    write_masks(reference_dir, "a", "b")
    write_masks(prediction_dir, "a_0000", "c")
    assert "has no reference named c" in get_scoring_errors(prediction_dir / "c.nii.gz", reference_dir, output_dir)[0]
    assert "missing for b" in get_scoring_errors(prediction_dir, reference_dir / "b.nii.gz", output_dir)[0]
    assert list(run_scoring(prediction_dir / "a_0000.nii.gz", reference_dir, output_dir)) == ["a"]
    assert list(run_scoring(prediction_dir, reference_dir / "a.nii.gz", output_dir)) == ["a"]


def test_invalid_options_give_one_line_errors(directories):
    prediction_dir, reference_dir, output_dir = directories
    write_masks(reference_dir, "a")
    assert "give --prediction" in get_scoring_errors(None, reference_dir, output_dir)[0]
    assert "cannot be read" in get_scoring_errors(prediction_dir, reference_dir, output_dir)[0]
    prediction_dir.mkdir()
    assert "no mask found" in get_scoring_errors(prediction_dir, reference_dir, output_dir)[0]
    assert "output_dir" in get_scoring_errors(reference_dir, reference_dir, reference_dir / "a.nii.gz")[0]
    write_mask(reference_dir / "a.nii")
    assert "a: ambiguous" in get_scoring_errors(reference_dir, reference_dir, output_dir)[0]


def test_relative_paths_are_not_parsed_as_literals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_masks(tmp_path, "1.10/a", "2024_01/a")
    monkeypatch.setattr(sys, "argv", ["run", "--prediction", "1.10", "--reference=2024_01", "--output_dir", "out#2"])
    run_bundle("score", prediction=1.1, reference=202401, output_dir="out")
    assert (tmp_path / "out#2" / "scores.csv").is_file()
