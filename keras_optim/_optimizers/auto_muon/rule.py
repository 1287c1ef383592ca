"""AutoMuon's two rules: one for hidden matrices, and one for all else."""

from collections.abc import Sequence

from keras import ops

from keras_optim import rules
from keras_optim._optimizers.auto_muon import brake
from keras_optim._optimizers.auto_muon import constants
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import Scalar
from keras_optim.rules import State
from keras_optim.rules import Tensor

# It keeps a matrix of zeros from being divided by 0.
_TINY = 1e-36


class _AutoRule(rules.Rule):
    """What both rules share. At update t, with a direction D of RMS 1:

        length = max(total_steps or t, PLATEAU)
        rate = ramp(t) * learning_rate / UNIT_RATE
        size = rate * brake * sqrt(PLATEAU / length) * step_size
        decay = rate * (decay_scale * DECAY / length + UNIT_RATE * weight_decay)
        z -= size * D + decay * z

    With `total_steps`, `ramp` rises to 1 and falls linearly to 0, `brake` is 1,
    and the model holds the iterate z. Without, `ramp` rises and stays at 1,
    `brake` follows the gradient's norm (see `brake.py`), and the model holds a
    point y near the iterate's average x:

        x += 2 / (t + 1) * (z - x)
        y = x + share(t) * (z - x)

    y is in the model, so only a difference needs a slot. `lead` is the new z
    minus the old x, which gives `y = old x + z_weight * lead`.

    Part of y's move makes up for earlier steps of z, and would go on at any
    rate. That drift is limited to `size`, so the model stops when the rate
    does.
    """

    owns_decay = True
    holds_rate = False
    optional_slots = offset_slots = ("lead",)
    shown_slots = ("step_size", "is_pretrained")
    clock = {"count": 0.0, "length": 0.0}

    def __init__(self, options: rules.Options) -> None:
        super().__init__(options)
        self.length = float(options.total_steps or 0)
        number = rules.Slot("exact", (), "build")
        self.shared_slots = dict.fromkeys(self.shown_slots, number)
        if not self.length:
            # In low bits, rounding errors would pile up over the thousands of
            # steps that the average spans.
            self.shared_slots["lead"] = rules.Slot("exact")
            self.clock = self.clock | brake.CLOCK
            self.optional_clock = (*brake.CLOCK,)

    def tick(self, clock: State, hyper: Hypers) -> State:
        # State that was loaded under another length starts the schedule anew.
        is_same = clock["length"] == self.length
        t = ops.where(is_same, clock["count"], 0 * clock["count"]) + 1
        new = {"count": t, "length": 0 * t + self.length}
        if self.length:
            length: Scalar = max(self.length, constants.PLATEAU)
            ramp = braked = _rise_and_fall(t, self.length)
        else:
            length = rules.maximum(t, constants.PLATEAU)
            ramp = t / rules.maximum(t, constants.WARMUP)
            new |= brake.tick(clock, hyper.gradient_norm, t)
            braked = ramp * new.pop("brake")
            new |= {
                "old_share": _share(t - 1),
                "kept_lead": rules.maximum(t - 2, 0.0) / t,
                "z_weight": 1 - (t - 1) / (t + 1) * (1 - _share(t)),
            }
        size = braked * (constants.PLATEAU / length) ** 0.5
        decay = ramp * hyper.decay_scale * constants.DECAY / length
        return new | {
            "ramp": ramp,
            "size_per_rate": size / constants.UNIT_RATE,
            "decay_per_rate": decay / constants.UNIT_RATE,
        }

    def clock_after(self, updates: Scalar, hyper: Hypers) -> dict[str, Scalar]:
        return {"count": updates, "length": self.length}

    def stepped(
        self,
        weight: Tensor,
        direction: Tensor,
        step_size: Tensor,
        state: State,
        hyper: Hypers,
    ) -> tuple[Tensor, State]:
        """The model's step for the direction D, and the next state."""
        size = hyper.learning_rate * hyper.size_per_rate * step_size
        own_decay = hyper.learning_rate * hyper.decay_per_rate * hyper.may_decay
        is_fresh = 1 - _flag(state["is_pretrained"])
        decay = is_fresh * own_decay + hyper.ramp * hyper.decay
        step = size * direction + decay * weight
        if self.length:
            return step, state
        # z = y + (1 - old_share) * (z - x), so its decay also shrinks z - x.
        shrinkage = decay * (1 - hyper.old_share)
        kept = (1 - shrinkage) * hyper.kept_lead
        lead = rules.once(kept * state["lead"] - step)
        # The old z - x is worked out from the new slot. If the model's step
        # read the old one, XLA would copy both it and the weight on a CPU.
        z_minus_x = (lead + step) * (1 / (1 - shrinkage))
        z_step = step + shrinkage * z_minus_x
        drift = (hyper.z_weight - hyper.old_share) * z_minus_x
        step = hyper.z_weight * z_step - ops.clip(drift, -size, size)
        return step, state | {"lead": lead}


class AutoMuonRule(_AutoRule, rules.OrthogonalRule):
    """D is Nesterov's momentum, orthogonalised, at an RMS of 1.

    The inputs of a Dense layer that sees one row an example may be features of
    any size, and a step on a large one moves the output further. The momentum m
    shows those sizes, so each input's row of D is scaled, and D keeps its RMS:

        size = mean(m[row] ** 2) / mean(m ** 2)
        D[row] *= (size + INPUT_DAMPING) ** -INPUT_POWER
    """

    def __init__(self, options: rules.Options) -> None:
        super().__init__(options)
        self.finish_slots, self.dtype = (*self.shared_slots,), options.ns_dtype

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {"momentum": rules.Slot("signed")} | self.shared_slots

    def tick(self, clock: State, hyper: Hypers) -> State:
        new = super().tick(clock, hyper)
        if self.length:
            return new | {"momentum": constants.MOMENTUM}
        t = rules.maximum(new["count"], constants.MOMENTUM_FROM)
        t = -rules.maximum(-t, -constants.MOMENTUM_UNTIL)
        return new | {"momentum": 1 - constants.MOMENTUM_GAP / t**0.5}

    def before(
        self, gradient: Tensor, state: State, hyper: Hypers, view: MatrixView
    ) -> tuple[Tensor, State]:
        m = hyper.momentum * state["momentum"] + gradient
        return hyper.momentum * m + gradient, {"momentum": m}

    def uses_strips(self, view: MatrixView) -> bool:
        # A layer that sees many rows an example dwarfs the cost of its whole
        # matrix, and strips would raise its loss by several percent.
        return self.options.strip_width != "auto" or view.is_per_example

    def strip_width(self, fan_in: int, fan_out: int) -> int | None:
        if self.options.strip_width != "auto":
            return self.options.strip_width
        if (side := min(fan_in, fan_out)) <= constants.WIDEST_WHOLE:
            return None
        return max(constants.STRIP_WIDTH, side // constants.MOST_STRIPS)

    def after_reads(self, view: MatrixView) -> tuple[str, ...]:
        return ("momentum",) if view.is_per_example else ()

    def after(
        self,
        blocks: Sequence[Tensor],
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[list[Scalar], State]:
        gains = [max(n, m) ** 0.5 for _, n, m in view.blocks]
        if view.is_per_example:
            scales = map(_input_scales, blocks, view.split(state["momentum"]))
            gains = [gain * scale for gain, scale in zip(gains, scales)]
        return gains, {}

    def finish(
        self, weight: Tensor, step: Tensor, state: State, hyper: Hypers
    ) -> tuple[Tensor, State]:
        return self.stepped(weight, step, state["step_size"], state, hyper)


class AutoAdamRule(_AutoRule):
    """D is Adam's direction.

    With `total_steps` it is cautious (Liang et al., 2024), in a continuous form
    under which a gradient near 0 cannot tip a step by its rounding:

        D += CAUTION * abs(D) * clip(gradient / its root mean square, -1, 1)

    Targets that are not normalised need a head thousands of times its first
    size. So an entry w of a fresh head may step in proportion to its value:

        step_size = max(step_size, GROWTH * (abs(w) - GROWTH_FROM * step_size))

    Under a gradient that only such targets give, `GROWTH_FROM` counts as 0. A
    high learning rate does not raise that proportion: an entry that stepped by
    more than its value would swing ever wider.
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
        p1 = clock["beta_1_power"] * constants.BETA_1
        p2 = clock["beta_2_power"] * constants.BETA_2
        return super().tick(clock, hyper) | {
            "beta_1_power": p1,
            "beta_2_power": p2,
            "correction": (1 - p2) ** 0.5 / (1 - p1),
            "gradient_correction": (1 - p2) ** 0.5,
        }

    def clock_after(self, updates: Scalar, hyper: Hypers) -> dict[str, Scalar]:
        return super().clock_after(updates, hyper) | {
            "beta_1_power": constants.BETA_1**updates,
            "beta_2_power": constants.BETA_2**updates,
        }

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        beta_1, beta_2 = constants.BETA_1, constants.BETA_2
        m = beta_1 * state["momentum"] + (1 - beta_1) * gradient
        v = beta_2 * state["velocity"] + (1 - beta_2) * gradient * gradient
        root = ops.sqrt(v) + constants.EPSILON
        direction = hyper.correction * m / root
        if self.length:
            push = ops.clip(hyper.gradient_correction * gradient / root, -1, 1)
            direction = (
                direction + constants.CAUTION * ops.abs(direction) * push
            )

        size = state["step_size"]
        is_steep = v >= constants.STEEP_GRADIENT**2
        start = ops.where(is_steep, 0 * size, constants.GROWTH_FROM * size)
        rate = rules.maximum(hyper.learning_rate * hyper.size_per_rate, 1.0)
        growth = constants.GROWTH / rate * _flag(state["can_grow"])
        size = rules.maximum(growth * (ops.abs(weight) - start), size)

        state = state | {"momentum": m, "velocity": v}
        return self.stepped(weight, direction, size, state, hyper)


def _input_scales(block: Tensor, momentum: Tensor) -> Tensor:
    """A factor for each row of the block. Together they keep its norm."""

    def mean(rows: Tensor) -> Tensor:
        total = ops.sum(rows / rows.shape[1], axis=1, keepdims=True)
        return rules.maximum(total, _TINY)

    sizes = ops.sum(momentum * momentum, axis=2, keepdims=True)
    sizes = sizes / mean(sizes) + constants.INPUT_DAMPING
    scales = sizes**-constants.INPUT_POWER
    squares = ops.sum(block * block, axis=2, keepdims=True)
    return scales * ops.sqrt(mean(squares) / mean(squares * scales * scales))


def _rise_and_fall(t: Tensor, length: float) -> Tensor:
    warmup = max(constants.WARMUP_SHARE * length, 1.0)
    fall = (length + 1 - t) / (length + 1 - warmup)
    fall = ops.where(fall > 0, fall, 0 * t + constants.PAST_THE_END)
    return ops.where(t < warmup, t / warmup, fall)


def _share(t: Tensor) -> Tensor:
    """The iterate's share in the model's weights after update t."""
    ratio = constants.SHARE_FROM / rules.maximum(t, constants.SHARE_FROM)
    return constants.SHARE * ratio**constants.SHARE_POWER


def _flag(slot: Tensor) -> Tensor:
    """1 if the slot is above 0, as `summary()` reads it, and else 0."""
    return rules.maximum(slot, 0.0)
