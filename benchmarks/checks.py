"""Shared code of the accuracy benchmarks: argument parsing, running inference and reporting missed targets."""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from scripts.inferers.tree_following import PRECISIONS

CONFIG_DIRECTORY = Path(__file__).resolve().parent.parent / "configs"


class Check(NamedTuple):
    """The outcome of one target.

    Attributes:
        target: description of the target.
        is_met: whether the target is met.
        value: the measured value, for targets that are a lower bound on one number.
    """

    target: str
    is_met: bool
    value: float | None = None


def check_minimum(target: str, value: float, minimum: float) -> Check:
    """Return the `Check` of `value >= minimum`."""
    return Check(target, value >= minimum, value)


def exit_if_missed(checks: Sequence[Check]) -> None:
    """Raise `SystemExit` with a list of the missed targets, if there are any."""
    if missed_targets := [check.target for check in checks if not check.is_met]:
        raise SystemExit("missed: " + "\nmissed: ".join(missed_targets))


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    """Print the first two rows of a Markdown table."""
    print_row(*titles)
    print("|---" * len(titles) + "|")


def read_branch_names(case_directory: Path) -> set[str]:
    """Return the anatomical names in a result's `tree.json`."""
    branches = json.loads((case_directory / "tree.json").read_text())["branches"]
    return {branch["name"] for branch in branches if branch["name"]}


def run_inference(input_path: Path, output_directory: Path, *options: str, overlays: Sequence[str] = ()) -> None:
    """Run `inference.json` with the named `overlays` in a subprocess, after deleting `output_directory`.

    Raises:
        SystemExit: if the command fails.
    """
    shutil.rmtree(output_directory, ignore_errors=True)  # inference would reuse existing results
    config_files = str([str(CONFIG_DIRECTORY / f"{name}.json") for name in ("inference", *overlays)])
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", config_files]
    command += ["--dataset_dir", str(input_path), "--output_dir", str(output_directory), *options]
    process = subprocess.run(command, capture_output=True)
    if process.returncode:
        raise SystemExit(f"inference failed on {input_path}:\n{process.stderr.decode()[-2000:]}")


def build_parser(
    description: str | None, parts: Mapping[str, Callable], *directory_names: str
) -> argparse.ArgumentParser:
    """Build a benchmark's argument parser, with one positional argument for each of `directory_names`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in directory_names:
        parser.add_argument("directories", action="append", type=Path, metavar=name.upper())
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--weights", help="default: the weights that inference.json names")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: the precision that inference.json sets")
    return parser


def run_parts(parts: Mapping[str, Callable[..., Iterator[Check]]], arguments: argparse.Namespace) -> None:
    """Call each selected part with the directories and the list of inference options.

    Raises:
        SystemExit: if any target is missed.
    """
    overrides = {"--inferer::precision": arguments.precision, "--weights": arguments.weights}
    options = [token for flag, value in overrides.items() if value for token in (flag, value)]
    checks = [check for name in arguments.parts for check in parts[name](*arguments.directories, options)]
    exit_if_missed(checks)
    print(f"All {len(checks)} targets are met.")
