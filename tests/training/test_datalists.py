"""Dataset layouts and the training/validation split."""

import json

import pytest
from bundle import run_bundle
from training_helpers import parse_configs

from scripts.data.datalists import find_evaluation_cases, find_unlabeled_cases, split_cases
from scripts.errors import InputError


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def create_entry(name, images="imagesTr", **fields):
    return {"image": f"./{images}/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz", **fields}


def create_decathlon_dataset(directory, names, suffix="", description=None):
    create_empty_files(
        directory,
        *(f"imagesTr/{name}{suffix}.nii.gz" for name in names),
        *(f"labelsTr/{name}.nii.gz" for name in names),
    )
    (directory / "dataset.json").write_text(json.dumps(description or {}), encoding="utf-8-sig")
    return str(directory)


def get_names(cases):
    return [case["case"] for case in cases]


def test_scan_is_paired_with_slicer_segmentation_beside_it(tmp_path):
    pairs = [("p1.nrrd", "p1.seg.nrrd"), ("site/p2.nii.gz", "site/p2.nii.gz.seg.nrrd")]
    create_empty_files(tmp_path, *pairs[0], *pairs[1])
    actual = [(case["image"], case["label"]) for case in split_cases(str(tmp_path), 0, 0, 0).training]
    assert actual == [(str(tmp_path / image), str(tmp_path / label)) for image, label in pairs]
    create_empty_files(tmp_path, "p3.nii")
    with pytest.raises(InputError, match="p3 has no label"):
        split_cases(str(tmp_path), 0, 0, 0)


@pytest.mark.parametrize(
    ("suffix", "description"),
    [
        pytest.param(
            "", {"training": [create_entry("p10"), create_entry("p2")], "test": ["./imagesTs/t.nii.gz"]}, id="Decathlon"
        ),
        pytest.param("_0000", {"training": [create_entry("p10"), create_entry("p2")]}, id="nnU-Net 1"),
        pytest.param("_0000", {"channel_names": {"0": "CT"}, "numTraining": 2}, id="nnU-Net 2"),
    ],
)
def test_challenge_directory_is_paired_by_name(suffix, description, tmp_path):
    create_empty_files(tmp_path, "imagesTr/._p2.nii.gz", "imagesTs/t.nii.gz")
    assert split_cases(create_decathlon_dataset(tmp_path, ["p10", "p2"], suffix, description), 0, 0, 0).training == [
        {
            "case": name,
            "image": f"{tmp_path}/imagesTr/{name}{suffix}.nii.gz",
            "label": f"{tmp_path}/labelsTr/{name}.nii.gz",
        }
        for name in ("p10", "p2")
    ]


@pytest.mark.parametrize(
    ("scan", "label", "other"),
    [
        pytest.param(
            "TrainBatch{n}/imagesTr/ATM_00{n}_0000.nii.gz",
            "TrainBatch{n}/labelsTr/ATM_00{n}_0000.nii.gz",
            "imagesVal/ATM_10{n}_0000.nii.gz",
            id="ATM'22",
        ),
        pytest.param("T1/img/AIIB23_{n}.nii.gz", "T1/gt/AIIB23_{n}.nii.gz", "T1/list.csv", id="AIIB23"),
        pytest.param(
            "AeroPath/{n}/{n}_CT_HR.nii.gz",
            "AeroPath/{n}/{n}_CT_HR_label_airways.nii.gz",
            "AeroPath/{n}/{n}_CT_HR_label_lungs.nii.gz",
            id="AeroPath",
        ),
    ],
)
def test_public_dataset_is_read_in_its_archive_layout(scan, label, other, tmp_path):
    create_empty_files(tmp_path, *(name.format(n=n) for name in (scan, label, other) for n in (1, 2)))
    actual = [(case["image"], case["label"]) for case in find_evaluation_cases(str(tmp_path), 0).validation]
    assert actual == [(str(tmp_path / scan.format(n=n)), str(tmp_path / label.format(n=n))) for n in (1, 2)]
    create_empty_files(tmp_path, scan.format(n=2).replace("2_", "9_").replace("_2.", "_9."))
    with pytest.raises(InputError, match="has no label"):
        find_evaluation_cases(str(tmp_path), 0)


def test_error_lists_every_unpaired_file(tmp_path):
    create_empty_files(tmp_path, "images/a.nii", "labels/a.nrrd", "images/b.nii", "labels/c.nii", "images/a_0001.nii")
    with pytest.raises(SystemExit, match=r"a_0001 has no label; .*images/b has no label; .*labels/c has no scan"):
        run_bundle("train", dataset_dir=tmp_path, output_dir=tmp_path / "run")


@pytest.mark.parametrize(
    ("datalist", "fold", "expected"),
    [
        (
            {"training": [create_entry("a"), create_entry("b")], "validation": [create_entry("c")]},
            0,
            (["a", "b"], ["c"]),
        ),
        (
            {"training": [create_entry(name, fold=index % 2) for index, name in enumerate("abc")]},
            1,
            (["a", "c"], ["b"]),
        ),
        ([create_entry("a") | {"image": ["imagesTr/a.nii.gz"]}], 0, (["a"], [])),
    ],
)
def test_split_defined_in_datalist_is_used(datalist, fold, expected, tmp_path):
    create_decathlon_dataset(tmp_path, "abc")
    (tmp_path / "list.json").write_text(json.dumps(datalist))
    assert tuple(map(get_names, split_cases(str(tmp_path / "list.json"), 0.5, 0, fold))) == expected


def test_duplicate_file_names_are_prefixed_with_their_directory(tmp_path):
    create_empty_files(tmp_path, *(f"{case}/{name}.nii" for case in "pq" for name in ("ct", "airway")))
    (tmp_path / "list.json").write_text(
        json.dumps([{"image": f"{case}/ct.nii", "label": f"{case}/airway.nii"} for case in "pq"])
    )
    assert get_names(split_cases(str(tmp_path / "list.json"), 0, 0, 0).training) == ["p/airway", "q/airway"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not a JSON datalist"),
        ("{}", "lists no"),
        (json.dumps([{"image": "imagesTr/a.nii.gz"}]), 'a "label" path'),
        (json.dumps([create_entry("a"), create_entry("z")]), r"missing: .*z\.nii\.gz"),
        (json.dumps({"training": [create_entry("a")], "validation": [create_entry("a")]}), "one case only"),
        (json.dumps([create_entry("a", fold=1)]), "no case in fold 0"),
        (json.dumps([create_entry("a") | {"image": ["imagesTr/a.nii.gz", "imagesTr/b.nii.gz"]}]), "not 2 channels"),
    ],
)
def test_invalid_datalist_is_rejected(text, message, tmp_path):
    create_decathlon_dataset(tmp_path, "ab")
    (tmp_path / "list.json").write_text(text)
    with pytest.raises(InputError, match=message):
        split_cases(str(tmp_path / "list.json"), 0.2, 0, 0)


def test_split_depends_only_on_split_seed_and_case_names(tmp_path):
    cases = [f"case{index:02}" for index in range(20)]
    directory = create_decathlon_dataset(tmp_path / "sorted", cases)
    reversed_directory = create_decathlon_dataset(
        tmp_path / "reversed", cases, description={"training": [create_entry(name) for name in cases[::-1]]}
    )
    training, validation = map(get_names, split_cases(directory, 0.2, 0, 0))
    assert len(validation) == 4 and sorted(training + validation) == cases
    assert sorted(get_names(split_cases(reversed_directory, 0.2, 0, 0).validation)) == validation
    assert get_names(split_cases(directory, 0.2, 1, 0).validation) != validation
    student_split = parse_configs("train", "semi_supervised", labelled_dir=directory, seed=7).get_parsed_content(
        "split"
    )
    assert get_names(student_split.validation) == validation


def test_evaluation_prefers_test_cases_then_held_out_cases_then_all(tmp_path):
    def find_evaluated_names(description):
        return get_names(
            find_evaluation_cases(create_decathlon_dataset(tmp_path, "abc", description=description), 0).validation
        )

    datalist = {"training": [create_entry("a")], "validation": [create_entry("b")]}
    assert find_evaluated_names({}) == ["a", "b", "c"]
    assert find_evaluated_names(datalist | {"test": ["imagesTr/c.nii.gz"]}) == ["b"]
    assert find_evaluated_names(datalist | {"test": [create_entry("c")]}) == ["c"]
    create_empty_files(tmp_path, "imagesTs/t_0000.nii.gz", "labelsTs/t.nii.gz")
    assert find_evaluated_names({}) == ["t"]


def test_unlabeled_cases_exclude_labeled_scans(tmp_path):
    directory = create_decathlon_dataset(tmp_path, "abc")
    with pytest.raises(InputError, match=r"dataset_dir: .* no unlabelled scan"):
        find_unlabeled_cases(directory, split_cases(directory, 0.4, 0, 0))
    create_empty_files(tmp_path, "imagesTs/t.nii.gz")
    assert get_names(find_unlabeled_cases(directory, split_cases(directory, 0.4, 0, 0))) == ["imagesTs/t"]
    with pytest.raises(InputError, match="--labelled_dir"):
        find_unlabeled_cases(directory, split_cases(None, 0.4, 0, 0))
