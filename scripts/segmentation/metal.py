"""Detection of metal whose streaks cross the central airways."""

import numpy as np

from ..utils.coordinates import voxels_to_lps
from .sampled_mask import SampledMask

MIN_METAL_HU = 2500  # above cortical bone
MIN_METAL_AREA_MM2 = 10.0  # in one slice; surgical clips and wires are smaller
MIN_STREAK_FRACTION = 0.1  # streaks raise the lumen's tissue fraction by this much beyond the noise
MIN_STREAKED_AREA_MM2 = 15.0  # in one slice


def find_metal_artifact(lumen: SampledMask) -> list[tuple[str, str]]:
    """Return a `metal_artifact` caution if there are slices with both metal and a streaked lumen."""
    rows, axis = lumen.interior_rows, lumen.axial_axis
    pixel_mm2 = lumen.spacing_mm.prod() / lumen.spacing_mm[axis]
    rows = rows[lumen.fractions[rows] > np.median(lumen.fractions[rows]) + MIN_STREAK_FRACTION + lumen.noise_margin]
    slice_indices = lumen.voxels[rows, axis]
    slices = np.moveaxis(lumen.hu, axis, 0)
    affected_indices = [
        index
        for index in np.flatnonzero(np.bincount(slice_indices) * pixel_mm2 >= MIN_STREAKED_AREA_MM2)
        if np.count_nonzero(slices[index] >= MIN_METAL_HU) * pixel_mm2 >= MIN_METAL_AREA_MM2
    ]
    if not affected_indices:
        return []
    heights_mm = voxels_to_lps(lumen.voxels[rows[np.isin(slice_indices, affected_indices)]], lumen.mask.affine)[:, 2]
    message = (
        f"streak artifacts from metal cross the airways at z = {heights_mm.min():.0f} to {heights_mm.max():.0f} mm: "
        "junctions, lengths, diameters and closures there may be wrong."
    )
    return [("metal_artifact", message)]
