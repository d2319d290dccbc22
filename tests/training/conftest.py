"""Datasets and a trained run that the training tests share."""

import pytest
from bundle import run_bundle
from training_helpers import CONVERGING_RUN, create_noisy_phantom, save_volume, write_cases

from scripts.data import ScanStore


@pytest.fixture
def retained_scan_store(monkeypatch):
    """Keeps `scans/` after training, as an interrupted run does."""
    monkeypatch.setattr(ScanStore, "remove_all_scans", lambda store: None)


@pytest.fixture(scope="session")
def labeled_dir(tmp_path_factory):
    return write_cases(tmp_path_factory.mktemp("labeled"))


@pytest.fixture(scope="session")
def unlabeled_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unlabeled")
    for index in range(3):
        save_volume(create_noisy_phantom(10 + index), directory / f"u{index}.nii")
    return directory


@pytest.fixture(scope="session")
def trained_dir(labeled_dir, tmp_path_factory):
    """The output directory of a run on the phantom from scratch, with the default loss, schedule and augmentation."""
    directory = tmp_path_factory.mktemp("trained")
    run_bundle("train", **CONVERGING_RUN | {"val_interval": 2}, dataset_dir=labeled_dir, output_dir=directory)
    return directory
