"""A preprocessing stage that lets a test observe and disturb the process that runs a case."""

import json
import os
import signal
import time
from pathlib import Path

import torch


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class ProbeStage:
    """Records each case's process and thread count in `directory`, and acts on the case's name."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def __call__(self, data):
        name = data["case"]
        print(f"probing {name}")
        torch.ones(2**20).exp()  # uses OpenMP, which the parent may have started
        record = {"process_id": os.getpid(), "thread_count": torch.get_num_threads()}
        (self.directory / f"{name}.probe").write_text(json.dumps(record))
        if name == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if name.startswith("paired"):  # succeeds only if two cases run at once
            wait_until(lambda: len(list(self.directory.glob("paired*.probe"))) == 2)
        if name.startswith("blocked"):
            wait_until((self.directory / "release").exists)
        return data


def get_probe_options(directory):
    """Return the override that runs `ProbeStage` after preprocessing."""
    return {"check_targets": {"_target_": "worker_stages.ProbeStage", "directory": str(directory)}}


def read_probes(directory, field):
    """Return a recorded field by case name."""
    return {path.stem: json.loads(text)[field] for path in directory.glob("*.probe") if (text := path.read_text())}
