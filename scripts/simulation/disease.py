"""Diseases and devices that change the airways' geometry or mimic it. Density-only diseases are in `tissue`.

Each function takes a chest, a (3,) position `near_mm` and a random generator, and returns a changed copy.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from ..errors import InputError
from ..utils.vectors import draw_perpendicular, normalize_vectors, project_perpendicular
from .anatomy import Chest
from .tubes import Tubes

NO_TUBES = Tubes.from_circular(np.zeros((0, 2, 3)), np.zeros((0, 2)))
MAX_DILATED_RADIUS_MM = 3.0  # bronchiectasis spares the lobar bronchi
CENTRAL_RADII_MM = (2.8, np.inf)
MIN_NARROWED_RADIUS_MM, MIN_SHORT_SEMIAXIS_MM = 1.4, 0.9  # a narrowed lumen stays resolvable


@dataclass(frozen=True)
class DiseasedChest(Chest):
    """A chest with additional structures.

    Attributes:
        obstructions: mucus, tumor or membrane. The lumen that they fill is background.
        tracheal_tube: the bore of the tube. The label remains the whole trachea.
        is_tube_open: whether the tube's tip is open rather than capped.
    """

    obstructions: Tubes = NO_TUBES
    honeycomb: Tubes = NO_TUBES
    tracheal_tube: Tubes = NO_TUBES
    is_tube_open: bool = False
    diffuse_cysts: Tubes = NO_TUBES


def add_bronchiectasis(chest: DiseasedChest, near_mm: np.ndarray, rng: np.random.Generator) -> DiseasedChest:
    """Dilate the small bronchi within a few centimeters, often with a varicose outline."""
    ends, radii = chest.airways.ends, chest.airways.radii
    weights = np.exp(-np.square(np.linalg.norm(ends - near_mm, axis=-1) / rng.uniform(30, 60)))
    # A function of position, so that adjacent segments agree at their common end.
    modulation = 1 + rng.uniform(0, 0.6) * np.sin(ends @ rng.normal(0, 0.4, 3))
    dilation_mm = rng.uniform(0.6, 2.2) * weights * modulation * (1 - radii / MAX_DILATED_RADIUS_MM).clip(0) ** 0.5
    return replace(chest, airways=chest.airways.replace_radii(radii + dilation_mm))


def add_plug(chest: DiseasedChest, near_mm: np.ndarray, rng: np.random.Generator) -> DiseasedChest:
    """Occlude a few millimeters of a bronchus with mucus."""
    center_mm, direction, radius_mm = _find_airway_point(chest, near_mm, (1.0, 3.2), rng)
    ends_mm = center_mm + np.outer((-1, 1), direction) * rng.uniform(0, 3)
    return _add_obstruction(chest, Tubes.from_polyline(ends_mm, np.full(2, 1.3 * radius_mm)))


def add_stenosing_mass(chest: DiseasedChest, near_mm: np.ndarray, rng: np.random.Generator) -> DiseasedChest:
    """Add a mass that protrudes into a large airway from one side."""
    center_mm, direction, radius_mm = _find_airway_point(chest, near_mm, (2.0, np.inf), rng)
    mass_radius_mm = radius_mm * rng.uniform(1, 2.5)
    center_mm = center_mm + draw_perpendicular(direction, rng) * (mass_radius_mm + radius_mm * rng.uniform(-0.45, 0.4))
    ends_mm = center_mm + np.outer((-1, 1), direction) * rng.uniform(0, 5)
    return _add_obstruction(chest, Tubes.from_polyline(ends_mm, np.full(2, mass_radius_mm)))


def add_honeycombing(chest: DiseasedChest, near_mm: np.ndarray, rng: np.random.Generator) -> DiseasedChest:
    """Add subpleural layers of packed, thick-walled cysts."""
    spacing_mm = rng.uniform(4.5, 9)
    lattice = np.indices((11, 11, 11)).reshape(3, -1).T - 5
    centers_mm = near_mm + spacing_mm * (lattice + rng.normal(0, 0.14, lattice.shape))
    depth_mm = -chest.thorax.compute_lung_distance_mm(centers_mm)
    centers_mm = centers_mm[(depth_mm > spacing_mm / 2) & (depth_mm < rng.uniform(12, 35))]
    ends_mm = centers_mm[:, None] + rng.normal(0, 0.1 * spacing_mm, (len(centers_mm), 2, 3))
    return replace(
        chest, honeycomb=Tubes.from_circular(ends_mm, spacing_mm * rng.uniform(0.25, 0.45, (len(centers_mm), 2)))
    )


def add_capped_tube(chest: DiseasedChest, near_mm: np.ndarray, rng: np.random.Generator) -> DiseasedChest:
    """Insert a tracheal tube whose closed tip lies above the carina. `near_mm` has no effect."""
    (top_mm, middle_mm), radius_mm = chest.airways.ends[0], chest.airways.radii[0].min()
    tip_mm = middle_mm * rng.uniform(0.3, 0.8)
    path_mm = np.stack([top_mm, middle_mm, tip_mm]) + rng.normal(0, 0.12 * radius_mm, 3)
    return replace(chest, tracheal_tube=Tubes.from_polyline(path_mm, np.full(3, radius_mm * rng.uniform(0.4, 0.5))))


def narrow_central_airway(chest: DiseasedChest, near_mm: np.ndarray, rng: np.random.Generator) -> DiseasedChest:
    """Narrow and flatten the trachea, a main or a lobar bronchus over 1 to 8 cm."""
    center_mm, _, _ = _find_airway_point(chest, near_mm, CENTRAL_RADII_MM, rng)
    is_central = chest.airways.radii.min(1) >= 2
    central_airways = chest.airways[is_central].subdivide(5.0)
    weights = np.exp(-np.square(np.linalg.norm(central_airways.ends - center_mm, axis=-1) / rng.uniform(6, 40)))
    radii_mm = np.maximum(central_airways.radii * rng.uniform(0.3, 0.9) ** weights, MIN_NARROWED_RADIUS_MM)
    short_axes = normalize_vectors(project_perpendicular(rng.normal(0, (0.6, 1, 0.4)), central_airways.directions))
    max_log_ratios = np.minimum(rng.uniform(0, 1.7), 2 * np.log(radii_mm.min(1) / MIN_SHORT_SEMIAXIS_MM))
    blend = weights.mean(1, keepdims=True)
    flattening = blend * short_axes * max_log_ratios[:, None] + (1 - blend) * central_airways.flattening
    return replace(
        chest, airways=Tubes.concatenate(Tubes(central_airways.ends, radii_mm, flattening), chest.airways[~is_central])
    )


def collapse_posterior_wall(chest: DiseasedChest, near_mm: np.ndarray, rng: np.random.Generator) -> DiseasedChest:
    """Bow the membranous wall of the trachea and main bronchi inwards, as in expiration: the lumen is a crescent."""
    central_airways = chest.airways[chest.airways.radii.min(1) >= 4]
    posterior = normalize_vectors(
        project_perpendicular(np.array([rng.normal(0, 0.2), -1, 0]), central_airways.directions)
    )
    relative_radius = rng.uniform(0.7, 1.2)
    offsets_mm = central_airways.radii * (relative_radius + rng.uniform(-0.25, 0.55))
    ends_mm = central_airways.ends + posterior[:, None] * offsets_mm[..., None]
    return _add_obstruction(chest, Tubes.from_circular(ends_mm, relative_radius * central_airways.radii))


def add_web(chest: DiseasedChest, near_mm: np.ndarray, rng: np.random.Generator) -> DiseasedChest:
    """Span a central airway with a membrane 1 to 3 mm thick that has an eccentric aperture."""
    center_mm, direction, radius_mm = _find_airway_point(chest, near_mm, CENTRAL_RADII_MM, rng)
    normal = normalize_vectors(direction + rng.normal(0, 0.15, 3))
    first_axis = draw_perpendicular(normal, rng)
    half_thickness_mm = rng.uniform(0.55, 1.5)
    aperture_mm = max(radius_mm * rng.uniform(0.25, 0.7), MIN_NARROWED_RADIUS_MM)
    aperture_center_mm = center_mm + first_axis * rng.uniform(0, 0.8) * (radius_mm - aperture_mm)
    angles = np.linspace(0, 2 * np.pi, 21)
    circle = np.outer(np.cos(angles), first_axis) + np.outer(np.sin(angles), np.cross(normal, first_axis))
    ring_radii_mm = np.arange(aperture_mm + half_thickness_mm, 2.2 * radius_mm, half_thickness_mm)
    rings = Tubes.concatenate(
        *(
            Tubes.from_polyline(aperture_center_mm + ring_mm * circle, np.full(21, half_thickness_mm))
            for ring_mm in ring_radii_mm
        )
    )
    return _add_obstruction(chest, rings[np.linalg.norm(rings.ends - center_mm, axis=-1).min(1) < 1.5 * radius_mm])


def add_open_tube(chest: DiseasedChest, near_mm: np.ndarray, rng: np.random.Generator) -> DiseasedChest:
    """Insert a tracheal tube whose open tip lies near the height of `near_mm`, and at least 15 mm above the carina."""
    (top_mm, middle_mm), radius_mm = chest.airways.ends[0], chest.airways.radii[0].min()
    tip_fraction = np.clip((near_mm[2] + rng.uniform(-35, 10)) / middle_mm[2], 15 / middle_mm[2], 0.9)
    offset_mm = normalize_vectors(rng.normal(0, (1, 1, 0))) * rng.uniform(0, 0.35) * radius_mm
    path_mm = np.stack([top_mm, middle_mm, middle_mm * tip_fraction]) + offset_mm
    bore = Tubes.from_polyline(path_mm, np.full(3, radius_mm * rng.uniform(0.35, 0.52)))
    return replace(chest, tracheal_tube=bore, is_tube_open=True)


def dilate_esophagus(chest: DiseasedChest, near_mm: np.ndarray, rng: np.random.Generator) -> DiseasedChest:
    """Replace the esophagus's air pockets with an irregular, continuous air column up to 3 cm wide."""
    z_mm = np.arange(135.0, -190, -8)
    modulation = 1 + 0.3 * np.sin(z_mm / rng.uniform(8, 30) + rng.uniform(0, 6)) + rng.normal(0, 0.1, len(z_mm))
    air_radii_mm = rng.uniform(4, 11) * modulation.clip(0.3)
    x_mm = rng.uniform(-12, 5) + 4 * np.sin(z_mm / rng.uniform(20, 50) + rng.uniform(0, 6))
    wall_mm = rng.uniform(1.8, 4)
    y_mm = 0.16 * z_mm.clip(0) - 1.15 * chest.airways.radii[0].max() - wall_mm - 0.85 * air_radii_mm
    path_mm = np.column_stack([x_mm, y_mm, z_mm]) + rng.normal(0, 0.7, (len(z_mm), 3))
    column = Tubes.from_polyline(path_mm, air_radii_mm)
    flattening = rng.normal((0, 0.5, 0), (0.4, 0.2, 0)) + rng.normal(0, (0.15, 0.15, 0), (len(z_mm) - 1, 3))
    wall = Tubes(column.ends, column.radii + wall_mm, flattening)
    air = Tubes(column.ends, column.radii, flattening)
    return replace(chest, soft_tissue=Tubes.concatenate(chest.soft_tissue, wall), esophageal_air=air)


def add_diffuse_cysts(chest: DiseasedChest, near_mm: np.ndarray, rng: np.random.Generator) -> DiseasedChest:
    """Scatter thin-walled cysts, some confluent, through the lung in a cube of 90 mm around `near_mm`."""
    typical_radius_mm = np.exp(rng.uniform(np.log(1.8), np.log(7)))
    cyst_count = min(round(rng.uniform(0.04, 0.45) * 90**3 / (5 * typical_radius_mm**3)), 1500)
    centers_mm = near_mm + rng.uniform(-45, 45, (cyst_count, 3))
    radii_mm = typical_radius_mm * np.exp(rng.normal(0, 0.35, (cyst_count, 1))) * rng.uniform(0.7, 1, (cyst_count, 2))
    cysts = Tubes.from_circular(
        centers_mm[:, None] + 0.4 * radii_mm[..., None] * rng.normal(size=(cyst_count, 2, 3)), radii_mm
    )
    return replace(
        chest, diffuse_cysts=cysts[chest.thorax.compute_lung_distance_mm(cysts.ends).max(1) < -0.6 * radii_mm.max(1)]
    )


Disease = Callable[[DiseasedChest, np.ndarray, np.random.Generator], DiseasedChest]

# The simulated benchmark cycles through `DISEASES`, so a new entry there would change its chests.
DISEASES: dict[str, Disease] = {
    "bronchiectasis": add_bronchiectasis,
    "plug": add_plug,
    "stenosis": add_stenosing_mass,
    "honeycombing": add_honeycombing,
    "intubation": add_capped_tube,
}
ALL_DISEASES: dict[str, Disease] = DISEASES | {
    "open_tube": add_open_tube,
    "dilated_esophagus": dilate_esophagus,
    "cystic_lung": add_diffuse_cysts,
    "web": add_web,
    "posterior_collapse": collapse_posterior_wall,
    "narrowing": narrow_central_airway,
}


def diseased(chest: Chest, names: Collection[str], near_mm: np.ndarray, rng: np.random.Generator) -> DiseasedChest:
    """Return a copy of `chest` with the named `ALL_DISEASES` around the (3,) position `near_mm`.

    The diseases are applied in the given order, except that "narrowing" is last.

    Raises:
        InputError: if a name is unknown.
    """
    if unknown_names := [name for name in names if name not in ALL_DISEASES]:
        raise InputError(f"diseases: must be among {', '.join(ALL_DISEASES)}, not {unknown_names[0]!r}")
    diseased_chest = DiseasedChest(**vars(chest))
    # Narrowing subdivides the trachea, whose first segment positions the tubes and the esophagus.
    for name in sorted(names, key=lambda name: name == "narrowing"):
        diseased_chest = ALL_DISEASES[name](diseased_chest, near_mm, rng)
    return diseased_chest


def _find_airway_point(
    chest: Chest, near_mm: np.ndarray, radius_range_mm: tuple[float, float], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return a centerline point of the nearest airway in `radius_range_mm`, and that airway's direction and radius."""
    radii_mm = chest.airways.radii.mean(1)
    airways = chest.airways[(radii_mm >= radius_range_mm[0]) & (radii_mm < radius_range_mm[1])]
    start, axis = airways.ends[:, 0], airways.ends[:, 1] - airways.ends[:, 0]
    position = ((near_mm + rng.normal(0, 3, 3) - start) * axis).sum(1) / np.square(axis).sum(1)
    points = start + position.clip(0, 1)[:, None] * axis
    nearest_index = np.linalg.norm(points - near_mm, axis=1).argmin()
    return points[nearest_index], normalize_vectors(axis[nearest_index]), airways.radii[nearest_index].mean()


def _add_obstruction(chest: DiseasedChest, obstruction: Tubes) -> DiseasedChest:
    return replace(chest, obstructions=Tubes.concatenate(chest.obstructions, obstruction))
