"""Runs `keras.ops` code on an accelerator: exactly, and without waiting."""

import contextlib
from collections.abc import Callable
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from keras_optim._backends.torch.replicas import is_sharded
from keras_optim._types import Tensor
from keras_optim._types import Variable

_MAX_BRANCHES = 4
_PEEK_PERIOD = 8


def is_capturing() -> bool:
    """Whether launches are being recorded into a CUDA graph, and not run."""
    return (
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


@contextlib.contextmanager
def current(device: torch.device) -> Iterator[None]:
    """Triton launches on the current GPU, and Keras creates tensors on its own.

    Inside the block, both are `device`.
    """
    with torch.cuda.device(device), keras.device(str(device)):
        yield


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Keeps TF32 and bfloat16 out of float32 products."""
    switches = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    before = [switch.fp32_precision for switch in switches]
    if set(before) <= {"none", "ieee"}:
        yield
        return
    # torch has an older switch too, and refuses to run while the two differ.
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # The user has set only the newer ones.
        older = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for switch, precision in zip(switches, before):
            # "none" inherits the global setting, which may be where the old
            # value came from.
            switch.fp32_precision = "none"
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision


class DecompositionsOnCpu(TorchFunctionMode):
    """Runs decompositions on the CPU, for devices such as Apple's.

    torch lacks these operations on such devices.
    """

    _NAMES = {
        f"linalg_{x}"
        for x in ("eig", "eigh", "eigvalsh", "qr", "svd", "svdvals")
    }

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") not in self._NAMES:
            return function(*args, **(kwargs or {}))
        matrix, *others = args
        results = function(matrix.cpu(), *others, **(kwargs or {}))
        return tree_map_only(
            torch.Tensor, lambda x: x.to(matrix.device), results
        )


class NumbersOnDevice(TorchFunctionMode):
    """Fills a scalar in on the device, where an older Keras would copy it.

    Such a copy waits for the device, and a CUDA graph cannot hold it. In a
    trace it would leave a float64 constant, for which no kernel is made.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.as_tensor:
            x = args[0]
            if isinstance(x, np.ndarray) and not x.ndim and "dtype" in kwargs:
                x = x.item()
            if isinstance(x, int | float):
                return torch.full((), x, **kwargs)
        return function(*args, **kwargs)


class _Undecided(BaseException):
    """Raised when Python asks for a flag whose value is not chosen yet.

    It is no `Exception`, because Keras would wrap that in another.
    """


class _Answering(NumbersOnDevice):
    """Gives set answers when Python asks for the flags on a device."""

    def __init__(self, answers: Iterator[bool], may_ask: bool) -> None:
        super().__init__()
        self.answers, self.may_ask = answers, may_ask

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") == "__bool__":
            answer = next(self.answers, None)
            if answer is not None:
                return answer
            if self.may_ask:
                raise _Undecided(args[0])
        return super().__torch_function__(function, types, args, kwargs)


def without_waiting(schedule: Callable[[], Any]) -> Tensor:
    """The value of a schedule, with both sides of each `ops.cond` computed.

    That spares the host a wait for the condition. It is safe only for a pure
    function, which only Keras's own schedules are known to be.
    """

    def follow(answers: tuple[bool, ...]) -> Tensor:
        try:
            with _Answering(iter(answers), len(answers) < _MAX_BRANCHES):
                return keras.ops.convert_to_tensor(schedule())
        except _Undecided as question:
            flag = question.args[0].bool()
        sides = (follow((*answers, answer)) for answer in (True, False))
        return torch.where(flag, *sides)

    return follow(())


class Peeker:
    """Reads a counter at once on a CPU, and on CUDA once a copy has arrived."""

    def __init__(self) -> None:
        self.pending: tuple[int, Tensor, Any] | None = None

    def __call__(self, counter: Variable, tag: int) -> tuple[int, int] | None:
        value = counter.value
        value = value.to_local() if is_sharded(value) else value
        if value.is_cpu:
            return tag, value.item()
        if not value.is_cuda or tag % _PEEK_PERIOD or is_capturing():
            return None
        earlier = self.pending
        if earlier is not None and not earlier[2].query():
            return None
        host = torch.empty((), dtype=value.dtype, device="cpu", pin_memory=True)
        host.copy_(value, non_blocking=True)
        event = torch.cuda.current_stream(value.device).record_event()
        self.pending = tag, host, event
        return None if earlier is None else (earlier[0], earlier[1].tolist())
