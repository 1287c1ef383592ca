"""Spares a GPU one copy, and so one launch, for each scalar of the state.

JAX gives each result the first donated buffer of its shape and type. Keras's
step returns the loss before the state, so the loss takes the buffer of the
first float32 scalar, and every later scalar moves to that of the next. XLA
moves them one at a time, even those that the step does not change.
"""

from collections.abc import Sequence

import jax
from jax import lax
from jax import numpy as jnp

from keras_optim._types import Tensor

# XLA allows a kernel 96 operands and results.
_GROUP = 90


def with_scalars_moved_together(values: Sequence[Tensor]) -> list[Tensor]:
    """The same values. Their scalars pass through vectors, in a few kernels."""
    places = [
        i
        for i, x in enumerate(values)
        if isinstance(x, jax.core.Tracer)
        and (x.shape, x.dtype) == ((), "float32")
    ]
    if not places:
        return list(values)
    groups = [places[i : i + _GROUP] for i in range(0, len(places), _GROUP)]
    vectors = [jnp.stack([*(values[i] for i in x), 1.0]) for x in groups]
    others = {i: x for i, x in enumerate(values) if i not in places}
    # The scalars are written last, when no update needs their buffers any more.
    vectors, results = lax.optimization_barrier((vectors, others))
    for group, vector in zip(groups, vectors):
        for k, i in enumerate(group):
            # XLA fuses selections from one vector, but not bare slices of it.
            results[i] = jnp.where(vector[-1] > 0, vector[k], 0.0)
    return [results[i] for i in range(len(values))]
