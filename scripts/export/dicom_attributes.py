"""Validating the attributes that a DICOM Segmentation copies from its source, and preserving their text."""

import re
from collections.abc import Callable
from typing import Any

from ..errors import InputError

REQUIRED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID", "SOPClassUID", "SOPInstanceUID")
PATIENT_SEX_VALUES = ("M", "F", "O")
NON_ASCII_TEXT = re.compile(rb"[\x1b\x80-\xff]")  # ISO 2022 encodes kanji as ASCII bytes after the escape 0x1B


def preserve_text_bytes(dataset: Any) -> None:
    """Make pydicom write the non-ASCII text of a `dataset` that was just read as the bytes that are stored.

    Decoding and encoding again alters half-width katakana, and text whose character set is undeclared or wrong.
    """
    from pydicom.datadict import dictionary_has_tag, dictionary_VR
    from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, PersonName

    for tag in filter(dictionary_has_tag, list(dataset.keys())):
        vr, element = dictionary_VR(tag), dataset.get_item(tag)
        if vr == "SQ" and dataset[tag].VR == "SQ":
            for item in dataset[tag].value:
                preserve_text_bytes(item)
        elif vr in CUSTOMIZABLE_CHARSET_VR and element.is_raw and NON_ASCII_TEXT.search(element.value or b""):
            dataset.add_new(tag, vr, PersonName(element.value) if vr == "PN" else element.value)


def check_attributes(dataset: Any) -> None:
    """Raise `InputError` naming the first attribute that highdicom would reject.

    The message omits the value, which may identify the patient.
    """
    from pydicom.uid import UID
    from pydicom.valuerep import DA, TM, PersonName

    if missing_uids := [keyword for keyword in REQUIRED_UIDS if not dataset.get(keyword)]:
        raise InputError(f"dicom_seg: the series has no {missing_uids[0]}, which a segmentation must reference")
    rules: list[tuple[tuple[str, ...], str, Callable[[Any], object]]] = [
        (REQUIRED_UIDS, "one UID", lambda value: isinstance(value, UID)),
        (("SOPClassUID",), "a standard SOP class", lambda value: value.type == "SOP Class"),
        (("PatientName",), "one name without a backslash", lambda value: isinstance(value, PersonName)),
        (("PatientSex",), f"one of {', '.join(PATIENT_SEX_VALUES)}", PATIENT_SEX_VALUES.__contains__),
        (("PatientBirthDate", "StudyDate"), "a date in the format YYYYMMDD", DA),
        (("StudyTime",), "a time in the format HHMMSS", lambda value: TM(value) is not None),
        (("SliceThickness", "SpacingBetweenSlices"), "one decimal number", lambda value: isinstance(value, float)),
        (("LossyImageCompressionRatio",), "a list of decimal numbers", lambda value: not isinstance(value, str)),
    ]
    for keywords, expected_format, is_valid in rules:
        for keyword in keywords:
            try:
                is_accepted = not (value := dataset.get(keyword)) or is_valid(value)
            except ValueError:
                is_accepted = False
            if not is_accepted:
                raise InputError(f"dicom_seg: the series' {keyword} is not {expected_format}, as DICOM requires")
