"""Checks of plain arguments, made where they are given so that the error points there."""

import math
import numbers
from typing import Any

from numflow.errors import InvalidArgumentError

INT64_MAX = 2**63 - 1


def integer(what: str, value: Any, low: int = 0, high: int = INT64_MAX) -> int:
    """Checks and returns an int from `low` to `high`, both included. `what` names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidArgumentError(f"{what} must be an integer, not {value!r}.")
    number = int(value)
    if not low <= number <= high:
        bound = f"at least {low}" if number < low else f"at most {high}"
        raise InvalidArgumentError(f"{what} must be {bound}, not {number}.")
    return number


def real(what: str, value: Any, low: float = 0.0, below: float = math.inf) -> float:
    """Checks and returns a float that is at least `low` and less than `below`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidArgumentError(f"{what} must be a number, not {value!r}.")
    if not low <= float(value) < below:
        bound = "finite" if below == math.inf else f"below {below:g}"
        raise InvalidArgumentError(f"{what} must be at least {low:g} and {bound}, not {value}.")
    return float(value)


def optional_seed(value: Any) -> int | None:
    """Checks a seed of up to 64 bits, or `None`, and returns the int64 with the same bits."""
    if value is None:
        return None
    seed = integer("seed", value, -(2**63), 2**64 - 1)
    return seed - 2**64 if seed > INT64_MAX else seed


def optional_name(value: Any) -> str | None:
    """Checks and returns a non-empty string, or `None`."""
    if value is not None and not (isinstance(value, str) and value):
        raise InvalidArgumentError(f"A name must be a non-empty string, not {value!r}.")
    return value
