"""Decode the pixel data of one DICOM file."""

import os
import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...utils.dependencies import require_module
from .header import Header, suppress_pydicom_warnings

MULTI_FRAME_WORD_STORAGE_UID = "1.2.840.10008.5.1.4.1.1.7.3"
PIXEL_TAGS = ("SamplesPerPixel", "Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation")
END_OF_IMAGE_MARKER, ZEROED_SECTOR = b"\xff\xd9", bytes(512)
CORRUPTION_WARNING = re.compile(rb"Corrupt JPEG data(?!: \d extraneous)")  # some encoders add a few harmless bytes
STDERR_LOCK = threading.Lock()


def read_pixels(header: Header) -> tuple[np.ndarray, int | None]:
    """Return the (frame, row, column) stored values of a file, and its `PixelPaddingValue` or None.

    Raises:
        InputError: The pixel data cannot be decoded.
        MissingDependencyError: The transfer syntax needs ITK, which is not installed.
    """
    import pydicom
    from pydicom import uid

    try:
        with suppress_pydicom_warnings():
            dataset = pydicom.dcmread(header.path, force=True)
            if not dataset.file_meta.get("TransferSyntaxUID"):  # legacy files without a preamble
                dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
            transfer_syntax = dataset.file_meta.TransferSyntaxUID
            needs_codec = transfer_syntax.is_compressed and transfer_syntax != uid.RLELossless
            stored_values = _decode_with_itk(dataset) if needs_codec else dataset.pixel_array
            padding_value = dataset.get("PixelPaddingValue")
            return stored_values.reshape(len(header.frames), *header.size[::-1]), padding_value if type(
                padding_value
            ) is int else None
    except (ImportError, MemoryError):
        raise
    except Exception:  # pydicom and ITK raise many exception types, whose messages may quote patient data
        raise InputError(f"{header.path}: its pixel data is truncated, damaged or in an unknown compression") from None


def _decode_with_itk(dataset: Any) -> np.ndarray:
    """Decode a copy with only the pixel attributes. ITK would apply one rescale to all frames of `dataset`."""
    require_module("itk", "reading compressed DICOM")
    import itk
    import pydicom

    _check_codestreams(dataset)
    pixel_dataset: Any = pydicom.FileDataset("", {}, file_meta=pydicom.dataset.FileMetaDataset(), preamble=bytes(128))
    pixel_dataset.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    pixel_dataset.file_meta.MediaStorageSOPClassUID = pixel_dataset.SOPClassUID = MULTI_FRAME_WORD_STORAGE_UID
    pixel_dataset.file_meta.MediaStorageSOPInstanceUID = pixel_dataset.SOPInstanceUID = pydicom.uid.generate_uid()
    pixel_dataset.file_meta.FileMetaInformationGroupLength = 0  # computed by `save_as`
    pixel_dataset.is_little_endian, pixel_dataset.is_implicit_VR = True, False  # pydicom 2 does not infer the encoding
    pixel_dataset.PhotometricInterpretation = "MONOCHROME2"
    pixel_dataset.NumberOfFrames = dataset.get("NumberOfFrames") or 1
    for keyword in (*PIXEL_TAGS, "PixelData"):
        pixel_dataset[keyword] = dataset[keyword]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "pixels.dcm")
        pixel_dataset.save_as(path)
        image_type = itk.Image[itk.SS if dataset.PixelRepresentation else itk.US, 3]
        reader = itk.ImageFileReader[image_type].New(FileName=str(path), ImageIO=itk.GDCMImageIO.New())
        # The JPEG decoder reports corruption only on stderr, and still returns an image.
        if CORRUPTION_WARNING.search(_capture_stderr(reader.Update)):
            raise ValueError("corrupt JPEG data")
    return itk.array_from_image(reader.GetOutput())


def _check_codestreams(dataset: Any) -> None:
    """Raise `ValueError` for a truncated or partly zeroed frame, which the decoders would silently accept."""
    from pydicom import encaps, uid

    frame_count, syntax = int(dataset.get("NumberOfFrames") or 1), dataset.file_meta.TransferSyntaxUID
    if hasattr(encaps, "generate_frames"):
        frames = encaps.generate_frames(dataset.PixelData, number_of_frames=frame_count)
    else:  # pydicom 2
        frames = encaps.generate_pixel_data_frame(dataset.PixelData, frame_count)
    # JPEG encodes constant padding as zero bytes; JPEG-LS and JPEG 2000 do not.
    allows_zero_runs = syntax in uid.JPEGTransferSyntaxes
    for frame in frames:
        codestream, end_marker, _ = frame.rpartition(END_OF_IMAGE_MARKER)
        if not end_marker or (ZEROED_SECTOR in codestream and not allows_zero_runs):
            raise ValueError("incomplete codestream")


def _capture_stderr(function: Callable[[], object]) -> bytes:
    """Call `function` and return its output on file descriptor 2, to which C code writes without `sys.stderr`."""
    with STDERR_LOCK, tempfile.TemporaryFile() as capture_file:
        original_descriptor = os.dup(2)
        os.dup2(capture_file.fileno(), 2)
        try:
            function()
        finally:
            os.dup2(original_descriptor, 2)
            os.close(original_descriptor)
        capture_file.seek(0)
        return capture_file.read()
