"""Settings of a command's process. Call these only from an entry point, because they affect a host program."""

import atexit
import ctypes
import gc
import sys

M_ARENA_MAX = -8  # from glibc's malloc.h
SWITCH_INTERVAL_S = 2e-4


def freeze_imported_objects() -> None:
    """Exclude the existing objects from garbage collection, and skip the final collection and the C++ destructors.

    A collection traverses every object of PyTorch and MONAI. A host program may rely on one to close its own files.
    The destructors deregister each of PyTorch's operators, after Python has finalized and flushed its files.
    """
    gc.freeze()
    atexit.register(_skip_final_collection)
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)  # runs before all earlier handlers, and receives the exit status


def configure_threads() -> None:
    """Reduce the time and the memory that threads cost.

    After each array operation, a thread waits for the GIL for up to the switch interval, which defaults to 5 ms.
    With one arena, all new threads reuse the memory that any has freed. glibc otherwise retains it for each thread.
    """
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def _skip_final_collection() -> None:
    # PyTorch's optimizers import Triton, whose nanobind extension prints a leak report unless its objects are freed.
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()
