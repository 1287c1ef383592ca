"""Checks of classes, weights and rules, before any state is created."""

import functools
import warnings
from typing import Any

import keras
from keras import ops

from keras_optim import _checks as checks
from keras_optim._arguments import arguments
from keras_optim._arguments.recipes import OPTIMIZERS
from keras_optim._backends import BACKEND
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._routing.selection import Candidates
from keras_optim._state.bucket import grouped
from keras_optim._state.keys import WEIGHT
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._step import scalars
from keras_optim._step.orthogonal.passes import After
from keras_optim._step.orthogonal.passes import Before
from keras_optim._step.update import Update
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._types import State

_FLOATS = ("float16", "bfloat16", "float32", "float64")


def check_weights(candidates: Candidates) -> None:
    for weight, path in zip(candidates.weights, candidates.paths):
        if dtype_of(weight) not in _FLOATS:
            raise ValueError(
                f"Variable '{path}' must be float16, bfloat16, float32 or "
                f"float64 to be trained. Received: dtype={dtype_of(weight)}"
            )


def check_class(cls: Any, base: Any) -> None:
    """Raises unless `cls` is a subclass of `base` that can take steps."""
    if not hasattr(cls, "_rule_name"):
        raise TypeError(
            f"{cls.__name__} has no rule. Decorate the class with "
            "`@rules.register(name, rule)`."
        )
    if cls.update_step is not base.update_step:
        raise TypeError(
            f"{cls.__name__} overrides `update_step`, which is never called "
            "here: all weights are updated together. Write its arithmetic as "
            "a rule, with `keras_optim.rules`."
        )


def check_attribute(cls: Any, name: str, value: Any) -> None:
    """Objects if `name` is a hyperparameter that only other optimizers have.

    A user's subclass may keep what it likes in its attributes.
    """
    if cls.__module__ != "keras_optim" or not any(
        isinstance(getattr(other, name, None), arguments.Hyper)
        for other in OPTIMIZERS.values()
    ):
        return
    declared = arguments.declared(cls).items()
    own = sorted(k for k, x in declared if isinstance(x, arguments.Hyper))
    message = (
        f"{cls.__name__} has no `{name}`, so assigning it has no effect. Its "
        f"hyperparameters are {own}. Received: {name}={value!r}"
    )
    if not hasattr(keras.optimizers, cls.__name__):
        raise ValueError(message)
    # Keras's class of this name accepts it, so a program has to go on running.
    warnings.warn(message, stacklevel=3)


def check_plan(plan: Plan) -> None:
    """Runs the user's code on zeros, so that it cannot fail within a step."""
    for parameter in plan.parameters:
        check_constraint(parameter)
    alike = grouped(plan.parameters, lambda p: (p.recipe.name, p.view, p.dtype))
    for parameter, *_ in alike:
        _check_declarations(parameter, plan)
        is_own = type(parameter.rule).__module__.startswith("keras_optim.")
        if parameter.size and not is_own:
            BACKEND.try_out(functools.partial(_update, parameter, plan))


def check_constraint(parameter: Parameter) -> None:
    if (constraint := parameter.weight.constraint) is None:
        return
    result = constraint(ops.cast(parameter.weight, parameter.compute_dtype))
    if shape_of(result) != parameter.shape:
        raise ValueError(
            f"The constraint of '{parameter.route.path}' must keep its shape, "
            f"{parameter.shape}. Received: {shape_of(result)}"
        )


def _check_declarations(parameter: Parameter, plan: Plan) -> None:
    rule, name = parameter.rule, type(parameter.rule).__name__
    slots = [format_.slot for format_ in parameter.formats.values()]
    shapes = [slot.shape for slot in slots if slot.shape]
    problem = None
    if rule.lazy and rule.scope not in ("entry", "row"):
        problem = "is lazy, so its `scope` must be 'entry' or 'row'"
    elif rule.lazy and parameter.starts_from_weight:
        problem = "is lazy, so no slot can start from the weight"
    elif rule.scope == "entry" and set(shapes) - {parameter.shape}:
        problem = "has the scope 'entry', so slots must have the weight's shape"
    elif rule.scope == "row" and {s[:1] for s in shapes} - {
        parameter.shape[:1]
    }:
        problem = "has the scope 'row', so slots must have the weight's rows"
    elif rule.owns_decay and plan.weight_decay_mode == "cautious":
        problem = "owns its decay, so `weight_decay_mode` cannot be 'cautious'"
    elif rule.optional_clock and (
        not rule.shared_clock
        or any(rule.clock.get(x) != 0 for x in rule.optional_clock)
    ):
        problem = "needs its `optional_clock` in a shared clock, at 0"
    elif isinstance(rule, OrthogonalRule):
        problem = _orthogonal_problem(rule, parameter)
    if problem:
        raise ValueError(f"{name} {problem}.")


def _orthogonal_problem(
    rule: OrthogonalRule, parameter: Parameter
) -> str | None:
    if checks.diverges(rule.coefficients):
        return "has `coefficients` under which singular values pass 10"
    for _, n, m in parameter.view.blocks:
        width = rule.strip_width(n, m)
        if width is not None and (type(width) is not int or width < 1):
            return (
                "must return None or a positive `int` from `strip_width`, "
                f"not {width!r}"
            )
    read = rule.after_reads(parameter.view)
    for name in (*read, *rule.after_slots, *rule.finish_slots):
        if name not in parameter.formats:
            return f"gives a part the slot `{name}`, which `slots` lacks"
    for name in rule.finish_slots:
        if name in rule.after_slots:
            return f"gives the slot `{name}` to both `after` and `finish`"
        if parameter.formats[name].slot.shape not in (
            None,
            (),
            parameter.shape,
        ):
            return (
                f"gives `finish` the slot `{name}`, so that must have the "
                "weight's shape or be a scalar"
            )
    return None


def _update(parameter: Parameter, plan: Plan) -> State:
    stored = {
        key: ops.zeros(shape, keras.backend.standardize_dtype(dtype))
        for key, shape, dtype, _ in plan.needed_state(parameter)
    }
    stored[WEIGHT] = ops.zeros(parameter.shape, parameter.dtype)
    gradient, example = (
        Gradient(stored[WEIGHT]),
        scalars.example(parameter, plan),
    )
    if not isinstance(parameter.rule, OrthogonalRule):
        return Update(parameter, plan)(stored, gradient, example)
    stored |= Before(parameter, plan)(stored, gradient, example)
    return After(parameter, plan)(stored, Gradient(), example)
