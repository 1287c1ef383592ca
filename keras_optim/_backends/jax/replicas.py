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

    def share(self, function: Any, stack: Tensor) -> Tensor:
        """Shards the stack by matrix over the mesh, and gathers the results."""
        mesh, whole, count = self.mesh, PartitionSpec(), stack.shape[0]
        on_each = functools.partial(jax.shard_map, mesh=mesh, check_vma=False)

        def add_up(stack: Tensor) -> Tensor:
            device = lax.axis_index(mesh.axis_names)
            own = function(lax.dynamic_slice_in_dim(stack, device, 1))
            is_own = (jnp.arange(count) == device)[:, None, None]
            return lax.psum(jnp.where(is_own, own, 0), mesh.axis_names)

        if count < mesh.size:  # A gather would move mostly padding.
            return on_each(add_up, in_specs=whole, out_specs=whole)(stack)
        stack = jnp.pad(stack, ((0, -count % mesh.size), (0, 0), (0, 0)))
        split = PartitionSpec(mesh.axis_names)
        result = on_each(function, in_specs=split, out_specs=split)(stack)
        replicated = NamedSharding(mesh, whole)
        return lax.with_sharding_constraint(result, replicated)[:count]


def current_mesh() -> Mesh | None:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return None
    mesh = Mesh(distribution.device_mesh.backend_mesh)
    return mesh if len(mesh) > 1 else None
