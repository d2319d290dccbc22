"""Simulated small airways inserted into real lung: the labels are exact, and the texture and noise are real."""

import numpy as np
from scipy import ndimage

from ..utils.vectors import draw_perpendicular, normalize_vectors
from .anatomy import build_companion_arteries
from .branching import Branching
from .labelling import Labelling
from .tissue import AIR_HU, Tissues, compute_wall_fractions
from .tubes import Tubes, compute_distance_field, compute_occupancy

ROOT_RADII_MM = (0.75, 1.7)
MIN_LABELED_RADIUS_MM, MIN_RADIUS_MM = 0.6, 0.42
MIN_UNRESOLVED_FRACTION = 0.88  # of the labeling threshold; thinner airways are background
MAX_AERATED_HU = -500
OSTIUM_LENGTH_MM = 4  # the initial length of a graft that may lie in its parent's lumen and wall
MAX_ATTEMPTS, MAX_BRANCH_COUNT = 4, 14
# Some grafts are vessels only, so that the network cannot use the insertion itself as evidence of an airway.
VESSEL_ONLY_PROBABILITY = 0.25


def insert_grafts(
    hu: np.ndarray,
    airway: np.ndarray,
    count: int,
    voxel_mm: float,
    slice_mm: float,
    labelling: Labelling,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Insert up to `count` subtrees into the aerated lung of an (X, Y, Z) patch with isotropic voxels of `voxel_mm`.

    Args:
        airway: boolean mask of the patch's airways. A subtree starts in it, or enters through a face of the patch.
        slice_mm: the scan's slice spacing, which sets the blur along z.

    Returns:
        The new HU, the mask of the inserted lumen, and the mask of inserted lumen that is too thin to label.
    """
    smoothed_hu = ndimage.gaussian_filter(hu, 0.7)
    is_aerated, affine = (smoothed_hu < MAX_AERATED_HU) & ~airway, np.diag([voxel_mm] * 3 + [1])
    bronchi: list[Tubes] = []
    vessels: list[Tubes] = []
    for _ in range(MAX_ATTEMPTS * count):
        is_vessel = rng.random() < VESSEL_ONLY_PROBABILITY
        start, direction = _draw_root(airway if not is_vessel and rng.random() < 0.6 else None, hu.shape, rng)
        subtree = _grow_subtree(start * voxel_mm, direction, is_aerated, voxel_mm, rng)
        if count and len(subtree.parents) > 2:
            count -= 1
            bend_noise = rng.normal(0, 0.5, subtree.nodes_mm.shape)
            (vessels if is_vessel else bronchi).append(subtree.to_tubes(bend_noise))
            if rng.random() < 0.8:
                vessels.append(build_companion_arteries(subtree, rng).to_tubes(bend_noise))
    tissues, rendered_hu, in_plane_mm = Tissues.draw_random(rng), smoothed_hu.copy(), rng.uniform(0.35, 0.58)
    lumen = unresolved = np.zeros(hu.shape, bool)
    if vessels:
        blood_fraction = compute_occupancy(
            *compute_distance_field(Tubes.concatenate(*vessels).to_voxels(affine, hu.shape), hu.shape, 1)
        )
        rendered_hu += blood_fraction * ~airway * (tissues.blood_hu - rendered_hu)
    if bronchi:
        distance, radius = compute_distance_field(
            Tubes.concatenate(*bronchi).to_voxels(affine, hu.shape), hu.shape, 2.5
        )
        outer_fraction, wall_fraction = compute_wall_fractions(
            distance, radius, tissues.wall_scale, tissues.thin_wall_mass, voxel_mm
        )
        rendered_hu += ~airway * (outer_fraction * (AIR_HU - rendered_hu) + wall_fraction * (tissues.wall_hu - AIR_HU))
        rendered_hu += (
            compute_occupancy(distance, radius) * rng.uniform(0, 40) * ~airway
        )  # scatter brightens a real lumen
        threshold_mm = labelling.compute_threshold_mm(in_plane_mm, tissues.wall_scale * tissues.thin_wall_mass)
        is_labeled = radius * voxel_mm >= (threshold_mm or MIN_LABELED_RADIUS_MM)
        is_borderline = ~is_labeled & (radius * voxel_mm >= MIN_UNRESOLVED_FRACTION * (threshold_mm or 0))
        lumen = labelling.label_lumen(distance, radius, voxel_mm) & is_labeled
        unresolved = (distance < 0.7) & is_borderline
    blur_mm = np.array([in_plane_mm, in_plane_mm, max(rng.uniform(0.38, 0.58), 0.42 * slice_mm)])
    return hu + ndimage.gaussian_filter(rendered_hu - smoothed_hu, blur_mm / voxel_mm), lumen, unresolved


def _draw_root(
    airway: np.ndarray | None, shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a voxel of `airway`, or of a face if there is none, and a direction into the patch."""
    size = np.array(shape)
    if airway is not None and len(voxels := np.flatnonzero(airway)):
        start = np.array(np.unravel_index(rng.choice(voxels), shape), float)
    else:
        start, axis = size * rng.random(3), rng.integers(3)
        start[axis] = rng.choice([-2, size[axis] + 1])
    return start, normalize_vectors(size * rng.uniform(0.15, 0.85, 3) - start)


def _grow_subtree(
    start_mm: np.ndarray, direction: np.ndarray, is_aerated: np.ndarray, voxel_mm: float, rng: np.random.Generator
) -> Branching:
    """Grow long, nearly straight branches with asymmetric bifurcations, like peripheral bronchi, in aerated voxels."""
    nodes, parents, radii = [start_mm], [0], [rng.uniform(*ROOT_RADII_MM)]
    queue = [(0, direction, radii[0])]
    while queue and len(nodes) <= MAX_BRANCH_COUNT:
        parent, preferred_direction, radius = queue.pop(0)
        for attempt in range(MAX_ATTEMPTS):
            direction = normalize_vectors(preferred_direction + rng.normal(0, 0.15 * attempt, 3))
            length_mm = rng.uniform(4, 12 + 6 * radius)
            steps_mm = np.arange(OSTIUM_LENGTH_MM if parent == 0 else 1, length_mm + 1, voxel_mm)
            path = np.rint((nodes[parent] + np.outer(steps_mm, direction)) / voxel_mm).astype(int)
            is_inside = ((path >= 0) & (path < is_aerated.shape)).all(1)
            if np.count_nonzero(~is_aerated[tuple(path[is_inside].T)]) <= 1:
                break
        else:
            continue
        nodes.append(nodes[parent] + length_mm * direction)
        parents.append(parent)
        radii.append(radius)
        normal = draw_perpendicular(direction, rng)
        for angle, ratio in (rng.uniform((0.05, 0.78), (0.45, 0.97)), rng.uniform((-1.2, 0.55), (-0.35, 0.85))):
            if is_inside[-1] and ratio * radius >= MIN_RADIUS_MM:
                queue.append((len(nodes) - 1, np.cos(angle) * direction + np.sin(angle) * normal, ratio * radius))
    return Branching(np.array(nodes), np.array(parents), np.array(radii))
