"""The calibration of the shipped weights, which `python -m release.calibrate` measures for `CalibratedNetwork`."""

import hashlib
from pathlib import Path
from typing import TypedDict

import torch
from torch import nn

CALIBRATION_PATH = Path(__file__).with_name("calibration.pt")


class Calibration(TypedDict):
    """The content of `CALIBRATION_PATH`."""

    network_sha256: str
    ranges: dict[str, torch.Tensor]  # the (2, C) lowest and highest value of each of the finest level's feature maps
    gate: list[tuple[torch.Tensor, torch.Tensor]]  # the weight and bias of the two linear layers of the decoder's gate


def hash_network(network: nn.Module) -> str:
    """Return a SHA-256 of the layers and weights of a network on the CPU."""
    digest = hashlib.sha256()
    for module in network.modules():
        digest.update(f"{type(module).__name__} {getattr(module, 'dilation', '')}".encode())
    for tensor in network.state_dict().values():
        digest.update(tensor.float().numpy().tobytes())
    return digest.hexdigest()


def load_calibration(network: nn.Module) -> Calibration | None:
    """Return the calibration if it was measured on `network`. With other weights it would give wrong results."""
    if any(module._forward_hooks or module._forward_pre_hooks for module in network.modules()):
        return None  # a hook needs its layer to run
    calibration = torch.load(CALIBRATION_PATH, weights_only=True)
    return calibration if calibration["network_sha256"] == hash_network(network) else None
