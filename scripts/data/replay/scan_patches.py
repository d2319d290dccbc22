"""Patches of labeled scans: rotated, scaled, and with simulated branches and lung disease inserted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from ...losses import IGNORE_INDEX
from ...simulation.grafts import MAX_AERATED_HU, insert_grafts
from ...simulation.labelling import Labelling
from ...simulation.lesions import add_cysts, add_opacity
from ...simulation.tissue import AIR_HU
from ...utils.resampling import apply_along_axes, compute_cubic_weights
from .store import StoredScan

MIN_LUMEN_FRACTION = 0.4  # a branch that shrinks to a smaller fraction of a voxel is ignored
MAX_SHIFT_FRACTION = 0.35  # of a patch's side, between its center and its anchor
BACKGROUND_DRAW_COUNT = 5


@dataclass(frozen=True)
class PatchGrid:
    """A cubic grid of `size` voxels around (3,) `center_mm`, rotated about z by `angle` radians."""

    center_mm: np.ndarray
    size: int
    in_plane_mm: float
    z_mm: float
    angle: float

    def resample_volume(self, volume: np.ndarray, spacing_mm: np.ndarray, value: int | None = None) -> np.ndarray:
        """Interpolate (X, Y, Z) `volume`, or the mask `volume == value`, cubically. Only the patch's box is read."""
        cos, sin = np.cos(self.angle), np.sin(self.angle)
        # `grid_sample` does not average, so a patch that is much coarser than the scan is downsampled first.
        plane_mm = spacing_mm[:2] if self.in_plane_mm < 1.5 * spacing_mm[0] else np.full(2, self.in_plane_mm / 1.2)
        half_extent_mm = (self.size / 2 + 1) * self.in_plane_mm * (abs(cos) + abs(sin))
        half_sizes = np.ceil(half_extent_mm / plane_mm).astype(int) + 2
        center_index = np.rint(self.center_mm[:2] / spacing_mm[:2])
        steps = [*(plane_mm / spacing_mm[:2]), self.z_mm / spacing_mm[2]]
        center_offsets = np.arange(self.size) - (self.size - 1) / 2
        positions = [
            center_index[axis] + np.arange(-half_sizes[axis], half_sizes[axis] + 1) * steps[axis] for axis in (0, 1)
        ]
        positions.append(self.center_mm[2] / spacing_mm[2] + center_offsets * steps[2])
        spans, matrices = zip(*map(compute_cubic_weights, positions, volume.shape, steps), strict=True)
        box = np.array(volume[spans] if value is None else volume[spans] == value, np.float32)
        slab = apply_along_axes(torch.from_numpy(box), matrices).permute(2, 0, 1).contiguous()

        lattice_mm = np.stack(np.meshgrid(center_offsets, center_offsets, indexing="ij"), -1) * self.in_plane_mm
        points_mm = (
            lattice_mm @ np.array([[cos, sin], [-sin, cos]]) + self.center_mm[:2] - center_index * spacing_mm[:2]
        )
        grid = torch.from_numpy((points_mm / (half_sizes * plane_mm))[None, ..., ::-1].astype(np.float32))
        planes = functional.grid_sample(slab[None], grid, "bicubic", "border", align_corners=True)
        return planes[0].permute(1, 2, 0).contiguous().numpy()

    def resample_label(self, label: np.ndarray, voxel_mm: float) -> np.ndarray:
        """Return the uint8 patch of an isotropic `label` of 0, 1 and `IGNORE_INDEX`."""
        lumen, ignored = (self.resample_volume(label, np.full(3, voxel_mm), value) for value in (1, IGNORE_INDEX))
        # The threshold is half of the local peak rather than 0.5, so that a thin branch stays connected.
        peak = ndimage.maximum_filter(lumen, 3).clip(max=1)
        is_lumen = (lumen > 0.5 * peak) & (peak >= MIN_LUMEN_FRACTION)
        is_ignored = (ignored > 0.3) | ((lumen > 0.12) & (peak < MIN_LUMEN_FRACTION))
        return np.where(is_lumen, 1, IGNORE_INDEX * is_ignored).astype(np.uint8)


@dataclass(frozen=True)
class ScanPatchSampler:
    """Draws augmented patches from a stored scan.

    Attributes:
        voxel_mm: spacing of the network's grid.
        labelling: the rule for labeling grafts.
        scales: (weight, low, high) rows for the anatomy's apparent size. Shrinking makes airways that the teacher
            finds into examples of thinner or pediatric airways.
        background_prob: probability of a position anywhere in the scan rather than near the tree.
        graft_prob: probability of inserting 1 to `max_grafts` simulated subtrees.
        density_prob: probability of shifting the lung's density by a value in the range `density_shift_hu`.
        cyst_prob: probability of inserting cysts.
        opacity_prob: probability of expiration, ground glass or consolidation.
    """

    voxel_mm: float
    labelling: Labelling
    scales: Sequence[Sequence[float]]
    background_prob: float
    graft_prob: float
    max_grafts: int
    density_prob: float
    density_shift_hu: Sequence[float]
    cyst_prob: float
    opacity_prob: float

    def __call__(self, scan: StoredScan, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return float32 HU and a uint8 label, both cubes of `size` voxels."""
        scales = np.array(self.scales)
        scale = rng.uniform(*rng.choice(scales[:, 1:], p=scales[:, 0] / scales[:, 0].sum()))
        step_mm = self.voxel_mm / scale
        center_mm = self._draw_center(scan, size * step_mm, rng)
        grid = PatchGrid(center_mm, size, step_mm, step_mm * rng.uniform(0.92, 1.08), rng.uniform(0, np.pi / 2))
        hu, label = grid.resample_volume(scan.hu, scan.spacing_mm), grid.resample_label(scan.label, self.voxel_mm)
        if rng.random() < self.graft_prob:
            is_airway, graft_count, slice_mm = (
                label == 1,
                int(rng.integers(self.max_grafts)) + 1,
                scale * scan.spacing_mm[2],
            )
            hu, lumen, unresolved = insert_grafts(
                hu, is_airway, graft_count, self.voxel_mm, slice_mm, self.labelling, rng
            )
            label[unresolved & ~is_airway] = IGNORE_INDEX
            label[lumen] = 1
        if rng.random() < self.density_prob:
            shift_hu = rng.uniform(*self.density_shift_hu)
            hu = hu + np.interp(hu, (AIR_HU, -850, -200), (0, shift_hu, 0)).astype(np.float32)
        if rng.random() < self.cyst_prob:
            hu = add_cysts(hu, label, self.voxel_mm, rng)
        if rng.random() < self.opacity_prob:
            hu = add_opacity(hu, label, self.voxel_mm, rng)
        return hu, label

    def _draw_center(self, scan: StoredScan, side_mm: float, rng: np.random.Generator) -> np.ndarray:
        extent_mm, max_shift_mm = (np.array(scan.label.shape) - 1) * self.voxel_mm, MAX_SHIFT_FRACTION * side_mm
        if rng.random() < self.background_prob:
            # Prefer air, since nothing in soft tissue resembles an airway.
            points_mm = rng.uniform(0, extent_mm, (BACKGROUND_DRAW_COUNT, 3))
            voxels = (points_mm / scan.spacing_mm).astype(int).clip(max=np.array(scan.hu.shape) - 1)
            center_mm = points_mm[np.argmax(scan.hu[tuple(voxels.T)] < MAX_AERATED_HU)]
        else:
            center_mm = rng.choice(scan.anchors) * self.voxel_mm + rng.uniform(-max_shift_mm, max_shift_mm, 3)
        margin_mm = np.minimum(max_shift_mm, extent_mm / 2)
        return center_mm.clip(margin_mm, extent_mm - margin_mm)
