"""Simulated parenchymal disease inserted into patches of real lung. The airway label stays valid."""

import numpy as np
from scipy import ndimage

from .tissue import AIR_HU, SOFT_TISSUE_HU, draw_log_uniform, generate_smooth_noise
from .tubes import Tubes, compute_distance_field, compute_occupancy


def add_opacity(hu: np.ndarray, label: np.ndarray, voxel_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Replace part of the air outside the lumen with tissue: evenly as in expiration, or in patches as in pneumonia.

    `hu` and `label` are (X, Y, Z) with isotropic voxels of `voxel_mm`. Returns the new HU.
    """
    noise = generate_smooth_noise(hu.shape, rng.uniform(8, 30) / voxel_mm, rng)
    if rng.random() < 0.6:
        tissue_fraction = rng.uniform(0.03, 0.3) * (1 + rng.uniform(0, 0.5) * noise).clip(0, 2)
    else:
        tissue_fraction = rng.uniform(0.25, 1) * (rng.uniform(1, 3) * (noise + rng.uniform(-1, 0.7))).clip(0, 1)
    non_lumen_fraction = 1 - ndimage.gaussian_filter((label == 1).astype(np.float32), 0.7)
    smoothed_hu = ndimage.gaussian_filter(hu, 0.6)  # the residual is mostly noise, which an opacity keeps
    return hu + tissue_fraction * non_lumen_fraction * (SOFT_TISSUE_HU - smoothed_hu).clip(0)


def add_cysts(hu: np.ndarray, label: np.ndarray, voxel_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Draw thin-walled cysts in aerated lung, up to the airways' walls. Arguments and result as for `add_opacity`."""
    smoothed_hu = ndimage.gaussian_filter(hu, 0.7)
    typical_radius = draw_log_uniform(1.5, 7, rng) / voxel_mm
    cyst_count = int(np.clip(rng.uniform(0.02, 0.35) * hu.size / (5 * typical_radius**3), 1, 200))
    centers = rng.uniform(0, hu.shape, (cyst_count, 3))
    radii = typical_radius * np.exp(rng.normal(0, 0.35, (cyst_count, 1))) * rng.uniform(0.7, 1, (cyst_count, 2))
    cysts = Tubes.from_circular(centers[:, None] + 0.4 * radii[..., None] * rng.normal(size=(cyst_count, 2, 3)), radii)
    distance, radius = compute_distance_field(cysts[smoothed_hu[tuple(centers.astype(int).T)] < -650], hu.shape, 3)
    distance += 0.12 * typical_radius * generate_smooth_noise(hu.shape, 1.5 * typical_radius, rng)
    wall_hu = (1 - np.abs(distance - 0.5)).clip(0) * rng.uniform(0, 450)
    is_lung = (ndimage.uniform_filter(smoothed_hu, 5) < -550) & ~ndimage.maximum_filter(label == 1, 5)
    delta_hu = is_lung * (compute_occupancy(distance, radius) * (AIR_HU + 15 - smoothed_hu) + wall_hu)
    return hu + ndimage.gaussian_filter(delta_hu, rng.uniform(0.5, 0.8))
