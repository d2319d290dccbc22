"""Detection of the trachea in a CT, and confirmation that an airway tree is attached to it.

All volumes have RAS axes, and positions are in adult-equivalent mm from the center of the volume's first voxel.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ..utils.chunks import process_halves
from ..utils.groups import mean_by_group
from .body_scale import (
    ADULT_TRACHEA_DIAMETER_MM,
    MAX_AERATED_HU,
    compute_body_scale,
    label_enclosed_regions,
    measure_lung_size,
)
from .sections import Sections

SEARCH_SPACING_MM = 2.0
CARINA_SLAB_MM = np.array([(0, -25, -30), (0, 25, 20)])  # bounds, relative to the carina, of a slab through both lungs
AMBIENT_AIR_HU, LUNG_HU, TISSUE_HU = -930, -400, -250
SURROUNDING_TISSUE_MM = 16
MAX_MEASURED_AIR_HU = -850.0  # a higher value is not explained by scatter or calibration
MAX_CANDIDATE_COUNT = 3
MAX_PROBE_COUNT, PROBE_SEPARATION_MM = 8, 25
MIN_AERATED_AREA_MM2 = 2000  # of an axial slice through a lung
CARINA_RADIUS_RATIO = 1.5  # of the cross-section through both main bronchi to the trachea's
MAX_TILT_DEG = 50  # of the trachea from the z axis
MIN_SIDE_RATIO = 0.45  # of a tree's lateral extents on the two sides of its trachea
BRONCHUS_RADIUS_MM, MIN_INTRAPULMONARY_MM = 3, 30  # a tree has at least this length of narrower bronchi in aerated lung


class TracheaCandidate(NamedTuple):
    """An axis that may be the trachea's."""

    axis_mm: np.ndarray  # (m, 3) points from top to bottom
    body_scale: float  # true mm per adult-equivalent mm
    source: str  # "column" of air in the CT, "network" prediction, or the user's "seed"


class Column(NamedTuple):
    """A vertical column of air."""

    axis_mm: np.ndarray  # (m, 3) center points from top to bottom
    diameter_mm: float


# Maps a body scale and (n, 3) points to the axes of the wide airways that the network predicts at those points.
AxisProposer = Callable[[float, np.ndarray], list[np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class TracheaFinder:
    """Proposes axes for the trachea, and confirms one by the airway tree that the network attaches to it.

    A vertical column of air that is round in every axial slice and ends between the lungs is found without the network,
    so such columns come first. The network proposes any other trachea.

    Attributes:
        air_hu: voxels below this value are air.
        area_mm2: the minimum and maximum area of the column in a slice.
        min_median_area_mm2: the minimum median area of the column.
        min_length_mm: the minimum length of the column within the scan.
        unambiguous_length_mm: no bronchus is vertical for this length, so such a column may be off the midline.
        unambiguous_radius_mm: a column of this radius and of `unambiguous_length_mm` may lead to one lung only.
        max_midline_offset_mm: the maximum distance from the midline of a column shorter than `unambiguous_length_mm`.
        max_length_mm: any airway farther than this above the column's lower end is larynx, and is excluded.
        min_tissue_fraction: the minimum fraction of soft tissue around the column.
        min_lung_width_mm: the minimum combined width of both lungs at the column's lower end.
        min_lateral_extent_mm: the lateral distance from the carina at which the tree counts as reaching a lung.
    """

    air_hu: float = -600
    area_mm2: tuple[float, float] = (15, 900)
    min_median_area_mm2: float = 28
    min_length_mm: float = 12
    unambiguous_length_mm: float = 60
    unambiguous_radius_mm: float = 5.5
    max_midline_offset_mm: float = 22
    max_length_mm: float = 150
    min_tissue_fraction: float = 0.45
    min_lung_width_mm: float = 40
    min_lateral_extent_mm: float = 35

    def find_candidates(
        self,
        hu: np.ndarray,
        spacing_mm: np.ndarray,
        propose_axes: AxisProposer | None = None,
        seed_voxels: np.ndarray | None = None,
        body_scale: float | None = None,
    ) -> Iterator[TracheaCandidate]:
        """Yield the candidates in order of cost. Each is computed only if the caller rejects the previous one.

        Args:
            hu: the (x, y, z) scan.
            spacing_mm: the true (3,) voxel size of `hu`.
            propose_axes: gives the network's proposals. Without it, only columns are yielded.
            seed_voxels: (k, 3) continuous indices of points that the user states to be in an airway.
            body_scale: None estimates it from the lungs and the trachea.
        """
        columns, adult_columns = self._find_columns(hu, spacing_mm / (body_scale or 1)), []
        if body_scale is None:
            trachea_size = columns[0].diameter_mm / ADULT_TRACHEA_DIAMETER_MM if columns else 0
            if (body_scale := compute_body_scale(trachea_size)) < 1:
                body_scale = compute_body_scale(max(measure_lung_size(hu, spacing_mm) or 1, trachea_size))
            if body_scale < 1:
                columns, adult_columns = self._find_columns(hu, spacing_mm / body_scale), columns
        yield from (TracheaCandidate(column.axis_mm, body_scale, "column") for column in columns)
        if propose_axes is not None:
            for axis_mm in self._find_network_axes(hu, spacing_mm / body_scale, partial(propose_axes, body_scale)):
                yield TracheaCandidate(self._remove_larynx(axis_mm), body_scale, "network")
        # An adult with a narrow trachea and little aerated lung may have been taken for a child.
        yield from (TracheaCandidate(column.axis_mm, 1.0, "column") for column in adult_columns)
        if propose_axes is not None and seed_voxels is not None and len(seed_voxels):
            for axis_mm in propose_axes(body_scale, seed_voxels * spacing_mm / body_scale):
                yield TracheaCandidate(self._remove_larynx(axis_mm), body_scale, "seed")

    def get_upper_limit_mm(self, trachea_mm: np.ndarray) -> float:
        """Return the z position above which the airway is larynx or pharynx."""
        return trachea_mm[-1, 2] + self.max_length_mm

    def is_confirmed(
        self,
        candidate: TracheaCandidate,
        sections: Sections,
        origin_mm: np.ndarray,
        hu: np.ndarray,
        spacing_mm: np.ndarray,
    ) -> bool:
        """Return whether the mask covers the candidate's axis and its main component branches into the lungs.

        `sections` lies on a grid whose first voxel is at `origin_mm`. `spacing_mm` is the true voxel size of `hu`.
        """
        trachea_mm, trunk = candidate.axis_mm - origin_mm, sections.find_trunk()
        trunk_mm, in_tree = sections.centers_mm[trunk], sections.components == sections.main_component
        # Any component counts, because the mask of the trachea may have a gap.
        distances_mm, closest_sections = KDTree(sections.centers_mm).query(trachea_mm)
        is_covered = (distances_mm < 6).mean() >= 0.5
        bifurcates = sections.subtree_sizes[trunk[-1]] > 1 and trunk_mm[-1, 2] < trunk_mm[0, 2]
        lateral_mm = sections.centers_mm[in_tree, 0] - trachea_mm[-1, 0]
        near_mm, far_mm = sorted((lateral_mm.max(), -lateral_mm.min()))
        reaches_both_lungs = near_mm >= self.min_lateral_extent_mm
        # A tracheal tube or a stenosis may narrow most of the axis, or all of it but not the carina.
        is_wide = np.percentile(sections.radii_mm[closest_sections], 85) >= self.unambiguous_radius_mm
        is_wide |= sections.radii_mm[trunk].max() >= CARINA_RADIUS_RATIO * self.unambiguous_radius_mm
        is_unambiguous = is_wide and np.ptp(trachea_mm[:, 2]) >= self.unambiguous_length_mm
        # In a scan that is upside down, the axis is a bronchus, and the trachea hangs below the tree.
        depths_mm = trunk_mm[-1, 2] - sections.centers_mm[in_tree, 2]
        is_deep_and_wide = (depths_mm > self.unambiguous_length_mm) & (
            sections.radii_mm[in_tree] >= self.unambiguous_radius_mm
        )
        is_inverted = np.median(depths_mm) < 0 and is_deep_and_wide.sum() * sections.thickness_mm >= self.min_length_mm
        if is_inverted or not (is_covered and bifurcates and far_mm >= self.min_lateral_extent_mm):
            return False
        if candidate.source == "column":
            return bool(is_unambiguous or reaches_both_lungs)
        # Unlike a column, this axis has not been located between the lungs, so it could be a bronchus or a bowel loop.
        voxel_mm, is_bronchus = spacing_mm / candidate.body_scale, in_tree & (sections.radii_mm < BRONCHUS_RADIUS_MM)
        axis_fractions, bronchus_fractions = (
            _measure_tissue_fractions(
                (sections.centers_mm[rows] + origin_mm) / voxel_mm, sections.radii_mm[rows], hu, voxel_mm
            )
            for rows in (closest_sections, is_bronchus)
        )
        return bool(
            (is_unambiguous or (reaches_both_lungs and near_mm >= MIN_SIDE_RATIO * far_mm))
            and axis_fractions.mean() >= self.min_tissue_fraction
            and (bronchus_fractions < self.min_tissue_fraction).sum() * sections.thickness_mm >= MIN_INTRAPULMONARY_MM
        )

    def _find_columns(self, hu: np.ndarray, spacing_mm: np.ndarray) -> list[Column]:
        """Return up to `MAX_CANDIDATE_COUNT` columns, largest first, except that an esophagus comes last."""
        coarse_hu, voxel_mm, origin_mm = _downsample_by_maximum(hu, spacing_mm)
        centers, areas, is_round = self._find_air_regions(coarse_hu, voxel_mm)
        centers, areas = centers[is_round], areas[is_round]
        erosion_mm = 2 * origin_mm[0]  # max-pooling narrows a column by this much
        columns = [
            Column(
                self._remove_larynx(centers[rows] * voxel_mm + origin_mm),
                2 * np.sqrt(np.median(areas[rows]) / np.pi) + erosion_mm,
            )
            for rows in sorted(_link_columns(centers, areas, voxel_mm), key=lambda rows: -areas[rows].sum())
            if self._is_plausible(centers[rows], areas[rows], coarse_hu, voxel_mm)
        ]
        return sorted(columns, key=lambda column: any(_is_behind(column, other) for other in columns))[
            :MAX_CANDIDATE_COUNT
        ]

    def _find_network_axes(
        self, hu: np.ndarray, spacing_mm: np.ndarray, propose_axes: Callable[[np.ndarray], list[np.ndarray]]
    ) -> Iterator[np.ndarray]:
        """Yield the proposed axes that descend, and that are long or end on the midline."""
        coarse_hu, voxel_mm, origin_mm = _downsample_by_maximum(hu, spacing_mm)
        probes_mm = self._find_probe_points(coarse_hu, voxel_mm) + origin_mm
        for axis_mm in propose_axes(probes_mm) if len(probes_mm) else ():
            is_long = np.ptp(axis_mm[:, 2]) >= self.unambiguous_length_mm
            offset_mm = self._measure_midline_offset_mm(axis_mm[-1] / voxel_mm, coarse_hu, voxel_mm)
            if self._is_descending(axis_mm) and (is_long or offset_mm <= self.max_midline_offset_mm):
                yield axis_mm

    def _find_probe_points(self, coarse_hu: np.ndarray, voxel_mm: np.ndarray) -> np.ndarray:
        """Return up to `MAX_PROBE_COUNT` (n, 3) points in air of any shape that lies in tissue, level with a lung."""
        centers, areas, _ = self._find_air_regions(coarse_hu, voxel_mm)
        is_aerated = (coarse_hu < MAX_AERATED_HU) & _find_body(coarse_hu > MAX_AERATED_HU)
        has_lung = is_aerated.sum((0, 1)) * voxel_mm[:2].prod() >= MIN_AERATED_AREA_MM2
        fractions = _measure_tissue_fractions(centers, np.sqrt(areas / np.pi), coarse_hu, voxel_mm)
        is_kept = has_lung[np.rint(centers[:, 2]).astype(int)] & (fractions >= self.min_tissue_fraction)
        points_mm = centers[is_kept] * voxel_mm
        tree = KDTree(points_mm)
        # An airway recurs in consecutive slices, whereas a cyst or a bubble of gas does not.
        scores = np.array([np.sqrt(areas[is_kept][rows]).sum() for rows in tree.query_ball_point(points_mm, 12)])
        probes: list[int] = []
        while scores.any() and len(probes) < MAX_PROBE_COUNT:
            probes.append(int(scores.argmax()))
            scores[tree.query_ball_point(points_mm[probes[-1]], PROBE_SEPARATION_MM)] = 0
        return points_mm[probes]

    def _is_descending(self, axis_mm: np.ndarray) -> bool:
        *shift_mm, descent_mm = axis_mm[0] - axis_mm[-1]
        return descent_mm >= max(self.min_length_mm, np.hypot(*shift_mm) / np.tan(np.radians(MAX_TILT_DEG)))

    def _remove_larynx(self, axis_mm: np.ndarray) -> np.ndarray:
        return axis_mm[axis_mm[:, 2] <= self.get_upper_limit_mm(axis_mm)]

    def _find_air_regions(self, hu: np.ndarray, voxel_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the center in voxels, area in mm² and roundness of each enclosed air region of each axial slice."""
        labels = label_enclosed_regions(hu < self.air_hu).transpose(2, 0, 1)  # in memory order
        indices = np.flatnonzero(labels > 0)
        voxel_labels = labels.take(indices)
        areas = np.bincount(voxel_labels) * voxel_mm[0] * voxel_mm[1]
        is_kept = ((areas >= self.area_mm2[0]) & (areas <= self.area_mm2[1])).take(voxel_labels)
        voxels = np.column_stack(np.unravel_index(indices[is_kept], labels.shape))[:, [1, 2, 0]]
        kept_labels, regions, voxel_counts = np.unique(voxel_labels[is_kept], return_inverse=True, return_counts=True)
        centers, areas = mean_by_group(regions, voxels), areas[kept_labels]
        variances_mm2 = np.bincount(regions, (((voxels - centers[regions]) * voxel_mm) ** 2).sum(1)) / voxel_counts
        # area / (2 pi variance) is 1 for a disc, and 0.6 for an ellipse with an aspect ratio of 3.
        return centers, areas, areas > 0.6 * 2 * np.pi * variances_mm2

    def _is_plausible(self, centers: np.ndarray, areas: np.ndarray, hu: np.ndarray, voxel_mm: np.ndarray) -> bool:
        length_mm = np.ptp(centers[:, 2]) * voxel_mm[2]
        if length_mm < self.min_length_mm or np.median(areas) < self.min_median_area_mm2:
            return False
        if _measure_tissue_fractions(centers, np.sqrt(areas / np.pi), hu, voxel_mm).mean() < self.min_tissue_fraction:
            return False
        max_offset_mm = np.inf if length_mm >= self.unambiguous_length_mm else self.max_midline_offset_mm
        return self._measure_midline_offset_mm(centers[-1], hu, voxel_mm) < max_offset_mm

    def _measure_midline_offset_mm(self, carina: np.ndarray, hu: np.ndarray, voxel_mm: np.ndarray) -> float:
        """Return the distance of the (3,) index `carina` from the midline of the lungs; infinite if there are none."""
        (_, y0, z0), (_, y1, z1) = np.rint(carina + CARINA_SLAB_MM / voxel_mm).astype(int).clip(0)
        slab = hu[:, y0 : y1 + 1, z0 : z1 + 1]
        is_tissue = slab > LUNG_HU
        # If a small field of view excludes the chest wall, only density distinguishes lung from ambient air.
        lung_x = np.flatnonzero((~is_tissue & (_find_body(is_tissue) | (slab > AMBIENT_AIR_HU))).mean((1, 2)) > 0.5)
        if len(lung_x) * voxel_mm[0] < self.min_lung_width_mm:
            return np.inf
        # The lungs define the midline, which is then independent of the arms and the field of view.
        return float(abs(carina[0] - np.mean(np.percentile(lung_x, [3, 97]))) * voxel_mm[0])


def measure_air_hu(hu: np.ndarray, spacing_mm: np.ndarray, trachea_mm: np.ndarray) -> float:
    """Return the median HU along the trachea's axis, where scatter raises the value of air above -1000."""
    points_mm = trachea_mm[:, None] + np.array(list(product((-1.5, 0, 1.5), (-1.5, 0, 1.5), (0,))))
    samples = ndimage.map_coordinates(hu, (points_mm / spacing_mm).T, order=0, mode="nearest")
    air_samples = samples[samples < LUNG_HU]  # the axis may run along the wall of a tube
    return min(float(np.median(air_samples)), MAX_MEASURED_AIR_HU) if len(air_samples) else MAX_MEASURED_AIR_HU


def find_landmark(hu: np.ndarray, spacing_mm: np.ndarray, trachea_mm: np.ndarray, air_hu: float) -> np.ndarray:
    """Return the (3,) index of a voxel at the trachea's center that does not depend on padding around the body."""
    points = np.rint(trachea_mm / spacing_mm).astype(int).clip(0, np.array(hu.shape) - 1)
    # The column's ends depend on the padding, so take the slice whose index has the most trailing zero bits.
    slices = np.arange(points[:, 2].min(), points[:, 2].max() + 1)
    slices = slices[min(len(points), len(slices)) // 10 :]
    z = slices[(slices & -slices).argmax()]
    seed = points[np.abs(points[:, 2] - z).argmin(), :2]
    regions = ndimage.label(hu[:, :, z] < air_hu)[0]
    center = np.argwhere(regions == regions[tuple(seed)]).mean(0).round().astype(int)
    return np.array([*(center if regions[tuple(seed)] else seed), z])


def _is_behind(column: Column, other: Column) -> bool:
    """Return whether `other` runs directly in front of half of `column`, as the trachea does of the esophagus."""
    offsets_mm = other.axis_mm - column.axis_mm[:, None]
    is_beside = (np.abs(offsets_mm[..., 2]) < SEARCH_SPACING_MM) & (offsets_mm[..., 1] > np.abs(offsets_mm[..., 0]) / 2)
    is_beside &= (
        np.linalg.norm(offsets_mm, axis=2) < (column.diameter_mm + other.diameter_mm) / 2 + SURROUNDING_TISSUE_MM
    )
    return bool(is_beside.any(1).mean() >= 0.5)


def _find_body(is_tissue: np.ndarray) -> np.ndarray:
    """Return a mask of the voxels that have tissue to their left and to their right."""
    return np.maximum.accumulate(is_tissue) & np.maximum.accumulate(is_tissue[::-1])[::-1]


def _downsample_by_maximum(hu: np.ndarray, spacing_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `hu` at about `SEARCH_SPACING_MM`, with its (3,) voxel size and the position of its first voxel.

    Slices are skipped, and max-pooled in-plane, which preserves a thin wall between the trachea and the lung.
    """
    step = np.rint(SEARCH_SPACING_MM / spacing_mm).astype(int).clip(1, hu.shape)
    width, height = (np.array(hu.shape) // step * step)[:2]
    planes = hu.T[:: step[2]]
    pooled = np.empty((len(planes), width // step[0], height // step[1]), hu.dtype).transpose(1, 2, 0)

    def pool_planes(indices: slice) -> None:
        for z, plane in enumerate(planes[indices], indices.start):
            rows = reduce(np.maximum, (plane[j : height : step[1]] for j in range(step[1])))
            pooled[..., z] = reduce(np.maximum, (rows[:, i : width : step[0]] for i in range(step[0]))).T

    process_halves(pool_planes, len(planes))
    return pooled, step * spacing_mm, (step - 1) / 2 * spacing_mm * (1, 1, 0)


def _measure_tissue_fractions(
    centers: np.ndarray, radii_mm: np.ndarray, hu: np.ndarray, voxel_mm: np.ndarray
) -> np.ndarray:
    """Return the fraction of soft tissue around each disc: high in the mediastinum, low in clothing, table or lung."""
    angles = np.arange(12) * np.pi / 6
    rays = np.column_stack([np.cos(angles), np.sin(angles), np.zeros(12)]) / voxel_mm
    distances_mm = radii_mm[:, None] + np.linspace(2, SURROUNDING_TISSUE_MM, 8)
    points = centers[:, None, None] + distances_mm[:, :, None, None] * rays
    samples = ndimage.map_coordinates(hu, np.moveaxis(points, -1, 0), order=0, cval=-1000)
    return (samples > TISSUE_HU).mean((1, 2))


def _link_columns(centers: np.ndarray, areas: np.ndarray, voxel_mm: np.ndarray) -> list[list[int]]:
    """Link vertically aligned regions of similar area, from top to bottom, across at most two missing slices."""
    columns: list[list[int]] = []
    active_columns: list[list[int]] = []
    # Python's floats are several times faster than NumPy's scalars.
    (xs, ys, zs), areas_mm2, (dx_mm, dy_mm, dz_mm) = centers.T.tolist(), areas.tolist(), voxel_mm.tolist()
    current_z = math.inf
    for region in np.argsort(-centers[:, 2], kind="stable").tolist():
        if zs[region] != current_z:
            current_z = zs[region]
            active_columns = [column for column in active_columns if zs[column[-1]] - current_z <= 3]
        for column in active_columns:
            last = column[-1]
            shift_mm = math.hypot((xs[last] - xs[region]) * dx_mm, (ys[last] - ys[region]) * dy_mm)
            descent_mm = (zs[last] - zs[region]) * dz_mm
            is_vertical = descent_mm > 0 and shift_mm <= 1.5 + 0.5 * descent_mm
            if is_vertical and 0.55 < areas_mm2[region] / areas_mm2[last] < 1.8:
                column.append(region)
                break
        else:
            columns.append([region])
            active_columns.append(columns[-1])
    return columns
