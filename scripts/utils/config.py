"""Access to the bundle's configs, independent of this package's location and import name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import bundle_root

BUNDLE_PREFIX = "scripts."
IMPORT_PREFIX = __name__.rsplit(".", 2)[0] + "."  # "airway_ct." after installation with pip


def get_config_path(name: str) -> Path:
    """Return the path of `configs/<name>.json`."""
    return Path(bundle_root(), "configs", f"{name}.json")


def map_components(config: Any, function: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Return a copy of `config` with `function` applied to each dict that has a `_target_` string, innermost first."""
    if isinstance(config, list):
        return [map_components(value, function) for value in config]
    if not isinstance(config, dict):
        return config
    mapped_config = {key: map_components(value, function) for key, value in config.items()}
    return function(mapped_config) if isinstance(mapped_config.get("_target_"), str) else mapped_config


def relocate_targets(config: Any) -> Any:
    """Return a copy of `config` whose `_target_` paths use this package's import name instead of `scripts`."""
    return _replace_target_prefix(config, BUNDLE_PREFIX, IMPORT_PREFIX)


def restore_bundle_targets(config: Any) -> Any:
    """Invert `relocate_targets`. Configs are stored and compared in this form, which is valid under either name."""
    return _replace_target_prefix(config, IMPORT_PREFIX, BUNDLE_PREFIX)


def _replace_target_prefix(config: Any, old_prefix: str, new_prefix: str) -> Any:
    def replace_prefix(component: dict[str, Any]) -> dict[str, Any]:
        target = component["_target_"]
        return (
            component | {"_target_": new_prefix + target.removeprefix(old_prefix)}
            if target.startswith(old_prefix)
            else component
        )

    return map_components(config, replace_prefix)
