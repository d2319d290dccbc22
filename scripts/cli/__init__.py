"""The `airway-ct` command, which runs the bundle's configs with conventional flags."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module

from ..utils.process import configure_threads, freeze_imported_objects
from .arguments import Request, parse_arguments

INTERRUPTED_EXIT_CODE = 130  # as shells report Ctrl-C


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with `arguments`, which default to `sys.argv[1:]`."""
    request = parse_arguments(sys.argv[1:] if arguments is None else arguments)
    try:
        if arguments is None:
            _prepare_process(request)
        from .workflow import run_request  # deferred so that --help does not import MONAI, which takes seconds

        run_request(request, owns_process=arguments is None)
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        raise SystemExit(INTERRUPTED_EXIT_CODE) from None


def _prepare_process(request: Request) -> None:
    """Import MONAI without garbage collection, while another thread reads the scan."""
    gc.disable()
    configure_threads()
    if request.configs == ["inference"]:
        from ..io.prefetch import start_prefetch

        start_prefetch(request.options["dataset_dir"], request.options.get("hu_offset", 0))
    import_module("monai")
    freeze_imported_objects()
    gc.enable()
