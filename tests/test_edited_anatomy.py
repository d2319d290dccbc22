"""Slow end-to-end tests on a real scan into which a lesion of known size is edited."""

import subprocess
import sys

import numpy as np
import pytest
from bundle import SHARED_DATA

from scripts import Segmenter

EDIT_SCRIPT = SHARED_DATA.parent / "faults" / "edit_anatomy.py"
TRUE_LENGTHS_MM = {"trachea": 92, "LMB": 46}  # in the unedited scan

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not EDIT_SCRIPT.is_file(), reason=f"{EDIT_SCRIPT} is absent")]


@pytest.mark.parametrize(
    ("case_name", "narrowest_trachea_mm", "kind", "message_start"),
    [
        ("web", 4, "obstruction", "the trachea narrows"),
        ("lmb_membrane", 13.3, "obstruction", "LMB may be closed"),
        ("tracheal_tube", 7.5, "doubtful_mask", "The root branch"),
        ("metal_streaks", 13.3, "metal_artifact", "streak artifacts"),
    ],
)
def test_lesion_is_measured_and_reported_without_a_false_junction(
    case_name, narrowest_trachea_mm, kind, message_start, tmp_path
):
    subprocess.run([sys.executable, EDIT_SCRIPT, tmp_path, case_name], check=True)
    result = Segmenter().segment(tmp_path / f"{case_name}.nii")
    branches = {branch.name: branch for branch in result.tree.branches}
    assert {name: branches[name].length_mm for name in TRUE_LENGTHS_MM} == pytest.approx(TRUE_LENGTHS_MM, rel=0.1)
    assert np.nanmin(branches["trachea"].diameters_mm) == pytest.approx(narrowest_trachea_mm, abs=0.8)
    assert any(item["kind"] == kind and item["message"].startswith(message_start) for item in result.cautions)
