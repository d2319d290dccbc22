"""Read and validate one CT scan in any supported format."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..errors import InputError
from . import formats
from .candidates import open_candidates
from .cases import find_single_case
from .dicom.volume import read_dicom
from .grid import orthogonalize_scan
from .hounsfield import HounsfieldConverter, read_hounsfield
from .itk_volume import read_itk_volume
from .nifti import read_nifti
from .placeholder_affine import check_placeholder_affine


@dataclass(frozen=True)
class Scan:
    """A CT volume in Hounsfield units on an orthogonal grid."""

    hu: np.ndarray  # int16 in [-1024, 3071], in the (i, j, k) order of the file
    affine: np.ndarray  # (4, 4) float64, voxel to RAS mm, with orthogonal columns
    notes: list[str] = field(default_factory=list)  # messages for the user about how the scan was read
    slice_thickness_mm: float = 0.0  # 0 if unknown; exceeds the slice spacing if slices overlap


def get_source_path(source: str | Path | Sequence[str]) -> Path:
    """Return the path of a single-path `source`, or the deepest directory that contains all of its files."""
    paths = _list_paths(source)
    return paths[0] if len(paths) == 1 else Path(os.path.commonpath([path.absolute() for path in paths]))


def read_scan(source: str | Path | Sequence[str], *, hu_offset: float = 0) -> Scan:
    """Read a CT scan, and resample it if its grid is sheared.

    Args:
        source: A volume file, the files of one DICOM series, or a directory or zip archive of exactly one scan.
        hu_offset: Added to the values after the file's rescale slope and intercept.

    Raises:
        InputError: The scan is unreadable or damaged, or its geometry or values are invalid.
        MissingDependencyError: The format needs ITK, which is not installed.
    """
    paths, source_path = _list_paths(source), get_source_path(source)
    try:
        for path in paths:
            path.stat()  # raises if the path does not exist
        if len(paths) == 1 and (source_path.is_dir() or formats.is_zip_source(source_path)):
            return _read_only_case(source_path, hu_offset)
        if len(paths) == 1 and formats.has_extension(source_path, formats.UNSUPPORTED):
            raise InputError(f"{source_path}: unsupported format; convert it to {', '.join(formats.VOLUME)} or DICOM")
        (hu, affine, notes, thickness_mm), unit_notes = read_hounsfield(
            lambda converter: _read_volume(paths, source_path, converter), hu_offset, source_path
        )
        return create_scan(hu, affine, notes + unit_notes, source_path, thickness_mm)
    except OSError as error:
        raise InputError(f"{error.filename or source_path}: cannot be read ({error.strerror})") from error
    except MemoryError as error:
        raise InputError(f"{source_path}: does not fit in the memory available") from error


def create_scan(hu: np.ndarray, affine: np.ndarray, notes: list[str], path: Path, thickness_mm: float = 0.0) -> Scan:
    """Return the `Scan` of a volume, resampled if its grid is sheared. Raises `InputError` for a wrong `affine`."""
    affine_notes = check_placeholder_affine(hu, affine, path)
    hu, affine, grid_notes = orthogonalize_scan(hu, affine, path)
    return Scan(hu, affine, notes + affine_notes + grid_notes, thickness_mm)


def _read_volume(
    paths: list[Path], source_path: Path, converter: HounsfieldConverter
) -> tuple[np.ndarray, np.ndarray, list[str], float]:
    """Return the results of `read_dicom`, for any format."""
    if len(paths) > 1 or not formats.has_extension(source_path, formats.VOLUME):
        return read_dicom(paths, source_path, converter)
    read_file = read_nifti if formats.has_extension(source_path, formats.NIFTI) else read_itk_volume
    return *read_file(source_path, np.int16, converter), [], 0.0


def _list_paths(source: str | Path | Sequence[str]) -> list[Path]:
    paths = [Path(source)] if isinstance(source, str | Path) else [Path(file) for file in source]
    if not paths:
        raise InputError("source is an empty list; expected the files of one DICOM series")
    return paths


def _read_only_case(path: Path, hu_offset: float) -> Scan:
    with open_candidates(find_single_case(path)) as (case, *_):
        scan = read_scan(case["image"], hu_offset=hu_offset)
    return replace(scan, notes=case["notes"] + scan.notes)
