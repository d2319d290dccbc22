"""Read the header of one DICOM file, without its pixel data."""

import hashlib
import logging
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from .. import formats

CT_STORAGE_UID = "1.2.840.10008.5.1.4.1.1.2"  # the UID of Enhanced CT Image Storage adds a suffix
PREAMBLE_BYTES = 132  # including the magic number `DICM`
SIGNATURE_BYTES = 2**14  # the start of a file, which contains all of a typical header
MAX_CACHED_HEADERS = 4096
DAMAGED_MESSAGE = "is truncated or damaged"
DESCRIPTION_TAGS = ("SeriesDescription", "ImageComments", "ProtocolName")  # from the most to the least specific
TAGS = (
    *("SOPClassUID", "ImageType", "Modality", "PatientID", "PatientName", "BodyPartExamined", "SliceThickness"),
    *("StudyInstanceUID", "SeriesInstanceUID", "SeriesNumber", "ImagePositionPatient", "ImageOrientationPatient"),
    *("Rows", "Columns", "PixelSpacing", "RescaleIntercept", "RescaleSlope", "RescaleType", "LossyImageCompression"),
    *("AcquisitionNumber", "AcquisitionTime", "InstanceNumber", *DESCRIPTION_TAGS),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", "PixelData"),
)
NON_SLICE_IMAGE_TYPES = ("LOCALIZER", "SECONDARY", "SCREEN SAVE")  # these may lack a position and an orientation
# The `RescaleType` of spectral CT maps. Other values are accepted: scanners label HU as "US", "" or a vendor term.
NON_HU_RESCALE_TYPE = re.compile(r"MGML|Z.?EFF|EFF.*Z|/(ML|CM|CC)|%|\b(EDW?|PCT|OD)\b")
# The multi-energy terms of `ImageType` for images that are not attenuation, although `RescaleType` may be HU.
MATERIAL_MAP_IMAGE_TYPE = re.compile(r"MAT_SPECIFIC|MAT_FRACTIONAL|EFF_ATOMIC_NUM|ELECTRON_DENSITY|VALUE_BASED|IODINE")
# RV, FRC and TLC are residual volume, functional residual capacity and total lung capacity.
EXPIRATION_TERMS = re.compile(r"EXS?PIR|EXHAL|\b(EXS?PI?|ESPIR\w*|RV|FRC)\b|呼[気气氣]|호기")
INSPIRATION_TERMS = re.compile(r"INSP|INHAL|\b(INS|TLC)\b|吸[気气氣]|흡기")
# Values that anonymizers write for every patient.
PLACEHOLDER_PATTERN = re.compile(r"(anon(ymous|ymi[sz]ed)?|unknown|none|0+)?", re.IGNORECASE)
StudyKey = bytes  # a hash of the patient ID, the normalized patient name, and the study UID or directory
_HASH_KEY = os.urandom(16)  # so hashes can be compared only within one process


@dataclass(frozen=True)
class Frame:
    """The geometry, in LPS coordinates, and the rescale of one slice."""

    position_mm: np.ndarray  # (3,): the center of the first pixel
    axes: np.ndarray  # (2, 3): the row direction, then the column direction
    spacing_mm: np.ndarray  # (2,): along each of `axes`
    thickness_mm: float  # 0 if unknown
    rescale: tuple[float, float] | None  # slope and intercept
    acquisition_number: int | None
    time_seconds: float  # the time of day of the acquisition; 0 if unknown
    instance_number: int | None

    @cached_property
    def normal(self) -> np.ndarray:
        """The (3,) normal of the image plane."""
        return np.cross(self.axes[0], self.axes[1])


@dataclass
class Header:
    """The attributes of one DICOM file that are needed to group, select and stack slices."""

    path: Path
    error: str = ""  # why a file that may be a CT slice is unusable; empty if it is usable
    study_key: StudyKey = b""
    patient_key: bytes = b""  # a hash of the first of the values of `study_key` that is not a placeholder, if any
    series_uid: str = field(default="", repr=False)
    series_number: int | None = None
    modality: str = ""
    image_type: str = ""
    body_part: str = ""
    size: tuple[int, int] = (0, 0)  # columns, rows
    is_lossy: bool = False
    is_hu: bool = True  # False if `RescaleType` names another unit, or `ImageType` a material map
    is_expiratory: bool = False  # according to its description
    frames: list[Frame] = field(default_factory=list)  # empty if the image has no geometry


class _InvalidValueError(Exception):
    """A numeric attribute cannot be parsed. The message names it."""


@contextmanager
def suppress_pydicom_warnings() -> Iterator[None]:
    """Suppress all warnings and pydicom's log messages: they quote header values, which may identify the patient."""
    logger = logging.getLogger("pydicom")
    level = logger.level
    with ExitStack() as stack:
        if level != logging.CRITICAL:  # `setLevel` visits every logger, so loops over files enter this context once
            logger.setLevel(logging.CRITICAL)
            stack.callback(logger.setLevel, level)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


def may_be_dicom(path: Path, preamble: bytes) -> bool:
    """Return whether a file's name, or its first `PREAMBLE_BYTES` bytes, are those of a DICOM file."""
    # Legacy files have no preamble and start with a tag of group 2 or 8.
    has_signature = preamble[128:] == b"DICM" or preamble.startswith((b"\x02\x00", b"\x08\x00"))
    return has_signature or formats.has_extension(path, formats.DICOM)


def read_header(path: Path) -> Header | None:
    """Read a file's header. A damaged or unreadable file sets `Header.error` instead of raising.

    Discovery and reading both need the headers, so those of unchanged files are cached. Do not modify the result.

    Returns:
        None if the file is not a DICOM image, such as a non-DICOM file, a structured report or an RTSTRUCT.
    """
    if path.name.upper() == "DICOMDIR":
        return None
    is_dicom = formats.has_extension(path, formats.DICOM)
    try:
        with path.open("rb") as file:
            start, stat = file.read(SIGNATURE_BYTES), os.fstat(file.fileno())
        is_dicom |= start[128:PREAMBLE_BYTES] == b"DICM"
        signature = hash(start), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        return _parse_header(path, is_dicom, signature) if may_be_dicom(path, start[:PREAMBLE_BYTES]) else None
    except OSError as error:
        return Header(path, f"cannot be read ({error.strerror})") if is_dicom else None


@lru_cache(MAX_CACHED_HEADERS)
def _parse_header(path: Path, is_dicom: bool, _signature: tuple[int, ...]) -> Header | None:
    import pydicom

    header = Header(path)
    try:
        with suppress_pydicom_warnings():
            dataset = pydicom.dcmread(path, force=True, defer_size=1024, specific_tags=list(TAGS))
            sop_class = str(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or "")
            is_dicom |= bool(sop_class)
            # A truncated file may contain only a prefix of the SOP class UID, or none of it.
            may_be_ct = CT_STORAGE_UID.startswith(sop_class) or sop_class.startswith(CT_STORAGE_UID + ".")
            _copy_attributes(dataset, header)
            if "PixelData" not in dataset:
                header.error = DAMAGED_MESSAGE
                return header if is_dicom and may_be_ct else None
            header.frames = _read_frames(dataset)
            first_groups = _get_functional_groups(dataset)[0]
            rescale_type = _get_value(dataset, first_groups, "PixelValueTransformationSequence", "RescaleType")
            header.is_hu = not NON_HU_RESCALE_TYPE.search(str(rescale_type).upper())
            header.is_hu &= not MATERIAL_MAP_IMAGE_TYPE.search(header.image_type)
    except _InvalidValueError as error:
        header.error = str(error)
        return header if may_be_ct else None
    except ImportError:
        raise
    except Exception as error:  # pydicom raises many exception types for malformed files
        if getattr(error, "strerror", None):  # an I/O error may be transient, so it is not cached
            raise
        header.error = DAMAGED_MESSAGE
        return header if is_dicom else None
    if may_be_ct and not header.frames and not any(term in header.image_type for term in NON_SLICE_IMAGE_TYPES):
        header.error = "has no orientation, position or pixel spacing, so left and right are unknown"
    return header


def _copy_attributes(dataset: Any, header: Header) -> None:
    def get_text(keyword: str) -> str:
        return "" if (value := dataset.get(keyword)) is None else str(value)

    # An anonymizer may leave the IDs empty or constant. The name or the directory then distinguishes patients.
    patient_name = re.sub(r"\W", "", get_text("PatientName")).casefold()  # workstations reformat names
    identifiers = get_text("PatientID"), patient_name, get_text("StudyInstanceUID") or str(header.path.parent)
    header.study_key = _hash_identifiers(identifiers)
    items = [item for item in enumerate(map(str.strip, identifiers)) if not PLACEHOLDER_PATTERN.fullmatch(item[1])]
    header.patient_key = _hash_identifiers(items[0]) if items else b""
    header.series_uid = get_text("SeriesInstanceUID")
    header.series_number = int(get_text("SeriesNumber")) if get_text("SeriesNumber").isdigit() else None
    header.modality = get_text("Modality").upper()
    header.image_type = get_text("ImageType").upper()
    header.body_part = get_text("BodyPartExamined").upper()
    header.size = int(dataset.get("Columns") or 0), int(dataset.get("Rows") or 0)
    header.is_lossy = get_text("LossyImageCompression") == "01"
    header.is_expiratory = _describes_expiration(map(get_text, DESCRIPTION_TAGS))


def _hash_identifiers(values: tuple) -> bytes:
    """Return a keyed hash of `values`. Cached headers outlive their case, so they must hold no patient name or ID."""
    return hashlib.blake2b(ascii(values).encode(), digest_size=16, key=_HASH_KEY).digest()


def _describes_expiration(descriptions: Iterable[str]) -> bool:
    """Return whether the first of `descriptions` that names a respiratory phase names only expiration."""
    for description in descriptions:
        words = re.sub(r"[\d_]|(?<=[a-z])(?=[A-Z])", " ", description).upper()
        if INSPIRATION_TERMS.search(words):
            return False
        if EXPIRATION_TERMS.search(words):
            return True
    return False


def _get_functional_groups(dataset: Any) -> list[list[Any]]:
    """Return, for each frame, its per-frame functional group followed by the shared groups."""
    shared_groups = dataset.get("SharedFunctionalGroupsSequence") or []
    return [
        [per_frame_group, *shared_groups] for per_frame_group in dataset.get("PerFrameFunctionalGroupsSequence") or [{}]
    ]


def _read_frames(dataset: Any) -> list[Frame]:
    """Return all frames, or an empty list if the geometry of any frame is incomplete."""
    frames = []
    for groups in _get_functional_groups(dataset):
        position = _get_floats(dataset, groups, "PlanePositionSequence", "ImagePositionPatient")
        axes = _get_floats(dataset, groups, "PlaneOrientationSequence", "ImageOrientationPatient")
        spacing = _get_floats(dataset, groups, "PixelMeasuresSequence", "PixelSpacing")
        thickness = _get_floats(dataset, groups, "PixelMeasuresSequence", "SliceThickness")
        slope = _get_floats(dataset, groups, "PixelValueTransformationSequence", "RescaleSlope")
        intercept = _get_floats(dataset, groups, "PixelValueTransformationSequence", "RescaleIntercept")
        if (len(position), len(axes), len(spacing)) != (3, 6, 2) or not np.isfinite(position + axes + spacing).all():
            return []
        frames.append(
            Frame(
                position_mm=np.array(position),
                axes=np.reshape(axes, (2, 3)),
                spacing_mm=np.array(spacing[::-1]),  # `PixelSpacing` lists the distance between rows first
                thickness_mm=thickness[0] if thickness else 0.0,
                rescale=(slope[0] if slope else 1.0, intercept[0]) if intercept else None,
                acquisition_number=_get_integer(dataset, groups, "FrameAcquisitionNumber", "AcquisitionNumber"),
                time_seconds=_get_time_seconds(dataset, groups),
                instance_number=_get_integer(dataset, groups, "InStackPositionNumber", "InstanceNumber"),
            )
        )
    return frames


def _get_floats(dataset: Any, groups: list[Any], sequence: str, keyword: str) -> list[float]:
    value = _get_value(dataset, groups, sequence, keyword)
    try:
        return np.array(value, dtype=float).ravel().tolist()
    except ValueError:
        text = "\\".join(map(str, np.ravel(value)))
        if re.fullmatch(r"[-+\d\\ .eE]*(,[-+\d\\ .eE]+)+", text):
            cause = f"has a decimal comma ({text[:60]}), but DICOM requires a period; export the series again"
        else:
            cause = "is not a number"
        raise _InvalidValueError(f"its {keyword} {cause}") from None


def _get_frame_text(dataset: Any, groups: list[Any], frame_keyword: str, keyword: str) -> str:
    """Return `frame_keyword` of an enhanced CT's frame, or else `keyword`; empty if both are absent or malformed."""
    try:
        value = _get_value(dataset, groups, "FrameContentSequence", frame_keyword)
        return str(dataset.get(keyword, "") if value == [] else value).strip()
    except (ValueError, TypeError, OverflowError):
        return ""


def _get_integer(dataset: Any, groups: list[Any], frame_keyword: str, keyword: str) -> int | None:
    text = _get_frame_text(dataset, groups, frame_keyword, keyword)
    return int(text) if re.fullmatch(r"[-+]?\d+", text) else None


def _get_time_seconds(dataset: Any, groups: list[Any]) -> float:
    text = _get_frame_text(dataset, groups, "FrameAcquisitionDateTime", "AcquisitionTime").replace(":", "")
    match = re.match(r"(?:\d{8})?(\d\d)(\d\d)(\d\d(?:\.\d+)?)", text)
    return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3]) if match else 0.0


def _get_value(dataset: Any, groups: list[Any], sequence: str, keyword: str) -> Any:
    """Look up `keyword` in `sequence` of the functional groups (enhanced CT), then at the top level (classic CT)."""
    for item in [*(group.get(sequence)[0] for group in groups if group.get(sequence)), dataset]:
        value = item.get(keyword)
        if value is not None and value != "":
            return value
    return []
