"""Races the package's Triton generator against `torch.compile`.

Both get the same traced pass, AdamW's update, and both are replayed as one CUDA
graph. The generator launches a kernel for each shape, and `torch.compile` one
or more for each weight.
"""

import time
from collections.abc import Callable
from typing import Any

import keras
import torch

import keras_optim
from benchmarks import gpu
from benchmarks import steppers
from keras_optim._backends.torch import graphs
from keras_optim._backends.torch import on_device
from keras_optim._backends.torch import tracing
from keras_optim._backends.torch.store import TorchStore
from keras_optim._compat import internals
from keras_optim._contracts.kernel import Gradient
from keras_optim._state.bucket import by_view
from keras_optim._step import scalars as step_scalars
from keras_optim._step.update import Update


class Contender:
    """AdamW's update pass, on weights and gradients of its own."""

    def __init__(self, workload: str, state_dtype: str) -> None:
        shapes = steppers.shapes(workload)
        self.weights = list(map(keras.Variable, steppers.tensors(shapes, 0)))
        optimizer = keras_optim.AdamW(state_dtype=state_dtype, fast_path=True)
        optimizer.build(self.weights)
        self.kernels = optimizer._runner.kernels
        plan = self.kernels.plan
        self.update = Update(plan.parameters[0], plan)
        self.scalars = step_scalars.example(plan.parameters[0], plan)
        self.gradients = dict(
            enumerate(map(Gradient, steppers.tensors(shapes, 1)))
        )
        self.store = TorchStore(internals.storage_of)

    def generated(self) -> Callable[[], None]:
        kernels = self.kernels.bind(self.update, self.kernels.plan.parameters)
        assert all("Triton" in kernel.label for kernel in kernels)
        with self.kernels.running(self.store, self.gradients):
            pass  # This fills the tables of addresses.

        def run() -> None:
            for kernel in kernels:
                kernel(self.store, self.gradients, self.scalars)

        return run

    def compiled(self) -> Callable[[], None]:
        calls = []
        for alike in by_view(self.kernels.plan.parameters):
            update = self.update.of(alike[0])
            traced = _in_place(update, self.weights[0].value.device)
            function = torch.compile(
                traced.module, fullgraph=True, dynamic=False
            )
            for parameter in alike:
                tensors = parameter.read(self.store, update.keys)
                gradient = self.gradients[parameter.index].values
                tensors[tracing.GRADIENT] = gradient
                arguments = traced.arguments(tensors, self.scalars)
                calls.append((function, [x.detach() for x in arguments]))

        def run() -> None:
            for function, arguments in calls:
                function(*arguments)

        return run


def _in_place(update: Update, device: torch.device) -> tracing.Traced:
    def write(stored: Any, gradient: Any, scalars: Any) -> dict[str, Any]:
        for key, x in update(stored, gradient, scalars).items():
            stored[key].copy_(x)
        return {}

    return tracing.trace(write, update, tracing.specs_of(update), device)


@torch.no_grad()
def warmed_up(
    workload: str, state_dtype: str
) -> tuple[dict[str, steppers.Step], dict[str, dict[str, float]]]:
    """Returns the graphs, once both have been seen to take the same step."""
    steps, facts, updates = {}, {}, []
    for label, make in (
        ("ours", Contender.generated),
        ("torch.compile", Contender.compiled),
    ):
        contender = Contender(workload, state_dtype)
        weight = contender.weights[-1].value
        before, start = weight.clone(), time.perf_counter()
        with on_device.current(weight.device):
            run = make(contender)
            steppers.wait(run())
            facts[label] = {"first": time.perf_counter() - start}
            updates.append(weight - before)
            replay = graphs.capture(run)
        # A graph does not keep its tensors alive, so the step has to.
        steps[label] = steppers.Step(lambda x=replay, _=(contender, run): x())
    torch.testing.assert_close(*updates, rtol=1e-3, atol=1e-6)
    return steps, facts


def race(workload: str, state_dtype: str) -> dict[str, Any]:
    return gpu.timed(*warmed_up(workload, state_dtype))
