"""`overlay.json`: the config that inference needs for weights trained with a non-default network or windows."""

import json
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from monai.bundle import ConfigParser, ReferenceResolver

from ..context import RunContext
from ..networks.weights import OVERLAY_FILE
from ..utils.config import get_config_path
from ..utils.distributed import get_rank

OVERLAY_IDS = ("network_def", "window_sampler", "inferer::window", "inferer::overlap", "inferer::max_air_hu")


def compute_inference_overlay(context: RunContext) -> dict[str, Any]:
    """Return the `OVERLAY_IDS` whose values differ from `inference.json`, and the changed ids that they refer to."""
    running_config = ConfigParser(context.config)
    default_config = ConfigParser(ConfigParser.load_config_file(get_config_path("inference")))
    changes, pending_ids = {}, list(OVERLAY_IDS)
    while pending_ids:
        if (
            (id := pending_ids.pop(0)) not in changes
            and id in running_config
            and running_config[id] != default_config.get(id)
        ):
            changes[id] = running_config[id]
            pending_ids += ReferenceResolver.find_refs_in_config(running_config[id], id)
    return {id: value for id, value in changes.items() if id in OVERLAY_IDS or "::" not in id}


class OverlayWriter:
    """Writes `overlay` to `overlay.json` in `output_dir` when training starts, or deletes it if `overlay` is empty."""

    def __init__(self, output_dir: str, overlay: dict[str, Any]) -> None:
        self.path, self.overlay = Path(str(output_dir), OVERLAY_FILE), overlay

    def attach(self, trainer: Engine) -> None:
        """Register with `trainer`."""
        trainer.add_event_handler(Events.STARTED, self._write_overlay)

    def _write_overlay(self) -> None:
        if get_rank() == 0:
            self.path.unlink(missing_ok=True)
            if self.overlay:
                self.path.write_text(json.dumps(self.overlay, indent=4, default=str) + "\n", encoding="utf-8")


def format_inference_options(weights_path: Path, context: RunContext) -> str:
    """Return the shell-quoted options that make inference use `weights_path` and its overlay."""
    options, overlay_path = ["--weights", str(weights_path)], weights_path.with_name(OVERLAY_FILE)
    if overlay_path.exists() and context.under_runner:
        config_files = [str(get_config_path("inference")), str(overlay_path)]
        options += ["--config_file", json.dumps(config_files, ensure_ascii=False)]
    elif overlay_path.exists():
        options += ["--overlay", str(overlay_path)]
    return subprocess.list2cmdline(options) if os.name == "nt" else shlex.join(options)
