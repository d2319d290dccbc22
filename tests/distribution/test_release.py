"""The release zip, and the checks of the MONAI Model Zoo's rules."""

import io
import json
import zipfile

import pytest
import torch
from bundle import ROOT, build_component
from checkout import commit_all_files, copy_checkout
from monai.bundle import ConfigParser
from packaging.requirements import Requirement

from release import rules
from release.__main__ import BUNDLE_NAME, build_archive
from release.pins import METADATA_FILE, list_pins
from scripts import __version__

PINS_KEY = "required_packages_version"
NEWER_SCIPY = "1.18.1"


def edit_config(content, config_id, value):
    """Return the JSON `content` with `config_id` set to `value`, or removed if `value` is None."""
    config = ConfigParser(json.loads(content))
    config[config_id] = value
    if value is None:
        parent, _, name = config_id.rpartition("::")
        del config[parent][name]
    return json.dumps(config.get()).encode()


def write_empty_wheel(directory, pin, requires_python):
    """Write a wheel that has only the metadata of `name==version`."""
    name, version = pin.split("==")
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(directory / f"{stem}-py3-none-any.whl", "w") as wheel:
        fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nRequires-Python: {requires_python}\n"
        wheel.writestr(f"{stem}.dist-info/METADATA", fields)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")


@pytest.fixture(scope="module", autouse=True)
def offline_pip(tmp_path_factory):
    """Replace the package index with empty wheels of the pins, and one of `NEWER_SCIPY` that needs Python 3.12."""
    directory = tmp_path_factory.mktemp("wheels")
    for pin in list_pins(json.loads((ROOT / METADATA_FILE).read_bytes())):
        write_empty_wheel(directory, pin, ">=3.11")
    write_empty_wheel(directory, f"scipy=={NEWER_SCIPY}", ">=3.12")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIP_NO_INDEX", "1")
        patch.setenv("PIP_FIND_LINKS", str(directory))
        yield


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def archive(repository, tmp_path_factory):
    (repository / "untracked.nii").write_text("untracked")
    (repository / "models" / "model.pt").write_text("fine-tuned")
    return build_archive(repository, tmp_path_factory.mktemp("dist"))


@pytest.fixture
def archive_files(archive):
    with zipfile.ZipFile(archive) as zip_file:
        return {name.partition("/")[2]: zip_file.read(name) for name in zip_file.namelist() if not name.endswith("/")}


def list_violations(archive_files, directory, root=BUNDLE_NAME):
    with zipfile.ZipFile(path := directory / f"{BUNDLE_NAME}_v1.zip", "w") as zip_file:
        for name, content in archive_files.items():
            zip_file.writestr(f"{root}/{name}", content)
    return "\n".join(rules.find_violations(path))


def test_zip_contains_only_committed_files(archive, archive_files):
    assert [path.name for path in archive.parent.iterdir()] == [f"airway_ct_segmentation_v{__version__}.zip"]
    assert archive_files["models/model.pt"] == (ROOT / "models" / "model.pt").read_bytes()
    assert "untracked.nii" not in archive_files and "scripts/export/report/web/report.html" in archive_files


def test_zip_with_violation_is_deleted(tmp_path):
    repository = copy_checkout(tmp_path / "repository")
    (repository / "docs" / "data_license.txt").write_text("")
    with pytest.raises(SystemExit, match=r"data_license\.txt is missing or empty"):
        build_archive(commit_all_files(repository), tmp_path / "dist")
    assert list((tmp_path / "dist").iterdir()) == []


@pytest.mark.parametrize("name", ["LICENSE", "docs/README.md", "models/model.pt", "configs/multi_gpu_train.json"])
def test_missing_file_is_reported(name, archive_files, tmp_path):
    del archive_files[name]
    assert list_violations(archive_files, tmp_path) == f"{name} is missing or empty"


def test_zip_root_must_match_bundle_name(archive_files, tmp_path):
    assert "one directory" in list_violations(archive_files, tmp_path, root="other")


@pytest.mark.parametrize("version", ["0.0.0.1", NEWER_SCIPY])
def test_pin_without_wheel_for_zoo_python_is_reported(version, archive_files, tmp_path):
    archive_files[METADATA_FILE] = edit_config(archive_files[METADATA_FILE], f"{PINS_KEY}::scipy", version)
    violations = list_violations(archive_files, tmp_path)
    assert "on Python 3.11" in violations and "scipy" in violations


@pytest.mark.parametrize(
    ("name", "config_id", "value", "violation"),
    [
        (METADATA_FILE, "version", "9.9.9", "the changelog lacks version 9.9.9"),
        (METADATA_FILE, "authors", None, "lacks authors"),
        (METADATA_FILE, "network_data_format::outputs::pred::dtype", None, "pred lacks dtype"),
        ("configs/inference.json", "output_dir", None, "inference.json lacks output_dir"),
        ("configs/train.json", "train::trainer::max_epochs", None, "train.json lacks train::trainer::max_epochs"),
        ("configs/evaluate.json", "weights", "@undefined_id", "evaluate.json on train.json refers to undefined_id"),
    ],
)
def test_config_violation_is_reported(name, config_id, value, violation, archive_files, tmp_path):
    # The range ">=5" violates the exact-version rule, so `find_violations` skips its slow pip check.
    archive_files[METADATA_FILE] = edit_config(archive_files[METADATA_FILE], f"{PINS_KEY}::nibabel", ">=5")
    archive_files[name] = edit_config(archive_files[name], config_id, value)
    violations = list_violations(archive_files, tmp_path)
    assert violation in violations and "not one exact version: nibabel" in violations


def test_size_overlay_weights_and_download_violations_are_reported_together(archive_files, tmp_path):
    torch.save({"model": {}}, buffer := io.BytesIO())
    archive_files["models/model.pt"] = buffer.getvalue()
    archive_files["docs/oversized.bin"] = bytes(25_000_001)
    archive_files["configs/multi_gpu_train.json"] = b'{"undefined_id#key": 1}'
    archive_files["large_files.yml"] = b"large_files: [{path: models/model.ts, url: invalid_url}]"
    expected_substrings = [
        "oversized.bin is over 25 MB",
        "cannot be merged into train.json",
        "not a bare state dict",
        "download invalid_url",
    ]
    violations = list_violations(archive_files, tmp_path).splitlines()
    assert all(substring in line for substring, line in zip(expected_substrings, violations, strict=True))


def test_metadata_matches_requirements_and_window_size():
    metadata = json.loads((ROOT / METADATA_FILE).read_bytes())
    pins = dict(pin.split("==") for pin in list_pins(metadata))
    requirement_files = [ROOT / "requirements" / f"{name}.txt" for name in ("core", "itk", "tensorboard")]
    specifiers = {
        requirement.name: requirement.specifier
        for path in requirement_files
        for requirement in map(Requirement, path.read_text().split())
    }
    assert pins.keys() == specifiers.keys() and all(pins[name] in specifiers[name] for name in pins)
    tested_pins = [line.split("==") for line in (ROOT / "requirements.txt").read_text().splitlines() if "==" in line]
    assert tested_pins and all(pins[name] == tested_version for name, tested_version in tested_pins)
    spatial_shape = metadata["network_data_format"]["inputs"]["image"]["spatial_shape"]
    assert spatial_shape == [build_component("inferer::window")] * 3
