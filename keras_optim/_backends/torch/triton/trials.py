"""Data on which a generated kernel is tried."""

import math

import torch

from keras_optim._backends.torch import tracing
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._linalg.newton_schulz import WrongResult
from keras_optim._state import keys
from keras_optim._step import scalars as step_scalars
from keras_optim._step.passes import Pass
from keras_optim._types import Shape
from keras_optim._types import State
from keras_optim._types import Tensor

# A fused multiply-add may tip a value over the edge between two codes.
_STRAY_SHARE = 2e-3
_TOLERANCES = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10}


def stored(
    pass_: Pass, largest: int, random: torch.Generator
) -> tuple[State, int]:
    """The tensors of one weight, and its size.

    Past `largest` values, the first rows stand for all, if the pass allows.
    """
    parameter = pass_.parameter
    rows, columns = (
        math.prod(parameter.shape[:1]),
        math.prod(parameter.shape[1:]),
    )
    if pass_.scope in ("entry", "row") and not parameter.view.input_axes:
        rows = min(rows, max(largest // columns, 2))
    tensors = {
        key: _draw(
            key, (rows, *spec.shape[1:])[: len(spec.shape)], spec, random
        )
        for key, spec in tracing.specs_of(pass_).items()
    }
    return tensors, rows * columns


def _draw(
    key: str, shape: Shape, spec: tracing.Spec, random: torch.Generator
) -> Tensor:
    uniform = torch.rand(shape, generator=random, device=random.device)
    if key in (keys.WEIGHT, tracing.GRADIENT):
        return (2 * uniform - 1).to(spec.dtype)
    if spec.dtype in (torch.uint8, torch.int8, torch.int16):
        return (64 + 64 * uniform).to(spec.dtype)
    if not spec.dtype.is_floating_point:
        return torch.ones_like(uniform, dtype=spec.dtype)
    return (0.25 + uniform / 2).to(spec.dtype)


def arguments(pass_: Pass, drawn: State) -> tuple[Gradient, Scalars]:
    """What a pass takes besides the stored tensors."""
    scalars = step_scalars.example(pass_.parameter, pass_.plan)
    if not pass_.clips:
        scalars = scalars._replace(clip_factor=None)
    gradient = Gradient(
        drawn.get(tracing.GRADIENT),
        clip_factor=drawn.get(tracing.CLIP_FACTOR),
    )
    return gradient, scalars


def compare(key: str, actual: Tensor, expected: Tensor) -> None:
    tolerance = _TOLERANCES.get(actual.dtype, 1e-4)
    is_close = torch.isclose(
        actual.double(), expected.double(), tolerance, 1e-5, equal_nan=True
    )
    strays, size = int((~is_close).sum()), is_close.numel()
    if strays > _STRAY_SHARE * size:
        raise WrongResult(f"{strays} of {size} values of `{key}` are off")
