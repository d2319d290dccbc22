"""Cross-sections of the lumen, measured by casting rays perpendicular to the centerline."""

from dataclasses import dataclass

import numpy as np

from ...utils.chunks import map_chunks
from ...utils.vectors import normalize_vectors
from .lumen import Lumen

RAY_STEP_VOXELS = 0.5
STEPS_PAST_WALL = 2  # steps that a ray continues past the wall while the interpolated mask falls to zero
LONG_RAY_VOXELS = 5  # longer rays start near the wall, to save time
INSCRIBED_CIRCLE_ITERATIONS = 8
RAYS_PER_CHUNK = 1 << 15


@dataclass(frozen=True)
class CrossSections:
    """The cross-sections at N points, each sampled by R rays."""

    ray_directions: np.ndarray  # (N, R, 3) unit vectors
    ray_lengths_mm: np.ndarray  # (N, R) distance to the wall, or the search limit if none was hit
    area_mm2: np.ndarray  # (N,)
    is_closed: np.ndarray  # (N,) every ray hit the wall

    @property
    def diameters_mm(self) -> np.ndarray:
        """(N,) diameter of the circle with the same area."""
        return 2 * np.sqrt(self.area_mm2 / np.pi)

    @property
    def centroid_offsets_mm(self) -> np.ndarray:
        """(N, 3) vector from each point to the centroid of its cross-section."""
        moments = np.einsum("pr,prk->pk", self.ray_lengths_mm**3, self.ray_directions)
        return 2 / 3 * moments / ((self.ray_lengths_mm**2).sum(1, keepdims=True) + 1e-9)

    @property
    def widths_mm(self) -> np.ndarray:
        """(N,) diameter of the largest inscribed circle, found by hill climbing in the complex plane."""
        wall_points = (self.ray_lengths_mm * _compute_roots_of_unity(self.ray_lengths_mm.shape[1])).astype(np.complex64)
        center, radius_mm = np.zeros((len(wall_points), 1), np.complex64), self.ray_lengths_mm.min(1, keepdims=True)
        step_mm = (np.median(self.ray_lengths_mm, 1, keepdims=True) - radius_mm) / 2
        for _ in range(INSCRIBED_CIRCLE_ITERATIONS):
            wall_offsets = center - wall_points
            distances_mm = np.abs(wall_offsets) + 1e-6
            repulsion = (wall_offsets * (distances_mm.min(1, keepdims=True) / distances_mm) ** 8).sum(1, keepdims=True)
            displacement = repulsion / (np.abs(repulsion) + 1e-9) * np.minimum(step_mm, radius_mm / 2)
            candidate = (center + displacement).astype(np.complex64)
            candidate_radius_mm = np.abs(candidate - wall_points).min(1, keepdims=True)
            is_larger = candidate_radius_mm > radius_mm
            center, radius_mm = np.where(is_larger, candidate, center), np.maximum(candidate_radius_mm, radius_mm)
            step_mm = np.where(is_larger, step_mm, step_mm / 2)
        return 2 * radius_mm[:, 0]


def compute_cross_sections(
    lumen: Lumen, points: np.ndarray, tangents: np.ndarray, limit_mm: np.ndarray, *, ray_count: int
) -> CrossSections:
    """Measure the lumen in the plane perpendicular to each tangent.

    Args:
        lumen: the mask.
        points: (N, 3) positions in local millimeters.
        tangents: (N, 3) unit normals of the planes.
        limit_mm: (N,) maximum ray length.
        ray_count: rays per cross-section. An odd count avoids aliasing with the voxel grid.
    """
    directions = compute_radial_directions(tangents, ray_count)
    # Wall distances are measured to face centers, so a voxel's corner can be closer by almost one voxel.
    skip_mm, is_long = np.zeros(len(points)), limit_mm > LONG_RAY_VOXELS * lumen.max_spacing_mm
    skip_mm[is_long] = (lumen.compute_wall_distance(points[is_long]) - lumen.max_spacing_mm).clip(0)
    lengths_mm, moments_mm2 = np.empty((2, len(points), ray_count))

    def measure_chunk(chunk: slice) -> None:
        origins, *bounds_mm = (np.repeat(values[chunk], ray_count, 0) for values in (points, skip_mm, limit_mm))
        results = cast_rays(lumen, origins, directions[chunk].reshape(-1, 3), *bounds_mm)
        lengths_mm[chunk], moments_mm2[chunk] = np.reshape(results, (2, -1, ray_count))

    map_chunks(measure_chunk, len(points), RAYS_PER_CHUNK // ray_count)
    # Bound the integral: along a thin web, the occupancy never falls to zero past the wall.
    moments_mm2 = np.minimum(moments_mm2, lengths_mm**2 / 2 + lumen.mean_spacing_mm**2 / 3)
    is_closed = lengths_mm.max(1) < limit_mm
    return CrossSections(directions, lengths_mm, 2 * np.pi * moments_mm2.mean(1), is_closed)


def compute_radial_directions(tangents: np.ndarray, count: int) -> np.ndarray:
    """Return (N, count, 3) evenly spaced unit vectors perpendicular to each of the (N, 3) unit `tangents`."""
    normals = normalize_vectors(np.cross(tangents, np.eye(3)[np.abs(tangents).argmin(1)]))
    phases = _compute_roots_of_unity(count)[:, None]
    return phases.real * normals[:, None] + phases.imag * np.cross(tangents, normals)[:, None]


def cast_rays(
    lumen: Lumen, origins: np.ndarray, directions: np.ndarray, skip_mm: np.ndarray, limit_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """March rays through the interpolated mask until they leave it.

    Args:
        lumen: the mask.
        origins: (N, 3) positions in local millimeters.
        directions: (N, 3) unit vectors.
        skip_mm: (N,) initial length that is known to be inside, and is not sampled.
        limit_mm: (N,) maximum length.

    Returns:
        The (N,) distance in mm to the 0.5 isosurface, or `limit_mm` if there is none, and the (N,) integral of
        occupancy times distance in mm². The integral includes the partial-volume boundary, because the area within the
        isosurface underestimates thin tubes.
    """
    # `take` copies the whole array if it is not C-contiguous.
    starts, slopes = (np.ascontiguousarray(lumen.mm_to_voxels(vectors).T) for vectors in (origins, directions))
    steps_mm = RAY_STEP_VOXELS / np.maximum(np.linalg.norm(slopes, axis=0), 1 / lumen.max_spacing_mm)
    lengths_mm, moments_mm2 = limit_mm.astype(float), skip_mm**2 / 2
    active_rays, distance_mm = np.arange(len(origins)), skip_mm + steps_mm / 2
    previous_occupancy, steps_past_wall = np.ones(len(active_rays), np.float32), np.zeros(len(active_rays), np.int8)
    while len(active_rays):
        occupancy = lumen.sample_occupancy(starts.take(active_rays, 1) + slopes.take(active_rays, 1) * distance_mm)
        # Occupancy that rises again past the wall belongs to another branch.
        occupancy = np.where(steps_past_wall > 0, np.minimum(occupancy, previous_occupancy), occupancy)
        step_mm = steps_mm[active_rays]
        moments_mm2[active_rays] += occupancy * distance_mm * step_mm
        hit_indices = np.flatnonzero((occupancy < 0.5) & (steps_past_wall == 0))
        overshoot_mm = (
            step_mm[hit_indices]
            * (0.5 - occupancy[hit_indices])
            / (previous_occupancy[hit_indices] - occupancy[hit_indices])
        )
        lengths_mm[active_rays[hit_indices]] = (distance_mm[hit_indices] - overshoot_mm).clip(0)
        steps_past_wall += occupancy < 0.5
        remaining_indices = np.flatnonzero(
            (occupancy > 0.02) & (steps_past_wall <= STEPS_PAST_WALL) & (distance_mm < limit_mm[active_rays])
        )
        active_rays, distance_mm = active_rays[remaining_indices], (distance_mm + step_mm)[remaining_indices]
        previous_occupancy, steps_past_wall = occupancy[remaining_indices], steps_past_wall[remaining_indices]
    return lengths_mm, moments_mm2


def _compute_roots_of_unity(count: int) -> np.ndarray:
    return np.exp(2j * np.pi * np.arange(count) / count)
