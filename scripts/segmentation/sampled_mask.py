"""An airway mask together with the CT's values at its voxels."""

from functools import cached_property

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation

from ..errors import InputError
from ..io.masks import Mask
from ..io.oriented_scan import OrientedScan
from ..utils.components import encode_mask
from ..utils.sparse_voxels import decode_voxels, encode_voxels

AIR_HU, SOFT_TISSUE_HU = -1000, 40
NOISE_SIGMAS = 2.0
QUARTILE_SIGMAS = 0.674  # from the median of a normal distribution to its upper quartile
INTERIOR_CELL_SIZE = 3  # the side, in voxels, of the cells that count as interior if they are all foreground


def convert_to_fractions(hu: np.ndarray) -> np.ndarray:
    """Return the float32 tissue fractions of Hounsfield units."""
    return (hu.astype(np.float32) - AIR_HU) / (SOFT_TISSUE_HU - AIR_HU)


class SampledMask:
    """The N foreground voxels of a mask, and their tissue fractions: 0 is air, and 1 is soft tissue.

    Args:
        mask: the mask.
        scan: the CT on the same grid, in any axis order.

    Attributes:
        keys: (N,) sorted voxel keys. A row is an index into this and the other per-voxel arrays.
        voxels: (N, 3) indices.
        hu: a view of the CT in the mask's axis order.
        fractions: (N,) tissue fractions.
        spacing_mm: the (3,) voxel size.
        resolution_mm: `spacing_mm`, with the slice thickness instead of the slice spacing if that is larger.
        axial_axis: the axis that is closest to the craniocaudal direction.

    Raises:
        InputError: if the mask is empty.
    """

    def __init__(self, mask: Mask, scan: OrientedScan) -> None:
        self.mask = mask
        self.hu = apply_orientation(scan.hu, io_orientation(np.linalg.solve(mask.affine, scan.affine)))
        self.keys = encode_mask(mask.voxels)
        if not len(self.keys):
            raise InputError("the mask is empty")
        self.voxels = decode_voxels(self.keys)
        self.fractions = convert_to_fractions(self.hu[tuple(self.voxels.T)])
        self.spacing_mm = np.linalg.norm(mask.affine[:3, :3], axis=0)
        self.axial_axis = int(np.abs(mask.affine[2, :3] / self.spacing_mm).argmax())
        self.resolution_mm = np.maximum(self.spacing_mm, np.eye(3)[self.axial_axis] * scan.slice_thickness_mm)

    @cached_property
    def interior_rows(self) -> np.ndarray:
        """The rows of the voxels inside the wide airways."""
        _, cells, counts = np.unique(
            encode_voxels(self.voxels // INTERIOR_CELL_SIZE), return_inverse=True, return_counts=True
        )
        return np.flatnonzero(counts[cells] == counts.max())

    @cached_property
    def noise_margin(self) -> float:
        """The tissue fraction that noise can add. It is measured above the median, as HU are clipped below air."""
        median, upper_quartile = np.quantile(self.fractions[self.interior_rows], (0.5, 0.75))
        return NOISE_SIGMAS * float(upper_quartile - median) / QUARTILE_SIGMAS
