"""Convert stored values to Hounsfield units (HU), and check that a volume has the intensities of a chest CT."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..errors import InputError

MIN_HU, MAX_HU = -1024, 3071
SAMPLE_SIZE = 48  # values per axis of a slice
MIN_CLASS_FRACTION = 0.02  # of the volume, for lung or soft tissue to count as present
FULL_RANGE_SCALE = 1 / 16  # some converters stretch the 12 bits of `MIN_HU`..`MAX_HU` over those of a uint16
MAX_AIR_HU, MIN_SATURATED_FRACTION = -900, 0.1  # a display window clips a large fraction of the volume to one value
T = TypeVar("T")


class HounsfieldConverter:
    """Converts the slices of one volume, and records their values before clipping.

    Readers pass a few slices at a time, so that no float volume is allocated.

    Args:
        path: Names the volume in error messages.
        offset: Added to the values last.
        scale: Multiplies the values after the file's own rescale.
    """

    def __init__(self, path: Path, offset: float, scale: float = 1) -> None:
        self.path, self.offset, self.scale = path, offset, scale
        self.min_value, self.max_value = math.inf, -math.inf
        self.samples: list[np.ndarray] = []

    def __call__(self, stored: np.ndarray, slope: float = 1, intercept: float = 0) -> np.ndarray:
        """Return the Hounsfield units of a slice or a slab as int16, rounded and clipped to `MIN_HU`..`MAX_HU`.

        Raises:
            InputError: The values are not real and finite.
        """
        if stored.dtype.kind not in "iuf":
            message = f"contains color or complex values (dtype {stored.dtype}), not Hounsfield units"
            raise InputError(f"{self.path}: {message}")
        slope, intercept = slope * self.scale, intercept * self.scale + self.offset
        limits = _rescale_values(np.array([stored.min(), stored.max()]), slope, intercept).tolist()
        if not math.isfinite(sum(limits)):
            raise InputError(f"{self.path}: contains NaN or infinite values")
        min_value, max_value = sorted(limits)
        self.min_value, self.max_value = min(self.min_value, min_value), max(self.max_value, max_value)
        row_step, column_step = (max(1, size // SAMPLE_SIZE) for size in stored.shape[:2])
        self.samples.append(_rescale_values(stored[::row_step, ::column_step], slope, intercept).ravel())
        is_integer = stored.dtype.kind != "f" and slope == round(slope) and intercept == round(intercept)
        if is_integer and max(abs(slope), abs(intercept), -min_value, max_value) < 2**15:
            # The result fits in int16, so it is exact even if an intermediate value wraps around.
            values = np.multiply(stored, np.int16(slope), dtype=np.int16, casting="unsafe")
            values += np.int16(intercept)
        else:
            values = _rescale_values(stored, slope, intercept)
            np.rint(values, out=values)
        if min_value < MIN_HU or max_value > MAX_HU:
            values.clip(*np.array([MIN_HU, MAX_HU], values.dtype), out=values)
        return values.astype(np.int16, copy=False)


def read_hounsfield(read: Callable[[HounsfieldConverter], T], hu_offset: float, path: Path) -> tuple[T, list[str]]:
    """Read a volume in Hounsfield units, and check that it has air and soft tissue at their expected values.

    Args:
        read: Reads the volume by passing each slice to the converter. It is called again for full-range uint16 values.
        hu_offset: Added to the values after the file's rescale.
        path: Names the volume in error messages.

    Returns:
        The result of `read`, and notes for the user.

    Raises:
        InputError: The values are not those of a chest CT. The message has their range and the likely cause.
    """
    converter, notes = HounsfieldConverter(path, hu_offset), []
    result = read(converter)
    sample = np.concatenate(converter.samples)
    low, high = converter.min_value - hu_offset, converter.max_value - hu_offset
    if low >= 0 and MAX_HU < high < 2**16 and _is_calibrated((sample - hu_offset) * FULL_RANGE_SCALE + MIN_HU):
        del result  # frees the first volume
        converter = HounsfieldConverter(path, hu_offset + MIN_HU, FULL_RANGE_SCALE)
        result = read(converter)
        sample = np.concatenate(converter.samples)
        notes = [f"The values ({low:.5g} to {high:.5g}) are scaled to 16 bits: read as HU = value / 16 - 1024."]
    if cause := _find_intensity_error(sample, hu_offset):
        raise InputError(
            f"{path}: its values ({low:.6g} to {high:.6g}) are not the Hounsfield units of a chest CT: {cause}"
        )
    return result, notes


def _rescale_values(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = stored.astype(np.float32)
        values *= slope
        values += intercept
    return values


def _compute_fraction(sample: np.ndarray, low_hu: float, high_hu: float) -> float:
    return np.count_nonzero((sample >= low_hu) & (sample <= high_hu)) / sample.size


def _is_calibrated(sample: np.ndarray) -> bool:
    """Return whether there is lung, and soft tissue centered on 0 HU. This is strict enough to confirm a scale."""
    tissue_hu = sample[np.abs(sample) <= 400]
    has_lung_and_tissue = min(_compute_fraction(sample, -990, -500), tissue_hu.size / sample.size) >= MIN_CLASS_FRACTION
    return has_lung_and_tissue and abs(np.median(tissue_hu)) <= 110


def _find_intensity_error(sample: np.ndarray, hu_offset: float) -> str:
    """Return why the unclipped `sample`, which includes `hu_offset`, is not from a chest CT; empty if it is."""
    # In a volume of HU + 1024, padding resembles air and air resembles soft tissue. Soft tissue then resembles dense
    # bone, and no chest has more dense bone than lung.
    if _compute_fraction(sample, 850, 1200) > max(0.05, _compute_fraction(sample, -950, -200)):
        return _suggest_offset(_find_tissue_value(sample) or 1024, hu_offset)
    low, high = float(sample.min()), float(sample.max())
    has_air, has_tissue = (sample <= -700).mean() >= 0.001, _compute_fraction(sample, -200, 300) >= MIN_CLASS_FRACTION
    # A window keeps the gray levels between its limits. A noise-free phantom of lung and tissue has none.
    is_air_clipped = (
        low > MAX_AIR_HU
        and (sample == low).mean() >= MIN_SATURATED_FRACTION
        and ((sample > low) & (sample < high)).any()
    )
    if has_air and has_tissue and not is_air_clipped:
        return ""
    if (tissue_value := _find_tissue_value(sample)) is not None:
        return _suggest_offset(tissue_value, hu_offset)
    if high - low < 50 or (low - hu_offset >= -128 and high - low <= 255):
        return "the values appear to be 8-bit, normalized or clipped to a narrow display window; use the original CT"
    if (is_air_clipped and has_tissue) or (not has_tissue and (sample == high).mean() >= MIN_SATURATED_FRACTION):
        return "they appear to be clipped to a display window, which erases the airways; use the original CT"
    return "no air near -1000, or no soft tissue near 0" + (f" with hu_offset {hu_offset:g}" if hu_offset else "")


def _find_tissue_value(sample: np.ndarray) -> float | None:
    """Return the value of soft tissue if it is not near 0: a frequent value that is about 1000 above another."""
    values = np.sort(sample[sample > sample.min()])  # the minimum may be padding

    def compute_fractions(centers: np.ndarray, low: float, high: float) -> np.ndarray:
        return (np.searchsorted(values, centers + high, "right") - np.searchsorted(values, centers + low)) / sample.size

    centers = values[:: max(1, len(values) // 1000)]
    tissue_fractions, lung_fractions = compute_fractions(centers, -100, 100), compute_fractions(centers, -1050, -600)
    scores = tissue_fractions * lung_fractions * (np.minimum(tissue_fractions, lung_fractions) >= MIN_CLASS_FRACTION)
    if not scores.any():
        return None
    center = centers[scores.argmax()]
    tissue_value = float(np.median(values[np.abs(values - center) <= 100]))
    return tissue_value if abs(tissue_value) > 200 else None


def _suggest_offset(tissue_value: float, hu_offset: float) -> str:
    stored_value = tissue_value - hu_offset
    nearest_multiple = 1024 * round(stored_value / 1024)  # the offsets that converters use
    offset = nearest_multiple if abs(stored_value - nearest_multiple) <= 110 else 100 * round(stored_value / 100)
    return f"soft tissue appears to be near {offset}; if so, set hu_offset to {-offset}"
