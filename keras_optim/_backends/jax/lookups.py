"""Row gradients on JAX.

Zeros are added to the result of each lookup. Their gradient is that of the rows
that were looked up, and the table's own gradient is never formed.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import jax
import keras
from jax import numpy as jnp
from jax.extend import core

from keras_optim._compat import hooks
from keras_optim._compat import internals
from keras_optim._contracts.lookups import Lookups
from keras_optim._types import Shape
from keras_optim._types import SparseRows
from keras_optim._types import Tensor
from keras_optim._types import Variable

# JAX 0.7 has this function in `jax.core`.
_trace_state = (
    getattr(core, "get_opaque_trace_state", None)
    or jax.core.get_opaque_trace_state
)


@dataclasses.dataclass
class _Pass:
    """One trace of the loss.

    Attributes:
        tables: By each table's id, its place among the trainable variables.
        taps: The zeros for the lookups in turn. None while they are counted.
        seen: The table's place and the ids of each lookup so far.
    """

    tables: dict[int, int]
    taps: list[Tensor] | None
    seen: list[tuple[int, Tensor]] = dataclasses.field(default_factory=list)
    trace: Any = dataclasses.field(default_factory=_trace_state)


class JaxLookups(Lookups):
    _pass: _Pass | None = None

    def take(self, table: Variable, ids: Tensor) -> Tensor | None:
        now = self._pass
        if now is None or id(table) not in now.tables:
            return None
        # Inside a loop, a branch or a rematerialised block, the ids belong to
        # an inner trace and cannot be returned from it.
        if _trace_state() != now.trace:
            return None
        ids = ids if ids.dtype == jnp.int64 else ids.astype(jnp.int32)
        now.seen.append((now.tables[id(table)], ids))
        if now.taps is None:
            return jnp.zeros((*ids.shape, table.shape[1]), table.dtype)
        return jnp.take(table.value, ids, axis=0) + now.taps[len(now.seen) - 1]

    def making_train_function(self) -> contextlib.AbstractContextManager[None]:
        if type(self.model).train_step is not keras.Model.train_step:
            return contextlib.nullcontext()
        if "train_step" in vars(self.model):
            return contextlib.nullcontext()
        return hooks.replacing(self.model, "train_step", self._train_step)

    def _train_step(self, state: Any, data: Any) -> Any:
        model, (weights, others, slots, metrics) = self.model, state
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

        def loss(
            weights: list[Tensor], tables: dict[int, int], taps: Any
        ) -> Any:
            self._pass = now = _Pass(tables, taps)
            try:
                value, rest = model.compute_loss_and_updates(
                    weights,
                    others,
                    metrics,
                    x,
                    y,
                    sample_weight,
                    training=True,
                    optimizer_variables=slots,
                )
            finally:
                self._pass = None
            return value, rest, now.seen

        tables, lookups = self._only_looked_up(loss, weights)
        if not tables:
            return keras.Model.train_step(model, state, data)

        def by_taps(dense: dict[int, Tensor], taps: list[Tensor]) -> Any:
            merged = [dense.get(i, weight) for i, weight in enumerate(weights)]
            value, rest, seen = loss(merged, tables, taps)
            return value, (rest, [ids for _, ids in seen])

        dense = {
            i: w for i, w in enumerate(weights) if i not in tables.values()
        }
        taps = [
            jnp.zeros((*shape, weights[i].shape[1]), weights[i].dtype)
            for i, shape in lookups
        ]
        differentiate = jax.grad(by_taps, (0, 1), has_aux=True)
        (grads, by_lookup), (rest, ids) = differentiate(dense, taps)
        for place in tables.values():
            own = [k for k, (i, _) in enumerate(lookups) if i == place]
            grads[place] = _rows(
                [ids[k] for k in own],
                [by_lookup[k] for k in own],
                len(weights[place]),
            )
        unscaled, predictions, others, metrics = rest
        weights, slots = model.optimizer.stateless_apply(
            slots, [grads[i] for i in range(len(weights))], weights
        )
        logs, metrics = internals.update_metrics(
            model, metrics, unscaled, x, y, predictions, sample_weight
        )
        return logs, (weights, others, slots, metrics)

    def _only_looked_up(
        self, loss: Callable[..., Any], weights: list[Tensor]
    ) -> tuple[dict[int, int], list[tuple[int, Shape]]]:
        """The tables that the loss uses in no other way, and their lookups."""
        wanted = set(map(id, self.tables()))
        places = enumerate(self.model.trainable_variables)
        tables = {id(v): i for i, v in places if id(v) in wanted}
        lookups: list[tuple[int, Shape]] = []

        def probe(weights: list[Tensor]) -> Tensor:
            value, _, seen = loss(weights, tables, None)
            lookups.extend((i, ids.shape) for i, ids in seen)
            return value

        if not tables:
            return {}, []
        try:
            program = jax.make_jaxpr(probe)(weights).jaxpr
        except jax.errors.JAXTypeError:
            # The model looks at values, so it can only run eagerly.
            return {}, []
        used = {id(x) for equation in program.eqns for x in equation.invars}
        kept = {i for i, _ in lookups if id(program.invars[i]) not in used}
        return (
            {key: i for key, i in tables.items() if i in kept},
            [lookup for lookup in lookups if lookup[0] in kept],
        )


def _rows(
    ids: Sequence[Tensor], values: Sequence[Tensor], count: int
) -> SparseRows:
    """As in `jnp.take`, negative ids wrap, and others outside get nothing."""
    flat = jnp.concatenate([x.ravel() for x in ids])
    flat = jnp.where(flat < 0, flat + count, flat)
    rows = jnp.concatenate([x.reshape(-1, x.shape[-1]) for x in values])
    is_inside = (flat >= 0) & (flat < count)
    return SparseRows(
        jnp.where(is_inside, flat, 0), jnp.where(is_inside[:, None], rows, 0)
    )
