"""The losses against their published equations."""

import math

import numpy as np
import pytest
import torch
from bundle import build_component
from monai.losses import DiceLoss as MonaiDiceLoss

from scripts.losses import (
    IGNORE_INDEX,
    BronchioleSensitiveLoss,
    DiceLoss,
    RadialDistanceLoss,
    ThinAirwayCrossEntropyLoss,
)

LOSSES = ["thin_airway_loss", "bronchiole_loss", "dice_loss", "radial_distance_loss"]


def add_radial_channel_if_needed(name, label):
    return torch.cat([label, 0.7 * (label == 1)], 1) if name == "radial_distance_loss" else label.float()


def convert_to_logits(probability):
    return torch.cat([torch.zeros_like(probability), torch.logit(probability)], 1)


@pytest.mark.parametrize("balanced", [False, True])
def test_bronchiole_sensitive_loss_matches_equations_3_to_5(balanced):
    probability = torch.tensor([0.8, 0.5, 0.2, 0.1]).reshape(1, 1, 4, 1, 1)
    label = torch.tensor([1, 0, 0, 0]).reshape(1, 1, 4, 1, 1)
    class_weight = math.exp(0.75) / (math.exp(0.25) + math.exp(0.75))
    airway_weight, background_weight = (class_weight, 1 - class_weight) if balanced else (1, 1)
    airway_loss = 1 - 2 * 0.64 * airway_weight / (0.4096 + 0.0625 + 0.0016 + 0.0001 + 1)
    background_loss = 1 - 2 * (0.5 + 0.8 + 0.9) * background_weight / (0.04 + 0.25 + 0.64 + 0.81 + 3)
    assert BronchioleSensitiveLoss(balanced)(convert_to_logits(probability), label) == pytest.approx(
        airway_loss + background_loss, abs=1e-5
    )


@pytest.mark.parametrize("seed", range(3))
def test_bronchiole_sensitive_gradients_match_equations_6_and_7(seed):
    rng = np.random.default_rng(seed)
    # As in the paper, p is the airway probability and a is the label; q and b are their complements.
    p, a = rng.uniform(0.02, 0.98, (2, 1, 3, 4, 5)), (rng.random((2, 1, 3, 4, 5)) < 0.3).astype(float)
    denominator = (p**4).sum() + (a**2).sum()
    airway_gradient = (-4 * p * a * denominator + 8 * p**3 * (p**2 * a).sum()) / denominator**2
    q, b = 1 - p, 1 - a
    denominator = (q**2).sum() + (b**2).sum()
    background_gradient = (-2 * b * denominator + 4 * q * (q * b).sum()) / denominator**2
    probability = torch.tensor(p, requires_grad=True)
    BronchioleSensitiveLoss(balanced=False)(convert_to_logits(probability), torch.from_numpy(a)).backward()
    assert np.allclose(probability.grad, airway_gradient - background_gradient, rtol=1e-4, atol=1e-7)


def test_dice_loss_matches_monai_with_squared_pred():
    logits, label = torch.randn(2, 2, 6, 6, 6), torch.randint(2, (2, 1, 6, 6, 6))
    monai_loss = MonaiDiceLoss(to_onehot_y=True, softmax=True, squared_pred=True, batch=True, reduction="sum")
    assert DiceLoss()(logits, label) == pytest.approx(monai_loss(logits, label).item(), abs=1e-5)


def test_radial_distance_loss_matches_equation_2():
    probability = torch.tensor([0.8, 0.5, 0.2, 0.1, 0.1]).reshape(1, 1, 5, 1, 1)
    label = torch.tensor([[1, 1, 0, 0, 0], [1, 0.4, 0, 0, 0]]).reshape(1, 2, 5, 1, 1)
    airway_term = 2 * (0.8 + 0.2) / (0.64 + 0.25 + 0.04 + 0.01 + 0.01 + 1 + 0.16)
    background_term = 2 * (0.3 + 0.8 + 0.9 + 0.9) / (0.04 + 0.25 + 0.64 + 0.81 + 0.81 + 0.36 + 3)
    class_weights = np.array([5 / 2, 5 / 3])
    expected = -(class_weights @ [airway_term, background_term]) / 2 / class_weights.mean()
    assert RadialDistanceLoss()(convert_to_logits(probability), label) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_keeps_full_precision_under_autocast(name):
    logits, label = (
        torch.randn(2, 2, 48, 48, 48).half(),
        add_radial_channel_if_needed(name, torch.randint(2, (2, 1, 48, 48, 48))),
    )
    loss = build_component(name, "train")
    with torch.autocast("cpu", torch.float16):
        autocast_loss = loss(logits, label)
    assert autocast_loss == pytest.approx(loss(logits.float(), label).item(), rel=1e-5)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("value", [0, 1, IGNORE_INDEX])
def test_gradients_are_finite_on_single_class_patch(value, name):
    logits = torch.randn(1, 2, 8, 8, 8, requires_grad=True)
    build_component(name, "train")(
        logits, add_radial_channel_if_needed(name, torch.full((1, 1, 8, 8, 8), value))
    ).backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("name", LOSSES)
def test_ignored_voxels_have_zero_gradient(name):
    label = torch.from_numpy(np.random.default_rng(0).integers(0, 3, (2, 1, 8, 8, 8)))
    logits = torch.randn(2, 2, 8, 8, 8, requires_grad=True)
    build_component(name, "train")(logits, add_radial_channel_if_needed(name, label)).backward()
    assert ((logits.grad[:, 1:] == 0) == (label == IGNORE_INDEX)).all()


def test_thin_airway_and_its_wall_get_max_weight():
    label = torch.zeros(1, 1, 40, 40, 20)
    label[0, 0, 5, 5], label[0, 0, 20:, 20:] = 1, 1
    logits = torch.zeros(1, 2, 40, 40, 20, requires_grad=True)
    ThinAirwayCrossEntropyLoss(max_weight=8, kernel_size=7)(logits, label).backward()
    weight = logits.grad[0, 1, :, :, 10].abs() * 2 * label.numel()
    assert [weight[5, 5], weight[5, 6], weight[30, 30], weight[5, 30]] == pytest.approx([8, 8, 1, 1])
