"""The base class of the inference transforms, and conversions between `Mask` and `MetaTensor`."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform

from ..io.masks import Mask
from ..segmentation.lung_segmentation import Lungs
from ..utils.affines import get_affine


class CaseTransform(MapTransform):
    """A `MapTransform` with exactly one key, because the entries that it adds describe the case as a whole."""

    def __init__(self, keys: KeysCollection) -> None:
        super().__init__(keys)
        if len(self.keys) != 1:
            raise ValueError(f"{type(self).__name__}: keys must have one entry, not {list(self.keys)}")

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Return a copy of `data` with the entries of `compute_entries`."""
        (key,) = self.key_iterator(data)
        return {**data, **self.compute_entries(data, key)}

    @abstractmethod
    def compute_entries(self, data: Mapping[Hashable, Any], key: Hashable) -> dict[Hashable, Any]:
        """Return the entries to add to `data` or to replace in it."""


def find_lungs(data: Mapping[Any, Any], mask: Mask) -> Lungs | None:
    """Return the "lungs" in `data` if they are those of `mask`, or else new ones; None without a "scan"."""
    if (lungs := data.get("lungs")) and (
        np.may_share_memory(lungs.airways.voxels, mask.voxels) or np.array_equal(lungs.airways.voxels, mask.voxels)
    ):
        return lungs
    return Lungs(data["scan"], mask) if "scan" in data else None


def convert_mask_to_tensor(mask: Mask) -> MetaTensor:
    """Return a (1, i, j, k) uint8 view of `mask`."""
    return MetaTensor(torch.from_numpy(mask.voxels.view(np.uint8))[None], affine=torch.from_numpy(mask.affine))


def convert_tensor_to_mask(tensor: MetaTensor) -> Mask:
    """Return a (1, i, j, k) binary `tensor` as a `Mask`, without a copy if it is uint8 on the CPU."""
    return Mask(tensor.as_tensor()[0].to("cpu", torch.uint8).numpy().view(np.bool_), get_affine(tensor))
