"""Case discovery: case names, DICOM study grouping and series selection."""

import shutil
from pathlib import Path

import pytest
from scan_files import (
    assert_is_phantom,
    assert_refused,
    build_phantom_slices,
    create_marker_phantom,
    truncate_file,
    write_dicom,
    write_nifti,
)

from scripts.errors import InputError
from scripts.io.cases import find_cases
from scripts.io.dicom import studies
from scripts.io.scan import read_scan


def create_empty_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_case_names(path):
    return [case["case"] for case in find_cases(path)]


def build_chest_series(series_number, step_mm, slice_count=60, **tags):
    """Return a series that is wide enough to count as a chest scan."""
    tags = {"PixelSpacing": [12, 12], "SeriesNumber": series_number} | tags
    return build_phantom_slices(create_marker_phantom(slice_count), step_mm=tags.pop("step", (0, 0, step_mm)), **tags)


def test_names_are_relative_paths_without_extensions(tmp_path):
    create_empty_files(tmp_path, "1.10.nii.gz", "scan#2.NRRD", "site é/[3].mhd", "site é/[3].raw", "notes.txt")
    write_dicom(tmp_path / "p1" / "DICOM")
    write_dicom(tmp_path / "p2" / "DICOM", build_phantom_slices(StudyInstanceUID="1.2.9"))
    assert list_case_names(tmp_path) == ["1.10", "p1/DICOM", "p2/DICOM", "scan#2", "site é/[3]"]
    scan_path = str(tmp_path / "1.10.nii.gz")
    assert find_cases(scan_path) == [{"case": "1.10", "input": scan_path, "image": scan_path}]


def test_dicom_case_is_named_after_its_directory(tmp_path, monkeypatch):
    paths = write_dicom(tmp_path / "1.20")
    (tmp_path / "1.20" / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "1.20")
    assert find_cases(".") == [{"case": "1.20", "input": str(tmp_path / "1.20"), "image": sorted(map(str, paths))}]
    assert list_case_names("empty/..") == ["1.20"]


def test_output_directories_are_neither_equal_nor_nested(tmp_path):
    create_empty_files(tmp_path, "a.nii", "a.nii.gz", "A.mha", "a-2.nii", "b.nii", "b/c.nii")
    name_by_file = {Path(case["image"]).name: case["case"] for case in find_cases(tmp_path)}
    assert name_by_file == {
        "A.mha": "A",
        "a-2.nii": "a-2",
        "a.nii": "a-3",
        "a.nii.gz": "a-4",
        "b.nii": "b-2",
        "c.nii": "b/c",
    }


def test_hidden_files_and_previous_results_are_skipped(tmp_path):
    create_empty_files(
        tmp_path, "._a.nii", ".cache/b.nii", "out/a/airway.nii.gz", "out/a/airway.json", "other/airway.nii.gz"
    )
    assert list_case_names(tmp_path) == ["other/airway"]


def test_symlinks_are_followed_except_cycles(tmp_path):
    create_empty_files(tmp_path, "store/a.nii", "in/b.nii")
    for name, target in {"linked": "store", "cycle": ".", "dangling.nii": "missing"}.items():
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    assert list_case_names(tmp_path / "in") == ["b", "dangling", "linked/a"]


@pytest.mark.parametrize(("name", "cause"), [("missing", "No such file"), ("", "no scan"), ("notes.txt", "no scan")])
def test_path_without_scan_is_refused(tmp_path, name, cause):
    create_empty_files(tmp_path, "notes.txt")
    with pytest.raises(InputError, match=cause):
        find_cases(tmp_path / name)


def test_damaged_inputs_are_listed_and_refused_on_read(tmp_path):
    write_nifti(tmp_path / "intact.nii")
    write_dicom(tmp_path / "series")
    shutil.copytree(tmp_path / "series", tmp_path / "series truncated")
    truncate_file(tmp_path / "series truncated" / "IM3", 400)
    create_empty_files(tmp_path, "empty.nii.gz")
    cases = {case["case"]: case["image"] for case in find_cases(tmp_path)}
    assert list(cases) == ["empty", "intact", "series", "series truncated"]
    assert_is_phantom(read_scan(cases["series"]))
    assert_refused(cases["series truncated"], "truncated", "IM3")
    assert_refused(cases["empty"], "truncated", "empty.nii.gz")


def test_invalid_file_with_dicom_extension_is_separate_case(tmp_path):
    create_empty_files(tmp_path, "invalid.dcm")
    (case,) = find_cases(tmp_path)
    assert case["case"] == "invalid"
    assert_refused(case["image"], "truncated", "invalid.dcm")


@pytest.mark.parametrize("tags", [{"PatientID": "secret-other"}, {"StudyInstanceUID": "1.2.9"}])
def test_two_patients_or_studies_in_one_directory_are_two_cases(tmp_path, tags):
    first_paths = write_dicom(tmp_path / "mixed", prefix="a")
    second_paths = write_dicom(tmp_path / "mixed", build_phantom_slices(**tags), prefix="b")
    cases = find_cases(tmp_path / "mixed")
    assert [(case["case"], case["image"]) for case in cases] == [
        ("mixed", sorted(map(str, first_paths))),
        ("mixed-2", sorted(map(str, second_paths))),
    ]
    assert "secret" not in str(cases)
    assert_refused(tmp_path / "mixed", "2 scans")


def test_thinnest_axial_chest_ct_is_selected_unless_series_is_given(tmp_path):
    study = {
        "thick": build_chest_series(1, 5, 32),
        "thin": build_chest_series(2, 3),
        "short": build_chest_series(3, 1, 12),
        "coronal": build_chest_series(4, 0, step=(0, 2.8, 0), ImageOrientationPatient=[1, 0, 0, 0, 0, -1]),
        "head": build_chest_series(5, 2.8, BodyPartExamined="HEAD"),
        "narrow": build_chest_series(6, 2.8, PixelSpacing=[6, 6]),
        "pet": build_chest_series(7, 2.8, Modality="PT"),
        "slab": build_chest_series(8, 2.8, SliceThickness=10),
    }
    for name, slices in study.items():
        write_dicom(tmp_path / "study" / name, slices)
    (case,) = find_cases(tmp_path)
    assert case["case"] == "study" and {Path(file).parent.name for file in case["image"]} == {"thin"}
    assert case["notes"][0].startswith("Selected series 2 (60 axial slices, 3 mm apart); skipped ")
    assert "secret" not in case["notes"][0]
    assert {Path(file).parent.name for file in find_cases(tmp_path, series=1)[0]["image"]} == {"thick"}


def test_missing_series_number_is_refused_without_fallback(tmp_path):
    write_dicom(tmp_path, build_phantom_slices(SeriesNumber=0))
    (case,) = find_cases(tmp_path, series=9)
    assert case["image"] == [] and case["error"].startswith("the study has no series 9, only series 0 (12 axial")


def test_dose_report_in_separate_directory_is_not_a_case(tmp_path):
    write_dicom(tmp_path / "study" / "thin")
    write_dicom(tmp_path / "study" / "dose", build_phantom_slices(ImageOrientationPatient=None)[:1])
    (case,) = find_cases(tmp_path)
    assert case["case"] == "study"
    assert_is_phantom(read_scan(case["image"]))


@pytest.mark.parametrize("tags", [{"StudyInstanceUID": ""}, {"PatientName": "Other"}])
def test_patients_with_empty_ids_are_separate_cases(tmp_path, tags):
    write_dicom(
        tmp_path / "p1", build_phantom_slices(PatientID="", StudyInstanceUID=tags.get("StudyInstanceUID", "1.2.3"))
    )
    write_dicom(tmp_path / "p2", build_phantom_slices(PatientID="", **tags))
    assert list_case_names(tmp_path) == ["p1", "p2"]


def find_selected_directories(path, **options):
    (case,) = find_cases(path, **options)
    return {Path(file).parent.name for file in case["image"]}


def test_patients_with_placeholder_id_are_grouped_by_normalized_name(tmp_path):
    for prefix, name in {"a": "Doe^Jo", "b": "DOE^JO^^", "c": "Roe^Al"}.items():
        write_dicom(tmp_path / "mixed", build_phantom_slices(PatientID="0", PatientName=name), prefix)
    assert [Path(case["input"]).name for case in find_cases(tmp_path)] == ["a0", "c0"]


@pytest.mark.parametrize(
    "slice_ranges", [((0, 8), (7, 12)), ((5, 6), (0, 12)), ((0, 12), (3, 6)), ((0, 1), (0, 1), (1, 12))]
)
def test_duplicate_slices_do_not_split_series(tmp_path, slice_ranges):
    slices = build_phantom_slices()
    for number, (start, stop) in enumerate(slice_ranges):
        write_dicom(tmp_path / f"part{number}", slices[start:stop])
    assert_is_phantom(read_scan(tmp_path))


def test_complete_copy_of_study_is_separate_case(tmp_path):
    write_dicom(tmp_path / "a" / "1", build_phantom_slices(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[:1])
    write_dicom(tmp_path / "a" / "2")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert list_case_names(tmp_path) == ["a", "b/2"]


@pytest.mark.parametrize("intact_count", [0, 1, 5])
@pytest.mark.parametrize("damaged_series", ["thin", "thick"])
def test_damaged_thin_series_does_not_fall_back_to_thick_series(tmp_path, damaged_series, intact_count):
    study = {"thin": build_chest_series(1, 4, 40), "thick": build_chest_series(2, 12, 14)}
    paths = {name: write_dicom(tmp_path / name, slices) for name, slices in study.items()}
    for path in paths[damaged_series][intact_count:]:
        truncate_file(path, path.read_bytes().index(b"\x28\x00\x10\x00US"))
    assert find_selected_directories(tmp_path) == {"thin"}
    if damaged_series == "thin":
        assert_refused(tmp_path, "truncated")
        assert find_selected_directories(tmp_path, series=2) == {"thick"}


def test_zero_filled_series_is_separate_case(tmp_path):
    write_dicom(tmp_path / "thick")
    for path in write_dicom(tmp_path / "thin"):
        path.write_bytes(bytes(2000))
    assert list_case_names(tmp_path) == ["thick", "thin"]


def build_series_in_z_range(series_number, step_mm, inferior_mm, superior_mm, body_part="", **tags):
    slice_count = round((superior_mm - inferior_mm) / step_mm) + 1
    origin_mm = (0, 0, inferior_mm)
    return build_chest_series(
        series_number, step_mm, slice_count, origin_mm=origin_mm, BodyPartExamined=body_part, **tags
    )


@pytest.mark.parametrize(
    ("expected", "other"),
    [
        ((15, 0, 300), (12, 0, 300, "", {"RescaleType": "MGML"})),
        ((15, 0, 300, "CHEST"), (12, -360, 60)),
        ((12, 0, 300), (15, 0, 300, "CHEST")),
        ((12, 0, 300, "ABDOMEN"), (20, -360, 300, "ABDOMEN")),
        ((20, -360, 300, "ABDOMEN"), (12, -360, 60, "ABDOMEN")),
    ],
    ids=["material map", "unlabeled abdomen", "unlabeled chest", "mislabeled chest", "labeled abdomen"],
)
def test_chest_series_in_hu_is_selected(tmp_path, expected, other):
    write_dicom(tmp_path / "expected", build_series_in_z_range(2, *expected))
    write_dicom(tmp_path / "other", build_series_in_z_range(1, *other[:4], **dict(*other[4:])))
    assert find_selected_directories(tmp_path) == {"expected"}


def test_tie_selects_lowest_series_number_and_adds_note(tmp_path):
    write_dicom(tmp_path / "a", build_phantom_slices(SeriesNumber=3))
    write_dicom(tmp_path / "b", build_phantom_slices(SeriesNumber=2))
    assert find_selected_directories(tmp_path) == {"b"} and "equally suitable" in find_cases(tmp_path)[0]["notes"][1]


def test_unsupported_formats_are_refused_and_skipped_archives_are_logged(tmp_path, caplog):
    create_empty_files(
        tmp_path, "b.7z", "c.hdr", "c.img", "c.nii", "d.nii.bz2", "e.MGZ", "unrelated.hdr", "voxels.raw.gz"
    )
    assert list_case_names(tmp_path) == ["c", "c.hdr", "d.nii.bz2", "e.MGZ"]
    assert caplog.text.strip().endswith("Skipped 1: b.7z")
    for name in ("c.hdr", "d.nii.bz2", "e.MGZ"):
        assert_refused(tmp_path / name, "unsupported format")


def test_pattern_matching_is_linear_in_damaged_file_count(tmp_path, monkeypatch):
    write_dicom(tmp_path)
    create_empty_files(tmp_path, *(f"IM{number}" for number in range(12, 200)))
    get_name_pattern, calls = studies._get_name_pattern, []
    monkeypatch.setattr(studies, "_get_name_pattern", lambda path: (calls.append(path), get_name_pattern(path))[1])
    assert len(find_cases(tmp_path)[0]["image"]) == 200 and len(calls) <= 3 * 200
