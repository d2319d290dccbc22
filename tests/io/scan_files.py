"""An asymmetric phantom, and writers that store it in every supported format.

NRRD and MetaImage files are written without ITK, so that the ITK reader is tested against an independent writer.
"""

from copy import deepcopy
from functools import partial

import imagecodecs
import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom import uid

from benchmarks.dicom_writer import build_dicom_slices, write_dicom_slices
from scripts.errors import InputError
from scripts.io.scan import read_scan

RAS_AFFINE = np.array([[-0.7, 0, 0, 11], [0, -0.9, 0, 23], [0, 0, 1.5, -40], [0, 0, 0, 1]])
MARKER_RAS_MM = (-3.0, 16.7, -26.5)  # the position of voxel (20, 7, 9)
ENCODERS = {
    uid.JPEGLosslessSV1: partial(imagecodecs.jpeg8_encode, lossless=True, predictor=1, bitspersample=16),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True),
}


def create_marker_phantom(slice_count=12):
    """Return int16 HU of noisy tissue in air, with a lung on one side and a marker voxel of 2000 HU."""
    hu = np.full((28, 24, slice_count), -1000)
    hu[3:25, 4:21] = 40
    hu[5:11, 8:16, 2:] = -850
    hu += np.random.default_rng(0).integers(-20, 20, hu.shape)
    hu[20, 7, min(9, slice_count - 1)] = 2000
    return hu.astype(np.int16)


def find_marker_mm(scan):
    """Return the RAS centroid of the marker, which resampling may have spread over adjacent voxels."""
    voxels = np.argwhere(np.abs(scan.hu - 40) > 60)
    voxels = voxels[np.abs(voxels - np.unravel_index(scan.hu.argmax(), scan.hu.shape)).sum(1) <= 2]
    return nib.affines.apply_affine(scan.affine, np.average(voxels, axis=0, weights=scan.hu[tuple(voxels.T)] - 40))


def assert_is_phantom(scan):
    """Assert that `scan` has the voxels of `create_marker_phantom()` and the affine `RAS_AFFINE`."""
    assert scan.hu.dtype == np.int16 and scan.affine.dtype == np.float64
    np.testing.assert_array_equal(scan.hu, create_marker_phantom())
    np.testing.assert_allclose(scan.affine, RAS_AFFINE, atol=1e-5)


def assert_refused(source, cause, file_name=None):
    """Assert that `read_scan` raises a one-line `InputError` with `cause` and `file_name` (default: `source.name`)."""
    with pytest.raises(InputError) as error:
        read_scan(source)
    path, _, reason = str(error.value).partition(": ")
    assert (file_name or source.name) in path and cause in reason and "\n" not in reason


def truncate_file(path, keep_bytes):
    """Keep the first `keep_bytes` of the file; a negative value counts from the end."""
    path.write_bytes(path.read_bytes()[:keep_bytes])


def write_nifti(path, hu=None, *, sform=RAS_AFFINE, qform=RAS_AFFINE, image_class=nib.Nifti1Image):
    """Write `hu`, by default the phantom. An `sform` or `qform` of None gets code 0. Returns `path`."""
    image = image_class(create_marker_phantom() if hu is None else hu, None)
    image.header.set_sform(sform, code=int(sform is not None))
    image.header.set_qform(qform, code=int(qform is not None))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
    return path


def build_phantom_slices(hu=None, **options):
    """Return one dataset per slice of `hu`. By default this is the phantom on the grid `RAS_AFFINE`."""
    return build_dicom_slices(create_marker_phantom() if hu is None else hu, **options)


def write_dicom(directory, slices=None, prefix="IM"):
    """Write `slices`, by default the phantom's, under shuffled names. Returns the paths in slice order."""
    return write_dicom_slices(directory, build_phantom_slices() if slices is None else slices, prefix)


def build_sequence(**tags):
    """Return a DICOM sequence with one item."""
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return [dataset]


def merge_into_enhanced(slices):
    """Merge single-frame datasets into one enhanced multi-frame dataset."""
    merged = deepcopy(slices[0])
    merged.SOPClassUID = merged.file_meta.MediaStorageSOPClassUID = uid.EnhancedCTImageStorage
    merged.NumberOfFrames = len(slices)
    merged.SharedFunctionalGroupsSequence = build_sequence(
        PlaneOrientationSequence=build_sequence(ImageOrientationPatient=merged.ImageOrientationPatient),
        PixelMeasuresSequence=build_sequence(PixelSpacing=merged.PixelSpacing),
    )
    merged.PerFrameFunctionalGroupsSequence = [
        build_sequence(
            PlanePositionSequence=build_sequence(ImagePositionPatient=frame.ImagePositionPatient),
            PixelValueTransformationSequence=build_sequence(RescaleSlope=1, RescaleIntercept=frame.RescaleIntercept),
        )[0]
        for frame in slices
    ]
    del merged.ImagePositionPatient, merged.ImageOrientationPatient, merged.PixelSpacing, merged.RescaleIntercept
    merged.PixelData = b"".join(frame.PixelData for frame in slices)
    return merged


def compress_dataset(dataset, syntax):
    """Compress `dataset` losslessly in place and return it. The encoders are independent of ITK's decoders."""
    frames = [
        bytes(ENCODERS[syntax](frame)) for frame in dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    ]
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = pydicom.encaps.encapsulate(frames)
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    return dataset


PHANTOM_BYTES = create_marker_phantom().astype("<i2").tobytes(order="F")


def write_nrrd(path, data=PHANTOM_BYTES, **overrides):
    """Write the phantom as NRRD. `overrides` replace header fields, and None omits a field. Returns `path`."""
    fields = {
        "type": "short",
        "dimension": 3,
        "space": "right-anterior-superior",
        "sizes": "28 24 12",
        "space_directions": "(-0.7,0,0) (0,-0.9,0) (0,0,1.5)",
        "space_origin": "(11,23,-40)",
        "endian": "little",
        "encoding": "raw",
    } | overrides
    lines = "".join(f"{name.replace('_', ' ')}: {value}\n" for name, value in fields.items() if value)
    path.write_bytes(f"NRRD0004\n{lines}\n".encode() + data)
    return path


def write_metaimage(path, data=PHANTOM_BYTES, data_file="LOCAL", **overrides):
    """Write the phantom as MetaImage. `overrides` replace header fields, and None omits a field. Returns `path`."""
    fields = {
        "ObjectType": "Image",
        "NDims": 3,
        "BinaryData": "True",
        "TransformMatrix": "1 0 0 0 1 0 0 0 1",
        "Offset": "-11 -23 -40",
        "ElementSpacing": "0.7 0.9 1.5",
        "DimSize": "28 24 12",
        "ElementType": "MET_SHORT",
    } | overrides
    lines = "".join(f"{name} = {value}\n" for name, value in fields.items() if value)
    path.write_bytes(f"{lines}ElementDataFile = {data_file}\n".encode() + data)
    return path
