"""AutoMuon: Muon and Adam at fixed step sizes, on a schedule of their own."""

import numbers
import warnings
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim import rules
from keras_optim._optimizers.auto_muon import step_sizes
from keras_optim._optimizers.muon import Muon
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import Scalar
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks

_BETA_1, _BETA_2, _EPSILON = 0.7, 0.98, 1e-10
_WARMUP, _WARMUP_SHARE, _PAST_THE_END = 15.0, 0.05, 0.02
_PLATEAU, _DECAY = 700.0, 2.0
_FAR, _STEEP = 125.0, 10.0
_SMALLEST_RATE = 0.02


class _AutoRule(rules.Rule):
    """What both kinds of weights share. At update t, with a direction D:

        span = max(total_steps or t, 700)
        z -= rate * (sqrt(700 / span) * step_size * D + 2 / span * z)

    So a weight settles at the same norm in a run of any length.

    With `total_steps`, `rate` rises to `learning_rate` over 5% of the run and
    falls linearly to 0, and the model holds z. Without, it rises over 15
    updates and stays, and the model holds a point y that nears z's average x:

        x += 2 / (t + 1) * (z - x)
        y = x + share(t) * (z - x)

    The slot `lead` is z - x as it was before x moved. Being a difference, it
    stays valid when a user sets the weights.
    """

    owns_decay = True
    holds_rate = False
    optional_slots = ("lead",)
    shown_slots = ("step_size", "is_pretrained")
    clock = {"count": 0.0, "length": 0.0}

    def __init__(self, options: rules.Options) -> None:
        super().__init__(options)
        self.length = float(options.total_steps or 0)
        number = rules.Slot("exact", (), "build")
        self.shared_slots = dict.fromkeys(self.shown_slots, number)
        if not self.length:
            # Rounding errors would pile up over the thousands of steps that
            # the average spans.
            self.shared_slots["lead"] = rules.Slot("exact")

    def tick(self, clock: State, hyper: Hypers) -> State:
        # As any other schedule does, one of another length starts anew.
        is_same = clock["length"] == self.length
        before = ops.where(is_same, clock["count"], 0 * clock["count"])
        t = before + 1
        new = {"count": t, "length": 0 * t + self.length}
        if self.length:
            span: Scalar = max(self.length, _PLATEAU)
            warmup = max(_WARMUP_SHARE * self.length, 1.0)
            fall = (self.length + 1 - t) / (self.length + 1 - warmup)
            fall = ops.where(fall > 0, fall, 0 * t + _PAST_THE_END)
            rate = ops.where(t < warmup, t / warmup, fall)
        else:
            span = rules.maximum(t, _PLATEAU)
            rate = t / rules.maximum(t, _WARMUP)
            new |= {
                "kept_lead": rules.maximum(before - 1, 0.0) / t,
                "old_share": _share(before),
                "pull": 1 - before / (t + 1) * (1 - _share(t)),
            }
        return new | {
            "pace": rate * (_PLATEAU / span) ** 0.5,
            "decay_pace": rate * _DECAY / span,
        }

    def clock_after(self, updates: int, hyper: Hypers) -> dict[str, Scalar]:
        return {"count": float(updates), "length": self.length}

    def stepped(
        self, weight: Tensor, move: Tensor, state: State, hyper: Hypers
    ) -> tuple[Tensor, State]:
        """Decays and averages. `move` is what z would lose without decay."""
        is_fresh = (1 - state["is_pretrained"]) / 2
        decay = hyper.decay * hyper.decay_pace * is_fresh
        if self.length:
            return move + decay * weight, state
        # z - x loses `move`, and the decay of z = y + (1 - share) * (z - x).
        loss = move + decay * weight
        undecayed = 1 - decay * (1 - hyper.old_share)
        lead = rules.once(undecayed * hyper.kept_lead * state["lead"] - loss)
        # This is the old z - x. Reading the old slot would make XLA copy it.
        before = (lead + loss) * (1 / undecayed)
        step = hyper.old_share * before - hyper.pull * lead
        # At a rate of 0 nothing may move, not even towards the average.
        step = ops.where(hyper.learning_rate > 0, step, 0 * step)
        return step, state | {"lead": lead}


def _share(t: Tensor) -> Tensor:
    """z's share in the model's weights. It falls from 0.35 after 30 updates."""
    return 0.35 * (30 / rules.maximum(t, 30.0)) ** 0.3


class AutoMuonRule(_AutoRule, rules.OrthogonalRule):
    """D is Nesterov's momentum, orthogonalised in strips, at an RMS of 1."""

    def __init__(self, options: rules.Options) -> None:
        super().__init__(options)
        self.finish_slots, self.dtype = (*self.shared_slots,), options.ns_dtype

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {"momentum": rules.Slot("signed")} | self.shared_slots

    def tick(self, clock: State, hyper: Hypers) -> State:
        new = super().tick(clock, hyper)
        if self.length:
            return new | {"momentum": 0.85}
        # From 0.7 to 0.82, as the average does some of momentum's work.
        t = -rules.maximum(-rules.maximum(new["count"], 180.0), -500.0)
        return new | {"momentum": 1 - 4 / t**0.5}

    def before(
        self, gradient: Tensor, state: State, hyper: Hypers, view: MatrixView
    ) -> tuple[Tensor, State]:
        m = hyper.momentum * state["momentum"] + gradient
        return hyper.momentum * m + gradient, {"momentum": m}

    def strip_width(self, fan_in: int, fan_out: int) -> int | None:
        if self.options.strip_width != "auto":
            return self.options.strip_width
        return max(64, min(fan_in, fan_out) // 16)

    def after(
        self,
        blocks: Sequence[Tensor],
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[list[Scalar], State]:
        rate = hyper.learning_rate * hyper.pace
        return [rate * max(n, m) ** 0.5 for _, n, m in view.blocks], {}

    def finish(
        self, weight: Tensor, step: Tensor, state: State, hyper: Hypers
    ) -> tuple[Tensor, State]:
        return self.stepped(weight, state["step_size"] * step, state, hyper)


class AutoAdamRule(_AutoRule):
    """D is Adam's direction.

    Targets that are not normalised need a head thousands of times its first
    size. So an entry of the head steps in proportion to its value once it has
    gone far, or at once under a gradient that only such targets give.
    """

    scope = "entry"
    clock = _AutoRule.clock | {"beta_1_power": 1.0, "beta_2_power": 1.0}

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {
            "momentum": rules.Slot("signed"),
            "velocity": rules.Slot("squared"),
            "can_grow": rules.Slot("exact", (), "build"),
        } | self.shared_slots

    def tick(self, clock: State, hyper: Hypers) -> State:
        p1 = clock["beta_1_power"] * _BETA_1
        p2 = clock["beta_2_power"] * _BETA_2
        return super().tick(clock, hyper) | {
            "beta_1_power": p1,
            "beta_2_power": p2,
            "correction": (1 - p2) ** 0.5 / (1 - p1),
        }

    def clock_after(self, updates: int, hyper: Hypers) -> dict[str, Scalar]:
        return super().clock_after(updates, hyper) | {
            "beta_1_power": _BETA_1**updates,
            "beta_2_power": _BETA_2**updates,
        }

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        m = _BETA_1 * state["momentum"] + (1 - _BETA_1) * gradient
        v = _BETA_2 * state["velocity"] + (1 - _BETA_2) * gradient * gradient
        direction = hyper.correction * m / (ops.sqrt(v) + _EPSILON)
        size = state["step_size"]
        far = ops.where(v < _STEEP**2, _FAR * size, 0 * size)
        # Only a falling rate takes the noise of the larger share away again.
        growth = (0.6 if self.length else 0.4) * (1 + state["can_grow"]) / 2
        size = rules.maximum(growth * (ops.abs(weight) - far), size)
        move = hyper.learning_rate * hyper.pace * size * direction
        state = state | {"momentum": m, "velocity": v}
        return self.stepped(weight, move, state, hyper)


def _check_strip_width(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return checks.one_of("auto")(name, value)
    return checks.optional(checks.integer(1))(name, value)


@rules.register("auto_muon", AutoMuonRule)
class AutoMuon(rules.Optimizer):
    """Muon with nothing to tune: no rate, no schedule and no callback.

    Each weight gets a step size from its role and shape, or a small one if it
    is pretrained. `summary()` shows both. Warm-up and decay are built in.

    Args:
        learning_rate: Multiplies the steps that it chooses, so Keras's rate
            callbacks work. A number below 0.02 warns: this is no Adam rate.
        total_steps: The updates in the run, below 2**24. It saves 4 bytes of
            state a weight. Past the end, training goes on at a small rate, and
            `fit` warns once. Without it the model is good at any step.
        pretrained: The weights that are already trained: `"auto"`, `True`,
            `False`, or what `Group.match` takes. It is decided at the first
            step, and saved with the state.
        strip_width: Matrices are orthogonalised in strips of at most this many
            lines, or whole if it is `None`. `"auto"` is 64, or a sixteenth of
            the shorter side if that is more.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. `weight_decay` multiplies the decay that it
            chooses, and is 1. `ns_dtype` is as for `Muon`.

    Example:

    >>> model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dense(1)])
    >>> model.compile(optimizer=AutoMuon(), loss="mse")
    """

    fallback_rule = "auto_adam"
    has_relative_rates = True

    weight_decay = rules.Hyper(checks.NON_NEGATIVE, 1.0, named={None: 0.0})
    total_steps = rules.Option(checks.optional(checks.integer(1, 2**24 - 1)))
    pretrained = rules.Match(["auto"])
    strip_width = rules.Option(_check_strip_width)
    ns_dtype = rules.Option(Muon.ns_dtype.check, "auto")

    def __init__(
        self,
        learning_rate: Hyperparameter = 1.0,
        *,
        total_steps: int | None = None,
        pretrained: Any = "auto",
        strip_width: int | str | None = "auto",
        **kwargs: Any,
    ) -> None:
        if "_then_" in str(kwargs.get("weight_decay_mode")):
            # These modes add the decay to the gradient, where 1 is too much.
            kwargs.setdefault("weight_decay", None)
        super().__init__(**rules.passed(locals()))
        if isinstance(learning_rate, numbers.Real):
            if 0 < float(learning_rate) < _SMALLEST_RATE:
                warnings.warn(
                    "AutoMuon's `learning_rate` multiplies the steps that it "
                    "chooses, and is no Adam rate: leave it at 1. Received: "
                    f"learning_rate={learning_rate}",
                    stacklevel=2,
                )

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Any = None
    ) -> Any:
        """A callback may have lowered the saved rate, so that does not warn."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "AutoMuon's `learning_rate`")
            return super().from_config(config, custom_objects)

    @classmethod
    def initial_state(
        cls, weights: Sequence[rules.Weight], options: Any
    ) -> Sequence[Mapping[str, float]]:
        given = options.pretrained
        chosen = [
            given if isinstance(given, bool) else "pretrained" in x.matches
            for x in weights
        ]
        return step_sizes.initial_state(weights, given == "auto", chosen)

    @classmethod
    def warning_for(
        cls, clock: Mapping[str, float], options: Any
    ) -> str | None:
        if not 0 < clock["length"] < clock["count"]:
            return None
        return (
            f"AutoMuon has taken {clock['count']:.0f} updates, but got "
            f"total_steps={options.total_steps}. Those past the end ran at "
            f"{_PAST_THE_END:.0%} of the rate. Leave `total_steps` out if the "
            "length is not known."
        )


@rules.register("auto_adam", AutoAdamRule)
class AutoAdam(AutoMuon):
    """Holds the arguments of the rule for AutoMuon's other weights."""
