"""Replays a step as one CUDA graph, whatever the number of its weights."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from keras_optim import _keras_internals as internals
from keras_optim._backends.torch.gpu.kernels import GpuKernels
from keras_optim._backends.torch.gpu.lanes import is_capturing
from keras_optim._backends.torch.on_device import NumbersOnDevice
from keras_optim._backends.torch.runner import Runner
from keras_optim._backends.torch.store import TorchStore
from keras_optim._contracts.kernel import Gradient
from keras_optim._step.kernels import Registered
from keras_optim._step.step import Inputs
from keras_optim._step.step import Step
from keras_optim._types import Scalar
from keras_optim._types import Tensor

# Gradients that no table serves are copied to where the graph reads them.
_MAX_COPIED = 2**25
# Libraries set themselves up in the first calls, which a graph cannot hold.
_EAGER_CALLS = 2


class GraphRunner(Runner):
    """Runs the step eagerly until its tensors have stayed put for some calls.

    Both ways launch the same kernels, so they round alike.
    """

    def __init__(self, step: Step, kernels: GpuKernels) -> None:
        super().__init__(step)
        self.kernels, self.addresses = kernels, kernels.addresses
        self.weights = [p.weight for p in step.present]
        self.copied = [
            p for p in step.present if p.index in kernels.eager_readers
        ]
        self.may_capture = (
            kernels.replicas is None
            and kernels.registered == Registered()
            and sum(p.size for p in self.copied) <= _MAX_COPIED
            # The user's code may do what a graph would not repeat.
            and all(p.constraint is None for p in step.plan.parameters)
            and all(
                type(p.rule).__module__.startswith("keras_optim.")
                for p in self.copied
            )
        )
        self.values: dict[str, Tensor] = {}
        self.numbers: dict[str, float] = {}
        self.places: list[int] = []
        self.calls = 0
        self.replay: Callable[[], None] | None = None
        self.copies: list[Tensor] = []

    def run(self, store: TorchStore, inputs: Inputs) -> None:
        step, addresses = self.step, self.addresses
        places = (
            []
            if store.is_sharded
            else list(
                map(torch.Tensor.data_ptr, store.read_all(step.variables))
            )
        )
        if places != self.places or not places:
            self.places, self.calls, self.replay = places, 0, None
            addresses.owner = None
        if addresses.owner is not self:
            addresses.find_stored(store)
            addresses.owner = self
        if (
            store.tensor_of(step.plan.counters.iterations).device
            != addresses.device
        ):
            addresses.unreachable = {p.index for p in step.plan.parameters}
            step(store, inputs)  # The model and its optimizer have been moved.
            return
        with _on(addresses.device):
            held = addresses.find_gradients(inputs.gradients)
            self._run_located(store, self._with_fixed_scalars(inputs))
        del held
        torch.autograd.graph.increment_version(
            list(map(store.tensor_of, self.weights))
        )

    def _run_located(self, store: TorchStore, inputs: Inputs) -> None:
        is_usual = (
            self.may_capture
            and not self.addresses.unreachable
            and store.tensor_of is internals.storage_of
            and not is_capturing()
        )
        if is_usual and self.replay is None and self.calls >= _EAGER_CALLS:
            self.replay = self.kernels.attempt(
                "A CUDA graph", lambda: self._captured(store, inputs)
            )
            self.may_capture = self.replay is not None
        if is_usual and self.replay is not None:
            if self.copies:
                given = [inputs.gradients[p.index].values for p in self.copied]
                torch._foreach_copy_(self.copies, given)
            self.replay()
            return
        with NumbersOnDevice():
            self.step(store, inputs)
        self.calls += is_usual
        self.may_capture &= not store.has_waited

    def _captured(
        self, store: TorchStore, inputs: Inputs
    ) -> Callable[[], None]:
        gradients = dict(inputs.gradients)
        self.copies = [
            torch.empty_like(
                gradients[p.index].values, memory_format=torch.contiguous_format
            )
            for p in self.copied
        ]
        gradients |= {
            p.index: Gradient(x) for p, x in zip(self.copied, self.copies)
        }

        def step() -> None:
            with NumbersOnDevice():
                self.step(store, inputs._replace(gradients=gradients))

        return capture(step)

    def _with_fixed_scalars(self, inputs: Inputs) -> Inputs:
        """Puts this call's scalars where every call has them."""
        skip = False if inputs.skip is None else inputs.skip
        given: dict[str, Scalar] = inputs.values | {"": skip}
        if not self.values:
            dtype = getattr(torch, self.step.plan.dtype)
            self.values = {
                name: torch.zeros(
                    (),
                    dtype=dtype if name else torch.bool,
                    device=self.addresses.device,
                )
                for name in given
            }
        tensors = {}
        for name, value in given.items():
            if isinstance(value, torch.Tensor):
                tensors[name] = value
                self.numbers.pop(name, None)
            elif self.numbers.get(name) != value:
                self.numbers[name] = value
                self.values[name].fill_(value)
        if "" in tensors:
            self.values[""].copy_(tensors.pop(""))
        if tensors:
            torch._foreach_copy_(
                [self.values[k] for k in tensors], list(tensors.values())
            )
        values = dict(self.values)
        return inputs._replace(skip=values.pop(""), values=values)


def capture(function: Callable[[], None]) -> Callable[[], None]:
    """Records the launches of `function` without running them."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # Other threads, such as a data loader's, may go on using the device.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
    return graph.replay


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type == "cuda":
        return torch.cuda.device(device)
    return contextlib.nullcontext()
