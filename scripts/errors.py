"""Exceptions whose messages are meant for users, and validation of numeric options.

An expected error is caused by the input or the system (`InputError`, `MissingDependencyError`, `OSError`). Any other
exception is a bug, and keeps its traceback.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path


class InputError(Exception):
    """A scan, checkpoint or option cannot be used. The message is one line that names the cause."""


class FieldOfViewError(InputError):
    """The scan does not show a required region, which another series of its study may show."""


class GridMismatchError(InputError):
    """A mask is not on the voxel grid of its scan, or of the mask that it is compared with."""


class TracheaNotFoundError(FieldOfViewError):
    """The scan does not show the lower trachea and the carina."""


class MissingDependencyError(ImportError):
    """An optional package is not installed. The message is one line with the command that installs it."""


def list_causes(error: BaseException | None) -> list[BaseException]:
    """Return `error` and its `__cause__` chain, outermost first."""
    return [] if error is None else [error, *list_causes(error.__cause__)]


def find_expected_error(error: BaseException | None) -> InputError | MissingDependencyError | OSError | None:
    """Return the expected error in the `__cause__` chain of `error`, which MONAI may have wrapped, or None."""
    causes = list_causes(error)
    return next((cause for cause in causes if isinstance(cause, InputError | MissingDependencyError | OSError)), None)


def get_expected_error_message(error: BaseException | None) -> str | None:
    """Return the message of the expected error that caused `error`, or None if there is none."""
    expected_error = find_expected_error(error)
    return None if expected_error is None else str(expected_error)


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Add `path` to the message of an `OSError`, which names no file when the disk is full."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{path} cannot be written ({error.strerror or error})") from error


@contextmanager
def unwrap_expected_errors() -> Iterator[None]:
    """Raise an expected error itself instead of the `RuntimeError` that MONAI wrapped it in."""
    try:
        yield
    except RuntimeError as error:
        if (expected_error := find_expected_error(error)) is None:
            raise
        raise expected_error from None


@contextmanager
def exit_on_expected_error() -> Iterator[None]:
    """Convert an expected error to `SystemExit` with a one-line message. Use only in a command's entry point."""
    try:
        yield
    except Exception as error:
        if (message := get_expected_error_message(error)) is None:
            raise
        raise SystemExit(f"error: {message}") from None


def check_number(option: str, value: object, low: float, high: float) -> None:
    """Raise `InputError` naming `option` unless `value` is a number from `low` to `high`."""
    # A flag without a value is parsed as True, which would be accepted as 1.
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise InputError(f"{option}: must be a number from {low} to {high}, not {value!r}")


def check_threshold(value: object) -> None:
    """Raise `InputError` unless `value` is a valid probability threshold."""
    check_number("threshold", value, 0.1, 0.99)


def check_hu_offset(value: object) -> None:
    """Raise `InputError` unless `value` is a valid offset in Hounsfield units."""
    check_number("hu_offset", value, -65535, 65535)
