"""The versions that the model zoo installs. `python -m release.pins` prints them as a requirements file.

This module runs on the zoo's Python before any package is installed, so it imports only the standard library.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ZOO_PYTHON_VERSION = "3.11"
METADATA_FILE = "configs/metadata.json"
FRAMEWORKS = {"monai": "monai_version", "torch": "pytorch_version", "numpy": "numpy_version"}


def list_pins(metadata: Mapping[str, Any]) -> list[str]:
    """Return `name==version` for each framework and required package in a bundle's `metadata`."""
    versions = {name: metadata[key] for name, key in FRAMEWORKS.items() if key in metadata}
    versions |= metadata.get("required_packages_version", {})
    return [f"{name}=={version}" for name, version in versions.items()]


if __name__ == "__main__":
    print(*list_pins(json.loads((Path(__file__).parent.parent / METADATA_FILE).read_bytes())), sep="\n")
