"""Detection of leaks: regions where a mask extends from the airways into lung, cysts or the esophagus."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from ..utils.vectors import normalize_vectors
from .sections import Sections

# Distance from the trachea's axis. Sections near the root are incomplete, so their radii do not measure the airway.
CENTRAL_REGION_MM = 25
# A subtree beyond a leak is airway if it has this height, and is never wider than this multiple of the airway upstream.
MIN_DISTAL_HEIGHT_MM, MAX_DISTAL_RADIUS_RATIO = 20, 1.5
MAX_PASSAGE_MM, MIN_PASSAGE_COSINE = 50, 0.5  # the length of an airway's passage through a leak, and its deflection


@dataclass(frozen=True, kw_only=True)
class LeakGuard:
    """Marks cross-sections that are much wider than any airway at their position, from the neck that leads to them.

    Attributes:
        from_trachea_mm: increasing distances from the trachea's axis.
        max_radius_mm: the equivalent radius of the largest plausible cross-section at each of `from_trachea_mm`.
        min_bulge_radius_mm: the smallest radius of a bulge: a leak within `max_radius_mm`, such as a cyst.
        min_bulge_ratio: the smallest ratio of a bulge's radius to the narrowest airway upstream.
        max_bulge_length_mm: a bulge ends within this length, unlike the tree beyond a stenosis.
        neck_search_mm: how far upstream to search for the neck.
    """

    from_trachea_mm: Sequence[float] = (10, 30, 60, 90, 120)
    max_radius_mm: Sequence[float] = (22, 16, 11, 8, 6.5)
    min_bulge_radius_mm: float = 2.8
    min_bulge_ratio: float = 2.5
    max_bulge_length_mm: float = 25
    neck_search_mm: float = 15

    def __call__(self, sections: Sections, trunk_mm: np.ndarray | None = None) -> dict[int, np.ndarray]:
        """Return each leak's first section, its neck, mapped to the rows of the voxels to remove; at least one.

        `trunk_mm` is the trachea's (m, 3) axis. It defaults to the trunk of `sections`.
        """
        trunk_mm = sections.centers_mm[sections.find_trunk()] if trunk_mm is None else trunk_mm
        above_mm = trunk_mm[0] + np.outer(np.arange(0, 100, 5), (0, 0, 1))
        distances_mm = KDTree(np.vstack([trunk_mm, above_mm])).query(sections.centers_mm)[0]
        is_leak = sections.radii_mm > np.interp(distances_mm, self.from_trachea_mm, self.max_radius_mm)
        is_leak |= self._find_bulges(sections, in_lung=distances_mm > CENTRAL_REGION_MM)
        follows_leak = sections.mark_descendants(is_leak)[sections.parents] & (sections.parents >= 0)
        is_neck = np.zeros(len(is_leak), bool)
        for section in np.flatnonzero(is_leak & ~follows_leak):
            is_neck[self._find_neck(sections, int(section))] = True
        return _select_leak_voxels(sections, is_neck, is_leak)

    def _find_bulges(self, sections: Sections, in_lung: np.ndarray) -> np.ndarray:
        narrowest_mm = sections.compute_narrowest_radii_mm(in_lung)
        is_wide = sections.radii_mm > np.maximum(self.min_bulge_radius_mm, self.min_bulge_ratio * narrowest_mm)
        return is_wide & in_lung & (sections.heights * sections.thickness_mm <= self.max_bulge_length_mm)

    def _find_neck(self, sections: Sections, section: int) -> int:
        """Move upstream while the mask narrows, and stop before a bifurcation that also leads to another branch."""
        for _ in range(round(self.neck_search_mm / sections.thickness_mm)):
            parent = sections.parents[section]
            if parent < 0 or sections.radii_mm[parent] > 0.95 * sections.radii_mm[section]:
                break
            if (sections.heights[sections.parents == parent] > 5).sum() > 1:
                break
            section = parent
        return section


def _select_leak_voxels(sections: Sections, is_neck: np.ndarray, is_leak: np.ndarray) -> dict[int, np.ndarray]:
    """Map each outermost neck to the rows of the voxels from it on, except those of true airways.

    A subtree beyond a leak is kept if it is as narrow as the airway that enters the leak. If it lies straight ahead of
    that airway, a tube through the leak to it is kept too.
    """
    if not is_neck.any():
        return {}
    parents, radii_mm, centers_mm = sections.parents, sections.radii_mm, sections.centers_mm
    in_leak, necks = sections.mark_descendants(is_neck), np.arange(len(parents))
    inner_sections = np.flatnonzero(in_leak & in_leak[parents] & (parents >= 0))
    for section in inner_sections:
        necks[section] = necks[parents[section]]
    entries, upstream = sections.find_ancestors(necks, 1), sections.find_ancestors(necks, 5)
    entry_radii_mm = np.where(parents[necks] < 0, 0, np.minimum(radii_mm[entries], radii_mm[upstream]))
    leads_to_wide = is_neck | is_leak | (radii_mm > MAX_DISTAL_RADIUS_RATIO * entry_radii_mm)
    for section in inner_sections[::-1]:
        leads_to_wide[parents[section]] |= leads_to_wide[section]
    is_exit = in_leak & ~leads_to_wide & leads_to_wide[parents]
    is_exit &= sections.heights * sections.thickness_mm >= MIN_DISTAL_HEIGHT_MM
    rows = np.flatnonzero((in_leak & ~sections.mark_descendants(is_exit))[sections.voxel_sections])
    rows = rows[np.argsort(voxel_necks := necks[sections.voxel_sections[rows]], kind="stable")]
    unique_necks, counts = np.unique(voxel_necks, return_counts=True)
    rows_by_neck = dict(zip(unique_necks.tolist(), np.split(rows, counts.cumsum()[:-1]), strict=True))
    for section in np.flatnonzero(is_exit):
        start_mm, rows = centers_mm[entries[section]], rows_by_neck[necks[section]]
        passage_mm = centers_mm[section] - start_mm
        length_mm, direction = np.linalg.norm(passage_mm), normalize_vectors(start_mm - centers_mm[upstream[section]])
        if length_mm <= MAX_PASSAGE_MM and passage_mm @ direction >= MIN_PASSAGE_COSINE * length_mm:
            offsets_mm = sections.points_mm[rows] - start_mm
            fractions = (offsets_mm @ passage_mm / length_mm**2).clip(0, 1)
            tube_radii_mm = np.interp(fractions, (0, 1), (entry_radii_mm[section], radii_mm[section]))
            is_outside = np.linalg.norm(offsets_mm - fractions[:, None] * passage_mm, axis=1) > tube_radii_mm
            if is_outside.any():
                rows_by_neck[necks[section]] = rows[is_outside]
    return rows_by_neck
