"""The vessels in one tile of a scan: tissue that is tubular or thick, and is neither airway wall nor lesion."""

import numpy as np
from scipy import ndimage

from ..utils.components import label_voxel_components
from ..utils.groups import max_by_group, mean_by_group
from ..utils.hessian import TENSOR_INDICES, sample_hessian
from ..utils.morphology import add_neighbors, compute_bounded_distance, dilate_mask
from ..utils.sparse_voxels import encode_voxels, find_voxels

SMOOTHING_MM, CELL_MM = 0.5, 3.0
PARENCHYMA_RANGE_HU, BLOOD_HU = (-1000, -450), 40
MIN_BLOOD_FRACTION, SOLID_FRACTION = 0.3, 0.85  # the peaks of vessels of about 1.3 and 3 mm
HESSIAN_STEP_MM, MIN_CURVATURE = 1.3, 0.15  # the curvature is in blood fraction per squared step
MIN_CURVATURE_RATIO = 0.35  # of the two curvatures across a tube; a fissure has 0
TUBE_MARGIN_MM, MIN_COMPONENT_MM3 = 1.1, 8.0
MAX_WALL_MM, SHELL_MM, WALL_CELL_MM = 4.0, 0.7, 4.0
MAX_WALL_EXCESS = 0.27  # of a wall's blood fraction over the mean of its shell
MIN_CENTRAL_RADIUS_MM, HILUM_MM = 2.0, 20.0  # the hilum is within this distance of the central airways
CORE_DEPTHS_MM = 1.2 * 1.4 ** np.arange(7)  # of the nested cores of solid tissue that are tested for lesions
MAX_PERIPHERAL_RADIUS_MM, LESION_MARGIN_MM = 4.5, 1.5
MAX_NECK_RATIO, MAX_NODULE_ELONGATION = 0.58, 1.6  # relative to a nodule's radius


def segment_tile(
    hu: np.ndarray, lungs: np.ndarray, airways: np.ndarray, spacing_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the boolean vessel mask and the float32 blood fraction, given boolean `lungs` and `airways` like `hu`."""
    cell_shape = np.rint(CELL_MM / spacing_mm).astype(int).clip(1)
    cells = tuple(slice(None, None, size) for size in cell_shape)
    fraction = ndimage.gaussian_filter(hu.copy("C"), SMOOTHING_MM / spacing_mm, output=np.float32, truncate=2.5)
    parenchyma_hu = _upsample_cells(
        ndimage.grey_opening(fraction[cells], 3).clip(*PARENCHYMA_RANGE_HU), cell_shape, hu.shape
    )
    fraction -= parenchyma_hu
    fraction /= BLOOD_HU - parenchyma_hu

    central_airways = airways & ~lungs | ~dilate_mask(~airways, spacing_mm, MIN_CENTRAL_RADIUS_MM)
    hilum = _upsample_cells(
        dilate_mask(central_airways[cells], cell_shape * spacing_mm, HILUM_MM), cell_shape, hu.shape
    )
    is_candidate = lungs & (hilum | ~add_neighbors(~lungs, 2))  # the pleura blurs into the lung
    is_candidate &= ~_find_walls(fraction, airways, spacing_mm)
    is_candidate &= ~_find_lesions((fraction > 0.5) & (lungs | hilum), hilum, spacing_mm)

    voxels = find_voxels(is_candidate & (fraction > MIN_BLOOD_FRACTION))
    values, peaks, curvatures = _measure_curvatures(fraction, voxels, spacing_mm)
    is_inside, is_solid = values > peaks / 2, values > SOLID_FRACTION
    is_tubular = is_solid | (curvatures[1] > np.maximum(MIN_CURVATURE_RATIO * curvatures[0], MIN_CURVATURE))
    tubes, mask = np.zeros((2, *hu.shape), bool)
    tubes[tuple(voxels[is_inside & is_tubular].T)] = True
    voxels = voxels[is_inside & dilate_mask(tubes, spacing_mm, TUBE_MARGIN_MM)[tuple(voxels.T)]]
    if len(voxels):
        labels = label_voxel_components(encode_voxels(voxels), faces_only=False)
        mask[tuple(voxels[(np.bincount(labels) * spacing_mm.prod() >= MIN_COMPONENT_MM3)[labels]].T)] = True
    enhancement = max(np.percentile(values[is_solid], 75), 1) if is_solid.any() else 1  # above 1 with contrast medium
    return mask, (fraction * is_candidate / np.float32(enhancement)).clip(0, 1)


def _find_walls(fraction: np.ndarray, airways: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return `airways` with the voxels around them that are not much denser than the others at their distance.

    A wall of any thickness surrounds its lumen, whereas an artery lies on one side.
    """
    distances_mm = compute_bounded_distance(airways, spacing_mm, MAX_WALL_MM + SHELL_MM)
    voxels = find_voxels((distances_mm < MAX_WALL_MM) & ~airways)
    indices = tuple(voxels.T)
    values = fraction[indices].clip(max=1)
    cells = np.column_stack([distances_mm[indices] / SHELL_MM, voxels * spacing_mm / WALL_CELL_MM]).astype(int).T
    shape = cells.max(1, initial=0) + 1
    bins = np.ravel_multi_index(tuple(cells), shape)
    sums, counts = (
        ndimage.uniform_filter(np.bincount(bins, weights, shape.prod()).reshape(shape), (1, 3, 3, 3), float).take(bins)
        for weights in (values, None)
    )
    walls = airways.copy()
    walls[indices] = values < sums / counts + MAX_WALL_EXCESS
    return walls


def _find_lesions(is_solid: np.ndarray, hilum: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the solid tissue that is compact and much thicker than all that joins it, or too thick for a vessel."""
    depth_mm = compute_bounded_distance(~is_solid, spacing_mm, CORE_DEPTHS_MM[-1] + 1)
    lesions, voxels = np.zeros_like(is_solid), find_voxels(depth_mm > CORE_DEPTHS_MM[0])
    for level_mm in CORE_DEPTHS_MM:
        if not len(voxels := voxels[depth_mm[tuple(voxels.T)] > level_mm]):
            break
        labels, points_mm = label_voxel_components(encode_voxels(voxels), faces_only=False), voxels * spacing_mm
        radii_mm = max_by_group(labels, depth_mm[tuple(voxels.T)])
        extents_mm = max_by_group(labels, np.linalg.norm(points_mm - mean_by_group(labels, points_mm)[labels], axis=1))
        is_lesion = (level_mm < MAX_NECK_RATIO * radii_mm) & (extents_mm < MAX_NODULE_ELONGATION * radii_mm)
        if level_mm > MAX_PERIPHERAL_RADIUS_MM:
            is_lesion |= np.bincount(labels, hilum[tuple(voxels.T)]) == 0
        if is_lesion.any():
            cores = np.zeros_like(lesions)
            cores[tuple(voxels[is_lesion[labels]].T)] = True
            lesions |= dilate_mask(cores, spacing_mm, level_mm + LESION_MARGIN_MM)
    return lesions


def _measure_curvatures(
    volume: np.ndarray, voxels: np.ndarray, spacing_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample `volume` at the (n, 3) `voxels`.

    Returns:
        The (n,) values, the (n,) maxima around them, and the (2, n) largest eigenvalues of the negated Hessian.
    """
    steps = np.rint(HESSIAN_STEP_MM / spacing_mm).astype(int).clip(1)
    scales, (hessian, peaks) = HESSIAN_STEP_MM / (steps * spacing_mm), sample_hessian(volume, voxels, steps)
    xx, yy, zz, xy, xz, yz = (
        values * np.float32(-scales[i] * scales[j]) for values, (i, j) in zip(hessian, TENSOR_INDICES, strict=True)
    )
    # The closed form for symmetric 3 x 3 matrices avoids one LAPACK call per voxel.
    mean = (xx + yy + zz) / 3
    xx, yy, zz = xx - mean, yy - mean, zz - mean
    spread = np.sqrt((xx**2 + yy**2 + zz**2 + 2 * (xy**2 + xz**2 + yz**2)) / 6) + 1e-6
    determinant = xx * yy * zz + 2 * xy * yz * xz - xx * yz**2 - yy * xz**2 - zz * xy**2
    angle = np.arccos((determinant / (2 * spread**3)).clip(-1, 1)) / 3
    return volume[tuple(voxels.T)], peaks, mean + 2 * spread * np.cos([angle, angle - 2 * np.pi / 3])


def _upsample_cells(samples: np.ndarray, step: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the volume of `shape` that repeats the nearest of `samples`, which are `step` voxels apart."""
    for axis in (2, 1, 0):
        samples = samples.take((np.arange(shape[axis]) + step[axis] // 2) // step[axis], axis, mode="clip")
    return samples
