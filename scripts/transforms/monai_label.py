"""The first and last steps of a MONAI Label request, which runs the transforms without a workflow."""

from collections.abc import Hashable, Mapping
from typing import Any

from monai.transforms import Transform

from ..errors import check_threshold


class CheckRequestd(Transform):
    """Rejects a request's invalid `threshold` before its scan is read.

    An error from a constructor would reach the client as MONAI's generic "Failed to instantiate" message.
    """

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def __call__(self, data: Mapping[Hashable, Any]) -> Mapping[Hashable, Any]:
        """Return `data` unchanged, or raise `InputError`."""
        check_threshold(self.threshold)
        return data


class BuildResponsed(Transform):
    """Sets "result", which the server sends to its client, to the record that a command would save with the mask."""

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Return a copy of `data` with "result"."""
        return {**data, "result": data["findings"].to_record(data["case"], data["notes"])}
