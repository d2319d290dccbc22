"""The airway mask cropped to its bounding box, in a canonical orientation."""

from functools import cached_property

import numpy as np
from nibabel.orientations import io_orientation
from scipy.linalg import polar
from scipy.spatial import KDTree

from ...utils.components import fill_holes
from ...utils.coordinates import convert_affine_ras_lps, voxels_to_lps
from ...utils.interpolation import interpolate_linear
from ...utils.sparse_voxels import allocate_sparse_zeros, decode_voxels, encode_voxels

PADDING_VOXELS = 2  # on every side, so that second-order neighbors are always in bounds
SPACING_QUANTUM_MM = 2.0**-16  # quantization step of the voxel axes, so that header rounding errors cannot break ties
BACKGROUND, HOLE, AIRWAY = 0, 1, 2


class Lumen:
    """A cropped airway mask and its local coordinate frame.

    The crop has the same axis order and directions however the file stores them, so permuting, flipping or rotating
    the affine does not change the extracted tree. Local coordinates are millimeters from the crop's corner, along the
    grid axes closest to LPS.

    An enclosed hole is treated as a segmentation error: it is measured as lumen, but no centerline enters it.

    Args:
        native_voxels: (N, 3) indices of the foreground voxels on the mask's own grid.
        affine: (4, 4) voxel-to-RAS matrix of that grid.
        body_scale: the patient's size relative to an adult's. Local millimeters are true ones divided by it.

    Attributes:
        mask_voxels: (N, 3) crop indices of `native_voxels`, in the same order.
        filled_voxels: (M, 3) crop indices of the foreground and its holes, in C order.
        labels: the crop as a uint8 volume of `BACKGROUND`, `HOLE` and `AIRWAY`.
        strides: (3,) element strides of `labels`; `voxels @ strides` gives flat indices.
        axes_mm: (3, 3) matrix from crop indices to local millimeters.
    """

    def __init__(self, native_voxels: np.ndarray, affine: np.ndarray, body_scale: float = 1) -> None:
        self.body_scale = body_scale
        orientation = io_orientation(affine)
        to_native = np.zeros((3, 3), int)
        to_native[np.arange(3), orientation[:, 0].astype(int)] = orientation[:, 1]
        voxels = native_voxels @ to_native
        corner = voxels.min(0) - PADDING_VOXELS
        self.mask_voxels = voxels - corner
        self._origin_lps = voxels_to_lps(to_native @ corner, affine)
        rotation, stretch = polar(affine[:3, :3] @ to_native)
        ras_to_lps = convert_affine_ras_lps(np.eye(4))[:3, :3]
        self._rotation = ras_to_lps @ rotation @ ras_to_lps
        self.axes_mm = ras_to_lps @ np.rint(stretch / body_scale / SPACING_QUANTUM_MM).astype(int) * SPACING_QUANTUM_MM
        self.inverse_axes = np.linalg.inv(self.axes_mm)
        self.min_spacing_mm = float(np.linalg.svd(self.axes_mm)[1].min())
        self.max_spacing_mm = float(np.linalg.norm(self.axes_mm, axis=0).max())
        self.voxel_volume_mm3 = float(abs(np.linalg.det(self.axes_mm)))
        self.mean_spacing_mm = self.voxel_volume_mm3 ** (1 / 3)
        self.filled_voxels = decode_voxels(fill_holes(np.sort(encode_voxels(self.mask_voxels))))
        self.labels = allocate_sparse_zeros(self.filled_voxels.max(0) + PADDING_VOXELS + 1, np.uint8)
        self.strides = np.array(self.labels.strides)
        self.labels[tuple(self.filled_voxels.T)] = HOLE
        self.labels[tuple(self.mask_voxels.T)] = AIRWAY

    def voxels_to_mm(self, voxels: np.ndarray) -> np.ndarray:
        """Convert (..., 3) crop indices to local millimeters."""
        return voxels @ self.axes_mm.T

    def mm_to_voxels(self, points_mm: np.ndarray) -> np.ndarray:
        """Convert (..., 3) local millimeters to fractional crop indices."""
        return points_mm @ self.inverse_axes.T

    def mm_to_lps(self, points_mm: np.ndarray) -> np.ndarray:
        """Convert (..., 3) local millimeters to LPS millimeters."""
        return self.body_scale * points_mm @ self._rotation.T + self._origin_lps

    def lps_to_mm(self, points_lps: np.ndarray) -> np.ndarray:
        """Convert (..., 3) LPS millimeters to local millimeters."""
        return (points_lps - self._origin_lps) @ self._rotation / self.body_scale

    def contains(self, voxels: np.ndarray) -> np.ndarray:
        """Return whether each of the (..., 3) integer crop indices is foreground. Holes are not."""
        return self.labels.take(voxels.clip(0, np.array(self.labels.shape) - 1) @ self.strides) == AIRWAY

    def sample_occupancy(self, voxels: np.ndarray) -> np.ndarray:
        """Interpolate the hole-filled mask at (3, N) fractional crop indices: 1 inside, 0.5 on the wall."""
        return interpolate_linear(self._filled_mask, voxels)

    def compute_wall_distance(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the distance in mm from each of the (..., 3) local points to the nearest of `wall_points`."""
        return self._wall_kdtree.query(points_mm)[0]

    @cached_property
    def wall_points(self) -> np.ndarray:
        """(F, 3) centers of the voxel faces between lumen and background, in local millimeters."""
        flat_indices = self.filled_voxels @ self.strides
        face_centers = [
            self.filled_voxels[self.labels.take(flat_indices + offset @ self.strides) == BACKGROUND] + offset / 2
            for offset in np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
        ]
        return self.voxels_to_mm(np.concatenate(face_centers))

    @cached_property
    def _filled_mask(self) -> np.ndarray:
        mask = allocate_sparse_zeros(self.labels.shape, np.uint8)
        mask[tuple(self.filled_voxels.T)] = 1
        return mask

    @cached_property
    def _wall_kdtree(self) -> KDTree:
        return KDTree(self.wall_points, 32, balanced_tree=False, compact_nodes=False)
