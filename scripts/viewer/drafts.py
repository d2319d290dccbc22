"""Validation of the structure of a draft, which `editor` describes. The planner's readers validate its values."""

import json
import math
import zlib
from typing import Any

import numpy as np

from ..errors import InputError
from ..planning.targets.lesion import Lesion
from ..planning.targets.target import MAX_EXTENT_MM

JSON_TYPE_NAMES: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}
MAX_LESION_VOXELS = 10**9


class MalformedRequestError(InputError):
    """The body of a request does not have the structure of a draft."""


def parse_draft(body: bytes) -> dict[str, Any]:
    """Return the draft in a request's JSON `body`, or raise `MalformedRequestError`, which names the field."""
    try:
        draft = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise MalformedRequestError("request: the body is not JSON") from error
    _check_fields("request", draft, revision=str, targets=list, labels=dict, instruments=dict)
    for index, target in enumerate(draft["targets"]):
        path = f"request.targets[{index}]"
        _check_fields(path, target, name=str, point_mm=list, notes=list)
        for key, item_type in (("notes", str), ("waypoints_mm", list)):
            _check_type(f"{path}.{key}", items := target.get(key, []), list)
            for item_index, item in enumerate(items):
                _check_type(f"{path}.{key}[{item_index}]", item, item_type)
        if "lesion" not in target or (target["lesion"] is not None and not _is_lesion(target["lesion"])):
            raise MalformedRequestError(f"{path}.lesion: must be null, or a lesion as the server sent it")
    return draft


def _check_fields(path: str, value: Any, **types: type) -> None:
    _check_type(path, value, dict)
    for key, expected_type in types.items():
        _check_type(f"{path}.{key}", value.get(key), expected_type)


def _check_type(path: str, value: object, expected_type: type) -> None:
    if not isinstance(value, expected_type):
        raise MalformedRequestError(f"{path}: must be {JSON_TYPE_NAMES[expected_type]}")


def _is_lesion(data: Any) -> bool:
    try:
        lesion = Lesion.from_dict(data)
        return (
            0 < lesion.radius_mm <= MAX_EXTENT_MM
            and [type(size) for size in lesion.shape] == [int] * 3
            and math.prod(lesion.shape) <= MAX_LESION_VOXELS
            and lesion.affine[12:] == (0, 0, 0, 1)
            and bool(np.isfinite(lesion.compute_distances_mm(lesion.boundary_points_mm[[0]])).all())
        )
    except (LookupError, TypeError, ValueError, OverflowError, zlib.error):
        return False
