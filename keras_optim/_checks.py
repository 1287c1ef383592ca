"""Argument checks. Each returns the value in the form that is stored."""

import contextlib
import dataclasses
import math
import numbers
import re
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any
from typing import TypeAlias

import keras
import numpy as np

Check: TypeAlias = Callable[[str, Any], Any]

_REGEX_SIGNS = re.compile(r"[\^$+()|\\{}]|\.[*?]")


class InvalidArgument(ValueError):
    """`allowed` describes all that the argument takes."""

    allowed = ""


def invalid(name: str, allowed: str, value: Any) -> ValueError:
    """Returns the error for an argument that is not what is `allowed`."""
    error = InvalidArgument(
        f"Argument `{name}` must be {allowed}. Received: {name}={value!r}"
    )
    error.allowed = allowed
    return error


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_integer(value: Any) -> bool:
    return is_number(value) and isinstance(value, numbers.Integral)


@dataclasses.dataclass(frozen=True)
class Range:
    """Accepts the finite numbers of an interval."""

    description: str
    contains: Callable[[float], bool]
    largest: float = 1e38  # A larger number would not fit float32.

    def __call__(self, name: str, value: Any) -> float:
        if not (is_number(value) and abs(value) < math.inf):
            raise invalid(name, self.description, value)
        if not self.contains(value):
            raise invalid(name, self.description, value)
        if abs(value) > self.largest:
            raise invalid(name, f"at most {self.largest:g} in size", value)
        return float(value)


FINITE = Range("a finite number", lambda x: True)
NON_NEGATIVE = Range("a finite number >= 0", lambda x: x >= 0)
NON_POSITIVE = Range("a finite number <= 0", lambda x: x <= 0)
POSITIVE = Range("a finite number > 0", lambda x: x > 0)
UP_TO_ONE = Range("a number in [0, 1]", lambda x: 0 <= x <= 1)
# A beta that rounds to 1 in float32 would make bias correction divide by 0.
BELOW_ONE = Range("a number in [0, 1)", lambda x: 0 <= x < 1 - 2**-25)


def flag(name: str, value: Any) -> bool:
    if isinstance(value, bool | np.bool_ | int) and value in (0, 1):
        return bool(value)
    raise invalid(name, "True or False", value)


def integer(minimum: int, maximum: float = math.inf) -> Check:
    allowed = f"an integer >= {minimum}"
    allowed += f" and <= {maximum}" * (maximum < math.inf)

    def check(name: str, value: Any) -> int:
        # A count is often written as 1e4, or worked out by a division.
        if is_number(value) and minimum <= value <= maximum and not value % 1:
            return int(value)
        raise invalid(name, allowed, value)

    return check


def diverges(table: Sequence[Sequence[float]], rounding: float = 0.0) -> bool:
    """Whether Newton-Schulz with these coefficients lets a value pass 10."""
    x = np.concatenate([np.logspace(-12, -2, 500), np.linspace(0.01, 1, 1000)])
    for a, b, c in table:
        x = x * (1 + rounding)
        x = x * (a + x * x * (b + c * x * x))
        if not np.abs(x).max() <= 10:
            return True
    return False


def one_of(*choices: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        if any(isinstance(value, type(c)) and value == c for c in choices):
            return value
        raise invalid(name, f"one of {', '.join(map(repr, choices))}", value)

    return check


def optional(check: Check, *words: str) -> Check:
    """Accepts None and each of `words`, beside what `check` accepts."""

    def either(name: str, value: Any) -> Any:
        if value is None or (isinstance(value, str) and value in words):
            return value
        try:
            return check(name, value)
        except InvalidArgument as error:
            others = " or ".join([*map(repr, words), "None"])
            raise invalid(
                name, f"{error.allowed}, or {others}", value
            ) from None

    return either


def count_or_off(minimum: int, maximum: float = math.inf) -> Check:
    """Keras reads both `None` and 0 as "off" for its optional counts."""
    check = optional(integer(minimum, maximum))
    return lambda name, value: check(name, None if value == 0 else value)


def globs(name: str, value: Any) -> list[str]:
    """Accepts one pattern or a list, and refuses regular expressions."""
    patterns = [value] if isinstance(value, str) else value or []
    if not isinstance(patterns, list | tuple) or not all(
        isinstance(pattern, str) and pattern for pattern in patterns
    ):
        raise invalid(name, "a pattern or a list of patterns", value)
    for pattern in patterns:
        if _REGEX_SIGNS.search(pattern):
            glob = re.sub(r"\.[*+]|\\d[*+]?", "*", pattern).strip("^$")
            hint = (
                "'block_*/dense'" if _REGEX_SIGNS.search(glob) else repr(glob)
            )
            raise invalid(
                name,
                f"a glob over whole path segments, such as {hint}, and not a "
                "regular expression",
                pattern,
            )
    return list(patterns)


def dtype_name(value: Any) -> Any:
    """The name of a framework's type object. Anything else stays as it is."""
    if not isinstance(value, str | None):
        with contextlib.suppress(ValueError, TypeError):
            return keras.backend.standardize_dtype(value)
    return value
