"""Random crops, symmetries and image degradation of a whole batch on the training device.

Every operation is linear and separable, so a sample needs one matrix per axis and a batch costs a few `bmm` calls.
Matrices have the shape (batch, axis, output index, input index), and lengths are in voxels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...losses import IGNORE_INDEX
from ...simulation.scanner import MIN_HU

MOTION_PHASE_COUNT = 6
AIR_GAIN_RANGE = (0.955, 1.015)  # scatter and calibration shift the reading for air


@dataclass(frozen=True)
class _ParameterSampler:
    """Draws (count, 1, 1, 1) tensors, or (count, 3, 1, 1) with `per_axis`, that broadcast against the matrices."""

    count: int
    device: torch.device

    def draw_uniform(self, low: float, high: float, *, per_axis: bool = False) -> torch.Tensor:
        return torch.empty(self.count, 3 if per_axis else 1, 1, 1, device=self.device).uniform_(low, high)

    def draw_log_uniform(self, low: float, high: float) -> torch.Tensor:
        return self.draw_uniform(math.log(low), math.log(high)).exp()

    def draw_flag(self, probability: float, *, per_axis: bool = False) -> torch.Tensor:
        return self.draw_uniform(0, 1, per_axis=per_axis) < probability

    @property
    def is_z(self) -> torch.Tensor:
        return torch.arange(3, device=self.device).view(1, 3, 1, 1) == 2


@dataclass(frozen=True)
class BatchDegradation:
    """Turns buffered patches into samples that a worse acquisition might have produced, with the original labels.

    Attributes:
        voxel_mm: spacing of the patches' isotropic grid.
        blur_prob: probability of a smooth kernel, with a Gaussian sigma in the range `blur_mm`.
        sharpen_prob: probability of an edge-enhancing kernel.
        thick_prob: probability of thick slices, with a log-uniform thickness in `slice_mm`.
        motion_prob: probability of breathing blur, with a log-uniform peak-to-peak amplitude in `motion_mm`.
        noise_prob: probability of correlated noise, with a log-uniform standard deviation in `noise_hu`.
        transposed_fraction: fraction of the batch whose anatomy is transposed out of the axial plane.
        min_visibility: a foreground voxel is ignored if blurring leaves it a smaller lumen fraction than this.
    """

    voxel_mm: float
    blur_prob: float
    blur_mm: Sequence[float]
    sharpen_prob: float
    thick_prob: float
    slice_mm: Sequence[float]
    motion_prob: float
    motion_mm: Sequence[float]
    noise_prob: float
    noise_hu: Sequence[float]
    transposed_fraction: float
    min_visibility: float

    def __call__(self, hu: torch.Tensor, label: torch.Tensor, crop_size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Crop, flip and degrade shuffled (B, S, S, S) patches. Returns float HU and labels with sides `crop_size`."""
        hu, label = self._transpose_volumes(hu).float(), self._transpose_volumes(label)
        sampler = _ParameterSampler(len(hu), hu.device)
        index = torch.arange(hu.shape[-1], device=hu.device, dtype=torch.float32)
        offsets = index[:, None] - index

        crop = _build_crop(sampler, index, crop_size)
        blur = self._build_blur(sampler, offsets)
        sharpening = sampler.draw_uniform(0.2, 0.8) * sampler.draw_flag(self.sharpen_prob) * ~sampler.is_z
        kernel = blur + sharpening * (blur - _normalize_rows(_compute_gaussian(offsets, index.new_ones(()))) @ blur)
        to_slices, from_slices = self._build_slice_resampling(sampler, index)
        from_slices = crop @ from_slices

        image = _apply_matrices(hu, from_slices @ to_slices @ kernel) * sampler.draw_uniform(*AIR_GAIN_RANGE)
        noise = _apply_matrices(torch.randn_like(hu), _build_noise_filter(sampler, offsets, from_slices))
        noise_hu = sampler.draw_log_uniform(*self.noise_hu) * sampler.draw_flag(self.noise_prob)
        image = torch.addcmul(image, noise, noise_hu).clamp_(min=MIN_HU)

        visibility = _apply_matrices((label == 1).float(), from_slices @ to_slices @ blur)
        label = _apply_matrices(label.float(), crop)
        return image, label.masked_fill_((label == 1) & (visibility < self.min_visibility), IGNORE_INDEX)

    def _transpose_volumes(self, volumes: torch.Tensor) -> torch.Tensor:
        """Permute axes by position in the batch, which is random already, to avoid a host synchronization."""
        transposed_count = round(self.transposed_fraction * len(volumes))
        parts = [*volumes[:transposed_count].tensor_split(2), *volumes[transposed_count:].tensor_split(2)]
        axis_orders = [(0, 3, 1, 2), (0, 2, 3, 1), (0, 1, 2, 3), (0, 2, 1, 3)]
        return torch.cat([part.permute(order) for part, order in zip(parts, axis_orders, strict=True)])

    def _build_blur(self, sampler: _ParameterSampler, offsets: torch.Tensor) -> torch.Tensor:
        """Return a Gaussian blur averaged over a sinusoidal motion that is mostly along z."""
        sigma = sampler.draw_uniform(*self.blur_mm) / self.voxel_mm * sampler.draw_flag(self.blur_prob)
        sigma = sigma * torch.where(sampler.is_z, sampler.draw_uniform(0, 1), 1)
        amplitude = sampler.draw_log_uniform(*self.motion_mm) / self.voxel_mm / 2 * sampler.draw_flag(self.motion_prob)
        in_plane_factor = 0.7 * sampler.draw_uniform(0, 1, per_axis=True).square()
        amplitude = amplitude * torch.where(sampler.is_z, sampler.draw_uniform(0.4, 1), in_plane_factor)
        phases = (torch.arange(MOTION_PHASE_COUNT, device=offsets.device) + 0.5) * (math.pi / MOTION_PHASE_COUNT)
        shifts = amplitude[..., None] * phases.cos()
        sigma = torch.maximum(sigma, (0.25 * amplitude).clamp(max=0.6))  # merges the discrete phases
        return _normalize_rows(_compute_gaussian(offsets[..., None] - shifts, sigma[..., None]).sum(-1))

    def _build_slice_resampling(
        self, sampler: _ParameterSampler, index: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the matrices that average voxels into thick slices, and that interpolate them as inference does."""
        is_thick = sampler.draw_flag(self.thick_prob) & sampler.is_z
        thickness = sampler.draw_log_uniform(*self.slice_mm) / self.voxel_mm
        step = thickness * torch.where(sampler.draw_flag(0.75), 1, sampler.draw_uniform(0.6, 1))
        step = step.clamp(min=1)  # there is one slice per voxel, and they must cover the patch
        offsets = (index[:, None] - sampler.draw_uniform(0, 1)) * step - index  # (slice, voxel)
        profile = _normalize_rows(torch.sigmoid((thickness / 2 - offsets.abs()) / (0.1 * thickness)) + 1e-12)
        interpolation = _normalize_rows(_compute_catmull_rom(offsets / step).mT)
        identity = torch.eye(len(index), device=index.device)
        return torch.where(is_thick, profile, identity), torch.where(is_thick, interpolation, identity)


def _build_crop(sampler: _ParameterSampler, index: torch.Tensor, crop_size: int) -> torch.Tensor:
    """Return selection matrices for a random offset and flip along each axis."""
    rows = index[:crop_size, None]
    rows = torch.where(sampler.draw_flag(0.5, per_axis=True), crop_size - 1 - rows, rows)
    return (rows + sampler.draw_uniform(0, len(index) - crop_size + 0.999, per_axis=True).floor() == index).float()


def _build_noise_filter(sampler: _ParameterSampler, offsets: torch.Tensor, from_slices: torch.Tensor) -> torch.Tensor:
    """Return matrices that correlate white noise, interpolate it between slices, and keep its mean variance."""
    in_plane_sigma = sampler.draw_uniform(0.1, 0.9) * sampler.draw_uniform(0.8, 1.5, per_axis=True)
    sigma = torch.where(sampler.is_z, sampler.draw_uniform(0.1, 0.7), in_plane_sigma)
    matrices = from_slices @ _compute_gaussian(offsets, sigma)
    return matrices / matrices.square().sum(-1, keepdim=True).mean(-2, keepdim=True).sqrt()


def _apply_matrices(volumes: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """Multiply each spatial axis of (B, S, S, S) volumes by its matrix in (B, 3, T, S)."""
    for matrix in matrices.unbind(1):
        batch_size, _, *other_sizes = volumes.shape
        volumes = torch.bmm(volumes.flatten(2).mT, matrix.mT).view(batch_size, *other_sizes, -1)
    return volumes


def _compute_gaussian(offsets: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
    # The floor on the exponent avoids denormal floats, which are slow on a CPU.
    return (-0.5 * (offsets / sigma.clamp(min=0.1)).square()).clamp(min=-25).exp()


def _compute_catmull_rom(offsets: torch.Tensor) -> torch.Tensor:
    x = offsets.abs()
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2))


def _normalize_rows(weights: torch.Tensor) -> torch.Tensor:
    return weights / weights.sum(-1, keepdim=True)
