"""Lesion outlines and biopsy measures, on a phantom whose lungs are boxes and whose lesions are spheres."""

import json
from dataclasses import replace

import jsonschema
import nibabel as nib
import numpy as np
import pytest
from bundle import SHARED_DATA
from nibabel.affines import from_matvec
from reference_planner import SCHEMA
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.tube_phantoms import TubePhantom
from scripts import plan, roadmap
from scripts.io.masks import Mask, read_mask
from scripts.io.oriented_scan import OrientedScan, orient_scan
from scripts.io.scan import read_scan
from scripts.planning import Planner, Target
from scripts.planning.approach import OPAQUE_NOTE, WAYPOINTS_NOTE, find_approach
from scripts.planning.biopsy import compute_c_arm_angles
from scripts.planning.exit_points import ExitPointSelector
from scripts.planning.lesion_finding import OUTSIDE_NOTE, find_lesion
from scripts.planning.neighborhood import Neighborhood
from scripts.planning.targets.lesion import Lesion
from scripts.segmentation.lung_segmentation import Lungs
from scripts.tree.tree import Branch, Tree
from scripts.utils.coordinates import Grid, voxels_to_lps

SHAPE, SPACING_MM = (280, 160, 88), (1, 1, 1.25)
AFFINE = from_matvec(np.diag(SPACING_MM), (-140, -80, -55))
X, Y, Z = np.ogrid[140:-140:-1, 80:-80:-1, -55:55:1.25]  # LPS
LATERAL_PLEURA_MM, POSTERIOR_PLEURA_MM, SUPERIOR_PLEURA_MM = 114.5, 54.5, 44.4
AIRWAYS = TubePhantom.from_branches(
    (0, 0, 50),
    (None, (0, 0, 0), 6),
    (0, (40, 0, 0), 3),
    (0, (-40, 0, 0), 3),
    (1, (65, 0, 0), 1.5),
    (2, (-65, 0, 0), 1.5),
)
SOLID, GROUND_GLASS, PART_SOLID = (74, 0, 0), (-52, 11, 0), (-90, -30, 20)
CAVITARY, ON_PLEURA, ON_VESSEL = (85, -32, -20), (80, 52, 20), (-60, 36, -25)


def is_in_sphere(center, radius_mm):
    return (X - center[0]) ** 2 + (Y - center[1]) ** 2 + (Z - center[2]) ** 2 <= radius_mm**2


@pytest.fixture(scope="module")
def phantom():
    """The tree, and the lungs with their scan and airway mask."""
    hu = np.where((abs(X) < 135) & (abs(Y) < 75) & (np.inf > Z), np.float32(40), np.float32(-1000))
    is_lung = (
        (abs(X) > 15) & (abs(X) < LATERAL_PLEURA_MM) & (abs(Y) < POSTERIOR_PLEURA_MM) & (abs(Z) < SUPERIOR_PLEURA_MM)
    )
    hu[is_lung] = -860
    for center, radius_mm, value_hu in (
        (SOLID, 8, 40),
        (GROUND_GLASS, 8, -600),
        (PART_SOLID, 10, -600),
        (PART_SOLID, 4, 40),
        (CAVITARY, 14, 40),
        (CAVITARY, 9, -1000),
        (ON_PLEURA, 10, 40),
        (ON_VESSEL, 7, 40),
    ):
        hu[is_in_sphere(center, radius_mm) & is_lung] = value_hu
    for x, y, radius_mm in ((-60, 42, 2.3), (-98, 5, 2), (-97, -3, 0.7)):  # vessels along z
        hu[(np.hypot(X - x, Y - y) <= radius_mm) & is_lung] = 40
    lumen = (np.hypot(X, Y) <= 6) & (Z >= 0) | (np.hypot(Y, Z) <= np.where(abs(X) <= 40, 3, 1.5)) & (abs(X) <= 65)
    hu[lumen] = -1000
    hu = ndimage.gaussian_filter(hu, 0.5) + 25 * np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    branches = []
    for index, (parent, (start, end)) in enumerate(zip(AIRWAYS.parents, AIRWAYS.endpoints, strict=True)):
        points = np.linspace(start, end, int(np.linalg.norm(end - start)) + 1)
        diameters_mm, flags = np.full(len(points), 2 * AIRWAYS.radii_mm[index, 0]), np.zeros(len(points), bool)
        branches.append(Branch(index, parent, (index + 1) // 2, points, diameters_mm, diameters_mm, flags, flags))
    grid = Grid(SHAPE, AFFINE)
    scan = OrientedScan(hu.astype(np.int16), AFFINE, grid, 1.25)
    return Tree(tuple(branches), grid), Lungs(scan, Mask(lumen, AFFINE))


def find_lesion_at(lungs, point):
    return find_lesion(Target("target", point), Neighborhood.from_points(lungs, np.array(point), 35))


def plan_target(phantom, target, **options):
    """Return the target's entry in routes.json, and the `biopsy` of its best route."""
    tree, *lungs = phantom
    document = Planner(**options)(tree, [target], *lungs)
    jsonschema.validate(json.loads(json.dumps(document, allow_nan=False)), SCHEMA)
    return document["targets"][0], document["targets"][0]["routes"][0]["biopsy"]


@pytest.mark.parametrize(
    ("center", "radius_mm", "expected_type", "expected_pleura_mm"),
    [
        (SOLID, 8, "solid", LATERAL_PLEURA_MM - 82),
        (GROUND_GLASS, 8, "ground_glass", 52 - 8 - 15.5),
        (PART_SOLID, 10, "part_solid", SUPERIOR_PLEURA_MM - 30),
        (CAVITARY, 14, "solid", POSTERIOR_PLEURA_MM - 46),
        (ON_VESSEL, 7, "solid", POSTERIOR_PLEURA_MM - 43),
        (ON_PLEURA, 10, "solid", 0),
    ],
)
def test_center_and_edge_grow_into_the_same_sphere(phantom, center, radius_mm, expected_type, expected_pleura_mm):
    finding = find_lesion_at(phantom[1], center)
    assert find_lesion_at(phantom[1], (center[0] + radius_mm, *center[1:])).lesion == finding.lesion
    assert (finding.source, finding.type, finding.in_lung, finding.notes) == ("grown", expected_type, True, ())
    assert finding.pleural_distance_mm == pytest.approx(expected_pleura_mm, abs=1.5)
    expected = is_in_sphere(center, radius_mm) & (Y < POSTERIOR_PLEURA_MM)
    voxels = finding.lesion.find_voxels(Grid(SHAPE, AFFINE))
    assert 2 * expected[tuple(voxels.T)].sum() / (len(voxels) + expected.sum()) > 0.85
    boundary_points = finding.lesion.boundary_points_mm
    assert np.linalg.norm(boundary_points - center, axis=1).max() < radius_mm + 2.5
    assert boundary_points[:, 1].max() < POSTERIOR_PLEURA_MM + 1


def test_small_part_solid_lesion_keeps_its_ground_glass(phantom):
    (_, lungs), center = phantom, (40, -35, 20)
    added_hu = 200.0 * is_in_sphere(center, 4.7) + 700 * is_in_sphere(center, 2.5)
    added_hu[90:110, 105:125, 52:68] = ndimage.gaussian_filter(added_hu[90:110, 105:125, 52:68], 0.6)
    scan = replace(lungs.scan, hu=lungs.scan.hu + added_hu.astype(np.int16))
    assert find_lesion_at(Lungs(scan, lungs.airways), center).lesion.radius_mm == pytest.approx(4.7, abs=0.6)


@pytest.mark.parametrize(
    ("point", "expected_in_lung", "expected_note"),
    [
        ((40, -35, 25), True, "No lesion is outlined"),
        ((-60, 42, 20), True, "No lesion is outlined"),
        ((0, 0, 30), False, "in an airway"),
        ((125, 0, 0), False, "Check its coordinates"),
    ],
    ids=["lung", "vessel", "trachea", "chest_wall"],
)
def test_point_without_a_lesion_gets_a_note(phantom, point, expected_in_lung, expected_note):
    finding = find_lesion_at(phantom[1], point)
    assert (finding.to_dict(), finding.in_lung) == (None, expected_in_lung)
    (note,) = finding.notes
    assert expected_note in note
    assert ("coordinates" in note) == (point[0] > LATERAL_PLEURA_MM)


@pytest.mark.slow
@pytest.mark.parametrize(
    "is_opaque", [(X > 15) & (Z > 8), is_in_sphere((115, 0, 20), 50)], ids=["collapsed_lobe", "mass_of_100_mm"]
)
def test_only_points_outside_the_pleural_cavity_get_the_note_about_coordinates(phantom, is_opaque):
    tree, lungs = phantom
    hu = np.where(is_opaque & (abs(X) < 130), np.int16(40), lungs.scan.hu)
    points = {"opaque": (95, 0, 28), "wall": (125, 0, 28), "heart": (0, -30, -20), "abdomen": (80, 0, -52)}
    targets = [Target(name, point) for name, point in points.items()]
    plan = Planner(max_routes=1)(tree, targets, Lungs(replace(lungs.scan, hu=hu), lungs.airways))
    findings = [(target["in_lung"], target["notes"][0]) for target in plan["targets"]]
    assert findings == [(None, OPAQUE_NOTE)] + 3 * [(False, OUTSIDE_NOTE)]
    (route,) = plan["targets"][0]["routes"]
    assert route["branches"][:2] == [0, 1] and route["biopsy"]["needle_line"]["crosses_pleura"] is None


def test_pleura_is_not_measured_past_the_end_of_the_scan(phantom):
    (_, lungs), box = phantom, np.s_[:, :, :56]  # ends at z = 14 mm
    cropped_lungs = Lungs(replace(lungs.scan, hu=lungs.scan.hu[box]), Mask(lungs.airways.voxels[box], AFFINE))
    assert find_lesion_at(cropped_lungs, SOLID).to_dict()["pleural_distance_mm"] is None


def test_pleura_is_nearest_to_the_tip_of_a_long_lesion_in_an_oblique_scan(phantom):
    _, lungs = phantom
    affine = from_matvec(Rotation.from_euler("z", -40, degrees=True).as_matrix()) @ AFFINE
    lesion = Lesion.from_full_mask((X >= 45) & (X <= 112) & (np.hypot(Y - 44, Z) <= 2), affine)
    target = Target("target", tuple(voxels_to_lps(np.array([60, 36, 44]), affine)), lesion)
    lungs = Lungs(replace(lungs.scan, affine=affine), replace(lungs.airways, affine=affine))
    neighborhood = Neighborhood(lungs, np.s_[0:140, 0:160, 0:88])
    assert find_lesion(target, neighborhood).pleural_distance_mm == pytest.approx(LATERAL_PLEURA_MM - 112.5, abs=1)


def test_neighborhood_covers_a_long_lesion(phantom):
    tree, lungs = phantom
    lesion = Lesion.from_full_mask((abs(Y) <= 50) & (np.hypot(X - 66, Z) <= 3), AFFINE)
    neighborhood = find_approach(ExitPointSelector(tree), Target("target", (66, 0, 0), lesion), [], lungs).neighborhood
    assert neighborhood.sample_volume(neighborhood.lung_mask, lesion.boundary_points_mm).all()


@pytest.mark.parametrize(("waypoint", "expected_notes"), [((60, 20, 0), []), ((20, 65, 0), [WAYPOINTS_NOTE])])
def test_waypoints_outside_the_lungs_get_a_note(phantom, waypoint, expected_notes):
    target = Target("target", (40, 30, 0), diameter_mm=8, waypoints_mm=((20, 0, 0), waypoint))
    assert plan_target(phantom, target)[0]["notes"] == expected_notes


@pytest.mark.parametrize("point", [(0, -15, 20), (0, 0, 0)], ids=["mediastinum", "carina"])
def test_vessels_are_unknown_outside_the_lungs(phantom, point):
    _, biopsy = plan_target(phantom, Target("target", point))
    assert (biopsy["vessels"], biopsy["pleura_along_needle_mm"]) == (None, None)


def test_airway_that_ends_at_a_lesion_leads_into_it(phantom):
    target, biopsy = plan_target(phantom, Target("target", SOLID))
    assert (target["radius_mm"], target["notes"]) == (None, [])
    assert target["lesion"]["diameter_mm"] == pytest.approx(16, abs=0.6)
    assert (biopsy["bronchus_sign"], biopsy["vessels"], biopsy["c_arm"]["label"]) == ("into", [], "AP")
    assert biopsy["needle_line"] == {"start": [65, 0, 0], "end": list(SOLID), "length_mm": 9, "crosses_pleura": False}
    assert biopsy["pleura_along_needle_mm"] == pytest.approx(LATERAL_PLEURA_MM - 74, abs=0.6)
    assert (biopsy["catheter"]["beyond_scope_mm"], biopsy["catheter"]["stopped_by"]) == (25, None)


def test_only_the_large_vessel_near_the_needle_is_listed(phantom):
    _, biopsy = plan_target(phantom, Target("target", (-100, 0, 0), waypoints_mm=((-80, 0, 0),)))
    (vessel,) = biopsy["vessels"]
    assert (vessel["diameter_mm"], vessel["distance_mm"]) == pytest.approx((4, 3), abs=0.7)
    assert biopsy["bronchus_sign"] is None


def test_needle_into_the_chest_wall_crosses_the_pleura(phantom):
    _, biopsy = plan_target(phantom, Target("target", (125, 0, 0), diameter_mm=30))
    assert (biopsy["needle_line"]["crosses_pleura"], biopsy["pleura_along_needle_mm"]) == (True, None)


@pytest.mark.parametrize(
    ("center", "expected_sign", "expected_edge_mm"),
    [((55, 0, 3), "into", 0), ((55, 8, 0), "beside", 3), ((55, 12, 0), "none", 7), ((80, 0, 0), "none", 10)],
)
def test_sphere_is_measured_without_the_ct(phantom, center, expected_sign, expected_edge_mm):
    target, biopsy = plan_target(phantom[:1], Target("target", center, diameter_mm=10), catheter_mm=3.5)
    assert (target["in_lung"], target["lesion"]["source"], target["lesion"]["diameter_mm"]) == (None, "diameter", 10)
    assert biopsy["bronchus_sign"] == expected_sign
    assert biopsy["distance_to_edge_mm"] == pytest.approx(expected_edge_mm, abs=0.2)
    assert (biopsy["vessels"], biopsy["pleura_along_needle_mm"], biopsy["needle_line"]["crosses_pleura"]) == (None,) * 3
    assert (biopsy["catheter"]["beyond_scope_mm"], biopsy["catheter"]["stopped_by"]) == (0, "narrow")


def test_mask_that_spares_the_lumen_is_entered(phantom):
    lesion = Lesion.from_full_mask(is_in_sphere((52, 0, 0), 8) & (np.hypot(Y, Z) > 2.5), AFFINE)
    assert plan_target(phantom[:1], Target("target", (52, 5, 0), lesion))[1]["bronchus_sign"] == "into"


def test_bridged_lumen_gives_no_bronchus_sign_and_stops_the_catheter(phantom):
    branches = list(phantom[0].branches)
    is_bridged = branches[3].points[:, 0] > 50
    diameters_mm = np.where(is_bridged, np.nan, 3)
    branches[3] = replace(branches[3], bridged=is_bridged, diameters_mm=diameters_mm, widths_mm=diameters_mm)
    tree = replace(phantom[0], branches=tuple(branches))
    _, biopsy = plan_target([tree], Target("target", (66, 0, 0), diameter_mm=10))
    assert biopsy["bronchus_sign"] == "none"
    assert (biopsy["catheter"]["beyond_scope_mm"], biopsy["catheter"]["stopped_by"]) == (10, "bridged")


@pytest.mark.parametrize(
    ("direction", "expected_label"),
    [
        ((0, 0, 1), "AP"),
        ((np.cos(np.pi / 6), 0.5, 0), "LAO 30°"),  # to the left and back, so the detector is to the left and front
        ((-np.cos(np.pi / 6), 0.5, 0), "RAO 30°"),
        ((0, np.sin(np.pi / 9), np.cos(np.pi / 9)), "AP, cranial 20°"),
        ((0, -np.sin(np.pi / 9), np.cos(np.pi / 9)), "AP, caudal 20°"),
    ],
)
def test_c_arm_angles_of_known_directions(direction, expected_label):
    assert compute_c_arm_angles(np.array(direction))["label"] == expected_label


def test_c_arm_beam_is_perpendicular_within_its_range():
    for direction in np.random.default_rng(0).normal(size=(30, 3)):
        angles = compute_c_arm_angles(direction := direction / np.linalg.norm(direction))
        beam = Rotation.from_euler("xz", [-angles["cranial_deg"], angles["lao_deg"]], degrees=True).apply([0, -1, 0])
        assert abs(beam @ direction) < np.sin(np.radians(1))
        assert abs(angles["cranial_deg"]) <= 30


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:image")  # the cautions about the phantom's tree
def test_api_keeps_the_catheter_and_writes_the_outlines(phantom, tmp_path):
    _, lungs = phantom
    images = [nib.Nifti1Image(volume, AFFINE) for volume in (lungs.airways.voxels.astype(np.uint8), lungs.scan.hu)]
    targets = [{"point_mm": SOLID}, {"point_mm": (40, -35, 25)}, {"point_mm": GROUND_GLASS, "diameter_mm": 12}]
    result = roadmap(images[0], targets, ct=images[1], coordinates="LPS", catheter_mm=1.5)
    files = {path.name: path for path in result.save(tmp_path, outputs="tree,lesions")}
    labels = np.asanyarray(nib.load(files["lesions.nii.gz"]).dataobj)
    assert np.unique(labels).tolist() == [0, 1, 3]
    for label, expected in ((1, is_in_sphere(SOLID, 8)), (3, is_in_sphere(GROUND_GLASS, 6))):
        assert np.count_nonzero((labels == label) != expected) < 0.15 * np.count_nonzero(expected)
    assert plan(files["tree.json"], SOLID, coordinates="LPS")["catheter_mm"] == 1.5


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason=f"the real scans are not in {SHARED_DATA}")
def test_real_ground_glass_on_the_pleura_is_outlined_without_a_note():
    case, point = "lidc-0002", (61, 70, -103)
    scan = orient_scan(read_scan(str(SHARED_DATA / "ct" / f"{case}.nii.gz")))
    finding = find_lesion_at(Lungs(scan, read_mask(SHARED_DATA / "peer" / f"{case}.nii.gz")), point)
    assert (finding.type, finding.notes) == ("ground_glass", ())
    assert 18 < 2 * finding.lesion.radius_mm < 26
    assert finding.pleural_distance_mm < 2
