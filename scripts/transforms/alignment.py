"""An optional preprocessing step that makes whole-scan resampling independent of the padding around the body."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.utils import LazyAttr
from nibabel.affines import apply_affine, from_matvec

from ..inferers.tree_following import POOLING_STRIDE
from ..segmentation.trachea import TracheaFinder, find_landmark
from ..utils.affines import get_affine, get_spacing
from ..utils.option_checks import check_positive
from .base import CaseTransform


class AlignToTrachead(CaseTransform):
    """Moves a volume's origin so that a following `Spacingd` samples the grid that `TreeFollowingInferer` uses.

    The network's output depends on the offset of the sampling grid and pooling windows relative to the anatomy, which
    changes about 4% of a mask's voxels. This transform aligns both to a landmark in the trachea.
    A scan without a trachea is left unchanged.

    The shift is a pending lazy operation, so it adds no interpolation if `Spacingd` is lazy too. It has no inverse.

    Args:
        keys: the key of the volume.
        spacing_mm: target voxel spacing of the following `Spacingd`.
        trachea_finder: locates the trachea; defaults to `TracheaFinder()`.
    """

    def __init__(self, keys: KeysCollection, spacing_mm: float, trachea_finder: TracheaFinder | None = None) -> None:
        super().__init__(keys)
        check_positive("spacing_mm", spacing_mm)
        self.spacing_mm, self.trachea_finder = spacing_mm, trachea_finder or TracheaFinder()

    def compute_entries(self, data: Mapping[Hashable, Any], key: Hashable) -> dict[Hashable, Any]:
        """Return the shifted volume, extended by less than `POOLING_STRIDE` output voxels and never cropped."""
        scan, image = data["scan"], data[key]
        if (candidate := next(self.trachea_finder.find_candidates(scan.hu, scan.spacing_mm), None)) is None:
            return {}
        spacing_mm = scan.spacing_mm / candidate.body_scale
        landmark = find_landmark(scan.hu, spacing_mm, candidate.axis_mm, self.trachea_finder.air_hu) * (1, 1, 0)
        position = apply_affine(np.linalg.solve(get_affine(image), scan.affine), landmark).round(6)
        padding = -position % (POOLING_STRIDE * self.spacing_mm / get_spacing(image))
        shape = np.array(image.shape[1:]) + np.ceil(padding).astype(int)
        aligned = MetaTensor(image.as_tensor(), meta=dict(image.meta))
        translation = torch.from_numpy(from_matvec(np.eye(3), -padding))
        aligned.push_pending_operation({LazyAttr.AFFINE: translation, LazyAttr.SHAPE: tuple(shape.tolist())})
        return {key: aligned}
