"""Replays a step as one CUDA graph, whatever the number of its weights.

The graph is captured on one stream, so it does just what the eager step does.
"""

import contextlib
import functools
import gc
from collections.abc import Callable
from collections.abc import Iterator

import torch

from keras_optim._backends.torch import on_device
from keras_optim._backends.torch.eager import EagerStep
from keras_optim._backends.torch.store import TorchStore
from keras_optim._compat import internals
from keras_optim._contracts.kernel import Gradient
from keras_optim._step.call import Call
from keras_optim._step.step import Step
from keras_optim._types import Tensor

# A graph reads gradients at fixed addresses. Those that no Triton kernel finds
# through a table are copied there, up to this many values in all.
_MAX_COPIED = 2**25
# Libraries set themselves up in the first calls, which a graph cannot hold.
_EAGER_CALLS = 2
_SKIP = "call.skip"


class GraphedStep(EagerStep):
    """Runs the step eagerly until its tensors have stayed put for some calls.

    Both ways launch the same kernels, so they round alike.
    """

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self.device = step.plan.parameters[0].weight.value.device
        kernels = step.bound.all()
        read = {
            p.index for k in kernels if k.reads_gradients for p in k.parameters
        }
        self.copied = [p for p in step.bound.present if p.index in read]
        self.may_capture = (
            all(kernel.is_replayable for kernel in kernels)
            and sum(p.size for p in self.copied) <= _MAX_COPIED
        )
        self.scalars = FixedScalars(
            self.device, getattr(torch, step.plan.dtype)
        )
        self.places: list[int] = []
        self.calls = 0
        self.replay: Callable[[], None] | None = None
        self.copies: list[Tensor] = []

    def run(self, store: TorchStore, call: Call) -> None:
        step = self.step
        if store.tensor_of(step.plan.counters.iterations).device != self.device:
            super().run(store, call)  # The model and its optimizer have moved.
            return
        if on_device.is_capturing():
            # The user's graph will go on using this step's tensors, so the step
            # must stay alive.
            step.plan.retained.add(self)
        with (
            on_device.current(self.device),
            step.kernels.running(store, call.gradients),
        ):
            call = self.scalars.put(call)
            if self._may_replay(store, call) and self._is_captured(store, call):
                self._replay(call)
            else:
                self._launch(store, call)
                self.may_capture &= not store.has_waited
        # Neither Triton nor a graph tells autograd what it has written.
        weights = [store.tensor_of(p.weight) for p in step.bound.present]
        torch.autograd.graph.increment_version(weights)

    def _may_replay(self, store: TorchStore, call: Call) -> bool:
        """Whether this call finds all tensors as a graph expects them."""
        gradients = call.gradients
        return (
            self.may_capture
            and not store.is_sharded
            and store.tensor_of is internals.storage_of
            and not on_device.is_capturing()
            and all(path.reaches_all for path in self.step.kernels.paths)
            and all(
                x.dtype is getattr(torch, p.dtype) and x.device == self.device
                for p in self.copied
                for x in [gradients[p.index].values]
            )
        )

    def _is_captured(self, store: TorchStore, call: Call) -> bool:
        """Whether a graph is ready. It is captured after some eager calls.

        A variable that moves to another address starts that count again.
        """
        tensors = store.read_all(self.step.variables)
        places = list(map(torch.Tensor.data_ptr, tensors))
        if places != self.places:
            self.places, self.calls, self.replay = places, 0, None
        self.calls += 1
        if self.replay is None and self.calls > _EAGER_CALLS:
            make = functools.partial(self._capture, store, call)
            self.replay = self.step.kernels.attempt("A CUDA graph", make)
            self.may_capture = self.replay is not None
        return self.replay is not None

    def _capture(self, store: TorchStore, call: Call) -> Callable[[], None]:
        self.copies = [
            torch.empty(
                p.shape, dtype=getattr(torch, p.dtype), device=self.device
            )
            for p in self.copied
        ]
        fixed = {p.index: Gradient(x) for p, x in zip(self.copied, self.copies)}
        call = call._replace(gradients=call.gradients | fixed)
        return capture(lambda: self._launch(store, call))

    def _replay(self, call: Call) -> None:
        assert self.replay is not None
        if self.copies:
            given = [call.gradients[p.index].values for p in self.copied]
            torch._foreach_copy_(self.copies, given)
        self.replay()

    def _launch(self, store: TorchStore, call: Call) -> None:
        with on_device.NumbersOnDevice():
            self.step(store, call)


class FixedScalars:
    """Tensors for a call's scalars, at the same addresses in every call."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.tensors: dict[str, Tensor] = {}
        self.numbers: dict[str, float] = {}
        self.is_in_a_graph = False

    def put(self, call: Call) -> Call:
        """Returns `call` with these tensors in place of its scalars."""
        given = call.values | {_SKIP: False if call.skip is None else call.skip}
        for name in given.keys() - self.tensors.keys():
            dtype = torch.bool if name == _SKIP else self.dtype
            self.tensors[name] = torch.zeros(
                (), dtype=dtype, device=self.device
            )
        # A user's graph has to record every write, and its replays overwrite
        # the tensors at times that are not known here.
        self.is_in_a_graph |= on_device.is_capturing()
        copied = {}
        for name, value in given.items():
            if isinstance(value, torch.Tensor):
                copied[name] = value
                self.numbers.pop(name, None)
            elif self.is_in_a_graph or self.numbers.get(name) != value:
                self.numbers[name] = value
                self.tensors[name].fill_(value)
        if _SKIP in copied:
            self.tensors[_SKIP].copy_(copied.pop(_SKIP))
        if copied:
            torch._foreach_copy_(
                [self.tensors[k] for k in copied], list(copied.values())
            )
        values = {name: self.tensors[name] for name in call.values}
        return call._replace(skip=self.tensors[_SKIP], values=values)


def capture(function: Callable[[], None]) -> Callable[[], None]:
    """Records the launches of `function` without running them."""
    # The graph allocates from a pool of its own, and during a capture torch
    # cannot give cached memory back to make room for it.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    with _without_gc(), torch.cuda.stream(torch.cuda.Stream()):
        # Other threads, such as a data loader's, may go on using the device.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
    return graph.replay


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Freeing an old graph would invalidate a capture (pytorch#161037)."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
