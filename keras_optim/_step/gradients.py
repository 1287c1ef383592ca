"""Checks the gradients of one call, and brings them into the step's form."""

import warnings
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim import _checks as checks
from keras_optim._backends import BACKEND
from keras_optim._state.plan import Parameter
from keras_optim._step import sparse
from keras_optim._step.sparse import Gradient
from keras_optim._tensors import dtype_of
from keras_optim._types import SparseRows
from keras_optim._types import Tensor


def collect(
    grads: Sequence[Any], entries: Sequence[Parameter]
) -> dict[int, Any]:
    """The gradients that are there, as tensors or `SparseRows`, by index."""
    if len(grads) != len(entries):
        raise ValueError(
            "There must be one gradient, or None, per variable. Received: "
            f"{len(grads)} gradients for {len(entries)} variables."
        )
    found, missing = {}, []
    for gradient, entry in zip(grads, entries):
        if gradient is None:
            missing.append(entry.route.path)
        elif entry.index in found:
            raise ValueError(
                f"Variable '{entry.route.path}' is listed twice. Add up its "
                "gradients and pass it once."
            )
        elif BACKEND.is_dense(gradient) and gradient.shape == entry.shape:
            found[entry.index] = gradient
        else:
            found[entry.index] = _converted(gradient, entry)
    if not found:
        raise ValueError("No gradients provided for any variable.")
    if missing:
        warnings.warn(
            f"Gradients do not exist for variables {missing} when minimizing "
            "the loss. They are left as they are.",
            stacklevel=3,
        )
    return found


def skip_flag(skip: Any) -> Tensor:
    flag = ops.convert_to_tensor(skip)
    if dtype_of(flag) != "bool" or any(size != 1 for size in flag.shape):
        raise checks.invalid("skip", "a boolean or a boolean scalar", skip)
    return ops.reshape(flag, ())


def prepare(
    found: dict[int, Any], entries: Sequence[Parameter], accumulates: bool
) -> tuple[dict[int, Gradient | SparseRows], Tensor | None]:
    """Returns the step's gradients, and whether an index is out of range.

    A gradient stays sparse only if the step can work on its rows alone.
    """
    prepared: dict[int, Gradient | SparseRows] = {}
    in_range = []
    for index, gradient in found.items():
        entry = entries[index]
        lazy = entry.rule.lazy
        if not isinstance(gradient, SparseRows):
            touched = (
                sparse.nonzero_rows(BACKEND.whole(gradient)) if lazy else None
            )
            prepared[index] = Gradient(gradient, touched)
            continue
        count = entry.shape[0]
        in_range.append(sparse.in_range(gradient, count))
        gradient = sparse.sanitize(gradient, count, entry.working)
        if lazy and not accumulates and entry.constraint is None:
            prepared[index] = gradient
        else:
            prepared[index] = sparse.densify(gradient, count, lazy)
    return prepared, ~ops.all(ops.stack(in_range)) if in_range else None


def _converted(gradient: Any, entry: Parameter) -> Any:
    path, shape = entry.route.path, entry.shape
    rows = (
        gradient if isinstance(gradient, SparseRows) else BACKEND.rows(gradient)
    )
    if rows is None:
        dense = BACKEND.dense(gradient, entry.working)
        if not _fits(tuple(dense.shape), shape):
            raise ValueError(
                f"The gradient of '{path}' must have its shape, {shape}. "
                f"Received: shape={tuple(dense.shape)}"
            )
        return ops.reshape(dense, shape)
    indices = BACKEND.indices(rows.indices)
    values = BACKEND.dense(rows.values, entry.working)
    listed = tuple(indices.shape)
    if listed == (0,) and tuple(values.shape) == (0,):
        values = ops.reshape(values, (0, *shape[1:]))
    if (
        not shape
        or len(listed) != 1
        or "int" not in dtype_of(indices)
        or not _fits(tuple(values.shape), listed + shape[1:])
    ):
        raise ValueError(
            f"A sparse gradient of '{path}', whose shape is {shape}, needs n "
            "integer indices and n rows of values. Received: indices of shape "
            f"{listed} and dtype {dtype_of(indices)}, values of shape "
            f"{tuple(values.shape)}"
        )
    return SparseRows(indices, values)


def _fits(actual: tuple[Any, ...], expected: tuple[Any, ...]) -> bool:
    """Compares shapes in which None is a size that is not known yet."""
    return len(actual) == len(expected) and all(
        a is None or b is None or a == b for a, b in zip(actual, expected)
    )
