"""Measuring and removing the blur of a smooth reconstruction kernel."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from scipy import ndimage

from scripts.segmentation.sharpness import Sharpener, measure_blur_mm2
from scripts.transforms import Sharpend
from scripts.utils.resampling import resample_box

SPACING_MM = np.array([0.7, 0.7, 1.0])


def create_lung(blur_mm, spacing_mm=SPACING_MM):
    """Return white texture, whose spectrum is flat, after an in-plane Gaussian blur."""
    texture = np.random.default_rng(0).normal(-850, 80, (160, 160, 12))
    return ndimage.gaussian_filter(texture, (*(blur_mm / spacing_mm[:2]), 0)).astype(np.float32)


def apply_kernels(hu, kernels):
    return resample_box(torch.from_numpy(hu), np.ones(3), (0, 0, 0), hu.shape, kernels).numpy()


@pytest.mark.parametrize("pixel_mm", [0.5, 0.7, 0.95])
@pytest.mark.parametrize("blur_mm", [0, 0.7, 0.9])
def test_measured_blur_is_variance_of_gaussian(blur_mm, pixel_mm):
    spacing_mm = np.array([pixel_mm, pixel_mm, 1])
    assert measure_blur_mm2(create_lung(blur_mm, spacing_mm), spacing_mm) == pytest.approx(
        blur_mm**2, rel=0.12, abs=0.04
    )


def test_smooth_scan_is_sharpened_to_reference_and_keeps_its_mean():
    hu = create_lung(0.8)
    sharpened = apply_kernels(hu, Sharpener(reference_mm2=0.4).design_kernels(hu, SPACING_MM))
    assert measure_blur_mm2(sharpened, SPACING_MM) == pytest.approx(0.4, abs=0.06)
    assert sharpened.mean() == pytest.approx(hu.mean(), abs=0.1)


@pytest.mark.parametrize(
    "hu",
    [
        create_lung(0.5),
        create_lung(0.8) + np.random.default_rng(1).normal(0, 50, (160, 160, 12)),
        create_lung(0.8) + 850,
        create_lung(0.8)[:20, :20],
        np.full((160, 160, 12), -850),
    ],
    ids=["sharp", "noisy", "soft_tissue", "smaller_than_tile", "constant"],
)
def test_scan_without_evidence_of_smooth_kernel_is_not_filtered(hu):
    assert Sharpener().design_kernels(hu, SPACING_MM) == []


def test_padding_outside_field_of_view_does_not_change_measured_blur():
    hu = create_lung(0.5)
    x, y = np.indices(hu.shape[:2])
    padded_hu = np.where((np.hypot(x - 72, y - 72) < 55)[..., None], hu, -1024)
    assert measure_blur_mm2(padded_hu, SPACING_MM) == pytest.approx(measure_blur_mm2(hu, SPACING_MM), abs=0.03)


def test_transform_filters_axial_plane_in_any_axis_order():
    hu = create_lung(0.8)
    affine = torch.from_numpy(np.diag([*SPACING_MM, 1])[:, [2, 0, 1, 3]])
    image = MetaTensor(torch.from_numpy(hu).permute(2, 0, 1)[None], affine=affine)
    output = Sharpend("image")({"image": image, "scan": SimpleNamespace(hu=hu, spacing_mm=SPACING_MM)})["image"]
    expected = apply_kernels(hu, Sharpener().design_kernels(hu, SPACING_MM))
    assert np.allclose(output[0].permute(1, 2, 0), expected, atol=0.02) and torch.equal(output.affine, affine)


def test_gain_is_limited_for_very_smooth_scan():
    kernel = Sharpener(max_gain=4).design_kernels(create_lung(1.3), SPACING_MM)[0]
    assert 2 < np.abs(np.fft.rfft(kernel, 256)).max() < 4.5


@pytest.mark.parametrize("corner", [(-3, 0, 0), (40, 75, 2), (170, 168, 0)])
def test_filtered_box_equals_box_of_filtered_scan(corner):
    hu, kernel, step = create_lung(0), np.array([0.1, -0.6, 2, -0.6, 0.1]), np.array([0.9, 0.9, 0.7])
    filtered = ndimage.correlate1d(ndimage.correlate1d(hu, kernel, 0, mode="nearest"), kernel, 1, mode="nearest")
    actual = resample_box(torch.from_numpy(hu), step, corner, (12, 12, 8), [kernel, kernel])
    assert np.allclose(actual, resample_box(torch.from_numpy(filtered), step, corner, (12, 12, 8)), atol=0.02)
