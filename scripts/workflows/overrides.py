"""Detection of misspelled config overrides, which MONAI would ignore or fail on with a traceback."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from pydoc import locate

from monai.bundle import ConfigComponent, ConfigParser, ReferenceResolver
from monai.bundle.utils import ID_SEP_KEY

from ..errors import InputError
from ..migrations import PARAMETERS
from ..utils.config import restore_bundle_targets


def check_overrides(
    overrides: Sequence[str],
    parser: ConfigParser,
    declared: ConfigParser,
    *,
    flag_prefix: str = "--",
    other_flags: Collection[str] = (),
) -> None:
    """Raise `InputError` for an override that is neither declared, referenced nor a parameter of its component.

    Args:
        overrides: the overridden config ids.
        parser: the config with the overrides applied.
        declared: the config as its files declare it.
        flag_prefix: precedes an id in the error message.
        other_flags: further names to suggest for a top-level id.
    """
    referenced_ids = {
        id for text in _iterate_strings(parser.get()) for id in ReferenceResolver.match_refs_pattern(text)
    }
    for override in map(ReferenceResolver.normalize_id, overrides):
        parent_id, _, name = override.rpartition(ID_SEP_KEY)
        block = parser.get(parent_id)
        if override in referenced_ids or not isinstance(block, dict):
            continue
        if new_name := PARAMETERS.get(str(restore_bundle_targets(block).get("_target_")), {}).get(name):
            raise InputError(f"{flag_prefix}{override}: was renamed to {override.removesuffix(name)}{new_name}")
        names, accepts_others = _list_accepted_names(block, declared.get(parent_id), parser)
        candidates = names.union(() if parent_id else other_flags)
        matches = get_close_matches(name.lower(), candidates, 1, 0.8 if accepts_others else 0.5)
        if name not in names and (matches or not accepts_others):
            hint = f"; did you mean {flag_prefix}{override.removesuffix(name)}{matches[0]}?" if matches else ""
            raise InputError(f"{flag_prefix}{override}: no such option{hint}")


def _list_accepted_names(block: dict, declared: object, parser: ConfigParser) -> tuple[set[str], bool]:
    """Return the keys that a config block is known to accept, and whether it may accept others, as with `**kwargs`."""
    names = set(declared) if isinstance(declared, dict) else set()
    if not ConfigComponent.is_instantiable(block):
        return names, not names
    name = ConfigComponent(block, locator=parser.locator).resolve_module_name()
    target = locate(name) if isinstance(name, str) else name
    if not callable(target):
        return names, True
    parameters = inspect.signature(target).parameters.values()
    names |= {parameter.name for parameter in parameters} | ConfigComponent.non_arg_keys
    return names, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _iterate_strings(config: object) -> Iterator[str]:
    if isinstance(config, str):
        yield config
    elif isinstance(config, dict | list):
        for value in config.values() if isinstance(config, dict) else config:
            yield from _iterate_strings(value)
