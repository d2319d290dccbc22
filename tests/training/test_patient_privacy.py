"""The split of DICOM patients, and what a finished run leaves in its output directory."""

import json

import numpy as np
import pytest
from bundle import run_bundle
from training_helpers import (
    PHANTOM_LABEL,
    TINY_RUN,
    create_noisy_phantom,
    parse_configs,
    save_volume,
    write_cases,
)

from benchmarks.dicom_writer import build_dicom_slices, write_dicom_slices

PATIENT_IDS = {"a": "secret-1", "b": "secret-2", "c": "secret-1", "d": "secret-3", "e": "secret-2"}
SMALL_HU = np.zeros((4, 4, 3), np.int16)


def write_series(directory, hu=SMALL_HU, **tags):
    """Write `hu` on the grid of `training_helpers.AFFINE`, as a study of its own."""
    geometry = {"ImageOrientationPatient": [-1, 0, 0, 0, -1, 0], "PixelSpacing": [2, 2]}
    tags = {"StudyInstanceUID": f"1.2.{ord(directory.name)}"} | geometry | tags
    write_dicom_slices(directory, build_dicom_slices(hu, step_mm=(0, 0, 2), origin_mm=(0, 0, 0), **tags))


def write_dataset(directory, patient_ids, **tags):
    for name, patient_id in patient_ids.items():
        write_series(directory / "images" / name, PatientID=patient_id, **tags)
        save_volume(SMALL_HU, directory / "labels" / f"{name}.nii")
    return directory


def get_validation_names(dataset_dir, **options):
    split = parse_configs("train", dataset_dir=dataset_dir, **options).get_parsed_content("split")
    return "".join(case["case"] for case in split.validation)


@pytest.mark.parametrize(("val_share", "expected"), [(0.2, {"d"}), (0.4, {"ac", "be", "d"}), (1, {"abcde"})])
def test_split_holds_out_whole_patients(val_share, expected, tmp_path):
    write_dataset(tmp_path, PATIENT_IDS)
    assert {get_validation_names(tmp_path, val_share=val_share, split_seed=seed) for seed in range(4)} <= expected


@pytest.mark.parametrize(
    ("patient_id", "patient_name", "expected_count"),
    [("", "", 1), ("Anonymous", "ANON", 1), ("", "A^B", 0), ("7", "", 0)],
)
def test_only_identifying_values_group_studies(patient_id, patient_name, expected_count, tmp_path):
    write_dataset(tmp_path, dict.fromkeys("ab", patient_id), PatientName=patient_name)
    assert len(get_validation_names(tmp_path)) == expected_count


def test_datalist_with_patient_on_both_sides_is_rejected(tmp_path):
    write_dataset(tmp_path, PATIENT_IDS)
    entries = [{"image": f"images/{name}", "label": f"labels/{name}.nii"} for name in PATIENT_IDS]
    (datalist := tmp_path / "list.json").write_text(json.dumps({"training": entries[:2], "validation": entries[2:4]}))
    with pytest.raises(SystemExit, match=r"same DICOM patient.*c\.nii$") as error:
        run_bundle("train", **TINY_RUN, dataset_dir=datalist, output_dir=tmp_path / "run")
    assert "secret" not in str(error.value)


def test_unlabeled_scan_of_held_out_patient_is_excluded(tmp_path):
    labeled_dir = write_dataset(tmp_path / "labeled", {"a": "secret-1", "b": "secret-2"})
    for name, patient_id in {"a": "secret-1", "b": "secret-2", "c": "secret-3"}.items():
        write_series(tmp_path / "unlabeled" / name, PatientID=patient_id)
    parser = parse_configs("train", "semi_supervised", dataset_dir=tmp_path / "unlabeled", labelled_dir=labeled_dir)
    expected = set("abc") - set(get_validation_names(labeled_dir))
    assert {case["case"] for case in parser.get_parsed_content("unlabelled")} == expected and len(expected) == 2


def test_finished_run_on_dicom_leaves_no_scan_copy_or_identifier(tmp_path, capsys):
    write_series(tmp_path / "images" / "a", create_noisy_phantom(0))
    save_volume(PHANTOM_LABEL, tmp_path / "labels" / "a.nii")
    run_bundle("train", **TINY_RUN | {"simulated_share": 0}, dataset_dir=tmp_path, output_dir=tmp_path / "run")
    expected_names = {"model.pt", "checkpoint.pt", "overlay.json", "split.json", "tensorboard"}
    assert {path.name for path in (tmp_path / "run").iterdir()} == expected_names
    assert "secret" not in ((tmp_path / "run" / "split.json").read_text() + capsys.readouterr().out).lower()


def test_finished_teacher_student_run_removes_only_its_own_files(trained_dir, tmp_path):
    user_scan = save_volume(create_noisy_phantom(9), tmp_path / "scans" / "unlabelled-1.nii")
    options = TINY_RUN | {"weights": trained_dir / "model.pt", "labelled_dir": write_cases(tmp_path / "labeled", "a")}
    run_bundle("train", "semi_supervised", **options, dataset_dir=tmp_path / "scans", output_dir=tmp_path)
    assert list((tmp_path / "scans").iterdir()) == [user_scan]
