"""Processing long arrays in chunks, whose temporary arrays fit in the CPU's cache and bound the peak memory."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def split_rows(row_count: int, chunk_size: int) -> list[slice]:
    """Return consecutive slices of `chunk_size` rows that cover `row_count` rows."""
    return [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]


def process_halves(function: Callable[[slice], T], row_count: int) -> tuple[T, T]:
    """Return `function` of each half of `row_count` rows, computed concurrently. It must mostly release the GIL."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function, slice(row_count // 2, row_count))
        return function(slice(0, row_count // 2)), future.result()


def map_chunks(function: Callable[[slice], T], row_count: int, chunk_size: int) -> list[T]:
    """Return `function` of each slice of `split_rows`, computed as `process_halves` does."""
    chunks = split_rows(row_count, chunk_size)
    first, second = process_halves(lambda indices: list(map(function, chunks[indices])), len(chunks))
    return first + second
