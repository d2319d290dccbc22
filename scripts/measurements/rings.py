"""The model of a blurred airway wall, and its least-squares fit to the rays of many cross-sections at once.

A ray is modeled as the radial profile of a ring of `WALL_HU` between air and its surroundings, under a Gaussian blur
of `REFERENCE_SIGMA_MM`. The density is fixed, so the thickness follows from the integral of the profile.
Points in a cross-section are complex numbers, in millimeters along its two axes.
"""

from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from ..utils.interpolation import interpolate_linear
from .disks import look_up_disks

WALL_HU = 30
RAY_COUNT = 24
RAY_DIRECTIONS = np.exp(2j * np.pi * np.arange(RAY_COUNT) / RAY_COUNT)
HARMONICS = np.arange(RAY_COUNT // 2 + 1)
MIN_RADIUS_MM, THICKNESS_RANGE_MM = 0.2, (0.02, 4.0)
INITIAL_THICKNESS_MM, INITIAL_OUTSIDE_HU = 1, -850
INNER_WINDOW_MM, OUTER_WINDOW_MM = 1.8, 2.2  # samples that are farther from the wall are ignored
ITERATION_COUNT, MAX_UPDATE_MM = 3, 0.5
MEDIAN_RAY_COUNT, MAX_INITIAL_DEVIATION_MM = 7, 0.25
# Levenberg-Marquardt damping, in HU² per squared unit of each parameter. The first also draws the border to an ellipse.
DAMPING = np.diag([3e3, 3e3, 0.02]).astype(np.float32)


@dataclass(frozen=True)
class Rings:
    """The fit of N cross-sections, each with R rays of S samples.

    Attributes:
        centers: (N,) origin of the rays, relative to the center of the image.
        inner_mm: (N, R) distance to the inner border.
        thickness_mm: (N, R) distance from the inner to the outer border.
        outside_hu: (N, R) value of the surroundings.
        sample_mm: (N, 1, S) distance of each sample.
        profiles: (N, R, S) measured HU.
        model: (N, R, S) modeled HU.
        jacobian: (N, R, 3, S) derivative of `model` by `inner_mm`, `thickness_mm` and `outside_hu`.
        window: (N, R, S) weight of each sample.
    """

    centers: np.ndarray
    inner_mm: np.ndarray
    thickness_mm: np.ndarray
    outside_hu: np.ndarray
    sample_mm: np.ndarray
    profiles: np.ndarray
    model: np.ndarray
    jacobian: np.ndarray
    window: np.ndarray


def sample_images(images: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate (N, size, size) `images` at (N or 1, ...) complex `points`, in pixels from each image's center."""
    count, size, _ = images.shape
    coordinates = np.empty((2, count, *points.shape[1:]))
    coordinates[0], coordinates[1] = points.real, points.imag
    coordinates += (size - 1) / 2
    # The images are stacked along their rows. On its last row, an image would read a NaN of the next with weight 0.
    rows = coordinates[0].clip(0, size - 1 - 1e-6, out=coordinates[0]).T
    rows += size * np.arange(count)
    return interpolate_linear(images.reshape(-1, size), coordinates)


def sample_rays(images: np.ndarray, steps_mm: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the (N, R, size / 2) profiles of (N, size, size) `images`, from `centers` outward in `steps_mm`."""
    offsets = RAY_DIRECTIONS[:, None] * np.arange(images.shape[1] // 2)
    return sample_images(images, (centers / steps_mm)[:, None, None] + offsets)


def fit_rings(
    images: np.ndarray, steps_mm: np.ndarray, radii_mm: np.ndarray, air_hu: float, previous: Rings | None
) -> Rings:
    """Run `ITERATION_COUNT` Gauss-Newton steps. Call again with the result to recenter the rays and to converge.

    Args:
        images: (N, size, size) HU with the reference blur.
        steps_mm: (N,) pixel size, a multiple of `TABLE_STEP_MM`.
        radii_mm: (N,) approximate radius of each lumen.
        air_hu: value of the lumen.
        previous: the fit to start from.
    """
    centers, profiles, parameters = _initialize_fit(images, steps_mm, radii_mm, previous)
    # Within the loop, the samples are the first axis, so that NumPy's inner loops are long.
    sample_mm = (np.arange(profiles.shape[2])[:, None, None] * steps_mm[:, None]).astype(np.float32)
    measured_hu = np.moveaxis(profiles, 2, 0).copy()
    inner_mm, thickness_mm, outside_hu = parameters  # views
    for iteration in range(ITERATION_COUNT + 1):
        inner_mm.clip(MIN_RADIUS_MM, sample_mm[-1], out=inner_mm)
        thickness_mm.clip(*THICKNESS_RANGE_MM, out=thickness_mm)
        outer_mm = inner_mm + thickness_mm
        (inner, inner_slope), (outer, outer_slope) = (look_up_disks(r, sample_mm) for r in (inner_mm, outer_mm))
        model = mix_hu(inner, outer, air_hu, outside_hu)
        outer_slope *= WALL_HU - outside_hu
        jacobian = np.stack([outer_slope + (air_hu - WALL_HU) * inner_slope, outer_slope, 1 - outer])
        margins_mm = np.minimum(sample_mm - (inner_mm - INNER_WINDOW_MM), outer_mm + OUTER_WINDOW_MM - sample_mm)
        window = (margins_mm + 0.5).clip(0, 1)
        if iteration < ITERATION_COUNT:
            weighted = jacobian * window
            gradient = np.einsum("isnr,snr->inr", weighted, measured_hu - model)
            gradient[0] -= DAMPING[0, 0] * compute_ellipse_residuals(inner_mm)
            update = _solve_damped(np.einsum("isnr,jsnr->ijnr", weighted, jacobian), gradient)
            parameters += update / (np.abs(update[:2]).max(0) / MAX_UPDATE_MM).clip(1)
    arrays = (np.moveaxis(array, (-2, -1), (0, 1)) for array in (sample_mm, measured_hu, model, jacobian, window))
    return Rings(centers, inner_mm, thickness_mm, outside_hu, *arrays)


def mix_hu(inner: np.ndarray, outer: np.ndarray, air_hu: float, outside_hu: np.ndarray) -> np.ndarray:
    """Return the HU of samples of which the fractions `inner` and `outer` lie within the wall's two borders."""
    return outside_hu + (WALL_HU - outside_hu) * outer + (air_hu - WALL_HU) * inner


def smooth_border(radii_mm: np.ndarray, max_harmonics: np.ndarray | int) -> np.ndarray:
    """Truncate the Fourier series of (N, R) radii after `max_harmonics`, which may be (N, 1) and fractional."""
    return fft.irfft(fft.rfft(radii_mm) * (max_harmonics + 1 - HARMONICS).clip(0, 1))


def compute_ellipse_residuals(radii_mm: np.ndarray) -> np.ndarray:
    """Return the deviation of (N, R) radii from their harmonics up to the second, which approximate an ellipse."""
    return radii_mm - smooth_border(radii_mm, 2)


def _initialize_fit(
    images: np.ndarray, steps_mm: np.ndarray, radii_mm: np.ndarray, previous: Rings | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (N,) centers, the (N, R, S) profiles and the (3, N, R) initial parameters for `fit_rings`."""
    parameters = np.empty((3, len(images), RAY_COUNT), np.float32)
    if previous:
        shifts = 2 * (previous.inner_mm * RAY_DIRECTIONS).mean(1)
        centers = previous.centers + shifts
        profiles = sample_rays(images, steps_mm, centers)
        inner_mm = previous.inner_mm - (shifts[:, None] * RAY_DIRECTIONS.conj()).real
        parameters[1], parameters[2] = previous.thickness_mm, previous.outside_hu
    else:
        centers = np.zeros(len(images), complex)
        profiles = sample_rays(images, steps_mm, centers)
        inner_mm = _find_first_edges(profiles, steps_mm, radii_mm)
        parameters[1], parameters[2] = INITIAL_THICKNESS_MM, INITIAL_OUTSIDE_HU
    # A ray that has converged to another edge restarts from its neighbors.
    median_mm = ndimage.median_filter(inner_mm, (1, MEDIAN_RAY_COUNT), mode="wrap")
    parameters[0] = inner_mm.clip(median_mm - MAX_INITIAL_DEVIATION_MM, median_mm + MAX_INITIAL_DEVIATION_MM)
    return centers, profiles, parameters


def _find_first_edges(profiles: np.ndarray, steps_mm: np.ndarray, radii_mm: np.ndarray) -> np.ndarray:
    """Return the (N, R) distance to the first strong rise of each profile."""
    positions_mm = (np.arange(profiles.shape[2] - 1) + 0.5) * steps_mm[:, None, None]
    slopes = np.diff(profiles) * (positions_mm < 1.5 * radii_mm[:, None, None] + 1)
    is_peak = (slopes[..., :-1] >= slopes[..., 1:]) & (slopes[..., :-1] >= 0.3 * slopes.max(-1, keepdims=True))
    return (is_peak.argmax(-1) + 1) * steps_mm[:, None]


def _solve_damped(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Solve (3, 3, N, R) `matrices` plus `DAMPING` for (3, N, R) `vectors`. Cramer's rule is faster than LAPACK."""
    matrices = matrices + DAMPING[..., None, None].astype(float)
    cofactors = np.cross(matrices[[1, 2, 0]], matrices[[2, 0, 1]], axis=1)
    return (cofactors * vectors[:, None]).sum(0) / (cofactors[0] * matrices[0]).sum(0)
