"""The part of the CT around one target, which lesion growth, route extension and the biopsy measures share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from ..io.oriented_scan import OrientedScan
from ..segmentation.lung_segmentation import Lungs
from ..segmentation.vessels import Vessels, segment_vessels
from ..utils.coordinates import lps_to_voxels
from ..utils.sparse_voxels import rasterize_voxels


@dataclass(frozen=True, eq=False, repr=False)
class Neighborhood:
    """A box of a scan. Its volumes have the shape of `hu`, and are computed on first use.

    Attributes:
        lungs: the case's lungs, with its scan and its airways.
        box: the three slices of `scan.hu` that the neighborhood covers.
    """

    lungs: Lungs
    box: tuple[slice, ...]

    @classmethod
    def from_points(cls, lungs: Lungs, points_mm: np.ndarray, margins_mm: np.ndarray | float) -> "Neighborhood":
        """Return the part of the scan that contains a ball of radius `margins_mm` around each of (n, 3) LPS points."""
        scan = lungs.scan
        voxels = lps_to_voxels(np.reshape(points_mm, (-1, 3)), scan.affine)
        margins, shape = np.reshape(margins_mm, (-1, 1)) / scan.spacing_mm, np.array(scan.hu.shape)
        start = np.floor((voxels - margins).min(0)).astype(int).clip(0, shape - 1)
        stop = (np.ceil((voxels + margins).max(0)).astype(int) + 1).clip(start + 1, shape)
        return cls(lungs, tuple(map(slice, start.tolist(), stop.tolist())))

    @property
    def scan(self) -> OrientedScan:
        """The whole scan."""
        return self.lungs.scan

    @property
    def hu(self) -> np.ndarray:
        """The (x, y, z) Hounsfield units: a view of the scan."""
        return self.scan.hu[self.box]

    @property
    def spacing_mm(self) -> np.ndarray:
        """The (3,) voxel size."""
        return self.scan.spacing_mm

    @cached_property
    def affine(self) -> np.ndarray:
        """The (4, 4) map from indices of `hu` to RAS mm."""
        return self.scan.affine @ from_matvec(np.eye(3), [axis.start for axis in self.box])

    @cached_property
    def airways(self) -> np.ndarray:
        """The boolean airway mask."""
        return rasterize_voxels(self.lungs.airway_voxels - [axis.start for axis in self.box], self.hu.shape)

    @cached_property
    def lung_mask(self) -> np.ndarray:
        """The boolean mask of the lungs out to the pleura, with their vessels and lesions."""
        return self.lungs.compute_mask(self.box)

    @cached_property
    def vessels(self) -> Vessels:
        """The pulmonary vessels."""
        return segment_vessels(self.scan, self.lung_mask, self.lungs.airway_voxels, self.box)

    def sample_volume(self, volume: np.ndarray, points_mm: np.ndarray, outside_value: float = 0) -> np.ndarray:
        """Return the values of `volume`, which has the shape of `hu`, at the voxels nearest to (..., 3) LPS points."""
        voxels = lps_to_voxels(np.reshape(points_mm, (-1, 3)), self.affine).T
        values = ndimage.map_coordinates(volume, voxels, order=0, mode="grid-constant", cval=outside_value)
        return values.reshape(np.shape(points_mm)[:-1])
