"""A preprocessing step that gives other inferers the sharpening that `TreeFollowingInferer` applies to its windows."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from nibabel.orientations import io_orientation
from scipy import ndimage

from ..segmentation.sharpness import Sharpener
from ..utils.affines import get_affine
from .base import CaseTransform


class Sharpend(CaseTransform):
    """Filters a whole volume in the axial plane, if "scan" was reconstructed with a smooth kernel.

    Args:
        keys: the key of the (1, x, y, z) volume in HU, with the scan's spacing and any axis order.
        sharpener: designs the filter; defaults to `Sharpener()`.
    """

    def __init__(self, keys: KeysCollection, sharpener: Sharpener | None = None) -> None:
        super().__init__(keys)
        self.sharpener = sharpener or Sharpener()

    def compute_entries(self, data: Mapping[Hashable, Any], key: Hashable) -> dict[Hashable, Any]:
        """Return the filtered volume as float32, or no entry for a sharp scan."""
        if not (kernels := self.sharpener.design_kernels(data["scan"].hu, data["scan"].spacing_mm)):
            return {}
        image = data[key]
        hu = image.as_tensor()[0].numpy().astype(np.float32)
        array_axes = np.argsort(io_orientation(get_affine(image))[:, 0])
        for kernel, axis in zip(kernels, array_axes, strict=False):
            ndimage.correlate1d(hu.T, kernel, 2 - axis, hu.T, mode="nearest")  # in place, in NIfTI's memory order
        return {key: MetaTensor(torch.from_numpy(hu)[None], meta=dict(image.meta))}
