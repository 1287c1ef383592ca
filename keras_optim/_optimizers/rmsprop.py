"""RMSprop (Hinton, 2012), plain and centered (Graves, 2013)."""

from typing import Any

from keras import ops

from keras_optim import rules
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks


class RMSpropRule(rules.Rule):
    scope = "entry"
    optional_slots = ("momentum",)
    # Rounding errors in the mean would add to the variance, and shrink the
    # step.
    float32_slots = ("mean",)
    keras_order = (("velocity",), ("momentum",), ("mean",))
    keras_names = {"mean": "average_gradient"}

    def __init__(self, options: rules.Options) -> None:
        super().__init__(options)
        self.has_momentum = self.holds_rate = options.uses("momentum")
        self.centered = options.centered

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        slots = {"velocity": rules.Slot("squared")}
        if self.has_momentum:
            slots["momentum"] = rules.Slot("signed")
        if self.centered:
            slots["mean"] = rules.Slot("signed")
        return slots

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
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


@rules.register("rmsprop", RMSpropRule)
class RMSprop(rules.Optimizer):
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

    rho = rules.Hyper(checks.UP_TO_ONE)
    momentum = rules.Hyper(checks.UP_TO_ONE)
    epsilon = rules.Hyper(checks.POSITIVE, floor=1e-37)
    centered = rules.Option(checks.flag)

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
        super().__init__(**rules.passed(locals()))
