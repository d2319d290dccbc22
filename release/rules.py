"""The model zoo's rules, from its CONTRIBUTING.md and ci/verify_bundle.py and MONAI's bundle specification.

Each rule reads the unpacked archive and yields a message per violation. No rule executes the bundle's code.
"""

import json
import pickle
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser, InferProperties, ReferenceResolver, TrainProperties

from .pins import FRAMEWORKS, METADATA_FILE, ZOO_PYTHON_VERSION, list_pins

WEIGHTS_FILE = "models/model.pt"
OVERLAY_FILES = ("configs/evaluate.json", "configs/multi_gpu_train.json")
PROPERTIES_BY_CONFIG = {"configs/inference.json": InferProperties, "configs/train.json": TrainProperties}
REQUIRED_FILES = (
    "LICENSE",
    "docs/README.md",
    "docs/data_license.txt",
    METADATA_FILE,
    WEIGHTS_FILE,
    *PROPERTIES_BY_CONFIG,
    *OVERLAY_FILES,
)
MAX_FILE_BYTES = 25_000_000
METADATA_KEYS = ("schema", "name", "version", "changelog", "task", "description", "authors", "copyright")
TENSOR_KEYS = (
    "type",
    "format",
    "num_channels",
    "spatial_shape",
    "dtype",
    "value_range",
    "is_patch_data",
    "channel_def",
)


def find_violations(archive: Path) -> list[str]:
    """Return a message for each rule that the zip `archive` violates, or an empty list if it is valid."""
    with zipfile.ZipFile(archive) as zip_file, tempfile.TemporaryDirectory() as directory:
        zip_file.extractall(directory)
        root = Path(directory, archive.stem.rpartition("_v")[0])
        if list(Path(directory).iterdir()) != [root]:
            return [f"{archive.name} must unpack into one directory, named {root.name}"]
        if missing_files := [f"{name} is missing or empty" for name in REQUIRED_FILES if not _has_content(root / name)]:
            return missing_files
        rules = (
            _check_file_sizes,
            _check_metadata,
            _check_version_pins,
            _check_required_ids,
            _check_overlays,
            _check_weights,
            _check_large_files,
        )
        return [violation for rule in rules for violation in rule(root)]


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _check_file_sizes(root: Path) -> Iterator[str]:
    for path in root.rglob("*"):
        if path.stat().st_size > MAX_FILE_BYTES:
            yield f"{path.relative_to(root).as_posix()} is over 25 MB"


def _check_metadata(root: Path) -> Iterator[str]:
    metadata = _read_json(root / METADATA_FILE)
    for key in (*METADATA_KEYS, *FRAMEWORKS.values(), "required_packages_version"):
        if not metadata.get(key):
            yield f"{METADATA_FILE} lacks {key}"
    if metadata.get("version") not in metadata.get("changelog", {}):
        yield f"{METADATA_FILE}: the changelog lacks version {metadata.get('version')}"
    for direction, name in (("inputs", "image"), ("outputs", "pred")):
        tensor = metadata.get("network_data_format", {}).get(direction, {}).get(name, {})
        if missing_keys := [key for key in TENSOR_KEYS if key not in tensor]:
            yield f"{METADATA_FILE}: network_data_format's {name} lacks {', '.join(missing_keys)}"


def _check_version_pins(root: Path) -> Iterator[str]:
    """Check that the package index has a wheel of each `name==version` for the zoo's Python."""
    pins = list_pins(_read_json(root / METADATA_FILE))
    if inexact_pins := [pin for pin in pins if not re.fullmatch(r"\w[\w.-]*==\d[\w.]*", pin)]:
        yield f"{METADATA_FILE}: not one exact version: {', '.join(inexact_pins)}"
        return
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-deps", "--disable-pip-version-check", *pins]
    command += ["--ignore-installed", "--only-binary=:all:", f"--python-version={ZOO_PYTHON_VERSION}"]
    if (process := subprocess.run(command, capture_output=True, text=True)).returncode:
        cause = process.stderr.strip().splitlines()[-1]
        yield f"{METADATA_FILE}: pip cannot install the pins on Python {ZOO_PYTHON_VERSION} ({cause})"


def _check_required_ids(root: Path) -> Iterator[str]:
    for name, properties in PROPERTIES_BY_CONFIG.items():
        config = ConfigParser(_read_json(root / name))
        for config_id in ["output_dir", *(spec["id"] for spec in properties.values() if spec["required"])]:
            if config_id not in config:
                yield f"{name} lacks {config_id}"


def _check_overlays(root: Path) -> Iterator[str]:
    for name in OVERLAY_FILES:
        try:
            merged_config = ConfigParser(ConfigParser.load_config_files([root / "configs/train.json", root / name]))
        except (LookupError, ValueError) as error:
            yield f"{name} cannot be merged into train.json ({error})"
            continue
        for config_id in ReferenceResolver.find_refs_in_config(merged_config.get(), ""):
            if config_id not in merged_config:
                yield f"{name} on train.json refers to {config_id}, which neither defines"


def _check_weights(root: Path) -> Iterator[str]:
    try:
        state_dict = torch.load(root / WEIGHTS_FILE, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        state_dict = None
    if not isinstance(state_dict, dict) or not all(map(torch.is_tensor, state_dict.values())):
        yield f"{WEIGHTS_FILE} is not a bare state dict"


def _check_large_files(root: Path) -> Iterator[str]:
    """Reject every entry: the zoo would download it, but all of this bundle's files are in the archive."""
    for path in root.glob("large_files.*"):
        for entry in ConfigParser.load_config_file(path)["large_files"]:
            yield f"{path.name} would make the zoo download {entry.get('url')}, which is not verified"
