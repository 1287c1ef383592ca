"""Stochastic gradient descent, with momentum."""

from typing import Any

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


class SGDRule(Rule):
    family = "sgd"
    hyperparameters = ("momentum",)
    keras_order = (("momentum",),)

    def __init__(self, options: Options) -> None:
        self.has_momentum = options.uses("momentum")
        self.nesterov = options.nesterov

    def slots(self, layout: MatrixView) -> dict[str, Slot]:
        return {"momentum": Slot("signed")} if self.has_momentum else {}

    def update(
        self, gradient: Tensor, state: State, hyper: Hypers, layout: MatrixView
    ) -> tuple[Tensor, State]:
        step = hyper.learning_rate * gradient
        if not self.has_momentum:
            return step, {}
        # As in Keras and MXNet, the rate is inside the momentum.
        m = hyper.momentum * state["momentum"] - step
        return step - hyper.momentum * m if self.nesterov else -m, {
            "momentum": m
        }


@export("sgd", SGDRule)
class SGD(Optimizer):
    """Gradient descent with momentum. A drop-in for `keras.optimizers.SGD`.

    Args:
        learning_rate: The step size.
        momentum: In [0, 1]. With 0 no state is kept.
        nesterov: Whether to use Nesterov's momentum.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = SGD(0.1, momentum=0.9, weight_decay_mode="clip_then_decay")
    """

    momentum = Hyper(checks.UP_TO_ONE)
    nesterov = Option(checks.flag)

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.01,
        momentum: Hyperparameter = 0.0,
        nesterov: bool = False,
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
