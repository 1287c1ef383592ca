"""Finds the rules whose state XLA cannot update in place without help."""

import keras

from keras_optim import _keras_internals as internals
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.view import MatrixView
from keras_optim._state.parameter import Parameter
from keras_optim._types import Scalar
from keras_optim._types import Tensor


def is_entangled(parameter: Parameter) -> bool:
    """Whether a slot's old value is needed other than through its next one.

    The rule is run on symbolic tensors to see that.
    """
    rule = parameter.rule
    if rule.scope not in ("entry", "tensor"):
        return True
    view = MatrixView((2, 2))
    weight, gradient = keras.KerasTensor((2, 2)), keras.KerasTensor((2, 2))
    try:
        old = {
            name: keras.KerasTensor(view.shape if s.shape is None else s.shape)
            for name, s in rule.slots(view).items()
        }
        step, new = rule.update(weight, gradient, old, _AnyHypers({}), view)
    except Exception:  # A user's rule may reject symbolic tensors in any way.
        return True
    return any(
        _reaches([step, *new.values()], old[name], avoiding=new[name])
        for name in old
    )


class _AnyHypers(Hypers):
    def __getattr__(self, name: str) -> Scalar:
        return keras.KerasTensor(())


def _reaches(results: list[Tensor], source: Tensor, avoiding: Tensor) -> bool:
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
