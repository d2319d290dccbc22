"""The centerlines of all branches in flat arrays, so that each extraction step is one vectorized pass."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...utils.components import concatenate_ranges
from ...utils.vectors import normalize_vectors
from ..tree import compute_arc_lengths, interpolate_path
from .skeleton import Skeleton


@dataclass(frozen=True, eq=False)
class Centerlines:
    """B polylines with N points in total, concatenated with parents before their children.

    Each branch has at least two points, and its first point repeats its parent's last. Methods return new instances.
    """

    parents: np.ndarray  # (B,) parent branch; -1 for the root
    branch_ids: np.ndarray  # (N,) branch of each point
    points: np.ndarray  # (N, 3), in the lumen's local millimeters
    radii_mm: np.ndarray  # (N,)

    @classmethod
    def from_skeleton(cls, skeleton: Skeleton) -> "Centerlines":
        """Split a skeleton into branches at its junctions."""
        children: list[list[int]] = [[] for _ in skeleton.parents]
        for node, parent in enumerate(skeleton.parents[1:].tolist(), 1):
            children[parent].append(node)
        parents, paths = [-1], [[0, 0]]
        for branch_id, path in enumerate(paths):
            while len(children[path[-1]]) == 1:
                path.append(children[path[-1]][0])
            paths += [[path[-1], node] for node in children[path[-1]]]
            parents += [branch_id] * len(children[path[-1]])
        nodes, branch_ids = np.concatenate(paths), np.repeat(np.arange(len(paths)), list(map(len, paths)))
        return cls(np.array(parents), branch_ids, skeleton.points[nodes], skeleton.radii_mm[nodes])

    @cached_property
    def first_indices(self) -> np.ndarray:
        """(B,) index of each branch's first point."""
        return np.flatnonzero(np.diff(self.branch_ids, prepend=-1))

    @cached_property
    def last_indices(self) -> np.ndarray:
        """(B,) index of each branch's last point."""
        return np.append(self.first_indices[1:], len(self.branch_ids)) - 1

    @cached_property
    def edge_indices(self) -> np.ndarray:
        """(N - B,) indices `i` for which points `i` and `i + 1` form an edge of one branch."""
        return np.flatnonzero(np.diff(self.branch_ids) == 0)

    @cached_property
    def interior_indices(self) -> np.ndarray:
        """(N - 2B,) indices of the points that are not an endpoint of their branch."""
        return concatenate_ranges(self.first_indices + 1, self.last_indices)

    @cached_property
    def is_terminal(self) -> np.ndarray:
        """(B,) whether each branch has no children."""
        return np.bincount(self.parents[1:], minlength=len(self.parents)) == 0

    @cached_property
    def arc_lengths_mm(self) -> np.ndarray:
        """(N,) cumulative length over all points, plus 1 mm between branches so that their ranges are disjoint."""
        return compute_arc_lengths(self.points) + self.branch_ids

    @cached_property
    def from_start_mm(self) -> np.ndarray:
        """(N,) arc length from the start of each point's branch."""
        return self.arc_lengths_mm - self.arc_lengths_mm[self.first_indices][self.branch_ids]

    @cached_property
    def to_end_mm(self) -> np.ndarray:
        """(N,) arc length to the end of each point's branch."""
        return self.arc_lengths_mm[self.last_indices][self.branch_ids] - self.arc_lengths_mm

    @cached_property
    def lengths_mm(self) -> np.ndarray:
        """(B,) length of each branch."""
        return self.from_start_mm[self.last_indices]

    def average_per_branch(self, values: np.ndarray) -> np.ndarray:
        """Return the (B,) mean of the (N,) `values` over each branch."""
        return np.bincount(self.branch_ids, values) / np.bincount(self.branch_ids)

    def interpolate_at_offset(self, indices: np.ndarray, offset_mm: np.ndarray | float) -> np.ndarray:
        """Return the (K, 3) positions at a signed arc length from the K points `indices`, clamped to their branches."""
        clamped_mm = np.clip(offset_mm, -self.from_start_mm[indices], self.to_end_mm[indices])
        return interpolate_path(self.points, self.arc_lengths_mm, self.arc_lengths_mm[indices] + clamped_mm)

    def compute_tangents(self, half_window_mm: np.ndarray) -> np.ndarray:
        """Return (N, 3) unit tangents, as central differences over `half_window_mm` to either side."""
        indices = np.arange(len(self.branch_ids))
        return normalize_vectors(
            self.interpolate_at_offset(indices, half_window_mm) - self.interpolate_at_offset(indices, -half_window_mm)
        )

    def resample(self, max_step_mm: np.ndarray | float) -> "Centerlines":
        """Resample each branch evenly with edges of at most `max_step_mm`, a scalar or one value per point."""
        cumulative_steps = (np.diff(self.arc_lengths_mm, prepend=0) / max_step_mm).cumsum()
        starts, ends = cumulative_steps[self.first_indices], cumulative_steps[self.last_indices]
        edge_counts = np.ceil(ends - starts).astype(int).clip(1)
        branch_ids = np.repeat(np.arange(len(edge_counts)), edge_counts + 1)
        fractions = concatenate_ranges(0 * edge_counts, edge_counts + 1) / edge_counts[branch_ids]
        positions = starts[branch_ids] * (1 - fractions) + ends[branch_ids] * fractions
        points = interpolate_path(self.points, cumulative_steps, positions)
        radii_mm = np.interp(positions, cumulative_steps, self.radii_mm)
        return Centerlines(self.parents, branch_ids, points, radii_mm).snap_to_parents()

    def smooth(self, half_window_mm: np.ndarray | float) -> "Centerlines":
        """Smooth each branch with a triangular window, which shrinks near the endpoints so that they do not move."""
        indices = np.arange(len(self.branch_ids))
        clamped_mm = np.minimum(self.from_start_mm, self.to_end_mm).clip(max=half_window_mm)
        samples = [self.interpolate_at_offset(indices, fraction * clamped_mm) for fraction in np.linspace(-1, 1, 7)]
        return self.replace_points(np.average(samples, 0, (1, 2, 3, 4, 3, 2, 1)))

    def replace_points(self, points: np.ndarray) -> "Centerlines":
        """Replace the (N, 3) positions, keeping each branch attached to its parent."""
        return replace(self, points=points).snap_to_parents()

    def snap_to_parents(self) -> "Centerlines":
        """Move each branch's first point onto its parent's last."""
        points = self.points.copy()
        points[self.first_indices[1:]] = points[self.last_indices[self.parents[1:]]]
        return replace(self, points=points)

    def select_points(self, selection: np.ndarray) -> "Centerlines":
        """Index the points with a boolean mask or with sorted indices, which may repeat."""
        return Centerlines(self.parents, self.branch_ids[selection], self.points[selection], self.radii_mm[selection])

    def collapse_branches(self, is_collapsed: np.ndarray) -> "Centerlines":
        """Contract each inner branch in the (B,) mask `is_collapsed` to one junction at its midpoint.

        If a branch and its parent are both selected, only the parent is contracted.
        """
        parents, points, is_collapsed = self.parents.copy(), self.points.copy(), is_collapsed.copy()
        for branch_id in np.flatnonzero(is_collapsed):
            is_collapsed[branch_id] = not is_collapsed[self.parents[branch_id]]
            if is_collapsed[branch_id]:
                midpoint = (points[self.first_indices[branch_id]] + points[self.last_indices[branch_id]]) / 2
                points[self.last_indices[parents[branch_id]]] = midpoint
                parents[parents == branch_id] = parents[branch_id]
        new_ids, is_kept = np.append((~is_collapsed).cumsum() - 1, -1), ~is_collapsed[self.branch_ids]
        return Centerlines(
            new_ids[parents[~is_collapsed]], new_ids[self.branch_ids[is_kept]], points[is_kept], self.radii_mm[is_kept]
        ).snap_to_parents()
