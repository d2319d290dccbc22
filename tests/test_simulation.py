"""The chest simulator: anatomy, diseases, scanner model and labels."""

import numpy as np
import pytest
import torch
from bundle import build_component
from nibabel.affines import apply_affine
from scipy import ndimage

from scripts.errors import InputError
from scripts.losses import IGNORE_INDEX
from scripts.simulation.anatomy import generate_chest
from scripts.simulation.disease import diseased
from scripts.simulation.labelling import Labelling
from scripts.simulation.scanner import Scanner
from scripts.simulation.scans import simulate_patch, simulate_scan
from scripts.simulation.tissue import compute_wall_fractions
from scripts.simulation.tubes import Tubes, compute_distance_field, compute_occupancy, compute_subvoxel_occupancy
from scripts.utils.resampling import resample_box

MID_TRACHEA_MM = np.array([0.0, 8, 50])


@pytest.mark.parametrize("seed", range(5))
def test_resampling_reproduces_linear_ramp(seed):
    rng = np.random.default_rng(seed)
    slope, step, corner = rng.normal(size=3), rng.uniform(0.2, 2, 3), rng.integers(20, 24, 3)
    volume = torch.from_numpy(np.moveaxis(np.indices((80, 70, 75)), 0, -1) @ slope)
    expected = (np.moveaxis(np.indices((6, 7, 8)), 0, -1) + corner) * step @ slope
    with torch.autocast("cpu", enabled=seed % 2 == 1):  # a caller's autocast must not round the HU
        assert np.allclose(resample_box(volume, step, corner, (6, 7, 8)), expected, atol=0.08)


def test_window_sampler_scales_hu_ranges_and_replicates_edge():
    window = build_component("window_sampler")(
        torch.full((5, 5, 5), -675), np.ones(3), np.array([-20, 0, 30]), np.full(3, 8)
    )
    assert np.allclose(window[0], 0.5, atol=1e-5)
    assert np.allclose(window[1], (-675 + 350) / 700, atol=1e-5)


@pytest.mark.parametrize("flattening", [0, 0.4])
@pytest.mark.parametrize("radius", [0.3, 0.7, 1.5, 6])
def test_occupancy_sums_to_true_cross_section_area(radius, flattening):
    ends = np.array([[(14.2, 15.1, -10), (17.9, 17.3, 70)]])
    tube = Tubes(ends, np.full((1, 2), radius), np.array([[flattening, 0, 0]]))
    occupancy = compute_occupancy(*compute_distance_field(tube, (32, 32, 60), 2))
    assert occupancy.sum() / 60 == pytest.approx(np.pi * radius**2, rel=0.06)
    assert compute_subvoxel_occupancy(tube, (32, 32, 60)).sum() / 60 == pytest.approx(np.pi * radius**2, rel=0.02)


@pytest.mark.parametrize("seed", range(8))
def test_airway_tree_has_human_layout(seed):
    chest = generate_chest(seed)
    x, y, z = ({name: point[axis] for name, point in chest.landmarks_mm.items()} for axis in range(3))
    assert x["LMB"] < 0 < x["RMB"] < -x["LMB"]  # the left main bronchus is the longer
    assert z["RB1"] > z["RB6"] > z["RB10"]
    assert y["RB5"] > y["RB6"] and y["LB3"] > y["LB6"]
    points, radii, lengths = chest.airways.sample_centerlines(1.0)
    assert 2000 < lengths.sum() < 12000
    assert (chest.thorax.compute_lung_distance_mm(points[radii < 1.5]) < 0).mean() > 0.9


def test_patch_is_determined_by_seed():
    first_patch, repeated_patch, other_patch = (
        simulate_patch(
            generate_chest(1), np.full(3, 24), np.full(3, 0.7), Scanner(), np.random.default_rng(seed), radii_mm=(1, 3)
        )
        for seed in (5, 5, 6)
    )
    assert torch.equal(first_patch[0], repeated_patch[0]) and np.array_equal(first_patch[1], repeated_patch[1])
    assert not np.array_equal(first_patch[1], other_patch[1])


def test_label_and_image_match_true_centerlines(chest):
    points, radii, _ = chest.chest.airways.sample_centerlines(1.0)
    voxels = (points - chest.affine[:3, 3]) / np.diag(chest.affine)[:3]
    in_view = ((voxels > 12) & (voxels < np.array(chest.hu.shape) - 13)).all(1)
    large_airway_index = tuple(np.rint(voxels[in_view & (radii > 2)]).astype(int).T)
    assert chest.label[large_airway_index].all()
    assert np.median(chest.hu[large_airway_index]) == pytest.approx(-1000, abs=25)
    depth_mm = ndimage.distance_transform_edt(chest.label, np.diag(chest.affine)[:3])[large_airway_index]
    # The ratio is below 1 because an elliptical lumen has a minor radius below its nominal radius.
    assert np.median(depth_mm / radii[in_view & (radii > 2)]) == pytest.approx(0.95, abs=0.12)


def test_scanner_preserves_mean_and_adds_configured_noise():
    image = Scanner(slice_step_mm=2.5, noise_hu=30).acquire_scan(
        torch.full((60, 60, 51), -500.0), np.ones(3), np.random.default_rng(0)
    )
    assert image.shape == (75, 75, 21)
    assert (image.mean(), image.std()) == pytest.approx((-500, 30), abs=1.5)


def simulate_pair(disease, near_mm, seed=0):
    chest = generate_chest(1)
    diseased_chest = diseased(chest, [disease], near_mm, np.random.default_rng(seed))
    return [
        simulate_scan(1, chest=variant, bounds_mm=near_mm + np.array([[-20], [20]]))
        for variant in (chest, diseased_chest)
    ]


@pytest.mark.parametrize(("disease", "airway"), [("plug", "RB10"), ("stenosis", "BI")])
def test_obstruction_is_dense_and_unlabeled(disease, airway):
    healthy_scan, abnormal_scan = simulate_pair(disease, generate_chest(1).landmarks_mm[airway])
    assert abnormal_scan.label.sum() < healthy_scan.label.sum() - 20
    assert np.median(abnormal_scan.hu[healthy_scan.label & ~abnormal_scan.label]) > -200


def test_bronchiectasis_widens_labeled_lumen():
    healthy_scan, abnormal_scan = simulate_pair("bronchiectasis", generate_chest(1).landmarks_mm["RB10"] - (0, 10, 20))
    assert abnormal_scan.label.sum() > 1.3 * healthy_scan.label.sum()
    assert np.median(abnormal_scan.hu[abnormal_scan.label]) < -800


@pytest.mark.parametrize(("disease", "near_mm"), [("honeycombing", (70, -60, -80)), ("intubation", (0, 10, 60))])
def test_airway_mimic_changes_image_but_not_label(disease, near_mm):
    healthy_scan, abnormal_scan = simulate_pair(disease, np.array(near_mm, float))
    assert (abnormal_scan.hu > healthy_scan.hu + 250).sum() > 200
    assert np.array_equal(abnormal_scan.label, healthy_scan.label)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("disease", ["web", "posterior_collapse", "narrowing"])
def test_central_disease_reduces_lumen_without_occluding_trachea(disease, seed):
    healthy_scan, abnormal_scan = simulate_pair(disease, MID_TRACHEA_MM, seed)
    assert abnormal_scan.label.sum() < healthy_scan.label.sum() - 100
    assert np.median(abnormal_scan.hu[healthy_scan.label & ~abnormal_scan.label]) > -500
    components = ndimage.label(abnormal_scan.label)[0]
    assert set(components[..., 0].ravel()) & set(components[..., -1].ravel()) - {0}


def test_open_tube_has_plastic_wall_and_air_along_its_axis():
    healthy_scan, abnormal_scan = simulate_pair("open_tube", MID_TRACHEA_MM, seed=1)
    start_mm, tip_mm = abnormal_scan.chest.tracheal_tube.ends[-1]
    axis_mm = tip_mm + np.outer(np.linspace(-8, 8, 33), (tip_mm - start_mm) / np.linalg.norm(tip_mm - start_mm))
    voxels = np.rint(apply_affine(np.linalg.inv(abnormal_scan.affine), axis_mm)).astype(int)
    assert abnormal_scan.hu[tuple(voxels.T)].max() < -850
    assert (abnormal_scan.hu[healthy_scan.label] > -300).sum() > 200
    assert np.array_equal(abnormal_scan.label, healthy_scan.label)


@pytest.mark.parametrize(
    ("disease", "near_mm"),
    [("dilated_esophagus", (0, -8, 50)), ("cystic_lung", (80, 0, -60))],
)
def test_extraluminal_air_is_unlabeled(disease, near_mm):
    healthy_scan, abnormal_scan = simulate_pair(disease, np.array(near_mm, float))
    assert (abnormal_scan.hu < -950).sum() > (healthy_scan.hu < -950).sum() + 2000
    # Cysts advance the random generator, which changes the wall's roughness by less than a voxel.
    assert not (abnormal_scan.label & ~ndimage.binary_dilation(healthy_scan.label, np.ones((3, 3, 3)))).any()


def test_unknown_disease_is_rejected():
    with pytest.raises(InputError, match=r"diseases: .*'asthma'"):
        diseased(generate_chest(1), ["asthma"], np.zeros(3), np.random.default_rng(0))


def test_body_scale_shrinks_trachea():
    grid, options = (np.full(3, 40), np.full(3, 0.7)), {"radii_mm": (6, 99), "max_center_shift": 0}
    adult_label, child_label = (
        simulate_patch(generate_chest(1), *grid, Scanner(), np.random.default_rng(0), body_scale=scales, **options)[1][
            0
        ]
        for scales in ((1, 1), (0.5, 0.5))
    )
    adult_radius, child_radius = (
        ndimage.distance_transform_edt(label)[20, 20, 20] for label in (adult_label, child_label)
    )
    assert child_radius / adult_radius == pytest.approx(0.5, abs=0.1)


def test_subdivision_preserves_distance_field():
    tube = Tubes.from_circular(np.array([[(10.0, 12, 4), (14, 11, 27)]]), np.array([[3.0, 2.5]]))
    subdivided_tube = tube.subdivide(5)
    assert len(subdivided_tube.ends) == 5
    assert np.allclose(
        *(compute_distance_field(tubes, (24, 24, 32), 2)[0].clip(max=1) for tubes in (tube, subdivided_tube)), atol=0.02
    )


def test_min_radius_bounds_labeling_threshold():
    labelling = Labelling(radius_per_blur=1.2, min_radius_mm=0.6)
    assert [labelling.compute_threshold_mm(blur_mm, 1) for blur_mm in (0.3, 1)] == [0.6, 1.2]


def test_bronchiole_label_marks_only_background():
    unmarked_patch, marked_patch = (
        simulate_patch(
            generate_chest(1),
            np.full(3, 32),
            np.full(3, 0.7),
            Scanner(),
            np.random.default_rng(0),
            radii_mm=(0, 1),
            bronchiole_label=value,
        )
        for value in (0, IGNORE_INDEX)
    )
    assert torch.equal(unmarked_patch[0], marked_patch[0]) and torch.equal(unmarked_patch[1] == 1, marked_patch[1] == 1)
    assert (marked_patch[1] == IGNORE_INDEX).any()


@pytest.mark.parametrize(("radius_mm", "mass"), [(0.9, 0.5), (3, 1)])
def test_thin_wall_mass_affects_only_thin_airways(radius_mm, mass):
    tube = Tubes.from_circular(np.array([[(15.2, 15.1, -5), (16.9, 16.3, 45)]]), np.full((1, 2), radius_mm / 0.35))
    full_wall_sum, reduced_wall_sum = (
        compute_wall_fractions(*compute_distance_field(tube, (32, 32, 40), 5), 1, mass_fraction, 0.35)[1].sum()
        for mass_fraction in (1, 0.5)
    )
    thickness_mm = 0.2 + 0.2 * radius_mm
    assert full_wall_sum * 0.35**2 / 40 == pytest.approx(
        np.pi * thickness_mm * (2 * radius_mm + thickness_mm), rel=0.05
    )
    assert reduced_wall_sum / full_wall_sum == pytest.approx(mass, abs=0.05)


@pytest.mark.parametrize(("radius_mm", "labeled_mm"), [(0.7, 0.7), (1.5, 1.4), (4, 3.9)])
def test_inset_narrows_all_but_thinnest_lumen(radius_mm, labeled_mm):
    tube = Tubes.from_circular(np.array([[(22.0, 25, -5), (25, 22, 55)]]), np.full((1, 2), radius_mm / 0.25))
    label = Labelling(inset_mm=0.1).label_lumen(*compute_distance_field(tube, (48, 48, 48), 2), 0.25)
    assert np.sqrt(label.sum() / 48 / np.pi) * 0.25 == pytest.approx(labeled_mm, abs=0.02)


def test_scanner_blur_reduces_labeled_tree():
    grid, options = (np.full(3, 40), np.full(3, 0.7)), {"radii_mm": (0.8, 1), "labelling": Labelling(0, 1.36)}
    sharp_label, blurred_label = (
        simulate_patch(generate_chest(1), *grid, Scanner(blur_mm=blur_mm), np.random.default_rng(0), **options)[1] == 1
        for blur_mm in (0.3, 0.65)
    )
    assert (sharp_label & ~blurred_label).sum() > 50 > 5 * (blurred_label & ~sharp_label).sum()
