"""What a kernel is called with."""

from collections.abc import Mapping
from typing import NamedTuple
from typing import TypeAlias

from keras_optim._types import Scalar
from keras_optim._types import Tensor


class Gradient(NamedTuple):
    """One weight's gradient.

    Attributes:
        values: For the whole weight, or for `rows`. None once the values are
            in the weight's accumulator.
        touched: For a lazy rule, which rows of `values` count. None means
            those that are not all zero, or with `rows`, all of them.
        rows: The table's row for each row of `values`. Entries that only pad
            the list repeat its first row, and are not touched.
        clip_factor: What `clipnorm` multiplies this gradient by.
    """

    values: Tensor = None
    touched: Tensor | None = None
    rows: Tensor | None = None
    clip_factor: Scalar = None


Gradients: TypeAlias = Mapping[int, Gradient]
"""Gradients by the index of their weight."""


class Scalars(NamedTuple):
    """What the weights of one bucket share in one call.

    Attributes:
        hyper: The rule's hyperparameters and clock, at the bucket's rates.
        scale: Turns a raw gradient into the one that is clipped.
        step: Counts this update, from 1.
        clip_value: The limit on each entry, under `clipvalue`.
        clip_factor: The factor of all weights, under `global_clipnorm`.
        norm: The norm of all gradients, once it is known.
        ema_momentum: 0 while the average only copies the weights.
    """

    hyper: dict[str, Scalar]
    scale: Scalar
    step: Tensor
    clip_value: Scalar | None = None
    clip_factor: Scalar | None = None
    norm: Tensor | None = None
    ema_momentum: Scalar | None = None
