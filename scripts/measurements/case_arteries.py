"""The diameter of the artery that accompanies each bronchus.

In cross-sections of a bronchus, the airway's radial profile is subtracted, the adjacent blob is detected, and a blurred
disk is fitted to it. The disk has the attenuation of the scan's blood, so its area follows from the integral of the
attenuation, which blur preserves. Arrays have one row per section. Positions in a section are complex, in pixels.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..io.oriented_scan import OrientedScan
from ..tree.tree import Tree
from ..utils.chunks import split_rows
from ..utils.vectors import normalize_vectors
from .disks import interpolate_disks
from .rings import sample_images
from .sections import PLANES_PER_CHUNK, Sample, sample_planes, sample_sections, select_evenly

SECTION_COUNT, MIN_SPAN_MM = 4, 2.0  # per branch
HALF_WIDTH = 20  # of a section, in pixels
PIXEL_DIAMETERS, PIXEL_MARGIN_MM = 0.11, 0.2  # a pixel's size: this fraction of the lumen's diameter, plus the margin
SMOOTHING_MM = 0.5  # makes the point spread function of any kernel nearly Gaussian
BLOB_SIGMAS = 1.2 * 1.3 ** np.arange(7)  # in pixels
MAX_GAP_MM, MAX_GAP_DIAMETERS = 2.5, 0.3  # their sum limits the distance from the lumen to the artery
MAX_RIVAL_FRACTION = 0.85  # of the best blob's score; with a second blob above it, either could be a vein
MAX_LUNG_HU, MIN_BLOOD_HU, MIN_PEAK_HU = -500, -20, 200
MAX_RELATIVE_RESIDUAL = 0.11  # of the disk's peak; junctions and merged vessels exceed it
MAX_TILT_DEG, MAX_DIAMETER_RATIO = 35, 1.25  # between two sections of one artery
FIT_ITERATIONS, ANGLE_COUNT = 5, 16

_AXIS = np.arange(-HALF_WIDTH, HALF_WIDTH + 1, dtype=np.float32)
_PIXELS = _AXIS[:, None] + 1j * _AXIS
_RINGS = np.outer(_AXIS[HALF_WIDTH:], np.exp(2j * np.pi * np.arange(ANGLE_COUNT) / ANGLE_COUNT))
_RING_WEIGHTS = (1 - np.abs(np.abs(_PIXELS).clip(max=HALF_WIDTH) - _AXIS[HALF_WIDTH:, None, None])).clip(0)
_GRID = np.add.outer(np.linspace(-1, 1, 12), np.linspace(-1j, 1j, 12))
_WINDOW = _GRID[np.abs(_GRID) < 1.05]  # the samples of a fit, relative to its center and extent


@dataclass(frozen=True)
class Artery:
    """A companion artery, with a `point` on its axis in LPS mm."""

    diameter_mm: float
    point: np.ndarray


def measure_arteries(tree: Tree, scan: OrientedScan, lumens_mm: Mapping[int, float]) -> dict[int, Artery]:
    """Return, by branch id, the arteries of the branches whose lumen diameters are in `lumens_mm`.

    A branch has none unless one round vessel runs along it in aerated lung.
    """
    if not (samples := list(_select_points(tree, lumens_mm))):
        return {}
    planes = sample_planes(samples)
    pixel_mm = PIXEL_DIAMETERS * 2 * planes.radii_mm + PIXEL_MARGIN_MM
    lumen_radii = planes.radii_mm / pixel_mm
    max_gaps = MAX_GAP_MM / pixel_mm + MAX_GAP_DIAMETERS * 2 * lumen_radii
    images = sample_sections(scan, planes, pixel_mm, len(_AXIS))
    lung_hu, blobs = np.empty(len(images)), []
    for chunk in split_rows(len(images), PLANES_PER_CHUNK):
        smoothed = _smooth_images(np.nan_to_num(images[chunk]), SMOOTHING_MM / pixel_mm[chunk])  # NaN becomes tissue
        images[chunk], lung_hu[chunk] = _subtract_airways(smoothed)
        blobs.append(_detect_blobs(images[chunk], lumen_radii[chunk], max_gaps[chunk]))
    positions, radii, is_distinct = map(np.concatenate, zip(*blobs, strict=True))
    blur = np.hypot(SMOOTHING_MM, scan.spacing_mm.mean()) / pixel_mm
    disks = np.column_stack([positions.real, positions.imag, 0.8 * radii, blur, np.zeros_like(blur), -lung_hu])
    # The widest disks give the attenuation of blood, which a contrast agent raises.
    indices = _fit_disks(images, disks, lumen_radii, np.flatnonzero(is_distinct & (lung_hu < MAX_LUNG_HU)), 6)
    if not len(indices):
        return {}
    widest = indices[np.argsort(-(disks[:, 2] * pixel_mm)[indices])[: len(indices) // 5 + 1]]
    background_hu = lung_hu + disks[:, 4]
    contrast = max(np.median((background_hu + disks[:, 5])[widest]), MIN_BLOOD_HU) - background_hu
    disks[indices, 2] *= np.sqrt((disks[indices, 5] / contrast[indices]).clip(0.25, 4))
    disks[:, 5] = contrast
    indices = _fit_disks(images, disks, lumen_radii, indices, 5)
    indices = indices[(np.hypot(*disks.T[:2]) - disks[:, 2] - lumen_radii < max_gaps)[indices]]

    planes, disks_mm = planes.select_rows(indices), (disks * pixel_mm[:, None])[indices]
    points = planes.to_lps(disks_mm[:, :1] + 1j * disks_mm[:, 1:2])[:, 0]
    arteries = {}
    for id in np.unique(planes.branch_ids).tolist():
        in_branch = planes.branch_ids == id
        if artery := _join_disks(points[in_branch], planes.axes[in_branch, 2], 2 * disks_mm[in_branch, 2]):
            arteries[id] = artery
    return arteries


def _select_points(tree: Tree, lumens_mm: Mapping[int, float]) -> Iterator[Sample]:
    """Yield points along each branch's length outside junctions and bridged gaps, if that is long enough."""
    for id, lumen_mm in lumens_mm.items():
        branch, radii_mm = tree.branches[id], np.full(SECTION_COUNT, lumen_mm / 2)
        indices = np.flatnonzero(~branch.in_fork & ~branch.bridged)
        if len(indices) and np.ptp(branch.arc_lengths_mm[indices]) >= MIN_SPAN_MM:
            yield Sample(branch, select_evenly(indices, SECTION_COUNT), radii_mm, radii_mm + 2)


def _smooth_images(images: np.ndarray, sigmas: np.ndarray | float) -> np.ndarray:
    exponents = 0.5 * ((_AXIS[:, None] - _AXIS) / np.asarray(sigmas, np.float32)[..., None, None]) ** 2
    kernels = np.exp(-exponents.clip(max=20))  # denormal numbers are slow
    kernels /= kernels.sum(-1, keepdims=True)
    return kernels @ images @ kernels.swapaxes(-1, -2)


def _subtract_airways(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the images minus their radial profiles in the darker directions, which have no vessel, and the lung HU."""
    profiles = np.sort(sample_images(images, _RINGS[None]))[..., 2 : ANGLE_COUNT // 2].mean(2)
    return images - np.tensordot(profiles, _RING_WEIGHTS, 1), np.median(profiles[:, HALF_WIDTH // 2 :], 1)


def _detect_blobs(images: np.ndarray, lumen_radii: np.ndarray, max_gaps: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the position and radius of each image's best blob, and whether it has no rival.

    The score is a difference of Gaussians, which is halved at a distance of `max_gaps` from the lumen.
    """
    pixels, scores = _PIXELS.ravel(), np.zeros((len(images), _PIXELS.size), np.float32)
    gaps = ((np.abs(pixels) - lumen_radii[:, None]) / max_gaps[:, None]).astype(np.float32)
    radii, peaks = np.ones(len(images)), np.zeros(len(images))
    layers = ((sigma, _smooth_images(images, sigma).reshape(scores.shape)) for sigma in BLOB_SIGMAS)
    for (sigma, fine), (next_sigma, coarse) in pairwise(layers):
        radius = np.sqrt(2 * sigma * next_sigma)
        edge_gaps = gaps - (radius / max_gaps[:, None]).astype(np.float32)
        np.maximum(scores, (fine - coarse) * (1 - 0.5 * edge_gaps**2).clip(0) * (edge_gaps > -0.5), out=scores)
        previous_peaks, peaks = peaks, scores.max(1)
        radii[peaks > previous_peaks] = radius
    positions = pixels[scores.argmax(1)]
    rival_peaks = (scores * (np.abs(pixels - positions[:, None]) > 1.5 * radii[:, None])).max(1)
    return positions, radii, rival_peaks < MAX_RIVAL_FRACTION * peaks


def _fit_disks(
    images: np.ndarray, disks: np.ndarray, lumen_radii: np.ndarray, indices: np.ndarray, free_count: int
) -> np.ndarray:
    """Refine the rows `indices` of `disks` in place by robust Gauss-Newton steps, and return those that fit.

    The columns are x, y, radius, blur, background and contrast. The first `free_count` are fitted.
    """
    parameters, identity = disks[indices], np.eye(free_count)
    x, y, radii, blur, background, contrast = parameters.T[..., None]  # views
    extents = radii + 2 * blur
    positions = x + 1j * y + extents * _WINDOW
    values = sample_images(images[indices], positions)
    is_used = (np.abs(positions) > lumen_radii[indices, None] + blur) & (np.abs(positions) < HALF_WIDTH + 2)
    for _ in range(FIT_ITERATIONS):
        offsets = positions - (x + 1j * y)
        distances = np.abs(offsets) + 1e-6
        disk, growth, slope = interpolate_disks(radii, distances, blur)
        residuals, peaks = values - background - contrast * disk, -contrast * np.expm1(-0.5 * (radii / blur) ** 2)
        shift = -slope * offsets / distances
        derivatives = contrast * np.array(
            [shift.real, shift.imag, growth, -(slope * distances + growth * radii) / blur]
        )
        jacobian = np.stack([*derivatives, np.ones_like(disk), disk][:free_count], 1)
        weighted = jacobian * (is_used / (1 + (residuals / (0.15 * peaks)) ** 2))[:, None]
        normal_matrices = weighted @ jacobian.swapaxes(1, 2) * (1 + 1e-3 * identity) + 1e-6 * identity
        updates = np.linalg.solve(normal_matrices, weighted @ residuals[..., None])[..., 0]
        limits = 0.3 * np.hstack([extents, extents, radii, blur, contrast, contrast])[:, :free_count]
        parameters[:, :free_count] += updates.clip(-limits, limits)
    disks[indices] = parameters
    errors = np.sqrt((is_used * residuals**2).sum(1) / is_used.sum(1).clip(1))
    return indices[
        (errors < MAX_RELATIVE_RESIDUAL * peaks[:, 0]) & (peaks[:, 0] > MIN_PEAK_HU) & (is_used.mean(1) > 0.5)
    ]


def _join_disks(points: np.ndarray, tangents: np.ndarray, diameters_mm: np.ndarray) -> Artery | None:
    """Return the artery of the largest group of a branch's disks that are alike and aligned along it, or None."""
    cosines = np.abs((normalize_vectors(points[:, None] - points) * tangents).sum(2))
    is_pair = cosines > np.cos(np.radians(MAX_TILT_DEG))
    is_pair &= np.abs(np.log(diameters_mm[:, None] / diameters_mm)) < np.log(MAX_DIAMETER_RATIO)
    if not is_pair.any():
        return None
    index = is_pair.sum(1).argmax()
    diameter_mm = np.mean([diameters_mm[index], *diameters_mm[is_pair[index]]])
    return Artery(float(diameter_mm * np.sqrt(cosines[index, is_pair[index]].mean())), points[index])  # tilt adds area
