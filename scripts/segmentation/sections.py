"""Partition of a mask into cross-sections by geodesic distance from the trachea."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree

from ..utils.components import label_voxel_components
from ..utils.geodesics import GeodesicSearch
from ..utils.groups import argmin_by_group, mean_by_group
from ..utils.sparse_voxels import STRIDES, encode_voxels

# In units of the root-mean-square voxel side. It exceeds a diagonal step, so no path skips a section.
SECTION_THICKNESS = 3
TRACHEA_TOLERANCE_MM = 4.0
SAMPLE_STEP = 32  # `find_components_near` first tests one of this many points
LARYNX_TOLERANCE_MM = 15.0  # a path from the root to the larynx may first descend this far
EXTENT_CELL_MM = 10.0
MIN_MAIN_BRONCHUS_FRACTION = 0.08  # of the tree's sections that lie beyond the smaller main bronchus


@dataclass(frozen=True, eq=False, repr=False)
class GeodesicDistanceField:
    """Shortest paths through a mask from one root per component. This is the expensive part of `Sections`."""

    voxels: np.ndarray  # (n, 3) indices
    components: np.ndarray  # (n,) 26-connected component of each voxel
    main_component: int
    roots: np.ndarray  # for each component, the row of its root voxel
    sections: np.ndarray  # (n,) cross-section of each voxel, numbered in order of distance from their root
    first_voxels: np.ndarray  # for each section, the row of its voxel closest to the root
    parents: np.ndarray  # for each section, the one before it on the shortest path; -1 at a root
    layers: list[slice]  # the sections at each distance. Their parents are in the previous layer


class Sections:
    """The cross-sections of every component of a mask, as a forest in which parents precede their children.

    The main component is the largest component on the trachea, and is rooted at the top of the trachea. Every other
    component is rooted at its voxel closest to the trachea's lower end.

    Args:
        voxels: (n, 3) indices in C order; at least one.
        spacing_mm: the voxel size, as a scalar or for each axis.
        trachea_mm: (m, 3) points along the trachea, from top to bottom.
        distance_field: a precomputed field for `trachea_mm`. It is reused if it has the same `voxels`.

    Attributes:
        points_mm, voxel_sections, voxel_components: for each voxel, its position, section and component.
        parents: for each section, its parent, or -1.
        components, centers_mm, radii_mm: for each section; the radius is that of a circle with its area.
        subtree_sizes: for each section, the number of sections in its subtree, including itself.
        heights: for each section, the section count of the longest path from it to a leaf.
        root: the first section of the main component.
        root_voxels: for each component, the row of its root voxel.
    """

    def __init__(
        self,
        voxels: np.ndarray,
        spacing_mm: float | np.ndarray,
        trachea_mm: np.ndarray,
        distance_field: GeodesicDistanceField | None = None,
    ) -> None:
        self.points_mm = voxels * spacing_mm
        side_mm, relative_sides = _normalize_spacing(spacing_mm)
        self.thickness_mm = SECTION_THICKNESS * side_mm
        field = distance_field
        if field is None or not np.array_equal(field.voxels, voxels):
            field = _compute_distance_field(voxels, spacing_mm, trachea_mm)
        self.distance_field, self.voxel_components = field, field.components
        self.main_component, self.root_voxels = field.main_component, field.roots
        self.voxel_sections, self.parents = field.sections, field.parents
        self.components = self.voxel_components[field.first_voxels]
        self.root = int(self.voxel_sections[self.root_voxels[self.main_component]])

        voxel_counts = np.bincount(self.voxel_sections)
        self.centers_mm = mean_by_group(self.voxel_sections, self.points_mm)
        self.radii_mm = side_mm * np.sqrt(voxel_counts * relative_sides.prod() / SECTION_THICKNESS / np.pi)
        self.subtree_sizes = self._accumulate_descendants(np.add, np.ones(len(voxel_counts), int))
        depths = self._accumulate_ancestors(np.add, np.ones(len(voxel_counts), int))
        self.heights = self._accumulate_descendants(np.maximum, depths) - depths + 1

    def find_tips(self) -> np.ndarray:
        """Return the sections that end a branch. A one-section protrusion from a continuing airway is not a tip."""
        return np.flatnonzero((self.heights == 1) & ((self.parents < 0) | (self.heights[self.parents] <= 2)))

    def compute_component_lengths_mm(self) -> np.ndarray:
        """Return the total branch length of each component."""
        return np.bincount(self.components) * self.thickness_mm

    def count_component_tips(self) -> np.ndarray:
        """Return the number of tips of each component."""
        return np.bincount(self.components[self.find_tips()], minlength=len(self.root_voxels))

    def find_ancestors(self, sections: np.ndarray, step_count: int) -> np.ndarray:
        """Return the section `step_count` parents above each of `sections`, or its root if that is closer."""
        for _ in range(step_count):
            sections = np.where(self.parents[sections] < 0, sections, self.parents[sections])
        return sections

    def mark_descendants(self, marked: np.ndarray) -> np.ndarray:
        """Return the boolean array `marked`, one entry per section, extended to all descendants of marked sections."""
        return self._accumulate_ancestors(np.logical_or, marked)

    def compute_narrowest_radii_mm(self, is_counted: np.ndarray) -> np.ndarray:
        """Return the smallest radius among each section and its ancestors for which `is_counted`; inf if none is."""
        return self._accumulate_ancestors(np.minimum, np.where(is_counted, self.radii_mm, np.inf))

    def find_trunk(self) -> list[int]:
        """Return the sections from the top of the trachea to its first large bifurcation, the carina."""
        path, lowest_mm = [self.root], self._accumulate_descendants(np.minimum, self.centers_mm[:, 2])
        is_below_root = lowest_mm < self.centers_mm[self.root, 2] - LARYNX_TOLERANCE_MM
        while len(children := np.flatnonzero((self.parents == path[-1]) & is_below_root)):
            children = children[np.argsort(-self.subtree_sizes[children], kind="stable")]
            min_size = max(MIN_MAIN_BRONCHUS_FRACTION * self.subtree_sizes[path[-1]], 5)
            has_second_branch = (self.subtree_sizes[children[1:2]] > min_size).any()
            if len(path) > 5 and has_second_branch:  # near the root, sections are incomplete
                break
            path.append(int(children[0]))
        return path

    def _accumulate_ancestors(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Return, for each section, `operation` reduced over its own and its ancestors' `values`."""
        values = values.copy()
        for layer in self.distance_field.layers[1:]:
            values[layer] = operation(values[layer], values[self.parents[layer]])
        return values

    def _accumulate_descendants(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Return, for each section, `operation` reduced over the `values` of its subtree."""
        values = values.copy()
        for layer in self.distance_field.layers[:0:-1]:
            operation.at(values, self.parents[layer], values[layer].copy())  # an overlap would copy all of `values`
        return values


def find_components_near(
    points_mm: np.ndarray, components: np.ndarray, targets_mm: np.ndarray, distance_mm: float
) -> np.ndarray:
    """Return the sorted `components` of the (n, 3) `points_mm` that are within `distance_mm` of (m, 3) `targets_mm`."""
    low, high = targets_mm.min(0) - distance_mm, targets_mm.max(0) + distance_mm
    box_rows = np.flatnonzero(((points_mm >= low) & (points_mm <= high)).all(1))
    tree, is_near = KDTree(targets_mm), np.zeros(components.max() + 1, bool)
    for rows in (box_rows[::SAMPLE_STEP], box_rows):  # a component that the sample has found needs no more queries
        rows = rows[~is_near[components[rows]]]
        distances_mm = tree.query(points_mm[rows], distance_upper_bound=2 * distance_mm)[0]
        is_near[components[rows[distances_mm <= distance_mm]]] = True
    return np.flatnonzero(is_near)


def _normalize_spacing(spacing_mm: float | np.ndarray) -> tuple[float, np.ndarray]:
    """Return a voxel's root-mean-square side in mm, and its three sides in that unit."""
    side_mm = float(np.sqrt(np.square(spacing_mm).mean()))
    return side_mm, np.round(np.broadcast_to(spacing_mm, 3) / side_mm, 6)


def _compute_distance_field(
    voxels: np.ndarray, spacing_mm: float | np.ndarray, trachea_mm: np.ndarray
) -> GeodesicDistanceField:
    keys = encode_voxels(voxels)
    components = label_voxel_components(keys, faces_only=False)
    main_component, roots = _select_roots(np.ascontiguousarray((voxels * spacing_mm).T), components, trachea_mm)
    search = GeodesicSearch(keys, _normalize_spacing(spacing_mm)[1], roots)
    layers = (search.distances / SECTION_THICKNESS).astype(int)
    sections = _label_layers(keys, layers)
    first_voxels = argmin_by_group(sections, search.distances)
    order = np.argsort(search.distances[first_voxels], kind="stable")
    sections, first_voxels = np.argsort(order)[sections], first_voxels[order]
    predecessors = search.find_predecessors(first_voxels)
    parents = np.where(predecessors < 0, -1, sections[predecessors])
    layer_slices = [slice(*bounds) for bounds in pairwise([0, *np.bincount(layers[first_voxels]).cumsum().tolist()])]
    return GeodesicDistanceField(
        voxels, components, main_component, roots, sections, first_voxels, parents, layer_slices
    )


def _label_layers(keys: np.ndarray, layers: np.ndarray) -> np.ndarray:
    """Label the 26-connected components within each of `layers`, in the order of their first voxel in sorted `keys`."""
    order = np.argsort(layers.astype(np.min_scalar_type(layers.max())), kind="stable")  # a radix sort
    layer_stride = ((keys[-1] - keys[0]) // STRIDES[0] + 3) * STRIDES[0]  # separates the layers along the x axis
    labels = np.empty(len(keys), int)
    labels[order] = label_voxel_components((keys + layers * layer_stride)[order], faces_only=False)
    first_rows = np.full(labels.max() + 1, len(keys))
    np.minimum.at(first_rows, labels, np.arange(len(keys)))
    return np.argsort(np.argsort(first_rows))[labels]


def _select_roots(points_mm: np.ndarray, components: np.ndarray, trachea_mm: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the main component, and the row of each component's root voxel among the (3, n) `points_mm`."""
    candidates = find_components_near(points_mm.T, components, trachea_mm, TRACHEA_TOLERANCE_MM)
    if len(candidates) != 1:
        # Components are compared by spatial extent, because a whole tree can have less volume than a trachea.
        cells = encode_voxels(np.floor(points_mm.T / EXTENT_CELL_MM).astype(int))
        rows = np.flatnonzero(np.diff(cells, prepend=-1))
        first_rows = rows[np.unique(cells[rows], return_index=True)[1]]
        extents = np.bincount(components[first_rows], minlength=components.max() + 1)
        candidates = candidates if len(candidates) else np.arange(len(extents))
        candidates = candidates[[extents[candidates].argmax()]]
    main_component = int(candidates[0])
    top_mm = trachea_mm[0] + (0, 0, TRACHEA_TOLERANCE_MM)  # so that a truncated trachea is rooted at its cut end
    offsets_mm = points_mm - np.where(components == main_component, top_mm[:, None], trachea_mm[-1, :, None])
    return main_component, argmin_by_group(components, np.sqrt(np.square(offsets_mm).sum(0)))
