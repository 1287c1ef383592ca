"""The weights to evaluate with, outside a step."""

import contextlib
from collections.abc import Iterator
from collections.abc import Mapping

from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import Rule
from keras_optim._contracts.store import Store
from keras_optim._state import formats
from keras_optim._state.keys import AVERAGE
from keras_optim._state.keys import WEIGHT
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._step import average
from keras_optim._step.update import Update
from keras_optim._tensors import cast
from keras_optim._tensors import to_numpy
from keras_optim._types import Scalar
from keras_optim._types import State
from keras_optim._types import Tensor

NO_STEPS = (
    "No step can be taken inside `averaged_weights()`: it would be lost when "
    "the weights come back."
)


def has_own_point(rule: type[Rule]) -> bool:
    """Whether the rule names other weights to evaluate with."""
    return rule.evaluation_weight is not Rule.evaluation_weight


@contextlib.contextmanager
def swapped_in(
    store: Store, plan: Plan, values: Mapping[str, Scalar]
) -> Iterator[None]:
    """Holds those weights in the model, and then puts the others back."""
    parameters = [p for p in plan.parameters if not p.is_frozen]
    originals = [ops.copy(store.read(p.weight)) for p in parameters]
    calls = int(to_numpy(plan.counters.iterations))
    try:
        for parameter in parameters:
            if not parameter.is_overwritten:
                point = _evaluation_point(store, parameter, plan, values)
                store.write(parameter.weight, cast(point, parameter.dtype))
        yield
    finally:
        for parameter, original in zip(parameters, originals):
            store.write(parameter.weight, original)
    # A step that was compiled earlier runs without asking the optimizer.
    if int(to_numpy(plan.counters.iterations)) != calls:
        raise RuntimeError(
            f"{NO_STEPS} The weights are those from before the block, but the "
            "optimizer's state has moved on."
        )


def overwrite(store: Store, parameter: Parameter) -> None:
    """Makes the weight its average."""
    if not parameter.is_overwritten:
        weight = average.current(_stored(store, parameter))
        parameter.write(store, formats.encode_weight(weight, parameter.dtype))


def refresh(store: Store, parameter: Parameter) -> None:
    """Copies the weight, if it is frozen or has no average yet."""
    value_of = formats.decode_weight if parameter.is_frozen else average.current
    value = value_of(_stored(store, parameter))
    store.write(parameter.state[AVERAGE], ops.copy(value))


def move(
    store: Store, plan: Plan, values: Mapping[str, Scalar], to_evaluation: bool
) -> None:
    """Moves the weights of rules that keep track of the point they are at."""
    for recipe in plan.recipes.values():
        flag = recipe.clock.get("at_evaluation")
        if flag is None or bool(to_numpy(flag)) == to_evaluation:
            continue
        rule = recipe.rule
        point = (
            rule.evaluation_weight if to_evaluation else rule.training_weight
        )
        for p in plan.parameters:
            if p.recipe is recipe and not p.is_frozen:
                weight = point(*_as_rule_sees(store, p, plan, values))
                p.write(store, formats.encode_weight(weight, p.dtype))
        BACKEND.assign(flag, float(to_evaluation))


def _evaluation_point(
    store: Store,
    parameter: Parameter,
    plan: Plan,
    values: Mapping[str, Scalar],
) -> Tensor:
    if plan.use_ema:
        return average.current(_stored(store, parameter))
    seen = _as_rule_sees(store, parameter, plan, values)
    return parameter.rule.evaluation_weight(*seen)


def _as_rule_sees(
    store: Store,
    parameter: Parameter,
    plan: Plan,
    values: Mapping[str, Scalar],
) -> tuple[Tensor, State, Hypers]:
    stored = _stored(store, parameter)
    clock = {k: store.read(v) for k, v in parameter.recipe.clock.items()}
    clock |= {name: stored[key] for name, key in parameter.clock.items()}
    hyper = parameter.recipe.hypers(values) | clock
    return (
        formats.decode_weight(stored),
        Update(parameter, plan).decoded(stored),
        Hypers({k: cast(x, parameter.compute_dtype) for k, x in hyper.items()}),
    )


def _stored(store: Store, parameter: Parameter) -> State:
    return parameter.read(store, (WEIGHT, *parameter.state))
