"""Finds the rules whose state XLA cannot update in place without help."""

from typing import NamedTuple

import keras

from keras_optim import _keras_internals as internals
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.view import MatrixView
from keras_optim._state.parameter import Parameter
from keras_optim._types import Scalar
from keras_optim._types import Tensor


class Entanglement(NamedTuple):
    """The slots whose old values are needed other than through their next.

    Attributes:
        late: Those that can be written once all else is.
        circular: Those of them that need an old value besides their own.
        copied: Those read from a copy anyway, as they start from the weight.
    """

    late: frozenset[str] = frozenset()
    circular: frozenset[str] = frozenset()
    copied: frozenset[str] = frozenset()


def find(parameter: Parameter) -> Entanglement | None:
    """Runs the rule on symbolic tensors. None means that no order is known."""
    rule = parameter.rule
    if rule.scope not in ("entry", "tensor"):
        return None
    view, hyper = MatrixView((2, 2)), _AnyHypers({})
    weight, gradient = keras.KerasTensor((2, 2)), keras.KerasTensor((2, 2))
    try:
        slots = rule.slots(view)
        old = {
            name: keras.KerasTensor(view.shape if s.shape is None else s.shape)
            for name, s in slots.items()
        }
        step, new = rule.update(weight, gradient, old, hyper, view)
        moved = rule.project(weight - step, new, hyper, view)
    except Exception:  # A user's rule may reject symbolic tensors in any way.
        return None
    needed = {k for k in old if _reaches([moved], new[k])}
    tangled = frozenset(
        k
        for k in old
        if _reaches([moved, *new.values()], old[k], avoiding=new[k])
        or (k in needed and _is_recomputed(new[k]))
    )
    copied = frozenset(
        k for k in tangled & needed if slots[k].initial == "weight"
    )
    late = tangled - copied
    # Nothing puts these before or after the other writes.
    loose = [new[k] for k in old if k not in late | needed]
    if tangled and any(
        _reaches(loose, source) for source in (weight, *(old[k] for k in late))
    ):
        return None
    circular = frozenset(
        name
        for name in late
        for source in (weight, *(old[k] for k in old if k != name))
        if _reaches([new[name]], source)
    )
    return Entanglement(late, circular, copied)


class _AnyHypers(Hypers):
    def __getattr__(self, name: str) -> Scalar:
        return keras.KerasTensor(())


def _is_recomputed(tensor: Tensor) -> bool:
    """XLA does not read back the result of an operation on a single tensor."""
    call = internals.producer_of(tensor)
    inputs = call.input_tensors if call else []
    return len({id(x) for x in inputs if x.shape == tensor.shape}) == 1


def _reaches(
    results: list[Tensor], source: Tensor, avoiding: Tensor = None
) -> bool:
    pending, seen = list(results), {id(avoiding)}
    while pending:
        tensor = pending.pop()
        if id(tensor) not in seen:
            seen.add(id(tensor))
            if tensor is source:
                return True
            if call := internals.producer_of(tensor):
                pending += call.input_tensors
    return False
