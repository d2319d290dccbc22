"""Candidate links between the components of a mask, and their costs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import logit

from ..utils.chunks import map_chunks
from ..utils.components import concatenate_ranges
from ..utils.groups import argmin_by_group, max_by_group
from .sections import Sections
from .tree_search import MIN_STORED_PROBABILITY

HuSampler = Callable[[np.ndarray], np.ndarray]  # maps (n, 3) indices of a probability map to (n,) HU

LUMEN_HU, WALL_HU = -900, -300  # the tissue fraction of a voxel rises from 0 to 1 over this range
DEFICIT_COST = 2.0  # per mm of a straight gap without predicted lumen
TURN_COST_MM = 3.0  # the cost of a link that meets an airway's side instead of its end
CALIBER_COST = 1.5  # mm per mm³ of a change in radius, cubed as in Murray's law
LATERAL_COSINE, ALIGNED_COSINE = 0.25, 0.7  # over this range, a link goes from an airway's side to its blind end
CENTRAL_RADIUS_MM = 4  # the airways that the esophagus touches are wider than this
LINKS_PER_COMPONENT_PAIR = 12  # the CT and the probabilities are sampled along this many of the candidates
SEARCH_STEP_MM = 2  # sections whose search radii differ by less than this share one query
CHUNK_SIZE = 2048  # links whose samples fit in the CPU's cache


class Links(NamedTuple):
    """Directed links from a section that would be the parent to a section of another component. Each has L rows."""

    parents: np.ndarray
    children: np.ndarray
    costs_mm: np.ndarray
    parent_voxels: np.ndarray  # (L, 3) where the link starts, in the lumen of the parent's component
    child_voxels: np.ndarray  # (L, 3)
    radii_mm: np.ndarray  # of the narrower of the two airways


class _LocalShape(NamedTuple):
    """The shape of the lumen around each of S sections. Unlike a section's own, it is independent of the root."""

    radii_mm: np.ndarray  # (S,)
    anchor_rows: np.ndarray  # (S,) the row of the section's voxel that is closest to the airway's axis
    end_vectors: np.ndarray  # (3, S) the outward unit vector at a blind end, falling to 0 along a continuing airway


class _Gaps(NamedTuple):
    """The parts of L links that lie outside the mask. Each field has shape (L,)."""

    lengths_mm: np.ndarray
    deficits_mm: np.ndarray  # the integral of the logit's deficit: 0 at the threshold, 1 without predicted lumen
    walls: np.ndarray  # the highest tissue fraction
    closures: np.ndarray  # the highest product of the deficit and the tissue fraction


def find_links(
    sections: Sections,
    voxels: np.ndarray,
    is_candidate: np.ndarray,
    probability: np.ndarray,
    sample_hu: HuSampler,
    *,
    threshold: float,
    max_gaps_mm: np.ndarray,
    gap_cost: float,
) -> Links:
    """Return the links between nearby components. A link's cost is `gap_cost` times the sum of four terms, in mm.

    - The gap: its length, weighted from 0 at `threshold` to 1 where the network predicts no lumen. Turns multiply it.
    - A turn, at each end of the link that does not continue a blind end.
    - A wall: soft tissue that the link crosses without continuing the parent's lumen. Its cost grows with the parent's
      radius, because a wide airway has only large side branches.
    - A widening from the link to the widest part of the child's component. Airways taper, so this selects a
      subtree's proximal end and the stump that it continues, rather than a closer branch that passes by.

    A link that meets the child or a central airway from the side, through soft tissue without predicted lumen, also
    costs the child's extent. Only the child's side branches can then pay for it, and the esophagus has none.
    If the child's blind end faces the central airway, the wall term counts only the difference of their radii: an
    occlusion at a branch's origin leaves no stump on the parent for the link to continue.

    Args:
        sections: the cross-sections of `voxels`.
        voxels: the (n, 3) indices at which `probability` exceeds `threshold`.
        is_candidate: for each section, whether a link may start or end at it.
        probability: the (x, y, z) map.
        sample_hu: returns the CT's values at indices of `probability`.
        threshold: the probability at the mask's boundary.
        max_gaps_mm: for each component, the maximum gap of a link to it; half of that unless it is end to end. The
            lumen's radius is added, because the prediction ends farther from an occlusion in a wider airway.
        gap_cost: converts the terms to evidence.
    """
    components = sections.components
    parents, children = _find_nearby_sections(sections, np.flatnonzero(is_candidate), max_gaps_mm.max())
    is_internal = components[parents] == components[children]
    shape = _measure_local_shape(sections, parents[is_internal], children[is_internal])
    is_link = ~is_internal & (components[children] != sections.main_component)
    parents, children = parents[is_link], children[is_link]

    anchors_mm = sections.points_mm[shape.anchor_rows].T
    offsets_mm = anchors_mm.take(children, 1) - anchors_mm.take(parents, 1)
    lengths_mm = np.linalg.norm(offsets_mm, axis=0)
    directions = offsets_mm / lengths_mm
    ends = (shape.end_vectors, parents), (-shape.end_vectors, children)
    cosines = np.stack([(vectors.take(indices, 1) * directions).sum(0) for vectors, indices in ends])
    lumen_radii_mm = np.minimum(shape.radii_mm[parents], shape.radii_mm[children])
    widenings_mm = max_by_group(components, shape.radii_mm)[components[children]] - lumen_radii_mm
    shape_costs_mm = TURN_COST_MM * (2 - cosines.sum(0)) + CALIBER_COST * widenings_mm**3

    component_pairs = components[parents].astype(np.int64) * len(sections.root_voxels) + components[children]
    rows = _select_lowest(component_pairs, shape_costs_mm + lengths_mm, LINKS_PER_COMPONENT_PAIR)
    parents, children, cosines, lumen_radii_mm = parents[rows], children[rows], cosines[:, rows], lumen_radii_mm[rows]
    starts, stops = (voxels[shape.anchor_rows].take(indices, 0) for indices in (parents, children))

    def measure_chunk(chunk: slice) -> _Gaps:
        return _measure_gaps(starts[chunk], stops[chunk], lengths_mm[rows[chunk]], probability, sample_hu, threshold)

    gaps = _Gaps(*np.hstack(map_chunks(measure_chunk, max(len(rows), 1), CHUNK_SIZE)))
    alignments = np.interp(cosines, (LATERAL_COSINE, ALIGNED_COSINE), (0, 1))
    is_central = shape.radii_mm[parents] > CENTRAL_RADIUS_MM
    lateral_closures = gaps.closures * (np.where(is_central, alignments.min(0), alignments[1]) < 0.5)
    continuations = np.maximum(alignments[0], is_central * lateral_closures * alignments[1])
    wall_costs_mm = CALIBER_COST * gaps.walls * (shape.radii_mm[parents] - continuations * lumen_radii_mm) ** 3
    gap_costs_mm = DEFICIT_COST * gaps.deficits_mm * (3 - cosines.sum(0))
    costs_mm = gap_cost * (shape_costs_mm[rows] + wall_costs_mm + gap_costs_mm)
    costs_mm += lateral_closures * _measure_extents_mm(sections)[components[children]]
    is_short = gaps.lengths_mm <= max_gaps_mm[components[children]] * (1 + alignments.min(0)) / 2 + lumen_radii_mm
    return Links(*(column[is_short] for column in (parents, children, costs_mm, starts, stops, lumen_radii_mm)))


def _measure_gaps(
    starts: np.ndarray,
    stops: np.ndarray,
    lengths_mm: np.ndarray,
    probability: np.ndarray,
    sample_hu: HuSampler,
    threshold: float,
) -> _Gaps:
    """Sample the probability and the CT along the lines from the (L, 3) voxels `starts` to `stops`."""
    sample_counts = np.abs(stops - starts).max(1)
    lines = np.repeat(np.arange(len(starts)), sample_counts)
    fractions = (np.arange(len(lines)) - (sample_counts.cumsum() - sample_counts)[lines]) / sample_counts[lines]
    samples = np.repeat((stops - starts).T.astype(float), sample_counts, 1) * fractions
    samples += np.repeat(starts.T.astype(float), sample_counts, 1)
    samples = np.rint(samples, out=samples).astype(int)
    values = probability[tuple(samples)]
    in_gap = np.flatnonzero(values <= threshold)  # each line has such a sample, because it joins different components
    lines, steps_mm = lines[in_gap], lengths_mm / sample_counts
    deficits = logit(threshold) - logit(values[in_gap].clip(MIN_STORED_PROBABILITY))
    deficits /= logit(threshold) - logit(MIN_STORED_PROBABILITY)
    tissue_fractions = ((sample_hu(samples.take(in_gap, 1).T) - LUMEN_HU) / (WALL_HU - LUMEN_HU)).clip(0, 1)
    return _Gaps(
        steps_mm * np.bincount(lines),
        steps_mm * np.bincount(lines, deficits),
        max_by_group(lines, tissue_fractions),
        max_by_group(lines, deficits * tissue_fractions),
    )


def _measure_extents_mm(sections: Sections) -> np.ndarray:
    """Return the diagonal of each component's bounding box, which is about the length of an unbranched component."""
    sides_mm = [
        max_by_group(sections.components, coordinates) + max_by_group(sections.components, -coordinates)
        for coordinates in sections.centers_mm.T
    ]
    return np.linalg.norm(sides_mm, axis=0)


def _find_nearby_sections(sections: Sections, candidates: np.ndarray, gap_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the ordered pairs of different `candidates` whose lumens may be within `gap_mm` plus a radius."""
    centers_mm = sections.centers_mm[candidates]
    search_mm = gap_mm + 2 * sections.radii_mm[candidates] + sections.thickness_mm
    kdtree, size_classes, keys = KDTree(centers_mm), search_mm // SEARCH_STEP_MM, [candidates[:0]]
    for size_class in np.unique(size_classes):  # `query_ball_point` is slower, because it returns lists
        rows = np.flatnonzero(size_classes == size_class)
        pairs = KDTree(centers_mm[rows]).sparse_distance_matrix(kdtree, search_mm[rows].max(), output_type="ndarray")
        first, second = rows[pairs["i"]], pairs["j"]
        keys.append((first << 32 | second)[(pairs["v"] <= search_mm[first]) & (first != second)])
    sorted_keys = np.sort(np.concatenate(keys))
    return candidates[sorted_keys >> 32], candidates[sorted_keys & (1 << 32) - 1]


def _measure_local_shape(sections: Sections, first: np.ndarray, second: np.ndarray) -> _LocalShape:
    """Measure the lumen from the ordered pairs (`first`, `second`) of nearby sections of one component."""

    def compute_centroids_mm(within_mm: np.ndarray) -> np.ndarray:
        weights = neighbor_radii_mm * (distances_mm <= within_mm[first])
        sums = [np.bincount(first, weights * coordinates) for coordinates in neighbors_mm]
        return np.stack(sums) / np.bincount(first, weights)

    first, second = (np.append(indices, np.arange(len(sections.parents))) for indices in (first, second))
    neighbors_mm = sections.centers_mm.T.take(second, 1)
    distances_mm = np.linalg.norm(sections.centers_mm.T.take(first, 1) - neighbors_mm, axis=0)
    # The first and last sections of a wide airway are slivers at its rim, so they take the radius of a neighbor.
    radii_mm, neighbor_radii_mm = sections.radii_mm.copy(), sections.radii_mm[second]
    np.maximum.at(radii_mm, first, neighbor_radii_mm * (distances_mm <= 1.5 * (neighbor_radii_mm + 1)))
    axis_points_mm, context_mm = compute_centroids_mm(radii_mm), 2 * radii_mm + 5
    end_vectors = (axis_points_mm - compute_centroids_mm(context_mm)) / ((context_mm - radii_mm) / 2)
    end_vectors /= np.linalg.norm(end_vectors, axis=0).clip(1)
    offsets_mm = sections.points_mm - axis_points_mm.T.take(sections.voxel_sections, 0)
    anchor_rows = argmin_by_group(sections.voxel_sections, np.einsum("ij,ij->i", offsets_mm, offsets_mm))
    return _LocalShape(radii_mm, anchor_rows, end_vectors)


def _select_lowest(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` lowest `values` of each group."""
    order = np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    sizes = np.diff(starts, append=len(order))
    # Only the larger groups need to be sorted by value.
    large = concatenate_ranges(starts[sizes > count], (starts + sizes)[sizes > count])
    order[large] = order[large][np.lexsort((values[order[large]], groups[order[large]]))]
    return order[concatenate_ranges(starts, starts + sizes.clip(max=count))]
