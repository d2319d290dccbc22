"""Write volumes as NIfTI-1."""

from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip


def save_nifti(voxels: np.ndarray, affine: np.ndarray, path: Path, comments: Sequence[bytes] = ()) -> None:
    """Write `build_nifti_image(voxels, affine, comments)` to `path`, compressed if its suffix is `.gz`."""
    image = build_nifti_image(voxels, affine, comments)
    with path.open("wb") as file:
        if path.suffix != ".gz":
            image.to_stream(file)
            return
        # Omitting the file name and timestamp from the gzip header makes the output reproducible.
        with igzip.IGzipFile("", "wb", fileobj=file, mtime=0) as gzip_stream:
            image.to_stream(gzip_stream)


def build_nifti_image(voxels: np.ndarray, affine: np.ndarray, comments: Sequence[bytes] = ()) -> nib.Nifti1Image:
    """Return an image with equal qform and sform, so that all readers agree on its geometry.

    Args:
        voxels: (i, j, k) volume.
        affine: (4, 4) voxel-to-RAS matrix in millimeters.
        comments: Stored as comment extensions of the header.
    """
    image = nib.Nifti1Image(voxels, affine)
    image.set_qform(affine, "scanner")
    image.set_sform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    image.header.extensions.extend(nib.nifti1.Nifti1Extension("comment", comment) for comment in comments)
    return image
