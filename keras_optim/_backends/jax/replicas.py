"""JAX under a Keras distribution."""

import functools
from typing import Any

import jax
import keras
from jax import lax
from jax import numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec

from keras_optim._types import Tensor


class Mesh:
    """All devices of a Keras distribution."""

    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh

    def __len__(self) -> int:
        return self.mesh.size

    def share(self, function: Any, stack: Tensor, is_sharded: bool) -> Tensor:
        """Shards the stack by matrix over the mesh, and gathers the results.

        `is_sharded` says that the state from which the stack came is sharded.
        """
        mesh, whole, count = self.mesh, PartitionSpec(), stack.shape[0]
        on_each = functools.partial(jax.shard_map, mesh=mesh, check_vma=False)

        def add_up(stack: Tensor) -> Tensor:
            device = lax.axis_index(mesh.axis_names)
            own = function(lax.dynamic_slice_in_dim(stack, device, 1))
            is_own = (jnp.arange(count) == device)[:, None, None]
            return lax.psum(jnp.where(is_own, own, 0), mesh.axis_names)

        # With fewer matrices than devices, a gather would move mostly padding.
        # Each device fills in its own matrix instead, and all are summed.
        if count < mesh.size:
            return on_each(add_up, in_specs=whole, out_specs=whole)(stack)
        stack = jnp.pad(stack, ((0, -count % mesh.size), (0, 0), (0, 0)))
        replicated = NamedSharding(mesh, whole)
        if not is_sharded and len(mesh.axis_names) == 1:
            # Every device has the whole stack. Unless it is told so, XLA shards
            # the work that makes the stack, with an all-to-all for each matrix.
            stack = lax.with_sharding_constraint(stack, replicated)
        split = PartitionSpec(mesh.axis_names)
        result = on_each(function, in_specs=split, out_specs=split)(stack)
        return lax.with_sharding_constraint(result, replicated)[:count]


def current_mesh() -> Mesh | None:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return None
    mesh = Mesh(distribution.device_mesh.backend_mesh)
    return mesh if len(mesh) > 1 else None
