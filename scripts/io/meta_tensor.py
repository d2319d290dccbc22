"""Extract the voxels and the affine of a MONAI `MetaTensor`, and reject one whose geometry is unknown."""

import sys
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from ..errors import InputError
from ..utils.coordinates import convert_affine_ras_lps
from . import grid
from .nifti import read_header_affine

# Values of `meta["space"]`. MONAI's `NrrdReader` can leave the long names of the NRRD header.
RAS_SPACES, LPS_SPACES = ("RAS", "right-anterior-superior"), ("LPS", "left-posterior-superior")
# MONAI's `NibabelReader` copies these header fields into `meta`.
NIFTI_GEOMETRY_FIELDS = (
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim"),
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
# `Spacing` and `Orientation` record their input's affine under these keys of an applied operation's `extra_info`.
INPUT_AFFINE_KEYS = ("src_affine", "original_affine")
DEPLOY_AFFINE_KEY = "nifti_affine_transform"  # the voxel-to-RAS affine of a DICOM series that MONAI Deploy has read


def is_meta_tensor(image: object) -> bool:
    """Return whether `image` is a `MetaTensor`, without importing MONAI."""
    module = sys.modules.get("monai.data.meta_tensor")
    return module is not None and isinstance(image, module.MetaTensor)


def is_deploy_image(image: Any) -> bool:
    """Return whether `image` is a `MetaTensor` from MONAI Deploy's bundle operator."""
    return is_meta_tensor(image) and DEPLOY_AFFINE_KEY in image.meta


def unpack_meta_tensor(image: Any, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the (x, y, z) voxels and the (4, 4) voxel-to-RAS affine of a `MetaTensor`.

    Args:
        image: Shape (x, y, z) or (1, x, y, z), on any device. The returned voxels may share its memory.
        path: Names the image in error messages.

    Raises:
        InputError: `image` is a batch, is not one volume, has pending operations, or has no valid geometry.
    """
    if image.is_batch:
        raise InputError(f"{path}: is a batch of shape {tuple(image.shape)}; split it with decollate_batch first")
    if image.pending_operations:  # the voxels and the affine do not yet reflect these operations
        raise InputError(
            f"{path}: has pending_operations of lazy transforms; "
            "call monai.transforms.lazy.functional.apply_pending first"
        )
    has_channel_axis = image.ndim == 4 and image.shape[0] == 1
    shape = grid.check_shape(tuple(image.shape[1:] if has_channel_axis else image.shape), path)

    affine = np.array(image.affine.tolist(), dtype=float)
    if affine.shape != (4, 4):
        raise InputError(f"{path}: its affine has shape {affine.shape}, not (4, 4)")
    _check_geometry_is_known(image, affine, shape, path)
    # Deploy's bundle operator sets an RAS affine even if `affine_lps_to_ras=False` has set the space to LPS.
    space = "RAS" if is_deploy_image(image) else str(image.meta.get("space", "RAS"))
    if space not in RAS_SPACES + LPS_SPACES:
        raise InputError(f'{path}: its meta["space"] is {space!r}, not "RAS" or "LPS"')

    tensor = image.as_tensor().detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bfloat16
        tensor = tensor.float()
    return tensor.numpy(force=True).reshape(shape), convert_affine_ras_lps(affine) if space in LPS_SPACES else affine


def _check_geometry_is_known(image: Any, affine: np.ndarray, shape: tuple[int, ...], path: Path) -> None:
    """Reject an affine that derives from a default of MONAI or nibabel, because left and right are then unknown."""
    original_affine = image.meta.get("original_affine")  # set by MONAI's file readers
    is_from_file = original_affine is not None and (
        bool(image.applied_operations) or np.array_equal(original_affine, affine)  # else the caller set `affine`
    )
    # A file can also yield the identity: `NibabelReader` replaces an sform that contradicts `pixdim` with the qform.
    if np.array_equal(original_affine, np.eye(4)) if is_from_file else _has_default_affine(image, affine):
        raise InputError(
            f"{path}: has no orientation (its affine is, or derives from, MONAI's default identity matrix), so left "
            "and right are unknown; pass the file's path instead, or set the tensor's affine"
        )
    if is_from_file and all(field in image.meta for field in NIFTI_GEOMETRY_FIELDS):
        header = nib.Nifti2Header()
        for field in NIFTI_GEOMETRY_FIELDS:
            header[field] = np.asarray(image.meta[field])
        header["pixdim"] = np.asarray(image.meta.get("original_pixdim", header["pixdim"]))  # `Spacing` updates `pixdim`
        read_header_affine(header, shape, path)  # raises if the qform and sform are absent or contradictory


def _has_default_affine(image: Any, affine: np.ndarray) -> bool:
    """Return whether the affine was the identity before `image.applied_operations`, judged by their records."""
    preceding_count = len(image.applied_operations)
    for index, operation in enumerate(image.applied_operations):
        extra_info = operation.get("extra_info", {})
        if recorded_affines := [extra_info[key] for key in INPUT_AFFINE_KEYS if extra_info.get(key) is not None]:
            affine, preceding_count = np.asarray(recorded_affines[0]), index
            break
    if preceding_count == 0:
        return np.array_equal(affine, np.eye(4))
    # Crops, pads and flips record no affine, but they map the identity to an integer matrix with 1 mm spacing.
    return np.allclose(affine, np.rint(affine)) and np.allclose(np.linalg.norm(affine[:3, :3], axis=0), 1)
