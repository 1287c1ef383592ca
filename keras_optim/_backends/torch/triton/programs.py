"""A function of one weight, compiled by Triton to run on many at once."""

import functools
import hashlib
import linecache
import math
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.torch import on_device
from keras_optim._backends.torch import tracing
from keras_optim._backends.torch.triton import source
from keras_optim._backends.torch.triton import tiles
from keras_optim._contracts.kernel import Scalars
from keras_optim._step.kernels import Function
from keras_optim._step.passes import Pass
from keras_optim._types import State
from keras_optim._types import Tensor

Operands = Mapping[str, Sequence[Tensor]]
"""Stacks that a program reads or writes by name. See `source.Source`."""

OPTIONS = {"enable_fp_fusion": True}
"""From Triton 3.10 on, multiply-adds are fused only on request."""

_REDUCE = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


class Program:
    """Writes the function's results, or measures them.

    Args:
        function: Has the arguments of a pass.
        pass_: Says which stored tensors and scalars it gets.
        device: Where they are.
        operands: Further inputs and results. Only their strides are kept.
        measured: If given, the results are not written. Their squares are
            added up for each matrix or strip of these pieces.
    """

    def __init__(
        self,
        function: Function,
        pass_: Pass,
        device: torch.device,
        operands: Operands | None = None,
        measured: Sequence[tiles.Matrices] = (),
    ) -> None:
        self.pass_, self.device, self.measured = pass_, device, measured
        self.operands, view = dict(operands or {}), pass_.parameter.view
        self.specs = tracing.specs_of(pass_)
        given = dict.fromkeys(
            self.operands, tracing.Spec(view.shape, torch.float32)
        )
        self.function = function
        self.traced = tracing.trace(function, pass_, self.specs | given, device)
        text = source.Source(self.traced, view, self.specs, self.operands)
        self.stages = text.measuring(measured) if measured else text.writing()
        self._constants: dict[Any, Tensor] = {}

    def __call__(
        self,
        tensors: State,
        scalars: Scalars,
        operands: Operands | None = None,
        size: int | None = None,
    ) -> list[State]:
        """Launches every stage.

        Args:
            tensors: The tables of addresses by key, `source.INDICES` into
                them, `source.GATE`, and each weight's factor of clipping.
            scalars: Those that the weights share.
            operands: With the strides that the program was made for.
            size: A weight's size, if it has fewer rows than were traced.

        Returns:
            If it measures: for each piece, float64 sums by weight and matrix.
        """
        size = size or self.pass_.parameter.size
        values: dict[Any, Any] = tracing.named_scalars(scalars) | tensors
        for name, pieces in (operands or {}).items():
            values |= {(name, i): x for i, x in enumerate(pieces)}
        count, measures = len(tensors[source.INDICES]), []
        for stage in self.stages:
            programs = stage.tiling.programs(size)
            if stage.reductions:
                partial = values[source.PARTIAL] = torch.empty(
                    (len(stage.reductions), count, programs),
                    dtype=torch.float64 if self.measured else torch.float32,
                    device=self.device,
                )
            arguments = [self._tensor(k, values[k]) for k in stage.names]
            launch(stage, (programs, count), size, arguments)
            if isinstance(stage.tiling, tiles.Matrices):
                sums = partial.unflatten(2, (stage.tiling.count, -1)).sum(3)
                measures.append(dict(zip(self.traced.outputs, sums)))
            elif stage.reductions:
                for (name, kind), parts in zip(stage.reductions, partial):
                    values[name] = _REDUCE[kind](parts, 1)
        return measures

    def _tensor(self, name: Any, value: Any) -> Tensor:
        spec = self.traced.inputs.get(name)
        if isinstance(value, torch.Tensor):
            is_scalar = spec and not value.dim()
            return value.to(spec.dtype) if spec and is_scalar else value
        key = (value, torch.bool if spec is None else spec.dtype)
        if key not in self._constants:
            tensor = tracing.as_tensor(*key, self.device)
            # During a capture the tensor is not filled yet, so it cannot be
            # cached.
            if on_device.is_capturing():
                return tensor
            self._constants[key] = tensor
        return self._constants[key]


def launch(
    stage: source.Stage,
    grid: tuple[int, int],
    size: int,
    arguments: Sequence[Tensor],
) -> None:
    if math.prod(grid):
        jitted(stage.text)[grid](
            size, *arguments, num_warps=stage.tiling.warps, **OPTIONS
        )


@functools.cache
def jitted(text: str) -> Any:
    """Triton reads a kernel's source as a traceback does, by its file name."""
    import triton

    name = f"<keras_optim {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)
    scope = {"tl": triton.language, "__name__": __name__}
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["kernel"])
