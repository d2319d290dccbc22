"""Zip archives: their layouts, their limits, and where they are extracted."""

import tempfile
import zipfile

import pytest
from scan_files import assert_is_phantom, assert_refused, truncate_file, write_dicom, write_nifti

from scripts.data.patients import group_by_patient
from scripts.io import archives
from scripts.io.cases import find_cases
from scripts.io.scan import read_scan


@pytest.fixture(scope="module")
def slice_contents(tmp_path_factory):
    return [path.read_bytes() for path in write_dicom(tmp_path_factory.mktemp("slices"))]


def write_zip(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries:
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return path


def name_slices(slice_contents, template="DICOM/IM{index}"):
    return [(template.format(index=index), content) for index, content in enumerate(slice_contents)]


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("template", ["DICOM/IM{index}", "a\\b\\{index}.dcm", "IM", "../IM{index}", "{root}/IM{index}"])
def test_study_is_read_and_no_file_remains(tmp_path, monkeypatch, slice_contents, template):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    other_entries = [("__MACOSX/DICOM/._IM0.dcm", b"\0\5"), ("viewer/", b""), ("viewer/setup.zip", b"PK")]
    entries = name_slices(slice_contents, template.replace("{root}", str(tmp_path)))
    path = write_zip(tmp_path / "study.ZIP", entries + other_entries)
    assert_is_phantom(read_scan(path))
    assert list(tmp_path.iterdir()) == [path]


def test_only_archives_with_scans_are_cases(tmp_path, slice_contents, caplog):
    (scans := tmp_path / "scans").mkdir()
    write_zip(scans / "study.zip", name_slices(slice_contents))
    write_zip(scans / "volume.zip", [("ct.nii", write_nifti(tmp_path / "ct.nii").read_bytes())])
    write_zip(scans / "letters.zip", [("a.txt", b"text")])
    cases = find_cases(scans)
    assert [case["case"] for case in cases] == ["study", "volume"] and "Skipped 1: letters.zip" in caplog.text
    assert_is_phantom(read_scan(cases[1]["image"]))


def test_archives_of_one_patient_are_grouped_for_training(tmp_path, slice_contents):
    cases = [{"image": str(write_zip(tmp_path / name, name_slices(slice_contents)))} for name in ("a.zip", "b.zip")]
    assert group_by_patient(cases) == [cases]


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"MAX_ENTRIES": 11}, "has 12 entries"),
        ({"MAX_EXTRACTED_BYTES": 10_000}, "too large"),
        ({"RATIO_CHECK_BYTES": 0, "MAX_COMPRESSION_RATIO": 1}, "too large"),
        ({"MAX_ENTRY_DEPTH": 1}, "2 levels deep"),
    ],
)
def test_archive_above_limit_is_refused(tmp_path, monkeypatch, slice_contents, limits, cause):
    for name, value in limits.items():
        monkeypatch.setattr(archives, name, value)
    assert_refused(write_zip(tmp_path / "a.zip", name_slices(slice_contents)), cause)


def test_damaged_encrypted_or_ambiguous_archive_is_refused_under_its_own_name(tmp_path, slice_contents):
    entries, path = name_slices(slice_contents), tmp_path / "a.zip"
    assert_refused(write_zip(path, [*entries[:-1], ("DICOM/IM11", slice_contents[-1][:-9])]), "damaged", "a.zip/DICOM")
    assert_refused(write_zip(path, [*entries, ("ct.nii", b"")]), "contains 2 scans")
    content = bytearray(write_zip(path, entries).read_bytes())
    content[content.index(b"PK\1\2") + 8] |= 1  # the encryption flag in the central directory
    path.write_bytes(content)
    assert_refused(path, "encrypted")
    truncate_file(path, 3000)
    assert_refused(path, "truncated")
