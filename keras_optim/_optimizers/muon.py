"""Muon (Jordan et al., 2024) and NorMuon (Li et al., arXiv:2510.05491)."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_optim import _checks as checks
from keras_optim._api.arguments import Hyper
from keras_optim._api.arguments import Option
from keras_optim._api.arguments import passed
from keras_optim._api.optimizer import Optimizer
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import Options
from keras_optim._contracts.rule import Rule
from keras_optim._contracts.rule import Slot
from keras_optim._contracts.rule import export
from keras_optim._contracts.view import MatrixView
from keras_optim._contracts.view import cut
from keras_optim._contracts.view import glue
from keras_optim._linalg import coefficients
from keras_optim._linalg import newton_schulz
from keras_optim._routing.router import Router
from keras_optim._routing.selection import check_globs
from keras_optim._tensors import choose
from keras_optim._tensors import dtype_of
from keras_optim._types import Columns
from keras_optim._types import Hyperparameter
from keras_optim._types import Orthogonalize
from keras_optim._types import Scalar
from keras_optim._types import Tensor

_NORMUON_BETA, _NORMUON_EPSILON = 0.95, 1e-10
_FOLLOWS = -1.0  # How `adam_weight_decay="auto"` is stored.


class MuonRule(Rule):
    family = "muon"
    hyperparameters = ("momentum",)
    on_matrices = orthogonalizes = True
    elementwise = False

    def __init__(self, options: Options) -> None:
        self.nesterov, self.normuon = options.nesterov, options.normuon
        self.scaling, self.rms_rate = options.scale, options.rms_rate
        self.coefficients = options.ns_coefficients
        if self.coefficients == "classic":
            row = (options.muon_a, options.muon_b, options.muon_c)
            self.coefficients = (row,) * options.ns_steps
        elif self.coefficients == "polar_express":
            self.coefficients = coefficients.polar_express(options.ns_steps)
        self.is_auto = options.ns_dtype == "auto"
        self.dtype = options.product_dtype(options.ns_dtype)

    def slots(self, layout: MatrixView) -> dict[str, Slot]:
        slots = {"momentum": Slot("signed")}
        if self.normuon:
            slots["neuron_velocity"] = Slot("exact", (sum(_neurons(layout)),))
        return slots

    def update_all(
        self,
        gradients: Sequence[Tensor],
        state: Columns,
        hyper: Hypers,
        layouts: Sequence[MatrixView],
        orthogonalize: Orthogonalize,
    ) -> tuple[list[Tensor], Columns]:
        beta, layout = hyper.momentum, layouts[0]
        momenta = [beta * m + g for m, g in zip(state["momentum"], gradients)]
        directions = momenta
        if self.nesterov:
            directions = [beta * m + g for m, g in zip(momenta, gradients)]
        dtype = self.dtype_for(gradients[0])
        blocks = iter(
            newton_schulz.on_blocks(
                [block for x in directions for block in layout.split(x)],
                lambda stack: orthogonalize(stack, self.coefficients, dtype),
            )
        )
        rates = [
            hyper.learning_rate * self.scale(n, m) for _, n, m in layout.blocks
        ]
        steps, velocities = [], []
        for i in range(len(gradients)):
            own = [next(blocks) for _ in layout.blocks]
            if self.normuon:
                own, v = _balance_neurons(
                    own, state["neuron_velocity"][i], layout
                )
                velocities.append(v)
            steps.append(layout.join([r * o for r, o in zip(rates, own)]))
        new = {"momentum": momenta, "neuron_velocity": velocities}
        return steps, {key: new[key] for key in state}

    def scale(self, fan_in: int, fan_out: int) -> float:
        if self.scaling == "original":
            return math.sqrt(max(1, fan_out / fan_in))
        if self.scaling == "spectral":
            return math.sqrt(fan_out / fan_in)
        if self.rms_rate is None:
            return 1.0
        return self.rms_rate * math.sqrt(max(fan_in, fan_out))

    def dtype_for(self, gradient: Tensor) -> str:
        """The type to iterate in. Who asks for float64 weights means it."""
        is_wide = self.is_auto and dtype_of(gradient) == "float64"
        return "float64" if is_wide else self.dtype

    def describe(self) -> str:
        return f"Newton-Schulz in {self.dtype}"


def _neurons(layout: MatrixView) -> list[int]:
    return [batch * fan_out for batch, _, fan_out in layout.blocks]


def _balance_neurons(
    blocks: Sequence[Tensor], velocity: Tensor, layout: MatrixView
) -> tuple[list[Tensor], Tensor]:
    """Evens out the columns of each matrix, and keeps the matrix's norm."""

    def norm(x: Tensor) -> Tensor:
        return ops.sqrt(ops.sum(x * x, axis=(1, 2), keepdims=True))

    balanced, velocities = [], []
    for o, v in zip(blocks, cut(velocity, _neurons(layout), axis=0)):
        square = ops.mean(o * o, axis=1, keepdims=True)
        v = (
            _NORMUON_BETA * ops.reshape(v, square.shape)
            + (1 - _NORMUON_BETA) * square
        )
        even = o / (ops.sqrt(v) + _NORMUON_EPSILON)
        balanced.append(even * (norm(o) / (norm(even) + _NORMUON_EPSILON)))
        velocities.append(ops.reshape(v, (-1,)))
    return balanced, glue(velocities, axis=0)


def _check_ns_dtype(name: str, value: Any) -> str:
    if not isinstance(value, str | None):
        with contextlib.suppress(ValueError, TypeError):
            value = keras.backend.standardize_dtype(value)
    allowed = ("auto", "float16", "bfloat16", "float32", "float64")
    return checks.one_of(*allowed)(name, value)


@export("muon", MuonRule)
class Muon(Optimizer):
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
        ns_steps: The number of Newton-Schulz iterations.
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

    adam_beta_1 = Hyper(checks.BELOW_ONE)
    adam_beta_2 = Hyper(checks.BELOW_ONE)
    adam_weight_decay = Hyper(
        checks.NON_NEGATIVE, words={None: 0.0, "auto": _FOLLOWS}
    )
    adam_lr_ratio = Hyper(checks.NON_NEGATIVE)
    epsilon = Hyper(checks.NON_NEGATIVE)
    momentum = Hyper(checks.BELOW_ONE)
    nesterov = Option(checks.flag)
    exclude_layers = Option(check_globs)
    exclude_embeddings = Option(checks.flag)
    muon_a = Option(checks.FINITE)
    muon_b = Option(checks.FINITE)
    muon_c = Option(checks.FINITE)
    ns_steps = Option(checks.integer(1))
    ns_coefficients = Option(coefficients.check)
    ns_dtype = Option(_check_ns_dtype)
    rms_rate = Option(checks.optional(checks.POSITIVE))
    scale = Option(checks.one_of("match_rms", "original", "spectral"))
    normuon = Option(checks.flag)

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
        super().__init__(**passed(locals()))

    def _router(self) -> Router:
        return dataclasses.replace(
            super()._router(),
            excluded=self.exclude_layers,
            tables_are_matrices=not self.exclude_embeddings,
        )

    def _aliases(self, rule: str) -> dict[str, str]:
        if rule not in ("adam", "adamw"):
            return {}
        return {"beta_1": "adam_beta_1", "beta_2": "adam_beta_2"}

    def _rates(
        self, rule: str, values: dict[str, Scalar]
    ) -> tuple[Scalar, Scalar]:
        rate, decay = super()._rates(rule, values)
        if not self._aliases(rule):
            return rate, decay
        own = values["adam_weight_decay"]
        return rate * values["adam_lr_ratio"], choose(
            own == _FOLLOWS, decay, own
        )

    def _rate_ratio(self, rule: str) -> float:
        is_scaled = self._aliases(rule) and not callable(self.adam_lr_ratio)
        return self.adam_lr_ratio if is_scaled else 1.0
