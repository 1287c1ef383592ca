"""What a backend adds to the step: kernels, and a way to run it."""

import functools
import pathlib
from collections.abc import Callable
from collections.abc import Sized

import keras

from keras_optim._backends import registry
from keras_optim._contracts.backend import Backend
from keras_optim._state.placement import Placement
from keras_optim._state.plan import Plan
from keras_optim._step.kernels import Kernels
from keras_optim._step.step import Inputs
from keras_optim._step.step import Step
from keras_optim._types import Variable

Runner = Callable[[Inputs], None]


class Framework(Backend):
    """A `Backend` that can also run a step. This one has no fast path."""

    chunk_size = {"cpu": 2**19, "gpu": 2**26}
    """How many values a fast path works on at a time, by kind of device."""

    def fast_kernels(self, device: str, plan: Plan) -> type[Kernels] | None:
        return None

    def device(self, weight: Variable) -> str:
        """`"cpu"`, `"gpu"`, or the name of another kind of device."""
        return "cpu"

    def product_dtype(self, weight: Variable) -> str:
        """The fastest safe type for matrix products where `weight` lives."""
        return "float32"

    def placement(self, plan: Plan, replicas: Sized | None) -> Placement:
        if plan.shard_state and replicas:
            raise ValueError(
                f"State cannot be sharded on {keras.backend.backend()}, whose "
                "strategies mirror every variable. Use JAX or torch. Received: "
                "shard_state=True"
            )
        return Placement()

    def kernels(
        self, plan: Plan, fast_path: bool | str, replicas: Sized | None
    ) -> Kernels:
        """The kernels of an optimizer with that `fast_path` argument."""
        # A model may be loaded with every layer frozen.
        if not (fast_path and plan.parameters):
            return Kernels(plan)
        weight = plan.parameters[0].weight
        device = self.device(weight)
        if (fast_kernels := self.fast_kernels(device, plan)) is None:
            if fast_path is True:
                raise ValueError(
                    f"No fast path can run on the {keras.backend.backend()} "
                    "backend. Use `fast_path='auto'`. Received: fast_path=True"
                )
            return Kernels(plan)
        return fast_kernels(
            plan,
            device,
            self.product_dtype(weight),
            self.chunk_size["cpu" if device == "cpu" else "gpu"],
            replicas,
            registry.registered_for(device),
            fast_path is True,
        )

    def runner(self, step: Step) -> Runner:
        """A function that runs `step` on the variables."""
        return functools.partial(step, self.store())


@functools.cache
def cpu_product_dtype() -> str:
    """bfloat16 is much faster with instructions for it, and slower without."""
    try:
        flags = pathlib.Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return "float32"
    return "bfloat16" if {"avx512_bf16", "amx_bf16"} & set(flags) else "float32"


def gpu_product_dtype(compute_capability: float) -> str:
    """Tensor cores take float16, which is 8 times as accurate as bfloat16.

    Its small range is no risk, as the matrices are normalised.
    """
    return "float16" if compute_capability >= 7 else "float32"
