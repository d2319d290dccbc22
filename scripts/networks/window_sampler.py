"""Extracts the network's input windows from a scan, identically in training and inference."""

from collections.abc import Sequence

import numpy as np
import torch
from nibabel.orientations import axcodes2ornt

from ..errors import InputError
from ..utils.resampling import resample_box

Size = int | Sequence[int]  # in voxels: the side of a cube, or three sides in the order of the network's axes


class WindowSampler:
    """Resamples a window of a RAS scan to the network's grid, and scales each HU range to a channel in [-1, 1].

    Args:
        spacing_mm: isotropic voxel spacing of the network's grid. None keeps each scan's native spacing.
        hu_ranges: (low, high) HU of each input channel.
        axes: orientation codes of the network's axes, e.g. "SPL" for the slice, row and column of a DICOM series.
    """

    def __init__(self, spacing_mm: float | None, hu_ranges: Sequence[Sequence[float]], axes: str = "RAS") -> None:
        self.spacing_mm, self.hu_ranges, self.axes = spacing_mm, hu_ranges, axes
        self._scan_axes, signs = axcodes2ornt(tuple(axes)).astype(int).T
        self._flipped_dims = (np.flatnonzero(signs < 0) - 3).tolist()

    def __call__(
        self,
        hu: torch.Tensor,
        scan_spacing_mm: np.ndarray,
        corner: np.ndarray,
        shape: np.ndarray,
        gain: float = 1.0,
        kernels: Sequence[np.ndarray] = (),
    ) -> torch.Tensor:
        """Extract one window, or a batch of windows.

        Args:
            hu: (X, Y, Z) scan in HU, on RAS axes.
            scan_spacing_mm: (3,) voxel spacing of `hu`.
            corner: (3,) or (B, 3) position of each window's first voxel, in voxels of the network's grid.
            shape: (3,) size of the window in voxels of the network's grid, on RAS axes.
            gain: factor applied to the HU before scaling.
            kernels: filters that are applied to the first axes of `hu`.

        Returns:
            A float32 tensor with the batch axis of `corner`, one channel per HU range, and the network's three axes.
        """
        window_hu = self.resample_window(hu, scan_spacing_mm, corner, shape, kernels)
        return self.to_network_axes(
            self.scale_intensity(window_hu if gain == 1 else window_hu.mul_(gain)).movedim(0, -4)
        )

    @property
    def hu_centers(self) -> list[float]:
        """The HU that each channel maps to 0."""
        return [(low + high) / 2 for low, high in self.hu_ranges]

    @property
    def hu_half_widths(self) -> list[float]:
        """The HU from each channel's center to the values that it maps to -1 and 1."""
        return [(high - low) / 2 for low, high in self.hu_ranges]

    def get_grid_spacing_mm(self, scan_spacing_mm: np.ndarray) -> np.ndarray:
        """Return the (3,) voxel spacing of the network's grid for a scan with `scan_spacing_mm`."""
        return scan_spacing_mm if self.spacing_mm is None else np.full(3, float(self.spacing_mm))

    def get_ras_shape(self, size: Size) -> np.ndarray:
        """Convert `size`, given on the network's axes, to a (3,) shape on RAS axes."""
        return np.broadcast_to(size, 3)[np.argsort(self._scan_axes)]

    def resample_window(
        self,
        hu: torch.Tensor,
        scan_spacing_mm: np.ndarray,
        corner: np.ndarray,
        shape: np.ndarray,
        kernels: Sequence[np.ndarray] = (),
    ) -> torch.Tensor:
        """Resample a window to the network's grid. Returns HU of `shape` on RAS axes; arguments as for `__call__`."""
        return resample_box(hu, self.get_grid_spacing_mm(scan_spacing_mm) / scan_spacing_mm, corner, shape, kernels)

    def scale_intensity(self, hu: torch.Tensor) -> torch.Tensor:
        """Scale (..., X, Y, Z) HU to (C, ..., X, Y, Z) float32 values in [-1, 1], with one channel per HU range."""
        channels = hu.new_empty((len(self.hu_ranges), *hu.shape), dtype=torch.float32)
        for channel, (low, high) in zip(channels, self.hu_ranges, strict=True):
            torch.sub(hu, (low + high) / 2, out=channel).mul_(2 / (high - low))
        return channels.clamp_(-1, 1)

    def to_network_axes(self, volumes: torch.Tensor) -> torch.Tensor:
        """Reorient (..., X, Y, Z) volumes from RAS axes to the network's axes."""
        volumes = volumes.movedim((self._scan_axes - 3).tolist(), (-3, -2, -1))
        return volumes.flip(self._flipped_dims) if self._flipped_dims else volumes

    def from_network_axes(self, volumes: torch.Tensor) -> torch.Tensor:
        """Reorient volumes from the network's axes to (N, X, Y, Z) on RAS axes."""
        volumes = volumes.flip(self._flipped_dims) if self._flipped_dims else volumes
        return volumes.permute(0, *(np.argsort(self._scan_axes) + 1))


class PercentileWindowSampler(WindowSampler):
    """A `WindowSampler` with the per-window intensity scaling of the upstream NaviAirway code.

    Upstream also scales the whole scan beforehand. The per-window scaling cancels that step, so it is omitted.
    """

    @property
    def hu_centers(self) -> list[float]:
        """Raises `InputError`, because the scaling depends on each window's content."""
        raise InputError(
            "window_sampler: PercentileWindowSampler scales each window, "
            "so it requires inferer to be TreeFollowingInferer"
        )

    def resample_window(
        self,
        hu: torch.Tensor,
        scan_spacing_mm: np.ndarray,
        corner: np.ndarray,
        shape: np.ndarray,
        kernels: Sequence[np.ndarray] = (),
    ) -> torch.Tensor:
        """Resample a window without `kernels`, because the upstream weights were trained on unfiltered scans."""
        return super().resample_window(hu, scan_spacing_mm, corner, shape)

    def scale_intensity(self, hu: torch.Tensor) -> torch.Tensor:
        """Clip (..., X, Y, Z) HU to each range, then map each window's minimum to 0 and 99th percentile to 255.

        Returns:
            A (C, ..., X, Y, Z) tensor with one channel per HU range.
        """
        channels = []
        for low, high in self.hu_ranges:
            clipped = hu.clamp(low, high).flatten(-3)
            clipped -= clipped.amin(-1, keepdim=True)
            percentile = clipped.quantile(0.99, -1, keepdim=True)
            divisor = torch.where(percentile >= 1, percentile, high - low)  # a window of padding is constant
            channels.append((clipped * (255 / divisor)).view(hu.shape))
        return torch.stack(channels)
