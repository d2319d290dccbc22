"""Pseudo-labels that exclude uncertain voxels from the loss."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ..losses import IGNORE_INDEX
from ..segmentation.sections import Sections
from ..utils.sparse_voxels import deduplicate_voxels, find_voxels
from ..utils.vectors import normalize_vectors

MIN_SUBTREE_TIP_COUNT = 6
MAX_AIR_HU = -800
WALL_THICKNESS_VOXELS = 1.8
CONE_STEP_MM, CONE_SLOPE = 3, 0.15


@dataclass
class PseudoLabelBuilder:
    """Converts a teacher's probabilities to a label with `IGNORE_INDEX` wherever the teacher may have missed an airway.

    A candidate is a component that is disconnected from the tree. It is ignored if it is long, near the tree, and
    either thin or branching. All other candidates are background.

    Attributes:
        foreground_threshold: a cross-section of the tree is airway if its peak probability reaches this, else ignored.
        candidate_threshold: the probability above which a voxel outside the tree and its wall belongs to a candidate.
        min_candidate_mm: the minimum length of an ignored candidate.
        max_distance_mm: the maximum distance of an ignored candidate from the tree.
        max_radius_mm: the maximum radius of an ignored candidate that does not branch.
        tip_margin_mm: the radius that is ignored beyond each tip of the tree.
        air_margin_mm: air within this distance of an airway wider than `max_radius_mm` is ignored. It may be missed
            lumen or the ostium of a missed branch.
        boundary_fraction: the lumen ends at this fraction of its cross-section's peak probability, so that a low
            threshold does not dilate it.
        tip_extension_mm: a cone of this length is ignored beyond each tip, where the bronchus continues unseen.
    """

    foreground_threshold: float
    candidate_threshold: float
    min_candidate_mm: float
    max_distance_mm: float
    max_radius_mm: float
    tip_margin_mm: float
    air_margin_mm: float
    boundary_fraction: float = 0
    tip_extension_mm: float = 0

    def __call__(
        self, hu: np.ndarray, probability: np.ndarray, tree: np.ndarray, voxel_mm: np.ndarray, trachea_mm: np.ndarray
    ) -> np.ndarray:
        """Return a uint8 label of 0, 1 and `IGNORE_INDEX`.

        Args:
            hu: (x, y, z) Hounsfield units.
            probability: (x, y, z) airway probabilities on the same grid.
            tree: (n, 3) voxel indices of the connected tree.
            voxel_mm: (3,) spacing of the grid.
            trachea_mm: (m, 3) points along the trachea, relative to the first voxel.
        """
        label = np.zeros(probability.shape, np.uint8)
        tree = deduplicate_voxels(tree)
        sections = Sections(tree, voxel_mm, trachea_mm)
        section_peaks = ndimage.maximum(
            probability[tuple(tree.T)], sections.voxel_sections, np.arange(len(sections.parents))
        )
        is_confident = (section_peaks >= self.foreground_threshold)[sections.voxel_sections]

        candidates = self._find_plausible_candidates(probability, tree, voxel_mm, trachea_mm)
        uncertain_voxels = np.vstack([candidates, tree[~is_confident]])
        _fill_ellipsoids(label, uncertain_voxels, np.full(3, WALL_THICKNESS_VOXELS), IGNORE_INDEX)

        self._ignore_beyond_tips(label, sections, voxel_mm)

        wide_voxels = tree[sections.radii_mm[sections.voxel_sections] > self.max_radius_mm]
        margin_mask = np.zeros_like(label)
        _fill_ellipsoids(margin_mask, deduplicate_voxels(wide_voxels // 3) * 3 + 1, self.air_margin_mm / voxel_mm, 1)
        label[(margin_mask == 1) & (hu < MAX_AIR_HU)] = IGNORE_INDEX

        is_lumen = probability[tuple(tree.T)] >= self.boundary_fraction * section_peaks[sections.voxel_sections]
        label[tuple(tree[is_confident & is_lumen].T)] = 1
        return label

    def _ignore_beyond_tips(self, label: np.ndarray, sections: Sections, voxel_mm: np.ndarray) -> None:
        tips = sections.find_tips()
        steps_mm = sections.centers_mm[tips] - sections.centers_mm[sections.find_ancestors(tips, 1)]
        directions = normalize_vectors(
            sections.centers_mm[tips] - sections.centers_mm[sections.find_ancestors(tips, 3)]
        )
        for distance_mm in np.arange(0, self.tip_extension_mm + 1e-6, CONE_STEP_MM):
            centers = np.rint((sections.centers_mm[tips] + steps_mm + distance_mm * directions) / voxel_mm).astype(int)
            _fill_ellipsoids(label, centers, (self.tip_margin_mm + CONE_SLOPE * distance_mm) / voxel_mm, IGNORE_INDEX)

    def _find_plausible_candidates(
        self, probability: np.ndarray, tree: np.ndarray, voxel_mm: np.ndarray, trachea_mm: np.ndarray
    ) -> np.ndarray:
        """Return the (n, 3) voxels of the candidates that may be airways."""
        voxels = find_voxels(probability > self.candidate_threshold)
        distance_mm = KDTree(tree * voxel_mm).query(voxels * voxel_mm, distance_upper_bound=self.max_distance_mm)[0]
        is_outside_wall = distance_mm > WALL_THICKNESS_VOXELS * voxel_mm.max()
        voxels, is_near = voxels[is_outside_wall], np.isfinite(distance_mm[is_outside_wall])
        if not len(voxels):
            return voxels
        sections = Sections(voxels, voxel_mm, trachea_mm)
        is_long = sections.compute_component_lengths_mm() >= self.min_candidate_mm
        is_branching = sections.count_component_tips() >= MIN_SUBTREE_TIP_COUNT
        is_reachable = is_long & (np.bincount(sections.voxel_components, is_near) > 0)
        is_plausible = (sections.radii_mm <= self.max_radius_mm) | is_branching[sections.components]
        return voxels[(is_plausible & is_reachable[sections.components])[sections.voxel_sections]]


def _fill_ellipsoids(volume: np.ndarray, centers: np.ndarray, radii: np.ndarray, value: int) -> None:
    offsets = np.argwhere(np.ones(2 * radii.astype(int) + 1)) - radii.astype(int)
    for offset in offsets[np.linalg.norm(offsets / radii, axis=1) <= 1]:
        volume[tuple((centers + offset).clip(0, np.array(volume.shape) - 1).T)] = value
