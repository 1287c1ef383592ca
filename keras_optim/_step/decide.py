"""What one call does: skip, accumulate, update, average."""

from typing import Any

from keras_optim._contracts.store import Store
from keras_optim._state.plan import Plan
from keras_optim._step.call import Call
from keras_optim._step.call import Decision
from keras_optim._step.call import Opened
from keras_optim._tensors import dtype_of
from keras_optim._types import Scalar
from keras_optim._types import Tensor


def decision(
    plan: Plan,
    call: Call,
    calls: Tensor,
    is_sound: Scalar,
    passes_over: Scalar | None,
) -> Decision:
    """`is_sound` says that the gradients and the scalars are finite."""
    counts = is_sound
    for veto in (call.skip, call.has_bad_index):
        if veto is not None:
            counts = counts & ~veto

    def every(updates: int | None) -> Scalar | None:
        if updates is None:
            return None
        period = updates * (plan.gradient_accumulation_steps or 1)
        return counts if period == 1 else counts & (calls % period == 0)

    return Decision(
        counts,
        every(1),
        every(plan.ema_update_frequency if plan.use_ema else None),
        every(plan.ema_overwrite_frequency if plan.use_ema else None),
        passes_over,
    )


def read(
    store: Store, plan: Plan, call: Call, opened: Opened, decided: Decision
) -> tuple[Opened, Decision, Scalar | None]:
    """Reads all flags at once where the store can, the rules' flags included.

    It returns `opened`, `decided` and `call.has_bad_index` with those values.
    """
    of_rules = {
        (recipe, name): value
        for recipe, values in opened.hypers.items()
        for name, value in values.items()
        if is_flag(value)
    }
    flags = decided._asdict() | {"has_bad_index": call.has_bad_index}
    of_step: dict[Any, Scalar] = {
        name: flag for name, flag in flags.items() if flag is not None
    }
    saves_work = plan.accumulates or bool(of_rules)
    known = store.read_flags(
        of_step | of_rules, saves_work or call.has_bad_index is not None
    )
    hypers = {
        recipe: {k: known.get((recipe, k), x) for k, x in values.items()}
        for recipe, values in opened.hypers.items()
    }
    return (
        opened._replace(hypers=hypers),
        Decision(*map(known.get, Decision._fields)),
        known.get("has_bad_index"),
    )


def is_flag(value: Scalar) -> bool:
    if isinstance(value, float | int):
        return isinstance(value, bool)
    return dtype_of(value) == "bool"
