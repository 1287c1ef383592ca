"""What one call does: skip, accumulate, update, average."""

from collections.abc import Mapping
from typing import Any
from typing import NamedTuple

from keras_optim._contracts.store import Store
from keras_optim._state.plan import Plan
from keras_optim._tensors import dtype_of
from keras_optim._types import Scalar
from keras_optim._types import Tensor

RuleHypers = dict[str, dict[str, Scalar]]
"""For each recipe, its hyperparameters and its clock."""


class Flags(NamedTuple):
    """Each is a boolean tensor, or a boolean where the store could read it.

    Attributes:
        counts: The call is not skipped.
        updates: It also completes an update.
        averages: The average moves after that update.
        overwrites: The weights become the average after it.
        has_bad_index: A sparse gradient lists a row that does not exist.
    """

    counts: Scalar
    updates: Scalar
    averages: Scalar | None = None
    overwrites: Scalar | None = None
    has_bad_index: Scalar | None = None


def decide(
    plan: Plan,
    is_sound: Scalar,
    calls: Tensor,
    skip: Tensor | None,
    has_bad_index: Tensor | None,
) -> Flags:
    """`calls` counts the unskipped calls, with this one."""
    counts = is_sound
    for veto in (skip, has_bad_index):
        if veto is not None:
            counts = counts & ~veto

    def every(updates: int | None) -> Scalar | None:
        if updates is None:
            return None
        period = updates * (plan.gradient_accumulation_steps or 1)
        return counts if period == 1 else counts & (calls % period == 0)

    return Flags(
        counts,
        every(1),
        every(plan.ema_update_frequency if plan.use_ema else None),
        every(plan.ema_overwrite_frequency if plan.use_ema else None),
        has_bad_index,
    )


def read(
    store: Store, plan: Plan, flags: Flags, hypers: RuleHypers
) -> tuple[Flags, RuleHypers]:
    """Reads the step's flags and the rules' at once, where the store can."""
    of_rules = {
        (recipe, name): value
        for recipe, values in hypers.items()
        for name, value in values.items()
        if is_flag(value)
    }
    of_step = {k: v for k, v in flags._asdict().items() if v is not None}
    saves_work = plan.accumulates or bool(of_rules)
    known: Mapping[Any, Scalar] = store.read_flags(
        of_step | of_rules, saves_work or flags.has_bad_index is not None
    )
    return Flags(**{name: known[name] for name in of_step}), {
        recipe: {k: known.get((recipe, k), x) for k, x in values.items()}
        for recipe, values in hypers.items()
    }


def is_flag(value: Scalar) -> bool:
    if isinstance(value, float | int):
        return isinstance(value, bool)
    return dtype_of(value) == "bool"
