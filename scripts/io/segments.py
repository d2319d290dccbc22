"""Read the segments of a label map, including a 3D Slicer segmentation with several layers."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from ..errors import InputError
from ..utils.coordinates import Grid
from . import formats
from .itk_volume import read_itk_volume, read_nrrd_fields
from .nifti import read_nifti

MAX_LABELS = 255
REFERENCE_GEOMETRY = re.compile(r"Reference image geometry\|((?:-?\d+\.?\d*(?:[eE][-+]?\d+)?;){22})")


@dataclass(frozen=True)
class Segment:
    """The voxels that have one label in one layer."""

    name: str  # empty if the file does not name it
    layer: int
    corner: np.ndarray  # (3,): the index of the first voxel of `voxels`
    voxels: np.ndarray  # bool, cropped to the bounding box


@dataclass(frozen=True)
class LabelMap:
    """The non-empty segments of a file."""

    segments: list[Segment]
    grid: Grid
    reference_grid: Grid | None  # the scan on which a 3D Slicer segmentation was drawn, if its header states that


class LabelEncoder:
    """Converts the slices of one volume to uint8, numbering the non-zero values from 1 in order of appearance.

    Args:
        path: Names the volume in error messages.
        max_labels: The number of distinct non-zero values to accept. Several values must be positive integers.
    """

    def __init__(self, path: Path, max_labels: int) -> None:
        self.path, self.max_labels = path, max_labels
        self.values: list[float] = []

    def __call__(self, stored: np.ndarray, slope: float = 1, intercept: float = 0) -> np.ndarray:
        """Return the codes of `stored * slope + intercept`. Raises `InputError` if the values are not labels."""
        if stored.dtype.kind not in "iuf":
            raise InputError(f"{self.path}: contains color or complex values (dtype {stored.dtype}), not a mask")
        background = -intercept / slope
        # Scaled integers represent 0 only to within half a quantization step.
        foreground = stored != (background if stored.dtype.kind == "f" else round(background))
        codes, stored_values = foreground.view(np.uint8), stored.T[foreground.T]
        unique_values = np.unique(stored_values)
        values = (unique_values.astype(float) * slope + intercept).tolist()
        if new_values := set(values).difference(self.values):
            self.values += sorted(new_values)
            self._check_values()
        if len(self.values) > 1:
            value_codes = np.array([self.values.index(value) + 1 for value in values], np.uint8)
            codes.T[foreground.T.copy()] = value_codes[np.searchsorted(unique_values, stored_values)]
        return codes

    def _check_values(self) -> None:
        values = np.sort(self.values)
        if not np.isfinite(values).all():
            raise InputError(f"{self.path}: contains NaN or infinite values")
        if len(values) == 1:
            return
        range_text = f"values from {values[0]:g} to {values[-1]:g}"
        if values[0] < -100:
            raise InputError(f"{self.path}: looks like a CT ({range_text}), not a mask")
        if (values != np.rint(values)).any():
            raise InputError(
                f"{self.path}: looks like a probability map ({range_text}), not a mask; threshold it first"
            )
        if len(values) > self.max_labels or values[0] < 0:
            expected_text = "one other value" if self.max_labels == 1 else f"up to {self.max_labels} positive labels"
            raise InputError(
                f"{self.path}: has several labels or gray levels ({range_text}); a mask holds 0 and {expected_text}"
            )


def read_label_volume(
    path: Path, dtype: type, convert_slice: Callable[..., np.ndarray], *, is_label_map: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `read_nifti` or `read_itk_volume`, according to the extension of `path`."""
    if not formats.has_extension(path, formats.VOLUME):
        raise InputError(f"{path}: is not a mask file (expected {', '.join(formats.VOLUME)})")
    read_volume = read_nifti if formats.has_extension(path, formats.NIFTI) else read_itk_volume
    with _report_read_errors(path):
        return read_volume(path, dtype, convert_slice, is_label_map=is_label_map)


def read_label_map(path: Path) -> LabelMap:
    """Read a NIfTI, NRRD or MetaImage file of integer labels, which may be a single slice.

    Raises:
        InputError: The file is unreadable, has another format or invalid geometry, or its values are not labels.
    """
    with _report_read_errors(path):
        fields = read_nrrd_fields(path) if formats.has_extension(path, formats.NRRD) else {}
    for field in ("segmentation_sourcerepresentation", "segmentation_masterrepresentation"):  # since and before 5.3
        if fields.get(field) == "Fractional labelmap":
            raise InputError(f"{path}: is a fractional labelmap; save it as a binary labelmap")
    encoder = LabelEncoder(path, MAX_LABELS)
    codes, affine = read_label_volume(path, np.uint8, encoder, is_label_map=True)
    names, segments = _read_segment_names(fields), []
    for layer, layer_codes in enumerate(np.moveaxis(codes, 3, 0) if codes.ndim == 4 else [codes]):
        for code, reversed_box in enumerate(ndimage.find_objects(layer_codes.T), 1):  # transposed: in memory order
            if reversed_box:
                box, name = (
                    reversed_box[::-1],
                    names.get((layer, encoder.values[code - 1]), names.get((layer, None), "")),
                )
                segments.append(Segment(name, layer, np.array([axis.start for axis in box]), layer_codes[box] == code))
    return LabelMap(segments, Grid(codes.shape[:3], affine), _read_reference_grid(fields))


def _read_segment_names(fields: dict[str, str]) -> dict[tuple[int, float | None], str]:
    """Return the names by layer and label value. Before version 4.11, segment N filled layer N and had no value."""
    names = {}
    for field, name in fields.items():
        if match := re.fullmatch(r"segment(\d+)_name", field):
            layer, value = (
                fields.get(f"segment{match[1]}_layer", match[1]),
                fields.get(f"segment{match[1]}_labelvalue", ""),
            )
            if layer.isdecimal():
                names[int(layer), float(value) if value.isdecimal() else None] = name
    return names


def _read_reference_grid(fields: dict[str, str]) -> Grid | None:
    """Parse the voxel-to-RAS matrix, and the first and last index per axis, that 3D Slicer stores for the scan."""
    if not (match := REFERENCE_GEOMETRY.search(fields.get("segmentation_conversionparameters", ""))):
        return None
    numbers = np.array(match[1].split(";")[:-1], float)
    affine, (first_index, last_index) = numbers[:16].reshape(4, 4), numbers[16:].reshape(3, 2).T
    affine[:3, 3] += affine[:3, :3] @ first_index
    return Grid(tuple(int(size) for size in last_index - first_index + 1), affine)


@contextmanager
def _report_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    except MemoryError as error:
        raise InputError(f"{path}: does not fit in the memory available") from error
