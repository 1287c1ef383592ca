"""A pass as work on a table of rows, in no framework's terms."""

import dataclasses
import enum
import math
from typing import NamedTuple

from keras_optim._step.kernels import Unsuited
from keras_optim._types import Shape


class Extent(enum.IntEnum):
    """What one number of a value stands for."""

    WEIGHT = 0
    ROW = 1
    ENTRY = 2
    COLUMN = 3  # Only an entry's place within its row is of this kind.

    @classmethod
    def of_tensor(cls, shape: Shape, weight: Shape) -> "Extent":
        """That of a tensor of `shape`, kept beside a weight of that shape."""
        if shape == weight:
            return cls.ENTRY
        if math.prod(shape) == 1:
            return cls.WEIGHT
        if shape[:1] == weight[:1] == (math.prod(shape),):
            return cls.ROW
        raise Unsuited(f"A tensor of shape {shape} is none of a weight's rows.")


class Buffer(NamedTuple):
    """A tensor in memory, with the C++ type of its entries."""

    type: str
    extent: Extent


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """One variable of the loops. It is computed, loaded or reduced.

    Attributes:
        name: In C++.
        type: In C++.
        extent: What it varies with.
        operands: Those of the expression or the reduction.
        expression: In which operands go by name, and places are `row` and
            `column`.
        buffer: Or, the name of the tensor that it is loaded from.
        reduction: Or, `"sum"`, `"mean"`, `"max"` or `"min"` over a row.
    """

    name: str
    type: str
    extent: Extent
    operands: tuple["Value", ...] = ()
    expression: str | None = None
    buffer: str | None = None
    reduction: str | None = None
