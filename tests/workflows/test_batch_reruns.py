"""Which results a second run into the same output directory keeps, recomputes or archives."""

import hashlib
import json
import os

import numpy as np
import pytest
import torch
from bundle import ROOT, read_result
from scan_files import build_phantom_slices, merge_into_enhanced, write_dicom, write_metaimage
from small_chest import AFFINE, compute_agreement, create_small_chest, get_true_lumen, run_inference, save_scan
from workflow_helpers import get_column, list_mask_cases

from scripts.networks.calibration import CALIBRATION_PATH
from scripts.results import provenance


def create_mirrored_chest():
    return create_small_chest()[::-1]


def test_record_contains_provenance(scan_dir, output_dir):
    run_inference(save_scan(scan_dir / "a.nii"), output_dir, threshold=0.6)
    record = read_result(output_dir / "a")[2]
    assert record["weights_sha256"] == hashlib.sha256((output_dir.parent / "empty.pt").read_bytes()).hexdigest()
    assert record["version"] == json.loads((ROOT / "configs" / "metadata.json").read_text())["version"]
    assert (record["settings"]["threshold"], record["settings"]["inferer"]["window"]) == (0.6, 48)
    assert record["input"]["path"] == str(scan_dir / "a.nii")


def test_rerun_recomputes_only_missing_damaged_or_changed_cases(scan_dir, output_dir):
    for name in ("unchanged", "deleted", "damaged", "changed"):
        save_scan(scan_dir / f"{name}.nii")
    run_inference(scan_dir, output_dir)
    original_mtime_ns = (output_dir / "unchanged" / "airway.nii.gz").stat().st_mtime_ns
    (output_dir / "deleted" / "airway.nii.gz").unlink()
    (output_dir / "damaged" / "airway.nii.gz").write_bytes(b"")
    original_stat = (scan_dir / "changed.nii").stat()
    os.utime(
        save_scan(scan_dir / "changed.nii", create_mirrored_chest()),
        ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns),
    )

    errors, rows = run_inference(scan_dir, output_dir)
    assert not errors and get_column(rows, "kept") == {
        "unchanged": "yes",
        "deleted": "no",
        "damaged": "no",
        "changed": "no",
    }
    assert set(get_column(rows, "status").values()) == {"segmented"}
    assert (output_dir / "unchanged" / "airway.nii.gz").stat().st_mtime_ns == original_mtime_ns
    assert compute_agreement(output_dir / "changed", read_result(output_dir / "unchanged")[0][::-1], AFFINE) > 0.9

    _, rows = run_inference(scan_dir.rename(scan_dir.with_name("moved")), output_dir)
    assert get_column(rows, "kept") == dict.fromkeys(("unchanged", "deleted", "damaged", "changed"), "yes")


@pytest.mark.parametrize("change", ["threshold", "nested", "overlay", "outputs", "weights", "code"])
def test_result_with_different_provenance_is_recomputed(change, scan_dir, output_dir, monkeypatch):
    run_inference(save_scan(scan_dir / "a.nii"), output_dir)
    if change == "weights":  # same path, different content
        torch.save({}, output_dir.parent / "empty.pt", _use_new_zipfile_serialization=False)
    if change == "code":
        monkeypatch.setattr(provenance, "_hash_source_code", lambda: "other")
    options = {"threshold": {"threshold": 0.6}, "nested": {"inferer#batch_size": 1}, "outputs": {"outputs": "preview"}}
    _, rows = run_inference(scan_dir, output_dir, *["dense"] * (change == "overlay"), **options.get(change, {}))
    assert (rows["a"]["status"], rows["a"]["kept"]) == ("segmented", "no")


def test_code_hash_covers_int8_calibration(monkeypatch):
    previous_hash, hash_file = provenance._hash_source_code(), provenance.hash_file
    monkeypatch.setattr(provenance, "hash_file", lambda path: "other" if path == CALIBRATION_PATH else hash_file(path))
    assert provenance._hash_source_code() != previous_hash


def test_change_in_detached_data_file_invalidates_result(scan_dir, output_dir):
    scan_dir.mkdir()
    grid = {"DimSize": "110 90 100", "ElementSpacing": "2 1 2"}
    write_metaimage(scan_dir / "a.mhd", b"", "a.raw", **grid)
    for hu, kept in ((create_small_chest(), "no"), (create_small_chest(), "yes"), (create_mirrored_chest(), "no")):
        (scan_dir / "a.raw").write_bytes(hu.astype("<i2").tobytes(order="F"))
        assert run_inference(scan_dir, output_dir)[1]["a"]["kept"] == kept


def test_separate_runs_on_scans_with_same_name_keep_both_results(scan_dir, output_dir):
    first_scan, second_scan = (
        save_scan(scan_dir / "p1" / "ct.nii"),
        save_scan(scan_dir / "p2" / "ct.nii", create_mirrored_chest()),
    )
    (invalid_scan := scan_dir / "CT.nii").write_text("not a scan")
    for scan in (first_scan, second_scan, invalid_scan, second_scan, first_scan):
        _, rows = run_inference(scan, output_dir)
    assert get_column(rows, "input") == {"ct": str(first_scan), "ct-2": str(second_scan), "CT-3": str(invalid_scan)}
    assert get_column(rows, "kept") == {"ct": "yes", "ct-2": "yes", "CT-3": ""}
    assert "another input has the name" in read_result(output_dir / "ct-2")[2]["notes"][0]

    (output_dir / "summary.csv").unlink()
    assert get_column(run_inference(second_scan, output_dir)[1], "kept") == {"ct-2": "yes"}


def test_datalist_scans_with_same_name_get_separate_directories(scan_dir, output_dir):
    data = [{"image": str(save_scan(scan_dir / patient / "ct.nii"))} for patient in ("p1", "p2")]
    run_inference(None, output_dir, **{"dataset#data": data})
    assert list_mask_cases(output_dir) == ["ct", "ct-2"]


def test_refused_scan_archives_earlier_mask_and_deletes_nothing(scan_dir, output_dir, capsys):
    run_inference(save_scan(scan_dir / "a.nii"), output_dir)
    original_mask_bytes = (output_dir / "a" / "airway.nii.gz").read_bytes()
    (output_dir / "a" / "user_notes.txt").write_text("user content")
    run_inference(scan_dir, output_dir, threshold=0.7)
    assert sorted(file.name for file in (output_dir / "a").iterdir()) == [
        "airway.json",
        "airway.nii.gz",
        "user_notes.txt",
    ]
    errors, rows = run_inference(save_scan(scan_dir / "a.nii", create_small_chest()[:, :, :40]), output_dir)
    assert len(errors) == 1 and rows["a"]["status"] == "refused"
    assert list_mask_cases(output_dir) == [] and (output_dir / "a" / "user_notes.txt").exists()
    assert (output_dir / ".replaced" / "a" / "airway.nii.gz.1").read_bytes() == original_mask_bytes
    assert (output_dir / ".replaced" / "a" / "airway.nii.gz.2").exists()
    assert f"An earlier result was moved to {output_dir / '.replaced' / 'a'}" in capsys.readouterr().out


def test_result_without_provenance_is_recomputed_under_same_name(scan_dir, output_dir):
    (output_dir / "a").mkdir(parents=True)
    (output_dir / "a" / "airway.json").write_text('{"format_version": 1, "case": "a"}')
    (output_dir / "a" / "airway.nii.gz").write_bytes(b"old")
    assert get_column(run_inference(save_scan(scan_dir / "a.nii"), output_dir)[1], "kept") == {"a": "no"}
    assert (output_dir / ".replaced" / "a" / "airway.nii.gz.1").read_bytes() == b"old"


def test_corrected_scan_in_another_format_replaces_result(scan_dir, output_dir):
    run_inference(save_scan(scan_dir / "a.nii", create_mirrored_chest()), output_dir)
    (scan_dir / "a.nii").unlink()
    assert get_column(run_inference(save_scan(scan_dir / "a.nii.gz"), output_dir)[1], "input") == {
        "a": str(scan_dir / "a.nii.gz")
    }
    assert compute_agreement(output_dir / "a", get_true_lumen(), AFFINE) > 0.8
    assert (output_dir / ".replaced/a/airway.nii.gz.1").exists()


@pytest.mark.parametrize(
    "change", [{"input": "x"}, {"input": {"path": 1}}, {"notes": None}, {"files_sha256": {}}], ids=str
)
def test_result_with_invalid_record_is_recomputed(change, scan_dir, output_dir):
    run_inference(save_scan(scan_dir / "a.nii"), output_dir)
    record = {key: value for key, value in (read_result(output_dir / "a")[2] | change).items() if value is not None}
    (output_dir / "a" / "airway.json").write_text(json.dumps(record))
    (output_dir / ("a/airway.nii.gz" if "files_sha256" in change else "summary.csv")).unlink()
    errors, rows = run_inference(scan_dir, output_dir)
    assert not errors and get_column(rows, "kept") == {"a": "no"} and list_mask_cases(output_dir) == ["a"]


def test_output_dir_may_contain_scan_without_extension(scan_dir):
    hu = np.ascontiguousarray(create_small_chest()[::-1, ::-1])
    write_dicom(scan_dir, [merge_into_enhanced(build_phantom_slices(hu, step_mm=(0, 0, 2), PixelSpacing=[1, 2]))])
    assert not run_inference(scan_dir, scan_dir)[0] and list_mask_cases(scan_dir) == ["IM0-2"]
