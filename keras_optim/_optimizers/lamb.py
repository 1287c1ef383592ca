"""LAMB (You et al., arXiv:1904.00962)."""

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


class LambRule(rules.Rule):
    clock = {"beta_1_power": 1.0, "beta_2_power": 1.0}
    holds_rate = False
    keras_order = (("momentum", "velocity"),)

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {
            "momentum": rules.Slot("signed"),
            "velocity": rules.Slot("squared"),
        }

    def tick(self, clock: State, hyper: Hypers) -> State:
        p1 = clock["beta_1_power"] * hyper.beta_1
        p2 = clock["beta_2_power"] * hyper.beta_2
        root = (1 - p2) ** 0.5
        return {
            "beta_1_power": p1,
            "beta_2_power": p2,
            "correction": root / (1 - p1),
            "epsilon_hat": hyper.epsilon * root,
        }

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        beta_1, beta_2 = hyper.beta_1, hyper.beta_2
        m = beta_1 * state["momentum"] + (1 - beta_1) * gradient
        v = beta_2 * state["velocity"] + (1 - beta_2) * gradient * gradient
        direction = m / (ops.sqrt(v) + hyper.epsilon_hat)
        # Keras decays first, so the trust ratio uses the decayed weight.
        size, length = (
            rules.norm(weight) * abs(1 - hyper.decay),
            rules.norm(direction),
        )
        trust = ops.where(
            (size > 0) & (length > 0),
            rules.saturate(size / length),
            hyper.correction,
        )
        step = hyper.learning_rate * (trust * direction)
        return step, {"momentum": m, "velocity": v}

    def clock_after(self, updates: Scalar, hyper: Hypers) -> dict[str, Scalar]:
        return rules.beta_powers(updates, hyper, "beta_1", "beta_2")


@rules.register("lamb", LambRule)
class Lamb(rules.Optimizer):
    """Adam's direction at each weight's own size.

    A drop-in for `keras.optimizers.Lamb`. As there, the decay is decoupled, and
    stays outside the trust ratio.

    Args:
        learning_rate: The norm of a step, over the norm of its weight.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the root of the corrected second moment.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = Lamb(1e-2, weight_decay=0.01)
    """

    beta_1 = rules.Hyper(checks.BELOW_ONE)
    beta_2 = rules.Hyper(checks.BELOW_ONE)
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
