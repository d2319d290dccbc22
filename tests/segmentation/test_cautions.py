"""The cautions of `CheckQualityd`, on variants of the small chest phantom."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from bundle import read_result
from small_chest import (
    AFFINE,
    LEFT_BRANCHES,
    RIGHT_BRANCHES,
    RIGHT_LOWER_BRANCHES,
    create_small_chest,
    run_inference,
    save_scan,
)

CYST = (((168, 45, 60), (150, 68, 55), 2), ((150, 68, 55), (150, 68, 55), 10))
EXPECTED_CAUTIONS = {  # case name -> caution kind -> substring of its message
    "complete": {},
    "ambient air": {},
    "thick slices": {"thick_slices": "(4 mm)"},
    "cropped bases": {"lung_cut_off": "at the bottom."},
    "cropped right": {"lung_cut_off": "at the right."},
    "circular fov": {"lung_cut_off": "at the left, right"},
    "no left tree": {"missing_side": "the left lung"},
    "no lower lobe": {"missing_lobe": "a lobe may be missing"},
    "main bronchi only": {"short_tree": "unusually short"},
    "leak": {"leak_stopped": "cut off as a leak"},
}


class BatchOutput(NamedTuple):
    directory: Path
    summary_rows: dict
    stdout: str


@pytest.fixture(scope="module")
def batch_output(tmp_path_factory):
    """The output of one run over all cases."""
    root, hu = tmp_path_factory.mktemp("cautions"), create_small_chest()
    x, y = np.indices(hu.shape[:2])
    with_ambient_air = np.random.default_rng(1).integers(-1010, -990, (122, 102, 100), np.int16)
    with_ambient_air[6:-6, 6:-6] = hu
    with_ambient_air[[0, -1]] = -3024
    scans = {
        "complete": hu,
        "ambient air": with_ambient_air,
        "cropped bases": hu[:, :, 12:],
        "cropped right": hu[:102],
        "circular fov": np.where((np.hypot(2 * x - 110, y - 45) < 98)[..., None], hu, -2000),
        "no left tree": create_small_chest(omitted_branches=tuple(LEFT_BRANCHES)),
        "no lower lobe": create_small_chest(omitted_branches=tuple(RIGHT_LOWER_BRANCHES)),
        "main bronchi only": create_small_chest(
            omitted_branches=(*LEFT_BRANCHES[1:], *RIGHT_BRANCHES[1:], *RIGHT_LOWER_BRANCHES)
        ),
        "leak": create_small_chest(extra_branches=CYST),
    }
    for case_name, case_hu in scans.items():
        save_scan(root / "scans" / f"{case_name}.nii", case_hu)
    save_scan(root / "scans" / "thick slices.nii", hu[:, :, ::2], AFFINE @ np.diag([1, 1, 2, 1]))
    with redirect_stdout(io.StringIO()) as stdout:
        errors, summary_rows = run_inference(root / "scans", root / "output")
    assert not errors
    return BatchOutput(root / "output", summary_rows, stdout.getvalue())


@pytest.mark.parametrize("case_name", EXPECTED_CAUTIONS)
def test_cautions_appear_in_record_summary_and_stdout(batch_output, case_name):
    record, expected = read_result(batch_output.directory / case_name)[2], EXPECTED_CAUTIONS[case_name]
    assert [caution["kind"] for caution in record["cautions"]] == list(expected)
    assert batch_output.summary_rows[case_name]["cautions"] == "; ".join(expected)
    for caution in record["cautions"]:
        assert expected[caution["kind"]] in caution["message"]
        assert f"Caution: {caution['message']}" in record["notes"]
        assert caution["message"] in batch_output.stdout


def test_missing_lobe_caution_gives_lobe_position(batch_output):
    (caution,) = read_result(batch_output.directory / "no lower lobe")[2]["cautions"]
    lps_mm = np.array(caution["message"].partition("[")[2].partition("]")[0].split(","), float)
    assert np.linalg.norm(lps_mm * (-1, -1, 1) - AFFINE[:3, 3] - (172, 45, 25)) < 20
