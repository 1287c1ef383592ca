"""RMSprop (Hinton, 2012), plain and centered (Graves, 2013)."""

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


class RMSpropRule(Rule):
    family = "rmsprop"
    hyperparameters = ("rho", "momentum", "epsilon")
    keras_order = (("velocity",), ("momentum",), ("mean",))

    def __init__(self, options: Options) -> None:
        self.has_momentum = options.uses("momentum")
        self.centered = self.is_entangled = options.centered

    def slots(self, layout: MatrixView) -> dict[str, Slot]:
        slots = {"velocity": Slot("squared")}
        if self.has_momentum:
            slots["momentum"] = Slot("signed")
        if self.centered:
            slots["mean"] = Slot("signed")
        return slots

    def update(
        self, gradient: Tensor, state: State, hyper: Hypers, layout: MatrixView
    ) -> tuple[Tensor, State]:
        rho, new = hyper.rho, {}
        if self.centered:
            # This keeps the variance itself. The usual difference of two
            # averages goes negative under rounding, and the step to NaN.
            deviation = gradient - state["mean"]
            new["mean"] = state["mean"] + (1 - rho) * deviation
            v = rho * (state["velocity"] + (1 - rho) * deviation * deviation)
        else:
            v = rho * state["velocity"] + (1 - rho) * gradient * gradient
        step = hyper.learning_rate * gradient / ops.sqrt(v + hyper.epsilon)
        if self.has_momentum:
            step = new["momentum"] = hyper.momentum * state["momentum"] + step
        return step, new | {"velocity": v}

    def from_keras(self, state: State) -> State:
        if not self.centered:
            return state
        variance = state["velocity"] - state["mean"] ** 2
        return state | {"velocity": variance.clip(min=0)}


@export("rmsprop", RMSpropRule)
class RMSprop(Optimizer):
    """RMSprop. A drop-in for `keras.optimizers.RMSprop`.

    Args:
        learning_rate: The step size.
        rho: The decay of the average of squares, in [0, 1].
        momentum: In [0, 1]. With 0 no state is kept for it.
        epsilon: Added under the root.
        centered: Whether to divide by the standard deviation instead.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = RMSprop(1e-3, momentum=0.9, centered=True)
    """

    rho = Hyper(checks.UP_TO_ONE)
    momentum = Hyper(checks.UP_TO_ONE)
    epsilon = Hyper(checks.POSITIVE)
    centered = Option(checks.flag)

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        rho: Hyperparameter = 0.9,
        momentum: Hyperparameter = 0.0,
        epsilon: Hyperparameter = 1e-7,
        centered: bool = False,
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
