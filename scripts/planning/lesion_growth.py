"""Growth of a lesion's outline from a point. docs/lesions.md states the method.

A voxel's depth is its distance to the boundary of a mask, and a blob's depth is that of its deepest voxel.
"""

from dataclasses import dataclass

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy import ndimage

from ..segmentation.body_scale import estimate_body_scale
from ..segmentation.lungs import MAX_AERATED_HU
from ..utils.coordinates import lps_to_voxels, voxels_to_lps
from ..utils.morphology import compute_bounded_distance, dilate_mask, find_bounding_box
from ..utils.resampling import resample_box
from ..utils.sparse_voxels import find_voxels
from .neighborhood import Neighborhood
from .targets.lesion import Lesion

WINDOWS_MM = ((35, 1.0), (70, 1.5))  # (half-width, voxel size); the second is for a lesion that exceeds the first
UNIT_SPACING = np.ones(3)  # for distances in the voxels of a window
POINT_TOLERANCE_MM = 2.0  # how far outside its lesion a point may be
SMOOTHING_MM = 0.6
WALL_MM = 1.0  # of a peripheral bronchus
MIN_ENCLOSING_FRACTION = 0.68  # of opaque voxels around a gap that is filled; a flat boundary has at most 0.6
MIN_BRONCHUS_FRACTION = 0.55  # the same, of the voxels around a bronchus
MIN_SOLID_HU = -250  # above ground glass

THRESHOLD_OFFSETS_HU = (80, 160, 280, 420)  # above the lung's median, from faint ground glass to solid
MIN_CONTRAST_HU = 120  # between a lesion's rim and the lung around it
THRESHOLD_TOLERANCE_HU = 12
MAX_ITERATIONS, MIN_UNCONVERGED_ITERATIONS = 5, 3
RIM_DEPTH_VOXELS, SHELL_DISTANCE_VOXELS = (1.7, 3.2), (2, 4.5)  # both are clear of the blurred edge
RIM_PERCENTILE = 35  # below the median, which vessels and a solid core raise
BLUR_VOXELS, MIN_HALO_FRACTION, HALO_PERCENTILE = 1.8, 0.25, 80

MIN_DEPTH_MM, MAX_DEPTH_VOXELS = 2.1, 20
EROSIONS_MM = 1.2 * 1.2 ** np.arange(16)
MIN_EROSION_FRACTION, MAX_EROSION_FRACTION = 0.42, 0.65  # of the depth
SUFFICIENT_EROSION_MM = 4.0  # at any depth: peripheral vessels are thinner
MAX_REACH_FRACTION = 2.75  # of the depth: how far from its deepest voxels an eroded lesion may extend
MIN_LUNG_FRACTION = 0.8  # of the smoothed lung mask; about one voxel inside its surface
REGROWTH_VOXELS = 0.8  # beyond the opening, which rounds off lobules

# The hilum is near the lobar bronchi. These lengths scale with the body.
HILUM_MM, MIN_LOBAR_RADIUS_MM, MAX_HILUM_RADIUS_MM = 15, 2.5, 22
MIN_HILAR_SHELL_FRACTION, MIN_VESSEL_SHELL_FRACTION = 0.1, 0.03  # of solid tissue around a blob: all, and in the lung


def grow_lesion(neighborhood: Neighborhood, point_mm: np.ndarray) -> Lesion | None:
    """Return the compact opacity at the (3,) LPS point; None for aerated lung, a tube, the hilum or a diffuse opacity.

    `neighborhood` covers the first of `WINDOWS_MM`.
    """
    for index, (half_width_mm, voxel_mm) in enumerate(WINDOWS_MM):
        if index:
            neighborhood = Neighborhood.from_points(neighborhood.lungs, point_mm, half_width_mm)
        window = _Window.from_neighborhood(neighborhood, point_mm, half_width_mm, voxel_mm)
        if (mask := window.segment_lesion()) is None:
            return None
        if not window.is_truncated(mask):
            lesion = Lesion.from_full_mask(window.trim_at_pleura(mask), window.affine)
            # The vessels and nodes of the hilum form blobs too, which continue into the mediastinum and the lung.
            shell = _find_shell(mask)
            is_solid = window.hu[shell] > MIN_SOLID_HU
            is_attached = is_solid.mean() >= MIN_HILAR_SHELL_FRACTION
            is_attached &= (is_solid & window.lungs[shell]).mean() >= MIN_VESSEL_SHELL_FRACTION
            return None if is_attached and _may_be_hilum(lesion, neighborhood) else lesion
    return None


def smooth_and_fill_cavities(hu: np.ndarray, spacing_mm: np.ndarray | float) -> np.ndarray:
    """Return the float32 smoothed `hu`, with 0 HU in the aerated regions that solid tissue encloses."""
    hu = ndimage.gaussian_filter(hu, SMOOTHING_MM / spacing_mm, output=np.float32)
    air_labels, label_count = ndimage.label(hu < MAX_AERATED_HU)
    is_cavity = np.arange(label_count + 1) > 0
    for axis in range(3):
        is_cavity[air_labels.take([0, -1], axis)] = False
    hu[is_cavity[air_labels]] = 0
    return hu


def _may_be_hilum(lesion: Lesion, neighborhood: Neighborhood) -> bool:
    scan = neighborhood.scan
    scale = estimate_body_scale(scan.hu, scan.spacing_mm)
    region = Neighborhood.from_points(neighborhood.lungs, lesion.boundary_points_mm, 1.5 * HILUM_MM)
    is_wide = ~dilate_mask(~region.airways, scan.spacing_mm, scale * MIN_LOBAR_RADIUS_MM)
    distances_mm = lesion.compute_distances_mm(voxels_to_lps(find_voxels(is_wide), region.affine))
    return lesion.radius_mm <= scale * MAX_HILUM_RADIUS_MM and bool((distances_mm <= scale * HILUM_MM).any())


@dataclass(frozen=True, eq=False)
class _Window:
    """A cube around the point, on an isotropic grid that starts at the scan's origin and so does not depend on it.

    Attributes:
        hu: the smoothed CT, with cavities filled.
        lungs: the boolean mask to which the lesion is confined.
        bronchi: the boolean mask of the segmented airways with their walls.
        affine: the (4, 4) voxel-to-RAS map.
        point: the (3,) voxel coordinates of the point.
        is_cropped: (2, 3) whether the scan continues beyond the lower and the upper face of each axis.
    """

    hu: np.ndarray
    lungs: np.ndarray
    bronchi: np.ndarray
    affine: np.ndarray
    voxel_mm: float
    point: np.ndarray
    is_cropped: np.ndarray

    @classmethod
    def from_neighborhood(
        cls, neighborhood: Neighborhood, point_mm: np.ndarray, half_width_mm: float, voxel_mm: float
    ) -> "_Window":
        scan, step = neighborhood.scan, voxel_mm / neighborhood.spacing_mm
        affine = scan.affine @ np.diag([*step, 1])
        point, box_start = lps_to_voxels(point_mm, affine), np.array([axis.start for axis in neighborhood.box]) / step
        start = np.ceil(np.maximum(point - half_width_mm / voxel_mm, box_start))
        stop = np.minimum(point + half_width_mm / voxel_mm, box_start + (np.array(neighborhood.hu.shape) - 1) / step)
        shape = (np.floor(stop) - start + 1).astype(int).clip(1)
        hu, lungs, airways = (
            resample_box(torch.from_numpy(volume.astype(np.float32)), step, start - box_start, shape).numpy()
            for volume in (neighborhood.hu, neighborhood.lung_mask, neighborhood.airways)
        )
        hu = smooth_and_fill_cavities(hu, voxel_mm)
        is_cropped = np.array([start > 0, (start + shape) * step <= np.array(scan.hu.shape) - 1])
        bronchi = dilate_mask(airways > 0.4, UNIT_SPACING, WALL_MM / voxel_mm)
        affine = affine @ from_matvec(np.eye(3), start)
        return cls(hu, lungs > 0.5, bronchi, affine, voxel_mm, point - start, is_cropped)

    def is_truncated(self, mask: np.ndarray) -> bool:
        """Return whether `mask` touches a face of the window beyond which the scan continues."""
        return any(mask.take(-side, axis).any() for side, axis in np.argwhere(self.is_cropped))

    def trim_at_pleura(self, mask: np.ndarray) -> np.ndarray:
        """Return `mask` without its solid voxels next to the pleura, whose course behind a solid lesion is inferred."""
        box, trimmed = _pad_box(mask, 5), mask.copy()
        lung_fractions = ndimage.gaussian_filter(self.lungs[box], 1.2, output=np.float32)
        trimmed[box] &= (lung_fractions > MIN_LUNG_FRACTION) | (self.hu[box] < MIN_SOLID_HU)
        return trimmed if trimmed.any() else mask

    def segment_lesion(self) -> np.ndarray | None:
        """Return the blob at the point, at the lowest threshold that is halfway between its rim and its shell."""
        aerated_hu = self.hu[self.lungs & (self.hu < MAX_AERATED_HU)]
        if not len(aerated_hu):
            return None
        threshold_hu = -np.inf
        for initial_hu in np.median(aerated_hu) + np.array(THRESHOLD_OFFSETS_HU):
            if initial_hu <= threshold_hu:
                continue
            masks, threshold_hu, is_converged = [], initial_hu, False
            while not is_converged and (mask := self._extract_blob(threshold_hu)) is not None:
                rim_hu, shell_hu = self._measure_edge_hu(mask)
                if not rim_hu - shell_hu >= MIN_CONTRAST_HU:
                    break
                masks.append(mask)
                previous_hu, threshold_hu = threshold_hu, (rim_hu + shell_hu) / 2
                is_converged = threshold_hu < previous_hu + THRESHOLD_TOLERANCE_HU or len(masks) == MAX_ITERATIONS
            # A small part-solid lesion shrinks to its core, and then vanishes. A junction of vessels vanishes sooner.
            if is_converged or len(masks) >= MIN_UNCONVERGED_ITERATIONS:
                mask = masks[-1 if is_converged else 1]
                distance_mm = np.linalg.norm(find_voxels(mask) - self.point, axis=1).min() * self.voxel_mm
                return mask if distance_mm <= POINT_TOLERANCE_MM + self.voxel_mm / 2 else None
        return None

    def _extract_blob(self, threshold_hu: float) -> np.ndarray | None:
        """Return the opacity at the point, opened with the smallest ball that detaches it from every tube."""
        opacity = (self.hu > threshold_hu) & self.lungs & ~self.bronchi
        if self.bronchi.any():  # a bronchus belongs to the opacity only where that surrounds it
            box = _pad_box(self.bronchi, 4)
            opaque, other = (ndimage.uniform_filter(mask[box], 9, np.float32) for mask in (opacity, ~self.bronchi))
            opacity[box] |= (self.bronchi & self.lungs)[box] & (opaque > MIN_BRONCHUS_FRACTION * other)
        opacity |= (ndimage.uniform_filter(opacity, 5, np.float32) > MIN_ENCLOSING_FRACTION) & self.lungs
        depths_mm = self.voxel_mm * (compute_bounded_distance(~opacity, UNIT_SPACING, MAX_DEPTH_VOXELS) - 0.25)
        if (core := self._find_core(depths_mm)) is None:
            return None
        for erosion_mm in EROSIONS_MM[np.searchsorted(EROSIONS_MM, _get_min_erosion_mm(depths_mm[core])) :]:
            if erosion_mm >= depths_mm[core]:
                break
            labels = ndimage.label(depths_mm > erosion_mm)[0]
            eroded = labels == labels[core]
            voxels, voxel_depths_mm = find_voxels(eroded), depths_mm[eroded]
            depth_mm = voxel_depths_mm.max()
            center = voxels[voxel_depths_mm >= 0.9 * depth_mm].mean(0)
            reach_mm = np.linalg.norm(voxels - center, axis=1).max() * self.voxel_mm
            if (
                depth_mm >= MIN_DEPTH_MM
                and _get_min_erosion_mm(depth_mm) <= erosion_mm <= MAX_EROSION_FRACTION * depth_mm
                and reach_mm <= MAX_REACH_FRACTION * depth_mm
            ):
                radius = erosion_mm / self.voxel_mm + REGROWTH_VOXELS
                box, mask = _pad_box(eroded, int(radius) + 4), np.zeros_like(eroded)
                opened = dilate_mask(eroded[box], UNIT_SPACING, radius) & opacity[box]
                mask[box] = (ndimage.gaussian_filter(opened, 0.8, output=np.float32) > 0.48) & self.lungs[box]
                return mask
        return None

    def _find_core(self, depths_mm: np.ndarray) -> tuple[int, ...] | None:
        """Return the local maximum of depth that is reached from the largest inscribed ball at the point."""
        voxels = find_voxels(depths_mm > EROSIONS_MM[0])
        voxel_depths_mm = depths_mm[tuple(voxels.T)]
        distances_mm = np.linalg.norm(voxels - self.point, axis=1) * self.voxel_mm
        is_candidate, core = distances_mm <= voxel_depths_mm + POINT_TOLERANCE_MM, None
        while is_candidate.any():
            core = voxels[(voxel_depths_mm * is_candidate).argmax()]
            is_deeper = voxel_depths_mm > depths_mm[tuple(core)]
            voxels, voxel_depths_mm = voxels[is_deeper], voxel_depths_mm[is_deeper]
            is_candidate = np.linalg.norm(voxels - core, axis=1) * self.voxel_mm <= depths_mm[tuple(core)]
        return None if core is None else tuple(core)

    def _measure_edge_hu(self, mask: np.ndarray) -> tuple[float, float]:
        """Return the HU of the rim of `mask`, and of the lung in its shell, which is NaN if there is none."""
        box, (min_depth, max_depth) = _pad_box(mask, 1), RIM_DEPTH_VOXELS
        depths = compute_bounded_distance(~mask[box], UNIT_SPACING, max_depth + 1)
        hu = self.hu[box]
        rim_hu = np.percentile(hu[(depths >= min(min_depth, depths.max())) & (depths < max_depth)], RIM_PERCENTILE)
        # In a small lesion, the rim is mostly a vessel or a solid core. Ground glass extends beyond their blur.
        halo_hu = hu[mask[box] & ~dilate_mask(hu > MAX_AERATED_HU, UNIT_SPACING, BLUR_VOXELS)]
        if len(halo_hu) >= MIN_HALO_FRACTION * np.count_nonzero(mask):
            rim_hu = min(rim_hu, np.percentile(halo_hu, HALO_PERCENTILE))
        shell_hu = self.hu[_find_shell(mask) & self.lungs]
        return float(rim_hu), float(np.median(shell_hu)) if len(shell_hu) else np.nan


def _get_min_erosion_mm(depth_mm: float) -> float:
    return min(MIN_EROSION_FRACTION * depth_mm, SUFFICIENT_EROSION_MM)


def _find_shell(mask: np.ndarray) -> np.ndarray:
    """Return the mask of the voxels whose distance from `mask` is within `SHELL_DISTANCE_VOXELS`."""
    min_distance, max_distance = SHELL_DISTANCE_VOXELS
    box, shell = _pad_box(mask, int(max_distance)), np.zeros_like(mask)
    distances = compute_bounded_distance(mask[box], UNIT_SPACING, max_distance + 1)
    shell[box] = (distances > min_distance) & (distances < max_distance)
    return shell


def _pad_box(mask: np.ndarray, margin: int) -> tuple[slice, ...]:
    return tuple(slice(max(axis.start - margin, 0), axis.stop + margin) for axis in find_bounding_box(mask))
