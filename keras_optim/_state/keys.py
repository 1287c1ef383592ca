"""The keys of a weight's stored tensors. Files and variable paths hold them."""

import re
from collections.abc import Container

WEIGHT = "weight"
REMAINDER = "remainder"
NO_REMAINDER = "remainder.none"
"""A scalar that keeps the remainder's place under stochastic rounding, so that
stores that go by position fit both roundings."""
ACCUMULATOR = "accumulated_gradient"
TOUCHED = "accumulated_rows"
AVERAGE = "average"
HAS_AVERAGE = "has_average"
"""1 once there is an average. While it is negative, the weight and the average
have changed places, and it holds a checksum of the weight."""
HAS_STARTED = "has_started"
SAMPLES = "weight.samples"
"""In a file, the weight's row of `Tracking.weight_samples`."""

SCALE = ".scale"
"""Appended to a slot's key, this names the scales of its codes."""

_RESERVED = (
    WEIGHT,
    REMAINDER,
    ACCUMULATOR,
    TOUCHED,
    AVERAGE,
    HAS_AVERAGE,
    HAS_STARTED,
)


def of_name(name: str, prefix: str, taken: Container[str] = ()) -> str:
    """The key for a name that a rule chose: the name itself, if it is free."""
    escaped = re.sub(r"\W", lambda c: f"_{ord(c[0]):x}_", name, flags=re.ASCII)
    if name == escaped and name not in _RESERVED and name not in taken:
        return name
    return f"{prefix}.{escaped}"
