"""The functions that run in the worker process, which alone initializes CUDA."""

import faulthandler
import os
import sys
import traceback
from collections.abc import Callable, Iterator

import torch

from scripts.utils.distributed import get_local_device

from .inputs import Inputs, Outcome

TIMEOUT_SECONDS = 180
Check = Callable[[Inputs], Iterator[Outcome]]


def get_gpu_name() -> str | None:
    """Return the name of the GPU that the bundle would use, or None if it would use the CPU."""
    return None if (device := get_local_device()) == "cpu" else torch.cuda.get_device_name(device)


def run_check(check: Check, inputs: Inputs) -> tuple[list[Outcome], str | None]:
    """Run `check` with its output in `inputs.log_path`. After `TIMEOUT_SECONDS`, the process logs its stacks and exits.

    Returns:
        The outcomes so far, and the first line of the innermost exception if `check` raised one.
    """
    with inputs.log_path.open("w") as log_file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_file.fileno(), stream.fileno())
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    outcomes: list[Outcome] = []
    try:
        outcomes += check(inputs)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        cause: BaseException = error
        while cause.__cause__:  # MONAI wraps an exception once for each enclosing component
            cause = cause.__cause__
        return outcomes, f"{type(cause).__name__}: {cause}".splitlines()[0]
    finally:
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        torch.cuda.empty_cache()
    return outcomes, None
