"""What one call does: skip, accumulate, update, average."""

from typing import Any

from keras_optim._contracts.store import Store
from keras_optim._state.plan import Plan
from keras_optim._step.call import Call
from keras_optim._tensors import dtype_of
from keras_optim._types import Scalar

_FLAGS = ("counts", "updates", "averages", "overwrites", "has_bad_index")


def with_flags(plan: Plan, call: Call, is_sound: Scalar) -> Call:
    """`is_sound` says that the gradients and the scalars are finite."""
    counts = is_sound
    for veto in (call.skip, call.has_bad_index):
        if veto is not None:
            counts = counts & ~veto

    def every(updates: int | None) -> Scalar | None:
        if updates is None:
            return None
        period = updates * (plan.gradient_accumulation_steps or 1)
        return counts if period == 1 else counts & (call.calls % period == 0)

    return call._replace(
        counts=counts,
        updates=every(1),
        averages=every(plan.ema_update_frequency if plan.use_ema else None),
        overwrites=every(
            plan.ema_overwrite_frequency if plan.use_ema else None
        ),
    )


def read(store: Store, plan: Plan, call: Call) -> Call:
    """Reads the step's flags and the rules' at once, where the store can."""
    of_rules = {
        (recipe, name): value
        for recipe, values in call.hypers.items()
        for name, value in values.items()
        if is_flag(value)
    }
    of_step: dict[Any, Scalar] = {
        k: getattr(call, k) for k in _FLAGS if getattr(call, k) is not None
    }
    saves_work = plan.accumulates or bool(of_rules)
    known = store.read_flags(
        of_step | of_rules, saves_work or call.has_bad_index is not None
    )
    hypers = {
        recipe: {k: known.get((recipe, k), x) for k, x in values.items()}
        for recipe, values in call.hypers.items()
    }
    return call._replace(hypers=hypers, **{k: known[k] for k in of_step})


def is_flag(value: Scalar) -> bool:
    if isinstance(value, float | int):
        return isinstance(value, bool)
    return dtype_of(value) == "bool"
