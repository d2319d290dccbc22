"""Finding the voxels of an airway mask whose HU are too high to be lumen, given partial volume and noise."""

import numpy as np
from scipy.spatial import KDTree

from ..utils.chunks import split_rows
from ..utils.components import label_voxel_components
from .sampled_mask import SampledMask

BLUR_SIGMA_MM = 1.0  # an upper bound of the scanner's blur, combined with the error of a mask's boundary
SIGMA_PER_SLICE_MM = 0.4  # the further blur across slices, per millimeter of their thickness
KERNEL_RADIUS_SIGMAS, KERNEL_STEP_MM = 2.2, 0.7
MAX_EXCESS_FRACTION = 0.35  # the tissue fraction that lumen may have beyond that of partial volume
MAX_LUMEN_FRACTION = 0.87  # about -100 HU; above it, not even an unresolved airway is observed
MAX_CORE_SLOPE = 0.08  # the blurred mask rises by at most this from a core voxel to any neighbor
MIN_EVIDENCE_MM3 = 2.5  # the minimum volume of a cluster of contradicted voxels in a wide airway
GROWTH_SIGMAS = 3.0  # tissue extends this far from the core, which is as far as the mask's boundary
CHUNK_SIZE = 128  # voxels whose neighborhoods are held in memory at a time


def find_tissue(lumen: SampledMask, neck_rows: np.ndarray) -> np.ndarray:
    """Return the (N,) mask of the voxels that lie in soft tissue or denser material.

    Tissue extends to its half maximum around the contradicted voxels and around `neck_rows`, which count as tissue.
    """
    sigmas = np.hypot(BLUR_SIGMA_MM, SIGMA_PER_SLICE_MM * lumen.resolution_mm) / lumen.spacing_mm
    rows, peaks = _find_contradicted_voxels(lumen, sigmas)
    rows, levels = np.append(rows, neck_rows), np.append(peaks, np.ones(len(neck_rows))) / 2
    is_tissue = np.zeros(len(lumen.voxels), bool)
    if len(rows):
        candidates = np.flatnonzero(lumen.fractions > levels.min())
        kdtree = KDTree(lumen.voxels[rows] / sigmas)
        nearest = kdtree.query(lumen.voxels[candidates] / sigmas, distance_upper_bound=GROWTH_SIGMAS)[1]
        is_tissue[candidates] = lumen.fractions[candidates] > np.append(levels, np.inf)[nearest]
    is_tissue[neck_rows] = True
    return is_tissue


def _find_contradicted_voxels(lumen: SampledMask, sigmas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that are denser than the blurred mask explains, and the peak fraction of each one's cluster.

    Only the mask's core is tested: its interior, and the axis of a thin branch. So a mask whose boundary lies in the
    airway wall is not contradicted.
    """
    rows = np.flatnonzero(lumen.fractions > MAX_EXCESS_FRACTION + lumen.noise_margin)
    occupancies, slopes = _blur_mask_at(lumen.mask.voxels, lumen.voxels[rows], sigmas, lumen.spacing_mm)
    limits = np.minimum(1 - occupancies + MAX_EXCESS_FRACTION, MAX_LUMEN_FRACTION) + lumen.noise_margin
    is_contradicted = (slopes <= MAX_CORE_SLOPE) & (lumen.fractions[rows] > limits)
    rows, occupancies = rows[is_contradicted], occupancies[is_contradicted]
    if not len(rows):
        return rows, occupancies
    clusters = label_voxel_components(lumen.keys[rows], faces_only=False)
    # The same volume closes more of a thin airway, so it is weighted by the inverse of the occupancy.
    is_significant = (np.bincount(clusters, lumen.spacing_mm.prod() / occupancies) >= MIN_EVIDENCE_MM3)[clusters]
    peaks = np.zeros(clusters.max() + 1)
    np.maximum.at(peaks, clusters, lumen.fractions[rows].clip(max=1))
    return rows[is_significant], peaks[clusters[is_significant]]


def _blur_mask_at(
    mask: np.ndarray, voxels: np.ndarray, sigmas: np.ndarray, spacing_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gaussian-blurred mask at the (n, 3) `voxels`, and its largest rise to a neighboring sample."""
    steps = np.rint(KERNEL_STEP_MM / spacing_mm).astype(int).clip(1)
    radii = np.ceil(KERNEL_RADIUS_SIGMAS * sigmas / steps).astype(int)
    axes = [np.arange(-radius, radius + 1) * step for radius, step in zip(radii, steps, strict=True)]
    offsets = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 3)
    centers = np.vstack([np.zeros(3), np.diag(steps), -np.diag(steps)])
    weights = np.exp(-0.5 * (((offsets[:, None] - centers) / sigmas) ** 2).sum(-1))
    weights = (weights / weights.sum(0)).astype(np.float32)
    blurred = np.empty((len(voxels), len(centers)), np.float32)
    values = np.ravel(mask, "F")  # not a copy in NIfTI's memory order
    strides = np.cumprod([1, *mask.shape[:2]])
    for rows in split_rows(len(voxels), CHUNK_SIZE):
        chunk = voxels[rows]
        i, j, k = (
            (chunk[:, axis] + axes[axis][:, None]).clip(0, mask.shape[axis] - 1) * strides[axis] for axis in range(3)
        )
        neighborhoods = values.take((i[:, None] + j)[:, :, None] + k).reshape(-1, len(chunk)).T
        blurred[rows] = neighborhoods.astype(np.float32) @ weights
    return blurred[:, 0], blurred.max(1) - blurred[:, 0]
