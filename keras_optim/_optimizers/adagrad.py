"""Adagrad (Duchi, Hazan and Singer, 2011)."""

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
from keras_optim._types import Hyperparameter
from keras_optim._types import Tensor


class AdagradRule(Rule):
    family = "adagrad"
    hyperparameters = ("epsilon",)
    keras_order = (("accumulator",),)

    def __init__(self, options: Options) -> None:
        self.start = options.initial_accumulator_value

    def slots(self, layout: MatrixView) -> dict[str, Slot]:
        return {"accumulator": Slot("squared", initial=self.start)}

    def update(
        self, gradient: Tensor, state: State, hyper: Hypers, layout: MatrixView
    ) -> tuple[Tensor, State]:
        h = state["accumulator"] + gradient * gradient
        step = hyper.learning_rate * gradient / ops.sqrt(h + hyper.epsilon)
        return step, {"accumulator": h}


@export("adagrad", AdagradRule)
class Adagrad(Optimizer):
    """Adagrad. A drop-in for `keras.optimizers.Adagrad`.

    Args:
        learning_rate: The step size.
        initial_accumulator_value: Where each sum of squares starts.
        epsilon: Added under the root.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = Adagrad(0.1, initial_accumulator_value=0.0)
    """

    initial_accumulator_value = Option(checks.NON_NEGATIVE)
    epsilon = Hyper(checks.NON_NEGATIVE)

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: Hyperparameter = 1e-7,
        weight_decay: Hyperparameter = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**passed(locals()))
