"""A scan in RAS axis order that records the grid it was stored on."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from nibabel.orientations import inv_ornt_aff, io_orientation

from ..utils.chunks import process_halves
from ..utils.coordinates import Grid
from .images import convert_to_scan
from .scan import Scan, read_scan


@dataclass(frozen=True, eq=False)
class OrientedScan:
    """The CT as it was read, unaffected by later preprocessing.

    Attributes:
        hu: (x, y, z) int16 Hounsfield units, with the stored axes permuted and flipped to the closest to RAS.
        affine: (4, 4) map from indices of `hu` to RAS mm.
        native_grid: the stored shape and affine, on which results are written.
        slice_thickness_mm: 0 if the file does not state it.
    """

    hu: np.ndarray = field(repr=False)
    affine: np.ndarray = field(repr=False)
    native_grid: Grid
    slice_thickness_mm: float

    @property
    def spacing_mm(self) -> np.ndarray:
        """The (3,) voxel size along the axes of `hu`."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def crop_to(self, grid: Grid) -> "OrientedScan":
        """Return a view of the voxels within the field of view of `grid`, whose axes are parallel to the scan's."""
        corners = apply_affine(np.linalg.solve(self.affine, grid.affine), [(-0.5,) * 3, np.array(grid.shape) - 0.5])
        start, stop = np.rint(np.sort(corners, axis=0) + 0.5).astype(int).clip(0)
        affine = self.affine @ from_matvec(np.eye(3), start)
        return replace(self, hu=self.hu[tuple(map(slice, start, stop))], affine=affine)


def load_scan(source: Any, hu_offset: float) -> Scan:
    """Return the validated scan from a path, a list of DICOM files, or an image in memory, with `hu_offset` added."""
    if isinstance(source, str | os.PathLike):
        return read_scan(os.fspath(source), hu_offset=hu_offset)
    if isinstance(source, list | tuple) and all(isinstance(file, str | os.PathLike) for file in source):
        return read_scan(source, hu_offset=hu_offset)
    return convert_to_scan(source, hu_offset)


def orient_scan(scan: Scan) -> OrientedScan:
    """Return `scan` with RAS axes. To avoid a copy, `scan.hu` is flipped in place, so do not use `scan` afterwards."""
    axes, signs = io_orientation(scan.affine).astype(int).T
    _flip_in_place(scan.hu, signs)
    affine = scan.affine @ inv_ornt_aff(np.column_stack([range(3), signs]), scan.hu.shape)
    order = np.argsort(axes)
    native_grid = Grid(scan.hu.shape, scan.affine)
    return OrientedScan(scan.hu.transpose(order), affine[:, [*order, 3]], native_grid, scan.slice_thickness_mm)


def _flip_in_place(volume: np.ndarray, signs: np.ndarray) -> None:
    def swap_slices(indices: slice) -> None:
        for k in range(indices.start, indices.stop):
            opposite_slice = flipped_view[:, :, -1 - k].copy("F")
            volume[:, :, k] = flipped_view[:, :, k].copy("F")
            volume[:, :, -1 - k] = opposite_slice

    if (signs < 0).any():
        flipped_view = volume[:: signs[0], :: signs[1], :: signs[2]]
        process_halves(swap_slices, (volume.shape[2] + 1) // 2)
