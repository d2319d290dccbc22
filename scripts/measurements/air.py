"""The HU and the noise of the air in a scan's widest airways."""

import numpy as np
from scipy import special

from ..io.oriented_scan import OrientedScan
from ..tree.tree import Tree
from ..utils.coordinates import lps_to_voxels

NOMINAL_AIR_HU, MAX_AIR_HU = -1000.0, -900.0
WALL_MARGIN_MM = 2
MIN_VOXEL_COUNT, MAX_POINT_COUNT = 50, 100
QUANTILE_RANGE = (0.02, 0.98)


def measure_air(tree: Tree, scan: OrientedScan) -> tuple[float, float | None]:
    """Return the mean and the standard deviation of the HU around the widest centerline points.

    The mean includes the offset that clipping at -1024 HU gives a sharp kernel, which offsets its effect on the walls.
    The deviation is the slope of the normal probability plot, which neither clipping nor quantization biases.
    If there is too little air, the result is `NOMINAL_AIR_HU` and None.
    """
    hu = _sample_widest_lumen(tree, scan)
    if len(hu) < MIN_VOXEL_COUNT or hu.mean() > MAX_AIR_HU:
        return NOMINAL_AIR_HU, None
    values, counts = np.unique(hu, return_counts=True)
    thresholds_hu, quantiles = (values[:-1] + values[1:]) / 2, counts.cumsum()[:-1] / len(hu)
    is_central = (quantiles > QUANTILE_RANGE[0]) & (quantiles < QUANTILE_RANGE[1])
    if is_central.sum() < 2:  # the noise is less than the quantization step
        return float(hu.mean()), float(hu.std())
    return float(hu.mean()), float(np.polyfit(special.ndtri(quantiles[is_central]), thresholds_hu[is_central], 1)[0])


def _sample_widest_lumen(tree: Tree, scan: OrientedScan) -> np.ndarray:
    """Return the HU of the voxels in the inner half of the lumen that are at least `WALL_MARGIN_MM` from the wall."""
    points = np.concatenate([branch.points for branch in tree.branches])
    widths_mm = np.nan_to_num(np.concatenate([branch.widths_mm for branch in tree.branches]))
    indices = np.argsort(-widths_mm)[:MAX_POINT_COUNT]
    radii_mm = np.minimum(widths_mm[indices] / 4, widths_mm[indices] / 2 - WALL_MARGIN_MM)
    max_offset = int(max(radii_mm[0], 0) / scan.spacing_mm.min())
    offsets = np.indices((2 * max_offset + 1,) * 3).reshape(3, -1).T - max_offset
    point_indices, offset_indices = np.nonzero(np.linalg.norm(offsets * scan.spacing_mm, axis=1) <= radii_mm[:, None])
    voxels = np.rint(lps_to_voxels(points[indices], scan.affine)).astype(int)[point_indices] + offsets[offset_indices]
    voxels = voxels[((voxels >= 0) & (voxels < scan.hu.shape)).all(1)]
    return scan.hu[np.unravel_index(np.unique(np.ravel_multi_index(tuple(voxels.T), scan.hu.shape)), scan.hu.shape)]
