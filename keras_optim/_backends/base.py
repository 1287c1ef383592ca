"""What an optimizer needs from a backend, with defaults in `keras.ops`."""

import contextlib
import functools
from collections.abc import Callable
from collections.abc import Container
from collections.abc import Sequence
from collections.abc import Sized
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_optim._backends.checkpoints import Checkpoints
from keras_optim._backends.guard import Guard
from keras_optim._contracts.lookups import Lookups
from keras_optim._contracts.primitives import Primitives
from keras_optim._contracts.store import Store
from keras_optim._state.placement import Placement
from keras_optim._state.plan import Plan
from keras_optim._step.assignments import Following
from keras_optim._step.call import Call
from keras_optim._step.orthogonal.path import Stacks
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Path
from keras_optim._step.paths import Plain
from keras_optim._step.paths import Registered
from keras_optim._step.step import Step
from keras_optim._tensors import to_numpy
from keras_optim._types import Function
from keras_optim._types import Scalar
from keras_optim._types import Tensor
from keras_optim._types import Variable

Run = Callable[[Call], None]
Peek = Callable[[Variable, int], tuple[int, int] | None]
"""Returns the tag of this or an earlier call, and the counter's value then."""


class Backend:
    """Devices, variables, and how a step runs. This base has no fast path."""

    is_stateless = True
    """Whether `stateless_apply` works."""

    primitives = Primitives()
    guard = Guard()
    lookups = Lookups

    checkpoints = Checkpoints()
    follows = Following.ALL

    fast_paths: Callable[[Kernels], list[Path]] | None = None
    """Returns the paths for the device of these kernels, fastest first."""

    def kernels(
        self,
        plan: Plan,
        fast_path: bool | str,
        replicas: Sized | None,
        registered: Callable[[str], Registered],
    ) -> Kernels:
        """The kernels of an optimizer with that `fast_path` argument.

        `registered` gives the user's primitives for a kind of device.
        """
        if not plan.parameters:  # A model may be loaded with all layers frozen.
            return Kernels(self.primitives, plan, _plain_paths)
        weight = plan.parameters[0].weight
        device = self.device(weight)
        if fast_path is True and self.fast_paths is None:
            raise ValueError(
                f"No fast path can run on the {keras.backend.backend()} "
                "backend. Use `fast_path='auto'`. Received: fast_path=True"
            )
        if not fast_path or self.fast_paths is None:
            return Kernels(self.primitives, plan, _plain_paths, device)
        return Kernels(
            self.primitives,
            plan,
            self.fast_paths,
            device,
            is_fast=True,
            product_dtype=self.product_dtype(weight),
            chunk_size=self.chunk_size(device),
            replicas=replicas,
            registered=registered(device),
            is_required=fast_path is True,
        )

    def compile(self, step: Step) -> Run:
        """A function that runs `step` on the variables."""
        return functools.partial(step, self.store())

    def hand_back(self, values: list[Tensor]) -> list[Tensor]:
        """The results of `stateless_apply`, in the cheapest form to return."""
        return values

    def device(self, weight: Variable) -> str:
        """`"cpu"`, `"gpu"`, or the name of another kind of device."""
        return "cpu"

    def product_dtype(self, weight: Variable) -> str:
        """The fastest safe type for matrix products where `weight` lives."""
        return "float32"

    def chunk_size(self, device: str) -> int:
        """How many values a fast path works on at a time."""
        return 2**19 if device == "cpu" else 2**26

    def placement(self, plan: Plan, replicas: Sized | None) -> Placement:
        if plan.shard_state and replicas:
            raise ValueError(
                f"State cannot be sharded on {keras.backend.backend()}, whose "
                "strategies mirror every variable. Use JAX or torch. Received: "
                "shard_state=True"
            )
        return Placement()

    def replicas(self, wrapper: Any) -> Sized | None:
        """The devices that are known to run this same step, or None.

        `wrapper` is what was passed as `model=`.
        """
        return None

    def unwrap(self, model: Any) -> Any:
        """The Keras model inside the backend's own wrapper, if it is in one."""
        return model

    def entry_point(self, function: Function) -> Function:
        """Shields `function` from the backend's rewriting of Python code."""
        return function

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        """Runs a block now, and once, even while a step is being traced."""
        return contextlib.nullcontext()

    def creating_constants(self) -> contextlib.AbstractContextManager[Any]:
        """For variables that start alike on every replica."""
        return contextlib.nullcontext()

    def beside(
        self, weight: Variable
    ) -> contextlib.AbstractContextManager[Any]:
        """For variables that belong on the device of `weight`."""
        return contextlib.nullcontext()

    def versions(self, variables: Sequence[Variable]) -> object:
        """A value that changes whenever one of the variables is written.

        It is None if that cannot be known without reading them.
        """
        return None

    def peeker(self) -> Peek:
        """A function that reads a counter without waiting for the device."""
        return lambda counter, tag: (tag, int(to_numpy(counter)))

    def store(self) -> Store:
        """A store over the variables themselves, for use outside a step."""
        return Store()

    def assign(self, variable: Variable, value: Any) -> None:
        """Sets a variable on every replica, outside a step."""
        self.store().write(
            variable, ops.convert_to_tensor(value, variable.dtype)
        )

    def to_host(self, variable: Variable) -> np.ndarray:
        """The whole value. If it is sharded, every process has to call."""
        return to_numpy(variable)

    def await_all(self) -> None:
        """Returns once every process is here, and raises if one is gone."""

    def is_first_process(self) -> bool:
        return True

    def try_out(self, function: Callable[[], Any]) -> None:
        """Calls a pure function only to see whether it raises."""
        function()

    def sum_over_replicas(
        self,
        gradients: dict[int, Any],
        skip: Tensor | None,
        replicas: Sized | None,
        maxima: Container[int],
    ) -> tuple[dict[int, Any], Tensor | None]:
        """Sums gradients that are still per replica, and joins their `skip`.

        Of the gradients with an index in `maxima`, the largest is taken.
        """
        return gradients, skip

    def is_mutable(self, tensor: Tensor) -> bool:
        return False

    def is_purged(self, variable: Variable) -> bool:
        """Whether a trainer has taken the value out of `variable`."""
        return False

    def is_readable(self, variable: Variable) -> bool:
        """Whether Python can get the value of `variable` now."""
        return True

    def is_initialized(self, variable: Variable) -> bool:
        """False for a variable that gets its value after the present trace."""
        return True

    def is_tracing(self, variable: Variable) -> bool:
        """Whether a step on `variable` is being compiled, and not run."""
        return False

    def scalar(self, value: Any, dtype: str) -> Scalar:
        """A hyperparameter's value, from a number, tensor or variable."""
        x = ops.convert_to_tensor(value, dtype)
        return ops.reshape(x, ()) if len(x.shape) else x

    def scheduled(self, schedule: Any, step: Variable) -> Any:
        """The value of a `LearningRateSchedule`."""
        return schedule(step)


def _plain_paths(kernels: Kernels) -> list[Path]:
    return [Stacks(kernels), Plain(kernels)]
