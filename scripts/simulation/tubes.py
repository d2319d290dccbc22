"""Tapered tube segments and their rasterization."""

from dataclasses import dataclass, fields

import numpy as np

from ..utils.vectors import normalize_vectors

# The smallest radius, in voxels, that a linear edge one voxel wide can represent. Thinner tubes get less contrast.
MIN_RENDERED_RADIUS = 0.6
FAR_DISTANCE = 1000


@dataclass(frozen=True)
class Tubes:
    """Straight, tapered segments with rounded caps. Lengths are in mm, or in voxels after `to_voxels`.

    Attributes:
        ends: (N, 2, 3) start and end of each segment.
        radii: (N, 2) area-equivalent radius at both ends.
        flattening: (N, 3) direction of an elliptical cross-section's short axis, with length log(long / short).
    """

    ends: np.ndarray
    radii: np.ndarray
    flattening: np.ndarray

    @classmethod
    def from_circular(cls, ends: np.ndarray, radii: np.ndarray) -> "Tubes":
        """Create segments with circular cross-sections from (N, 2, 3) `ends` and (N, 2) `radii`."""
        return cls(ends, radii, np.zeros((len(ends), 3)))

    @classmethod
    def from_polyline(cls, points: np.ndarray, radii: np.ndarray) -> "Tubes":
        """Create N - 1 circular segments through (N, 3) `points` with (N,) `radii`."""
        return cls.from_circular(np.stack([points[:-1], points[1:]], 1), np.stack([radii[:-1], radii[1:]], 1))

    @classmethod
    def concatenate(cls, *parts: "Tubes") -> "Tubes":
        """Return the segments of all `parts`, in order."""
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __getitem__(self, index: np.ndarray) -> "Tubes":
        return Tubes(self.ends[index], self.radii[index], self.flattening[index])

    @property
    def directions(self) -> np.ndarray:
        """(N, 3) unit vector from each segment's start to its end."""
        return normalize_vectors(self.ends[:, 1] - self.ends[:, 0])

    def replace_radii(self, radii: np.ndarray) -> "Tubes":
        """Return the same segments with other (N, 2) `radii`."""
        return Tubes(self.ends, radii, self.flattening)

    def subdivide(self, max_length: float) -> "Tubes":
        """Split each segment into equal parts no longer than `max_length`."""
        segment_indices, part, part_counts, _ = self._enumerate_parts(max_length)
        position = (part[:, None] + np.arange(2)) / part_counts[segment_indices, None]
        weights = np.stack([1 - position, position], -1)
        return Tubes(
            weights @ self.ends[segment_indices],
            (weights * self.radii[segment_indices, None]).sum(-1),
            self.flattening[segment_indices],
        )

    def to_voxels(self, affine: np.ndarray, shape: tuple[int, ...]) -> "Tubes":
        """Return the segments near an isotropic grid of `shape`, in its voxel coordinates. `affine` may rotate."""
        spacing = np.linalg.norm(affine[:3, 0])
        rotation = affine[:3, :3] / spacing
        ends = ((self.ends.reshape(-1, 3) - affine[:3, 3]) @ rotation / spacing).reshape(-1, 2, 3)
        radii = self.radii / spacing
        margin = 1.5 * radii[:, :1] + 3
        low, high = np.minimum(ends[:, 0], ends[:, 1]), np.maximum(ends[:, 0], ends[:, 1])
        is_near = ((high > -margin) & (low < shape + margin)).all(1)
        return Tubes(ends[is_near], radii[is_near], self.flattening[is_near] @ rotation)

    def sample_centerlines(self, step: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sample the centerlines at most `step` apart.

        Returns:
            (M, 3) points, the (M,) radius at each, and the (M,) centerline length that each represents.
        """
        segment_indices, part, part_counts, lengths = self._enumerate_parts(step)
        position = (part + 0.5) / part_counts[segment_indices]
        weights = np.stack([1 - position, position], 1)
        points = np.einsum("ne,nek->nk", weights, self.ends[segment_indices])
        return points, (weights * self.radii[segment_indices]).sum(1), (lengths / part_counts)[segment_indices]

    def _enumerate_parts(self, max_length: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return each part's segment and its index there, then each segment's part count and length."""
        lengths = np.linalg.norm(self.ends[:, 1] - self.ends[:, 0], axis=1)
        part_counts = np.ceil(lengths / max_length).astype(int).clip(1)
        segment_indices = np.repeat(np.arange(len(part_counts)), part_counts)
        return (
            segment_indices,
            np.arange(len(segment_indices)) - (part_counts.cumsum() - part_counts)[segment_indices],
            part_counts,
            lengths,
        )


def compute_distance_field(tubes: Tubes, shape: tuple[int, ...], margin: float) -> tuple[np.ndarray, np.ndarray]:
    """Compute the signed distance field of `tubes`, which are in voxel coordinates, within `margin` voxels of them.

    Returns:
        Two float32 arrays of `shape`, in voxels: the distance to the nearest surface (negative inside, and
        `FAR_DISTANCE` beyond `margin`), and that tube's local radius.
    """
    distance, radius = np.full(shape, FAR_DISTANCE, np.float32), np.ones(shape, np.float32)
    log_ratios = np.linalg.norm(tubes.flattening, axis=1)
    padding = (tubes.radii.max(1) * np.exp(log_ratios / 2) + margin)[:, None]
    box_starts = np.clip(np.ceil(tubes.ends.min(1) - padding), 0, shape).astype(int)
    box_stops = np.clip(np.floor(tubes.ends.max(1) + padding) + 1, 0, shape).astype(int)
    index = np.arange(max(shape), dtype=np.float32)
    for segment in np.flatnonzero((box_stops > box_starts).all(1)):
        box = tuple(map(slice, box_starts[segment], box_stops[segment]))
        start, (start_radius, end_radius) = tubes.ends[segment, 0].tolist(), tubes.radii[segment].tolist()
        dx, dy, dz = (tubes.ends[segment, 1] - start).tolist()
        x, y, z = index[box[0], None, None] - start[0], index[box[1], None] - start[1], index[box[2]] - start[2]
        position = np.clip((x * dx + y * dy + z * dz) / (dx * dx + dy * dy + dz * dz + 1e-9), 0, 1)
        x, y, z = x - position * dx, y - position * dy, z - position * dz
        squared_distance = x * x + y * y + z * z
        if log_ratios[segment] > 0:
            nx, ny, nz = (tubes.flattening[segment] / log_ratios[segment]).tolist()
            ratio = float(np.exp(log_ratios[segment]))
            squared_distance = squared_distance / ratio + (x * nx + y * ny + z * nz) ** 2 * (ratio - 1 / ratio)
        local_radius = start_radius + position * (end_radius - start_radius)
        surface_distance = np.sqrt(squared_distance) - local_radius
        np.copyto(radius[box], local_radius, where=surface_distance < distance[box])
        np.minimum(distance[box], surface_distance, out=distance[box])
    return distance, radius


def compute_sparse_distance_field(
    tubes: Tubes, shape: tuple[int, ...], margin: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (N,) flat indices of the voxels near `tubes`, and both arrays of `compute_distance_field` there."""
    distance, radius = compute_distance_field(tubes, shape, margin)
    indices = np.flatnonzero(distance < FAR_DISTANCE)
    return indices, distance.take(indices), radius.take(indices)


def compute_occupancy(distance: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Return the fraction of each voxel inside a tube, from a distance field and radii in voxels.

    The sum over a cross-section equals its true area, however thin the tube is.
    """
    rendered_radius = np.maximum(radius, MIN_RENDERED_RADIUS)
    return np.clip(0.5 - distance + rendered_radius - radius, 0, 1) * radius**2 / (rendered_radius**2 + 1 / 12)


def compute_subvoxel_occupancy(tubes: Tubes, shape: tuple[int, ...]) -> np.ndarray:
    """Return the float32 occupancy of a grid of `shape` by tubes thinner than a voxel, without a distance field."""
    points, radii, lengths = tubes.sample_centerlines(0.25)
    voxels = np.rint(points).astype(int)
    is_inside = ((voxels >= 0) & (voxels < shape)).all(1)
    occupancy = np.zeros(shape, np.float32)
    np.add.at(occupancy, tuple(voxels[is_inside].T), (np.pi * radii**2 * lengths)[is_inside].astype(np.float32))
    return occupancy
