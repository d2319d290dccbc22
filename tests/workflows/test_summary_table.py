"""How runs update `summary.csv`."""

import pytest
from bundle import read_summary, run_bundle
from small_chest import run_inference, save_scan
from workflow_helpers import get_column

from scripts.io.tables import write_table
from scripts.results import summary


def test_summary_keeps_user_rows_and_columns_and_escapes_formulas(scan_dir, output_dir):
    output_dir.mkdir()
    write_table(
        output_dir / "summary.csv", ["case", "status", "remark"], [{"case": "b", "status": "refused", "remark": "x"}]
    )
    scan_dir.mkdir()
    (scan_dir / "=1+1.nii").write_text("not a scan")
    (scan_dir / "summary.csv.nii").write_text("not a scan")
    _, rows = run_inference(scan_dir, output_dir)
    assert get_column(rows, "remark") == {"=1+1": "", "b": "x", "summary.csv-2": ""}
    assert (output_dir / "summary.csv").read_text().splitlines()[1].startswith("'=1+1,refused,")


def test_unrelated_summary_file_is_not_overwritten(scan_dir, output_dir):
    output_dir.mkdir()
    (output_dir / "summary.csv").write_text("patient,age\n1,70\n")
    with pytest.raises(SystemExit, match=r"summary\.csv: is not a summary"):
        run_bundle("inference", dataset_dir=save_scan(scan_dir / "a.nii"), output_dir=output_dir)
    assert (output_dir / "summary.csv").read_text() == "patient,age\n1,70\n"


def test_written_row_count_is_linear_in_batch_size(tmp_path, monkeypatch):
    table, row_counts = summary.Summary(tmp_path), []
    monkeypatch.setattr(
        summary, "write_table", lambda *arguments: (row_counts.append(len(arguments[2])), write_table(*arguments))
    )
    with table.edit_rows() as rows:
        rows.update({str(case): summary.create_summary_row(str(case), "pending") for case in range(1000)})
    for case in range(1000):
        table.add_row(summary.create_summary_row(str(case), "segmented"))
    table.save_rows()
    assert sum(row_counts) <= 25 * 1000
    assert list(get_column(read_summary(tmp_path), "status").values()) == ["segmented"] * 1000
