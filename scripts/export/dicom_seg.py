"""The mask as a DICOM Segmentation that references its source series. The file contains the patient's identity."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..constants import DICOM_SEG_FILE
from ..errors import InputError
from ..io.dicom.header import suppress_pydicom_warnings
from ..io.masks import reorient_to_grid
from ..utils.dependencies import require_module
from .case_data import CaseData
from .dicom_source import SourceSeries, read_source_series

PRODUCT_NAME = "airway-ct"
SERIES_NUMBER = 9001  # sorts after the series numbers that scanners assign


def check_dicom_seg(files: Sequence[str]) -> None:
    """Build a DICOM-SEG of a dummy mask, so that an unsupported series fails before inference.

    Raises:
        InputError: If `files` are not a DICOM series that a segmentation can reference.
        MissingDependencyError: If highdicom is not installed.
    """
    require_module("highdicom", "dicom_seg")
    with suppress_pydicom_warnings():
        source = read_source_series(files)
        frames = np.zeros((len(source.slice_indices), *source.shape[1::-1]), np.uint8)
        frames[0, 0, 0] = 1
        _build_segmentation(source, frames, gap_count=0)


def write_dicom_seg(case_data: CaseData, output_directory: Path) -> None:
    """Write `airway.dcm`, which references the series in `case_data.dicom_files`.

    Raises:
        InputError: If `check_dicom_seg` rejects the series, or the mask is not on its grid.
        MissingDependencyError: If highdicom is not installed.
    """
    require_module("highdicom", "dicom_seg")
    with suppress_pydicom_warnings():
        source = read_source_series(case_data.dicom_files)
        voxels = reorient_to_grid(case_data.mask, source.affine, source.shape, "dicom_seg")
        frames = voxels.T[source.slice_indices].view(np.uint8)
        gap_count = len(case_data.record.get("bridged_gaps", ()))
        _build_segmentation(source, frames, gap_count).save_as(output_directory / DICOM_SEG_FILE)


def _build_segmentation(source: SourceSeries, frames: np.ndarray, gap_count: int) -> Any:
    """Return a `highdicom.seg.Segmentation` of uint8 `frames` with shape (frames, rows, columns)."""
    import highdicom
    from pydicom.datadict import keyword_dict
    from pydicom.sr.codedict import codes

    segment = highdicom.seg.SegmentDescription(
        segment_number=1,
        segment_label="Airway lumen",
        segmented_property_category=codes.SCT.AnatomicalStructure,
        segmented_property_type=codes.SCT.TracheaAndBronchus,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            PRODUCT_NAME, codes.DCM.ArtificialIntelligence, __version__
        ),
    )
    if gap_count:
        segment.SegmentDescription = f"Includes lumen that was painted across gaps ({gap_count}) and may not be open."
    try:
        segmentation = highdicom.seg.Segmentation(
            source_images=source.datasets,
            pixel_array=frames,
            segmentation_type="BINARY",
            segment_descriptions=[segment],
            series_instance_uid=highdicom.UID(),
            series_number=SERIES_NUMBER,
            series_description="Airway segmentation",
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            content_label="AIRWAY",
            manufacturer=PRODUCT_NAME,
            manufacturer_model_name=PRODUCT_NAME,
            software_versions=__version__,
            device_serial_number="0",
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        # highdicom's message is not repeated, because it may contain patient data.
        keywords = [word for word in re.findall(r"\w+", str(error)) if word in keyword_dict]
        cause = f"its {keywords[0]} is missing or invalid" if keywords else "a header does not conform to DICOM"
        raise InputError(f"dicom_seg: highdicom rejects the series, because {cause}") from error
    if source.character_set:  # the copied text keeps its bytes, so a PACS matches it with the same patient
        segmentation.SpecificCharacterSet = source.character_set
    return segmentation
