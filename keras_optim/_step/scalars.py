"""What a call has worked out so far, and from that each bucket's scalars."""

import collections
import functools
from collections.abc import Callable
from collections.abc import Mapping
from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from keras_optim._contracts.kernel import Scalars
from keras_optim._routing.group import key_of
from keras_optim._state.bucket import Rates
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._step import clocks
from keras_optim._step import decide
from keras_optim._tensors import cast
from keras_optim._tensors import is_exactly
from keras_optim._tensors import times
from keras_optim._types import Scalar
from keras_optim._types import Tensor


class Decision(NamedTuple):
    """All that one call knows apart from the gradients. It grows as it goes.

    Attributes:
        values: The optimizer's hyperparameters.
        hypers: Those of each recipe, with its clock advanced.
        scale: Turns a raw gradient into the one that is clipped.
        step: Counts this update, from 1.
        calls: Counts the unskipped calls, with this one.
        flags: What the call does.
        norms: The norm of each scaled gradient of this call.
        norm: The norm of the whole update's gradients.
        clip_factor: Under `global_clipnorm`.
    """

    values: dict[str, Scalar]
    hypers: decide.RuleHypers
    scale: Scalar
    step: Tensor
    calls: Tensor | None = None
    flags: decide.Flags = decide.Flags(None, None)
    norms: Tensor | None = None
    norm: Tensor | None = None
    clip_factor: Scalar | None = None

    def scalars(self, plan: Plan) -> Callable[[Rates], Scalars]:
        """A function that works out the scalars at some rates, once."""
        return functools.cache(functools.partial(self._at, plan))

    def _at(self, plan: Plan, rates: Rates) -> Scalars:
        def computed(value: Scalar | None) -> Scalar | None:
            if value is None or decide.is_flag(value):
                return value
            return cast(value, rates.compute_dtype)

        hyper = {k: computed(x) for k, x in self.hypers[rates.recipe].items()}
        momentum = None
        if plan.use_ema:
            momentum = self.values["ema_momentum"]
            if plan.ema_start_step:
                is_warm = self.step > min(plan.ema_start_step, 2**31 - 1)
                momentum = computed(momentum) * cast(
                    is_warm, rates.compute_dtype
                )
        return Scalars(
            at_rates(hyper, plan, rates, self.values),
            computed(self.scale),
            self.step,
            computed(self.values.get("clipvalue")),
            computed(self.clip_factor),
            self.norm,
            computed(momentum),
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
    decision = Decision(
        values,
        {recipe.name: hyper},
        half(),
        ops.ones((), "int32"),
        norm=half(),
        clip_factor=values.get("global_clipnorm"),
    )
    return decision.scalars(plan)(Rates.of(parameter))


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
    rates: Rates,
    values: Mapping[str, Scalar],
) -> dict[str, Scalar]:
    """A recipe's hyperparameters, with the rate and the decay of a group."""
    scale = of_groups(
        values,
        rates.rate_groups,
        "learning_rate_scale",
        rates.learning_rate_scale,
        rates.compute_dtype,
    )
    rate, own = times(hyper["learning_rate"], scale), rates.weight_decay
    weight_decay = of_groups(
        values,
        rates.decay_groups,
        "weight_decay",
        hyper["weight_decay"] if own is None else own,
        rates.compute_dtype,
    )
    is_off = plan.couples_decay or is_exactly(weight_decay, 0.0)
    decay = 0.0 if is_off else rate * weight_decay
    return hyper | {
        "learning_rate": rate,
        "weight_decay": weight_decay,
        "decay": decay,
    }
