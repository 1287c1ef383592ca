"""Advances a rule's clock, whether weights share it or each has its own."""

from collections.abc import Mapping

import numpy as np
from keras import ops

from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import Rule
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._types import Scalar
from keras_optim._types import State
from keras_optim._types import Tensor


def tick(rule: Rule, clock: State, hyper: Mapping[str, Scalar]) -> State:
    """What `rule.tick` returns, with NumPy's numbers as Python's."""
    return {
        name: x.item() if isinstance(x, np.generic) else x
        for name, x in rule.tick(clock, Hypers(hyper)).items()
    }


def as_stored(new: Scalar, old: Tensor) -> Tensor:
    """`new` as a tensor like `old`: no kernel can store a plain number."""
    if isinstance(new, float | int):
        return ops.zeros_like(old) + float(new)
    return cast(new, dtype_of(old))
