"""Read and validate binary masks, and reorient and pad them to the grid of another volume."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from ..errors import GridMismatchError, InputError
from . import formats, grid
from .segments import LabelEncoder, read_label_map, read_label_volume

MAX_VOLUME_LITERS = 10  # exceeds the volume of both lungs, so even a mask with a parenchymal leak passes
MAX_SHIFT_VOXELS = 0.1  # far above the rounding error of a header, far below a half-voxel shift
MAX_AXIS_ERROR = 1e-3  # relative; allows for a qform's float32 quaternion, or a spacing with three decimals


@dataclass(frozen=True)
class Mask:
    """A binary volume and its geometry."""

    voxels: np.ndarray  # bool, in the (i, j, k) order of the file
    affine: np.ndarray  # (4, 4) float64, voxel to RAS mm

    @property
    def volume_ml(self) -> float:
        """The foreground volume, rounded to 0.1 mL."""
        return round(int(np.count_nonzero(self.voxels)) * get_voxel_volume_ml(self.affine), 1)


def read_mask(path: str | Path) -> Mask:
    """Read a NIfTI, NRRD or MetaImage file that contains 0 and at most one other value.

    A 3D Slicer segmentation must have at most one non-empty segment. It is padded to the scan that its header states.

    Raises:
        InputError: The file is unreadable, has another format or invalid geometry, or is not a binary mask.
    """
    path = Path(path)
    if formats.has_extension(path, formats.SEGMENTATION):
        return _read_segmentation(path)
    return create_mask(*read_label_volume(path, bool, LabelEncoder(path, max_labels=1)), path)


def _read_segmentation(path: Path) -> Mask:
    label_map = read_label_map(path)
    if len(label_map.segments) > 1:
        raise InputError(
            f"{path}: has several labels ({len(label_map.segments)} segments); "
            "merge the airway's segments into one, and delete any others"
        )
    voxels = np.zeros(label_map.grid.shape, bool, order="F")
    for segment in label_map.segments:
        voxels[tuple(map(slice, segment.corner, segment.corner + segment.voxels.shape))] = segment.voxels
    mask = create_mask(voxels, label_map.grid.affine, path)
    if reference := label_map.reference_grid:
        with suppress(InputError):  # the segments may be oversampled, or the reference may be outdated
            grid.check_affine(reference.affine, path)
            shape = grid.check_shape(reference.shape, path)
            return _crop_or_pad(mask, *_locate_grid(mask, reference.affine, shape, str(path)), str(path))
    return mask


def create_mask(voxels: np.ndarray, affine: np.ndarray, path: Path) -> Mask:
    """Return a `Mask`, or raise `InputError` if the foreground exceeds `MAX_VOLUME_LITERS`."""
    volume_liters = np.count_nonzero(voxels) * get_voxel_volume_ml(affine) / 1000
    if volume_liters > MAX_VOLUME_LITERS:
        raise InputError(
            f"{path}: its foreground of {volume_liters:.0f} liters exceeds the volume of the lungs: "
            "the mask may be inverted, or may be a body mask"
        )
    return Mask(voxels, affine)


def get_voxel_volume_ml(affine: np.ndarray) -> float:
    """Return the volume of one voxel in milliliters, given a (4, 4) affine in millimeters."""
    return float(abs(np.linalg.det(affine[:3, :3]))) / 1000


def reorient_to_grid(mask: Mask, affine: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return the voxels of `pad_to_grid`, transposed and flipped to match the grid. A full-size mask is not copied."""
    mask = pad_to_grid(mask, affine, shape, name)
    return apply_orientation(mask.voxels, io_orientation(np.linalg.solve(affine, mask.affine)))


def pad_to_grid(mask: Mask, affine: np.ndarray, shape: tuple[int, ...], name: str) -> Mask:
    """Return `mask`, in its own axis order, with the field of view of a grid that it is a crop of. It is not resampled.

    Args:
        mask: The mask. An empty margin of a cropped mask may lie outside the grid.
        affine: (4, 4) voxel-to-RAS matrix of the target grid.
        shape: Shape of the target grid.
        name: Names the mask in the error message.

    Raises:
        GridMismatchError: The mask is not on the grid's lattice, or is neither the whole grid nor a crop of it.
    """
    start, stop = _locate_grid(mask, affine, shape, name)
    is_cropped = (stop - start > mask.voxels.shape).any()
    if not is_cropped and (start.any() or (stop != mask.voxels.shape).any()):
        raise _create_grid_error(mask, affine, shape, name)
    return _crop_or_pad(mask, start, stop, name)


def pad_to_cover(mask: Mask, other: Mask, name: str) -> Mask:
    """Return `mask` padded to contain the grid of `other`, if the two overlap and differ in size.

    Two grids of one size at different positions are not two crops: one of the headers is wrong.

    Raises:
        GridMismatchError: The masks are on different lattices. `name` is that of `other`.
    """
    _locate_grid(other, mask.affine, mask.voxels.shape, name)
    start, stop = _locate_grid(mask, other.affine, other.voxels.shape, name)
    if (stop - start == mask.voxels.shape).all() or (stop <= 0).any() or (start >= mask.voxels.shape).any():
        return mask
    return _crop_or_pad(mask, np.minimum(start, 0), np.maximum(stop, mask.voxels.shape), name)


def _locate_grid(mask: Mask, affine: np.ndarray, shape: tuple[int, ...], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and exclusive stop of a grid in the mask's voxel indices, or raise if its lattice differs."""
    mask_to_grid = np.linalg.solve(affine, mask.affine)
    lattice_map = np.rint(mask_to_grid)
    error_mm, spacing_mm = affine @ (mask_to_grid - lattice_map), np.linalg.norm(mask.affine[:3, :3], axis=0)
    if (
        not np.array_equal(lattice_map[:3, :3].T @ lattice_map[:3, :3], np.eye(3))
        or np.linalg.norm(error_mm[:3, 3]) > MAX_SHIFT_VOXELS * spacing_mm.min()  # at the mask's stored origin
        or (np.linalg.norm(error_mm[:3, :3], axis=0) > MAX_AXIS_ERROR * spacing_mm).any()
    ):
        raise _create_grid_error(mask, affine, shape, name)
    corners = np.rint(apply_affine(np.linalg.inv(lattice_map), [(0, 0, 0), np.subtract(shape, 1)])).astype(int)
    return corners.min(0), corners.max(0) + 1


def _crop_or_pad(mask: Mask, start: np.ndarray, stop: np.ndarray, name: str) -> Mask:
    """Return the box from `start` to `stop` of `mask`, or raise `GridMismatchError` if that would drop foreground."""
    if not start.any() and (stop == mask.voxels.shape).all():
        return mask
    kept_voxels = mask.voxels[tuple(map(slice, start.clip(0), stop.clip(0)))]
    if not kept_voxels.size or np.count_nonzero(kept_voxels) < np.count_nonzero(mask.voxels):
        raise GridMismatchError(f"{name}: the mask is not on the grid of its counterpart: it extends beyond that grid")
    voxels, offset = np.zeros(stop - start, bool, order="F"), (-start).clip(0)
    voxels[tuple(map(slice, offset, offset + kept_voxels.shape))] = kept_voxels
    return Mask(voxels, mask.affine @ from_matvec(np.eye(3), start))


def _create_grid_error(mask: Mask, affine: np.ndarray, shape: tuple[int, ...], name: str) -> GridMismatchError:
    orientation = io_orientation(np.linalg.solve(affine, mask.affine))
    mask_shape = apply_orientation(mask.voxels, orientation).shape
    mask_affine = mask.affine @ inv_ornt_aff(orientation, mask.voxels.shape)
    distance_mm = grid.compute_max_displacement_mm(mask_affine, affine, shape)
    return GridMismatchError(
        f"{name}: the mask ({_format_grid(mask_shape, mask_affine)}) is not on the grid of its counterpart "
        f"({_format_grid(shape, affine)}): voxels lie up to {distance_mm:.2f} mm apart; resample it first"
    )


def _format_grid(shape: tuple[int, ...], affine: np.ndarray) -> str:
    spacing_text = " x ".join(f"{size_mm:.4g}" for size_mm in np.linalg.norm(affine[:3, :3], axis=0))
    return f"{' x '.join(map(str, shape))} voxels of {spacing_text} mm"
