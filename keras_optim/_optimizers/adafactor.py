"""Adafactor (Shazeer and Stern, arXiv:1804.04235)."""

import math
from typing import Any

from keras import ops

from keras_optim import rules
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import Scalar
from keras_optim.rules import Shape
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks


class AdafactorRule(rules.Rule):
    clock = {"count": 0.0}
    holds_rate = False
    keras_order = (("row_velocity", "column_velocity", "velocity"),)

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        if len(view.shape) < 2:
            return {"velocity": rules.Slot("squared")}
        *batch, rows, columns = view.shape
        return {
            "row_velocity": rules.Slot("exact", (*batch, rows)),
            "column_velocity": rules.Slot("exact", (*batch, columns)),
        }

    def tick(self, clock: State, hyper: Hypers) -> State:
        count = clock["count"] + 1
        return {
            "count": count,
            "share": count**hyper.beta_2_decay,
            "largest_rate": count**-0.5,
        }

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        def averaged(name: str, squares: Tensor) -> Tensor:
            share = hyper.share
            return (1 - share) * state[name] + share * (
                squares + hyper.epsilon_1
            )

        squares, root = gradient * gradient, math.sqrt(view.size)
        if "velocity" in state:
            new = {"velocity": averaged("velocity", squares)}
            direction = gradient / ops.sqrt(new["velocity"])
        else:
            rows = averaged("row_velocity", _mean(squares, -1))
            columns = averaged("column_velocity", _mean(squares, -2))
            new = {"row_velocity": rows, "column_velocity": columns}
            # The roots come first, as a quotient of squares may overflow.
            down = ops.sqrt(_mean(rows, -1))[..., None] / ops.sqrt(rows)
            across = 1 / ops.sqrt(columns)
            direction = gradient * down[..., None] * across[..., None, :]
        # Keras decays first, so the step is sized by the decayed weight.
        size = rules.norm(weight) * abs(1 - hyper.decay) / root
        excess = rules.norm(direction) / (root * hyper.clip_threshold)
        rate = -rules.maximum(-hyper.largest_rate, -hyper.learning_rate)
        rate *= rules.maximum(size, hyper.epsilon_2) / rules.maximum(
            excess, 1.0
        )
        return rate * direction, new

    def keras_shape(self, name: str, view: MatrixView) -> Shape | None:
        """Keras also saves the factors' product, and factors for vectors."""
        if name == "velocity":
            return view.shape
        return super().keras_shape(name, view) or ()

    def from_keras(self, state: State) -> State:
        is_factored = state["velocity"].ndim > 1
        kept = (
            ("row_velocity", "column_velocity")
            if is_factored
            else ("velocity",)
        )
        return {name: state[name] for name in kept}

    def clock_after(self, updates: Scalar, hyper: Hypers) -> dict[str, Scalar]:
        return {"count": updates}


def _mean(x: Tensor, axis: int) -> Tensor:
    return ops.sum(x, axis) / x.shape[axis]


@rules.register("adafactor", AdafactorRule)
class Adafactor(rules.Optimizer):
    """A second moment by rows and columns, and steps relative to the weight.

    A drop-in for `keras.optimizers.Adafactor`. An (m, n) matrix has m + n
    values of state, which ignore `state_dtype`.

    Args:
        learning_rate: A step's root mean square over its weight's. At update t
            it is at most `t ** -0.5`.
        beta_2_decay: At most 0. Update t has the share `t ** beta_2_decay` in
            the second moment.
        epsilon_1: Added to each squared gradient.
        epsilon_2: The least root mean square that a weight counts with.
        clip_threshold: The largest root mean square of the direction.
        relative_step: It has no effect, as in Keras: the step is always so.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = Adafactor(1e-2)
    """

    beta_2_decay = rules.Hyper(checks.NON_POSITIVE)
    epsilon_1 = rules.Hyper(checks.NON_NEGATIVE, floor=1e-30)
    epsilon_2 = rules.Hyper(checks.NON_NEGATIVE)
    clip_threshold = rules.Hyper(checks.POSITIVE)
    relative_step = rules.Option(checks.flag)

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        beta_2_decay: Hyperparameter = -0.8,
        epsilon_1: Hyperparameter = 1e-30,
        epsilon_2: Hyperparameter = 0.001,
        clip_threshold: Hyperparameter = 1.0,
        relative_step: bool = True,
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
