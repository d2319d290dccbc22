"""`split.json`, which records the scans that weights were trained on so that evaluation can flag them."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ..io.oriented_scan import OrientedScan
from ..utils.files import atomic_write
from .datalists import Case

SPLIT_FILE = "split.json"


def hash_voxels(scan: OrientedScan) -> str:
    """Return a digest of `scan` that is independent of its file name, format and stored axis order."""
    return hashlib.sha256(scan.hu[::3, ::3, ::3].tobytes()).hexdigest()[:20]


def read_history(weights: str | None) -> dict[str, Any]:
    """Return the `split.json` next to `weights`, or an empty record if there is none.

    "training" lists the last run's cases. "trained_on" has the `hash_voxels` digests of all runs so far.
    """
    path = Path(str(weights)).with_name(SPLIT_FILE)
    record = json.loads(path.read_bytes()) if weights is not None and path.is_file() else {}
    return record if "trained_on" in record else {"training": [], "trained_on": []}


def write_history(directory: Path, training: list[Case], validation: list[Case], trained_on: set[str]) -> None:
    """Write `split.json`, which is also a valid datalist, into `directory`."""
    record = {"training": training, "validation": validation, "trained_on": sorted(trained_on)}
    with atomic_write(directory / SPLIT_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(record, indent=1, default=str) + "\n", encoding="utf-8")
