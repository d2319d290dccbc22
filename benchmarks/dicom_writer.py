"""Write a volume as an uncompressed DICOM CT series, for benchmarks and tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid


def build_dicom_slices(
    hu: np.ndarray, *, step_mm: Sequence[float] = (0, 0, 1.5), origin_mm: Sequence[float] = (-11, -23, -40), **tags: Any
) -> list[pydicom.FileDataset]:
    """Return one dataset per slice. The patient attributes are fixed values that privacy tests search for.

    Args:
        hu: (column, row, slice) Hounsfield units.
        step_mm: The LPS vector from one slice to the next.
        origin_mm: The LPS position of the first voxel.
        **tags: DICOM attributes that override the defaults, by keyword.
    """
    shared_tags = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientName": "Secret^Name",
        "PatientID": "secret-id",
        "PatientBirthDate": "19310704",
        "StudyDate": "20190823",
        "SeriesDescription": "secret description",
        "StudyInstanceUID": "1.2.3",
        "SeriesInstanceUID": uid.generate_uid(),
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [0.9, 0.7],
        "Rows": hu.shape[1],
        "Columns": hu.shape[0],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 0,
        "RescaleSlope": 1,
    } | tags
    slices = []
    for k in range(hu.shape[2]):
        dataset: Any = pydicom.FileDataset("", {}, file_meta=pydicom.dataset.FileMetaDataset(), preamble=bytes(128))
        dataset.update(shared_tags)
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
        dataset.file_meta.FileMetaInformationGroupLength = 0
        dataset.SOPInstanceUID = uid.generate_uid()
        dataset.ImagePositionPatient = np.round(np.add(origin_mm, k * np.array(step_mm)), 4).tolist()
        dataset.RescaleIntercept = -1024 - 10 * k  # varies, to expose a reader that applies one rescale to all slices
        dataset.PixelData = (hu[:, :, k].T + 1024 + 10 * k).astype("<u2").tobytes()
        slices.append(dataset)
    return slices


def write_dicom_slices(directory: Path, slices: Sequence[pydicom.FileDataset], prefix: str = "IM") -> list[Path]:
    """Write each dataset as `prefix` plus a shuffled number. Returns the paths in the order of `slices`."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{prefix}{number}" for number in np.random.default_rng(1).permutation(len(slices))]
    for dataset, path in zip(slices, paths, strict=True):
        if pydicom.__version__.startswith("2."):
            dataset.is_implicit_VR = "TransferSyntaxUID" not in dataset.file_meta
        dataset.save_as(path)
    return paths
