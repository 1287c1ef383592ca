"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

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


class AdamRule(rules.Rule):
    scope = "entry"
    holds_rate = False
    optional_slots = ("max_velocity",)
    clock = {"beta_1_power": 1.0, "beta_2_power": 1.0}
    keras_order = (("momentum", "velocity"), ("max_velocity",))
    keras_names = {"max_velocity": "velocity_hat"}

    def __init__(self, options: rules.Options) -> None:
        super().__init__(options)
        self.amsgrad = options.amsgrad
        self.corrects_epsilon = options.epsilon_mode == "paper"
        self.shared_clock = options.use_global_beta_pow
        self.lazy = options.lazy

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        slots = {
            "momentum": rules.Slot("signed"),
            "velocity": rules.Slot("squared"),
        }
        return slots | (
            {"max_velocity": rules.Slot("squared")} if self.amsgrad else {}
        )

    def tick(self, clock: State, hyper: Hypers) -> State:
        # Running products stay right when a beta changes; beta ** t does not.
        p1 = clock["beta_1_power"] * hyper.beta_1
        p2 = clock["beta_2_power"] * hyper.beta_2
        root = (1 - p2) ** 0.5
        return {
            "beta_1_power": p1,
            "beta_2_power": p2,
            "correction": root / (1 - p1),
            "epsilon_hat": hyper.epsilon * root
            if self.corrects_epsilon
            else hyper.epsilon,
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
        new = {"momentum": m, "velocity": v}
        if self.amsgrad:
            v = new["max_velocity"] = rules.maximum(v, state["max_velocity"])
        rate = hyper.learning_rate * hyper.correction
        return rate * m / (ops.sqrt(v) + hyper.epsilon_hat), new

    def clock_after(self, updates: Scalar, hyper: Hypers) -> dict[str, Scalar]:
        return rules.beta_powers(updates, hyper, "beta_1", "beta_2")


@rules.register("adam", AdamRule)
class Adam(rules.Optimizer):
    """Adam. A drop-in for `keras.optimizers.Adam`.

    Args:
        learning_rate: The step size.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the root of the second moment.
        amsgrad: Whether to divide by the largest second moment so far.
        epsilon_mode: `"hat"` adds epsilon before bias correction, as Keras
            and MXNet do; `"paper"` after, as torch, optax and Paddle do.
        use_global_beta_pow: If false, each weight counts only the updates in
            which it had a gradient, as in torch and Paddle.
        lazy: Whether to change only the rows that a gradient touches.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = Adam(1e-3, epsilon=1e-8, epsilon_mode="paper")
    """

    beta_1 = rules.Hyper(checks.BELOW_ONE)
    beta_2 = rules.Hyper(checks.BELOW_ONE)
    epsilon = rules.Hyper(checks.NON_NEGATIVE, floor=1e-19)
    amsgrad = rules.Option(checks.flag)
    epsilon_mode = rules.Option(checks.one_of("hat", "paper"))
    use_global_beta_pow = rules.Option(checks.flag)
    lazy = rules.Option(checks.flag)

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        beta_1: Hyperparameter = 0.9,
        beta_2: Hyperparameter = 0.999,
        epsilon: Hyperparameter = 1e-7,
        amsgrad: bool = False,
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
        *,
        epsilon_mode: str = "hat",
        use_global_beta_pow: bool = True,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**rules.passed(locals()))


@rules.register("adamw", AdamRule)
class AdamW(Adam):
    """Adam with decoupled decay. A drop-in for `keras.optimizers.AdamW`.

    Args:
        weight_decay: Each update multiplies the weights, biases included, by
            `1 - learning_rate * weight_decay`. The rest is as for `Adam`.

    Example:

    >>> optimizer = AdamW(1e-3, weight_decay=0.1, state_dtype="sfp8")
    """

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        weight_decay: Hyperparameter = 0.004,
        beta_1: Hyperparameter = 0.9,
        beta_2: Hyperparameter = 0.999,
        epsilon: Hyperparameter = 1e-7,
        amsgrad: bool = False,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        epsilon_mode: str = "hat",
        use_global_beta_pow: bool = True,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**rules.passed(locals()))
