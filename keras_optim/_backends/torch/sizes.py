"""The sizes from which each of torch's paths pays."""

import collections
import functools
from collections.abc import Hashable
from collections.abc import Sequence

from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._state.bucket import kind_of
from keras_optim._state.parameter import Parameter

LARGE_MODEL, LARGE_SHAPE = 2**21, 2**19
"""Compiling takes seconds. It pays if the model has `LARGE_MODEL` values.

Inductor also needs `LARGE_SHAPE` values in the weights of one shape.
"""

SMALLEST_WEIGHT = 2**13
"""On a CPU, a smaller weight is faster in an eager batch than compiled."""

LARGE_WEIGHT = 2**16
"""On a CPU, a weight of this size is faster alone than copied into a batch."""

SMALLEST_TABLE = 2**15
"""On a GPU, a Triton kernel pays from this many values of one shape."""

EAGER_CHUNK = 2**22
"""The most values in one eager pass, which holds some ten temporaries."""


class Sizes:
    """How many values a model has, in all and of each shape."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = parameters
        self.is_large = sum(p.size for p in parameters) >= LARGE_MODEL

    def of_alike(self, parameter: Parameter) -> int:
        """How many values the weights of its shape and kind have together."""
        return self._sizes[kind_of(parameter), parameter.view]

    def suit_inductor(self, parameter: Parameter) -> bool:
        # A compiled pass takes one weight, which would break up Muon's stacks.
        is_orthogonal = isinstance(parameter.rule, OrthogonalRule)
        smallest = LARGE_WEIGHT if is_orthogonal else SMALLEST_WEIGHT
        return (
            self.is_large
            and parameter.size >= smallest
            and self.of_alike(parameter) >= LARGE_SHAPE
        )

    def suit_triton(self, parameter: Parameter) -> bool:
        return (
            self.is_large
            and parameter.size > 1
            and self.of_alike(parameter) >= SMALLEST_TABLE
        )

    @functools.cached_property
    def _sizes(self) -> collections.Counter[Hashable]:
        sizes: collections.Counter[Hashable] = collections.Counter()
        for parameter in self._parameters:
            sizes[kind_of(parameter), parameter.view] += parameter.size
        return sizes
