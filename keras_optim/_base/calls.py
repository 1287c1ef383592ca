"""Matches the arguments of `apply` and `stateless_apply` to the plan."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import keras

from keras_optim._backends import BACKEND
from keras_optim._base.handle import Handle
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._types import Tensor
from keras_optim._types import Variable


class NotBuiltError(ValueError, AttributeError):
    """It is an `AttributeError` too, as frameworks read every property."""


def not_built(what: str) -> NotBuiltError:
    return NotBuiltError(
        f"`{what}` needs a built optimizer. Train for a step, or call "
        "`optimizer.build(model.trainable_variables)`."
    )


def named(
    plan: Plan | None,
    weights: Sequence[Variable],
    positions_of: Callable[[Sequence[Variable]], list[int | None]],
) -> list[Parameter]:
    """The parameters of `weights`."""
    parameters, positions = _parameters(plan), positions_of(weights)
    if None in positions:
        weight = weights[positions.index(None)]
        raise _unknown(f"variable '{getattr(weight, 'path', weight.name)}'")
    return [parameters[i] for i in positions if i is not None]


def unfrozen(plan: Plan | None, count: int) -> list[Parameter]:
    """The parameters of `count` gradients that come without their weights."""
    found = [p for p in _parameters(plan) if not p.is_frozen]
    if count != len(found):
        raise _unknown(f"{count} variables for {len(found)} unfrozen ones")
    return found


def stateless_apply(
    optimizer: keras.optimizers.Optimizer,
    owner: Handle,
    state: Sequence[Tensor],
    grads: Sequence[Any],
    values: Sequence[Tensor],
    skip: Any,
) -> tuple[list[Tensor], list[Tensor]]:
    """Calls `apply` on values. `optimizer` is the `owner`, or wraps it."""
    weights = [p.weight for p in unfrozen(owner.plan, len(values))]
    own = optimizer.variables
    old_stores = owner.lifecycle.saver.old_stores
    mapping = [*zip(weights, values), *zip(own, state)]
    if len(own) - len(state) in old_stores.lacking:
        mapping += old_stores.stand_ins()
    elif len(own) != len(state):
        raise ValueError(
            "Argument `optimizer_variables` must hold one value for each "
            f"of the {len(own)} `optimizer.variables`. Received: "
            f"{len(state)} values"
        )
    with keras.StatelessScope(mapping) as scope:
        optimizer.apply(grads, weights, **given_skip(skip))
    variables = [*weights, *own[: len(state)]]
    new = BACKEND.hand_back([scope.get_current_value(v) for v in variables])
    return new[: len(weights)], new[len(weights) :]


def given_skip(skip: Any) -> dict[str, Any]:
    """The keyword `skip` if it is needed. An overridden `apply` may lack it."""
    return {} if skip is None else {"skip": skip}


def _parameters(plan: Plan | None) -> list[Parameter]:
    if plan is None:
        raise ValueError(
            "The optimizer must be built to take gradients without their "
            "variables. Call `optimizer.build(trainable_variables)` first."
        )
    return plan.parameters


def _unknown(received: str) -> ValueError:
    return ValueError(
        "Unknown variable: this optimizer can only update the variables that "
        "it was built with. They may be frozen later, but after unfreezing "
        f"others, compile with a new optimizer. Received: {received}"
    )
