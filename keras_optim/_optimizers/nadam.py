"""Nadam (Dozat, 2016), with Keras's warm-up of the momentum."""

import math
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

_WARMING = 0.96
_TERMS = 20  # The later terms of the series are below float32's precision.


class NadamRule(rules.Rule):
    scope = "entry"
    clock = {"beta_1_product": 1.0, "beta_2_power": 1.0, "coldness": 1.0}
    holds_rate = False
    keras_order = (("momentum", "velocity"),)
    keras_clock = ("beta_1_product",)

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {
            "momentum": rules.Slot("signed"),
            "velocity": rules.Slot("squared"),
        }

    def tick(self, clock: State, hyper: Hypers) -> State:
        coldness = clock["coldness"] * _WARMING
        now = hyper.beta_1 * (1 - coldness / 2)
        ahead = hyper.beta_1 * (1 - coldness * (_WARMING / 2))
        product = clock["beta_1_product"] * now
        p2 = clock["beta_2_power"] * hyper.beta_2
        root = (1 - p2) ** 0.5
        return {
            "beta_1_product": product,
            "beta_2_power": p2,
            "coldness": coldness,
            "of_momentum": root * ahead / (1 - product * ahead),
            "of_gradient": root * (1 - now) / (1 - product),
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
        ahead = hyper.of_momentum * m + hyper.of_gradient * gradient
        step = hyper.learning_rate * ahead / (ops.sqrt(v) + hyper.epsilon_hat)
        return step, {"momentum": m, "velocity": v}

    def clock_after(self, updates: Scalar, hyper: Hypers) -> dict[str, Scalar]:
        powers = rules.beta_powers(updates, hyper, "beta_2")
        # The warm-up's product of (1 - _WARMING**t / 2) over all t so far. The
        # power series of each factor's logarithm sums over t in closed form.
        logarithm = 0.0
        for k in range(1, _TERMS + 1):
            ratio = _WARMING**k
            logarithm -= (1 - ratio**updates) * (ratio / (1 - ratio) / k / 2**k)
        product = math.e**logarithm
        return powers | {
            "beta_1_product": hyper.beta_1**updates * product,
            "coldness": _WARMING**updates,
        }


@rules.register("nadam", NadamRule)
class Nadam(rules.Optimizer):
    """Adam with Nesterov's momentum. A drop-in for `keras.optimizers.Nadam`.

    Args:
        learning_rate: The step size.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the root of the corrected second moment.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = Nadam(2e-3)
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
