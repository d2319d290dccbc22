"""A lesion's shape, compressed so that it can be stored in airway.json."""

import base64
import zlib
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial import KDTree

from ...utils.coordinates import Grid, convert_affine_ras_lps, lps_to_voxels, voxels_to_lps
from ...utils.sparse_voxels import find_voxels

SPHERE_SIZE = 41  # voxels across


@dataclass(frozen=True)
class Lesion:
    """A binary mask of one lesion, cropped to its bounding box.

    Attributes:
        radius_mm: the radius of a sphere with the lesion's volume.
        shape: the shape of the mask.
        affine: the mask's voxel-to-RAS affine in mm, as 16 values in row-major order.
        bits: the mask's voxels, bit-packed, zlib-compressed and base64-encoded.
    """

    radius_mm: float
    shape: tuple[int, ...]
    affine: tuple[float, ...]
    bits: str

    @classmethod
    def from_mask(cls, mask: np.ndarray, affine: np.ndarray, radius_mm: float) -> "Lesion":
        """Encode a 3-D boolean `mask` with its (4, 4) voxel-to-RAS `affine`."""
        bits = base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode()
        return cls(radius_mm, mask.shape, tuple(affine.ravel().tolist()), bits)

    @classmethod
    def from_full_mask(cls, mask: np.ndarray, affine: np.ndarray) -> "Lesion":
        """Crop a non-empty boolean `mask` with its voxel-to-RAS `affine` to its bounding box, and encode it."""
        (box,) = ndimage.find_objects(mask.view(np.uint8))
        volume_mm3 = np.count_nonzero(mask) * abs(np.linalg.det(affine))
        box_affine = affine @ from_matvec(np.eye(3), [axis.start for axis in box])
        return cls.from_mask(mask[box], box_affine, float(np.cbrt(volume_mm3 * 3 / (4 * np.pi))))

    @classmethod
    def from_sphere(cls, center_mm: np.ndarray, diameter_mm: float) -> "Lesion":
        """Return a sphere around a (3,) LPS point."""
        offsets = np.moveaxis(np.indices((SPHERE_SIZE,) * 3), 0, -1) - SPHERE_SIZE // 2
        voxel_mm = diameter_mm / SPHERE_SIZE
        affine = convert_affine_ras_lps(from_matvec(voxel_mm * np.eye(3), center_mm + voxel_mm * offsets[0, 0, 0]))
        return cls.from_mask(np.linalg.norm(offsets, axis=-1) <= SPHERE_SIZE / 2, affine, diameter_mm / 2)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Lesion":
        """Deserialize the result of `to_dict`."""
        return cls(data["radius_mm"], tuple(data["shape"]), tuple(data["affine"]), data["bits"])

    def to_dict(self) -> dict[str, Any]:
        """Serialize to JSON-compatible values. The keys are a stored format."""
        return {"radius_mm": self.radius_mm, "shape": list(self.shape), "affine": list(self.affine), "bits": self.bits}

    @property
    def volume_ml(self) -> float:
        """The lesion's volume."""
        return 4 / 3 * np.pi * self.radius_mm**3 / 1000

    @property
    def boundary_points_mm(self) -> np.ndarray:
        """The (M, 3) LPS centers of the lesion's outermost voxels."""
        return self._decoded_geometry[3].data

    def contains_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Return whether each of the (N, 3) LPS points is inside the lesion."""
        mask, affine, _, _ = self._decoded_geometry
        return ndimage.map_coordinates(mask, lps_to_voxels(points_mm, affine).T, order=0, mode="grid-constant")

    def find_voxels(self, grid: Grid) -> np.ndarray:
        """Return the (N, 3) indices of the voxels of `grid` whose centers are inside the lesion."""
        corners = np.array(list(product(*((-0.5, size - 0.5) for size in self.shape))))
        corners = apply_affine(np.linalg.solve(grid.affine, np.reshape(self.affine, (4, 4))), corners)
        start, stop = (np.ceil(bound).astype(int).clip(0, grid.shape) for bound in (corners.min(0), corners.max(0)))
        voxels = np.indices(stop - start).reshape(3, -1).T + start
        return voxels[self.contains_points(voxels_to_lps(voxels, grid.affine))]

    def compute_distances_mm(self, points_mm: np.ndarray, half_width: float = 0.5) -> np.ndarray:
        """Return the (N,) distances from (N, 3) LPS points to the lesion's boundary; 0 for points inside it.

        Each boundary voxel is a box that extends `half_width` voxels from its center.
        """
        _, affine, boundary_voxels, kd_tree = self._decoded_geometry
        indices = lps_to_voxels(points_mm, affine)
        nearest_voxels = boundary_voxels[kd_tree.query(points_mm)[1]]
        boundary_points = voxels_to_lps(indices.clip(nearest_voxels - half_width, nearest_voxels + half_width), affine)
        return np.where(self.contains_points(points_mm), 0, np.linalg.norm(points_mm - boundary_points, axis=1))

    @cached_property
    def _decoded_geometry(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, KDTree]:
        """The mask, its affine, its (M, 3) boundary voxels and a k-d tree of their LPS positions."""
        packed_bits = np.frombuffer(zlib.decompress(base64.b64decode(self.bits)), np.uint8)
        mask = np.unpackbits(packed_bits, count=int(np.prod(self.shape))).reshape(self.shape).astype(bool)
        affine, boundary_voxels = np.reshape(self.affine, (4, 4)), find_voxels(mask & ~ndimage.binary_erosion(mask))
        # There are few queries, so construction time dominates.
        kd_tree = KDTree(voxels_to_lps(boundary_voxels, affine), leafsize=256, balanced_tree=False)
        return mask, affine, boundary_voxels, kd_tree
