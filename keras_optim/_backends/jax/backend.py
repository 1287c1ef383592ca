"""JAX: the step as one pure function under XLA."""

import weakref
from collections.abc import Callable
from collections.abc import Sequence
from collections.abc import Sized
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from keras_optim._backends import hardware
from keras_optim._backends.base import Backend
from keras_optim._backends.base import Peek
from keras_optim._backends.base import Run
from keras_optim._backends.jax import devices
from keras_optim._backends.jax import donation
from keras_optim._backends.jax import meshes
from keras_optim._backends.jax import replicas
from keras_optim._backends.jax.lookups import JaxLookups
from keras_optim._backends.jax.paths import paths
from keras_optim._backends.jax.placement import ShardedPlacement
from keras_optim._backends.jax.primitives import JaxPrimitives
from keras_optim._backends.jax.store import JaxStore
from keras_optim._compat import internals
from keras_optim._state.placement import Placement
from keras_optim._state.plan import Plan
from keras_optim._step import interrupts
from keras_optim._step.assignments import Following
from keras_optim._step.call import Call
from keras_optim._step.step import Step
from keras_optim._types import Tensor
from keras_optim._types import Variable


class JaxBackend(Backend):
    primitives = JaxPrimitives()
    lookups = JaxLookups
    follows = Following.VALUES
    fast_paths = staticmethod(paths)

    def device(self, weight: Variable) -> str:
        return self._device_of(weight).platform

    def product_dtype(self, weight: Variable) -> str:
        device = self._device_of(weight)
        if device.platform == "cpu":
            return hardware.cpu_product_dtype()
        if device.platform == "tpu":
            return "bfloat16"
        return hardware.gpu_product_dtype(devices.compute_capability(device))

    def replicas(self, wrapper: Any) -> replicas.Mesh | None:
        return replicas.current_mesh()

    def placement(self, plan: Plan, replicas: Sized | None) -> Placement:
        is_sharded = plan.shard_state and replicas
        return ShardedPlacement() if is_sharded else Placement()

    def to_host(self, variable: Variable) -> np.ndarray:
        value = variable.value
        if value.is_fully_addressable or value.is_fully_replicated:
            return super().to_host(variable)
        return multihost_utils.process_allgather(value, tiled=True)

    def await_all(self) -> None:
        multihost_utils.sync_global_devices("keras_optim")

    def is_first_process(self) -> bool:
        return jax.process_index() == 0

    def eagerly(self) -> Any:
        return jax.core.eval_context()

    def peeker(self) -> Peek:
        held: list[Any] = []

        def peek(counter: Variable, tag: int) -> tuple[int, int] | None:
            if not held or held[1].is_deleted():
                held[:] = tag, counter.value
            if not held[1].is_ready():
                return None
            earlier, value = held
            held[:] = tag, counter.value
            return earlier, int(value.addressable_data(0))

        return peek

    def try_out(self, function: Callable[[], Any]) -> None:
        jax.eval_shape(function)

    def compile(self, step: Step) -> Run:
        def pure(values: list[Tensor], call: Call) -> dict[int, Tensor]:
            selects = step.kernels.device == "gpu"
            store = JaxStore(
                step.variables,
                values,
                selects,
                getattr(step.plan.placement, "shardings", {}),
            )
            # By default, accelerators round the factors of a float32 product
            # to 11 bits or fewer.
            with jax.default_matmul_precision("float32"):
                step(store, call)
            new = enumerate(store.read_all(step.variables))
            return {i: x for i, x in new if x is not values[i]}

        function = meshes.with_auto_axes(pure, step)
        function = jax.jit(function) if step.kernels.is_fast else function

        def run(call: Call) -> None:
            flag = call.has_bad_index
            if not isinstance(flag, jax.core.Tracer) and flag:
                raise ValueError(step.bad_index_message)
            values = [variable.value for variable in step.variables]
            new = function(values, call)
            with interrupts.deferred():
                for i, value in new.items():
                    step.variables[i].assign(value)

        return run

    def versions(self, variables: Sequence[Variable]) -> object:
        return tuple(_Identity(variable.value) for variable in variables)

    def hand_back(self, values: list[Tensor]) -> list[Tensor]:
        if devices.device_for().platform != "gpu":
            return values
        return donation.with_scalars_moved_together(values)

    def is_purged(self, variable: Variable) -> bool:
        value = internals.storage_of(variable)
        return value is None or value.is_deleted()

    def is_readable(self, variable: Variable) -> bool:
        if self.is_purged(variable):
            return False
        return not isinstance(variable.value, jax.core.Tracer)

    def is_tracing(self, variable: Variable) -> bool:
        return isinstance(variable.value, jax.core.Tracer)

    def _device_of(self, weight: Variable) -> Any:
        is_readable = self.is_readable(weight)
        return devices.device_for(weight.value if is_readable else None)


class _Identity:
    """Equals that of the same array, and does not keep the array alive."""

    def __init__(self, array: Tensor) -> None:
        self.array = weakref.ref(array)

    def __eq__(self, other: Any) -> bool:
        return self.array() is other.array() is not None


BACKEND = JaxBackend()
