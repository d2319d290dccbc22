"""The post-processing step that produces the mask on the input's grid."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from monai.config import KeysCollection

from ..errors import InputError, check_threshold
from ..segmentation.native_grid import build_native_mask
from ..segmentation.patency import check_patency
from ..segmentation.probability import ProbabilityMap
from ..utils.affines import get_affine
from .base import CaseTransform, convert_mask_to_tensor


class ResampleToNativeGridd(CaseTransform):
    """Replaces a probability map with the (1, i, j, k) uint8 mask of "segmentation" on the scan's stored grid.

    The mask is corrected by the HU: tissue is removed from it, and the closures that it crosses become bridged gaps.

    Args:
        keys: the key of the map that `ReconnectBranchesd` returns. An intermediate step may change its values.
        threshold: the interpolated probability at the mask's boundary.
    """

    def __init__(self, keys: KeysCollection, threshold: float) -> None:
        super().__init__(keys)
        check_threshold(threshold)
        self.threshold = threshold

    def compute_entries(self, data: Mapping[Hashable, Any], key: Hashable) -> dict[Hashable, Any]:
        """Return the mask under `key`, the "patency" check, and "findings" with its result and `volume_ml`."""
        segmentation, scan = data["segmentation"], data["scan"]
        probability = ProbabilityMap(data[key].as_tensor()[0].float().numpy(), get_affine(data[key]))
        is_same_shape = probability.values.shape == segmentation.grid.shape
        if not is_same_shape or not np.allclose(probability.affine, segmentation.grid.affine):
            raise InputError(
                "postprocessing: a step between connectivity and to_scan_grid must not change the grid; "
                f"expected shape {segmentation.grid.shape} and the same affine, got shape {probability.values.shape}"
            )
        mask = build_native_mask(
            segmentation.voxels, segmentation.bridge_voxels, probability, scan.native_grid, self.threshold
        )
        patency = check_patency(mask, scan, data["findings"].bridged_gaps)
        findings = replace(data["findings"].add_patency(patency), volume_ml=patency.mask.volume_ml)
        return {key: convert_mask_to_tensor(patency.mask), "patency": patency, "findings": findings}
