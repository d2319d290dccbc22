"""The code, weights and settings that produced a result. A rerun keeps a result only if all of them are unchanged."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import __version__
from ..context import RunContext
from ..io.digest import hash_file
from ..networks.calibration import CALIBRATION_PATH
from ..planning import INSTRUMENT_IDS, Target

# These ids give locations, or are covered by the digests of the scan and the weights. Every other id is a setting.
LOCATION_IDS = ("bundle_root", "dataset_dir", "series", "output_dir", "weights", "ct", "targets", "coordinates")
RESOURCE_IDS = ("jobs", "memory_gb")  # these do not affect a result
PLANNING_IDS = (*INSTRUMENT_IDS, "planner")  # changing these ids invalidates only the routes


def build_provenance(context: RunContext, weights: Path | None, **resolved: object) -> dict[str, Any]:
    """Return the record's `version`, `code_sha256`, `weights_sha256` and `settings`.

    `resolved` gives the values of settings that the config states as a reference or an expression.
    """
    settings = {
        id: value for id, value in context.config.items() if id not in LOCATION_IDS + RESOURCE_IDS + PLANNING_IDS
    }
    if isinstance(dataset := settings.get("dataset"), dict):  # a host application lists its scans there
        settings["dataset"] = dataset | {"data": []}
    return {
        "version": __version__,
        "code_sha256": _hash_source_code(),
        "weights_sha256": weights and hash_file(weights),
        "settings": _to_json_values(settings | resolved),
    }


def build_planning_provenance(
    context: RunContext, targets: Sequence[Target], planner_options: Mapping[str, float]
) -> dict[str, Any] | None:
    """Return the record's `planned_with`: all that the routes depend on besides the tree. None without targets.

    `planner_options` are the parameters of the planner that do not come from the config.
    """
    if not targets:
        return None
    settings = {id: value for id, value in context.config.items() if id in PLANNING_IDS}
    for name, value in planner_options.items():
        settings |= {name: value} if name in PLANNING_IDS else {"planner": settings.get("planner", {}) | {name: value}}
    return _to_json_values({"targets": [target.to_dict() for target in targets], "settings": settings})


def _to_json_values(values: dict[str, Any]) -> dict[str, Any]:
    """Round-trip `values` through JSON, so that they compare equal to the values of a stored record."""
    return json.loads(json.dumps(values, default=repr))


def _hash_source_code() -> str:
    """Return a SHA-256 of the package's code and int8 calibration, which can change while `__version__` does not."""
    files = [*Path(__file__).parent.parent.rglob("*.py"), CALIBRATION_PATH]
    return hashlib.sha256("".join(sorted(map(hash_file, files))).encode()).hexdigest()
