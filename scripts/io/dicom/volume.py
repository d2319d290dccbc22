"""Stack the slices of one DICOM series into a volume."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...utils.coordinates import convert_affine_ras_lps
from .. import grid
from ..hounsfield import MAX_HU, MIN_HU, HounsfieldConverter
from .acquisitions import MAX_STEP_RATIO, Slice, split_acquisitions
from .header import Frame, Header, read_header, suppress_pydicom_warnings
from .pixels import read_pixels
from .slice_grid import compute_slice_grid

MIN_TISSUE_HU = -500
MAX_ERASED_FRACTION = 0.02  # maximum fraction of a slice that is constant where the adjacent slice has tissue
# In two interleaved scans, a run of slices differs more from the next slice than from the one after it.
MIN_INTERLEAVED_RATIO, MIN_INTERLEAVED_RUN, SAMPLE_SIZE = 1.25, 8, 32


@suppress_pydicom_warnings()
def read_dicom(
    paths: Sequence[Path], source_path: Path, converter: HounsfieldConverter
) -> tuple[np.ndarray, np.ndarray, list[str], float]:
    """Read the files of one CT series. Of several acquisitions that repeat a range, that with most slices is read.

    Args:
        paths: The files, in any order.
        source_path: Names the series in error messages.
        converter: Converts each frame's stored values.

    Returns:
        The (column, row, slice) int16 Hounsfield units, the (4, 4) voxel-to-RAS affine, notes for the user, and the
        slice thickness in millimeters (0 if unknown).

    Raises:
        InputError: A file is damaged or is not a CT slice, or the slices do not form one complete volume.
    """
    headers = [_read_slice_header(path) for path in paths]
    _check_slices_match(headers, source_path)
    all_frames, size = [frame for header in headers for frame in header.frames], headers[0].size
    first_frame = all_frames[0]
    if not np.allclose(first_frame.axes @ first_frame.axes.T, np.eye(2), atol=0.01):
        orientation = first_frame.axes.ravel().tolist()
        raise InputError(
            f"{source_path}: invalid orientation; ImageOrientationPatient {orientation} is not orthonormal"
        )
    grid.check_spacing(first_frame.spacing_mm, source_path)

    frame_indices, notes = _select_acquisition(all_frames, size)
    frames = [all_frames[index] for index in frame_indices]
    slice_grid = compute_slice_grid(frames, size, source_path)
    slice_indices = np.full(len(all_frames), -1)
    slice_indices[frame_indices] = slice_grid.slice_indices
    hu = _stack_slices(headers, slice_indices, converter, source_path)
    if (erased_index := _find_erased_slice(hu)) is not None:
        frame_paths = [header.path for header in headers for _ in header.frames]
        path = frame_paths[slice_indices.tolist().index(erased_index)]
        raise InputError(f"{path}: is damaged; slice {erased_index} is blank where the adjacent slices contain tissue")
    if _is_interleaved(hu):
        raise InputError(
            f"{source_path}: its slices alternate between two scans, which neither AcquisitionNumber nor "
            "AcquisitionTime distinguishes; export each acquisition separately"
        )

    notes += slice_grid.notes
    if len(frames) > hu.shape[2]:
        notes.append(f"Exact duplicates of slices were ignored: {len(frames) - hu.shape[2]}.")
    thickness_mm = float(np.quantile([frame.thickness_mm for frame in frames], 0.5, method="higher"))
    if 0 < MAX_STEP_RATIO * thickness_mm < (spacing_mm := slice_grid.lps_affine[:3, 2] @ first_frame.normal):
        notes.append(f"Slices are {thickness_mm:g} mm thick but {spacing_mm:.3g} mm apart: there are gaps.")
    if any(header.is_lossy for header in headers):
        notes.append("The images were stored with lossy compression.")
    return slice_grid.resample_slices(hu), convert_affine_ras_lps(slice_grid.lps_affine), notes, thickness_mm


def compute_series_grid(
    frames: list[Frame], size: Sequence[int], source_path: Path
) -> tuple[np.ndarray, tuple[int, ...], np.ndarray]:
    """Return the `slice_indices`, `shape` and `lps_affine` of `compute_slice_grid`, for exports that cite frames.

    Raises:
        InputError: The series is invalid, or the slices of its volume are not these frames.
    """
    if len(_select_acquisition(frames, (size[0], size[1]))[0]) < len(frames):
        raise InputError(f"{source_path}: its frames are from overlapping acquisitions, so they cannot be referenced")
    slice_grid = compute_slice_grid(frames, size, source_path)
    if slice_grid.source_indices is not None:
        raise InputError(
            f"{source_path}: its slice spacing changes, so the mask is resampled and cannot reference its slices"
        )
    return slice_grid.slice_indices, slice_grid.shape, slice_grid.lps_affine


def _select_acquisition(frames: list[Frame], size: tuple[int, int]) -> tuple[np.ndarray, list[str]]:
    """Return the indices of the frames of the largest stack, and notes for the user if those are not all frames."""
    stacks = split_acquisitions([Slice.from_frame(frame, size) for frame in frames])
    stack = max(stacks, key=lambda stack: len(stack.indices))
    notes = stack.describe_join() if stack.trimmed_count else []
    if len(stacks) > 1:
        notes.append(f"The series has {len(stacks)} acquisitions: selected {stack.name} ({len(stack.indices)} slices).")
    return np.sort(stack.indices), notes


def _read_slice_header(path: Path) -> Header:
    """Return the header, or raise `InputError` unless the file is an intact CT slice in Hounsfield units."""
    header = read_header(path)
    if header is None:
        raise InputError(f"{path}: is not a DICOM image, NIfTI, NRRD or MetaImage file, or is truncated")
    if header.error:
        raise InputError(f"{path}: {header.error}")
    if header.modality != "CT":
        modality = {"PT": "PET", "": "of unknown modality"}.get(header.modality, header.modality)
        raise InputError(f"{path}: is {modality}, not CT")
    if "LOCALIZER" in header.image_type or not header.frames:
        raise InputError(f"{path}: is a localizer (scout) or a screen capture, not a slice of a CT volume")
    if not header.is_hu:  # the attributes are free text, so the message omits their values
        raise InputError(f"{path}: its RescaleType or ImageType indicates a spectral map, not Hounsfield units")
    return header


def _check_slices_match(headers: list[Header], source_path: Path) -> None:
    identifiers: dict[str, set] = {
        "SeriesInstanceUID": {header.series_uid for header in headers},
        "StudyInstanceUID or PatientID": {header.study_key for header in headers},
    }
    for keyword, values in identifiers.items():
        if len(values) == len(headers) > 2:
            raise InputError(
                f"{source_path}: each of its {len(headers)} slices has its own {keyword}, so they are not a series; "
                "anonymize it again with consistent UIDs"
            )
    reference, reference_frame = headers[0], headers[0].frames[0]
    for header in headers:
        for frame in header.frames:
            matches = {
                "series": (header.study_key, header.series_uid) == (reference.study_key, reference.series_uid),
                "size": header.size == reference.size,
                "orientation": np.abs(frame.axes - reference_frame.axes).max() < 1e-3,
                "pixel spacing": np.abs(frame.spacing_mm - reference_frame.spacing_mm).max() < 1e-3,
                "the presence of a rescale intercept": (frame.rescale is None) == (reference_frame.rescale is None),
            }
            for attribute, is_equal in matches.items():
                if not is_equal:
                    values_text = _format_differing_values(attribute, header, frame, reference)
                    raise InputError(f"{header.path}: differs from {reference.path.name} in {attribute}{values_text}")


def _format_differing_values(attribute: str, header: Header, frame: Frame, reference: Header) -> str:
    """Format both values of a geometric `attribute`. Series identifiers are omitted: they may identify the patient."""
    reference_frame = reference.frames[0]
    values = {
        "size": (header.size, reference.size),
        "orientation": (frame.axes.ravel().tolist(), reference_frame.axes.ravel().tolist()),
        "pixel spacing": (frame.spacing_mm.tolist(), reference_frame.spacing_mm.tolist()),
    }.get(attribute)
    return f": {values[0]} instead of {values[1]}" if values else ""


def _stack_slices(
    headers: list[Header], slice_indices: np.ndarray, converter: HounsfieldConverter, source_path: Path
) -> np.ndarray:
    """Return the volume in which each frame has its index in `slice_indices`. A frame with the index -1 is omitted."""
    hu = np.empty((*headers[0].size, slice_indices.max() + 1), np.int16, order="F")
    is_filled = np.zeros(hu.shape[2], bool)
    remaining_indices = iter(slice_indices)
    for header in headers:
        pixels, padding_value = read_pixels(header)
        for frame, stored_values in zip(header.frames, pixels, strict=True):
            if (slice_index := next(remaining_indices)) < 0:
                continue
            slope, intercept = frame.rescale or (1.0, 0.0)
            plane = converter(stored_values.T, slope, intercept)
            # A padding value below `MIN_HU` is already clipped to air, and a value up to `MAX_HU` may be tissue.
            if padding_value is not None and padding_value * slope + intercept > MAX_HU:
                plane[padding_value == stored_values.T] = MIN_HU
            if is_filled[slice_index] and not np.array_equal(hu[:, :, slice_index], plane):
                raise InputError(
                    f"{source_path}: is a time series or mixes scans; "
                    f"different images share the position of slice {slice_index}"
                )
            hu[:, :, slice_index], is_filled[slice_index] = plane, True
    return hu


def _is_interleaved(hu: np.ndarray) -> bool:
    """Return whether a run of slices alternates between two scans."""
    stride = max(1, min(hu.shape[:2]) // SAMPLE_SIZE)
    sample = hu[::stride, ::stride].astype(np.float32)
    adjacent, second = (np.abs(sample[..., lag:] - sample[..., :-lag]).mean((0, 1)) for lag in (1, 2))
    is_alternating = np.minimum(adjacent[:-1], adjacent[1:]) > MIN_INTERLEAVED_RATIO * second
    return bytes([True] * MIN_INTERLEAVED_RUN) in is_alternating.tobytes()


def _find_erased_slice(hu: np.ndarray) -> int | None:
    """Return the index of the first slice whose trailing pixels were zeroed by an interrupted copy, or None.

    Padding is constant too, so tissue must disappear from one slice to the next and reappear in a later slice.
    """
    planes = hu.T.reshape(hu.shape[2], -1)  # pixels in file order

    def is_tissue_erased(plane: np.ndarray, neighbor: np.ndarray) -> bool:
        differs_from_last = (plane != plane[-1])[::-1]
        neighbor_suffix = neighbor[::-1][: differs_from_last.argmax() if differs_from_last.any() else None]
        erased_count = int(np.count_nonzero((neighbor_suffix > MIN_TISSUE_HU) & (neighbor_suffix != plane[-1])))
        return erased_count > MAX_ERASED_FRACTION * plane.size

    interior_indices = range(1, len(planes) - 1)
    first_erased_index = next(
        (k for k in interior_indices if is_tissue_erased(planes[k], planes[k - 1])), interior_indices.stop
    )
    return (
        first_erased_index
        if any(is_tissue_erased(planes[k], planes[k + 1]) for k in range(first_erased_index, interior_indices.stop))
        else None
    )
