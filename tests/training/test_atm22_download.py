"""Evaluation and training on stand-ins with the irregularities of the ATM'22 download."""

import json

import numpy as np
import pytest
from bundle import run_bundle
from slicer_files import write_segmentation
from training_helpers import AFFINE, PHANTOM_LABEL, TINY_MODEL_OPTIONS, TINY_RUN, create_noisy_phantom, save_volume

from scripts.io.tables import read_table

LABELS_WITHOUT_IMAGES = [f"ATM_{number}_0000" for number in (*range(242, 251), *range(501, 512))]
PLAIN, MISALIGNED, SCALED, SLICER = (f"ATM_{number}_0000" for number in ("001", "164", "600", "601"))


@pytest.fixture(scope="module")
def download_dir(tmp_path_factory):
    root = tmp_path_factory.mktemp("atm22")
    first_batch, second_batch = root / "TrainBatch1", root / "TrainBatch2"
    for seed, name in enumerate((PLAIN, MISALIGNED, SLICER)):
        save_volume(create_noisy_phantom(seed), first_batch / "imagesTr" / f"{name}.nii.gz")
    save_volume(PHANTOM_LABEL, first_batch / "labelsTr" / f"{PLAIN}.nii.gz")
    save_volume(np.roll(PHANTOM_LABEL, 5, 1), first_batch / "labelsTr" / f"{MISALIGNED}.nii.gz")
    write_segmentation(first_batch / "labelsTr" / f"{SLICER}.seg.nrrd", PHANTOM_LABEL, AFFINE)
    scaled_values = 16 * (create_noisy_phantom(3) + 1024).astype(np.uint16)
    save_volume(scaled_values, second_batch / "imagesTr" / f"{SCALED}.nii.gz")
    label_content = save_volume(PHANTOM_LABEL, second_batch / "labelsTr" / f"{SCALED}.nii.gz").read_bytes()
    for name in LABELS_WITHOUT_IMAGES:
        (second_batch / "labelsTr" / f"{name}.nii.gz").write_bytes(label_content)
    return root


def assert_irregular_cases_are_logged(console):
    assert f"are left out: {', '.join(LABELS_WITHOUT_IMAGES)}\n" in console
    (caution,) = [line for line in console.splitlines() if "mostly cover tissue" in line]
    assert MISALIGNED in caution and PLAIN not in caution


@pytest.mark.slow
def test_evaluate_scores_every_pair_and_flags_misaligned_label(download_dir, trained_dir, tmp_path, capsys):
    options = {"weights": trained_dir / "model.pt", "dataset_dir": download_dir, "output_dir": tmp_path}
    run_bundle("train", "evaluate", **TINY_MODEL_OPTIONS, **options)
    rows = read_table(tmp_path / "scores.csv")
    assert [(row["case"], row["label_in_tissue"], float(row["dsc"]) > 80) for row in rows] == [
        (PLAIN, "0", True),
        (MISALIGNED, "1", False),
        (SCALED, "0", True),
        (SLICER, "0", True),
    ]
    assert_irregular_cases_are_logged(capsys.readouterr().out)


@pytest.mark.slow
def test_train_omits_misaligned_label(download_dir, tmp_path, capsys):
    options = TINY_RUN | {"epochs": 1, "val_share": 0, "simulated_share": 0}
    run_bundle("train", **options, dataset_dir=download_dir, output_dir=tmp_path)
    training_cases = json.loads((tmp_path / "split.json").read_text())["training"]
    assert sorted(case["case"] for case in training_cases) == [PLAIN, SCALED, SLICER]
    assert_irregular_cases_are_logged(capsys.readouterr().out)
