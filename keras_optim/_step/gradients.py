"""Checks the gradients of one call, and brings them into the step's form."""

import warnings
from collections.abc import Container
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim import _checks as checks
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.lookups import TableMark
from keras_optim._contracts.primitives import Primitives
from keras_optim._state.parameter import Parameter
from keras_optim._step import sparse
from keras_optim._tensors import dtype_of
from keras_optim._tensors import fits
from keras_optim._types import SparseRows
from keras_optim._types import Tensor


def collect(
    primitives: Primitives,
    grads: Sequence[Any],
    parameters: Sequence[Parameter],
) -> dict[int, Any]:
    """The gradients that are there, as tensors or `SparseRows`, by index."""
    if len(grads) != len(parameters):
        raise ValueError(
            "There must be one gradient, or None, per variable. Received: "
            f"{len(grads)} gradients for {len(parameters)} variables."
        )
    found, missing = {}, []
    for gradient, parameter in zip(grads, parameters):
        if gradient is None:
            missing.append(parameter.route.path)
        elif parameter.index in found:
            raise ValueError(
                f"Variable '{parameter.route.path}' is listed twice. Add up "
                "its gradients and pass it once."
            )
        elif (
            primitives.is_dense(gradient) and gradient.shape == parameter.shape
        ):
            found[parameter.index] = gradient
        else:
            found[parameter.index] = _converted(primitives, gradient, parameter)
    if not found:
        raise ValueError("No gradients provided for any variable.")
    if missing:
        warnings.warn(
            f"Gradients do not exist for variables {missing} when minimizing "
            "the loss. They are left as they are.",
            stacklevel=3,
        )
    return found


def standing_for_dense(
    primitives: Primitives,
    grads: Sequence[Any],
    parameters: Sequence[Parameter],
) -> list[int]:
    """The weights whose rows a lookup gave in place of a dense gradient.

    As in a dense gradient, a row of zeros (a masked id) touches nothing.
    """
    return [
        p.index
        for gradient, p in zip(grads, parameters)
        if p.rule.lazy
        if TableMark.of(p.weight)
        or (
            primitives.rows_stand_for_dense
            and not isinstance(gradient, SparseRows)
        )
    ]


def skip_flag(skip: Any) -> Tensor:
    flag = ops.convert_to_tensor(skip)
    if dtype_of(flag) != "bool" or any(size != 1 for size in flag.shape):
        raise checks.invalid("skip", "a boolean or a boolean scalar", skip)
    return ops.reshape(flag, ())


def prepare(
    primitives: Primitives,
    found: dict[int, Any],
    parameters: Sequence[Parameter],
    accumulates: bool,
    as_dense: Container[int],
) -> tuple[dict[int, Gradient | SparseRows], Tensor | None]:
    """Returns the step's gradients, and whether an index is out of range.

    A gradient stays sparse only if the step can work on its rows alone.
    `as_dense` is the result of `standing_for_dense`.
    """
    prepared: dict[int, Gradient | SparseRows] = {}
    in_range = []
    for index, gradient in found.items():
        if not isinstance(gradient, SparseRows):
            prepared[index] = Gradient(gradient)
            continue
        parameter = parameters[index]
        lazy = parameter.rule.lazy
        count = parameter.shape[0]
        in_range.append(sparse.in_range(gradient, count))
        gradient = sparse.sanitize(
            primitives, gradient, count, parameter.compute_dtype
        )
        if lazy and not accumulates and parameter.constraint is None:
            prepared[index] = gradient
        else:
            prepared[index] = sparse.densify(
                primitives,
                gradient,
                count,
                lazy and index not in as_dense,
            )
    return prepared, ~ops.all(ops.stack(in_range)) if in_range else None


def _converted(
    primitives: Primitives, gradient: Any, parameter: Parameter
) -> Any:
    path, shape = parameter.route.path, parameter.shape
    rows = (
        gradient
        if isinstance(gradient, SparseRows)
        else primitives.rows(gradient)
    )
    if rows is None:
        dense = primitives.dense(gradient, parameter.compute_dtype)
        if not fits(tuple(dense.shape), shape):
            raise ValueError(
                f"The gradient of '{path}' must have its shape, {shape}. "
                f"Received: shape={tuple(dense.shape)}"
            )
        return ops.reshape(dense, shape)
    indices = primitives.indices(rows.indices)
    values = primitives.dense(rows.values, parameter.compute_dtype)
    listed = tuple(indices.shape)
    if listed == (0,) and tuple(values.shape) == (0,):
        values = ops.reshape(values, (0, *shape[1:]))
    if (
        not shape
        or len(listed) != 1
        or "int" not in dtype_of(indices)
        or not fits(tuple(values.shape), listed + shape[1:])
    ):
        raise ValueError(
            f"A sparse gradient of '{path}', whose shape is {shape}, needs n "
            "integer indices and n rows of values. Received: indices of shape "
            f"{listed} and dtype {dtype_of(indices)}, values of shape "
            f"{tuple(values.shape)}"
        )
    return SparseRows(indices, values)
