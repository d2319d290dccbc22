"""Validation of boolean, integer and positive options. Each function raises `InputError` naming the option."""

import math
from numbers import Integral, Real

from ..errors import InputError


def check_boolean(option: str, value: object) -> None:
    """Require a `bool`. The bundle runner parses `false` as a string, which would be truthy."""
    if not isinstance(value, bool):
        raise InputError(f"{option}: must be True or False, not {value!r}")


def check_integer(option: str, value: object, minimum: int) -> None:
    """Require an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{option}: must be an integer of at least {minimum}, not {value!r}")


def check_positive(option: str, value: object) -> None:
    """Require a finite number above 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{option}: must be a number above 0, not {value!r}")
