"""Simulated scans with their labels: whole chests and training patches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from ..utils.resampling import (
    apply_along_axes,
    compute_cubic_weights,
    compute_resampled_shape,
    resample_box,
    respace_affine,
)
from .anatomy import Chest, generate_chest
from .disease import diseased
from .labelling import TRUE_LUMEN, Labelling
from .scanner import Scanner
from .tissue import Tissues, render_chest
from .tubes import Tubes, compute_distance_field

GHOSTING_PROBABILITY = 0.12  # of a patch having the double image of cardiac motion


@dataclass(frozen=True)
class SimulatedScan:
    """A CT with its ground truth.

    Attributes:
        hu: (X, Y, Z) int16.
        label: boolean airway lumen on the same grid.
        affine: (4, 4) map from voxel indices to the chest's RAS millimeters.
    """

    hu: np.ndarray
    label: np.ndarray
    affine: np.ndarray
    chest: Chest


def simulate_scan(
    seed: int,
    *,
    chest: Chest | None = None,
    tissues: Tissues | None = None,
    scanner: Scanner | None = None,
    bounds_mm: np.ndarray | None = None,
) -> SimulatedScan:
    """Simulate a scan. By default it shows the whole, healthy chest of `seed` with a routine thin-slice protocol.

    Args:
        bounds_mm: (2, 3) lower and upper corner of the field of view.
    """
    rng = np.random.default_rng([seed, 1])
    chest, scanner = chest or generate_chest(seed), scanner or Scanner()
    low, high = chest.thorax.bounds_mm if bounds_mm is None else np.asarray(bounds_mm)
    voxel_mm = np.full(3, scanner.pixel_mm)
    affine = np.diag([*voxel_mm, 1.0])
    affine[:3, 3] = low
    hu, label = render_chest(chest, tissues or Tissues(), affine, tuple(((high - low) / voxel_mm).astype(int)), rng)
    image = scanner.acquire_scan(torch.from_numpy(hu), voxel_mm, rng)
    label = _resample_slices(label, scanner.slice_step_mm / scanner.pixel_mm, image.shape[2])
    return SimulatedScan(image.round_().short().numpy(), label, respace_affine(affine, scanner.spacing_mm), chest)


def simulate_patch(
    chest: Chest,
    shape: np.ndarray,
    grid_mm: np.ndarray,
    scanner: Scanner,
    rng: np.random.Generator,
    *,
    radial: bool = False,
    radii_mm: Sequence[float] | None = None,
    max_center_shift: float = 0.3,
    cuff_mm: Sequence[float] | None = None,
    diseases: Mapping[str, float] | None = None,
    bronchiole_label: int = 0,
    labelling: Labelling = TRUE_LUMEN,
    body_scale: Sequence[float] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Simulate a patch of `chest` with random tissues and a random pose.

    Args:
        shape: (3,) size of the label, in voxels of the (3,) spacing `grid_mm`.
        radial: add a label channel that falls from 1 on the centerlines to 0 at the widest airway's wall.
        radii_mm: center the patch on an airway with a radius in this range; None, anywhere in the field of view.
        max_center_shift: maximum shift of the sampled point from the patch's center, as a fraction of the patch's side.
        cuff_mm: range of `Tissues.cuff_mm`.
        diseases: the probability of each of `ALL_DISEASES` around the sampled point.
        bronchiole_label: the label value of airways that are too thin to be foreground.
        body_scale: range of the patient's size relative to an adult's.

    Returns:
        The HU on the scanner's grid, and the float label of shape (1, *shape), or (2, *shape) with `radial`.
    """
    if radii_mm is None:
        center_mm = rng.uniform(*chest.thorax.bounds_mm)
    else:
        points, radii, _ = chest.airways.sample_centerlines(3.0)
        center_mm = rng.choice(points[(radii >= radii_mm[0]) & (radii < radii_mm[1])])
    if disease_names := [name for name, probability in (diseases or {}).items() if rng.random() < probability]:
        chest = diseased(chest, disease_names, center_mm, rng)
    voxel_mm = grid_mm.min()
    step, render_shape = grid_mm / voxel_mm, tuple(compute_resampled_shape(shape.tolist(), grid_mm, voxel_mm))
    rotation = Rotation.from_rotvec(rng.normal(0, rng.choice([0.15, 2.0]), 3)).as_matrix()
    scale = 1.0 if body_scale is None else rng.uniform(body_scale[0], body_scale[1])
    affine = np.eye(4)
    affine[:3, :3] = rotation * rng.choice([-1, 1], 3) * voxel_mm * rng.uniform(0.9, 1.1) / scale
    affine[:3, 3] = center_mm - affine[:3, :3] @ (
        render_shape * rng.uniform(0.5 - max_center_shift, 0.5 + max_center_shift, 3)
    )
    tissues = Tissues.draw_random(rng)
    if cuff_mm is not None:
        tissues = replace(tissues, cuff_mm=rng.uniform(cuff_mm[0], cuff_mm[1]))
    wall_mass = tissues.wall_scale * tissues.thin_wall_mass
    if threshold_mm := labelling.compute_threshold_mm(scanner.resolution_mm / scale, wall_mass):
        lumen = Tubes.concatenate(chest.airways, chest.bronchioles)
        is_resolved = lumen.radii.max(1) >= threshold_mm
        chest = replace(chest, airways=lumen[is_resolved], bronchioles=lumen[~is_resolved])
    hu, label = render_chest(chest, tissues, affine, render_shape, rng, labelling)
    if rng.random() < GHOSTING_PROBABILITY:
        hu += rng.uniform(0.15, 0.4) * (ndimage.shift(hu, rng.integers(-2, 3, 3), order=0, mode="nearest") - hu)
    channels = [_resample_mask(label, step, shape)]
    if radial:
        axis_distance = np.add(*compute_distance_field(chest.airways.to_voxels(affine, render_shape), render_shape, 3))
        relative_distance = axis_distance * np.linalg.norm(affine[:3, 0]) / chest.airways.radii.max()
        nearest_indices = [
            np.rint(np.arange(size) * stride).astype(int) for size, stride in zip(shape, step, strict=True)
        ]
        channels.append(torch.from_numpy(1 - relative_distance[np.ix_(*nearest_indices)]).clamp(min=0) * channels[0])
    labels = torch.stack(channels).float()
    if bronchiole_label:
        is_marked = chest.bronchioles.radii.max(1) >= labelling.min_ignored_fraction * (threshold_mm or 0)
        distance, _ = compute_distance_field(
            chest.bronchioles[is_marked].to_voxels(affine, render_shape), render_shape, 1
        )
        labels[0][_resample_mask(distance < 0.7, step, shape) & ~channels[0]] = bronchiole_label
    return scanner.acquire_scan(torch.from_numpy(hu), np.full(3, voxel_mm), rng), labels


def _resample_mask(mask: np.ndarray, step: np.ndarray, shape: np.ndarray) -> torch.Tensor:
    return resample_box(torch.from_numpy(mask), step, [0] * 3, shape) >= 0.5


def _resample_slices(mask: np.ndarray, step: float, slice_count: int) -> np.ndarray:
    """Resample the last axis of `mask` as `_resample_mask` does, but only in the columns that contain foreground."""
    span, weights = compute_cubic_weights(np.arange(slice_count) * step, mask.shape[2], step)
    resampled, has_foreground = np.zeros((*mask.shape[:2], slice_count), bool), mask.any(2)
    columns = torch.from_numpy(mask[has_foreground][:, span].T.copy())
    resampled[has_foreground] = (apply_along_axes(columns, [weights]) >= 0.5).numpy()
    return resampled
