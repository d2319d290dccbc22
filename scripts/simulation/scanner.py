"""A CT scanner model: blur, slice profile, reconstruction kernel and noise."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtr

from ..utils.resampling import apply_along_axes, compute_resampled_shape

MIN_HU = -1024


@dataclass(frozen=True)
class Scanner:
    """Acquisition parameters. The defaults are a routine thin-slice chest protocol.

    Attributes:
        blur_mm: in-plane sigma of the point spread function.
        sharpening: edge enhancement of a lung kernel; 0 is none.
        noise_hu: standard deviation of the noise.
        air_hu: the reading for air, which scatter and calibration shift.
    """

    pixel_mm: float = 0.8
    slice_step_mm: float = 1.0
    slice_thickness_mm: float = 1.0
    blur_mm: float = 0.45
    sharpening: float = 0.0
    noise_hu: float = 20.0
    air_hu: float = -1000.0

    @classmethod
    def draw_random(cls, rng: np.random.Generator) -> "Scanner":
        """Draw a clinical protocol with slices of 0.6 to 5 mm."""
        thickness_mm = rng.uniform(*[(0.6, 1.5), (1.5, 3.2), (3.2, 5.0)][rng.choice(3, p=(0.72, 0.23, 0.05))])
        sharpening = rng.uniform(0.2, 1.0) * (rng.random() < 0.4)
        noise_hu = np.exp(rng.uniform(np.log(7), np.log(58))) * (1 + 1.6 * sharpening) / np.sqrt(thickness_mm)
        return cls(
            pixel_mm=rng.uniform(0.58, 0.9),
            slice_step_mm=thickness_mm * (1 if rng.random() < 0.7 else rng.uniform(0.6, 1)),
            slice_thickness_mm=thickness_mm,
            blur_mm=rng.uniform(0.33, 0.66),
            sharpening=sharpening,
            noise_hu=float(noise_hu),
            air_hu=rng.triangular(-1015, -995, -925),
        )

    @property
    def spacing_mm(self) -> np.ndarray:
        """(3,) voxel size of the output."""
        return np.array([self.pixel_mm, self.pixel_mm, self.slice_step_mm])

    @property
    def resolution_mm(self) -> float:
        """The approximate sigma of a Gaussian with the same in-plane sharpness."""
        return self.blur_mm / (1 + 0.2 * self.sharpening)

    def acquire_scan(self, hu: torch.Tensor, spacing_mm: np.ndarray, rng: np.random.Generator) -> torch.Tensor:
        """Image an (X, Y, Z) volume with voxels of `spacing_mm`.

        Returns:
            Float HU on this scanner's grid, whose first voxel is the input's.
        """
        shape = compute_resampled_shape(hu.shape, spacing_mm, self.spacing_mm)
        offsets_mm = [
            np.arange(new_size)[:, None] * new_mm - np.arange(old_size) * old_mm
            for new_size, new_mm, old_size, old_mm in zip(shape, self.spacing_mm, hu.shape, spacing_mm, strict=True)
        ]
        edge_mm = 0.2 + 0.15 * self.slice_thickness_mm
        half_mm = self.slice_thickness_mm / 2
        slice_profile = ndtr((offsets_mm[2] + half_mm) / edge_mm) - ndtr((offsets_mm[2] - half_mm) / edge_mm)
        in_plane_kernels = [self._build_kernel(offsets, self.blur_mm) for offsets in offsets_mm[:2]]
        image = apply_along_axes(hu, [*in_plane_kernels, _normalize_rows(slice_profile)])
        image *= self.air_hu / -1000
        return image.add_(self._generate_noise(shape, rng), alpha=self.noise_hu).clamp_(min=MIN_HU)

    def _build_kernel(self, offsets_mm: np.ndarray, blur_mm: float) -> np.ndarray:
        narrow_gaussian, wide_gaussian = _build_gaussian(offsets_mm, blur_mm), _build_gaussian(offsets_mm, 2 * blur_mm)
        return narrow_gaussian + self.sharpening * (narrow_gaussian - wide_gaussian)

    def _generate_noise(self, shape: np.ndarray, rng: np.random.Generator) -> torch.Tensor:
        """Return unit-variance noise filtered by the kernel, elongated along one axis like streaks at the shoulders."""
        x, y, z = (np.subtract.outer(np.arange(size), np.arange(size)) for size in shape)
        sigma_x_mm, sigma_y_mm = self.blur_mm * rng.permutation([rng.uniform(0.6, 1.1), rng.uniform(0.8, 2.0)])
        kernels = [self._build_kernel(x * self.pixel_mm, sigma_x_mm), self._build_kernel(y * self.pixel_mm, sigma_y_mm)]
        white_noise = torch.from_numpy(rng.standard_normal(tuple(shape), dtype=np.float32))
        noise = apply_along_axes(white_noise, [*kernels, _build_gaussian(z, rng.uniform(0.2, 0.6))])
        return noise.div_(noise.std())


def _build_gaussian(offsets: np.ndarray, sigma: float) -> np.ndarray:
    return _normalize_rows(np.exp(-0.5 * (offsets / sigma) ** 2))


def _normalize_rows(weights: np.ndarray) -> np.ndarray:
    weights = weights / weights.sum(1, keepdims=True)
    return np.where(weights > 1e-6, weights, 0)  # denormal floats would slow the product a hundredfold
