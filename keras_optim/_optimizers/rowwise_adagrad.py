"""FBGEMM's row-wise Adagrad: one number of state per row."""

from typing import Any

from keras import ops

from keras_optim import _checks as checks
from keras_optim._api.arguments import Hyper
from keras_optim._api.arguments import Option
from keras_optim._api.arguments import passed
from keras_optim._api.optimizer import Optimizer
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import Options
from keras_optim._contracts.rule import Rule
from keras_optim._contracts.rule import Slot
from keras_optim._contracts.rule import State
from keras_optim._contracts.rule import export
from keras_optim._contracts.view import MatrixView
from keras_optim._tensors import larger
from keras_optim._tensors import per_row
from keras_optim._tensors import reduce_rows
from keras_optim._types import Hyperparameter
from keras_optim._types import Tensor


class RowwiseAdagradRule(Rule):
    family = "rowwise_adagrad"
    hyperparameters = ("epsilon", "max_norm")
    elementwise = False
    lazy = True

    def __init__(self, options: Options) -> None:
        self.start = options.initial_accumulator_value
        self.limits_norm = options.uses("max_norm")

    def slots(self, layout: MatrixView) -> dict[str, Slot]:
        return {"accumulator": Slot("exact", layout.shape[:1], self.start)}

    def update(
        self, gradient: Tensor, state: State, hyper: Hypers, layout: MatrixView
    ) -> tuple[Tensor, State]:
        h = state["accumulator"] + reduce_rows(ops.mean, gradient * gradient)
        rate = hyper.learning_rate / (ops.sqrt(h) + hyper.epsilon)
        return per_row(rate, gradient) * gradient, {"accumulator": h}

    def project(self, weight: Tensor, hyper: Hypers) -> Tensor:
        if not self.limits_norm:
            return weight
        norm = ops.sqrt(reduce_rows(ops.sum, weight * weight))
        return weight * per_row(
            hyper.max_norm / larger(norm, hyper.max_norm), weight
        )


@export("rowwise_adagrad", RowwiseAdagradRule)
class RowwiseAdagrad(Optimizer):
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

    epsilon = Hyper(checks.NON_NEGATIVE)
    initial_accumulator_value = Option(checks.NON_NEGATIVE)
    max_norm = Hyper(checks.NON_NEGATIVE, switch=True)

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.01,
        epsilon: Hyperparameter = 1e-8,
        initial_accumulator_value: float = 0.0,
        max_norm: Hyperparameter = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**passed(locals()))
