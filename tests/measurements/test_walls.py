"""`measure_branches` on tubes with known walls, and on a real scan against its degraded copies."""

from dataclasses import replace

import numpy as np
import pytest
from bundle import SHARED_DATA
from nibabel.affines import from_matvec
from scipy import ndimage

from benchmarks.perturbed import perturb_scan
from benchmarks.wall_phantoms import Tube, compute_centers, create_scan, create_tree, render_tubes
from benchmarks.walls import check_phantoms, get_column
from scripts.io.masks import read_mask
from scripts.io.oriented_scan import orient_scan
from scripts.io.scan import read_scan
from scripts.measurements.walls import BranchWall, measure_branches
from scripts.tree import Tracer

SPACING_MM = np.array([0.7, 0.7, 1.0])
OBLIQUE, STEEP = np.array([2, 2, 1]) / 3, np.array([1, 4, 8]) / 9
TUBES = [Tube(10, 1.2, STEEP), Tube(4, 0.5, OBLIQUE, vessel_mm=4, vessel_hu=300), Tube(2.5, 0.8, STEEP, lung_hu=-600)]


def create_case(tubes, kernel="standard", spacing_mm=SPACING_MM, noise_hu=30):
    rng = np.random.default_rng(0)
    scan = create_scan(render_tubes(tubes, kernel, spacing_mm), spacing_mm, noise_hu, rng)
    return create_tree(tubes, scan, rng), scan


@pytest.fixture(scope="module")
def case():
    return create_case(TUBES, "smooth")


@pytest.fixture(scope="module")
def result(case):
    return measure_branches(*case)


def test_measures_match_tube_geometry(result):
    for tube, wall in zip(TUBES, result.branches, strict=True):
        outer_mm = tube.lumen_mm + 2 * tube.wall_mm
        assert wall.wall_thickness_mm == pytest.approx(tube.wall_mm, abs=0.06)
        assert (wall.lumen_diameter_mm, wall.outer_diameter_mm) == pytest.approx((tube.lumen_mm, outer_mm), abs=0.15)
        assert wall.lumen_perimeter_mm == pytest.approx(np.pi * tube.lumen_mm, rel=0.05)
        assert wall.lumen_area_mm2 == pytest.approx(np.pi / 4 * tube.lumen_mm**2, rel=0.1)
        assert wall.wall_area_mm2 == pytest.approx(np.pi / 4 * (outer_mm**2 - tube.lumen_mm**2), rel=0.1)
        assert wall.wall_area_percent == pytest.approx(100 * (1 - (tube.lumen_mm / outer_mm) ** 2), abs=3)
    assert result.branches[0].wall_coverage > 0.9
    assert 0.4 < result.branches[1].wall_coverage < 0.8
    assert result.blur_mm == pytest.approx(0.7, abs=0.05)
    assert result.noise_hu == pytest.approx(30, rel=0.1)
    assert result.cautions == ()


def test_section_is_centered_on_tube_and_omits_vessel_directions(case, result):
    tube, section = TUBES[1], result.branches[1].section
    offset_mm = section.center * (-1, -1, 1) - compute_centers(case[1], len(TUBES))[1]
    assert np.linalg.norm(offset_mm @ tube.axes) < 0.15
    angles = np.linspace(0, 2 * np.pi, len(section.inner_mm), endpoint=False)
    cosines = np.column_stack([np.cos(angles), np.sin(angles)]) @ section.axes * (-1, -1, 1) @ tube.axes[:, 0]
    assert np.isnan(section.outer_mm[cosines > 0.8]).all()
    assert section.outer_mm[cosines < 0] == pytest.approx(2.5, abs=0.25)
    assert section.inner_mm == pytest.approx(2, abs=0.25)


def test_edge_enhancing_kernel_with_clipped_noise_meets_accuracy_targets():
    sharp = measure_branches(*create_case(TUBES, "edge-enhancing", noise_hu=60))
    errors_mm = get_column(sharp, "wall_thickness_mm") - [tube.wall_mm for tube in TUBES]
    assert abs(errors_mm.mean()) <= 0.1
    assert np.abs(errors_mm).max() <= 0.12
    assert sharp.blur_mm < 0.35
    assert sharp.noise_hu == pytest.approx(60, rel=0.1)


def test_unmeasurable_values_are_none():
    tubes = [TUBES[0], Tube(4, 1, STEEP, lung_hu=30), Tube(1, 0.3, STEEP), Tube(4, 0, STEEP), Tube(4, 1, STEEP)]
    tree, scan = create_case(tubes)
    tree.branches[4].bridged[:] = True
    _, consolidated, *others = measure_branches(tree, scan).branches
    assert consolidated.lumen_diameter_mm == pytest.approx(4, abs=0.2)
    assert (consolidated.wall_thickness_mm, consolidated.wall_area_percent) == (None, None)
    assert np.isnan(consolidated.section.outer_mm).all()
    assert others == [BranchWall()] * 3


def test_branches_outside_scan_are_none_with_caution(case):
    tree, scan = case
    result = measure_branches(tree, replace(scan, affine=from_matvec(np.eye(3), (500, 0, 0)) @ scan.affine))
    assert result.branches == (BranchWall(),) * 3
    assert (result.blur_mm, result.noise_hu, len(result.cautions)) == (None, None, 1)


@pytest.mark.parametrize("kind", ["spacing", "overlap", "resampled"])
def test_thick_slices_give_caution_and_image_quality_only(case, kind):
    tree, scan = create_case(TUBES, "smooth", np.array([0.7, 0.7, 2.5])) if kind == "spacing" else case
    if kind == "overlap":
        scan = replace(scan, slice_thickness_mm=2.5)
    elif kind == "resampled":
        scan = replace(scan, hu=ndimage.uniform_filter1d(scan.hu, 5, axis=2))
    result = measure_branches(tree, scan)
    assert result.branches == (BranchWall(),) * 3
    assert ("blurred" if kind == "resampled" else "2.5 mm") in result.cautions[0]
    assert result.blur_mm == pytest.approx(0.7, abs=0.15)
    assert result.noise_hu > 0


@pytest.mark.slow
def test_phantoms_meet_targets():
    assert [check.target for check in check_phantoms() if not check.is_met] == []


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the real scans are not available")
def test_real_walls_are_unchanged_by_smoothing_and_noise():
    tree = Tracer()(read_mask(SHARED_DATA / "wingsnet" / "lidc-0002.nii.gz"))
    scan = orient_scan(read_scan(SHARED_DATA / "ct" / "lidc-0002.nii.gz"))
    expected_mm = get_column(measure_branches(tree, scan), "wall_thickness_mm")
    for perturbation in ("smoothed", "noisy"):
        hu = perturb_scan(scan.hu.astype(np.float32), scan.spacing_mm, perturbation)[0].clip(-1024)
        ratios = get_column(measure_branches(tree, replace(scan, hu=hu)), "wall_thickness_mm") / expected_mm
        assert np.isfinite(ratios).mean() > 0.7
        assert np.nanmedian(ratios) == pytest.approx(1, abs=0.03)


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the real scans are not available")
def test_real_5_mm_slices_have_no_walls_after_resampling_even_if_blur_is_underestimated(monkeypatch):
    monkeypatch.setattr("scripts.measurements.walls.MAX_VARIANCE_MM2", np.inf)
    tree = Tracer()(read_mask(SHARED_DATA / "wingsnet" / "lidc-0004.nii.gz"))
    scan = orient_scan(read_scan(SHARED_DATA / "ct" / "lidc-0004.nii.gz"))
    assert not measure_branches(tree, scan).cautions
    for start in range(0, scan.hu.shape[2], 4):
        scan.hu[..., start : start + 4] = scan.hu[..., start : start + 4].mean(2, keepdims=True)
    result = measure_branches(tree, replace(scan, hu=ndimage.uniform_filter1d(scan.hu, 4, axis=2)))
    assert set(result.branches) == {BranchWall()} and "blurred" in result.cautions[0]
