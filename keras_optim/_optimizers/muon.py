"""Muon (Jordan et al., 2024)."""

import math
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

from keras_optim import rules
from keras_optim._optimizers import muon_coefficients
from keras_optim._optimizers import normuon
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import Scalar
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks

_ADAM_ALIASES = {
    "beta_1": "adam_beta_1",
    "beta_2": "adam_beta_2",
    "learning_rate_scale": "adam_lr_ratio",
    "weight_decay_override": "adam_weight_decay",
}


class MuonRule(rules.OrthogonalRule):
    """Momentum, orthogonalised for each matrix of a weight.

        m = momentum * m + gradient                              # `before`
        X = momentum * m + gradient if nesterov else m

        X = X / frobenius_norm(X)                                # The step
        for a, b, c in coefficients:
            A = X @ X.T
            X = a * X + (b * A + c * A @ A) @ X

        weight -= learning_rate * scale(fan_in, fan_out) * X     # `after`

    The shared step runs the middle part, Newton-Schulz's iteration, on the
    matrices of many weights at once (`_linalg/newton_schulz.py`). It also
    applies the weight decay.
    """

    largest_gradient = 1e33
    holds_rate = False
    optional_slots = (normuon.SLOT,)

    def __init__(self, options: rules.Options) -> None:
        super().__init__(options)
        self.nesterov, self.normuon = options.nesterov, options.normuon
        self.scaling, self.rms_rate = options.scale, options.rms_rate
        self.dtype = options.ns_dtype
        self.coefficients = muon_coefficients.chosen(options)
        self.after_slots = (normuon.SLOT,) if self.normuon else ()

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        slots = {"momentum": rules.Slot("signed")}
        return slots | normuon.slots(view) if self.normuon else slots

    def before(
        self, gradient: Tensor, state: State, hyper: Hypers, view: MatrixView
    ) -> tuple[Tensor, State]:
        m = hyper.momentum * state["momentum"] + gradient
        direction = hyper.momentum * m + gradient if self.nesterov else m
        return direction, {"momentum": m}

    def strip_width(self, fan_in: int, fan_out: int) -> int | None:
        return self.options.strip_width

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
        if self.normuon:
            return normuon.gains(blocks, rates, state, view)
        return rates, {}

    def scale(self, fan_in: int, fan_out: int) -> float:
        if self.scaling == "original":
            return math.sqrt(max(1, fan_out / fan_in))
        if self.scaling == "spectral":
            return math.sqrt(fan_out / fan_in)
        if self.rms_rate is None:
            return 1.0
        return self.rms_rate * math.sqrt(max(fan_in, fan_out))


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
        model: The model whose layers and heads decide the routing. By default
            it is the compiled one, so a loop of your own has to pass it.
        scale: `"match_rms"`, `"original"` for `sqrt(max(1, out / in))`, or
            `"spectral"` for `sqrt(out / in)`.
        ns_coefficients: `"classic"`, `"polar_express"`, or one `(a, b, c)`
            per iteration.
        ns_dtype: The type to iterate in. `"auto"` is the fastest safe one on
            the device, and float32 without the fast path.
        normuon: Whether to even out the update over output neurons.
        strip_width: Each matrix's shorter side is cut into strips of at most
            this many rows or columns, which are orthogonalised each by itself.
            That is far cheaper for wide layers. `None` leaves matrices whole.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dense(1)])
    >>> model.compile(optimizer=Muon(learning_rate=3e-3), loss="mse")
    """

    non_rule_arguments = (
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
        checks.NON_NEGATIVE, named={None: 0.0, "auto": -1.0}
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
    strip_width = rules.Option(checks.optional(checks.integer(1)))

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
        strip_width: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**rules.passed(locals()))
        muon_coefficients.chosen(self)

    @classmethod
    def rule_aliases(cls, rule: str) -> Mapping[str, str]:
        return _ADAM_ALIASES if rule in ("adam", "adamw") else {}
