"""Atomic file writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, and rename it to `path` on success. An interrupted write leaves `path` intact."""
    temporary_path = path.with_name(f".{path.name}.partial")
    yield temporary_path
    temporary_path.replace(path)
