"""Estimate the inflation of the lungs from a few slices, to recognize an expiratory series that is not labeled so."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ...errors import InputError, MissingDependencyError
from .header import read_header
from .pixels import read_pixels

SAMPLE_COUNT = 7  # slices per series
MATRIX_SIZE = 128  # pixels are averaged down to about this size, so that the kernel and the noise have no effect
MAX_LUNG_HU = -300
MIN_EXPIRATORY_RISE_HU = 60  # expiration raises lung density by 100 HU or more; contrast and thick slices by far less


class Inflation(NamedTuple):
    """The median density of the lungs, and their approximate gas volume."""

    density_hu: float
    gas_ml: float

    def is_deflated_from(self, other: "Inflation") -> bool:
        """Return whether these lungs are at expiration, compared with the same lungs in `other`."""
        # The volume excludes an `other` that is dark only because it shows bowel gas or a small part of the lungs.
        return self.density_hu > other.density_hu + MIN_EXPIRATORY_RISE_HU and self.gas_ml < other.gas_ml


def measure_inflation(sorted_paths: list[Path], length_mm: float) -> Inflation | None:
    """Measure the single-frame files of an axial series of `length_mm`. None if they show no lung or are unreadable."""
    lung_samples, gas_ml = [], 0.0
    for index in ((np.arange(SAMPLE_COUNT) + 0.5) * len(sorted_paths) / SAMPLE_COUNT).astype(int):
        header = read_header(sorted_paths[index])
        if header is None or len(header.frames) != 1:
            return None
        try:
            stored_values = read_pixels(header)[0][0]
        except (InputError, MissingDependencyError):  # reported if the series is selected
            return None
        frame, factor = header.frames[0], max(1, min(header.size) // MATRIX_SIZE)
        slope, intercept = frame.rescale or (1.0, 0.0)
        rows, columns = (length // factor for length in stored_values.shape)
        blocks = stored_values[: rows * factor, : columns * factor].reshape(rows, factor, columns, factor)
        hu = blocks.mean((1, 3)) * slope + intercept
        is_tissue = hu > MAX_LUNG_HU
        lung_samples.append(hu[ndimage.binary_fill_holes(is_tissue) & ~is_tissue])
        voxel_ml = frame.spacing_mm.prod() * factor**2 * length_mm / SAMPLE_COUNT / 1000
        gas_ml += voxel_ml * lung_samples[-1].sum() / -1000
    lung_hu = np.concatenate(lung_samples)
    return Inflation(float(np.median(lung_hu)), float(gas_ml)) if lung_hu.size else None
