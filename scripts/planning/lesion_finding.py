"""The lesion at a target: its outline, its type, its distance to the pleura, and what the user should check."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from ..utils.coordinates import Grid, round_for_output
from ..utils.sparse_voxels import rasterize_voxels
from .lesion_growth import MIN_SOLID_HU, grow_lesion, smooth_and_fill_cavities
from .neighborhood import Neighborhood
from .pleura import measure_pleural_distance_mm
from .targets.lesion import Lesion
from .targets.target import Target

LUNG_TOLERANCE_MM = 3.0  # the lung mask may omit this much of the base of a lesion on the pleura
MIN_SOLID_FRACTION = 0.6
MIN_CORE_RADIUS_MM = 1.5
OUTSIDE_NOTE = (
    "It is outside the lungs. Check its coordinates, unless it is in a lymph node, or in an opacity that merges with "
    "the mediastinum or the diaphragm."
)


@dataclass(frozen=True)
class LesionFinding:
    """What is known about the lesion at a target. None or NaN is unknown.

    Attributes:
        source: `mask`, `diameter` or `grown`.
        in_lung: None without the CT, and in an opaque part of a pleural cavity, which may be lung or fluid.
        type: `solid`, `part_solid` or `ground_glass`.
    """

    lesion: Lesion | None
    source: str
    in_lung: bool | None = None
    type: str | None = None
    pleural_distance_mm: float = np.nan
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any] | None:
        """Return a target's `lesion` in routes.json."""
        if self.lesion is None:
            return None
        return {
            "source": self.source,
            "type": self.type,
            "diameter_mm": round_for_output(2 * self.lesion.radius_mm),
            "volume_ml": round(self.lesion.volume_ml, 3),
            "pleural_distance_mm": round_for_output(self.pleural_distance_mm),
            "outline": self.lesion.to_dict(),
        }


def find_lesion(target: Target, neighborhood: Neighborhood | None) -> LesionFinding:
    """Return the target's mask or sphere, or else grow an outline if there is a CT, and so a `neighborhood`."""
    point_mm = np.array(target.point_mm)
    lesion, source = target.lesion, "mask"
    if target.diameter_mm:
        lesion, source = Lesion.from_sphere(point_mm, target.diameter_mm), "diameter"
    if neighborhood is None:
        return LesionFinding(lesion, source)
    nearby_points = Lesion.from_sphere(point_mm, 2 * LUNG_TOLERANCE_MM).boundary_points_mm
    in_lung = bool(neighborhood.sample_volume(neighborhood.lung_mask, nearby_points).any())
    if target.lesion:
        in_lung |= bool(neighborhood.sample_volume(neighborhood.lung_mask, target.lesion.boundary_points_mm).any())
    elif lesion is None and in_lung:
        lesion, source = grow_lesion(neighborhood, point_mm), "grown"
    notes: tuple[str, ...] = ()
    if neighborhood.sample_volume(neighborhood.airways, point_mm):
        notes = () if lesion else ("It is in an airway, so no lesion is outlined.",)
    elif not in_lung:
        notes = (OUTSIDE_NOTE,)
    elif lesion is None:
        notes = (
            "No lesion is outlined: the CT shows aerated lung, a vessel, the hilum or an opacity without a clear edge. "
            "Give a diameter or a mask to plan to a lesion's edge.",
        )
    if lesion is None or not in_lung:
        return LesionFinding(lesion, source, in_lung, notes=notes)
    lesion_type = None if source == "diameter" else _classify_lesion(lesion, neighborhood)
    return LesionFinding(lesion, source, True, lesion_type, measure_pleural_distance_mm(lesion, neighborhood), notes)


def _classify_lesion(lesion: Lesion, neighborhood: Neighborhood) -> str | None:
    """Return the type from the HU inside `lesion`, without its blurred edge; None if it covers no voxel."""
    region = Neighborhood.from_points(neighborhood.lungs, lesion.boundary_points_mm, 4)
    mask = rasterize_voxels(lesion.find_voxels(Grid(region.hu.shape, region.affine)), region.hu.shape)
    hu = smooth_and_fill_cavities(region.hu, region.spacing_mm)
    depths_mm = ndimage.distance_transform_edt(mask, region.spacing_mm)
    interior = (depths_mm >= min(2.5, 0.5 * depths_mm.max())) & mask
    if not interior.any():
        return None
    if np.mean(hu[interior] > MIN_SOLID_HU) >= MIN_SOLID_FRACTION:
        return "solid"
    # A solid core ends within the lesion, whereas a vessel of the same width crosses its boundary.
    cores = ndimage.distance_transform_edt(hu > MIN_SOLID_HU, region.spacing_mm) >= MIN_CORE_RADIUS_MM
    labels = ndimage.label(cores & region.lung_mask, np.ones((3, 3, 3)))[0]
    return "part_solid" if np.setdiff1d(labels[interior], labels[~mask]).any() else "ground_glass"
