"""Stochastic gradient descent, with momentum."""

from typing import Any

from keras_optim import rules
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks


class SGDRule(rules.Rule):
    scope = "entry"
    largest_gradient = 1e30
    optional_slots = ("momentum",)
    keras_order = (("momentum",),)

    def __init__(self, options: rules.Options) -> None:
        super().__init__(options)
        self.has_momentum = options.uses("momentum")
        self.nesterov = options.nesterov

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {"momentum": rules.Slot("signed")} if self.has_momentum else {}

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        step = hyper.learning_rate * gradient
        if not self.has_momentum:
            return step, {}
        # As in Keras and MXNet, the rate is inside the momentum.
        m = hyper.momentum * state["momentum"] - step
        return step - hyper.momentum * m if self.nesterov else -m, {
            "momentum": m
        }


@rules.register("sgd", SGDRule)
class SGD(rules.Optimizer):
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

    momentum = rules.Hyper(checks.UP_TO_ONE)
    nesterov = rules.Option(checks.flag)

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
        super().__init__(**rules.passed(locals()))
