"""Read NRRD and MetaImage files with ITK, rejecting files for which ITK would assume a geometry or pad the data."""

import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..utils.coordinates import convert_affine_ras_lps
from ..utils.dependencies import require_module
from . import formats, grid

NRRD_SPACES = {"ras", "las", "lps", "right-anterior-superior", "left-anterior-superior", "left-posterior-superior"}
MAX_HEADER_BYTES = 2**20


def read_itk_volume(
    path: Path, dtype: type, convert_slice: Callable[[np.ndarray], np.ndarray], *, is_label_map: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Read an NRRD or MetaImage file and convert it slice by slice.

    Args:
        path: The file, or its detached header.
        dtype: Data type of the returned volume.
        convert_slice: Called with each (i, j) slice of stored values.
        is_label_map: Accept a single slice, and the layers of an NRRD `list` axis, which become the last axis.

    Returns:
        The (i, j, k) volume in Fortran order, and the (4, 4) voxel-to-RAS affine in millimeters.

    Raises:
        InputError: The file is truncated or damaged, or its shape or geometry is invalid.
        MissingDependencyError: ITK is not installed.
    """
    is_nrrd = formats.has_extension(path, formats.NRRD)
    fields, header_bytes = _read_text_header(path, is_nrrd)
    _check_orientation_fields(fields, is_nrrd, path)
    _check_units(fields, path)
    _check_itk_can_open(path, fields)

    require_module("itk", f"{path}: reading NRRD or MetaImage")
    import itk

    image_io = itk.NrrdImageIO.New() if is_nrrd else itk.MetaImageIO.New()
    try:
        image_io.SetFileName(str(path))
        image_io.ReadImageInformation()
        sizes = [image_io.GetDimensions(axis) for axis in range(image_io.GetNumberOfDimensions())]
        channel_count = image_io.GetNumberOfComponents()
        is_layered = is_label_map and channel_count > 1 and "list" in fields.get("kinds", "").split()
        channel_shape = [channel_count] * (channel_count > 1 and not is_layered)
        shape = grid.check_shape(sizes + channel_shape, path, allow_single_slice=is_label_map and len(sizes) >= 3)
        if is_layered:
            grid.check_shape((*shape[:2], shape[2] * channel_count), path, allow_single_slice=True)
        # The geometry comes from the header, because ITK resets an image's directions when it drops a fourth axis.
        lps_affine = np.eye(4)
        for axis in range(3):
            lps_affine[:3, axis] = np.array(image_io.GetDirection(axis))[:3] * image_io.GetSpacing(axis)
            lps_affine[axis, 3] = image_io.GetOrigin(axis)
        grid.check_affine(lps_affine, path)
        if not is_nrrd:
            _check_metaimage_data_size(path, fields, header_bytes, math.prod(shape) * image_io.GetComponentSize())
        component_type = image_io.GetComponentTypeAsString(image_io.GetComponentType())
        pixel_type = {"short": itk.SS, "unsigned_char": itk.UC}.get(component_type, itk.F)
        image_type = (itk.VectorImage if is_layered else itk.Image)[pixel_type, 3]
        reader = itk.ImageFileReader[image_type].New(FileName=str(path), ImageIO=image_io)
        reader.Update()
    except (RuntimeError, ValueError, zlib.error) as error:
        raise InputError(f"{path}: is truncated or damaged, or its data file is missing") from error

    voxels: np.ndarray = np.empty(shape + (channel_count,) * is_layered, dtype, order="F")
    for k, stored in enumerate(itk.array_view_from_image(reader.GetOutput())):
        voxels[:, :, k] = convert_slice(np.asarray(stored).swapaxes(0, 1))
    return voxels, convert_affine_ras_lps(lps_affine)


def find_data_file(path: Path) -> Path:
    """Return the file that contains the voxels: `path` itself, unless it is a detached header."""
    is_nrrd = formats.has_extension(path, formats.NRRD)
    fields, _ = _read_text_header(path, is_nrrd)
    name = fields.get("data file", fields.get("datafile")) if is_nrrd else fields["elementdatafile"]
    return path if name is None or name.upper() == "LOCAL" else path.parent / name


def read_nrrd_fields(path: Path) -> dict[str, str]:
    """Return the fields and the custom `key:=value` pairs of an NRRD header, keyed by lowercase name."""
    return {name: value.removeprefix("=") for name, value in _read_text_header(path, is_nrrd=True)[0].items()}


def _read_text_header(path: Path, is_nrrd: bool) -> tuple[dict[str, str], int]:
    """Return the header's fields, keyed by lowercase name, and its length in bytes."""
    with path.open("rb") as file:
        prefix = file.read(MAX_HEADER_BYTES)
    pattern = rb"NRRD.*?(\n\r?\n|\Z)" if is_nrrd else rb".*?ElementDataFile[^\n]*\n?"
    header = re.match(pattern, prefix, re.DOTALL)
    if not header:
        raise InputError(f"{path}: is not {'an NRRD' if is_nrrd else 'a MetaImage'} file, or is truncated")
    lines = (line.partition(":" if is_nrrd else "=") for line in header[0].decode(errors="replace").splitlines())
    return {name.strip().lower(): value.strip() for name, _, value in lines}, header.end()


def _check_orientation_fields(fields: dict[str, str], is_nrrd: bool, path: Path) -> None:
    if is_nrrd:
        is_oriented = fields.get("space", "").lower() in NRRD_SPACES and "space directions" in fields
        required_fields = "space directions in an RAS, LAS or LPS space"
    else:
        has_matrix = bool(fields.keys() & {"transformmatrix", "orientation", "rotation"})
        is_oriented = has_matrix and "elementspacing" in fields
        required_fields = "TransformMatrix and ElementSpacing"
    if not is_oriented:
        raise InputError(f"{path}: has no orientation ({required_fields}), so left and right are unknown")


def _check_units(fields: dict[str, str], path: Path) -> None:
    """Reject any length unit but millimeters, because ITK, and therefore most viewers, ignore the unit."""
    units = re.findall(r"\w+", fields.get("space units", fields.get("distanceunits", "")).lower())
    for unit in units:
        if unit != "mm" and not unit.startswith("millimet"):
            raise InputError(f"{path}: its length unit is {unit[:20]}, not mm")


def _check_itk_can_open(path: Path, fields: dict[str, str]) -> None:
    if re.search("[\ud800-\udfff]", str(path)):  # surrogate escapes of undecodable bytes
        raise InputError(f"{path}: ITK cannot open a path that is not valid UTF-8; rename it")
    if (name := fields.get("elementdatafile", "")).startswith("LIST") or "%" in name:
        raise InputError(
            f"{path}: ITK interprets an ElementDataFile that starts with LIST or contains % as a list of files; "
            "save it as .mha, or under another name"
        )


def _check_metaimage_data_size(path: Path, fields: dict[str, str], header_bytes: int, expected_bytes: int) -> None:
    """Reject incomplete voxel data, for which ITK may print a warning and still return a volume."""
    data_path = find_data_file(path)
    if not data_path.is_file():
        raise InputError(f"{path}: its data file is missing ({data_path.name!r:.80})")
    data_offset = max(header_bytes if data_path == path else 0, int(fields.get("headersize", 0)))
    if fields.get("compresseddata", "").lower().startswith(("t", "1")):
        decompressor, actual_bytes = zlib.decompressobj(zlib.MAX_WBITS | 32), 0
        with data_path.open("rb") as file:
            file.seek(data_offset)
            while not decompressor.eof and (block := file.read(2**16)):
                actual_bytes += len(decompressor.decompress(block))
        is_complete = decompressor.eof and actual_bytes == expected_bytes
    else:
        actual_bytes = data_path.stat().st_size - data_offset
        is_complete = actual_bytes >= expected_bytes
    if not is_complete:
        raise InputError(
            f"{path}: is truncated or damaged ({actual_bytes:,} bytes of voxel data, expected {expected_bytes:,})"
        )
