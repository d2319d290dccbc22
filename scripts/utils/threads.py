"""PyTorch's thread count for the calling thread only."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch


def set_local_thread_count(thread_count: int, default_count: int) -> None:
    """Set the calling thread's `thread_count`, and leave the application's new threads with `default_count`."""
    # A thread's first PyTorch call adopts the count that any thread set last. Make that call, set this thread's count,
    # then restore the default from a temporary thread.
    torch.get_num_threads()
    torch.set_num_threads(thread_count)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(torch.set_num_threads, default_count)


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Run small tensor operations on the calling thread. In parallel, each would wait for the busiest core."""
    thread_count = torch.get_num_threads()
    set_local_thread_count(1, thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
