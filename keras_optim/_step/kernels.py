"""One update's pass over the weights: read a chunk, advance it, write it."""

import functools
import math
from collections.abc import Callable
from collections.abc import Sequence

from keras_optim._backends import xla as pacing
from keras_optim._backends.registry import FastPaths
from keras_optim._contracts.store import Store
from keras_optim._state import bucket as chunks
from keras_optim._state.bucket import Chunk
from keras_optim._state.plan import Parameter
from keras_optim._step import accumulate as accumulation
from keras_optim._step import sparse
from keras_optim._step import update
from keras_optim._step.sparse import Gradient
from keras_optim._step.update import Context
from keras_optim._types import Columns

Gradients = dict[int, Gradient]

_CHUNKS_IN_FLIGHT = 2


class Sweep:
    """Updates weights chunk by chunk, so that scratch memory stays bounded.

    Args:
        present: The entries that have a gradient in this call.
        absent: Those that may have had one in an earlier micro-batch.
        paths: The fast paths.
        mode: The `weight_decay_mode`.
    """

    def __init__(
        self,
        present: Sequence[Parameter],
        absent: Sequence[Parameter],
        paths: FastPaths,
        mode: str,
    ) -> None:
        self.absent, self.paths, self.mode = absent, paths, mode
        self.kinds = {k: chunks.cut(k, paths) for k in chunks.by_kind(present)}
        self.orthogonalized = [
            chunk
            for kind, parts in self.kinds.items()
            if kind.first.rule.orthogonalizes
            for chunk in parts
        ]
        size = sum(math.prod(entry.shape) for entry in present)
        self.is_paced = (
            paths.compiles and size > _CHUNKS_IN_FLIGHT * paths.chunk_size
        )
        self._traced: dict[object, Callable[..., Columns]] = {}

    def run(
        self,
        store: Store,
        gradients: Gradients,
        context: Context,
        paths: FastPaths,
    ) -> None:
        """Updates every weight. `paths` may differ in how it orthogonalises."""
        remaining = (
            chunk
            for kind, parts in self.kinds.items()
            if not self._run_in_place(store, kind, gradients, context)
            for chunk in parts
        )
        turns = []
        if self.is_paced:
            turns = [pacing.zero_after([context.scale])] * _CHUNKS_IN_FLIGHT
        for chunk in remaining:
            is_dense = gradients[chunk.first.index].rows is None
            needs_scratch = chunk.needs_scratch or self.mode == "cautious"
            if turns and is_dense and needs_scratch:
                paced = context._replace(turn=turns.pop(0))
                new = self._commit(store, chunk, gradients, paced, paths)
                turns.append(pacing.zero_after(xs[0] for xs in new.values()))
            else:
                self._commit(store, chunk, gradients, context, paths)
        for entry in self.absent:
            job = (store, Chunk([entry]), gradients, context, paths.alone())
            store.when(
                accumulation.is_pending(store, entry),
                functools.partial(self._commit, *job),
                [entry.weight, *entry.state.values()],
            )

    def rehearse(
        self,
        store: Store,
        gradients: Gradients,
        context: Context,
        paths: FastPaths,
    ) -> None:
        """Makes the calls to `paths.orthogonalize` that `run` will make."""
        for chunk in self.orthogonalized:
            self._advance(store, chunk, gradients, context, paths)

    def _run_in_place(
        self, store: Store, kind: Chunk, gradients: Gradients, context: Context
    ) -> bool:
        """Updates all of a kind at once, if that takes no scratch memory."""
        rule = kind.first.rule
        kernel = self.paths.in_place_kernel(rule)
        if (
            kernel is None
            or store.is_sharded
            or kind.needs_scratch
            or self.mode != "decoupled"
            or not context.keeps_gradients
        ):
            return False
        state = {k: store.read_all(v) for k, v in kind.columns.items()}
        return kernel(
            update.Descent(
                rule,
                kind.layouts,
                state.pop(chunks.WEIGHT),
                [gradients[i].values for i in kind.indices],
                state,
                update.hypers_of(kind.first, context, self.mode),
                self.paths.orthogonalize,
                store.gate,
            )
        )

    def _commit(
        self,
        store: Store,
        chunk: Chunk,
        gradients: Gradients,
        context: Context,
        paths: FastPaths,
    ) -> Columns:
        new = self._advance(store, chunk, gradients, context, paths)
        _, touched, rows = gradients[chunk.first.index]
        for key, values in new.items():
            if rows is None or key in chunk.first.rule.clock:
                store.write_all(chunk.columns[key], values)
            else:
                values = sparse.agree_on_padding(values[0], touched)
                store.write_rows(chunk.columns[key][0], rows, values)
        return new

    def _advance(
        self,
        store: Store,
        chunk: Chunk,
        gradients: Gradients,
        context: Context,
        paths: FastPaths,
    ) -> Columns:
        own = [gradients[i].gathered(store) for i in chunk.indices]
        rows, clock = own[0].rows, chunk.first.rule.clock
        stored = {
            key: store.read_all(variables)
            if rows is None or key in clock
            else [store.read_rows(variables[0], rows)]
            for key, variables in chunk.columns.items()
        }
        advance: Callable[..., Columns] = functools.partial(
            update.advance, chunk, self.mode, paths
        )
        if paths is self.paths and paths.compiles:
            if chunk.signature not in self._traced:
                self._traced[chunk.signature] = paths.inline(advance)
            advance = self._traced[chunk.signature]
        return advance(stored, own, context.for_chunk(chunk), store.gate)
