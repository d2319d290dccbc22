"""Measuring the blur of a scan's reconstruction kernel, and the filter that reduces it to a reference."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from ..errors import check_number
from .lungs import find_padding

SLICE_COUNT, TILE_MM, MIN_TILE_COUNT = 16, 20, 20
LUNG_HU, MIN_TISSUE_HU, MAX_TISSUE_FRACTION = (-970, -500), -200, 0.08
LOW_FREQUENCY, HIGH_FREQUENCY, HALF_BANDWIDTH = 0.1, 0.4, 0.04  # cycles per mm
MAX_NYQUIST_FRACTION = 0.8
KERNEL_RADIUS_MM = 3.5


@dataclass(frozen=True)
class Sharpener:
    """Designs an in-plane filter that gives a smoothly reconstructed scan the sharpness of a lung kernel.

    A smooth kernel attenuates the walls of thin bronchi and the noise alike, so the filter recovers them. The filter
    depends on the lung's power spectrum, which noise flattens, so a noisy scan is sharpened less or not at all.

    Attributes:
        reference_mm2: the `measure_blur_mm2` to which a scan is sharpened. A sharper scan is unchanged.
        max_gain: the maximum amplification of any frequency along one axis.
    """

    reference_mm2: float = 0.4
    max_gain: float = 4

    def __post_init__(self) -> None:
        check_number("inferer::sharpener::reference_mm2", self.reference_mm2, 0, 10)
        check_number("inferer::sharpener::max_gain", self.max_gain, 1, 20)

    def design_kernels(self, hu: np.ndarray, spacing_mm: np.ndarray) -> list[np.ndarray]:
        """Return kernels with a sum of 1 for the x and y axes of the RAS scan `hu`, or none if it is sharp."""
        excess_mm2 = measure_blur_mm2(hu, spacing_mm) - self.reference_mm2
        return [self._invert_gaussian(excess_mm2, pixel_mm) for pixel_mm in spacing_mm[:2] if excess_mm2 > 0]

    def _invert_gaussian(self, variance_mm2: float, pixel_mm: float) -> np.ndarray:
        """Return the Wiener filter of a Gaussian blur, with the noise level at which it peaks at `max_gain`."""
        tap_count = 2 * int(np.ceil(KERNEL_RADIUS_MM / pixel_mm)) + 1
        transfer = np.exp(-2 * np.pi**2 * variance_mm2 * fft.rfftfreq(tap_count, pixel_mm) ** 2)
        response = transfer / (transfer**2 + (2 * self.max_gain) ** -2)
        return fft.fftshift(fft.irfft(response / response[0], tap_count))


def measure_blur_mm2(hu: np.ndarray, spacing_mm: np.ndarray) -> float:
    """Return the variance of the Gaussian that falls between two frequencies as the lung's in-plane spectrum does.

    Smoothing a scan adds its variance to this value, less up to 12% that leaks between the frequencies of a tile.
    The result is 0 if `hu` shows too little lung, or if its pixels are too coarse to have both frequencies.
    """
    high_frequency = min(HIGH_FREQUENCY, MAX_NYQUIST_FRACTION * 0.5 / spacing_mm[:2].max())
    tiles = _sample_lung_tiles(hu, np.ceil(TILE_MM / spacing_mm[:2]).astype(int))
    if len(tiles) < MIN_TILE_COUNT or high_frequency < 2 * LOW_FREQUENCY:
        return 0
    width, height = tiles.shape[1:]
    window = np.outer(np.hanning(width + 2)[1:-1], np.hanning(height + 2)[1:-1])
    power = np.abs(fft.rfft2((tiles - tiles.mean((1, 2), keepdims=True)) * window)) ** 2 + 1e-6
    frequencies = np.hypot(fft.fftfreq(width, spacing_mm[0])[:, None], fft.rfftfreq(height, spacing_mm[1]))
    low_power, high_power = (
        power[:, np.abs(frequencies - center) < HALF_BANDWIDTH].mean(1) for center in (LOW_FREQUENCY, high_frequency)
    )
    return float(np.median(np.log(low_power / high_power)) / (4 * np.pi**2 * (high_frequency**2 - LOW_FREQUENCY**2)))


def _sample_lung_tiles(hu: np.ndarray, tile_shape: np.ndarray) -> np.ndarray:
    """Return the (n, *tile_shape) axial tiles of `SLICE_COUNT` slices that hold lung but no large vessel or padding."""
    (width, height), (x_count, y_count) = tile_shape, hu.shape[:2] // tile_shape
    slice_indices = np.unique(np.linspace(0, hu.shape[2] - 1, SLICE_COUNT + 2)[1:-1].astype(int))
    slices = hu[: x_count * width, : y_count * height, slice_indices].astype(np.float32)
    slices[find_padding(slices)] = np.nan  # excludes the tiles at the edge of the padding, which measures as blur
    tiles = (
        slices.reshape(x_count, width, y_count, height, len(slice_indices))
        .transpose(0, 2, 4, 1, 3)
        .reshape(-1, width, height)
    )
    means = tiles.mean((1, 2))
    tiles = tiles[(means > LUNG_HU[0]) & (means < LUNG_HU[1])]
    return tiles[(tiles > MIN_TISSUE_HU).mean((1, 2)) < MAX_TISSUE_FRACTION]
