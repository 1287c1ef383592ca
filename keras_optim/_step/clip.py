"""Clipping by norm: from the gradients of one update to a factor for each."""

import dataclasses
import functools
from collections.abc import Sequence

from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._backends.registry import FastPaths
from keras_optim._contracts.store import Store
from keras_optim._state import formats as storage
from keras_optim._state.plan import REMAINDER
from keras_optim._state.plan import Parameter
from keras_optim._step import accumulate as accumulation
from keras_optim._step import measure as norms
from keras_optim._step import update
from keras_optim._step.sparse import Gradient
from keras_optim._tensors import cast
from keras_optim._tensors import larger
from keras_optim._tensors import times
from keras_optim._types import Scalar
from keras_optim._types import Tensor
from keras_optim._types import Variable


@dataclasses.dataclass
class Clipper:
    """Works with vectors that hold one norm for each of `entries`.

    If `separately` is false, only the norm of them all is needed, and one item
    of such a vector may stand for several entries.
    """

    store: Store
    paths: FastPaths
    dtype: str
    entries: Sequence[Parameter]
    separately: bool

    @functools.cached_property
    def counted(self) -> list[bool]:
        return [not entry.is_overwritten for entry in self.entries]

    def measure(self, tensors: Sequence[Tensor]) -> Tensor:
        if self.paths.compiles and not self.separately and all(self.counted):
            return norms.of_pools(
                norms.pool(tensors),
                self.dtype,
                self.store.cond,
                self.paths.inline,
            )
        measure = self.paths.pick("_norms", norms.measure)
        if not self.store.is_sharded:
            return measure(tensors, self.dtype, self.store.cond)
        one_by_one = ([BACKEND.whole(x)] for x in tensors)
        return ops.concatenate(
            [measure(x, self.dtype, self.store.cond) for x in one_by_one]
        )

    def without_statistics(self, each: Tensor) -> Tensor:
        """Zeroes the norms of float8 statistics, which are not gradients."""
        if all(self.counted):
            return each
        return ops.where(ops.convert_to_tensor(self.counted), each, 0.0)

    def with_decay(
        self,
        gradients: dict[int, Gradient],
        context: update.Context,
        absent: Sequence[Parameter],
    ) -> Tensor:
        """The norms of the scaled gradients plus their coupled decay."""
        each = []
        for entry in self.entries:
            norm = self.measure(
                [self._decayed(entry, gradients[entry.index], context)]
            )
            if entry in absent:
                norm = ops.where(
                    accumulation.is_pending(self.store, entry), norm, 0.0
                )
            each.append(norm)
        return self.without_statistics(ops.concatenate(each))

    def factors(self, each: Tensor, limit: Scalar) -> dict[int, Scalar]:
        if self.separately:
            factors = ops.unstack(limit / larger(each, limit))
        else:
            factor = limit / larger(norms.combine(each), limit)
            factors = [self.store.scalar(factor)] * len(self.entries)
        return {e.index: factor for e, factor in zip(self.entries, factors)}

    def _decayed(
        self, entry: Parameter, gradient: Gradient, context: update.Context
    ) -> Tensor:
        values, touched, rows = gradient.gathered(self.store)
        if entry.is_overwritten:
            return values

        def read(variable: Variable | None) -> Tensor | None:
            if variable is None:
                return None
            if rows is None:
                return self.store.read(variable)
            return self.store.read_rows(variable, rows)

        weight = storage.master(
            read(entry.weight), read(entry.state.get(REMAINDER))
        )
        values = times(
            cast(values, entry.working), cast(context.scale, entry.working)
        )
        hyper = update.hypers_of(entry, context, "decay_then_clip")
        return update.with_decay(values, weight, hyper, touched)
