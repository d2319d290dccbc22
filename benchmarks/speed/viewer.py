"""Measures the requests that the viewer's page sends to `airway-ct view`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .inputs import NODULE_LPS_MM, Inputs
from .processes import call_in_subprocess
from .rows import Row
from .server import time_request

SECOND_TARGET_LPS_MM = (95, 20, -150)  # in the left lung of `RESAMPLED_CASE`


def measure_viewer(inputs: Inputs) -> Iterator[Row]:
    """Measure opening a result, planning to the nodule and then to a second target as well, and saving."""
    for size, scan in inputs.scans.items():
        seconds = call_in_subprocess(_time_requests, inputs.copy_result(scan).parent)
        yield from (Row(f"Viewer: {action}, {size}", value) for action, value in seconds.items())


def _time_requests(output_directory: Path) -> dict[str, float]:
    from ..viewer import start_server

    def send_request(action: str, path: str, draft: object = None) -> Any:
        seconds[action], body = time_request(url + path, json.dumps(draft) if draft else None, "application/json")
        return body

    seconds: dict[str, float] = {}
    with start_server(output_directory) as url:
        case_path = f"cases/{json.loads(time_request(f'{url}cases')[1])[0][0]}"
        case = json.loads(send_request("opening the case", case_path))
        send_request("downloading the CT", f"{case_path}/scans/{case['scan_id']}")
        draft = {"revision": case["revision"], "instruments": case["instruments"], "labels": {}, "targets": []}
        for name, point_mm in {"a nodule": NODULE_LPS_MM, "a second target": SECOND_TARGET_LPS_MM}.items():
            draft["targets"].append({"name": name, "point_mm": point_mm, "lesion": None, "notes": []})
            send_request(f"planning to {name}", f"{case_path}/plan", draft)
        send_request("saving", f"{case_path}/save", draft)
    return seconds
