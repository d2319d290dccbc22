"""A geometric chest phantom and a network that thresholds HU, so that the expected mask is known exactly."""

import numpy as np
import torch
from bundle import build_component
from monai.data import MetaTensor

from benchmarks import chest_phantom
from benchmarks.chest_phantom import LUMEN_HU, LUNG_HU, SHAPE, ThresholdNet, draw_capsule
from scripts.io.oriented_scan import orient_scan
from scripts.io.scan import Scan

__all__ = [
    "LUMEN_HU",
    "LUNG_HU",
    "SHAPE",
    "TREE",
    "ThresholdNet",
    "create_phantom",
    "draw_capsule",
    "run_inferer",
    "segment_phantom",
]

TREE = [  # the start, end and radius of each capsule
    ((110, 45, 199), (110, 45, 125), 8),
    ((110, 45, 125), (150, 45, 95), 5),
    ((110, 45, 125), (70, 45, 95), 5),
    ((150, 45, 95), (150, 45, 15), 2.5),
    ((150, 45, 95), (195, 45, 115), 2),
    ((70, 45, 95), (70, 45, 15), 2.5),
    ((70, 45, 95), (25, 45, 115), 2),
]


def create_phantom(tree=TREE):
    """Return int16 HU with 1 mm voxels: two box-shaped lungs, and the capsules of `tree` as airways."""
    return chest_phantom.create_phantom(tree)


def run_inferer(hu, network=None, **overrides):
    """Return the entries that post-processing receives for a volume with an identity affine."""
    image = MetaTensor(torch.from_numpy(hu)[None])
    inferer = build_component("inferer", **{f"inferer#{key}": value for key, value in overrides.items()})
    return {"scan": orient_scan(Scan(hu, np.eye(4))), "pred": inferer(image[None], network or ThresholdNet())[0]}


def segment_phantom(hu, **overrides):
    """Return the boolean mask and its record. `overrides` are parameters of the inferer."""
    data = build_component("to_scan_grid")(build_component("connectivity")(run_inferer(hu, **overrides)))
    return data["pred"][0].numpy() > 0, data["findings"].to_record("phantom", [])
