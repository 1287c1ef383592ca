"""Muon (Jordan et al., 2024) and NorMuon (Li et al., arXiv:2510.05491)."""

import math
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim import rules
from keras_optim._optimizers import muon_coefficients
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import Scalar
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks

_NORMUON_BETA, _NORMUON_EPSILON = 0.95, 1e-10
_FOLLOWS = -1.0  # How `adam_weight_decay="auto"` is stored.
_ADAMS = ("adam", "adamw")


class MuonRule(rules.OrthogonalRule):
    largest_gradient = 1e33
    holds_rate = False
    optional_slots = ("neuron_velocity",)

    def __init__(self, options: rules.Options) -> None:
        super().__init__(options)
        self.nesterov, self.normuon = options.nesterov, options.normuon
        self.scaling, self.rms_rate = options.scale, options.rms_rate
        self.dtype = options.ns_dtype
        self.coefficients = muon_coefficients.chosen(options)
        self.after_slots = ("neuron_velocity",) if self.normuon else ()

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        slots = {"momentum": rules.Slot("signed")}
        if self.normuon:
            neurons = sum(batch * fan_out for batch, _, fan_out in view.blocks)
            slots["neuron_velocity"] = rules.Slot("exact", (neurons,))
        return slots

    def before(
        self, gradient: Tensor, state: State, hyper: Hypers, view: MatrixView
    ) -> tuple[Tensor, State]:
        m = hyper.momentum * state["momentum"] + gradient
        direction = hyper.momentum * m + gradient if self.nesterov else m
        return direction, {"momentum": m}

    def after(
        self,
        blocks: Sequence[Tensor],
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[list[Scalar], State]:
        rates = [
            hyper.learning_rate * self.scale(n, m) for _, n, m in view.blocks
        ]
        if not self.normuon:
            return rates, {}
        gains, velocities, end = [], [], 0
        for block, rate, (batch, _, m) in zip(blocks, rates, view.blocks):
            start, end = end, end + batch * m
            v = ops.reshape(state["neuron_velocity"][start:end], (batch, 1, m))
            gain, v = _balance_neurons(block, v)
            gains.append(rate * gain)
            velocities.append(ops.reshape(v, (-1,)))
        return gains, {"neuron_velocity": ops.concatenate(velocities)}

    def scale(self, fan_in: int, fan_out: int) -> float:
        if self.scaling == "original":
            return math.sqrt(max(1, fan_out / fan_in))
        if self.scaling == "spectral":
            return math.sqrt(fan_out / fan_in)
        if self.rms_rate is None:
            return 1.0
        return self.rms_rate * math.sqrt(max(fan_in, fan_out))


def _balance_neurons(block: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Gains that even out each matrix's columns, and keep its norm."""

    def norm(column_squares: Tensor) -> Tensor:
        return ops.sqrt(ops.sum(column_squares, axis=2, keepdims=True))

    squares = ops.sum(block * block, axis=1, keepdims=True)
    v = _NORMUON_BETA * v + (1 - _NORMUON_BETA) / block.shape[1] * squares
    even = 1 / (ops.sqrt(v) + _NORMUON_EPSILON)
    evened = norm(squares * even * even)
    return even * (norm(squares) / (evened + _NORMUON_EPSILON)), v


def _check_ns_dtype(name: str, value: Any) -> str:
    allowed = ("auto", "float16", "bfloat16", "float32", "float64")
    return checks.one_of(*allowed)(name, checks.dtype_name(value))


@rules.register("muon", MuonRule)
class Muon(rules.Optimizer):
    """Orthogonalised momentum for hidden matrices, and AdamW for the rest.

    It takes the arguments of `keras.optimizers.Muon`. Attention and
    convolution kernels get Muon. Tables, heads, biases and scales get AdamW,
    the last two without decay. `summary()` shows the routing.

    Args:
        learning_rate: The step size. With the default `scale`, AdamW's rates
            carry over.
        adam_beta_1: `beta_1` of the AdamW part.
        adam_beta_2: `beta_2` of the AdamW part.
        adam_weight_decay: The AdamW part's decay. `"auto"` follows
            `weight_decay`, and `None` means none.
        epsilon: `epsilon` of the AdamW part.
        weight_decay: The decay of the matrices.
        exclude_layers: Patterns, as for `Group`, whose weights get AdamW.
        exclude_embeddings: Whether embedding tables get AdamW.
        muon_a: With `muon_b` and `muon_c`, the `"classic"` coefficients.
        adam_lr_ratio: Multiplies the AdamW part's learning rate.
        momentum: In [0, 1).
        ns_steps: The number of Newton-Schulz iterations, up to 1,000.
        nesterov: Whether to use Nesterov's momentum.
        rms_rate: The update's root mean square under `scale="match_rms"`.
            `None` leaves the orthogonal matrix unscaled.
        model: The model to be trained. Its layers settle what names and
            shapes cannot, such as several heads or none. It is never saved.
        scale: `"match_rms"`, `"original"` for `sqrt(max(1, out / in))`, or
            `"spectral"` for `sqrt(out / in)`.
        ns_coefficients: `"classic"`, `"polar_express"`, or one `(a, b, c)`
            per iteration.
        ns_dtype: The type to iterate in. `"auto"` is the fastest safe one on
            the device, and float32 without the fast path.
        normuon: Whether to even out the update over output neurons.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dense(1)])
    >>> model.compile(optimizer=Muon(learning_rate=3e-3), loss="mse")
    """

    host_arguments = (
        "adam_beta_1",
        "adam_beta_2",
        "adam_weight_decay",
        "adam_lr_ratio",
        "epsilon",
        "exclude_layers",
        "exclude_embeddings",
    )

    adam_beta_1 = rules.Hyper(checks.BELOW_ONE)
    adam_beta_2 = rules.Hyper(checks.BELOW_ONE)
    adam_weight_decay = rules.Hyper(
        checks.NON_NEGATIVE, named={None: 0.0, "auto": _FOLLOWS}
    )
    adam_lr_ratio = rules.Hyper(checks.NON_NEGATIVE)
    epsilon = rules.Hyper(checks.NON_NEGATIVE)
    momentum = rules.Hyper(checks.BELOW_ONE)
    nesterov = rules.Option(checks.flag)
    exclude_layers = rules.Option(checks.globs)
    exclude_embeddings = rules.Option(checks.flag)
    muon_a = rules.Option(checks.FINITE)
    muon_b = rules.Option(checks.FINITE)
    muon_c = rules.Option(checks.FINITE)
    ns_steps = rules.Option(checks.integer(1, 1000))
    ns_coefficients = rules.Option(muon_coefficients.check)
    ns_dtype = rules.Option(_check_ns_dtype)
    rms_rate = rules.Option(checks.optional(checks.POSITIVE))
    scale = rules.Option(checks.one_of("match_rms", "original", "spectral"))
    normuon = rules.Option(checks.flag)

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        adam_beta_1: Hyperparameter = 0.9,
        adam_beta_2: Hyperparameter = 0.999,
        adam_weight_decay: Hyperparameter = "auto",
        epsilon: Hyperparameter = 1e-7,
        weight_decay: Hyperparameter = 0.004,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        exclude_layers: str | Sequence[str] | None = None,
        exclude_embeddings: bool = True,
        muon_a: float = 3.4445,
        muon_b: float = -4.775,
        muon_c: float = 2.0315,
        adam_lr_ratio: Hyperparameter = 1,
        momentum: Hyperparameter = 0.95,
        ns_steps: int = 5,
        nesterov: bool = True,
        rms_rate: float | None = 0.2,
        *,
        model: Any = None,
        scale: str = "match_rms",
        ns_coefficients: str | Sequence[Sequence[float]] = "classic",
        ns_dtype: str = "auto",
        normuon: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**rules.passed(locals()))
        muon_coefficients.chosen(self)

    @classmethod
    def hosted_name(cls, rule: str, name: str) -> str:
        is_own = rule in _ADAMS and name in ("beta_1", "beta_2")
        return f"adam_{name}" if is_own else name

    @classmethod
    def hosted_rates(
        cls, rule: str, values: Mapping[str, Scalar]
    ) -> tuple[Scalar, Scalar]:
        rate, decay = super().hosted_rates(rule, values)
        if rule not in _ADAMS:
            return rate, decay
        own = values["adam_weight_decay"]
        follows = (abs(own) - own) / 2  # 1 for "auto", and else 0.
        return rate * values["adam_lr_ratio"], follows * decay + (own + follows)
