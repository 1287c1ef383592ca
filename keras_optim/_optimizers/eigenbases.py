"""Shampoo's two factors of a matrix, and the bases of their eigenvectors.

The functions take the state of one block. Its `velocity`, and in SOAP its
`momentum`, stand in those bases.
"""

from collections.abc import Callable
from typing import TypeAlias

import keras
import numpy as np
from keras import ops

from keras_optim import rules
from keras_optim.rules import MatrixView
from keras_optim.rules import Scalar
from keras_optim.rules import State
from keras_optim.rules import Tensor

_SIDES = ("left", "right")
_PRIME = 46337  # The largest prime whose square fits into an int32.

BlockUpdate: TypeAlias = Callable[[State], tuple[Tensor, State]]


def slots(view: MatrixView, max_size: int) -> dict[str, rules.Slot]:
    """A factor and a basis for each side that is short enough."""
    found = {}
    for i, (batch, *sizes) in enumerate(view.blocks):
        for side, n in zip(_SIDES, sizes):
            if n <= max_size:
                shape = (batch, n, n)
                found[f"{side}_factor_{i}"] = rules.Slot("exact", shape)
                found[f"{side}_basis_{i}"] = rules.Slot(
                    "exact", shape, "identity"
                )
    return found


def by_block(
    update: BlockUpdate, state: State, view: MatrixView
) -> tuple[Tensor, State]:
    """Calls `update` on the state of each block, and joins what it returns."""
    parts = {
        k: view.split(x) for k, x in state.items() if not k.startswith(_SIDES)
    }
    results, states = [], []
    new: State = {}
    for i in range(len(view.blocks)):
        keys = {
            k.removesuffix(f"_{i}"): k for k in state if k.endswith(f"_{i}")
        }
        result, own = update(
            {name: state[key] for name, key in keys.items()}
            | {key: blocks[i] for key, blocks in parts.items()}
        )
        results.append(result)
        states.append(own)
        new |= {key: own[name] for name, key in keys.items()}
    new |= {
        k: view.join([own[k] for own in states])
        for k in parts
        if k in states[0]
    }
    return view.join(results), new


def next_phase(phase: Scalar, frequency: int) -> State:
    """The phase is 0 before the first update, then cycles from 1 upwards."""
    is_due = phase >= float(min(frequency, 2**31))
    return {
        "phase": ops.where(is_due, 0.0, phase) + 1,
        "is_first": phase == 0,
        "is_due": is_due,
    }


def advanced(
    state: State, gradient: Tensor, beta: Scalar, hyper: rules.Hypers
) -> State:
    """Averages the gradient into the factors, and renews the bases if due."""
    new = dict(state)
    for side, x in zip(_SIDES, (gradient, _transpose(gradient))):
        if (key := f"{side}_factor") in state:
            gram = rules.matmul((1 - beta) * x, _transpose(x))
            new[key] = beta * state[key] + gram
    return rules.branch(
        hyper.is_first,
        lambda: _first_bases(new),
        lambda: rules.branch(
            hyper.is_due, lambda: _refreshed(new), lambda: new
        ),
    )


def _first_bases(state: State) -> State:
    new = state | {
        k: ops.zeros_like(state[k])
        for k in ("momentum", "velocity")
        if k in state
    }
    for side in _SIDES:
        if f"{side}_factor" in state:
            new[f"{side}_basis"] = _eigenvectors(state[f"{side}_factor"])
    return new


def _eigenvectors(factor: Tensor) -> Tensor:
    """The eigenvectors by falling eigenvalue, with a definite null space.

    In the null space, rounding decides what a solver returns. So fixed vectors
    take those places, and QR makes them orthogonal to the others.
    """
    values, vectors = ops.eigh(_conditioned(factor))
    values, vectors = ops.flip(values, axis=1), ops.flip(vectors, axis=2)
    dtype = keras.backend.standardize_dtype(vectors.dtype)
    noise = 4 * factor.shape[1] ** 0.5 * float(np.finfo(dtype).eps)
    is_null = values < noise * values[:, :1]
    fixed = ops.cast(_generic_matrix(factor.shape[1]), dtype)
    return ops.qr(ops.where(is_null[:, None, :], fixed, vectors))[0]


def _generic_matrix(n: int) -> Tensor:
    """Integers that look random, and are the same on every backend."""
    index = ops.arange(n, dtype="int32")
    rows, columns = index[:, None], index[None, :]
    x = (7919 * rows + 6007 * columns + 1) % _PRIME
    for addend in (rows, columns, 0):
        x = (x * x + addend) % _PRIME
    return x - _PRIME // 2


def _refreshed(state: State) -> State:
    """One power iteration on each basis. The second moment is only permuted."""
    new = dict(state)
    for axis, side in enumerate(_SIDES, start=1):
        if (basis := state.get(f"{side}_basis")) is None:
            continue
        image = rules.matmul(_conditioned(state[f"{side}_factor"]), basis)
        order = ops.argsort(-ops.sum(basis * image, axis=1))
        image = ops.take_along_axis(image, order[:, None, :], axis=2)
        new[f"{side}_basis"] = ops.qr(image)[0]
        order = ops.expand_dims(order, 3 - axis)
        new["velocity"] = ops.take_along_axis(new["velocity"], order, axis=axis)
    if "momentum" in state:
        new["momentum"] = into_basis(
            out_of_basis(state["momentum"], state), new
        )
    return new


def _conditioned(factor: Tensor) -> Tensor:
    """Scales the factor for the solvers. Its eigenvectors stay the same."""
    factor = ops.where(ops.isfinite(factor), factor, 0.0)
    peak = ops.max(ops.abs(factor), axis=(1, 2), keepdims=True)
    return factor / rules.maximum(peak, 1e-30)


def _transpose(stack: Tensor) -> Tensor:
    return ops.transpose(stack, (0, 2, 1))


def into_basis(x: Tensor, state: State) -> Tensor:
    if "left_basis" in state:
        x = rules.matmul(_transpose(state["left_basis"]), x)
    if "right_basis" in state:
        x = rules.matmul(x, state["right_basis"])
    return x


def out_of_basis(x: Tensor, state: State) -> Tensor:
    if "left_basis" in state:
        x = rules.matmul(state["left_basis"], x)
    if "right_basis" in state:
        x = rules.matmul(x, _transpose(state["right_basis"]))
    return x
