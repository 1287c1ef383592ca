"""FTRL-Proximal (McMahan et al., 2013)."""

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


class FtrlRule(rules.Rule):
    scope = "entry"
    owns_decay = True
    keras_order = (("accumulator", "linear"),)

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        # Both slots stay exact: the weight is their quotient, and would take
        # on their rounding errors.
        start = self.options.initial_accumulator_value
        return {
            "accumulator": rules.Slot("exact", initial=start),
            "linear": rules.Slot("exact"),
        }

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        is_on, per_rate = _rate(hyper)
        decayed = weight * (1 - hyper.decay)
        before, linear = state["accumulator"], state["linear"]
        total = rules.saturate(before + is_on * gradient * gradient)
        growth = rules.saturate(
            (self._power(total) - self._power(before)) * per_rate
        )
        shrinkage = 2 * hyper.l2_shrinkage_regularization_strength
        change = rules.saturate(gradient + (shrinkage - growth) * decayed)
        linear = rules.once(rules.saturate(linear + is_on * change))
        return ops.zeros_like(weight), {"accumulator": total, "linear": linear}

    def project(
        self, weight: Tensor, state: State, hyper: Hypers, view: MatrixView
    ) -> Tensor:
        is_on, per_rate = _rate(hyper)
        linear, l1 = state["linear"], hyper.l1_regularization_strength
        curvature = (self._power(state["accumulator"]) + hyper.beta) * per_rate
        curvature = curvature + 2 * hyper.l2_regularization_strength
        excess = ops.sign(linear) * rules.maximum(ops.abs(linear) - l1, 0.0)
        solution = rules.saturate(-excess / rules.maximum(curvature, 1e-19))
        return is_on * solution + (1 - is_on) * weight

    def _power(self, x: Tensor) -> Tensor:
        exponent = -self.options.learning_rate_power
        return ops.sqrt(x) if exponent == 0.5 else rules.saturate(x**exponent)


def _rate(hyper: Hypers) -> tuple[Scalar, Scalar]:
    """Returns 1 if the rate is above 0 and else 0, and one over the rate."""
    divisor = rules.maximum(hyper.learning_rate, 1e-30)
    if isinstance(divisor, float):
        return float(hyper.learning_rate > 0), 1 / divisor
    return ops.sign(hyper.learning_rate), 1 / divisor


@rules.register("ftrl", FtrlRule)
class Ftrl(rules.Optimizer):
    """Follow the regularised leader. A drop-in for `keras.optimizers.Ftrl`.

    It computes each weight from its state, so it forgets the start. The state
    ignores `state_dtype`. At a rate of 0, weights and state stay as they are.

    Args:
        learning_rate: The step size.
        learning_rate_power: At most 0. Each entry's rate goes with this power
            of its sum of squares.
        initial_accumulator_value: Where each sum of squares starts.
        l1_regularization_strength: Pulls weights to exactly 0.
        l2_regularization_strength: The stabilising penalty.
        l2_shrinkage_regularization_strength: The penalty on magnitudes.
        beta: Added to each entry's divisor of the rate.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = Ftrl(0.1, l1_regularization_strength=0.01)
    """

    learning_rate_power = rules.Option(checks.NON_POSITIVE)
    initial_accumulator_value = rules.Option(checks.NON_NEGATIVE)
    l1_regularization_strength = rules.Hyper(checks.NON_NEGATIVE)
    l2_regularization_strength = rules.Hyper(checks.NON_NEGATIVE)
    l2_shrinkage_regularization_strength = rules.Hyper(checks.NON_NEGATIVE)
    beta = rules.Hyper(checks.NON_NEGATIVE)

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: Hyperparameter = 0.0,
        l2_regularization_strength: Hyperparameter = 0.0,
        l2_shrinkage_regularization_strength: Hyperparameter = 0.0,
        beta: Hyperparameter = 0.0,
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
