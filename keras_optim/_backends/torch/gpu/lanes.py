"""Runs independent work side by side, so that the GPU is never half idle."""

import functools
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any
from typing import TypeVar

import torch

from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Kernel
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._types import State

LANES = 3
_Result = TypeVar("_Result")


def is_capturing() -> bool:
    return (
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


def side_by_side(jobs: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """The jobs' results. It forks only in a graph, where that is free.

    The caller must hold what the jobs read until this returns.
    """
    if len(jobs) < 2 or not is_capturing():
        return [job() for job in jobs]
    main = torch.cuda.current_stream()
    streams, results = _streams(main.device)[: len(jobs)], []
    for stream in streams:
        stream.wait_stream(main)
    try:
        for i, job in enumerate(jobs):
            with torch.cuda.stream(streams[i % len(streams)]):
                results.append(job())
    finally:
        for stream in streams:
            main.wait_stream(stream)
    return results


class SideBySide:
    """Kernels of one bucket, as one."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.kernels = kernels
        self.label = "; ".join(dict.fromkeys(k.label for k in kernels))

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        side_by_side(
            [
                functools.partial(k, store, gradients, scalars)
                for k in self.kernels
            ]
        )
        return {}


@functools.cache
def _streams(device: torch.device) -> list[Any]:
    return [torch.cuda.Stream(device) for _ in range(LANES)]
