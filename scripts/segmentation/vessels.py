"""The pulmonary vessels of a scan or of a box in it, with their centerlines and radii."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product

import numpy as np
from scipy.spatial import KDTree

from ..io.oriented_scan import OrientedScan
from ..utils.morphology import find_bounding_box
from ..utils.skeletonization import skeletonize_preserving_tubes
from ..utils.sparse_voxels import find_voxels, rasterize_voxels
from .vessel_filters import segment_tile

MAX_TILE_LENGTH, TILE_MARGIN_MM = 224, 16.0  # the length is in voxels
RADIUS_WINDOW = 5  # centerline voxels
MIN_RADIUS_MM = 0.3
RESOLVED_FRACTION = 0.62  # the mean blood fraction in 1 mm slices of a vessel whose half maximum is its true border


@dataclass(frozen=True, eq=False, repr=False)
class Vessels:
    """Arteries and veins, which are not told apart. All volumes have the shape of `mask`.

    Attributes:
        mask: boolean, out to the vessels' half maximum.
        scores: uint8 form of `vesselness`.
        spacing_mm: the (3,) voxel size.
    """

    mask: np.ndarray
    scores: np.ndarray
    spacing_mm: np.ndarray

    @cached_property
    def vesselness(self) -> np.ndarray:
        """The float32 fraction of blood, from 0 to 1. It also shows the vessels that are too faint for `mask`."""
        return self.scores / np.float32(255)

    @cached_property
    def centerline_voxels(self) -> np.ndarray:
        """The (n, 3) indices of the skeleton of `mask`."""
        voxels = find_voxels(self.mask)
        return skeletonize_preserving_tubes(voxels, keep_new_endpoints=True) if len(voxels) else voxels

    @cached_property
    def radius_mm(self) -> np.ndarray:
        """The float32 radius of the vessel that each voxel belongs to; 0 outside `mask`."""
        radius_mm = np.zeros(self.mask.shape, np.float32)
        if len(self.centerline_voxels):
            kdtree = KDTree(self.centerline_voxels * self.spacing_mm)
            distances_mm, nearest = kdtree.query(find_voxels(self.mask) * self.spacing_mm)
            windows = kdtree.query(kdtree.data, range(1, min(RADIUS_WINDOW, kdtree.n) + 1))[1]
            counts, squares_mm2, scores = (
                np.bincount(nearest, weights)[windows].sum(1)
                for weights in (None, distances_mm**2, self.scores[self.mask])
            )
            # A disk's mean squared distance is r² / 2, plus the skeleton's rounding to voxels.
            squared_mm2 = 2 * squares_mm2 / counts - self.spacing_mm.min() ** 2 / 2
            # Blur makes a thin vessel wider and fainter. Thick slices make it fainter only.
            dilution = scores / counts / 255 / RESOLVED_FRACTION * max(self.spacing_mm.max(), 1) ** 0.5
            radius_mm[self.mask] = np.sqrt((squared_mm2 * dilution.clip(max=1)).clip(MIN_RADIUS_MM**2))[nearest]
        return radius_mm


def segment_vessels(
    scan: OrientedScan, lungs: np.ndarray, airway_voxels: np.ndarray, box: tuple[slice, ...] | None = None
) -> Vessels:
    """Segment the vessels in `lungs`, in overlapping tiles that bound the working memory.

    Args:
        lungs: the boolean mask of the lungs in `box`.
        airway_voxels: (n, 3) indices into `scan.hu` of the airway mask, whose walls are excluded.
        box: three slices into `scan.hu`; None is the whole scan.
    """
    box = box or (slice(None),) * 3
    hu, origin = scan.hu[box], [span.indices(length)[0] for span, length in zip(box, scan.hu.shape, strict=True)]
    vessels = Vessels(np.zeros(hu.shape, bool), np.zeros(hu.shape, np.uint8), scan.spacing_mm)
    edges = [
        np.linspace(span.start, span.stop, 1 - (span.start - span.stop) // MAX_TILE_LENGTH).astype(int)
        for span in find_bounding_box(lungs)
    ]
    margins = np.ceil(TILE_MARGIN_MM / scan.spacing_mm).astype(int)
    for ranges in product(*map(pairwise, edges)):
        start, stop = np.transpose(ranges)
        low, high = (start - margins).clip(0), np.minimum(stop + margins, hu.shape)
        tile, padded, inner = (
            tuple(map(slice, *ends)) for ends in ((start, stop), (low, high), (start - low, stop - low))
        )
        airways = rasterize_voxels(airway_voxels - origin - low, high - low)
        mask, fraction = segment_tile(hu[padded], np.ascontiguousarray(lungs[padded]), airways, scan.spacing_mm)
        vessels.mask[tile], vessels.scores[tile] = mask[inner], 255 * fraction[inner]
    return vessels
