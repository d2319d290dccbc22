"""An estimate of the memory that a case needs, from its header."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import nibabel as nib
import pydicom
from nibabel.openers import Opener

from ..io import formats
from ..io.dicom.header import suppress_pydicom_warnings

CASE_GB, GB_PER_VOXEL = 0.6, 8e-9  # beyond the imported libraries
DEFAULT_VOXEL_COUNT = 512 * 512 * 800


def estimate_case_gb(source: str | Sequence[str]) -> float:
    """Return the peak memory for a scan or mask in any format, with any outputs."""
    return CASE_GB + GB_PER_VOXEL * _count_voxels(source)


def _count_voxels(source: str | Sequence[str]) -> int:
    """Return the count in a NIfTI-1 or DICOM header. Otherwise assume a large scan, with a voxel per byte or more."""
    with suppress(Exception):  # the case's reader reports a damaged file
        paths = [Path(source)] if isinstance(source, str) else list(map(Path, source))
        if formats.has_extension(paths[0], formats.NIFTI):
            with Opener(str(paths[0])) as file:
                block = file.read(nib.Nifti1Header.sizeof_hdr)
            if nib.Nifti1Header.may_contain_header(block):
                return abs(math.prod(nib.Nifti1Header(block, check=False).get_data_shape()))
        elif not isinstance(source, str):
            with suppress_pydicom_warnings():
                header = pydicom.dcmread(paths[0], stop_before_pixels=True, force=True)
                return abs(len(paths) * int(header.get("NumberOfFrames") or 1) * header.Rows * header.Columns)
        return max(DEFAULT_VOXEL_COUNT, paths[0].stat().st_size)
    return DEFAULT_VOXEL_COUNT
