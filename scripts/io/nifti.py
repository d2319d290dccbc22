"""Read NIfTI-1 and NIfTI-2 files a few slices at a time. nibabel parses the header."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from isal import igzip, igzip_lib
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError

from ..errors import InputError
from . import grid

FORM_TOLERANCE_MM = 1.0  # maximum qform-to-sform distance; the qform's float32 quaternion alone can cause 0.5 mm
GZIP_MAGIC, CHUNK_BYTES = b"\x1f\x8b", 2**20
SLAB_VOXELS = 2**19  # few calls per volume, because a prefetching thread waits for the GIL after each one
MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # keyed by the `xyzt_units` codes for meters and microns


def read_nifti(
    path: Path,
    dtype: type,
    convert_slice: Callable[[np.ndarray, float, float], np.ndarray],
    *,
    is_label_map: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Read a `.nii` or `.nii.gz` file, converting its slices as they are read.

    Args:
        path: The file.
        dtype: Data type of the returned volume.
        convert_slice: Called with each (i, j, k) slab of stored values, `scl_slope` and `scl_inter`.
        is_label_map: Accept a single slice, and convert one slice at a time, which determines the labels' order.

    Returns:
        The (i, j, k) volume in Fortran order, and the (4, 4) voxel-to-RAS affine in millimeters.

    Raises:
        InputError: The file is truncated or damaged, or its shape or geometry is invalid.
    """
    # ISA-L decompresses faster than zlib.
    with path.open("rb") as file, igzip.open(file) if file.peek(2).startswith(GZIP_MAGIC) else file as stream:
        try:
            header = _read_header(stream, path)
            shape = grid.check_shape(header.get_data_shape(), path, allow_single_slice=is_label_map)
            affine = read_header_affine(header, shape, path)
            stored_dtype, (slope, intercept) = header.get_data_dtype(), header.get_slope_inter()
            voxels: np.ndarray = np.empty(shape, dtype, order="F")
            depth = 1 if is_label_map else max(1, SLAB_VOXELS // (shape[0] * shape[1]))
            buffer = np.empty((*shape[:2], depth), stored_dtype, order="F")
            for start in range(0, shape[2], depth):
                slab = buffer[:, :, : shape[2] - start]
                if stream.readinto(slab.T.view(np.uint8).data) < slab.nbytes:
                    raise EOFError
                voxels[:, :, start : start + depth] = convert_slice(slab, slope or 1, intercept or 0)
            while stream.read(CHUNK_BYTES):  # gzip verifies its checksum only at the end of the stream
                pass
        except (OSError, EOFError, igzip_lib.IsalError) as error:  # type: ignore[misc]
            raise InputError(f"{path}: is truncated or damaged") from error
        except (HeaderDataError, KeyError, ValueError, OverflowError) as error:
            raise InputError(f"{path}: has a damaged header") from error
    return voxels, affine


def _read_header(stream: BinaryIO, path: Path) -> Nifti1Header:
    """Parse the header and advance `stream`, which is not seekable, to the first voxel."""
    block = b""
    for header_class in (Nifti1Header, Nifti2Header):
        block += stream.read(header_class.sizeof_hdr - len(block))
        if header_class.may_contain_header(block):
            # nibabel's check would print to the console, and would replace a spacing of 0 with 1 mm.
            header = header_class(block, check=False)
            # The standard treats a smaller `vox_offset`, such as the 0 that some programs write, as the minimum.
            remaining_bytes = max(header.get_data_offset(), header_class.single_vox_offset) - len(block)
            while remaining_bytes and (skipped_bytes := len(stream.read(min(remaining_bytes, CHUNK_BYTES)))):
                remaining_bytes -= skipped_bytes
            return header
    raise InputError(f"{path}: is not a NIfTI file, or is truncated")


def read_header_affine(header: Nifti1Header, shape: tuple[int, ...], path: Path) -> np.ndarray:
    """Return the (4, 4) voxel-to-RAS affine in millimeters: the sform if it is set, otherwise the qform.

    Normalizes the sign in `header["pixdim"][0]` in place.

    Raises:
        InputError: Neither form is set, a form is invalid, or the forms disagree on a grid of `shape`.
    """
    unit_mm = MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    row_scales = np.array([[unit_mm], [unit_mm], [unit_mm], [1.0]])
    forms = []
    if header["sform_code"] > 0:
        forms.append(row_scales * header.get_sform())
    if header["qform_code"] > 0:
        grid.check_spacing(unit_mm * header["pixdim"][1:4], path)
        header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # the standard treats a qfac of 0 as 1
        forms.append(row_scales * header.get_qform())
    if not forms:
        raise InputError(f"{path}: has no orientation (qform and sform codes are 0), so left and right are unknown")
    for form in forms:
        grid.check_affine(form, path)

    affine, other_affine = forms[0], forms[-1]
    if grid.compute_shear_cosine(affine) > grid.MAX_COSINE:
        # A qform cannot represent shear, so its axes are approximate.
        cosines = (grid.get_direction_cosines(affine) * grid.get_direction_cosines(other_affine)).sum(axis=0)
        spacings_mm = np.linalg.norm([affine[:3, :3], other_affine[:3, :3]], axis=1)
        similarity = min(*cosines, *(spacings_mm.min(axis=0) / spacings_mm.max(axis=0)))
        forms_agree = similarity > 0.8 and math.dist(affine[:3, 3], other_affine[:3, 3]) <= FORM_TOLERANCE_MM
    else:
        forms_agree = grid.compute_max_displacement_mm(affine, other_affine, shape) <= FORM_TOLERANCE_MM
    if not forms_agree:
        raise InputError(f"{path}: contradictory orientation, its qform and sform disagree")
    return affine
