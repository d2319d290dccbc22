"""Running a parsed command as the bundle runner would, under this package's import name."""

import logging
import re
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.bundle.utils import merge_kv

from ..context import RunContext
from ..errors import InputError, exit_on_expected_error, find_expected_error
from ..migrations import migrate_config
from ..utils.config import get_config_path, relocate_targets
from ..workflows.overrides import check_overrides
from .arguments import Request

CONFIG_SYNTAX = re.compile("[@$%#]")


def run_request(request: Request, *, owns_process: bool) -> None:
    """Build and run the workflow that `request` describes. Raises `SystemExit` for invalid input."""
    logging.getLogger(ConfigWorkflow.__module__).setLevel(logging.WARNING)
    workflow = ConfigWorkflow(str(get_config_path(request.configs[0])))
    parser = workflow.parser
    with exit_on_expected_error():
        parser.read_config(_build_config(request))
        try:
            parser.resolve_macro_and_relative_ids()
            overlays = (ConfigParser.load_config_file(_find_overlay(name)) for name in request.overlays)
            given_ids = set(request.options).union(request.overrides, *overlays)
            parser["context"] = RunContext.from_parser(parser, given_ids=given_ids, owns_process=owns_process)
            workflow.initialize()
            workflow.run()
        except Exception as error:
            was_built = "workflow" in parser.ref_resolver.resolved_content
            if was_built or find_expected_error(error) or not (request.overlays or request.overrides):
                raise
            raise InputError(
                f"the config cannot be built with this --overlay, --set or --loss: {_summarize_error(error)}"
            ) from error
        workflow.finalize()


def _build_config(request: Request) -> dict[str, Any]:
    declared_config = ConfigParser({})
    for path in [*map(get_config_path, request.configs), *map(_find_overlay, request.overlays)]:
        try:
            for id, value in ConfigParser.load_config_file(path).items():
                merge_kv(declared_config, id, value)
        except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
            raise InputError(f"{path}: is not an overlay for this command ({_summarize_error(error)})") from error
    parser = ConfigParser(migrate_config(declared_config.get()))
    parser.update({id: _escape_config_syntax(value) for id, value in request.options.items()})
    for id, value in request.overrides.items():
        try:
            parser[id] = value
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"--set {id}: the config has no such block") from error
    parser = ConfigParser(relocate_targets(migrate_config(parser.get())))
    check_overrides(list(request.overrides), parser, declared_config, flag_prefix="--set ")
    return parser.get()


def _find_overlay(name: str) -> Path:
    bundled_path = get_config_path(name.removesuffix(".json"))
    if Path(name).is_file():
        return Path(name)
    if Path(name).name == name and bundled_path.is_file():
        return bundled_path
    raise InputError(
        f"--overlay {name}: no such file, and no bundled config with that name in {get_config_path('dense').parent}"
    )


def _escape_config_syntax(value: Any) -> Any:
    """Turn text that the parser would evaluate or rewrite into a string literal, with those characters escaped."""
    if isinstance(value, list):
        return list(map(_escape_config_syntax, value))
    if isinstance(value, str) and CONFIG_SYNTAX.search(value):
        return "$" + CONFIG_SYNTAX.sub(lambda match: f"\\x{ord(match[0]):02x}", repr(value))
    return value


def _summarize_error(error: BaseException) -> str:
    """Return the first line of the innermost exception, or of MONAI's message about an undefined reference."""
    while error.__cause__ and "referring item" not in str(error):
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[0]
