"""On JAX, a store is a dictionary of tracers."""

from collections.abc import Callable
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp

from keras_optim._backends.xla.pacing import PacedStore
from keras_optim._types import Tensor
from keras_optim._types import Variable


class JaxStore(PacedStore):
    """Values by variable. Nothing reaches a variable until the step is done.

    Args:
        variables: All that the step may read or write.
        values: Their values.
        selects: Whether work that is rarely skipped always runs, and a flag
            then selects the new values or the old ones.
            On a GPU a branch waits for the host, and a selection is free.
        shardings: The sharding of each variable's next value, by its `id`.
    """

    def __init__(
        self,
        variables: Sequence[Variable],
        values: Sequence[Tensor],
        selects: bool,
        shardings: Mapping[int, Any],
    ) -> None:
        super().__init__()
        self.values = {id(v): x for v, x in zip(variables, values)}
        self.selects, self.shardings = selects, shardings

    def read(self, variable: Variable) -> Tensor:
        return self.values[id(variable)]

    def write(self, variable: Variable, value: Tensor) -> None:
        value = jnp.asarray(value, self.read(variable).dtype)
        if sharding := self.shardings.get(id(variable)):
            value = lax.with_sharding_constraint(value, sharding)
        self.values[id(variable)] = value

    def read_rows(self, variable: Variable, rows: Tensor) -> Tensor:
        return self.read(variable).at[rows].get(mode="clip")

    def write_rows(
        self, variable: Variable, rows: Tensor, values: Tensor
    ) -> None:
        self.write(variable, self.read(variable).at[rows].set(values))

    def is_known(self, flag: Tensor) -> bool:
        return not isinstance(flag, jax.core.Tracer)

    def when_unknown(
        self,
        flag: Tensor,
        body: Callable[[], None],
        variables: Sequence[Variable],
        is_usual: bool,
    ) -> None:
        before = self.values

        def run() -> list[Tensor]:
            self.values = dict(before)
            with self.new_branch():
                body()
            return self.read_all(variables)

        old = self.read_all(variables)
        if is_usual and self.selects:
            new = [
                x if x is y else jnp.where(flag, x, y)
                for x, y in zip(run(), old)
            ]
        else:
            new = lax.cond(flag, run, lambda: old)
        self.values = before | {id(v): x for v, x in zip(variables, new)}
