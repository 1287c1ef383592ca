"""Schedule-Free AdamW (Defazio et al., arXiv:2405.15682).

The model holds y, between the iterate z and its average x.
"""

from collections.abc import Callable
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

_BETA_1 = checks.Range("a number in (0, 1]", lambda x: 0 < x <= 1)


class ScheduleFreeRule(rules.Rule):
    """Steps z as AdamW does, and moves y to match the new z and x.

    With `x = (1 - c) * x + c * z` and `y = beta_1 * x + (1 - beta_1) * z`, x
    follows from y and z and needs no slot. While `at_evaluation` is 1 the
    model holds x, and the update first goes back to y.
    """

    scope = "entry"
    owns_decay = True
    clock = {
        "count": 0.0,
        "beta_2_power": 1.0,
        "largest_rate": 0.0,
        "averaged_count": 0.0,
        "at_evaluation": 0.0,
    }
    keras_order = (("iterate", "velocity"),)
    keras_names = {"iterate": "momentum"}

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {
            "iterate": rules.Slot("exact", initial="weight"),
            "velocity": rules.Slot("squared"),
        }

    def tick(self, clock: State, hyper: Hypers) -> State:
        count, before = clock["count"] + 1, clock["largest_rate"]
        warmup = count / rules.maximum(count, float(self.options.warmup_steps))
        # The average weights each iterate by the square of the largest rate so
        # far. `averaged` is the sum of those weights over the latest of them.
        largest = rules.maximum(before, hyper.learning_rate * warmup)
        ratio = ops.where(before > 0, before / largest, 1.0)
        averaged = clock["averaged_count"] * ratio * ratio + ops.sign(largest)
        p2 = clock["beta_2_power"] * hyper.beta_2
        return {
            "count": count,
            "beta_2_power": p2,
            "largest_rate": largest,
            "averaged_count": averaged,
            "at_evaluation": 0 * count,
            "x_to_y": clock["at_evaluation"] * (1 - hyper.beta_1),
            "warmup": warmup,
            "c": 1 / rules.maximum(averaged, 1.0),
            "bias_correction": (1 - p2) ** 0.5,
        }

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        beta_2, z, c = hyper.beta_2, state["iterate"], hyper.c
        v = beta_2 * state["velocity"] + (1 - beta_2) * gradient * gradient
        gap = rules.saturate(weight - z)
        to_y = hyper.x_to_y * gap
        correction = hyper.bias_correction
        direction = (
            correction * gradient / (ops.sqrt(v) + correction * hyper.epsilon)
        )
        move = hyper.learning_rate * direction + hyper.decay * (weight - to_y)
        iterate = rules.once(rules.saturate(z - hyper.warmup * move))
        step = (
            to_y
            + c * (gap - to_y)
            + (1 - hyper.beta_1 * (1 - c)) * (z - iterate)
        )
        return step, {"iterate": iterate, "velocity": v}

    def constrain(
        self,
        weight: Tensor,
        state: State,
        hyper: Hypers,
        constraint: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, State]:
        # x and y are means of the iterates, so the constraint has to hold z.
        # y then moves by z's share in it.
        z = constraint(state["iterate"])
        share = 1 - hyper.beta_1 * (1 - hyper.c)
        y = weight + share * (z - state["iterate"])
        return constraint(y), state | {"iterate": z}

    def evaluation_weight(
        self, weight: Tensor, state: State, hyper: Hypers
    ) -> Tensor:
        factor = (1 - hyper.at_evaluation) * (1 / hyper.beta_1 - 1)
        return weight + factor * (weight - state["iterate"])

    def training_weight(
        self, weight: Tensor, state: State, hyper: Hypers
    ) -> Tensor:
        factor = hyper.at_evaluation * (1 - hyper.beta_1)
        return weight - factor * (weight - state["iterate"])

    def clock_after(self, updates: Scalar, hyper: Hypers) -> dict[str, Scalar]:
        counts = dict.fromkeys(("count", "averaged_count"), updates)
        return counts | rules.beta_powers(updates, hyper, "beta_2")


@rules.register("schedule_free_adamw", ScheduleFreeRule)
class ScheduleFreeAdamW(rules.Optimizer):
    """AdamW that averages its iterates, in place of a decaying schedule.

    It takes the arguments of `keras.optimizers.ScheduleFreeAdamW`, and gives
    the results of its authors' package. The model holds the point at which
    gradients are taken. Evaluate and export under `averaged_weights()`, or
    train with `callbacks.AveragedWeights()`. The iterate ignores `state_dtype`.

    Args:
        learning_rate: The step size.
        beta_1: The average's share in the model's weights, in (0, 1].
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the root of the corrected second moment.
        warmup_steps: The updates over which the rate rises from 0.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = ScheduleFreeAdamW(2.5e-3, warmup_steps=100)
    """

    beta_1 = rules.Hyper(_BETA_1)
    beta_2 = rules.Hyper(checks.BELOW_ONE)
    epsilon = rules.Hyper(checks.NON_NEGATIVE, floor=1e-19)
    warmup_steps = rules.Option(checks.integer(0, 2**24))

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.0025,
        beta_1: Hyperparameter = 0.9,
        beta_2: Hyperparameter = 0.999,
        epsilon: Hyperparameter = 1e-8,
        warmup_steps: int = 0,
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
