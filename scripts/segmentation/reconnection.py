"""Thresholding, and reconnection of broken branches. This replaces section III-E of the NaviAirway paper."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from ..utils.chunks import process_halves
from ..utils.components import label_voxel_components
from ..utils.sparse_voxels import encode_voxels, find_voxels
from .bridges import Bridge, extract_bridge, find_path
from .evidence_forest import compute_normalized_logits, select_forest
from .links import HuSampler, find_links
from .sections import GeodesicDistanceField, Sections

LUNG_ENTRY_MM = 45  # lateral distance from the carina that lies beyond the end of a main bronchus
WIDTH_CELL_SIZE = 8  # side, in voxels, of the cells in which the widest airway is located
CONFIDENT_LOGIT = 0.6  # only sections with this normalized logit count toward `min_reported_mm`
RESOLVED_RADIUS_MM = 1.0  # in thin slices; a thinner airway has a low logit through partial volume alone
MAX_EXCESS_AREA_RATIO = 3  # bounds the penalty, so that a blurred bronchus beyond a stenosis is kept for its subtree
SEED_GAP_FACTOR = 2.5  # multiplies `max_gap_mm` for a component with a seed
SEED_TOLERANCE_MM = 3  # the maximum distance from a seed to the voxel that it selects


class ComponentExtent(NamedTuple):
    """The position and size of a component."""

    voxel: np.ndarray  # (3,) its voxel closest to the carina
    length_mm: float  # of all its branches


class Reconnection(NamedTuple):
    """The result of `BranchReconnector`. Voxels are indices into the probability map."""

    voxels: np.ndarray  # (n, 3) the tree, including its bridges
    bridges: list[Bridge]
    unjoined_components: list[ComponentExtent]  # those with high evidence, longest first


@dataclass(frozen=True, kw_only=True)
class BranchReconnector:
    """Thresholds a probability map, and keeps the tree with the highest evidence that is rooted at the trachea.

    Each mm of airway earns its normalized logit minus `tail_bar`, and each link between components pays for its gap.

    Attributes:
        threshold: voxels above this probability are airway.
        tail_bar: the normalized logit at which an airway earns nothing, where 0 is `threshold` and 1 is the tree's
            median. Terminal ends below it are removed.
        gap_cost: the evidence that a link pays for each mm of its cost, which `find_links` defines.
        max_gap_mm: the maximum length of a gap.
        thin_slice_mm: thicker slices blur terminal branches, so they lower `tail_bar` in proportion, by up to half.
        min_reported_mm: an unjoined component is reported if its high normalized logits integrate to this length.
        min_component_mm: in a cropped region, a shorter component is kept only if it is joined to a longer one.
    """

    threshold: float
    tail_bar: float
    gap_cost: float
    max_gap_mm: float
    thin_slice_mm: float
    min_reported_mm: float
    min_component_mm: float

    def __call__(
        self,
        probability: np.ndarray,
        sample_hu: HuSampler,
        voxel_mm: float | np.ndarray,
        trachea_mm: np.ndarray | None,
        distance_field: GeodesicDistanceField | None = None,
        slice_mm: float = 0,
        seeds_mm: np.ndarray | tuple = (),
    ) -> Reconnection:
        """Return the tree, its bridges, and the components with high evidence that it lacks.

        Args:
            probability: the (x, y, z) map.
            sample_hu: returns the CT's values at (n, 3) indices of `probability`.
            voxel_mm: the voxel size of `probability`.
            trachea_mm: (m, 3) points from the top of the trachea down. None means that the map is a cropped region.
                Its airways may then be connected outside of it, so components that touch its boundary are kept too.
            distance_field: a precomputed field for the same `probability` and `trachea_mm`.
            slice_mm: the scan's coarsest spacing.
            seeds_mm: (k, 3) points that are known to be airway, so they are joined whatever their links cost.
        """

        def find_foreground(rows: slice) -> np.ndarray:
            return find_voxels(probability[rows] > self.threshold) + np.array([rows.start, 0, 0])

        voxels = np.concatenate(process_halves(find_foreground, len(probability)))
        if not len(voxels):
            return Reconnection(voxels, [], [])
        root_mm = _find_widest_point(voxels)[None] * voxel_mm if trachea_mm is None else trachea_mm
        sections = Sections(voxels, voxel_mm, root_mm, distance_field)
        slice_ratio = np.clip(slice_mm / self.thin_slice_mm, 1, 2)
        cutoff = self.tail_bar / slice_ratio
        logits = compute_normalized_logits(sections, probability[tuple(voxels.T)], self.threshold)
        # A protrusion of one section from a continuing airway is roughness of its surface, and adds no length.
        is_protrusion = sections.heights == 1
        is_protrusion[sections.find_tips()] = False
        logits[is_protrusion] = np.minimum(logits[is_protrusion], cutoff)
        if len(seeds_mm):
            distances_mm, rows = KDTree(sections.points_mm, balanced_tree=False).query(seeds_mm)
            logits[sections.voxel_sections[rows[distances_mm <= SEED_TOLERANCE_MM]]] = np.inf
        penalties = _compute_widening_penalties(sections, logits, RESOLVED_RADIUS_MM * slice_ratio)
        evidence_mm = sections.thickness_mm * (logits - cutoff - penalties)
        lengths_mm = np.bincount(sections.components, ~is_protrusion) * sections.thickness_mm
        is_root = np.arange(len(lengths_mm)) == sections.main_component
        if trachea_mm is None:
            on_boundary = ((voxels == 0) | (voxels == np.array(probability.shape) - 1)).any(1)
            is_cut = np.bincount(sections.voxel_components, on_boundary) > 0
            is_root |= is_cut & (np.bincount(sections.components, evidence_mm) > 0)
            is_root &= lengths_mm >= self.min_component_mm

        is_candidate = (is_root | (np.bincount(sections.components, evidence_mm > 0) > 0))[sections.components]
        is_seeded = np.bincount(sections.components, np.isinf(logits)) > 0
        links = find_links(
            sections,
            voxels,
            is_candidate,
            probability,
            sample_hu,
            threshold=self.threshold,
            max_gaps_mm=self.max_gap_mm * np.where(is_seeded & ~is_root, SEED_GAP_FACTOR, 1),
            gap_cost=self.gap_cost,
        )
        is_kept, used_links = select_forest(sections, evidence_mm, links, np.flatnonzero(is_root))
        paths = [
            find_path(
                probability,
                self.threshold,
                voxel_mm,
                links.parent_voxels[link],
                links.child_voxels[link],
                links.radii_mm[link],
            )
            for link in used_links
        ]

        confident_mm = np.bincount(sections.components, logits * (logits >= CONFIDENT_LOGIT)) * sections.thickness_mm
        is_unjoined = (confident_mm >= self.min_reported_mm) & (np.bincount(sections.components, is_kept) == 0)
        unjoined_components = [
            ComponentExtent(voxels[sections.root_voxels[component]], float(lengths_mm[component]))
            for component in sorted(np.flatnonzero(is_unjoined), key=lambda component: -lengths_mm[component])
        ]
        return Reconnection(
            np.concatenate([voxels[is_kept[sections.voxel_sections]], *paths]),
            [extract_bridge(path, probability, self.threshold) for path in paths],
            unjoined_components,
        )


def find_unreached_lungs(tree_mm: np.ndarray, trachea_mm: np.ndarray) -> list[str]:
    """Return the lungs ("right", "left") that the (n, 3) points `tree_mm`, on RAS axes, do not enter."""
    lateral_mm = tree_mm[:, 0] - trachea_mm[-1, 0]
    return [side for side, sign in (("right", 1), ("left", -1)) if not (sign * lateral_mm > LUNG_ENTRY_MM).any()]


def _compute_widening_penalties(sections: Sections, logits: np.ndarray, min_radius_mm: float) -> np.ndarray:
    """Return each section's shortfall from the median logit, times its excess area over the narrowest lumen upstream.

    The network is confident in any resolved lumen, so an uncertain one that widens is a sheet or a pocket of lung.
    """
    is_counted = np.ones(len(logits), bool)
    is_counted[sections.find_trunk()] = False  # its first sections are incomplete
    narrowest_mm = sections.compute_narrowest_radii_mm(is_counted).clip(min_radius_mm)
    return (1 - logits).clip(0) * ((sections.radii_mm / narrowest_mm) ** 2 - 1).clip(0, MAX_EXCESS_AREA_RATIO)


def _find_widest_point(voxels: np.ndarray) -> np.ndarray:
    """Return a voxel in the widest part of the largest component, which approximates its proximal end."""
    components = label_voxel_components(encode_voxels(voxels), faces_only=False)
    largest_component = voxels[components == np.bincount(components).argmax()]
    _, first_rows, voxel_counts = np.unique(
        encode_voxels(largest_component // WIDTH_CELL_SIZE), return_index=True, return_counts=True
    )
    return largest_component[first_rows[voxel_counts.argmax()]]
