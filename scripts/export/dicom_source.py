"""Reading and validating the DICOM series that a DICOM Segmentation references."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..io import grid
from ..io.dicom.header import Header, read_header
from ..io.dicom.volume import compute_series_grid
from ..utils.coordinates import convert_affine_ras_lps
from .dicom_attributes import check_attributes, preserve_text_bytes

# DICOM type 2 attributes must be present but may be empty. Anonymizers often remove them.
TYPE_2_ATTRIBUTES = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
SHARED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")


@dataclass(frozen=True, eq=False)
class SourceSeries:
    """The headers and geometry of a DICOM series.

    Attributes:
        datasets: The pydicom datasets, without pixel data or duplicates.
        slice_indices: The volume's slice index of each frame of `datasets`.
        shape: The volume's (columns, rows, slices).
        affine: The (4, 4) voxel-to-RAS matrix in mm.
        character_set: The first dataset's SpecificCharacterSet, if it has one. It is removed from `datasets`, because
            highdicom rejects values that scanners write, such as an empty first value before `ISO 2022 IR 87`.
    """

    datasets: list[Any]
    slice_indices: np.ndarray
    shape: tuple[int, ...]
    affine: np.ndarray
    character_set: str | Sequence[str] | None


def read_source_series(files: Sequence[str]) -> SourceSeries:
    """Read the headers of a series, and add the attributes that highdicom requires.

    Raises:
        InputError: If a DICOM-SEG cannot reference `files` slice by slice: they are not DICOM, the gantry is tilted,
            an attribute is missing, invalid or inconsistent, or there are several multi-frame files.
    """
    headers = [header for file in files if (header := read_header(Path(file))) and header.frames]
    frames = [frame for header in headers for frame in header.frames]
    if len(headers) < len(files) or not frames:
        raise InputError("dicom_seg: needs a DICOM series to reference, but the input is not DICOM")
    slice_indices, shape, lps_affine = compute_series_grid(frames, headers[0].size, headers[0].path.parent)
    _check_no_gantry_tilt(lps_affine, shape)

    frame_file_indices = np.repeat(np.arange(len(headers)), [len(header.frames) for header in headers])
    file_indices = np.unique(frame_file_indices[np.unique(slice_indices, return_index=True)[1]])  # no duplicates
    if len(file_indices) > 1 and any(len(headers[index].frames) > 1 for index in file_indices):
        raise InputError("dicom_seg: cannot reference a series that is split over several multi-frame files")
    slice_spacing_mm = abs(float(lps_affine[:3, 2] @ frames[0].normal))
    datasets = [_read_dataset(headers[index], slice_spacing_mm) for index in file_indices]
    if len({dataset.SOPInstanceUID for dataset in datasets}) < len(datasets):
        raise InputError("dicom_seg: different slices share a SOPInstanceUID, so they cannot be referenced")
    for keyword in SHARED_UIDS:
        if len({dataset.get(keyword) for dataset in datasets}) > 1:
            raise InputError(f"dicom_seg: the slices differ in {keyword}, but a segmentation references one value")
    _unify_orientations(datasets)
    character_set = datasets[0].get("SpecificCharacterSet")
    datasets[0].pop("SpecificCharacterSet", None)
    slice_indices = slice_indices[np.isin(frame_file_indices, file_indices)]
    return SourceSeries(datasets, slice_indices, shape, convert_affine_ras_lps(lps_affine), character_set)


def _check_no_gantry_tilt(lps_affine: np.ndarray, shape: tuple[int, ...]) -> None:
    orthogonal_affine = lps_affine.copy()
    normal = np.cross(*grid.get_direction_cosines(lps_affine).T[:2])
    orthogonal_affine[:3, 2] = normal * (normal @ lps_affine[:3, 2])
    is_sheared = grid.compute_shear_cosine(lps_affine) > grid.MAX_COSINE
    if is_sheared and grid.compute_max_displacement_mm(lps_affine, orthogonal_affine, shape) > grid.SHEAR_TOLERANCE_MM:
        raise InputError("dicom_seg: the slices are tilted, so the mask is resampled and is not on their pixel grid")


def _read_dataset(header: Header, slice_spacing_mm: float) -> Any:
    """Read a file without its pixel data. A missing SliceThickness, which a SEG requires, is `slice_spacing_mm`."""
    import pydicom

    dataset = pydicom.dcmread(header.path, force=True, stop_before_pixels=True)
    preserve_text_bytes(dataset)
    if not header.frames[0].thickness_mm:
        groups = [
            *dataset.get("SharedFunctionalGroupsSequence", []),
            *dataset.get("PerFrameFunctionalGroupsSequence", []),
        ]
        pixel_measures = [item for group in groups for item in group.get("PixelMeasuresSequence", [])]
        for item in [dataset, *pixel_measures]:
            item.add_new("SliceThickness", "DS", f"{slice_spacing_mm:.6g}")
    check_attributes(dataset)
    for keyword in TYPE_2_ATTRIBUTES:
        dataset.setdefault(keyword, "")
    return dataset


def _unify_orientations(datasets: list[Any]) -> None:
    """Give all frames the first one's orientation. highdicom requires equality, whereas the reader allows rounding."""
    import pydicom

    first_dataset = datasets[0]
    for dataset in datasets[1:]:
        dataset.ImageOrientationPatient = first_dataset.ImageOrientationPatient
    if frame_groups := first_dataset.get("PerFrameFunctionalGroupsSequence"):
        first_dataset.SharedFunctionalGroupsSequence = first_dataset.get("SharedFunctionalGroupsSequence") or [
            pydicom.Dataset()
        ]
        for keyword in ("PlaneOrientationSequence", "PixelMeasuresSequence"):
            if keyword in frame_groups[0]:
                first_dataset.SharedFunctionalGroupsSequence[0].add(frame_groups[0][keyword])
