"""Clipping by norm: from the gradients of one update to a factor for each."""

import dataclasses
from collections.abc import Sequence

from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._backends.base import Store
from keras_optim._backends.registry import FastPaths
from keras_optim._core import accumulation
from keras_optim._core import norms
from keras_optim._core import storage
from keras_optim._core import update
from keras_optim._core.plan import REMAINDER
from keras_optim._core.plan import Entry
from keras_optim._core.sparse import Gradient
from keras_optim._tensors import cast
from keras_optim._tensors import larger
from keras_optim._tensors import times
from keras_optim._types import Scalar
from keras_optim._types import Tensor
from keras_optim._types import Variable


def gathered(store: Store, gradient: Gradient) -> Gradient:
    """All of a sharded gradient. Call this no sooner than it is needed."""
    if not store.gathers:
        return gradient
    return gradient._replace(values=BACKEND.whole(gradient.values))


@dataclasses.dataclass
class Clipper:
    """Works with vectors that hold one norm for each of `entries`."""

    store: Store
    paths: FastPaths
    dtype: str
    entries: Sequence[Entry]

    def measure(self, tensors: Sequence[Tensor]) -> Tensor:
        measure = self.paths.pick("_norms", norms.measure)
        if not self.store.gathers:
            return measure(tensors, self.dtype, self.store.cond)
        one_by_one = ([BACKEND.whole(x)] for x in tensors)
        return ops.concatenate(
            [measure(x, self.dtype, self.store.cond) for x in one_by_one]
        )

    def without_statistics(self, each: Tensor) -> Tensor:
        """Zeroes the norms of float8 statistics, which are not gradients."""
        counts = [not entry.is_overwritten for entry in self.entries]
        if all(counts):
            return each
        return ops.where(ops.convert_to_tensor(counts), each, 0.0)

    def with_decay(
        self,
        gradients: dict[int, Gradient],
        context: update.Context,
        absent: Sequence[Entry],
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

    def factors(
        self, each: Tensor, limit: Scalar, separately: bool
    ) -> dict[int, Scalar]:
        if separately:
            factors = ops.unstack(limit / larger(each, limit))
        else:
            factor = limit / larger(norms.combine(each), limit)
            factors = [self.store.scalar(factor)] * len(self.entries)
        return {e.index: factor for e, factor in zip(self.entries, factors)}

    def _decayed(
        self, entry: Entry, gradient: Gradient, context: update.Context
    ) -> Tensor:
        values, touched, rows = gathered(self.store, gradient)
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
