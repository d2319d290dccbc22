"""Store bridged gaps in a mask's NIfTI header, so that a copy of the mask still distinguishes them from open lumen."""

import json
from collections.abc import Sequence
from typing import TypedDict

COMMENT_PREFIX = b"airway-ct bridged_gaps "


class BridgedGap(TypedDict):
    """An airway section that is in the mask but may not be open airway."""

    length_mm: float
    threshold: float
    points: list[list[float]]  # LPS mm, from the tree outwards


def encode_gap_comments(gaps: Sequence[BridgedGap]) -> list[bytes]:
    """Return the `comments` for `save_nifti`: one JSON comment, or an empty list if `gaps` is empty."""
    return [COMMENT_PREFIX + json.dumps(gaps).encode()] if gaps else []


def read_gap_comments(header: object) -> list[BridgedGap]:
    """Return the gaps stored in a NIfTI header, or an empty list if it has none or is not a NIfTI header."""
    for extension in getattr(header, "extensions", ()):
        if extension.content.startswith(COMMENT_PREFIX):
            return json.loads(extension.content.removeprefix(COMMENT_PREFIX))
    return []
