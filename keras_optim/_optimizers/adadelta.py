"""Adadelta (Zeiler, 2012)."""

from typing import Any

from keras import ops

from keras_optim import rules
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks


class AdadeltaRule(rules.Rule):
    scope = "entry"
    holds_rate = False
    # Rounding errors in either slot would feed back into the step and grow.
    float32_slots = ("velocity", "delta_velocity")
    keras_order = (("velocity", "delta_velocity"),)
    keras_names = {
        "velocity": "accumulated_grad",
        "delta_velocity": "accumulated_delta_var",
    }

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {
            "velocity": rules.Slot("squared"),
            "delta_velocity": rules.Slot("squared"),
        }

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        rho, epsilon = hyper.rho, hyper.epsilon
        v = rho * state["velocity"] + (1 - rho) * gradient * gradient
        u = state["delta_velocity"]
        delta = ops.sqrt(u + epsilon) * gradient / ops.sqrt(v + epsilon)
        u = rho * u + (1 - rho) * delta * delta
        return hyper.learning_rate * delta, {"velocity": v, "delta_velocity": u}


@rules.register("adadelta", AdadeltaRule)
class Adadelta(rules.Optimizer):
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

    rho = rules.Hyper(checks.UP_TO_ONE)
    epsilon = rules.Hyper(checks.NON_NEGATIVE, floor=1e-37)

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
        super().__init__(**rules.passed(locals()))
