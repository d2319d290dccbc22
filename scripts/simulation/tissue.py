"""Rendering a chest's geometry to true densities on an isotropic grid, before any scanner blur."""

from dataclasses import dataclass

import numpy as np
import torch

from ..utils.resampling import resample_box
from ..utils.vectors import normalize_vectors
from .anatomy import Chest
from .disease import DiseasedChest
from .labelling import TRUE_LUMEN, Labelling
from .tubes import (
    MIN_RENDERED_RADIUS,
    Tubes,
    compute_distance_field,
    compute_occupancy,
    compute_sparse_distance_field,
    compute_subvoxel_occupancy,
)

AIR_HU, FAT_HU, SOFT_TISSUE_HU, BONE_HU = -1000.0, -100.0, 40.0, 450.0
OUTLINE_STRIDE = 4  # the smooth organ outlines are evaluated at this stride in voxels, and interpolated
MIN_CUFFED_RADIUS_MM = 1.7
FULL_WALL_RADIUS_MM = 2.3  # below this radius, real walls have less mass than 0.2 mm + 0.2 r of soft tissue
TUBE_WALL_MM = 1.3


@dataclass(frozen=True)
class Tissues:
    """The densities of one patient. The defaults are healthy, at full inspiration.

    Attributes:
        mottle_hu: standard deviation of the parenchyma's texture.
        wall_scale: airway wall thickness, relative to 0.2 mm + 0.2 r.
        thin_wall_mass: the fraction of the nominal wall mass that the thinnest airways have; about 0.5 in real scans.
        emphysema, ground_glass, consolidation: extent of each, from 0 (none) to 1 (most of the lung).
        cysts: whether `Chest.cysts` are rendered.
        cuff_mm: thickness of soft tissue around the larger bronchi, as from hilar nodes or a tumor.
        septa: tissue fraction of fissures and septal lines.
        cloth: density of the clothing around the body, relative to water.
    """

    lung_hu: float = -860
    mottle_hu: float = 18
    blood_hu: float = 45
    wall_hu: float = 0
    wall_scale: float = 1.0
    thin_wall_mass: float = 1.0
    emphysema: float = 0
    ground_glass: float = 0
    consolidation: float = 0
    cysts: bool = False
    cuff_mm: float = 0
    septa: float = 0
    septal_spacing_mm: float = 40
    cloth: float = 0

    @classmethod
    def draw_random(cls, rng: np.random.Generator) -> "Tissues":
        """Draw a patient, who may have contrast and lung disease."""

        def draw_or_zero(probability: float, low: float, high: float) -> float:
            return rng.uniform(low, high) * (rng.random() < probability)

        lung_hu = rng.triangular(-985, -890, -760) + draw_or_zero(0.12, 50, 220)
        return cls(
            lung_hu=lung_hu,
            mottle_hu=(lung_hu - AIR_HU) * rng.uniform(0.08, 0.36),
            blood_hu=45 + draw_or_zero(0.5, 50, 400),
            wall_hu=rng.uniform(-150, 80),
            wall_scale=draw_log_uniform(0.7, 1.45, rng),
            thin_wall_mass=draw_log_uniform(0.3, 1.15, rng),
            emphysema=draw_or_zero(0.25, 0.1, 1),
            ground_glass=draw_or_zero(0.15, 0.1, 1),
            consolidation=draw_or_zero(0.07, 0.1, 0.8),
            cysts=rng.random() < 0.2,
            septa=draw_or_zero(0.45, 0.04, 0.3),
            septal_spacing_mm=draw_log_uniform(6, 60, rng),
            cloth=draw_or_zero(0.6, 0.05, 0.6),
        )


def draw_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    """Draw a number between `low` and `high` whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate_smooth_noise(shape: tuple[int, ...], feature_size: float, rng: np.random.Generator) -> np.ndarray:
    """Return float32 noise of `shape` with about unit variance and features `feature_size` voxels across."""
    coarse_noise = torch.from_numpy(
        rng.standard_normal([int(size / feature_size) + 3 for size in shape], dtype=np.float32)
    )
    noise = resample_box(coarse_noise, np.full(3, 1 / feature_size), rng.random(3) * feature_size, shape)
    return noise.mul_(1.3).numpy()


def compute_wall_fractions(
    distance: np.ndarray, radius: np.ndarray, wall_scale: np.ndarray | float, thin_wall_mass: float, voxel_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Rasterize airway walls from a distance field and its radii, both in voxels.

    CT shows only the mass of a thin wall, so a light wall is made thinner and less dense by equal factors.

    Returns:
        The fraction of each voxel inside the wall's outer surface, and the fraction that is wall tissue.
    """
    thinness = ((FULL_WALL_RADIUS_MM - radius * voxel_mm) / (FULL_WALL_RADIUS_MM - 1)).clip(0, 1)
    factor = 1 + thinness * (thin_wall_mass**0.5 - 1)
    thickness = np.minimum(0.2 / voxel_mm + 0.2 * radius, 1.6 / voxel_mm) * wall_scale * factor
    outer_fraction = compute_occupancy(distance - thickness, radius + thickness)
    return outer_fraction, (outer_fraction - compute_occupancy(distance, radius)) * factor


def render_chest(
    chest: Chest,
    tissues: Tissues,
    affine: np.ndarray,
    shape: tuple[int, ...],
    rng: np.random.Generator,
    labelling: Labelling = TRUE_LUMEN,
) -> tuple[np.ndarray, np.ndarray]:
    """Render a chest on an isotropic grid, which the voxel-to-RAS `affine` may rotate.

    Returns:
        The float32 HU and the boolean airway label, both of `shape`.
    """
    voxel_mm = float(np.linalg.norm(affine[:3, 0]))
    hu = _render_organs(chest, tissues, affine, shape, rng).ravel()  # tubes change only the voxels near them

    def rasterize_tubes(tubes: Tubes, margin: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return compute_sparse_distance_field(tubes.to_voxels(affine, shape), shape, margin)

    def draw_noise(feature_mm: float) -> np.ndarray:
        return generate_smooth_noise(shape, feature_mm / voxel_mm, rng)

    def blend_density(indices: np.ndarray, fraction: np.ndarray, value_hu: float) -> None:
        hu[indices] += fraction * (value_hu - hu[indices])

    def blend_dense(fraction: np.ndarray, value_hu: float) -> None:
        indices = np.flatnonzero(fraction != 0)
        blend_density(indices, fraction.take(indices), value_hu)

    def blend_solid(indices: np.ndarray, distance: np.ndarray, radius: np.ndarray, value_hu: float) -> None:
        blend_density(indices, compute_occupancy(distance, radius), value_hu)

    def blend_hollow(
        indices: np.ndarray, distance: np.ndarray, radius: np.ndarray, wall_factor: float, is_cyst: bool = False
    ) -> None:
        wall_scale = wall_factor * (tissues.wall_scale * np.exp(0.22 * wall_noise.take(indices)))
        if is_cyst:  # its wall stays thin, however large it is
            wall_scale = wall_scale / np.maximum(1, radius * voxel_mm / 1.2)
        outer_fraction, wall_fraction = compute_wall_fractions(
            distance, radius, wall_scale, tissues.thin_wall_mass, voxel_mm
        )
        hu[indices] += outer_fraction * (AIR_HU - hu[indices]) + wall_fraction * (tissues.wall_hu - AIR_HU)

    blend_solid(*rasterize_tubes(chest.soft_tissue, 1), SOFT_TISSUE_HU)
    if tissues.cuff_mm:
        cuff = tissues.cuff_mm / voxel_mm
        cuffed_airways = chest.airways[chest.airways.radii.min(1) > MIN_CUFFED_RADIUS_MM]
        cuffed_airways = cuffed_airways.replace_radii(cuffed_airways.radii + tissues.cuff_mm)
        indices, distance, _ = rasterize_tubes(cuffed_airways, cuff + 1)
        lobulation = 0.4 * cuff * draw_noise(12).take(indices).clip(-2, 2)
        blend_density(indices, (0.5 - distance + lobulation).clip(0, 1), SOFT_TISSUE_HU)
    blend_dense(_compute_blood_fraction(chest.vessels.to_voxels(affine, shape), shape), tissues.blood_hu)
    blend_solid(*rasterize_tubes(chest.esophageal_air, 1), AIR_HU)

    wall_noise = draw_noise(3)
    unlabeled_tubes = Tubes.concatenate(chest.bronchioles, chest.cysts) if tissues.cysts else chest.bronchioles
    blend_hollow(*rasterize_tubes(unlabeled_tubes, 2.5), 1, is_cyst=True)
    if isinstance(chest, DiseasedChest):
        blend_hollow(*rasterize_tubes(chest.honeycomb, 1 + 2.6 / voxel_mm), 1.5)
        if len(chest.diffuse_cysts.ends):
            blend_hollow(*rasterize_tubes(chest.diffuse_cysts, 2.5), rng.uniform(0.2, 1.3), is_cyst=True)
    indices, distance, radius = rasterize_tubes(chest.airways, 1 + 2.6 / voxel_mm)
    # Cartilage rings and folds roughen the lumen without changing its mean radius.
    distance += np.minimum(0.06 * radius, 0.3 / voxel_mm) * draw_noise(4).take(indices)
    blend_hollow(indices, distance, radius, 1)
    label = np.zeros(hu.shape, bool)
    label[indices] = labelling.label_lumen(distance, radius, voxel_mm)
    if isinstance(chest, DiseasedChest):
        indices, distance, radius = rasterize_tubes(chest.obstructions, 1)
        blend_solid(indices, distance, radius, SOFT_TISSUE_HU)
        label[indices] &= distance > 0
        blend_dense(_compute_tube_wall_fraction(chest, affine, shape), rng.uniform(0, 500))
    return hu.reshape(shape), label.reshape(shape)


def _compute_blood_fraction(vessels: Tubes, shape: tuple[int, ...]) -> np.ndarray:
    is_subvoxel = vessels.radii[:, 0] < 1.3 * MIN_RENDERED_RADIUS
    indices, distance, radius = compute_sparse_distance_field(vessels[~is_subvoxel], shape, 1)
    fraction = compute_subvoxel_occupancy(vessels[is_subvoxel], shape)
    fraction.put(indices, np.maximum(fraction.take(indices), compute_occupancy(distance, radius)))
    return fraction.clip(max=1, out=fraction)


def _compute_tube_wall_fraction(chest: DiseasedChest, affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    half_wall = TUBE_WALL_MM / float(np.linalg.norm(affine[:3, 0])) / 2
    distance, _ = compute_distance_field(chest.tracheal_tube.to_voxels(affine, shape), shape, 2 * half_wall + 1)
    fraction = (0.5 + half_wall - np.abs(distance - half_wall)).clip(0, 1)
    if chest.is_tube_open:
        start, tip = (chest.tracheal_tube.ends[-1] - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T
        beyond_tip = (np.moveaxis(np.indices(shape, np.float32), 0, -1) - tip) @ normalize_vectors(tip - start)
        fraction *= (0.5 - beyond_tip).clip(0, 1)
    return fraction


def _render_organs(
    chest: Chest, tissues: Tissues, affine: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Return the HU of the body, heart, spine, lungs and exterior."""
    voxel_mm, thorax = float(np.linalg.norm(affine[:3, 0])), chest.thorax
    coarse_indices = np.indices([size // OUTLINE_STRIDE + 2 for size in shape]) * OUTLINE_STRIDE
    points_mm = np.moveaxis(coarse_indices, 0, -1) @ affine[:3, :3].T + affine[:3, 3]
    # The operations are in place, because allocating a whole chest's temporary array takes longer than filling it.
    noise = torch.from_numpy(generate_smooth_noise(shape, 12 / voxel_mm, rng))
    hu = noise.mul_(3).add_(0.5).clamp_(0, 1).mul_(SOFT_TISSUE_HU - FAT_HU).add_(FAT_HU).numpy()
    layers = [
        (thorax.compute_heart_distance_mm(points_mm), lambda: np.float32(tissues.blood_hu)),
        (thorax.compute_spine_distance_mm(points_mm), lambda: np.float32(BONE_HU)),
        (thorax.compute_lung_distance_mm(points_mm), lambda: _render_parenchyma(tissues, shape, voxel_mm, rng)),
        (-thorax.compute_body_distance_mm(points_mm), lambda: _render_exterior(tissues, shape, voxel_mm, rng)),
    ]
    for distance_mm, render_layer in layers:
        if distance_mm.min() < voxel_mm:
            step = np.full(3, 1 / OUTLINE_STRIDE)
            distance = resample_box(torch.from_numpy(distance_mm / voxel_mm), step, [0] * 3, shape)
            fraction, layer_hu = distance.neg_().add_(0.5).clamp_(0, 1).numpy(), np.broadcast_to(render_layer(), shape)
            for hu_slice, fraction_slice, layer_slice in zip(hu, fraction, layer_hu, strict=True):
                hu_slice += fraction_slice * (layer_slice - hu_slice)
    return hu


def _render_parenchyma(
    tissues: Tissues, shape: tuple[int, ...], voxel_mm: float, rng: np.random.Generator
) -> np.ndarray:
    def draw_noise(feature_mm: float) -> np.ndarray:
        return generate_smooth_noise(shape, feature_mm / voxel_mm, rng)

    def draw_regions(extent: float, feature_mm: float, sharpness: float) -> np.ndarray:
        return (sharpness * (draw_noise(feature_mm) + 2.4 * extent - 1.8)).clip(0, 1)

    hu = tissues.lung_hu + tissues.mottle_hu * (
        draw_noise(rng.uniform(1.2, 2.5)) + 0.7 * draw_noise(rng.uniform(6, 20))
    )
    if tissues.ground_glass:
        hu += rng.uniform(100, 400) * draw_regions(tissues.ground_glass, rng.uniform(6, 25), 1)
    if tissues.emphysema:
        hu += (AIR_HU + 10 - hu) * draw_regions(tissues.emphysema, rng.uniform(2.5, 12), 3)
    if tissues.consolidation:
        hu += (SOFT_TISSUE_HU - hu) * draw_regions(tissues.consolidation, rng.uniform(12, 30), 3)
    if tissues.septa:
        hu += (SOFT_TISSUE_HU - hu) * tissues.septa * _generate_sheets(shape, tissues.septal_spacing_mm / voxel_mm, rng)
    return hu.clip(AIR_HU, out=hu)


def _render_exterior(tissues: Tissues, shape: tuple[int, ...], voxel_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Return the HU of room air with folds of clothing."""
    cloth = tissues.cloth * _generate_sheets(shape, 25 / voxel_mm, rng) if tissues.cloth else np.zeros(1)
    return AIR_HU * (1 - cloth)


def _generate_sheets(shape: tuple[int, ...], spacing: float, rng: np.random.Generator) -> np.ndarray:
    """Return the occupancy of curved, incomplete surfaces about one voxel thick and `spacing` voxels apart."""
    distance = np.abs(generate_smooth_noise(shape, spacing, rng)) * (spacing / 1.3)
    return (1 - distance).clip(0) * (0.7 + 0.4 * generate_smooth_noise(shape, 12, rng)).clip(0, 1)
