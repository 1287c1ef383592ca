"""Where it pays to compile a pass."""

import collections
import functools
from collections.abc import Hashable
from collections.abc import Sequence

from keras_optim._state.bucket import kind_of
from keras_optim._state.parameter import Parameter

LARGE_MODEL, LARGE_SHAPE = 2**21, 2**19
"""Compiling takes seconds. It pays from this many values, and of one shape."""

SMALLEST_WEIGHT = 2**13


class Sizes:
    """How many values a model has, in all and of each shape."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = parameters
        self.is_large = sum(p.size for p in parameters) >= LARGE_MODEL

    def of_alike(self, parameter: Parameter) -> int:
        """How many values the weights of its shape and kind have together."""
        return self._sizes[kind_of(parameter), parameter.view]

    def pay_to_compile(self, parameter: Parameter) -> bool:
        """On a CPU."""
        return (
            self.is_large
            and parameter.size >= SMALLEST_WEIGHT
            and self.of_alike(parameter) >= LARGE_SHAPE
            and parameter.constraint is None
        )

    @functools.cached_property
    def _sizes(self) -> collections.Counter[Hashable]:
        sizes: collections.Counter[Hashable] = collections.Counter()
        for parameter in self._parameters:
            sizes[kind_of(parameter), parameter.view] += parameter.size
        return sizes
