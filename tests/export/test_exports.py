"""Label maps, meshes and curves of a phantom on flipped, permuted and oblique grids."""

from dataclasses import replace

import numpy as np
import pytest
from asymmetric_phantom import AXES, ORIGIN, build_asymmetric_phantom
from export_checks import check_curves, check_label_map, check_meshes, convert_to_voxels, sample_at_points
from mesh_checks import read_glb

from scripts.export.curves import write_curves
from scripts.export.label_maps import write_label_maps
from scripts.export.meshes import write_glb, write_stl
from scripts.planning.routes import Planner
from scripts.planning.targets.target import Target


@pytest.fixture(params=AXES)
def case_data(request):
    """The phantom on each grid."""
    return build_asymmetric_phantom(AXES[request.param])


def test_label_maps_have_documented_values(case_data, tmp_path):
    case_data.mask.voxels[0, 0, 0] = True  # a disconnected voxel
    case_data.mask.voxels[tuple(np.rint(convert_to_voxels(ORIGIN, case_data.mask)).astype(int))] = False  # a hole
    write_label_maps(case_data, tmp_path)
    lobes, generations = (
        check_label_map(tmp_path / f"{name}.nii.gz", case_data.mask) for name in ("lobes", "generations")
    )
    sample_points = [branch.interpolate_point(0.85 * branch.length_mm) for branch in case_data.tree.branches]
    assert sample_at_points(sample_points, lobes, case_data.mask).tolist() == [6, 6, 7, 7, 1, 5, 5]
    assert sample_at_points(sample_points, generations, case_data.mask).tolist() == [1, 2, 2, 3, 3, 3, 4]
    assert (lobes[0, 0, 0], generations[0, 0, 0]) == (7, 255)
    table = [line.split() for line in (tmp_path / "lobes.ctbl").read_text().splitlines()[1:]]
    assert [row[1] for row in table] == ["background", "RUL", "RML", "RLL", "LUL", "LLL", "central", "unassigned"]
    assert table[1] == ["1", "RUL", "230", "159", "0", "255"]


def test_meshes_align_with_mask(case_data, tmp_path):
    write_stl(case_data, tmp_path)
    write_glb(case_data, tmp_path)
    check_meshes(tmp_path, case_data)
    assert b"SPACE=LPS" in (tmp_path / "airway.stl").read_bytes()[:80]


def test_glb_has_gltf_axes_in_meters_and_lobe_colors(tmp_path):
    case_data = build_asymmetric_phantom()
    write_glb(case_data, tmp_path)
    matrix, attributes, _ = read_glb(tmp_path / "airway.glb")
    left, posterior, superior = 10, 20, 30
    np.testing.assert_allclose(matrix @ [left, posterior, superior, 1], [0.01, 0.03, -0.02, 1])
    endpoints = [case_data.tree.branches[branch_id].points[-1] for branch_id in (4, 6)]
    lobe_vertex, bridged_vertex = (
        np.linalg.norm(attributes["POSITION"] - endpoint, axis=1).argmin() for endpoint in endpoints
    )
    assert attributes["COLOR_0"][lobe_vertex].tolist() == [202, 88, 0, 255]  # #e69f00, in linear RGB
    assert attributes["COLOR_0"][bridged_vertex].tolist() == [196, 0, 3, 255]


def test_centerline_curves_are_named_and_subsampled(case_data, tmp_path):
    write_curves(case_data, tmp_path)
    curves = check_curves(tmp_path / "centrelines.mrk.json", case_data.mask)
    np.testing.assert_allclose(curves.pop("6 in LLL unobserved 1"), case_data.tree.branches[6].points, atol=0.006)
    assert [*curves][:2] + [*curves][4:] == ["0 trachea", "1 in no lobe", "4 RUL", "5 LLL", "6 in LLL (bridged)"]
    for points, branch in zip(curves.values(), case_data.tree.branches, strict=True):
        np.testing.assert_allclose(points[[0, -1]], branch.points[[0, -1]], atol=0.006)
        assert len(points) <= 4
    assert not (tmp_path / "routes.mrk.json").exists()


def test_route_curves_preserve_length_and_mark_bridged_routes(tmp_path):
    case_data = build_asymmetric_phantom(AXES["oblique"])
    targets = [Target("é", (20.0, -115.0, 258.0)), Target("distal target", (64.0, -120.0, 242.0))]
    plan = Planner()(case_data.tree, targets)
    write_curves(replace(case_data, plan=plan), tmp_path)
    curves = check_curves(tmp_path / "routes.mrk.json", case_data.mask)
    assert curves["targets"].tolist() == [[20, -115, 258], [64, -120, 242]]
    assert len(curves) == 1 + sum(len(target["routes"]) for target in plan["targets"])
    for name, target in zip(["é route 1", "distal target route 1 (bridged)"], plan["targets"], strict=True):
        length_mm = np.linalg.norm(np.diff(curves[name], axis=0), axis=1).sum()
        assert length_mm == pytest.approx(target["routes"][0]["length_mm"], rel=0.01)
