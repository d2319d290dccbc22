"""Route planning on third-party masks of real scans."""

import numpy as np
import pytest
from bundle import SHARED_DATA
from reference_planner import assert_matches_reference

from scripts.errors import InputError
from scripts.io.masks import read_mask
from scripts.planning import Planner, Target
from scripts.planning.targets.reader import read_targets
from scripts.tree.extraction.tracer import Tracer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SHARED_DATA.is_dir(), reason=f"the real masks are not in {SHARED_DATA}"),
]
BASELINE_CASES = ("lidc-0002", "lidc-0004", "lungx-ct004", "nsclcrg-r01-001", "rider-1225316081")
MASKS = [*(f"peer/{name}.nii.gz" for name in BASELINE_CASES), "labels/aeropath-1.nii.gz"]


@pytest.mark.parametrize("mask_file", MASKS)
def test_routes_to_100_targets_stay_inside_the_mask_and_match_the_reference(mask_file):
    mask, rng = read_mask(SHARED_DATA / mask_file), np.random.default_rng(0)
    tree, lps_affine = Tracer()(mask), np.diag([-1, -1, 1, 1]) @ mask.affine
    centerline_points = [
        rng.choice(tree.branches[branch_id].points) for branch_id in rng.choice(len(tree.branches), 100)
    ]
    targets = [Target("t", tuple(point)) for point in rng.normal(centerline_points, 10)]
    plan = Planner()(tree, targets)
    assert_matches_reference(tree, targets, plan)
    points = np.concatenate([route["points"] for target in plan["targets"] for route in target["routes"]])
    voxels = np.rint(np.linalg.solve(lps_affine[:3, :3], (points - lps_affine[:3, 3]).T)).astype(int)
    assert np.count_nonzero(~mask.voxels[tuple(voxels)]) == 0
    # The truncated top of the trachea must not count as a narrowing that stops the scope.
    assert all(target["routes"][0]["scope"]["reach_mm"] > 0 for target in plan["targets"])


@pytest.mark.parametrize("mask_file", MASKS)
def test_airway_mask_is_rejected_as_a_lesion_mask(mask_file):
    with pytest.raises(InputError, match="airway mask"):
        read_targets(SHARED_DATA / mask_file, None, ["scan"])
