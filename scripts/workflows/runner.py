"""The adapter between MONAI's bundle runner and the workflows.

The runner passes a component only its own arguments. The config parser and the command-line arguments are therefore
read from the call stack, here and in no other module.
"""

import argparse
import inspect
import io
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser, ConfigWorkflow, ReferenceResolver, create_workflow, run, run_workflow
from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS, MERGE_KEY
from monai.utils import ensure_tuple

from ..context import RunContext
from ..errors import InputError, exit_on_expected_error
from ..io.prefetch import start_prefetch
from ..migrations import migrate_config
from ..utils.config import relocate_targets, restore_bundle_targets
from ..utils.process import configure_threads, freeze_imported_objects
from .overrides import check_overrides

RUNNER_FLAGS = {
    parameter.name
    for entry_point in (run, create_workflow, ConfigWorkflow)
    for parameter in inspect.signature(entry_point).parameters.values()
    if parameter.kind is not parameter.VAR_KEYWORD
}
CONFIG_SYNTAX_PREFIXES = ("@", "$", "%")


def launch_workflow(path_options: Sequence[str]) -> None:
    """Build the component `workflow` of the running config and call its `run()`.

    Before any component is built, this migrates the names in stored overlays, rejects misspelled overrides, and
    restores the text of path options, which the runner parses as Python literals (`1.10` as 1.1, `scan#2` as `scan`).

    Args:
        path_options: the config ids that hold paths.

    Raises:
        SystemExit: with a one-line message, for invalid input.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path may contain characters that the console cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    if _is_runner_process():
        freeze_imported_objects()
        configure_threads()
    parser, arguments = _find_parser(), _find_runner_arguments()
    with exit_on_expected_error():
        _migrate_in_place(parser, arguments)
        if arguments:
            _check_runner_overrides(parser, arguments)
            _restore_path_options(parser, arguments, path_options)
        if _is_runner_process() and str(parser.get("workflow::_target_")).endswith(".SegmentWorkflow"):
            # The scan is read while the components are imported and built.
            start_prefetch(parser.get_parsed_content("dataset_dir"), parser.get_parsed_content("hu_offset"))
        parser.get_parsed_content("workflow").run()


def create_run_context() -> RunContext:
    """Return the `RunContext` of the config that is building this component."""
    arguments = _find_runner_arguments()
    overlays = map(ConfigParser.load_config_file, ensure_tuple(arguments.get("config_file"))[1:])
    given_ids = set(arguments).union(*overlays)
    return RunContext.from_parser(
        _find_parser(), under_runner=bool(arguments), given_ids=given_ids, owns_process=_is_runner_process()
    )


def _is_runner_process() -> bool:
    return sys.modules["__main__"].__package__ == "monai.bundle"


def _migrate_in_place(parser: ConfigParser, arguments: dict[str, Any]) -> None:
    config = restore_bundle_targets(parser.get())
    if (migrated_config := migrate_config(config)) != config:
        parser.config = relocate_targets(migrated_config)
        # A command-line override takes precedence over an overlay's old name for the same parameter.
        parser.update(
            {
                id: relocate_targets(migrate_config(value))
                for id, value in arguments.items()
                if _is_parameter(parser, id)
            }
        )
        parser.parse()


def _is_parameter(parser: ConfigParser, id: str) -> bool:
    *parent_ids, name = ReferenceResolver.split_id(id)
    return bool(parent_ids) and name != "_target_" and id in parser


def _check_runner_overrides(parser: ConfigParser, arguments: dict[str, Any]) -> None:
    declared_config = ConfigParser(ConfigParser.load_config_files(arguments["config_file"]))
    accepted_flags = {*RUNNER_FLAGS, "initialize", "run", "finalize"}
    accepted_flags.update(arguments[flag] for flag in ("init_id", "run_id", "final_id") if flag in arguments)
    accepted_flags.update(DEFAULT_MLFLOW_SETTINGS["configs"] if arguments.get("tracking") else ())
    overrides = [option.removeprefix(MERGE_KEY) for option in arguments if option not in accepted_flags]
    check_overrides(overrides, parser, declared_config, other_flags=RUNNER_FLAGS)


def _restore_path_options(parser: ConfigParser, arguments: dict[str, Any], path_options: Sequence[str]) -> None:
    """Make the parser resolve each path option to the text on the command line."""
    for option in arguments.keys() & set(path_options):
        value, raw_text = arguments[option], _get_raw_argument(option)
        if value is None and not raw_text:
            continue
        if option == "targets" and (value is None or isinstance(value, list | tuple | bool)):
            continue  # a list of points or paths, which its reader validates
        if value is True and not raw_text:
            raise InputError(f"--{option}: needs a path")
        text = raw_text if raw_text is not None and DefaultParseValue(raw_text) == value else str(value)
        if not text.startswith(CONFIG_SYNTAX_PREFIXES):
            parser.ref_resolver.resolved_content[option] = text


def _get_raw_argument(option: str) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{option}", f"--{option.replace('_', '-')}", dest="text", nargs="?")
    return parser.parse_known_args()[0].text


def _iterate_caller_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _find_parser() -> ConfigParser:
    for frame in _iterate_caller_frames():
        if frame.f_code is ConfigParser.get_parsed_content.__code__:
            return frame.f_locals["self"]
    raise RuntimeError("No ConfigParser is on the call stack: call this as a config's _target_")


def _find_runner_arguments() -> dict[str, Any]:
    """Return the flags and overrides of the enclosing runner call, with its `args_file`; empty if there is none."""
    for frame in _iterate_caller_frames():
        if frame.f_code in (run.__code__, run_workflow.__code__):
            variables = frame.f_locals
            flags = {name: variables[name] for name in RUNNER_FLAGS if variables.get(name) is not None}
            overrides = variables.get("override", variables.get("kwargs"))
            return ConfigParser.load_config_file(variables["args_file"]) | flags | overrides
    return {}
