"""Cross-sections of the CT, perpendicular to the centerline."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from ..io.oriented_scan import OrientedScan
from ..tree.extraction.cross_sections import compute_radial_directions
from ..tree.tree import Branch, Tree, interpolate_path
from ..utils.chunks import split_rows
from ..utils.coordinates import convert_affine_ras_lps, lps_to_voxels
from ..utils.interpolation import interpolate_linear
from ..utils.vectors import normalize_vectors
from .disks import TABLE_SIZE, TABLE_STEP_MM
from .rings import WALL_HU

POINTS_PER_SECTION, MAX_SECTION_COUNT = 4, 2
# The central bronchi border on lung in few directions, so they get more sections.
WIDE_BRANCH_MM, MAX_WIDE_SECTION_COUNT = 3.3, 6
JUNCTION_POSITION = 0.6  # fraction of the branch's length
SLAB_SIZE, SLAB_MARGIN_MM, SLAB_OFFSETS_MM = 40, 5.5, (-0.75, 0.75)
SCAN_MARGIN_MM = 4  # beyond the lumen, which must lie within the scan
MIN_HALF_CHORD_MM = 3  # of the chord that gives the tangent
PLANES_PER_CHUNK = 64


class Sample(NamedTuple):
    """K centerline points of one branch."""

    branch: Branch
    indices: np.ndarray  # (K,) into `branch.points`
    radii_mm: np.ndarray  # (K,) of the lumen
    half_chords_mm: np.ndarray  # (K,) of the chords that give the tangents


@dataclass(frozen=True)
class Planes:
    """N planes through the centerline, in LPS millimeters.

    Attributes:
        branch_ids: (N,) id of each plane's branch.
        centers: (N, 3) centerline points.
        axes: (N, 3, 3) orthonormal rows: the plane's two axes, and the tangent.
        radii_mm: (N,) radius of the lumen.
        in_junction: (N,) bool, true where the plane may cut another branch's lumen.
    """

    branch_ids: np.ndarray
    centers: np.ndarray
    axes: np.ndarray
    radii_mm: np.ndarray
    in_junction: np.ndarray

    def select_rows(self, indices: np.ndarray) -> "Planes":
        """Return the planes at `indices`, which may be a boolean mask."""
        return Planes(*(getattr(self, field.name)[indices] for field in fields(self)))

    def to_lps(self, points_mm: np.ndarray) -> np.ndarray:
        """Convert (N, K) complex points, in millimeters along each plane's two axes, to (N, K, 3) LPS points."""
        return self.centers[:, None] + np.stack([points_mm.real, points_mm.imag], -1) @ self.axes[:, :2]


@dataclass(frozen=True)
class Slabs:
    """The CT on N planes, averaged over `SLAB_OFFSETS_MM` along the airway.

    Attributes:
        planes: the N planes.
        images: (N, size, size) HU.
        steps_mm: (N,) pixel size.
        tilts: (N,) component of each plane's second axis across the slices.
    """

    planes: Planes
    images: np.ndarray
    steps_mm: np.ndarray
    tilts: np.ndarray

    def select_rows(self, indices: np.ndarray) -> "Slabs":
        """Return the slabs at `indices`, which may be a boolean mask."""
        return Slabs(
            self.planes.select_rows(indices), *(getattr(self, field.name)[indices] for field in fields(self)[1:])
        )


def find_slice_axis(scan: OrientedScan) -> int:
    """Return the axis of `scan.hu` that is normal to the slices: the one whose spacing differs from the other two."""
    differences_mm = np.abs(scan.spacing_mm - np.median(scan.spacing_mm))
    return int(np.argmax(differences_mm + np.array([0, 0, 0.01])))


def compute_slice_normal(scan: OrientedScan) -> np.ndarray:
    """Return the (3,) LPS unit normal of the slices."""
    return normalize_vectors(convert_affine_ras_lps(scan.affine)[:3, find_slice_axis(scan)])


def select_evenly(indices: np.ndarray, count: int) -> np.ndarray:
    """Return the middle entry of each of `count` equal parts of `indices`."""
    return indices[(2 * np.arange(count) + 1) * len(indices) // max(2 * count, 1)]


def sample_planes(samples: Iterable[Sample]) -> Planes:
    """Return the planes that are perpendicular to the centerline at the points of at least one sample."""
    rows = []
    for branch, indices, radii_mm, half_chords_mm in samples:
        positions_mm = branch.arc_lengths_mm[indices] + np.outer([-1, 1], half_chords_mm)
        starts, ends = interpolate_path(branch.points, branch.arc_lengths_mm, positions_mm)
        branch_ids = np.full(len(indices), branch.id)
        rows.append((branch_ids, branch.points[indices], ends - starts, radii_mm, branch.in_fork[indices]))
    branch_ids, centers, chords, radii_mm, in_junction = map(np.concatenate, zip(*rows, strict=True))
    tangents = normalize_vectors(chords)
    axes = np.concatenate([compute_radial_directions(tangents, 4)[:, :2], tangents[:, None]], 1)
    return Planes(branch_ids, centers, axes, radii_mm, in_junction)


def sample_sections(
    scan: OrientedScan, planes: Planes, steps_mm: np.ndarray, size: int, offsets_mm: tuple[float, ...] = (0,)
) -> np.ndarray:
    """Interpolate the CT linearly on a square grid that is centered on each plane.

    Args:
        scan: the CT.
        planes: N planes.
        steps_mm: (N,) spacing of each grid.
        size: number of samples along each of the plane's two axes.
        offsets_mm: positions along the tangent, over which the samples are averaged.

    Returns:
        (N, size, size) float32 HU, NaN outside the scan.
    """
    centers = lps_to_voxels(planes.centers, scan.affine)
    axes = planes.axes @ np.linalg.inv(convert_affine_ras_lps(scan.affine)[:3, :3]).T
    grid_mm = (np.arange(size) - (size - 1) / 2) * steps_mm[:, None]
    columns = axes[:, 1].T[..., None] * grid_mm
    images = np.zeros((len(centers), size, size), np.float32)
    for offset_mm in offsets_mm:
        rows = (centers + offset_mm * axes[:, 2]).T[..., None] + axes[:, 0].T[..., None] * grid_mm
        for chunk in split_rows(len(images), PLANES_PER_CHUNK):
            images[chunk] += interpolate_linear(scan.hu, rows[:, chunk, :, None] + columns[:, chunk, None], np.nan)
    return images / len(offsets_mm)


def cut_slabs(tree: Tree, scan: OrientedScan) -> Slabs:
    """Sample the CT near the middle of each branch, on grids that fit the airways. Omits planes at the scan's edge."""
    planes, normal = sample_planes(map(_select_points, tree.branches)), compute_slice_normal(scan)
    # The first axis is parallel to the slices. The offset defines it for a plane that is parallel to them too.
    tangents = planes.axes[:, 2]
    first_axes = normalize_vectors(np.cross(tangents, normal + np.array([1e-3, 2e-3, 3e-3])))
    planes = replace(planes, axes=np.stack([first_axes, np.cross(tangents, first_axes), tangents], 1))
    half_widths_mm = 1.3 * planes.radii_mm + SLAB_MARGIN_MM
    steps_mm = np.ceil(half_widths_mm / (SLAB_SIZE / 2) / TABLE_STEP_MM) * TABLE_STEP_MM
    images = sample_sections(scan, planes, steps_mm, SLAB_SIZE, SLAB_OFFSETS_MM)
    distances = np.hypot(*(np.indices((SLAB_SIZE, SLAB_SIZE)) - (SLAB_SIZE - 1) / 2))
    is_required = distances < ((planes.radii_mm + SCAN_MARGIN_MM) / steps_mm)[:, None, None]
    is_valid = ~(np.isnan(images) & is_required).any((1, 2)) & (half_widths_mm < TABLE_SIZE * TABLE_STEP_MM - 1)
    images[np.isnan(images)] = WALL_HU  # rays that leave the scan then count as touching tissue
    return Slabs(planes, images, steps_mm, planes.axes[:, 1] @ normal).select_rows(is_valid)


def _select_points(branch: Branch) -> Sample:
    """Select evenly spaced points in the third of the branch that is nearest to its middle and outside junctions.

    Where that is too short, points in a junction past the middle complete it, because the sibling separates there.
    """
    positions = np.linspace(0, 1, len(branch.points))
    costs = np.where(branch.in_fork, 1 + np.abs(positions - JUNCTION_POSITION), np.abs(positions - 0.5))
    indices = np.sort(np.argsort(costs + 2 * branch.bridged, kind="stable")[: len(positions) // 3 + 1])
    is_all_junction = branch.length_mm < branch.diameter_mm  # each junction extends for at least one radius
    indices = indices[~(branch.bridged | (branch.in_fork & is_all_junction))[indices]]
    if branch.diameter_mm >= WIDE_BRANCH_MM:
        count = min(len(indices), MAX_WIDE_SECTION_COUNT)
    else:
        count = min(-(-len(indices) // POINTS_PER_SECTION), MAX_SECTION_COUNT)
    indices = select_evenly(indices, count)
    radii_mm = branch.diameters_mm[indices] / 2
    return Sample(branch, indices, radii_mm, np.maximum(radii_mm, MIN_HALF_CHORD_MM))
