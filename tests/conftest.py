"""Fixtures shared by the whole suite."""

import gc
import os
import pickle
import sys
from functools import cache

import pytest
from bundle import HILUM_BOUNDS_MM, ROOT
from filelock import FileLock
from monai.bundle import ComponentLocator

from benchmarks.chest_phantom import save_scan
from monai_label.serve import copy_bundle
from scripts.simulation.scans import simulate_scan

LONGEST_FILES = (
    "test_real_scans.py",
    "test_documented_commands.py",
    "test_installed.py",
    "test_monai_label.py",
    "test_zoo_python.py",
    "test_inference_command.py",
    "test_report_in_browser.py",
    "test_real_scan_inference.py",
    "test_mixed_batch.py",
    "test_tree_following.py",
)


def pytest_collection_modifyitems(items):
    """Start `LONGEST_FILES` first, so that none of them runs alone at the end."""
    indices = {name: index for index, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: indices.get(item.path.name, len(indices)))


@pytest.fixture(scope="session", autouse=True)
def frozen_imports():
    """Excludes the objects of PyTorch and MONAI from garbage collection, which would traverse them again and again."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def cached_component_table():
    """Shares the table of MONAI's components, which every `ConfigParser` would rebuild in 30 ms."""
    build_table = cache(ComponentLocator()._find_classes_or_functions)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ComponentLocator, "_find_classes_or_functions", lambda _, names: build_table(tuple(names)))
        yield


@pytest.fixture(scope="session")
def simulate_once(tmp_path_factory):
    """A function that returns `simulate_scan(seed, bounds_mm=bounds_mm)`, computed once for all xdist workers."""
    directory = tmp_path_factory.getbasetemp()
    directory = directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory

    def load_scan(seed, bounds_mm):
        path = directory / f"{seed} {bounds_mm}.pickle"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                path.write_bytes(pickle.dumps(simulate_scan(seed, bounds_mm=bounds_mm)))
        return pickle.loads(path.read_bytes())

    return load_scan


@pytest.fixture(scope="session")
def chest(simulate_once):
    """The central region of a simulated chest whose seed is not used in training."""
    return simulate_once(3_000_000, [(-105, -60, -105), (100, 55, 75)])


@pytest.fixture(scope="session")
def chest_file(chest, tmp_path_factory):
    """The path of `chest` as a NIfTI file."""
    return save_scan(tmp_path_factory.mktemp("scans") / "chest.nii", chest.hu, chest.affine)


@pytest.fixture(scope="session")
def hilum_file(simulate_once, tmp_path_factory):
    """The path of `chest.nii` with only `HILUM_BOUNDS_MM`, which the shipped weights segment in half the time."""
    scan = simulate_once(3_000_000, HILUM_BOUNDS_MM)
    return save_scan(tmp_path_factory.mktemp("scans") / "chest.nii", scan.hu, scan.affine)


@pytest.fixture
def served_bundle_dir(tmp_path, monkeypatch):
    """The served copy of the bundle, with the server's environment and an empty working directory."""
    copy_bundle(ROOT, bundle_copy := tmp_path / "app" / "model" / "airway")
    monkeypatch.setenv("MONAI_LABEL_APP_DIR", str(tmp_path / "app"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    return bundle_copy
