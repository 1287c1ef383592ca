"""Puts state that has been paired with the weights into their variables."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._migrations.remainders import OldRemainders
from keras_optim._saving.checkpoint import Arrays
from keras_optim._saving.checkpoint import Saved
from keras_optim._state.bucket import grouped
from keras_optim._state.formats import CODES
from keras_optim._state.formats import Format
from keras_optim._state.keys import NO_REMAINDER
from keras_optim._state.keys import REMAINDER
from keras_optim._state.keys import SAMPLES
from keras_optim._state.keys import SCALE
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable


def on_other_clocks(plan: Plan, paired: list[Saved]) -> list[list[Parameter]]:
    """Sets of weights that cannot go on sharing their recipe's clock.

    Fresh moments need a fresh bias correction, beside moments that are old.
    """
    clocks = {saved.parameter.index: saved.clock for saved in paired}

    def time_of(parameter: Parameter) -> tuple[float, ...]:
        own = clocks.get(parameter.index, {})
        starts = parameter.rule.clock.items()
        return tuple(float(own.get(name, start)) for name, start in starts)

    shared = [p for p in plan.parameters if p.recipe.clock]
    return [
        members
        for alike in grouped(shared, lambda p: p.recipe.name)
        for members in sorted(grouped(alike, time_of), key=len)[:-1]
    ]


def restore(plan: Plan, paired: list[Saved], remainders: OldRemainders) -> None:
    """Sets all of the plan's state: what is not saved starts fresh."""
    values: dict[int, Any] = {}
    for parameter, saved, clock in paired:
        arrays = dict(saved)
        for format_ in parameter.formats.values():
            if format_.key in arrays:
                arrays |= _converted(format_, arrays, parameter.compute_dtype)
                # A widened slot holds plain values, which scales of 0 mark.
                if format_.widened_from:
                    arrays.pop(format_.key + SCALE, None)
        for name, value in clock.items():
            if name in parameter.clock:
                arrays[parameter.clock[name]] = value
            else:
                values.setdefault(id(parameter.recipe.clock[name]), value)
        state = parameter.state.items()
        values |= {id(v): arrays[key] for key, v in state if key in arrays}
    for variable, fill in plan.starts:
        if id(variable) in values:
            BACKEND.assign(variable, values[id(variable)])
        else:
            BACKEND.assign(variable, fill(shape_of(variable), variable.dtype))
    remainders.take_among(plan, values)
    if (variable := plan.tracking.weight_samples) is not None:
        found = {x.parameter: x.arrays.get(SAMPLES) for x in paired}
        samples = np.zeros(shape_of(variable))
        for row, parameter in enumerate(plan.watched):
            if (saved_samples := found.get(parameter)) is not None:
                samples[:, row] = saved_samples
        BACKEND.assign(variable, samples)


def check_codes(plan: Plan, value_of: Callable[[Variable], Any]) -> None:
    """Refuses values of another `state_dtype`, which a cast would garble."""
    for parameter in plan.parameters:
        for format_ in parameter.formats.values():
            variable = parameter.state[format_.key]
            if not hasattr(value := value_of(variable), "dtype"):
                continue
            theirs = dtype_of(value)
            is_ours = theirs in (format_.dtype, format_.widened_from)
            if is_ours or not {theirs, format_.dtype} & set(CODES):
                continue
            if to_numpy(value).any():  # Zeros reset state of any type.
                raise ValueError(
                    f"Nothing was loaded: '{variable.path}' is {format_.dtype} "
                    f"and its value {theirs}. Use the `state_dtype` that it "
                    "was saved with. Only `.keras` and `.weights.h5` files are "
                    "converted."
                )


def _converted(
    ours: Format, arrays: Arrays, compute_dtype: str
) -> dict[str, Any]:
    """Converts a slot that was saved with another `state_dtype` to ours."""
    stored, scale = arrays[ours.key], arrays.get(ours.key + SCALE)
    scales: Any = None if scale is None else "row" if scale.shape else "tensor"
    theirs = Format(ours.key, ours.slot, dtype_of(stored), scales)
    if theirs == ours:
        return {}
    tensors = {
        key: ops.convert_to_tensor(arrays[key], dtype_of(arrays[key]))
        for key in theirs.keys
    }
    values = theirs.decode(tensors, compute_dtype)
    return ours.encode(values, ops.zeros((), "int32"), 0)


def with_either_rounding(
    plan: Plan, pairs: list[tuple[Variable, np.ndarray]]
) -> list[tuple[Variable, np.ndarray]]:
    """Lets a list that was made under one rounding fit the other."""
    other_shapes = {
        id(p.state[key]): shape
        for p in plan.parameters
        for key, shape in ((REMAINDER, ()), (NO_REMAINDER, p.shape))
        if key in p.state and (p.shape or key == NO_REMAINDER)
    }
    return [
        (v, np.zeros(shape_of(v), "int16"))
        if other_shapes.get(id(v)) == x.shape
        else (v, x)
        for v, x in pairs
    ]
