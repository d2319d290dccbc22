"""Segmentation losses on (batch, 2, x, y, z) logits and (batch, 1, x, y, z) labels of 0, 1 or `IGNORE_INDEX`.

A loss whose `needs_radial_map` attribute is true receives the radial distance map as the label's second channel.
"""

from collections.abc import Sequence

import torch
from torch import nn

IGNORE_INDEX = 2  # label value of voxels that contribute to no loss


class BronchioleSensitiveLoss(nn.Module):
    """NaviAirway's Eq. 3-5: a Dice loss per class, with the airway probability squared to penalize low values.

    Args:
        balanced: weight each class by the softmax of the other class's fraction of the batch, as the authors' code
            does. If false, both class weights are 1.
    """

    def __init__(self, balanced: bool = True) -> None:
        super().__init__()
        self.balanced = balanced

    def forward(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        """Return the scalar loss."""
        probability, airway, valid = _mask_ignored_voxels(logits, label)
        airway_fraction = airway.sum() / valid.sum().clamp(min=1)
        weights = torch.stack([1 - airway_fraction, airway_fraction]).softmax(0) if self.balanced else torch.ones(2)
        airway_loss = _compute_dice_loss(probability**2, airway, weights[0])
        return airway_loss + _compute_dice_loss(valid - probability, valid - airway, weights[1])


class DiceLoss(nn.Module):
    """The Dice loss of Milletari et al. (2016) per class: Eq. 3-5 with w = 1 and the probability not squared."""

    def forward(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        """Return the scalar loss."""
        probability, airway, valid = _mask_ignored_voxels(logits, label)
        return _compute_dice_loss(probability, airway) + _compute_dice_loss(valid - probability, valid - airway)


class RadialDistanceLoss(nn.Module):
    """Wang C. et al.'s Eq. 2: Dice against a map that decreases with the distance from the centerline.

    The class weights are the reciprocals of the classes' fractions of the batch, scaled to a mean of 1.
    """

    needs_radial_map = True

    def forward(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        """Return the scalar loss, from -1 to 0, for a (batch, 2, x, y, z) `label` of classes and radial map."""
        probability, airway, valid = _mask_ignored_voxels(logits, label)
        radial_map, airway_fraction = label[:, 1:], airway.sum() / valid.sum().clamp(min=1)
        airway_loss = _compute_dice_loss(probability, radial_map, 1 - airway_fraction)
        return airway_loss + _compute_dice_loss(valid - probability, valid - radial_map, airway_fraction) - 2


class ThinAirwayCrossEntropyLoss(nn.Module):
    """Cross-entropy with a higher weight on thin airways, and on their walls so that the lumen does not dilate.

    Args:
        max_weight: the weight of the thinnest airways. The trachea and the background have weight 1.
        kernel_size: the side in voxels of the cube whose airway volume fraction estimates the local diameter.
    """

    def __init__(self, max_weight: float, kernel_size: int) -> None:
        super().__init__()
        self.max_weight, self.kernel_size = max_weight, kernel_size

    def forward(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        """Return the scalar loss."""
        airway = (label == 1).float()
        with torch.autocast(label.device.type, enabled=False):
            airway_fraction = _compute_box_sum(airway, self.kernel_size) / self.kernel_size**3
            inverse_fraction = _compute_box_sum(airway, 3) / _compute_box_sum(airway_fraction * airway, 3).clamp(
                min=1e-6
            )
        weight = (0.6 * inverse_fraction).clamp(1, self.max_weight) * (label != IGNORE_INDEX)
        return nn.functional.binary_cross_entropy_with_logits(_compute_logit_margin(logits), airway, weight)


class WeightedSumLoss(nn.Module):
    """The sum of `losses`, each multiplied by its entry in `weights`."""

    def __init__(self, losses: Sequence[nn.Module], weights: Sequence[float]) -> None:
        super().__init__()
        self.terms = list(zip(losses, weights, strict=True))
        self.needs_radial_map = any(map(needs_radial_map, losses))

    def forward(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        """Return the scalar loss."""
        terms = [
            weight * loss(logits, label if needs_radial_map(loss) else label[:, :1]) for loss, weight in self.terms
        ]
        return torch.stack(terms).sum()


def needs_radial_map(loss: nn.Module) -> bool:
    """Return whether `loss` expects the radial distance map as the label's second channel."""
    return getattr(loss, "needs_radial_map", False)


def _mask_ignored_voxels(logits: torch.Tensor, label: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the airway probability, the airway mask and the valid mask, all 0 where `label` is `IGNORE_INDEX`."""
    valid, airway = (label[:, :1] != IGNORE_INDEX).float(), (label[:, :1] == 1).float()
    return torch.sigmoid(_compute_logit_margin(logits)) * valid, airway, valid


def _compute_logit_margin(logits: torch.Tensor) -> torch.Tensor:
    background, airway = logits.float().split(1, 1)
    return airway - background


def _compute_dice_loss(
    probability: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | float = 1
) -> torch.Tensor:
    return 1 - 2 * weight * (probability * target).sum() / (probability.square().sum() + target.square().sum() + 1e-6)


def _compute_box_sum(volumes: torch.Tensor, kernel_size: int) -> torch.Tensor:
    """Apply a zero-padded box filter, as one banded matrix product per spatial axis."""
    for length in volumes.shape[2:]:
        index = torch.arange(length, device=volumes.device)
        band = ((index[:, None] - index).abs() <= kernel_size // 2).float()
        volumes = torch.tensordot(volumes, band, dims=([2], [0]))
    return volumes
