"""Routes that continue beyond the airway, on a phantom whose nearest airway does not supply the lesion."""

import json
import weakref
from functools import cache
from itertools import pairwise

import jsonschema
import nibabel as nib
import numpy as np
import pytest
from bundle import run_bundle
from reference_planner import SCHEMA
from scipy import ndimage
from test_routes import build_tree

from benchmarks.chest_phantom import SHAPE, create_phantom, draw_capsule
from scripts.io.masks import Mask
from scripts.io.oriented_scan import OrientedScan
from scripts.planning import Planner, Target, approach
from scripts.planning.approach import NO_VESSEL_NOTE
from scripts.planning.lesion_finding import find_lesion
from scripts.planning.routes import describe_routes
from scripts.segmentation.lung_segmentation import Lungs
from scripts.utils.coordinates import Grid

# Positions are voxel indices, at 1 mm. Each row is a branch's parent, end and radius.
TOP = np.array([110, 45, 199])
BRANCH_ROWS = [
    (None, (110, 45, 125), 8),
    (0, (58, 50, 85), 4.5),
    (0, (155, 45, 110), 5),
    (2, (165, 55, 82), 2),  # supplies the lesion, from 45 mm away
    (2, (190, 22, 100), 3),
    (4, (190, 26, 42), 2),  # passes the lesion at 26 mm
]
LESION = (188, 52, 44)
ARTERY = [(155, 50, 110), (165, 59, 82), (172, 61, 60), LESION]
VEIN = [LESION, (190, 30, 46), (186, 12, 46)]  # crosses branch 5 at a right angle
AFFINE = nib.affines.from_matvec(np.eye(3), -TOP)
CAPSULES = [(TOP if parent is None else BRANCH_ROWS[parent][1], end, radius) for parent, end, radius in BRANCH_ROWS]


def convert_to_lps(voxels):
    return (np.subtract(voxels, TOP) * (-1, -1, 1)).astype(float)


TREE = build_tree(*((parent, convert_to_lps(end), 2 * radius) for parent, end, radius in BRANCH_ROWS))
TARGET = Target("nodule", tuple(convert_to_lps(LESION)))


@cache
def create_lungs(*, has_artery):
    """Return the scan with its mask. Without the artery, a fissure lies between branch 3 and the lesion."""
    hu = create_phantom(CAPSULES)
    mask = hu == -1000
    hu[hu == -700] = -850
    is_tissue = draw_capsule(LESION, LESION, 7)
    for start, end in [*pairwise(VEIN), *(pairwise(ARTERY) if has_artery else ())]:
        is_tissue |= draw_capsule(start, end, 1.5)
    if not has_artery:
        hu[132:212, 53:55, 6:80] = -500
    hu[is_tissue & ~mask] = 30
    hu = ndimage.gaussian_filter(hu, 0.6) + np.random.default_rng(0).integers(-30, 30, SHAPE, np.int16)
    return Lungs(OrientedScan(hu, AFFINE, Grid(SHAPE, AFFINE), 1.0), Mask(mask, AFFINE))


def test_best_route_follows_the_artery_rather_than_the_nearest_airway_or_the_vein():
    plan = Planner()(TREE, [TARGET], create_lungs(has_artery=True))
    jsonschema.validate(json.loads(json.dumps(plan, allow_nan=False)), SCHEMA)
    (target,) = plan["targets"]
    best_route, nearest_route = target["routes"]
    assert (best_route["branches"], nearest_route["branches"]) == ([0, 2, 3], [0, 2, 4, 5])
    assert (target["nearest_airway_mm"], target["notes"]) == (pytest.approx(26, abs=0.2), [])
    extension = best_route["extension"]
    assert (extension["source"], extension["points"][0]) == ("vessel", best_route["points"][-1])
    assert extension["distance_to_edge_mm"] < 2 and extension["distance_to_target_mm"] == pytest.approx(7, abs=2)
    bronchus = [(165, 55, 82), (172, 58, 60), LESION]  # continues branch 3 beside the artery
    bronchus_mm = np.concatenate([np.linspace(*ends) for ends in pairwise(convert_to_lps(bronchus))])
    assert np.linalg.norm(bronchus_mm - np.array(extension["points"])[:, None], axis=2).min(1).max() < 5
    assert best_route["length_mm"] <= sum(TREE.branches[index].length_mm for index in (0, 2, 3)) + 0.01
    assert nearest_route["extension"] is None
    assert f"{extension['length_mm']:.0f} mm along a vessel" in describe_routes(plan)[0]


def test_vein_and_fissure_give_no_extension():
    (target,) = Planner()(TREE, [TARGET], create_lungs(has_artery=False))["targets"]
    assert [route["branches"][-1] for route in target["routes"]] == [3, 5]  # branch 3 heads for the lesion
    assert target["notes"] == [NO_VESSEL_NOTE]
    assert not any(route["extension"] for route in target["routes"])


def test_target_that_an_airway_reaches_has_no_extension_and_no_neighborhood_outlives_its_target(monkeypatch):
    live_counts, live_neighborhoods = [], weakref.WeakSet()

    def record_neighborhood(target, neighborhood):
        if neighborhood:
            live_neighborhoods.add(neighborhood)
            live_counts.append(len(live_neighborhoods))
        return find_lesion(target, neighborhood)

    monkeypatch.setattr(approach, "find_lesion", record_neighborhood)
    targets = [Target(name, tuple(convert_to_lps((165, 55, 82))), diameter_mm=6) for name in "ab"]
    target = Planner()(TREE, targets, create_lungs(has_artery=True))["targets"][-1]
    assert (target["routes"][0]["branches"][-1], target["routes"][0]["extension"]) == (3, None)
    assert NO_VESSEL_NOTE not in target["notes"] and live_counts == [1, 1]


def test_waypoints_select_the_exit_and_need_no_ct():
    waypoints_mm = convert_to_lps([(168, 55, 78), (188, 52, 74)])
    target = Target("t", TARGET.point_mm, diameter_mm=10, waypoints_mm=tuple(map(tuple, waypoints_mm)))
    plan = Planner()(TREE, [target])
    (route,) = plan["targets"][0]["routes"]
    assert route["extension"] == {
        "source": "waypoints",
        "points": convert_to_lps([(165, 55, 82), (168, 55, 78), (188, 52, 74), LESION]).tolist(),
        "length_mm": round(5 + 425**0.5 + 30, 2),
        "distance_to_target_mm": 0,
        "distance_to_edge_mm": 0,
    }
    assert route["branches"][-1] == 3 and "without the CT" in describe_routes(plan)[-1]


@pytest.mark.slow
def test_replanning_without_the_ct_keeps_its_findings_only_for_unchanged_targets(tmp_path):
    lungs = create_lungs(has_artery=True)
    nib.save(nib.Nifti1Image(lungs.scan.hu, AFFINE), tmp_path / "ct.nii")
    nib.save(nib.Nifti1Image(lungs.airways.voxels.astype(np.uint8), AFFINE), tmp_path / "a.nii")
    output_dir, point_text = tmp_path / "out", "LPS:" + ",".join(map(str, TARGET.point_mm))

    def run_roadmap(source, **options):
        run_bundle("roadmap", dataset_dir=source, output_dir=output_dir, outputs="tree,curves", **options)
        return json.loads((output_dir / "a" / "routes.json").read_text())["targets"]

    (original,) = run_roadmap(tmp_path / "a.nii", ct=tmp_path / "ct.nii", targets=point_text)
    extension = original["routes"][0]["extension"]
    markups = json.loads((output_dir / "a" / "routes.mrk.json").read_text())["markups"]
    dashes = np.array(
        [[point["position"] for point in item["controlPoints"]] for item in markups if "not airway" in item["name"]]
    )
    assert dashes[[0, -1], [0, 1]] == pytest.approx(np.array(extension["points"])[[0, -1]], abs=0.02)
    assert np.linalg.norm(dashes[1:, 0] - dashes[:-1, 1], axis=1).min() > 1

    # The same input with another scope reads the CT again, and a saved result alone has no CT to read.
    (expected,) = run_roadmap(tmp_path / "a.nii", ct=tmp_path / "ct.nii", scope_mm=12)
    assert expected["routes"][0]["scope"] != original["routes"][0]["scope"]
    assert run_roadmap(output_dir, scope_mm=4.2) == [original]
    added, kept = run_roadmap(output_dir, targets=f"LPS:-78,-7,-154;{point_text}", scope_mm=12)
    assert kept == expected | {"name": "target 2"} and kept["routes"][0]["extension"] == extension
    assert (added["used_ct"], added["lesion"], added["routes"][0]["extension"]) == (False, None, None)
    assert run_roadmap(output_dir, ct=tmp_path / "ct.nii")[0]["routes"][0]["extension"]["source"] == "vessel"
