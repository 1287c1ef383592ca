"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from typing import Any

from keras import ops

from keras_optim import rules
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks


class AdagradRule(rules.Rule):
    scope = "entry"
    holds_rate = False
    keras_order = (("accumulator",),)

    def __init__(self, options: rules.Options) -> None:
        super().__init__(options)
        self.start = options.initial_accumulator_value

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {"accumulator": rules.Slot("squared", initial=self.start)}

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        h = rules.saturate(state["accumulator"]) + gradient * gradient
        step = hyper.learning_rate * gradient / ops.sqrt(h + hyper.epsilon)
        return step, {"accumulator": h}


@rules.register("adagrad", AdagradRule)
class Adagrad(rules.Optimizer):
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

    initial_accumulator_value = rules.Option(checks.NON_NEGATIVE)
    epsilon = rules.Hyper(checks.NON_NEGATIVE, floor=1e-37)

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
        super().__init__(**rules.passed(locals()))
