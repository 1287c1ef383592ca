"""Writes to the statistics of batch normalisation that keep them finite."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim._types import Tensor
from keras_optim._types import Variable


class Guard:
    """The defaults, in `keras.ops`."""

    def finite_or(self, new: Tensor, old: Tensor) -> Tensor:
        """The entries of `new` that are finite, and else those of `old`."""
        return ops.where(ops.isfinite(new), new, ops.cast(old, new.dtype))

    def assign_finite(self, variable: Variable, value: Tensor) -> Tensor:
        """Keras's `assign`, for the entries that are finite."""
        value = self.finite_or(value, variable.value)
        return type(variable).assign(variable, value)

    def guard_buffers(self, module: Any) -> None:
        """Keeps the statistics inside a torch module finite."""

    def unguard_buffers(self, module: Any) -> None:
        """Undoes `guard_buffers`."""

    def guard_traced_writes(self, variables: Sequence[Variable]) -> None:
        """Applies `finite_or` to writes that the present trace already has."""
