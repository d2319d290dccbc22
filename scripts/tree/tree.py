"""The tree data model that labeling, planning and export share, and polyline helpers. Points are LPS millimeters."""

from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

import numpy as np

from ..utils.coordinates import Grid, round_for_output
from ..utils.vectors import normalize_vectors
from .anatomy import SUBSEGMENTS

DIRECTION_CHORD_MM = 8.0  # length of the chord that defines a branch's direction at either end


@dataclass(frozen=True, eq=False, repr=False)
class Branch:
    """An airway from one junction to the next junction or to its tip, sampled at N >= 2 centerline points.

    Attributes:
        id: index in `Tree.branches`.
        parent: id of the parent branch; None for the root.
        generation: number of junctions between the root and this branch; 0 for the trachea.
        points: (N, 3) LPS millimeters, at most 1 mm apart. The first point equals the parent's last.
        diameters_mm: (N,) diameter of the circle with the cross-section's area; NaN where bridged.
        widths_mm: (N,) diameter of the largest inscribed circle, which limits the scope; NaN where bridged.
        bridged: (N,) bool, true in a gap that segmentation bridged or that the CT shows closed, which may not be open.
        in_fork: (N,) bool, true where the cross-section includes another branch of the same junction.
        name: anatomical label, if the branch is a named bronchus.
        lobe: label of the lobe that contains the branch, if known.
        segment: label of the segment that contains the branch, if known.
        subsegment: label of the subsegment that contains the branch, if known. It is reset to None unless it is a
            part of `segment`, so it does not outlive a correction of the segment.
        diameter_source: "cross_section", or "fitted_tube" if no cross-section is clear of the junctions and the end
            cap. None if the whole branch is bridged, or if a stored tree does not record it.
    """

    id: int
    parent: int | None
    generation: int
    points: np.ndarray
    diameters_mm: np.ndarray
    widths_mm: np.ndarray
    bridged: np.ndarray
    in_fork: np.ndarray
    name: str | None = None
    lobe: str | None = None
    segment: str | None = None
    subsegment: str | None = None
    diameter_source: str | None = None

    def __post_init__(self) -> None:
        if self.subsegment not in SUBSEGMENTS.get(str(self.segment), ()):
            object.__setattr__(self, "subsegment", None)

    def __repr__(self) -> str:
        return (
            f"Branch(id={self.id}, name={self.name!r}, parent={self.parent}, generation={self.generation}, "
            f"length_mm={self.length_mm:.1f}, diameter_mm={self.diameter_mm:.1f})"
        )

    @cached_property
    def arc_lengths_mm(self) -> np.ndarray:
        """(N,) arc length from the first point to each point."""
        return compute_arc_lengths(self.points)

    @property
    def length_mm(self) -> float:
        """Length of the centerline."""
        return float(self.arc_lengths_mm[-1])

    @cached_property
    def diameter_mm(self) -> float:
        """Median diameter, or NaN if the whole branch is bridged.

        Points with `in_fork` take the nearest valid diameter, so a tapering branch gets the diameter at its midpoint.
        """
        valid_indices = self._find_valid_indices()
        if not len(valid_indices):
            return np.nan
        arcs_mm = self.arc_lengths_mm
        diameters_mm = np.interp(arcs_mm[~self.bridged], arcs_mm[valid_indices], self.diameters_mm[valid_indices])
        return median(diameters_mm.tolist())

    @property
    def narrowest_index(self) -> int | None:
        """Index of the point with the smallest diameter outside junctions, or None if the whole branch is bridged."""
        valid_indices = self._find_valid_indices()
        return int(valid_indices[self.diameters_mm[valid_indices].argmin()]) if len(valid_indices) else None

    @cached_property
    def bridged_mm(self) -> float:
        """Length of the centerline that lies in bridged gaps."""
        return float(np.diff(self.arc_lengths_mm) @ (self.bridged[:-1] / 2 + self.bridged[1:] / 2))

    @cached_property
    def entry_direction(self) -> np.ndarray:
        """(3,) unit direction at the proximal end."""
        return normalize_vectors(self.interpolate_point(DIRECTION_CHORD_MM) - self.points[0])

    @cached_property
    def exit_direction(self) -> np.ndarray:
        """(3,) unit direction at the distal end."""
        return normalize_vectors(self.points[-1] - self.interpolate_point(self.length_mm - DIRECTION_CHORD_MM))

    def interpolate_point(self, arc_length_mm: float) -> np.ndarray:
        """Interpolate the (3,) point at an arc length from the start, clamped to the branch."""
        return interpolate_path(self.points, self.arc_lengths_mm, arc_length_mm)

    def _find_valid_indices(self) -> np.ndarray:
        """Return the indices of the unbridged points outside junctions, falling back to all unbridged points."""
        is_valid = ~self.bridged & ~self.in_fork
        return np.flatnonzero(is_valid if is_valid.any() else ~self.bridged)


@dataclass(frozen=True, eq=False, repr=False)
class Tree:
    """An airway tree.

    Attributes:
        branches: indexed by `Branch.id`. Branch 0 is the root, and parents precede their children.
        grid: shape and affine of the mask that the tree was extracted from.
    """

    branches: tuple[Branch, ...]
    grid: Grid

    def __repr__(self) -> str:
        named_count = sum(branch.name is not None for branch in self.branches)
        length_mm = sum(branch.length_mm for branch in self.branches)
        return f"Tree(branches={len(self.branches)}, named_branches={named_count}, length_mm={length_mm:.1f})"

    @cached_property
    def children(self) -> tuple[list[int], ...]:
        """The ids of each branch's children, indexed by branch id."""
        children: tuple[list[int], ...] = tuple([] for _ in self.branches)
        for branch in self.branches:
            if branch.parent is not None:
                children[branch.parent].append(branch.id)
        return children

    @cached_property
    def branch_summaries(self) -> tuple[dict[str, Any], ...]:
        """A summary of each branch: its fields in `tree.json` except the per-point arrays, rounded for output."""
        return tuple(map(self._summarize_branch, self.branches))

    def path_to(self, id: int) -> list[Branch]:
        """Return the branches from the root to branch `id`, both included."""
        path = [self.branches[id]]
        while (parent := path[-1].parent) is not None:
            path.append(self.branches[parent])
        return path[::-1]

    def beyond(self, id: int) -> list[Branch]:
        """Return branch `id` and its descendants in breadth-first order."""
        subtree = [self.branches[id]]
        for branch in subtree:
            subtree.extend(self.branches[child] for child in self.children[branch.id])
        return subtree

    def angle_deg(self, id: int) -> float:
        """Return the angle in degrees between branch `id` and its parent at their junction, or NaN for the root."""
        branch = self.branches[id]
        if branch.parent is None:
            return np.nan
        return float(compute_angle_deg(self.branches[branch.parent].exit_direction, branch.entry_direction))

    def _summarize_branch(self, branch: Branch) -> dict[str, Any]:
        narrowest_index = branch.narrowest_index
        return {
            "id": branch.id,
            "parent": branch.parent,
            "generation": branch.generation,
            "name": branch.name,
            "lobe": branch.lobe,
            "segment": branch.segment,
            "subsegment": branch.subsegment,
            "length_mm": round_for_output(branch.length_mm),
            "diameter_mm": round_for_output(branch.diameter_mm),
            "diameter_source": branch.diameter_source,
            "narrowest_diameter_mm": None
            if narrowest_index is None
            else round_for_output(branch.diameters_mm[narrowest_index]),
            "narrowest_point": None if narrowest_index is None else round_for_output(branch.points[narrowest_index]),
            "angle_deg": round_for_output(self.angle_deg(branch.id)),
            "bridged_mm": round_for_output(branch.bridged_mm),
        }


def compute_arc_lengths(points: np.ndarray) -> np.ndarray:
    """Return the (N,) cumulative length of a polyline of (N, 3) `points`, starting at 0."""
    return np.append(0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum())


def interpolate_path(points: np.ndarray, arc_lengths: np.ndarray, positions: float | np.ndarray) -> np.ndarray:
    """Interpolate a polyline linearly.

    Args:
        points: (N, 3) vertices.
        arc_lengths: (N,) increasing parameter of each vertex.
        positions: parameters to evaluate, of any shape. Out-of-range values give the nearest endpoint.

    Returns:
        Points of shape (*positions.shape, 3).
    """
    interpolated = np.empty((*np.shape(positions), points.shape[1]))
    for axis, coordinates in enumerate(points.T):
        interpolated[..., axis] = np.interp(positions, arc_lengths, coordinates)
    return interpolated


def compute_angle_deg(first_vectors: np.ndarray, second_vectors: np.ndarray) -> np.ndarray:
    """Return the angle in degrees between two broadcastable arrays of (..., 3) vectors."""
    return np.degrees(
        np.arccos((normalize_vectors(first_vectors) * normalize_vectors(second_vectors)).sum(-1).clip(-1, 1))
    )
