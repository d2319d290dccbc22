"""Preprocessing of a mask for scoring: largest component, hole filling and centerline."""

from dataclasses import dataclass

import numpy as np
from nibabel.orientations import inv_ornt_aff, io_orientation

from ..utils.components import encode_mask, extract_largest_component, isin_sorted
from ..utils.sparse_voxels import decode_voxels, encode_voxels
from .centerline import Centerline, trace_centerline


@dataclass(frozen=True)
class PreparedAirway:
    """A mask as sorted voxel keys (see `utils.sparse_voxels`), with its centerline.

    All attributes but `native_component_keys` use RAS axes, so they do not depend on the file's axis order.

    Attributes:
        native_component_keys: The largest 6-connected component with its holes filled, in the file's axis order.
        component_keys: The same component.
        mask_keys: The unmodified mask.
        centerline: The centerline of the component.
        axes_mm: The (3, 3) matrix whose columns are a voxel's edge vectors in mm.
    """

    native_component_keys: np.ndarray
    component_keys: np.ndarray
    mask_keys: np.ndarray
    centerline: Centerline
    axes_mm: np.ndarray

    @property
    def detached_keys(self) -> np.ndarray:
        """The keys of the mask's voxels outside its largest component."""
        return self.mask_keys[~isin_sorted(self.mask_keys, self.component_keys)]


def prepare_airway(mask: np.ndarray | None, affine: np.ndarray) -> PreparedAirway:
    """Prepare an (I, J, K) binary mask with a (4, 4) voxel-to-RAS `affine` for scoring. None is an empty mask."""
    native_mask_keys = np.zeros(0, np.int64) if mask is None else encode_mask(mask)
    native_component_keys = extract_largest_component(native_mask_keys)
    ras_to_native = inv_ornt_aff(io_orientation(affine), (1, 1, 1))[:3, :3].astype(int)
    component_keys, mask_keys = (
        np.sort(encode_voxels(decode_voxels(keys) @ ras_to_native))
        for keys in (native_component_keys, native_mask_keys)
    )
    axes_mm = affine[:3, :3] @ ras_to_native
    centerline = trace_centerline(component_keys, axes_mm)
    return PreparedAirway(native_component_keys, component_keys, mask_keys, centerline, axes_mm)
