"""Labelers, which turn a teacher network's output for a scan into a pseudo-label."""

from copy import copy
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from monai.data import MetaTensor
from scipy import ndimage

from ..errors import InputError
from ..inferers.tree_following import TreeFollowingInferer
from ..losses import IGNORE_INDEX
from ..networks.window_sampler import WindowSampler
from ..segmentation.body_scale import MAX_AERATED_HU, SAMPLE_SPACING_MM, label_enclosed_regions, measure_lung_size
from ..segmentation.reconnection import BranchReconnector, find_unreached_lungs
from ..utils.affines import get_affine, get_spacing
from ..utils.option_checks import check_boolean
from ..utils.resampling import compute_resampled_shape
from ..utils.sparse_voxels import find_neighbor_pairs, label_components, rasterize_voxels
from .pseudo_label import PseudoLabelBuilder


class Labeler(Protocol):
    """The interface that `TeacherStudentHandler` calls."""

    def __call__(
        self, image: MetaTensor, teacher: torch.nn.Module, threshold: float, largest_component: bool
    ) -> np.ndarray:
        """Return a uint8 label of the (1, x, y, z) RAS `image`, on the network's grid over the whole scan.

        Raises:
            InputError: if the scan cannot be labeled.
        """


class FlipTTA(torch.nn.Module):
    """Test-time augmentation: averages the logits of a window and its flipped copy, to reduce false branches."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Return the mean logits for (batch, channel, x, y, z) `windows`."""
        return (self.network(windows) + self.network(windows.flip(2, 3, 4)).flip(2, 3, 4)) / 2


class ThresholdLabeler:
    """Lines 4-5 of Algorithm 1: thresholds the teacher's prediction, and optionally keeps its largest component.

    The teacher evaluates the windows with air inside the body, and follows each component that it predicts in that air
    to its ends. The other windows are background.
    """

    def __init__(self, inferer: TreeFollowingInferer) -> None:
        self.inferer = inferer

    def __call__(
        self, image: MetaTensor, teacher: torch.nn.Module, threshold: float, largest_component: bool
    ) -> np.ndarray:
        def select_connected_voxels(voxels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
            voxels = voxels[probabilities > threshold / 2]  # beside a pending window, half of the weight is missing
            indices = np.rint(voxels * grid_mm / sample_mm).astype(int).clip(max=np.subtract(is_air.shape, 1))
            is_predicted = rasterize_voxels(indices, is_air.shape)
            is_connected = ndimage.binary_propagation(is_predicted & is_air, np.ones((3, 3, 3)), is_predicted)
            return voxels[is_connected[tuple(indices.T)]]

        spacing_mm = get_spacing(image)
        grid_mm = self.inferer.sampler.get_grid_spacing_mm(spacing_mm)
        is_air, sample_mm = _sample_body_air(image.as_tensor()[0].cpu().numpy(), spacing_mm)
        if not is_air.any():
            raise InputError(f"the scan has no region below {MAX_AERATED_HU} HU")
        air_mm = np.argwhere(is_air) * sample_mm
        voxels, probabilities = self.inferer.predict_region(image, teacher, air_mm, select_connected_voxels)
        if not len(voxels := voxels[probabilities > threshold]):
            raise InputError(f"the prediction has no foreground voxels at threshold={threshold}")
        if largest_component:
            components = label_components(len(voxels), *find_neighbor_pairs(voxels)[:2])
            voxels = voxels[components == np.bincount(components).argmax()]
        label = _allocate_label(image, self.inferer.sampler)
        label[tuple(voxels.T)] = 1
        return label


class TreeLabeler:
    """Labels the connected tree that inference gives, and excludes uncertain voxels from the loss. Not in the paper.

    A scan is rejected if inference rejects it, or if the tree does not reach both lungs.

    Args:
        inferer: predicts the probabilities. A copy of it runs at the `threshold` of each call.
        reconnector: connects the tree, at the same `threshold`.
        pseudo_label: builds the label from the tree and the probabilities.
        flip_tta: wrap the teacher in `FlipTTA`.
    """

    def __init__(
        self,
        inferer: TreeFollowingInferer,
        reconnector: BranchReconnector,
        pseudo_label: PseudoLabelBuilder,
        flip_tta: bool = False,
    ) -> None:
        self.inferer, self.reconnector = inferer, reconnector
        self.pseudo_label, self.flip_tta = pseudo_label, flip_tta

    def __call__(
        self, image: MetaTensor, teacher: torch.nn.Module, threshold: float, largest_component: bool
    ) -> np.ndarray:
        inferer, sampler, spacing_mm = copy(self.inferer), self.inferer.sampler, get_spacing(image)
        inferer.threshold, inferer.pinned = threshold, False  # a stored label's grid starts at its scan's first voxel
        inferer.body_scale = 1  # and it has the sampler's spacing, even for a child
        box = inferer(image[None], FlipTTA(teacher) if self.flip_tta else teacher)[0]
        probability, trachea_mm = box.as_tensor()[0].numpy(), box.meta["tree_search"].trachea_mm
        voxel_mm = sampler.get_grid_spacing_mm(spacing_mm)
        corner = np.rint(np.linalg.solve(get_affine(box), get_affine(image)[:, 3])[:3] * -1).astype(int)
        hu = sampler.resample_window(image.as_tensor()[0], spacing_mm, corner, probability.shape).cpu().numpy()
        reconnector = replace(self.reconnector, threshold=threshold)
        tree = reconnector(probability, lambda voxels: hu[tuple(voxels.T)], voxel_mm, trachea_mm).voxels
        if unreached_lungs := find_unreached_lungs(
            tree * voxel_mm, trachea_mm
        ):  # its bronchi would be labeled background
            raise InputError(f"the tree does not reach the {unreached_lungs[0]} lung")
        label = _allocate_label(image, sampler)
        box_slices = tuple(map(slice, corner, corner + probability.shape))
        label[box_slices] = self.pseudo_label(hu, probability, tree, voxel_mm, trachea_mm)
        # The inferer removes the larynx, which must not be learned as background.
        label[..., corner[2] + tree[:, 2].max() + 1 :] = IGNORE_INDEX
        return label


def select_labeler(careful_teacher: bool, tree_labeler: Labeler, threshold_labeler: Labeler) -> Labeler:
    """Return `tree_labeler` if the option `careful_teacher` is true, else `threshold_labeler`."""
    check_boolean("careful_teacher", careful_teacher)
    return tree_labeler if careful_teacher else threshold_labeler


def _sample_body_air(hu: np.ndarray, spacing_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a coarse mask of the air and lung that tissue encloses, and its (3,) spacing in mm.

    In a scan whose lungs no chest wall encloses, such as a crop, all air counts.
    """
    step = np.rint(SAMPLE_SPACING_MM / spacing_mm).astype(int).clip(1)
    is_air = hu[:: step[0], :: step[1], :: step[2]] <= MAX_AERATED_HU
    if measure_lung_size(hu, spacing_mm) is not None:
        is_air = label_enclosed_regions(is_air) > 0
    return ndimage.minimum_filter(is_air, 2), step * spacing_mm  # the erosion removes noise


def _allocate_label(image: MetaTensor, sampler: WindowSampler) -> np.ndarray:
    spacing_mm = get_spacing(image)
    return np.zeros(
        compute_resampled_shape(image.shape[1:], spacing_mm, sampler.get_grid_spacing_mm(spacing_mm)), np.uint8
    )
