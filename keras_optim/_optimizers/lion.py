"""Lion (Chen et al., arXiv:2302.06675)."""

from typing import Any

from keras import ops

from keras_optim import rules
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks


class LionRule(rules.Rule):
    scope = "entry"
    largest_gradient = 1e33
    holds_rate = False
    keras_order = (("momentum",),)

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {"momentum": rules.Slot("signed")}

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        m = state["momentum"]
        direction = ops.sign(hyper.beta_1 * m + (1 - hyper.beta_1) * gradient)
        m = hyper.beta_2 * m + (1 - hyper.beta_2) * gradient
        return hyper.learning_rate * direction, {"momentum": m}


@rules.register("lion", LionRule)
class Lion(rules.Optimizer):
    """Steps by the sign of momentum. A drop-in for `keras.optimizers.Lion`.

    Args:
        learning_rate: How far each entry moves in a step.
        beta_1: The momentum's share in the direction, in [0, 1].
        beta_2: The decay of the momentum, in [0, 1].
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = Lion(1e-4, weight_decay=0.5)
    """

    beta_1 = rules.Hyper(checks.UP_TO_ONE)
    beta_2 = rules.Hyper(checks.UP_TO_ONE)

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        beta_1: Hyperparameter = 0.9,
        beta_2: Hyperparameter = 0.99,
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
