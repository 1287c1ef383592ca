"""Adadelta (Zeiler, 2012)."""

from typing import Any

from keras import ops

from keras_optim import _checks as checks
from keras_optim._api.arguments import Hyper
from keras_optim._api.arguments import passed
from keras_optim._api.optimizer import Optimizer
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import Rule
from keras_optim._contracts.rule import Slot
from keras_optim._contracts.rule import State
from keras_optim._contracts.rule import export
from keras_optim._contracts.view import MatrixView
from keras_optim._types import Hyperparameter
from keras_optim._types import Tensor


class AdadeltaRule(Rule):
    family = "adadelta"
    hyperparameters = ("rho", "epsilon")
    is_entangled = True
    keras_order = (("velocity", "delta_velocity"),)

    def slots(self, layout: MatrixView) -> dict[str, Slot]:
        return {"velocity": Slot("squared"), "delta_velocity": Slot("squared")}

    def update(
        self, gradient: Tensor, state: State, hyper: Hypers, layout: MatrixView
    ) -> tuple[Tensor, State]:
        rho, epsilon = hyper.rho, hyper.epsilon
        v = rho * state["velocity"] + (1 - rho) * gradient * gradient
        u = state["delta_velocity"]
        delta = ops.sqrt(u + epsilon) * gradient / ops.sqrt(v + epsilon)
        u = rho * u + (1 - rho) * delta * delta
        return hyper.learning_rate * delta, {"velocity": v, "delta_velocity": u}


@export("adadelta", AdadeltaRule)
class Adadelta(Optimizer):
    """Adadelta. A drop-in for `keras.optimizers.Adadelta`.

    Args:
        learning_rate: The step size. The paper's is 1.
        rho: The decay of both averages, in [0, 1].
        epsilon: Added under both roots.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = Adadelta(1.0, rho=0.9)
    """

    rho = Hyper(checks.UP_TO_ONE)
    epsilon = Hyper(checks.NON_NEGATIVE)

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        rho: Hyperparameter = 0.95,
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
