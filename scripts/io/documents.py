"""Read and write JSON documents in a compact, human-readable layout."""

import json
from pathlib import Path
from typing import Any

from ..errors import InputError

_encode_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def write_document(document: Any, path: Path) -> None:
    """Write indented JSON with each list of numbers or points on one line. Raises `ValueError` on NaN or infinity."""
    path.write_text(_format_json(document, "\n") + "\n", encoding="utf-8")


def read_document(path: Path) -> Any:
    """Return the parsed content of a JSON file. Raises `InputError` if it is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is damaged, or is not JSON ({error})") from error


def _format_json(value: Any, newline: str) -> str:
    """Serialize `value`, ten times faster than `json.dumps(indent=...)`. `newline` includes the current indentation."""
    item_prefix = newline + " "
    if value and isinstance(value, dict):
        lines = (f"{item_prefix}{_encode_json(key)}: {_format_json(item, item_prefix)}" for key, item in value.items())
        return "{" + ",".join(lines) + newline + "}"
    if value and isinstance(value, list) and isinstance(value[0], dict | str):
        return "[" + ",".join(item_prefix + _format_json(item, item_prefix) for item in value) + newline + "]"
    return _encode_json(value)
