"""Scoring the output directory of an inference run."""

import numpy as np
import pytest
from bundle import compute_dice, read_result, run_bundle
from small_chest import get_true_lumen, run_inference, save_scan

from scripts.io.tables import read_table


def test_inference_output_is_scored_and_refused_scan_scores_zero(tmp_path):
    for name in "ab":
        save_scan(tmp_path / "scans" / f"{name}_0000.nii")
        save_scan(tmp_path / "labels" / f"{name}.nii.gz", get_true_lumen().astype(np.uint8))
    run_inference(tmp_path / "scans", tmp_path / "out")
    (tmp_path / "scans" / "b_0000.nii").write_bytes((tmp_path / "scans" / "a_0000.nii").read_bytes()[:9000])
    run_inference(tmp_path / "scans", tmp_path / "out")
    paths = {"prediction": tmp_path / "out", "reference": tmp_path / "labels", "output_dir": tmp_path / "out"}
    run_bundle("score", **paths)
    scored_row, refused_row = read_table(tmp_path / "out" / "scores.csv")
    assert (scored_row["case"], scored_row["status"], refused_row["case"], refused_row["status"]) == (
        "a",
        "scored",
        "b",
        "refused",
    )
    assert float(scored_row["dsc"]) == pytest.approx(
        100 * compute_dice(read_result(tmp_path / "out" / "a_0000")[0], get_true_lumen()), abs=0.01
    )
    assert float(refused_row["dsc"]) == 0

    save_scan(tmp_path / "labels" / "c.nii.gz", get_true_lumen().astype(np.uint8))
    with pytest.raises(SystemExit, match="the prediction is missing for c"):
        run_bundle("score", **paths)
