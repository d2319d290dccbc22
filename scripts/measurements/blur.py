"""Estimating a scan's transfer function from its airways, and filtering cross-sections to the reference blur."""

from typing import NamedTuple

import numpy as np
from scipy import fft, optimize, special

from .contacts import weigh_free_rays
from .disks import REFERENCE_SIGMA_MM
from .rings import DAMPING, RAY_DIRECTIONS, Rings, fit_rings, mix_hu, sample_rays
from .sections import Slabs

WIENER_FLOOR = 0.03  # frequencies with a lower transfer are not restored
ITERATION_COUNT = 6
PRIOR_IN_PLANE_MM2, PRIOR_PER_SLICE_MM2 = 0.35, 0.45
PRIOR_DEVIATIONS = np.array([0.3, 0.02, 0.3])
MAX_IN_PLANE_TILT = 0.3
MAX_BLUR_MM = 3


class Transfer(NamedTuple):
    """The transfer function exp(-in_plane_mm2 k² / 2 - quartic_mm4 k⁴ - through_plane_mm2 w² / 2) of a scan.

    k and w are the angular frequencies within and across the slices. The function includes the linear interpolation
    of the scan. An edge-enhancing kernel has a negative `in_plane_mm2`.
    """

    in_plane_mm2: float
    quartic_mm4: float
    through_plane_mm2: float


def filter_to_reference(slabs: Slabs, transfer: Transfer) -> np.ndarray:
    """Return the images of `slabs` with the scan's blur replaced by an isotropic Gaussian of `REFERENCE_SIGMA_MM`."""
    size = slabs.images.shape[1]
    steps_mm, tilts = (values[:, None, None].astype(np.float32) for values in (slabs.steps_mm, slabs.tilts))
    squared_frequencies = (np.pi * np.arange(size, dtype=np.float32) / size / steps_mm) ** 2
    w2 = squared_frequencies * tilts**2
    k2 = squared_frequencies.swapaxes(1, 2) + (squared_frequencies - w2)
    exponents = (transfer.in_plane_mm2 / 2 + transfer.quartic_mm4 * k2) * k2 + transfer.through_plane_mm2 / 2 * w2
    response = np.exp(-exponents.clip(-10, 10))
    # Linear interpolation of the rays adds a variance of step² / 6.
    reference = np.exp(-((REFERENCE_SIGMA_MM**2 - steps_mm**2 / 6) / 2 * squared_frequencies).clip(0, 20))
    gains = reference * reference.swapaxes(1, 2) * response * (1 + WIENER_FLOOR**2) / (response**2 + WIENER_FLOOR**2)
    return fft.idctn(fft.dctn(slabs.images, axes=(1, 2)) * gains, axes=(1, 2))


def estimate_transfer(slabs: Slabs, air_hu: float, slice_mm: float) -> tuple[Transfer, Rings]:
    """Return the transfer function with which the filtered `slabs` best match the ring model, and the fitted rings.

    Two reconstructions of one scan are thereby filtered to nearly the same images. A weak prior decides what the
    airways do not show, such as the blur across slices if all are vertical.
    """
    prior = Transfer(PRIOR_IN_PLANE_MM2, 0, PRIOR_PER_SLICE_MM2 * slice_mm**2)
    transfer, steps_mm, radii_mm = prior, slabs.steps_mm, slabs.planes.radii_mm
    rings = fit_rings(filter_to_reference(slabs, transfer), steps_mm, radii_mm, air_hu, None)
    for _ in range(ITERATION_COUNT):
        rings = fit_rings(filter_to_reference(slabs, transfer), steps_mm, radii_mm, air_hu, rings)
        products = _compute_normal_equations(slabs, rings)
        gradient = products[:3, 3] + np.subtract(prior, transfer) / PRIOR_DEVIATIONS**2
        update = np.linalg.solve(products[:3, :3] + np.diag(PRIOR_DEVIATIONS**-2), gradient)
        transfer = Transfer(*np.add(transfer, update).tolist())
    return transfer, rings


def measure_blur_mm(slabs: Slabs, rings: Rings, is_valid: np.ndarray, air_hu: float, pixel_mm: float) -> float:
    """Return the sigma of the Gaussian with which the inner borders of `rings` best match the unfiltered images.

    Only rays that lie within the slices, of the sections with `is_valid`, count. The result is at least the standard
    deviation of one pixel's box, which an edge-enhancing kernel reaches.
    """
    indices = np.nonzero(is_valid[:, None] & (np.abs(_compute_ray_tilts(slabs)) < MAX_IN_PLANE_TILT))
    profiles, sample_mm = (
        sample_rays(slabs.images, slabs.steps_mm, rings.centers)[indices],
        rings.sample_mm[indices[0], 0],
    )
    inner_mm, outside_hu = rings.inner_mm[indices][:, None], rings.outside_hu[indices][:, None]
    outer_mm = inner_mm + rings.thickness_mm[indices][:, None]
    window = rings.window[indices] * (sample_mm < (inner_mm + outer_mm) / 2 + 0.5)
    interpolation_mm2 = (pixel_mm**2 + slabs.steps_mm[indices[0], None] ** 2) / 6

    def compute_error(sigma_mm: float) -> float:
        variance_mm2 = sigma_mm**2 + interpolation_mm2
        inner, outer = (  # the second term corrects a straight edge for the curvature of a disk
            special.ndtr((radius_mm - sample_mm - variance_mm2 / (radius_mm + sample_mm)) / np.sqrt(variance_mm2))
            for radius_mm in (inner_mm, outer_mm)
        )
        return np.sqrt((window * (profiles - mix_hu(inner, outer, air_hu, outside_hu)) ** 2).sum(1)).sum()

    bounds_mm = pixel_mm / 12**0.5, max(MAX_BLUR_MM, pixel_mm)
    return float(optimize.minimize_scalar(compute_error, bounds=bounds_mm, options={"xatol": 0.003}).x)


def _compute_ray_tilts(slabs: Slabs) -> np.ndarray:
    """Return the (N, R) component of each ray's direction across the slices."""
    return slabs.tilts[:, None] * RAY_DIRECTIONS.imag


def _compute_normal_equations(slabs: Slabs, rings: Rings) -> np.ndarray:
    """Return the (4, 4) weighted products of the model's derivatives by the fields of `Transfer`, and its residual.

    The part that each ray's own parameters can absorb is projected out. Rays that fit poorly are downweighted.
    """
    across = _compute_ray_tilts(slabs)[..., None] ** 2
    laplacian = _apply_laplacian(rings.model, slabs.steps_mm)
    bilaplacian = _apply_laplacian(laplacian, slabs.steps_mm)
    derivatives = (1 - across) / 2 * laplacian, -((1 - across) ** 2) * bilaplacian, across / 2 * laplacian
    columns = np.stack([*derivatives, rings.profiles - rings.model], 2, dtype=np.float32)
    weighted = rings.jacobian * rings.window[:, :, None]
    absorbed = np.linalg.solve(weighted @ rings.jacobian.swapaxes(2, 3) + DAMPING, weighted @ columns.swapaxes(2, 3))
    columns -= absorbed.swapaxes(2, 3) @ rings.jacobian
    products = (columns * rings.window[:, :, None]) @ columns.swapaxes(2, 3)
    errors = products[..., -1, -1]
    return np.tensordot(weigh_free_rays(rings) / (errors + np.median(errors) + 1), products, 2)


def _apply_laplacian(profiles: np.ndarray, steps_mm: np.ndarray) -> np.ndarray:
    """Return f'' + f' / r for (N, R, S) radial `profiles` that start at r = 0."""
    padded = np.concatenate([profiles[..., 1:2], profiles, profiles[..., -1:]], -1)
    result = np.diff(padded, 2)
    result[..., 0] *= 2
    result[..., 1:] += (padded[..., 3:] - padded[..., 1:-2]) / (2 * np.arange(1, profiles.shape[-1]))
    return result / steps_mm[:, None, None] ** 2
