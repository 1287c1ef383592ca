"""JAX: the step as one pure function under XLA."""

import functools
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import jax
import keras
from jax import lax
from jax import numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec

from keras_optim import _keras_internals as internals
from keras_optim._backends.registry import register_fast_path
from keras_optim._contracts import backend as base
from keras_optim._contracts.store import Store
from keras_optim._linalg import newton_schulz
from keras_optim._types import Coefficients
from keras_optim._types import Orthogonalize
from keras_optim._types import Tensor
from keras_optim._types import Variable


class JaxStore(Store):
    """Values by variable. Nothing reaches a variable until the step is done."""

    def __init__(
        self, variables: Sequence[Variable], values: Sequence[Tensor]
    ) -> None:
        self.values = {id(v): x for v, x in zip(variables, values)}

    def read(self, variable: Variable) -> Tensor:
        return self.values[id(variable)]

    def write(self, variable: Variable, value: Tensor) -> None:
        self.values[id(variable)] = value.astype(self.read(variable).dtype)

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
    ) -> None:
        before = self.values

        def run() -> list[Tensor]:
            self.values = dict(before)
            body()
            return self.read_all(variables)

        old = self.read_all(variables)
        new = lax.cond(flag, run, lambda: old)
        self.values = before | {id(v): x for v, x in zip(variables, new)}


class Mesh:
    """All devices of a Keras distribution."""

    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh

    def __len__(self) -> int:
        return self.mesh.size


class JaxBackend(base.Backend):
    def device(self, weight: Variable) -> str:
        return _device_of(weight).platform

    def product_dtype(self, weight: Variable) -> str:
        device = _device_of(weight)
        if device.platform == "cpu":
            return base.cpu_product_dtype()
        if device.platform == "tpu":
            return "bfloat16"
        capability = str(getattr(device, "compute_capability", ""))
        is_nvidia = capability.replace(".", "").isdigit()
        return base.gpu_product_dtype(float(capability) if is_nvidia else 0)

    def sharers(self, wrapper: Any) -> Mesh | None:
        distribution = keras.distribution.distribution()
        if distribution is None:
            return None
        mesh = Mesh(distribution.device_mesh.backend_mesh)
        return mesh if len(mesh) > 1 else None

    def eagerly(self) -> Any:
        return jax.core.eval_context()

    def run(self, step: Any, inputs: Any) -> None:
        if not step.compiled:

            def pure(values: list[Tensor], inputs: Any) -> dict[int, Tensor]:
                store = JaxStore(step.variables, values)
                step(store, inputs)
                new = enumerate(store.read_all(step.variables))
                return {i: x for i, x in new if x is not values[i]}

            step.compiled["step"] = step.paths.compile(pure)
        bad_index = inputs.vetoes.get("bad_index")
        if bad_index is not None and not isinstance(bad_index, jax.core.Tracer):
            Store().refuse(bool(bad_index), step.bad_index_message)
        values = [variable.value for variable in step.variables]
        for i, value in step.compiled["step"](values, inputs).items():
            step.variables[i].assign(value)

    def is_purged(self, variable: Variable) -> bool:
        value = internals.storage_of(variable)
        return value is None or value.is_deleted()

    def is_readable(self, variable: Variable) -> bool:
        if self.is_purged(variable):
            return False
        return not isinstance(variable.value, jax.core.Tracer)

    def is_dense(self, gradient: Any) -> bool:
        return isinstance(gradient, jax.Array)


def _device_of(weight: Variable) -> Any:
    if BACKEND.is_readable(weight):
        return next(iter(weight.value.devices()))
    return jax.devices()[0]


BACKEND = JaxBackend()

register_fast_path("_compile", backend="jax")(jax.jit)
register_fast_path("_inline", backend="jax")(jax.jit)


def _matmul(x: Tensor, y: Tensor | None) -> Tensor:
    contracted = ((2,), (2 if y is None else 1,))
    return lax.dot_general(
        # XLA's CPU kernel for this product fails at run time if a transpose
        # is folded into its left operand.
        lax.optimization_barrier(x),
        x if y is None else y,
        (contracted, ((0,), (0,))),
        preferred_element_type=jnp.promote_types(x.dtype, jnp.float32),
    )


@register_fast_path("orthogonalize", backend="jax")
@functools.partial(jax.jit, static_argnums=(1, 2))
def orthogonalize(
    stack: Tensor, coefficients: Coefficients, dtype: str
) -> Tensor:
    return newton_schulz.fast(
        stack, coefficients, dtype, newton_schulz.fuse(_matmul)
    )


@register_fast_path("_share", backend="jax")
def share(function: Orthogonalize, sharers: Mesh) -> Orthogonalize:
    """Shards the stack by matrix over the whole mesh, and gathers it again."""
    mesh, whole = sharers.mesh, PartitionSpec()
    on_each = functools.partial(jax.shard_map, mesh=mesh, check_vma=False)

    def shared(stack: Tensor, coefficients: Coefficients, dtype: str) -> Tensor:
        count = stack.shape[0]

        def iterate(own: Tensor) -> Tensor:
            return function(own, coefficients, dtype)

        def add_up(stack: Tensor) -> Tensor:
            device = lax.axis_index(mesh.axis_names)
            own = iterate(lax.dynamic_slice_in_dim(stack, device, 1))
            is_own = (jnp.arange(count) == device)[:, None, None]
            return lax.psum(jnp.where(is_own, own, 0), mesh.axis_names)

        if count < mesh.size:  # A gather would move mostly padding.
            return on_each(add_up, in_specs=whole, out_specs=whole)(stack)
        stack = jnp.pad(stack, ((0, -count % mesh.size), (0, 0), (0, 0)))
        split = PartitionSpec(mesh.axis_names)
        result = on_each(iterate, in_specs=split, out_specs=split)(stack)
        replicated = NamedSharding(mesh, whole)
        return lax.with_sharding_constraint(result, replicated)[:count]

    return shared
