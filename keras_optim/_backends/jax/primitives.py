"""JAX's operations on tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec

from keras_optim._backends.xla import pacing
from keras_optim._contracts.primitives import Primitives
from keras_optim._contracts.primitives import sample_places
from keras_optim._types import Tensor


class JaxPrimitives(Primitives):
    def once(self, x: Tensor) -> Tensor:
        return pacing.once(x)

    def after(self, x: Tensor, earlier: Tensor) -> Tensor:
        return pacing.after_all_of(x, earlier)

    def is_dense(self, gradient: Any) -> bool:
        return isinstance(gradient, jax.Array)

    def sample(self, tensors: Sequence[Tensor], dtype: str) -> Tensor:
        return _sample(list(tensors), dtype)


@functools.partial(jax.jit, static_argnums=1)
def _sample(tensors: list[Tensor], dtype: str) -> Tensor:
    """Indexes each axis, as XLA would gather a sharded tensor to flatten it."""
    rows = []
    for x in map(jnp.atleast_1d, tensors):
        places = np.unravel_index(sample_places(x.shape), x.shape)
        sharding = jax.typeof(x).sharding
        # On a mesh with explicit axes, JAX has to be told where results go.
        whole = NamedSharding(sharding.mesh, PartitionSpec())
        target = whole if any(sharding.spec) else None
        rows.append(x.at[places].get(out_sharding=target).astype(dtype))
    # Without the barrier, a GPU may take the sample after the weights' update,
    # from copies of the old weights.
    return jax.lax.optimization_barrier(jnp.stack(rows))
