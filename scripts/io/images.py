"""Convert in-memory images (nibabel, ITK, MONAI) to scans and masks, with the same checks as files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from ..errors import InputError
from ..utils.coordinates import convert_affine_ras_lps
from . import grid
from .hounsfield import read_hounsfield
from .masks import Mask, create_mask
from .meta_tensor import is_meta_tensor, unpack_meta_tensor
from .nifti import read_header_affine
from .scan import Scan, create_scan
from .segments import LabelEncoder

IMAGE_NAME = Path("the image")  # replaces the file path in error messages


def convert_to_scan(image: Any, hu_offset: float) -> Scan:
    """Copy an in-memory CT into a `Scan`. `image` is not modified.

    Args:
        image: A nibabel NIfTI image, an `itk.Image`, or a MONAI `MetaTensor` of shape (x, y, z) or (1, x, y, z).
        hu_offset: Added to the voxel values to obtain Hounsfield units.

    Raises:
        TypeError: `image` has another type, such as a plain array or tensor.
        InputError: The shape, geometry or values are not those of a CT volume.
    """
    (hu, affine), notes = read_hounsfield(partial(_convert_image, image, np.int16), hu_offset, IMAGE_NAME)
    return create_scan(hu, affine, notes, IMAGE_NAME)


def convert_to_mask(image: Any) -> Mask:
    """Copy an in-memory binary image, of any type that `convert_to_scan` accepts, into a `Mask`.

    Raises:
        TypeError: `image` has an unsupported type.
        InputError: The shape, geometry or values are not those of a binary mask.
    """
    return create_mask(*_convert_image(image, bool, LabelEncoder(IMAGE_NAME, max_labels=1)), IMAGE_NAME)


def _convert_image(
    image: Any, dtype: type, convert_slice: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a new (x, y, z) array of `dtype` and the voxel-to-RAS affine."""
    if isinstance(image, nib.Nifti1Pair):
        stored_values, affine = _unpack_nibabel_image(image)
    elif type(image).__name__.startswith("itkImage"):  # avoids the slow import of ITK
        stored_values, affine = _unpack_itk_image(image)
    elif is_meta_tensor(image):
        stored_values, affine = unpack_meta_tensor(image, IMAGE_NAME)
    else:
        raise TypeError(
            "image: expected a path, a nibabel NIfTI image, an itk.Image or a MONAI MetaTensor, "
            f"not {type(image).__name__}"
        )
    grid.check_affine(affine, IMAGE_NAME)
    if stored_values.dtype == bool:
        stored_values = stored_values.view(np.uint8)
    voxels: np.ndarray = np.empty(stored_values.shape, dtype, order="F")
    # Each slice contains the innermost axes of both arrays, so a C-ordered image is transposed within the CPU's cache.
    axis = 1 if np.abs(stored_values.strides).argmin() == 2 else 2
    for target, source in zip(np.moveaxis(voxels, axis, 0), np.moveaxis(stored_values, axis, 0), strict=True):
        target[:] = convert_slice(source)
    return voxels, affine


def _unpack_nibabel_image(image: nib.Nifti1Pair) -> tuple[np.ndarray, np.ndarray]:
    shape, header = grid.check_shape(image.shape, IMAGE_NAME), image.header.copy()
    if image.affine is not None and not np.allclose(image.affine, header.get_best_affine()):  # modified in memory
        header.set_sform(image.affine, "aligned")
        header.set_qform(None, 0)
    affine = read_header_affine(header, shape, IMAGE_NAME)
    try:
        return np.asarray(image.dataobj).reshape(shape), affine
    except (OSError, EOFError) as error:
        raise InputError(f"{IMAGE_NAME}: its file is missing, truncated or damaged") from error


def _unpack_itk_image(image: Any) -> tuple[np.ndarray, np.ndarray]:
    import itk

    sizes, channel_count = list(itk.size(image)), image.GetNumberOfComponentsPerPixel()
    shape = grid.check_shape(sizes + [channel_count] * (channel_count > 1), IMAGE_NAME)
    lps_affine = np.eye(4)
    lps_affine[:3, :3] = (itk.array_from_matrix(image.GetDirection()) * list(image.GetSpacing()))[:3, :3]
    # A region extracted from a larger image has a non-zero start index, so its first voxel is not at the origin.
    lps_affine[:3, 3] = list(image.TransformIndexToPhysicalPoint(image.GetLargestPossibleRegion().GetIndex()))[:3]
    return np.asarray(itk.array_view_from_image(image)).T.reshape(shape), convert_affine_ras_lps(lps_affine)
