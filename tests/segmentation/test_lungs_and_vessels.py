"""`Lungs` and `segment_vessels` on phantoms of known geometry."""

from functools import cache

import numpy as np
import pytest
from bundle import compute_dice
from scipy import ndimage

from benchmarks.chest_phantom import draw_capsule
from scripts.io.masks import Mask
from scripts.io.oriented_scan import OrientedScan
from scripts.segmentation import vessels as vessels_module
from scripts.segmentation.lung_segmentation import Lungs
from scripts.segmentation.vessels import segment_vessels
from scripts.utils.coordinates import Grid
from scripts.utils.morphology import compute_bounded_distance
from scripts.utils.sparse_voxels import rasterize_voxels

VOXEL_MM = 2.4
X, Y, Z = np.ogrid[-168:168:VOXEL_MM, -120:120:VOXEL_MM, -130:120:VOXEL_MM]


def draw_ball(x, y, z, radius):
    return (X - x) ** 2 + (Y - y) ** 2 + (Z - z) ** 2 < radius**2


LUNGS = ((abs(X) - 75) / 60) ** 2 + (Y / 85) ** 2 + (Z / 100) ** 2 < 1
AIRWAYS = (X**2 + Y**2 < 7**2) & (Z > 10) | (Y**2 + (Z - 10) ** 2 < 4**2) & (abs(X) < 60)
LESIONS = {
    "enclosed": draw_ball(-80, 30, -20, 18),
    "costal": draw_ball(135, 0, 0, 14) & LUNGS,
    "mediastinal": draw_ball(40, 0, -55, 13) & LUNGS,
}
OTHER_AIR = {
    "trachea": AIRWAYS & (abs(X) < 8),
    "esophagus": (X**2 + (Y + 22) ** 2 < 8**2) & (Z > -90),
    "stomach": draw_ball(-75, 0, -126, 22),
    "ambient": np.broadcast_to((X / 160) ** 4 + (Y / 110) ** 4 > 1, LUNGS.shape),
}


@cache
def create_chest(lung_hu=-860):
    hu = np.where(LUNGS & ~np.any([*LESIONS.values()], 0), lung_hu, 30)
    hu[AIRWAYS | np.any([*OTHER_AIR.values()], 0)] = -1000
    return (hu + np.random.default_rng(0).normal(0, 20, hu.shape)).astype(np.int16)


def create_scan(hu, voxel_mm=VOXEL_MM):
    affine = np.diag([voxel_mm] * 3 + [1.0])
    return OrientedScan(hu, affine, Grid(hu.shape, affine), 0)


def create_lungs(hu, airways=AIRWAYS, voxel_mm=VOXEL_MM):
    scan = create_scan(hu, voxel_mm)
    return Lungs(scan, Mask(airways, scan.affine))


@pytest.mark.parametrize(
    ("scale", "lung_hu"), [(1, -860), (1, -985), (0.35, -480)], ids=["adult", "emphysema", "infant"]
)
def test_lungs_include_lesions_and_exclude_other_air(scale, lung_hu):
    lungs = create_lungs(create_chest(lung_hu), voxel_mm=scale * VOXEL_MM).mask
    assert compute_dice(lungs, LUNGS) > 0.99
    fractions = {name: lungs[lesion].mean() for name, lesion in LESIONS.items()}
    assert min(fractions.values()) > 0.75, fractions
    assert {name for name, air in OTHER_AIR.items() if lungs[air].any()} == set()
    assert not (lungs & ~ndimage.binary_dilation(LUNGS)).any()


def test_lung_without_branches_is_found():
    lungs = create_lungs(create_chest(), AIRWAYS & (X < 10)).mask
    assert compute_dice(lungs, LUNGS) > 0.98


def test_opacified_lung_is_left_out():
    hu = np.where(LUNGS & (X > 0), np.int16(30), create_chest())
    assert compute_dice(create_lungs(hu, AIRWAYS & (X < 10)).mask, LUNGS & (X < 0)) > 0.99


def test_lungs_stop_at_the_padding_of_the_field_of_view():
    is_scanned = X**2 + Y**2 < 120**2
    hu = np.where(is_scanned, create_chest(), np.int16(-1024))
    assert compute_dice(create_lungs(hu).mask, LUNGS & is_scanned) > 0.98


def test_lungs_do_not_leak_through_an_open_chest_wall():
    hu = np.where((X < -100) & (Y**2 + Z**2 < 8**2), np.int16(-1000), create_chest())
    assert compute_dice(create_lungs(hu).mask, LUNGS) > 0.97


def test_box_of_lungs_equals_crop_of_whole_mask():
    lungs = create_lungs(*(volume.repeat(2, 0).repeat(2, 1) for volume in (create_chest(), AIRWAYS)))
    lungs.scan.affine[:2] /= 2
    box = np.s_[151:280, 33:120, 20:71]
    assert np.array_equal(lungs.compute_mask(box), lungs.mask[box])


def test_scan_without_air_has_empty_masks():
    lungs = create_lungs(np.zeros((20, 20, 20), np.int16), rasterize_voxels(np.array([[10, 10, 10]]), (20, 20, 20)))
    assert not lungs.mask.any() and not segment_vessels(lungs.scan, lungs.mask, lungs.airway_voxels).radius_mm.any()


@pytest.mark.parametrize("blood_hu", [40, 300])
def test_vessels_exclude_walls_fissures_and_nodules(blood_hu, monkeypatch):
    def draw_tube(start, end, radius_mm):  # on a grid of 0.4 mm, which is then blurred and halved
        return draw_capsule(np.divide(start, 0.4), np.divide(end, 0.4), radius_mm / 0.4, (128,) * 3)

    lumen, wall = (draw_tube((12, 12, -5), (16, 12, 56), radius_mm) for radius_mm in (1.8, 3))
    tubes = {1.2: draw_tube((36, 6, -5), (44, 26, 56), 1.2), 2.4: draw_tube((12, 17.6, -5), (16, 17.6, 56), 2.4)}
    nodule, fissure = (
        draw_tube((35, 16, 25), (35, 16, 25), 5),
        np.broadcast_to((np.arange(128) == 100)[:, None], wall.shape),
    )
    hu = np.select([lumen, tubes[1.2] | tubes[2.4], wall | nodule | fissure], [-1000, blood_hu, 20], -860)
    hu = ndimage.gaussian_filter(hu.astype(np.float32), 1.2)[::2, ::2, ::2]
    scan = create_scan((hu + np.random.default_rng(0).normal(0, 20, hu.shape)).astype(np.int16), 0.8)
    arguments = scan, np.ones(hu.shape, bool), np.argwhere(lumen[::2, ::2, ::2])

    vessels = segment_vessels(*arguments)

    for radius_mm, tube in tubes.items():
        is_inside = (tube & ~ndimage.binary_dilation(nodule, iterations=6))[::2, ::2, ::2]
        assert vessels.mask[is_inside].mean() > 0.85
        assert np.median(vessels.radius_mm[is_inside]) == pytest.approx(radius_mm, abs=0.25)
    is_near_tube = ndimage.binary_dilation((tubes[1.2] | tubes[2.4])[::2, ::2, ::2], iterations=2)
    assert not (vessels.mask & ~is_near_tube).any()
    monkeypatch.setattr(vessels_module, "MAX_TILE_LENGTH", 40)
    assert compute_dice(segment_vessels(*arguments).mask, vessels.mask) > 0.98


def test_bounded_distance_matches_scipy():
    mask, spacing_mm = np.random.default_rng(0).random((20, 25, 9)) < 0.004, np.array([0.6, 0.7, 2.5])
    expected_mm = ndimage.distance_transform_edt(~mask, spacing_mm).clip(max=5)
    assert np.allclose(compute_bounded_distance(mask, spacing_mm, 5), expected_mm, atol=0.01)
