"""The scalars that the weights of one bucket share in one call."""

import collections
from collections.abc import Callable
from collections.abc import Hashable
from collections.abc import Mapping
from collections.abc import Sequence

from keras import ops

from keras_optim._contracts.kernel import Scalars
from keras_optim._routing.group import key_of
from keras_optim._state.bucket import rates_of
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._step import clocks
from keras_optim._step import decide
from keras_optim._step.call import Clipping
from keras_optim._step.call import Opened
from keras_optim._tensors import cast
from keras_optim._tensors import is_exactly
from keras_optim._tensors import times
from keras_optim._tensors import where
from keras_optim._types import Scalar
from keras_optim._types import Tensor


def by_weight(
    plan: Plan, opened: Opened, clipping: Clipping | None = None
) -> Callable[[Parameter], Scalars]:
    """A function that gives a weight's scalars. It works out each set once."""
    known: dict[Hashable, Scalars] = {}

    def scalars_of(parameter: Parameter) -> Scalars:
        if (rates := rates_of(parameter)) not in known:
            known[rates] = _scalars(plan, opened, clipping, parameter)
        return known[rates]

    return scalars_of


def _scalars(
    plan: Plan, opened: Opened, clipping: Clipping | None, parameter: Parameter
) -> Scalars:
    dtype = parameter.compute_dtype

    def typed(value: Scalar | None) -> Scalar | None:
        if value is None or decide.is_flag(value):
            return value
        return cast(value, dtype)

    hyper = {
        k: typed(x) for k, x in opened.hypers[parameter.recipe.name].items()
    }
    momentum = None
    if plan.use_ema:
        momentum = typed(opened.values["ema_momentum"])
        if plan.ema_start_step:
            has_started = opened.step > min(plan.ema_start_step, 2**31 - 1)
            momentum = momentum * cast(has_started, dtype)
    return Scalars(
        at_rates(hyper, plan, parameter, opened.values),
        typed(opened.scale),
        opened.step,
        typed(opened.values.get("clipvalue")),
        typed(clipping.factor) if clipping else None,
        clipping.norm if clipping else None,
        momentum,
    )


def example(parameter: Parameter, plan: Plan) -> Scalars:
    """Scalars of the form that `parameter` gets, to compile or test with."""

    def half() -> Tensor:
        return ops.full((), 0.5, parameter.compute_dtype)

    recipe = parameter.recipe
    values: dict[str, Scalar] = collections.defaultdict(half)
    hyper = recipe.hypers(values)
    if recipe.rule.shared_clock:
        clock = {name: half() for name in recipe.rule.clock}
        hyper |= clocks.tick(
            recipe.rule, clock, hyper | {"gradient_norm": half()}
        )
    if plan.clip:
        values[plan.clip] = half()
    step = ops.ones((), "int32")
    opened = Opened({}, values, step, step, half(), {recipe.name: hyper})
    clipping = Clipping(half(), values.get("global_clipnorm"))
    return _scalars(plan, opened, clipping, parameter)


def of_groups(
    values: Mapping[str, Scalar],
    names: Sequence[str],
    field: str,
    default: Scalar,
    dtype: str,
) -> Scalar:
    """The field of the last named group that sets it. -1 means not set."""
    for name in names:
        own = cast(values[key_of(name, field)], dtype)
        if isinstance(own, float):
            default = own if own >= 0 else default
        else:
            default = where(own >= 0, own, default)
    return default


def at_rates(
    hyper: dict[str, Scalar],
    plan: Plan,
    parameter: Parameter,
    values: Mapping[str, Scalar],
) -> dict[str, Scalar]:
    """A recipe's hyperparameters, with the rate and the decay of a group."""
    route, dtype = parameter.route, parameter.compute_dtype
    scale = of_groups(
        values,
        route.rate_groups,
        "learning_rate_scale",
        route.learning_rate_scale,
        dtype,
    )
    rate, own = times(hyper["learning_rate"], scale), route.weight_decay
    weight_decay = of_groups(
        values,
        route.decay_groups,
        "weight_decay",
        hyper["weight_decay"] if own is None else own,
        dtype,
    )
    is_off = plan.couples_decay or is_exactly(weight_decay, 0.0)
    decay = 0.0 if is_off else rate * weight_decay
    return hyper | {
        "learning_rate": rate,
        "weight_decay": weight_decay,
        "decay": decay,
        "may_decay": _may_decay(parameter, values),
    }


def _may_decay(parameter: Parameter, values: Mapping[str, Scalar]) -> Scalar:
    """0 where a group or an exclusion has set the weight's decay to 0."""
    route, dtype = parameter.route, parameter.compute_dtype
    fixed = 1.0 if route.weight_decay is None else route.weight_decay
    decay = of_groups(values, route.decay_groups, "weight_decay", fixed, dtype)
    return float(decay > 0) if isinstance(decay, float) else ops.sign(decay)
