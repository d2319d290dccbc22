"""The description of a run that components receive as an argument."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from monai.bundle import ConfigParser

from .utils.config import restore_bundle_targets


@dataclass(frozen=True)
class RunContext:
    """How the current run was configured and started.

    Attributes:
        config: the merged config with overlays and overrides applied, and with references and expressions unresolved.
            Its `_target_` paths start with `scripts.` under any import name.
        under_runner: whether MONAI's bundle runner started the run. If so, hints use the runner's flag syntax.
        given_ids: the config ids that the run's flags and overlays set, even if to the default value.
        owns_process: whether the process is `airway-ct` or `python -m monai.bundle`, rather than a host program.
    """

    config: dict[str, Any] = field(repr=False)
    under_runner: bool = False
    given_ids: frozenset[str] = frozenset()
    owns_process: bool = False

    @classmethod
    def from_parser(
        cls,
        parser: ConfigParser,
        *,
        under_runner: bool = False,
        given_ids: Iterable[str] = (),
        owns_process: bool = False,
    ) -> "RunContext":
        """Return the context of the config in `parser`, whose macros must have been expanded."""
        config = {id: value for id, value in parser.get().items() if id != ConfigParser.meta_key}
        return cls(restore_bundle_targets(config), under_runner, frozenset(given_ids), owns_process)

    def format_overlay_hint(self, overlay: object) -> str:
        """Return an instruction to add the config file `overlay` to the command."""
        return f"add {overlay} to --config_file" if self.under_runner else f"add --overlay {overlay}"
