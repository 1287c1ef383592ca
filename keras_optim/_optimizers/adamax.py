"""AdaMax (Kingma and Ba, 2015)."""

from typing import Any

from keras import ops

from keras_optim import rules
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import Scalar
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks


class AdamaxRule(rules.Rule):
    scope = "entry"
    clock = {"beta_1_power": 1.0}
    holds_rate = False
    keras_order = (("momentum", "norm"),)

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {"momentum": rules.Slot("signed"), "norm": rules.Slot("squared")}

    def tick(self, clock: State, hyper: Hypers) -> State:
        power = clock["beta_1_power"] * hyper.beta_1
        return {"beta_1_power": power, "correction": 1 / (1 - power)}

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        m = hyper.beta_1 * state["momentum"] + (1 - hyper.beta_1) * gradient
        u = rules.maximum(hyper.beta_2 * state["norm"], ops.abs(gradient))
        rate = hyper.learning_rate * hyper.correction
        return rate * m / (u + hyper.epsilon), {"momentum": m, "norm": u}

    def clock_after(self, updates: Scalar, hyper: Hypers) -> dict[str, Scalar]:
        return rules.beta_powers(updates, hyper, "beta_1")


@rules.register("adamax", AdamaxRule)
class Adamax(rules.Optimizer):
    """Adam under the maximum norm. A drop-in for `keras.optimizers.Adamax`.

    Args:
        learning_rate: The step size.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the largest magnitude, in [0, 1].
        epsilon: Added to that magnitude.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = Adamax(2e-3)
    """

    beta_1 = rules.Hyper(checks.BELOW_ONE)
    beta_2 = rules.Hyper(checks.UP_TO_ONE)
    epsilon = rules.Hyper(checks.NON_NEGATIVE, floor=1e-19)

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        beta_1: Hyperparameter = 0.9,
        beta_2: Hyperparameter = 0.999,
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
