"""FBGEMM's row-wise Adagrad: one number of state per row."""

import math
from typing import Any

from keras import ops

from keras_optim import rules
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks


class RowwiseAdagradRule(rules.Rule):
    scope = "row"
    lazy = True
    holds_rate = False

    def __init__(self, options: rules.Options) -> None:
        super().__init__(options)
        self.start = options.initial_accumulator_value
        self.limits_norm = options.uses("max_norm")

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {"accumulator": rules.Slot("exact", view.shape[:1], self.start)}

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        squares = _row_sums(gradient * gradient, view)
        h = state["accumulator"] + squares / math.prod(view.shape[1:])
        h = rules.saturate(h)
        rate = hyper.learning_rate / (ops.sqrt(h) + hyper.epsilon)
        return view.per_row(rate) * gradient, {"accumulator": h}

    def project(
        self, weight: Tensor, state: State, hyper: Hypers, view: MatrixView
    ) -> Tensor:
        if not self.limits_norm:
            return weight
        norm = ops.sqrt(_row_sums(weight * weight, view))
        limit = hyper.max_norm
        return weight * view.per_row(limit / rules.maximum(norm, limit))


def _row_sums(x: Tensor, view: MatrixView) -> Tensor:
    return ops.sum(x, axis=view.row_axes) if view.row_axes else x


@rules.register("rowwise_adagrad", RowwiseAdagradRule)
class RowwiseAdagrad(rules.Optimizer):
    """Adagrad for embedding tables, with 4 bytes of state per row.

    It changes only the rows that a gradient touches, decay included. Each
    entry of a vector is a row.

    Args:
        learning_rate: The step size.
        epsilon: Added to the root of a row's accumulator.
        initial_accumulator_value: Where each accumulator starts.
        max_norm: If set, a touched row is scaled down to this L2 norm.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = RowwiseAdagrad(0.05, max_norm=1.0)
    """

    epsilon = rules.Hyper(checks.NON_NEGATIVE, floor=1e-19)
    initial_accumulator_value = rules.Option(checks.NON_NEGATIVE)
    max_norm = rules.Hyper(checks.NON_NEGATIVE, switch=True)

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.01,
        epsilon: Hyperparameter = 1e-8,
        initial_accumulator_value: float = 0.0,
        max_norm: Hyperparameter = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**rules.passed(locals()))
