"""Pseudo-labels from an ensemble over flips and magnifications, with faint branches excluded from the loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai.data import MetaTensor
from scipy import ndimage
from scipy.spatial import KDTree
from torch import nn

from ...losses import IGNORE_INDEX
from ...utils.resampling import compute_cubic_weights
from ...utils.sparse_voxels import find_neighbor_pairs, find_voxels, label_components
from ..labelers import Labeler
from ..pseudo_label import WALL_THICKNESS_VOXELS, PseudoLabelBuilder

FLIP_AXES = ((), (2, 3), (2, 4), (3, 4))
WINDOW_MULTIPLE = 8
TOUCHING_DISTANCE_VOXELS = 3


class MultiScaleTTA(nn.Module):
    """Test-time augmentation: averages the logits of `network` over four flips at each magnification in `zooms`."""

    def __init__(self, network: nn.Module, zooms: Sequence[float]) -> None:
        super().__init__()
        self.network, self.zooms = network, zooms

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Return the mean logits for (batch, channel, x, y, z) `windows` with values in [-1, 1]."""
        shape, logits = windows.shape[2:], []
        for zoom in self.zooms:
            zoomed_shape = [WINDOW_MULTIPLE * round(size * zoom / WINDOW_MULTIPLE) for size in shape]
            zoomed = _resize_volumes(windows, zoomed_shape).clamp(-1, 1)
            outputs = self.network(torch.cat([zoomed.flip(axes) for axes in FLIP_AXES])).float().chunk(len(FLIP_AXES))
            unflipped = [output.flip(axes) for output, axes in zip(outputs, FLIP_AXES, strict=True)]
            logits.append(_resize_volumes(torch.stack(unflipped).mean(0), shape).float())
        return torch.stack(logits).mean(0)


@dataclass(frozen=True)
class EnsembleLabeler:
    """A `Labeler` that calls `labeler` with the teacher wrapped in `MultiScaleTTA`, unless `zooms` is empty."""

    labeler: Labeler
    zooms: Sequence[float]

    def __call__(self, image: MetaTensor, teacher: nn.Module, threshold: float, largest_component: bool) -> np.ndarray:
        """Return a uint8 label of the (1, x, y, z) RAS `image`, on the network's grid."""
        return self.labeler(
            image, MultiScaleTTA(teacher, self.zooms) if self.zooms else teacher, threshold, largest_component
        )


@dataclass(frozen=True)
class FaintBranchMasker:
    """Extends the ignored voxels of `builder` to faint or distant components, so that none is learned as background.

    Attributes:
        builder: makes the label.
        min_probability: the probability above which a voxel outside the tree's wall belongs to a component.
        min_extent_mm: the minimum bounding box diagonal of an ignored component.
        min_touching_extent_mm: replaces `min_extent_mm` for a component that touches the tree's wall.
        max_area_mm2: the maximum volume per extent of an ignored component, which excludes cysts and the esophagus.
        min_subtree_width_mm: a component whose bounding box exceeds this along two axes is a detached subtree, and is
            exempt from `max_area_mm2`.
    """

    builder: PseudoLabelBuilder
    min_probability: float
    min_extent_mm: float
    min_touching_extent_mm: float
    max_area_mm2: float
    min_subtree_width_mm: float

    def __call__(
        self, hu: np.ndarray, probability: np.ndarray, tree: np.ndarray, voxel_mm: np.ndarray, trachea_mm: np.ndarray
    ) -> np.ndarray:
        """Return a uint8 label of 0, 1 and `IGNORE_INDEX`. The arguments are those of `PseudoLabelBuilder`."""
        label = self.builder(hu, probability, tree, voxel_mm, trachea_mm)
        voxels = self._find_faint_branches(label, probability, voxel_mm)
        for offset in np.argwhere(ndimage.generate_binary_structure(3, 1)) - 1:
            index = tuple((voxels + offset).clip(0, np.array(label.shape) - 1).T)
            label[index] = np.where(label[index] == 1, 1, IGNORE_INDEX)
        return label

    def _find_faint_branches(self, label: np.ndarray, probability: np.ndarray, voxel_mm: np.ndarray) -> np.ndarray:
        voxels = find_voxels(probability > self.min_probability)
        distance = KDTree(find_voxels(label == 1)).query(voxels, distance_upper_bound=TOUCHING_DISTANCE_VOXELS)[0]
        is_outside_wall = distance > WALL_THICKNESS_VOXELS
        voxels, is_touching = voxels[is_outside_wall], np.isfinite(distance[is_outside_wall])
        if not len(voxels):
            return voxels
        components = label_components(len(voxels), *find_neighbor_pairs(voxels)[:2])
        groups = components, np.arange(components.max() + 1)
        sides_mm = [ndimage.maximum(axis, *groups) - ndimage.minimum(axis, *groups) for axis in (voxels * voxel_mm).T]
        extent_mm = np.linalg.norm(sides_mm, axis=0)
        min_extent_mm = np.where(np.bincount(components, is_touching), self.min_touching_extent_mm, self.min_extent_mm)
        is_thin = np.bincount(components) * voxel_mm.prod() < self.max_area_mm2 * extent_mm
        is_subtree = np.median(sides_mm, axis=0) > self.min_subtree_width_mm
        return voxels[((is_thin | is_subtree) & (extent_mm >= min_extent_mm))[components]]


def _resize_volumes(volumes: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Interpolate (batch, channel, x, y, z) `volumes` cubically to the spatial `shape`."""
    if list(volumes.shape[2:]) == list(shape):
        return volumes
    for old_size, size in zip(volumes.shape[2:], shape, strict=True):
        _, weights = compute_cubic_weights((np.arange(size) + 0.5) * old_size / size - 0.5, old_size)
        volumes = torch.tensordot(volumes, torch.from_numpy(weights).to(volumes), dims=([2], [1]))
    return volumes
