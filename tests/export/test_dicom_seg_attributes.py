"""The patient and study attributes that a DICOM-SEG copies from its source: character sets and invalid values."""

import pydicom
import pytest
from scan_files import build_phantom_slices, build_sequence, write_dicom
from small_chest import create_small_chest, run_inference
from test_dicom_seg import build_case_from_series, create_series

from scripts.errors import InputError
from scripts.export.dicom_seg import check_dicom_seg, write_dicom_seg

pytest.importorskip("highdicom")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")

# The Japanese and Korean names are the examples of DICOM PS3.5, annexes H and I.
JAPANESE_NAME = b"Yamada^Tarou=\x1b$B;3ED\x1b(B^\x1b$BB@O:\x1b(B=\x1b$B$d$^$@\x1b(B^\x1b$B$?$m$&\x1b(B"
KOREAN_NAME = b"Hong^Gildong=\x1b$)C\xfb\xf3^\x1b$)C\xd1\xce\xd4\xd7=\x1b$)C\xc8\xab^\x1b$)C\xb1\xe6\xb5\xbf"
ENCODED_NAMES = {  # SpecificCharacterSet, and the stored bytes
    "Korean": (["", "ISO 2022 IR 149"], KOREAN_NAME),
    "Korean, one value": ("ISO 2022 IR 149", "홍^길동".encode("euc_kr")),
    "half-width katakana": (["ISO 2022 IR 13", "ISO 2022 IR 87"], "ﾔﾏﾀﾞ^ﾀﾛｳ".encode("shift_jis")),
    "GB 18030": ("GB18030", "Wang^XiaoDong=王^小东".encode("gb18030")),
    "GB 2312": (["", "ISO 2022 IR 58"], b"Wang=\x1b$)A" + "王".encode("gb2312")),
    "GBK declared as UTF-8": ("ISO_IR 192", "王^小东".encode("gbk")),
    "undeclared Shift JIS with a backslash byte": ("", "山田^能".encode("shift_jis")),
}


def create_text_attributes(character_set, name):
    """Return attributes that store the bytes `name` as a person's name, as a string, and inside a sequence."""
    return {
        "SpecificCharacterSet": character_set,
        "PatientName": pydicom.valuerep.PersonName(name),
        "StudyDescription": name,
        "OtherPatientIDsSequence": build_sequence(PatientID=name),
    }


def test_command_keeps_japanese_patient_name(tmp_path):
    slices = build_phantom_slices(
        create_small_chest()[::-1, ::-1],
        step_mm=(0, 0, 2),
        PixelSpacing=[1, 2],
        FrameOfReferenceUID="1.2.3.4",
        **create_text_attributes(["", "ISO 2022 IR 87"], JAPANESE_NAME),
    )
    write_dicom(tmp_path / "ct", slices)
    errors, _ = run_inference(tmp_path / "ct", tmp_path / "output", outputs="dicom_seg")
    assert not errors
    segmentation = pydicom.dcmread(tmp_path / "output" / "ct" / "airway.dcm")
    assert segmentation.PatientName == segmentation.StudyDescription == "Yamada^Tarou=山田^太郎=やまだ^たろう"


@pytest.mark.parametrize("variant", ENCODED_NAMES)
def test_text_keeps_its_bytes_and_character_set(variant, tmp_path):
    character_set, name = ENCODED_NAMES[variant]
    slices = create_series(**create_text_attributes(character_set, name))
    write_dicom_seg(build_case_from_series(slices, tmp_path / "ct"), tmp_path)
    segmentation = pydicom.dcmread(tmp_path / "airway.dcm")
    assert segmentation.get("SpecificCharacterSet", "") == character_set
    for dataset, keyword in [
        (segmentation, "PatientName"),
        (segmentation, "StudyDescription"),
        (segmentation.OtherPatientIDsSequence[0], "PatientID"),
    ]:
        assert dataset.get_item(keyword).value.rstrip(b" ") == name


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("PatientSex", "Male"),
        ("PatientBirthDate", "1931-07-04"),
        ("StudyDate", "00000000"),
        ("StudyTime", "25:61:00"),
        ("PatientName", "Secret\\Name"),
        ("SOPInstanceUID", "1.2.5\\1.2.6"),
    ],
)
def test_invalid_attribute_is_named_without_its_value(keyword, value, tmp_path):
    slices = create_series()
    slices[3].update({keyword: value})
    with pytest.raises(InputError, match=f"series' {keyword} is not") as error_info:
        check_dicom_seg(list(map(str, write_dicom(tmp_path, slices))))
    assert value[:4] not in str(error_info.value)


def test_command_names_invalid_attribute_and_writes_no_result(tmp_path):
    write_dicom(tmp_path / "ct", create_series(PatientSex="Male"))
    [error], _ = run_inference(tmp_path / "ct", tmp_path / "output", outputs="dicom_seg")
    assert "PatientSex" in error and not (tmp_path / "output" / "ct").exists()
