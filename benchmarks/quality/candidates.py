"""Published rules that are in the race, but not in the package."""

import math
from typing import Any

from keras import ops

from keras_optim import SOAP
from keras_optim import Muon
from keras_optim import rules
from keras_optim._linalg import newton_schulz
from keras_optim._optimizers.soap import SOAPRule
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import Slot
from keras_optim.rules import State
from keras_optim.rules import Tensor


def _t(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, 2, 1))


def _norms(x: Tensor, axis: Any = (1, 2)) -> Tensor:
    return ops.sqrt(ops.sum(x * x, axis, keepdims=True)) + 1e-12


def _orthogonalized(x: Tensor) -> Tensor:
    turn = _t if x.shape[1] > x.shape[2] else lambda y: y
    table = rules.OrthogonalRule.coefficients
    return turn(newton_schulz.plain(turn(x / _norms(x)), table, "float32"))


def _ema(old: Tensor, new: Tensor, beta: Any) -> Tensor:
    return beta * old + (1 - beta) * new


def _on_sphere(
    weight: Tensor, direction: Tensor, hyper: Hypers, view: MatrixView
) -> Tensor:
    """Hyperball's step: a share of the matrix's norm, which stays as it is."""
    (w,) = view.split(weight)
    radius = _norms(w)
    moved = w - hyper.learning_rate * radius * direction / _norms(direction)
    return view.join([w - radius * moved / _norms(moved)])


class MuonHyperballRule(rules.Rule):
    scope = "matrix"
    owns_decay = True

    def slots(self, view: MatrixView) -> dict[str, Slot]:
        return {"momentum": Slot()}

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        m = hyper.momentum * state["momentum"] + gradient
        (direction,) = view.split(hyper.momentum * m + gradient)
        step = _on_sphere(weight, _orthogonalized(direction), hyper, view)
        return step, {"momentum": m}


@rules.register("muon_hyperball", MuonHyperballRule)
class MuonHyperball(Muon):
    pass


class SOAPHyperballRule(SOAPRule):
    owns_decay = True

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        step, state = super().update(weight, gradient, state, hyper, view)
        return _on_sphere(weight, view.split(step)[0], hyper, view), state


@rules.register("soap_hyperball", SOAPHyperballRule)
class SOAPHyperball(SOAP):
    pass


class MuownRule(rules.Rule):
    """Muown (arXiv:2605.10797): Muon on directions, Adam on neurons' gains."""

    scope = "matrix"
    owns_decay = True
    clock = {"count": 0.0}

    def tick(self, clock: State, hyper: Hypers) -> State:
        return {"count": clock["count"] + 1}

    def slots(self, view: MatrixView) -> dict[str, Slot]:
        ((batch, _, fan_out),) = view.blocks
        each = Slot("exact", (batch, 1, fan_out))
        slots = dict.fromkeys(("gain", "length", "m", "v"), each)
        return slots | {"momentum": Slot("exact", view.blocks[0])}

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        (w,), (g,) = view.split(weight), view.split(gradient)
        gain, length = (
            ops.where(hyper.count == 1, _norms(w, 1), state[key])
            for key in ("gain", "length")
        )
        unit = w / gain
        along = ops.sum(g * unit, 1, keepdims=True)
        across = gain / length * (g - unit * along)
        momentum = hyper.momentum * state["momentum"] + across
        rate = hyper.learning_rate * 0.2 * math.sqrt(max(w.shape[1:]))
        turned = length * unit - rate * _orthogonalized(
            hyper.momentum * momentum + across
        )
        m, v = (
            _ema(state["m"], along, 0.9),
            _ema(state["v"], along * along, 0.95),
        )
        root = ops.sqrt(v / (1 - 0.95**hyper.count)) + 1e-8
        gain = (1 - hyper.decay) * gain
        gain -= hyper.learning_rate * m / (1 - 0.9**hyper.count) / root
        length = _norms(turned, 1)
        new = {
            "gain": gain,
            "length": length,
            "m": m,
            "v": v,
            "momentum": momentum,
        }
        return view.join([w - gain * turned / length]), new


@rules.register("muown", MuownRule)
class Muown(Muon):
    pass


class KLShampooRule(SOAPRule):
    """KL-Shampoo (arXiv:2509.03378), on SOAP's clock."""

    def slots(self, view: MatrixView) -> dict[str, Slot]:
        ((batch, *sizes),) = view.blocks
        slots = {"momentum": Slot("exact", view.blocks[0])}
        for i, n in enumerate(sizes):
            slots[f"factor_{i}"] = Slot("exact", (batch, n, n))
            slots[f"basis_{i}"] = Slot("exact", (batch, n, n), "identity")
            slots[f"values_{i}"] = Slot("exact", (batch, n), 0.1)
        return slots

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        (g,) = view.split(gradient)
        bases = [state[f"basis_{i}"] for i in (0, 1)]
        roots = [
            ops.minimum(ops.rsqrt(state[f"values_{i}"]), max(10, min(n, 4000)))
            for i, n in enumerate(g.shape[1:])
        ]
        new = {"momentum": _ema(state["momentum"], g, hyper.beta_1)}
        gains = roots[0][:, :, None] * roots[1][:, None, :]
        rotated = _t(bases[0]) @ new["momentum"] @ bases[1]
        step = (
            bases[0]
            @ (rotated * gains / (1 + hyper.epsilon * gains))
            @ _t(bases[1])
        )
        for i, x in enumerate((g, _t(g))):
            whitened = x @ bases[1 - i] * roots[1 - i][:, None, :]
            gram = whitened @ _t(whitened) / x.shape[2]
            factor = new[f"factor_{i}"] = _ema(
                state[f"factor_{i}"], gram, hyper.beta_2
            )
            seen = ops.mean((_t(bases[i]) @ whitened) ** 2, 2)
            new[f"values_{i}"] = _ema(roots[i] ** -2, seen, hyper.beta_2)
            new[f"basis_{i}"] = _next_basis(factor, bases[i], hyper)
        return hyper.learning_rate * view.join([step]), new


def _next_basis(factor: Tensor, basis: Tensor, hyper: Hypers) -> Tensor:
    factor = factor / _norms(factor)
    return rules.branch(
        hyper.is_first,
        lambda: ops.flip(ops.eigh(factor)[1], 2),
        lambda: rules.branch(
            hyper.is_due, lambda: ops.qr(factor @ basis)[0], lambda: basis
        ),
    )


@rules.register("kl_shampoo", KLShampooRule)
class KLShampoo(SOAP):
    pass


class AdEMAMixRule(rules.Rule):
    """AdEMAMix (arXiv:2409.03137). Its slow average warms up over the run."""

    scope = "entry"
    clock = {"count": 0.0}

    def tick(self, clock: State, hyper: Hypers) -> State:
        count = clock["count"] + 1
        done = ops.minimum(count / hyper.steps, 1.0)
        fast, slow = (
            math.log(0.5) / ops.log(b) - 1
            for b in (hyper.beta_1, 1 - 1 / hyper.steps)
        )
        half_life = (1 - done) * fast + done * slow
        return {
            "count": count,
            "alpha": 5 * done,
            "beta_3": 0.5 ** (1 / (half_life + 1)),
        }

    def slots(self, view: MatrixView) -> dict[str, Slot]:
        return {"fast": Slot(), "slow": Slot(), "velocity": Slot("squared")}

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        fast = _ema(state["fast"], gradient, hyper.beta_1)
        slow = _ema(state["slow"], gradient, hyper.beta_3)
        v = _ema(state["velocity"], gradient * gradient, hyper.beta_2)
        mixed = fast / (1 - hyper.beta_1**hyper.count) + hyper.alpha * slow
        root = ops.sqrt(v / (1 - hyper.beta_2**hyper.count)) + 1e-8
        return hyper.learning_rate * mixed / root, {
            "fast": fast,
            "slow": slow,
            "velocity": v,
        }


@rules.register("ademamix", AdEMAMixRule)
class AdEMAMix(rules.Optimizer):
    beta_1 = rules.Hyper(rules.checks.BELOW_ONE)
    beta_2 = rules.Hyper(rules.checks.BELOW_ONE)
    steps = rules.Hyper(rules.checks.POSITIVE)

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        steps: float = 1000,
        **kwargs: Any,
    ) -> None:
        super().__init__(**rules.passed(locals()))
