"""Checks each kernel on random data before it may touch a weight."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.torch import tracing
from keras_optim._backends.torch.products import TorchProducts
from keras_optim._backends.torch.triton import source
from keras_optim._backends.torch.triton import tiles
from keras_optim._backends.torch.triton import trials
from keras_optim._backends.torch.triton.programs import Program
from keras_optim._contracts.view import MatrixView
from keras_optim._linalg.newton_schulz import WrongResult
from keras_optim._state.formats import decode_weight
from keras_optim._state.keys import REMAINDER
from keras_optim._types import Tensor

_LARGEST = 2**22


def prove(program: Program) -> Program:
    """Returns `program`, if it agrees with its function run eagerly."""
    parameter, device = program.pass_.parameter, program.device
    random = torch.Generator(device).manual_seed(0)
    largest = parameter.size if program.operands else _LARGEST
    stored, size = trials.stored(program.pass_, largest, random)
    operands = {
        name: [_strided_like(x, random) for x in pieces]
        for name, pieces in program.operands.items()
    }
    gradient, scalars = trials.arguments(program.pass_, stored)
    given = {
        name: _joined(parameter.view, x).float() for name, x in operands.items()
    }
    expected = program.function(stored | given, gradient, scalars)
    expected = {key: x.clone() for key, x in expected.items()}

    tensors = {
        key: torch.tensor([0, x.data_ptr()], device=device)
        for key, x in stored.items()
    }
    if gradient.clip_factor is not None:
        tensors[tracing.CLIP_FACTOR] = gradient.clip_factor[None]
    tensors[source.INDICES] = torch.ones(1, dtype=torch.int32, device=device)
    tensors[source.GATE] = torch.ones((), dtype=torch.bool, device=device)
    measures = program(tensors, scalars, operands, size)
    if program.measured:
        for key, x in expected.items():
            for sums, own in zip(measures, program.measured, strict=True):
                block = x.reshape(1, 1, -1)
                if own.view.input_axes:
                    block = own.strips.cut(own.view.split(x)[own.piece])
                squares = block.double().square().sum((1, 2))
                trials.compare(key, sums[key][0], squares)
    else:
        actual = stored | {
            name: _joined(parameter.view, x) for name, x in operands.items()
        }
        for side in (actual, expected) if REMAINDER in expected else ():
            # A remainder's unit depends on its weight, so their sums are
            # compared.
            side[REMAINDER] = decode_weight(side)
        for key, x in expected.items():
            trials.compare(key, actual[key], x)
    return program


def prove_symmetric(
    kernel: Callable[..., Tensor], dtype: torch.dtype, device: torch.device
) -> Callable[..., Tensor]:
    """Returns `kernel`, if it agrees with torch on sides that end mid-tile."""
    random = torch.Generator(device).manual_seed(0)
    wide = torch.randn((2, 144, 208), generator=random, device=device) / 14
    wide = wide.to(dtype)
    square = (wide.float() @ wide.float().mT).to(dtype)
    square = square.tril() + square.tril(-1).mT
    arguments: Any
    for arguments in (
        (wide, None, None, 1.0, 1.0, 0.0),
        (wide.mT.contiguous().mT, None, None, 1.0, 1.0, 0.0),
        (square, square, square, 0.5, -2.0, 3.0),
    ):
        exact: Any = [
            x.double() if torch.is_tensor(x) else x for x in arguments
        ]
        expected, actual = TorchProducts().symmetric(*exact), kernel(*arguments)
        error = (actual - expected).abs().max() / expected.abs().max()
        if not (error < torch.finfo(dtype).eps and actual.equal(actual.mT)):
            raise WrongResult(f"a product is off by {error:.2g} of its size")
    return kernel


def _strided_like(pieces: Tensor, random: torch.Generator) -> Tensor:
    """Values for one weight, laid out as in `pieces`."""
    shape, strides = (1, *pieces.shape[1:]), pieces.stride()
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides))
    values = torch.rand(span, generator=random, device=random.device) + 0.5
    return values.to(pieces.dtype).as_strided(shape, strides)


def _joined(view: MatrixView, pieces: Sequence[Tensor]) -> Tensor:
    """The first weight's part of an operand, in the shape of the weight."""
    return view.join(
        [
            tiles.strips_in(block, x).join(x[0])
            for block, x in zip(view.blocks, pieces)
        ]
    )
