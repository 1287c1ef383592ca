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
from keras_optim._step.call import Call
from keras_optim._tensors import cast
from keras_optim._tensors import is_exactly
from keras_optim._tensors import times
from keras_optim._types import Scalar
from keras_optim._types import Tensor


def by_weight(plan: Plan, call: Call) -> Callable[[Parameter], Scalars]:
    """A function that gives a weight's scalars. It works out each set once."""
    known: dict[Hashable, Scalars] = {}

    def scalars_of(parameter: Parameter) -> Scalars:
        if (rates := rates_of(parameter)) not in known:
            known[rates] = _scalars(plan, call, parameter)
        return known[rates]

    return scalars_of


def _scalars(plan: Plan, call: Call, parameter: Parameter) -> Scalars:
    dtype = parameter.compute_dtype

    def typed(value: Scalar | None) -> Scalar | None:
        if value is None or decide.is_flag(value):
            return value
        return cast(value, dtype)

    hyper = {k: typed(x) for k, x in call.hypers[parameter.recipe.name].items()}
    momentum = None
    if plan.use_ema:
        momentum = typed(call.values["ema_momentum"])
        if plan.ema_start_step:
            has_started = call.step > min(plan.ema_start_step, 2**31 - 1)
            momentum = momentum * cast(has_started, dtype)
    return Scalars(
        at_rates(hyper, plan, parameter, call.values),
        typed(call.scale),
        call.step,
        typed(call.values.get("clipvalue")),
        typed(call.clip_factor),
        call.norm,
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
        hyper |= clocks.tick(recipe.rule, clock, hyper)
    if plan.clip:
        values[plan.clip] = half()
    call = Call(
        {},
        values,
        step=ops.ones((), "int32"),
        scale=half(),
        hypers={recipe.name: hyper},
        norm=half(),
        clip_factor=values.get("global_clipnorm"),
    )
    return _scalars(plan, call, parameter)


def of_groups(
    values: Mapping[str, Scalar],
    names: Sequence[str],
    field: str,
    default: Scalar,
    dtype: str,
) -> Scalar:
    """The field of the last named group that has it. The others hold -1."""
    for name in names:
        own = cast(values[key_of(name, field)], dtype)
        if isinstance(own, float):
            default = own if own >= 0 else default
        else:
            default = ops.where(own >= 0, own, default)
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
    }
