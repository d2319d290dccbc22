"""The lumen and the wall of each branch, measured on the CT."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import fft

from ..io.oriented_scan import OrientedScan
from ..tree.tree import Tree
from .air import measure_air
from .blur import Transfer, estimate_transfer, filter_to_reference, measure_blur_mm
from .contacts import find_shared_walls, weigh_free_rays
from .rings import HARMONICS, Rings, compute_ellipse_residuals, fit_rings, smooth_border
from .sections import Slabs, cut_slabs

MAX_SLICE_MM = 1.5
MAX_VARIANCE_MM2 = 1.5  # of the blur along any axis
BLUR_SLAB_COUNT, RECENTERING_COUNT = 130, 2
MAX_THICK_SLICE_TILT = 0.5  # in thick slices, only airways that cross them steeply show the in-plane blur
# The first limits the fraction of valid sections in the airways that lie within the slices, relative to the others'.
MIN_VALID_RATIO, MIN_IN_SLICE_TILT, MIN_RATIO_SECTION_COUNT = 1 / 3, 0.8, 20
MIN_HARMONIC, HARMONICS_PER_MM = 3, 1  # a wider lumen shows more of its shape
MIN_LUMEN_DIAMETER_MM, MIN_WALL_MM, MAX_WALL_MM = 1.5, 0.1, 3.5
# RMS deviation from an ellipse, relative to the radius. Within a junction, a bulge is likely another branch.
MAX_IRREGULARITY, MAX_JUNCTION_IRREGULARITY = 0.12, 0.06
MIN_JUNCTION_CONTRAST_HU = 200  # of the wall in every direction; with less, the lumen opens into another branch
MASK_TOLERANCE_MM, MASK_TOLERANCE_RADII = 0.6, 0.25
MIN_FREE_RAY_COUNT = 2
# A thicker layer that borders on lung only on one side cannot be distinguished from hilar tissue or consolidation.
MAX_ONE_SIDED_WALL_MM, MAX_ONE_SIDED_WALL_RADII, ONE_SIDED_FRACTION = 0.6, 0.5, 1 / 3


@dataclass(frozen=True, eq=False)
class WallSection:
    """One cross-section of a branch, for display.

    Attributes:
        center: (3,) LPS millimeters.
        axes: (2, 3) orthonormal LPS vectors that span the plane.
        inner_mm: (R,) distance from `center` to the lumen's border. Ray k has the angle 2 pi k / R from `axes[0]`.
        outer_mm: (R,) distance to the wall's outer border; NaN in the directions that were left out.
    """

    center: np.ndarray
    axes: np.ndarray
    inner_mm: np.ndarray
    outer_mm: np.ndarray


@dataclass(frozen=True)
class BranchWall:
    """The means over a branch's cross-sections. A value that could not be measured is None."""

    lumen_diameter_mm: float | None = None
    lumen_area_mm2: float | None = None
    lumen_perimeter_mm: float | None = None
    wall_thickness_mm: float | None = None
    wall_area_mm2: float | None = None
    wall_area_percent: float | None = None
    outer_diameter_mm: float | None = None
    wall_coverage: float | None = None  # fraction of the circumference on which the wall was measured
    section: WallSection | None = None


@dataclass(frozen=True)
class WallMeasurements:
    """The result of `measure_branches`.

    Attributes:
        branches: indexed by `Branch.id`.
        blur_mm: standard deviation of the Gaussian that best matches the in-plane blur.
        noise_hu: standard deviation of the air in the widest airways.
        cautions: sentences for the user that say why no wall was measured.
    """

    branches: tuple[BranchWall, ...]
    blur_mm: float | None
    noise_hu: float | None
    cautions: tuple[str, ...]


def measure_branches(tree: Tree, scan: OrientedScan) -> WallMeasurements:
    """Measure the lumen and the wall of every branch of `tree`, and the blur and the noise of `scan`."""
    air_hu, noise_hu = measure_air(tree, scan)
    slice_mm = float(max(scan.slice_thickness_mm, scan.spacing_mm.max()))
    slabs, walls, blur_mm, cause = cut_slabs(tree, scan), [BranchWall()] * len(tree.branches), None, None
    if round(slice_mm, 2) > MAX_SLICE_MM:
        slabs = slabs.select_rows(np.abs(slabs.tilts) < MAX_THICK_SLICE_TILT)
        cause = f"the slices are {slice_mm:.3g} mm thick, and the limit is {MAX_SLICE_MM} mm"
    if len(slabs.images):
        indices = np.argsort(-slabs.planes.radii_mm)[: 3 * BLUR_SLAB_COUNT]  # adjacent slabs overlap
        widest = slabs.select_rows(indices[:: len(indices) // BLUR_SLAB_COUNT or 1])
        transfer, rings = estimate_transfer(widest, air_hu, slice_mm)
        if (is_valid := _find_valid_sections(widest, rings, air_hu)).any():
            blur_mm = measure_blur_mm(widest, rings, is_valid, air_hu, float(np.median(scan.spacing_mm)))
        variance_mm2 = max(transfer.in_plane_mm2, transfer.through_plane_mm2)
        if variance_mm2 > MAX_VARIANCE_MM2 or _is_unresolved_across_slices(widest, is_valid):
            cause = cause or "the scan is too blurred, as after motion or resampling from thick slices"
        if not cause:
            rings = _fit_all_rings(slabs, transfer, air_hu)
            for branch_id, wall in _summarize_branches(tree, slabs, rings, air_hu):
                walls[branch_id] = wall
    caution = f"airway walls were not measured: {cause or 'no airway shows a wall against aerated lung'}"
    cautions = () if any(wall.wall_thickness_mm for wall in walls) else (caution,)
    return WallMeasurements(tuple(walls), blur_mm, noise_hu, cautions)


def _is_unresolved_across_slices(slabs: Slabs, is_valid: np.ndarray) -> bool:
    """Return whether the airways that lie within the slices fail to fit. `estimate_transfer` then misses the blur."""
    is_in_slice = np.abs(slabs.tilts) > MIN_IN_SLICE_TILT
    if min(is_in_slice.sum(), (~is_in_slice).sum()) < MIN_RATIO_SECTION_COUNT:
        return False
    return is_valid[is_in_slice].mean() < MIN_VALID_RATIO * is_valid[~is_in_slice].mean()


def _fit_all_rings(slabs: Slabs, transfer: Transfer, air_hu: float) -> Rings:
    fit = partial(fit_rings, filter_to_reference(slabs, transfer), slabs.steps_mm, slabs.planes.radii_mm, air_hu)
    rings = fit(None)
    for _ in range(RECENTERING_COUNT):
        rings = fit(rings)
    return rings


def _find_valid_sections(slabs: Slabs, rings: Rings, air_hu: float) -> np.ndarray:
    """Return the (N,) mask of the sections whose lumen is resolved, closed, and the one that the mask shows."""
    radii_mm, mask_radii_mm = rings.inner_mm.mean(1), slabs.planes.radii_mm
    is_near_border = np.abs(rings.sample_mm - rings.inner_mm[..., None]) < 1
    contrasts_hu = ((rings.profiles - air_hu) * is_near_border).max(2).min(1)
    max_residuals_mm = radii_mm * np.where(slabs.planes.in_junction, MAX_JUNCTION_IRREGULARITY, MAX_IRREGULARITY)
    differences_mm = np.maximum(np.abs(radii_mm - mask_radii_mm), np.abs(rings.centers) / 2)
    return (
        (2 * radii_mm >= MIN_LUMEN_DIAMETER_MM)
        & (compute_ellipse_residuals(rings.inner_mm).std(1) <= max_residuals_mm)
        & (differences_mm <= MASK_TOLERANCE_MM + MASK_TOLERANCE_RADII * mask_radii_mm)
        & (~slabs.planes.in_junction | (contrasts_hu >= MIN_JUNCTION_CONTRAST_HU))
    )


def _summarize_branches(tree: Tree, slabs: Slabs, rings: Rings, air_hu: float) -> Iterator[tuple[int, BranchWall]]:
    """Yield the id and the means of each branch that has a valid section."""
    planes, is_valid = slabs.planes, _find_valid_sections(slabs, rings, air_hu)
    weights = weigh_free_rays(rings, find_shared_walls(rings, planes, tree))
    max_harmonics = (HARMONICS_PER_MM * rings.inner_mm.mean(1, keepdims=True)).clip(MIN_HARMONIC)
    radii_mm = smooth_border(rings.inner_mm, max_harmonics)
    arcs_mm = np.hypot(radii_mm, fft.irfft(1j * HARMONICS * fft.rfft(radii_mm)))  # per radian
    areas_mm2, perimeters_mm = np.pi * (radii_mm**2).mean(1), 2 * np.pi * arcs_mm.mean(1)
    normal_thickness_mm = rings.thickness_mm * radii_mm / arcs_mm
    centers = planes.to_lps(rings.centers[:, None])[:, 0]
    for branch_id in np.unique(planes.branch_ids[is_valid]).tolist():
        indices = np.flatnonzero(is_valid & (planes.branch_ids == branch_id))
        area_mm2, perimeter_mm = float(areas_mm2[indices].mean()), float(perimeters_mm[indices].mean())
        free_ray_count = weights[indices].sum()
        thickness_mm = float((normal_thickness_mm[indices] * weights[indices]).sum() / max(free_ray_count, 1))
        if free_ray_count >= MIN_FREE_RAY_COUNT and thickness_mm < MIN_WALL_MM:
            continue  # nothing separates the lumen from the lung
        coverage, max_wall_mm = float(weights[indices].mean()), MAX_WALL_MM
        if coverage < ONE_SIDED_FRACTION:
            max_wall_mm = min(MAX_ONE_SIDED_WALL_MM + MAX_ONE_SIDED_WALL_RADII * radii_mm[indices].mean(), max_wall_mm)
        has_wall = free_ray_count >= MIN_FREE_RAY_COUNT and thickness_mm <= max_wall_mm
        index = indices[weights[indices].sum(1).argmax()]
        outer_mm = radii_mm[index] + np.where(has_wall & (weights[index] > 0), rings.thickness_mm[index], np.nan)
        section = WallSection(centers[index], planes.axes[index, :2], radii_mm[index], outer_mm)
        lumen = BranchWall(_compute_diameter(area_mm2), area_mm2, perimeter_mm, section=section)
        wall_mm2 = thickness_mm * (perimeter_mm + np.pi * thickness_mm)  # Steiner's formula
        wall = replace(
            lumen,
            wall_thickness_mm=thickness_mm,
            wall_area_mm2=wall_mm2,
            wall_area_percent=100 * wall_mm2 / (area_mm2 + wall_mm2),
            outer_diameter_mm=_compute_diameter(area_mm2 + wall_mm2),
            wall_coverage=coverage,
        )
        yield branch_id, wall if has_wall else lumen


def _compute_diameter(area_mm2: float) -> float:
    return 2 * (area_mm2 / np.pi) ** 0.5
