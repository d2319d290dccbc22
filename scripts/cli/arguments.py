"""The command's flags. Each sets the config id of the same name; the configs provide defaults and validation."""

import argparse
import ast
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__, bundle_root
from ..constants import OUTPUT_FILES

FLAG_PATTERN, NEGATIVE_NUMBER_PATTERN = re.compile(r"--[\w-]+|-o"), re.compile(r"-\.?\d")


@dataclass(frozen=True)
class Request:
    """A parsed command line."""

    configs: list[str]  # names of the bundle's configs
    overlays: list[str]  # names of bundled configs, or paths
    options: dict[str, Any]  # literal values, which are never evaluated
    overrides: dict[str, Any]  # values in config syntax


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see {self.prog} --help\n")


def _parse_number(text: str) -> float:
    """Return an int for an integer literal, as the bundle runner does, so that both record the same settings."""
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return int(value) if text.lstrip("+-").isdigit() else value
    raise argparse.ArgumentTypeError(f"invalid number value: {text!r}")


def _parse_path(text: str) -> str:
    if not text:  # an unset shell variable, which would mean the working directory
        raise argparse.ArgumentTypeError(f"invalid path value: {text!r}")
    return text


def _parse_names(text: str) -> str | list[str]:
    return [name.strip() for name in text.split(",")] if "," in text else text


def _parse_override(text: str) -> tuple[str, Any]:
    id, equals, value = text.partition("=")
    if not id or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not ID=VALUE")
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return id, parse(value)
    return id, value


def _parse_loss(name: str) -> tuple[str, str]:
    return "loss", "@" + name.removeprefix("@")


def _define_flag(metavar: str, help: str, type: Any = str, **settings: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": help, "type": type, **settings}


FLAGS = {
    "targets": _define_flag(
        "TARGETS", "a point such as LPS:12.5,-30,104, a file or a directory; repeatable", action="append"
    ),
    "coordinates": _define_flag("LPS|RAS", "of points that do not state theirs"),
    "scope-mm": _define_flag("MM", "the bronchoscope's outer diameter", _parse_number),
    "catheter-mm": _define_flag("MM", "the outer diameter of a catheter beyond the scope", _parse_number),
    "outputs": _define_flag("A,B", f"any of {', '.join(OUTPUT_FILES)}", _parse_names),
    "ct": _define_flag("SCAN", "the mask's scan, or a directory of scans", _parse_path),
    "port": _define_flag("N", "on 127.0.0.1; by default a free one", int),
    "threshold": _define_flag("P", "0.1 to 0.99; higher gives a shorter, narrower tree", _parse_number),
    "weights": _define_flag("FILE", "a model.pt that training wrote", _parse_path),
    "device": _define_flag("DEVICE", "cpu, cuda or cuda:N; by default a GPU if there is one"),
    "hu-offset": _define_flag("HU", "added to the scan's stored values", _parse_number),
    "series": _define_flag("N", "a DICOM series number; by default the best series that shows the trachea", int),
    "seeds": _define_flag("POINTS", "starting points in airways, such as LPS:0,-20,95; repeatable", action="append"),
    "jobs": _define_flag("N", "cases at a time; by default one per core, within --memory-gb", int),
    "memory-gb": _define_flag(
        "GB", "the budget for concurrent cases; by default most of the free memory", _parse_number
    ),
    "fine-tune": {"help": "start from --weights, by default the shipped ones", "action": "store_true"},
    "resume": {"help": "continue after the last finished epoch in OUT", "action": "store_true"},
    "labelled-dir": _define_flag(
        "LABELLED", "with --overlay semi_supervised, where DATA is the unlabelled scans", _parse_path
    ),
    "epochs": _define_flag("N", "the number of epochs", int),
    "steps-per-epoch": _define_flag("N", "optimizer steps in an epoch", int),
    "batch-size": _define_flag("N", "patches in a step", int),
    "patch-size": _define_flag("N", "voxels along a patch's side", int),
    "learning-rate": _define_flag("RATE", "the peak learning rate", _parse_number),
    "loss": _define_flag(
        "ID",
        "thin_airway_loss, bronchiole_loss, dice_loss or radial_distance_loss",
        _parse_loss,
        action="append",
        dest="overrides",
    ),
    "simulated-share": _define_flag(
        "FRACTION", "of the patches that are simulated; 0 trains on your labels alone", _parse_number
    ),
    "val-share": _define_flag("FRACTION", "of the cases, held out for validation", _parse_number),
    "val-interval": _define_flag("N", "epochs between validations; 0 for none", int),
    "fold": _define_flag("N", "of a datalist, held out", int),
    "seed": _define_flag("N", "of the initial weights and the patches", int),
    "workers": _define_flag("N", "processes that prepare patches", int),
    "overlay": _define_flag("CONFIG", "a file, or a bundled config such as dense; repeatable", action="append"),
    "set": _define_flag(
        "ID=VALUE", "any id, as in inferer::window=96; repeatable", _parse_override, action="append", dest="overrides"
    ),
}
PLANNING_FLAGS = "targets coordinates scope-mm catheter-mm outputs"
TRAINING_FLAGS = (
    "fine-tune resume labelled-dir epochs steps-per-epoch batch-size patch-size learning-rate loss simulated-share "
    "val-share val-interval fold seed workers"
)
# Each command's description, configs, inputs and flags.
COMMANDS = {
    "segment": (
        "chest CT to the airway mask, tree, routes and report",
        ["inference"],
        {
            "dataset_dir": _define_flag(
                "SCAN", "a volume file, a DICOM directory, or a directory of either", _parse_path
            )
        },
        f"{PLANNING_FLAGS} threshold weights device hu-offset series seeds jobs memory-gb",
    ),
    "roadmap": (
        "any tool's airway mask to the tree, routes and report",
        ["roadmap"],
        {
            "dataset_dir": _define_flag(
                "MASK", "a mask, a saved result or its tree.json, or a directory of them", _parse_path
            )
        },
        f"{PLANNING_FLAGS} ct hu-offset series jobs memory-gb",
    ),
    "view": (
        "plan routes on saved results in the browser",
        ["roadmap", "view"],
        {"dataset_dir": _define_flag("OUT", "the directory of the results, which saving updates", _parse_path)},
        "ct hu-offset series port",
    ),
    "score": (
        "masks against references, into scores.csv",
        ["score"],
        {
            "prediction": _define_flag("PREDICTION", "a mask, or a directory of masks or results", _parse_path),
            "reference": _define_flag("REFERENCE", "a label, or a directory of labels", _parse_path),
        },
        "",
    ),
    "train": (
        "train or fine-tune the network",
        ["train"],
        {
            "dataset_dir": _define_flag(
                "DATA", "images/ and labels/, or a datalist; else the simulator", _parse_path, nargs="?"
            )
        },
        f"weights {TRAINING_FLAGS} device hu-offset",
    ),
    "evaluate": (
        "score the shipped weights, or yours, on labelled scans",
        ["train", "evaluate"],
        {"dataset_dir": _define_flag("LABELLED", "a directory of scans and labels, or a datalist", _parse_path)},
        "weights threshold fold device hu-offset",
    ),
}


def parse_arguments(arguments: Sequence[str]) -> Request:
    """Return the request, or exit after printing the help, the version or a usage error."""
    parser = _ArgumentParser(
        prog="airway-ct", description="The airway tree of a chest CT. For research; not a medical device."
    )
    parser.add_argument("--version", action="version", version=f"airway-ct {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (description, _, inputs, flag_names) in COMMANDS.items():
        command_parser = subparsers.add_parser(
            name, help=description, description=f"{description[0].upper()}{description[1:]}."
        )
        for id, settings in inputs.items():
            command_parser.add_argument(id, **settings, default=None)
        if name != "view":
            command_parser.add_argument(
                "-o", "--output-dir", **_define_flag("OUT", "the directory for the results", _parse_path)
            )
        for flag in [*flag_names.split(), "overlay", "set"]:
            command_parser.add_argument(f"--{flag}", **FLAGS[flag])
    namespace, unknown_arguments = parser.parse_known_args(_normalize_arguments(arguments))
    options = {id: value for id, value in vars(namespace).items() if value is not None}
    name = options.pop("command")
    if options.pop("fine_tune", False):
        options.setdefault("weights", str(Path(bundle_root(), "models", "model.pt")))
    if unknown_arguments:
        subparsers.choices[name].error(
            f"unexpected {' '.join(unknown_arguments[:3])}{' ...' * (len(unknown_arguments) > 3)}"
        )
    return Request(COMMANDS[name][1], options.pop("overlay", []), options, dict(options.pop("overrides", [])))


def _normalize_arguments(arguments: Sequence[str]) -> list[str]:
    """Accept the runner's `--scope_mm` for `--scope-mm`, and `-12,3,40` as a value rather than a flag."""
    normalized: list[str] = []
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if "--" in normalized:
            normalized.append(argument)
        elif normalized and FLAG_PATTERN.fullmatch(normalized[-1]) and NEGATIVE_NUMBER_PATTERN.match(argument):
            normalized[-1] += f"={argument}"
        else:
            normalized.append(flag.replace("_", "-") + equals + value if FLAG_PATTERN.fullmatch(flag) else argument)
    return normalized
