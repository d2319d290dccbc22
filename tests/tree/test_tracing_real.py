"""`Tracer` on third-party masks of real scans."""

import numpy as np
import pytest
from bundle import SHARED_DATA
from scipy import ndimage

from benchmarks.tube_phantoms import count_edges_outside
from scripts.io.masks import read_mask
from scripts.tree import Tracer
from scripts.utils.coordinates import lps_to_voxels

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SHARED_DATA.exists(), reason="the real scans are not available")]
BASELINE_CASES = ["lidc-0002", "lidc-0004", "lungx-ct004", "nsclcrg-r01-001", "rider-1225316081"]


@pytest.mark.parametrize("name", [*(f"peer/{case}" for case in BASELINE_CASES), "labels/aeropath-1"])
def test_trachea_leads_to_both_lungs_and_centerlines_are_inside_mask(name):
    mask = read_mask(SHARED_DATA / f"{name}.nii.gz")
    result = Tracer().trace(mask)
    tree, (trachea, right_bronchus, left_bronchus) = result.tree, result.tree.branches[:3]
    assert result.notes == []
    assert tree.children[0] == [1, 2]
    assert trachea.length_mm > 50
    assert 15 < right_bronchus.length_mm < left_bronchus.length_mm
    assert right_bronchus.points[-1, 0] < trachea.points[-1, 0] < left_bronchus.points[-1, 0]
    for main_bronchus in (right_bronchus, left_bronchus):
        assert min(len(tree.beyond(child)) for child in tree.children[main_bronchus.id]) >= 3
    points = np.concatenate([branch.points for branch in tree.branches]).round(2)
    assert mask.voxels[tuple(np.rint(lps_to_voxels(points, mask.affine)).astype(int).T)].all()
    # Each diagonally attached component forces one edge outside, or two if a point lies near the contact.
    assert count_edges_outside(tree, mask) <= 2 * (ndimage.label(mask.voxels)[1] - 1)
