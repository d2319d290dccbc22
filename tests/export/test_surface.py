"""`extract_surface` on shapes with a known wall."""

import numpy as np
import pytest
from asymmetric_phantom import (
    AXES,
    BRANCH_SPECS,
    BRIDGED_BRANCH_ID,
    build_asymmetric_phantom,
    build_straight_branch,
    compute_axis_distances_mm,
)
from export_checks import check_surface, convert_to_lps, convert_to_voxels
from mesh_checks import assert_is_one_closed_manifold, compute_mesh_volume, is_inside_mesh
from scipy import ndimage

from scripts.io.masks import Mask
from scripts.tree.surface import extract_surface
from scripts.tree.tree import Tree
from scripts.utils.coordinates import Grid, convert_affine_ras_lps


def extract_tube_surface(voxels, start, end, spacing_mm=(1, 1, 1)):
    """Return the surface of `voxels` and its single straight branch. Voxel (0, 0, 0) is at the LPS origin."""
    affine, branch = (
        convert_affine_ras_lps(np.diag([*spacing_mm, 1.0])),
        build_straight_branch(0, None, 0, start, end, 1.0),
    )
    return extract_surface(Mask(voxels, affine), Tree((branch,), Grid(voxels.shape, affine))), branch


@pytest.mark.parametrize("axes", AXES)
def test_surface_matches_analytic_wall_on_any_grid(axes):
    case_data = build_asymmetric_phantom(AXES[axes])
    surface, branches = case_data.surface, case_data.tree.branches
    check_surface(surface.vertices, surface.faces, case_data)
    assert surface.vertices.dtype == np.float32
    errors_mm = np.min(
        [compute_axis_distances_mm(surface.vertices, branch) - BRANCH_SPECS[branch.id][2] for branch in branches], 0
    )
    assert abs(errors_mm.mean()) < 0.05 and errors_mm.std() < 0.16  # 0.16 mm is 0.2 voxels
    assert set(surface.bridged[surface.branch_ids == BRIDGED_BRANCH_ID]) == {True}
    # The bridged vertices may include part of the parent branch's wall.
    assert compute_axis_distances_mm(surface.vertices[surface.bridged], branches[BRIDGED_BRANCH_ID]).max() < 3.5


def test_single_bridged_point_flags_nearby_vertices():
    case_data = build_asymmetric_phantom()
    branch = case_data.tree.branches[4]
    branch.bridged[12] = True
    flagged_vertices = case_data.surface.vertices[case_data.surface.bridged & (case_data.surface.branch_ids == 4)]
    assert len(flagged_vertices) > 10 and np.linalg.norm(flagged_vertices - branch.points[12], axis=1).max() < 5


def test_trachea_wall_is_not_assigned_to_adjacent_thin_branch():
    case_data = build_asymmetric_phantom()
    trachea_distances_mm = compute_axis_distances_mm(case_data.surface.vertices, case_data.tree.branches[0])
    terminal_distances_mm = compute_axis_distances_mm(case_data.surface.vertices, case_data.tree.branches[3])
    is_above_junction = case_data.surface.vertices[:, 2] > case_data.tree.branches[0].points[-1, 2] + 3
    is_trachea_wall = is_above_junction & (trachea_distances_mm < 6.4)
    assert (terminal_distances_mm[is_trachea_wall] < trachea_distances_mm[is_trachea_wall]).any()
    assert set(case_data.surface.branch_ids[is_trachea_wall]) == {0}
    assert set(case_data.surface.branch_ids[is_above_junction & ~is_trachea_wall]) == {3}


@pytest.mark.parametrize(("slice_mm", "max_error_deg"), [(0.7, 5), (2.5, 8)])  # 22° and 31° without smoothing
def test_oblique_tube_has_no_staircase_artifacts(slice_mm, max_error_deg):
    spacing_mm, start, end = np.array([0.7, 0.7, slice_mm]), np.array([8.0, 8, 8]), np.array([58.0, 14, 38])
    centers = np.moveaxis(np.indices((96, 32, int(48 / slice_mm))), 0, -1) * spacing_mm
    voxels = compute_axis_distances_mm(centers, build_straight_branch(0, None, 0, start, end, 6)) <= 6
    surface, branch = extract_tube_surface(voxels, start, end, spacing_mm)
    corners = surface.vertices[surface.faces]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    fractions = ((corners.mean(1) - start) @ (end - start) / branch.length_mm**2).clip(0, 1)
    expected_normals = corners.mean(1) - start - fractions[:, None] * (end - start)
    errors = np.arctan2(
        np.linalg.norm(np.cross(normals, expected_normals), axis=1), (normals * expected_normals).sum(1)
    )
    assert np.degrees(np.average(errors, weights=np.linalg.norm(normals, axis=1))) < max_error_deg


@pytest.mark.parametrize("slice_mm", [1.0, 2.5])
@pytest.mark.parametrize("step_axes", [[0], [2], [0, 1], [0, 1, 2], [0, 0, 2]])
def test_single_voxel_branch_keeps_its_volume(step_axes, slice_mm):
    path = np.eye(3, dtype=int)[np.resize(step_axes, 36)].cumsum(0)
    voxels, spacing_mm = np.zeros(path.max(0) + 1, bool), np.array([1, 1, slice_mm])
    voxels[tuple(path.T)] = True
    endpoints = path[: len(step_axes)].mean(0) * spacing_mm, path[-len(step_axes) :].mean(0) * spacing_mm
    surface, branch = extract_tube_surface(voxels, *endpoints, spacing_mm)
    assert_is_one_closed_manifold(surface.vertices, surface.faces)
    assert compute_mesh_volume(surface.vertices, surface.faces) == pytest.approx(36 * slice_mm, rel=0.15)
    assert is_inside_mesh(surface.vertices, surface.faces, np.linspace(*branch.points[[0, -1]], 200)).all()


@pytest.mark.parametrize("slice_mm", [0.7, 2.5])
def test_thin_branch_keeps_its_diameter_from_origin_to_tip(slice_mm):
    voxels, spacing_mm = np.zeros((30, 14, 14), bool), np.array([0.7, 0.7, slice_mm])
    voxels[:14] = voxels[:, 7, 7] = True
    surface, _ = extract_tube_surface(voxels, spacing_mm * 7, spacing_mm * (29, 7, 7), spacing_mm)
    plane_points = np.mgrid[6:8:0.05, 6:8:0.05].reshape(2, -1).T
    for x in (14, 15, 16, 17, 22, 27):
        is_inside = is_inside_mesh(surface.vertices / spacing_mm, surface.faces, np.insert(plane_points, 0, x, 1))
        assert np.sqrt(is_inside.sum()) * 0.05 == pytest.approx(1, abs=0.2)


def test_diagonal_voxels_are_joined_along_centerline():
    voxels = np.zeros((12, 12, 12), bool)
    voxels[(np.arange(12),) * 3] = True
    surface, _ = extract_tube_surface(voxels, (0, 0, 0), (11, 11, 11))
    assert_is_one_closed_manifold(surface.vertices, surface.faces)
    assert is_inside_mesh(surface.vertices, surface.faces, np.linspace((0, 0, 0), (11, 11, 11), 200)).all()


def test_surface_encloses_centerline_near_voxel_corners():
    surface, branch = extract_tube_surface(np.ones((1, 1, 12), bool), (0.45, 0.45, -0.4), (-0.45, 0.45, 11.4))
    assert is_inside_mesh(surface.vertices, surface.faces, branch.points).all()


@pytest.mark.parametrize("seed", range(4))
def test_random_component_touching_image_border_gives_closed_manifold(seed):
    labels = ndimage.label(np.random.default_rng(seed).random((14, 15, 16)) < 0.35 + 0.15 * seed)[0]
    voxels = labels == np.bincount(labels[labels > 0]).argmax()
    seed_voxel = np.argwhere(voxels)[0]
    surface, _ = extract_tube_surface(voxels, seed_voxel, seed_voxel + 0.1)
    assert_is_one_closed_manifold(surface.vertices, surface.faces)
    assert compute_mesh_volume(surface.vertices, surface.faces) > 0.9 * voxels.sum()


def test_disconnected_component_is_excluded():
    case_data = build_asymmetric_phantom()
    case_data.mask.voxels[:2, :2, :2] = True
    assert convert_to_voxels(case_data.surface.vertices, case_data.mask).max(1).min() > 3
    assert not is_inside_mesh(
        case_data.surface.vertices, case_data.surface.faces, convert_to_lps(np.zeros((1, 3)), case_data.mask)
    )
