"""SOAP (Vyas et al., arXiv:2409.11321): Adam in Shampoo's eigenbasis."""

from typing import Any

from keras import ops

from keras_optim import rules
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks

_SIDES = ("left", "right")


class SOAPRule(rules.Rule):
    scope = "matrix"
    holds_rate = False
    clock = {"beta_1_power": 1.0, "beta_2_power": 1.0, "phase": 0.0}

    def __init__(self, options: rules.Options) -> None:
        super().__init__(options)
        self.frequency = float(min(options.precondition_frequency, 2**31))
        self.max_size = options.max_precondition_dim

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        slots = {
            "momentum": rules.Slot("signed"),
            "velocity": rules.Slot("squared"),
        }
        for i, (batch, *sizes) in enumerate(view.blocks):
            for side, n in zip(_SIDES, sizes):
                if n <= self.max_size:
                    slots[f"{side}_factor_{i}"] = rules.Slot(
                        "exact", (batch, n, n)
                    )
                    slots[f"{side}_basis_{i}"] = rules.Slot(
                        "exact", (batch, n, n), "identity"
                    )
        return slots

    def tick(self, clock: State, hyper: Hypers) -> State:
        # The phase is 0 before the first update, which only finds the bases.
        # Then it goes round from 1 to the frequency, so it never grows large.
        phase = clock["phase"]
        is_first, is_due = phase == 0, phase >= self.frequency
        p1 = clock["beta_1_power"] * hyper.beta_1
        p2 = clock["beta_2_power"] * hyper.beta_2
        return {
            "beta_1_power": ops.where(is_first, 1.0, p1),
            "beta_2_power": ops.where(is_first, 1.0, p2),
            "phase": ops.where(is_due, 0.0, phase) + 1,
            "correction": (1 - p2) ** 0.5 / (1 - p1),
            "learning_rate": ops.sign(phase) * hyper.learning_rate,
            "is_first": is_first,
            "is_due": is_due,
        }

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        parts = {
            key: view.split(state[key]) for key in ("momentum", "velocity")
        }
        steps = []
        new: State = {}
        for i, g in enumerate(view.split(gradient)):
            keys = [k for k in state if k.endswith(f"_{i}")]
            own = {k.removesuffix(f"_{i}"): state[k] for k in keys}
            own |= {key: blocks[i] for key, blocks in parts.items()}
            step, own = _update_block(g, own, hyper)
            steps.append(step)
            new |= {k: own[k.removesuffix(f"_{i}")] for k in keys}
            for key, blocks in parts.items():
                blocks[i] = own[key]
        new |= {key: view.join(blocks) for key, blocks in parts.items()}
        # SOAP decays after its step, so the step is decayed too.
        rate = hyper.learning_rate * hyper.correction * (1 - hyper.decay)
        return rate * view.join(steps), new


def _update_block(
    g: Tensor, state: State, hyper: Hypers
) -> tuple[Tensor, State]:
    beta_1, beta_2 = hyper.beta_1, hyper.beta_2
    rotated = _into_basis(g, state)
    m = beta_1 * state["momentum"] + (1 - beta_1) * rotated
    v = beta_2 * state["velocity"] + (1 - beta_2) * rotated * rotated
    step = _out_of_basis(m / (ops.sqrt(v) + hyper.epsilon), state)
    new = state | {"momentum": m, "velocity": v}
    for side, x in zip(_SIDES, (g, _transpose(g))):
        if (key := f"{side}_factor") in state:
            new[key] = beta_2 * state[key] + ((1 - beta_2) * x) @ _transpose(x)
    return step, rules.branch(
        hyper.is_first,
        lambda: _first_bases(new),
        lambda: rules.branch(
            hyper.is_due, lambda: _refreshed(new), lambda: new
        ),
    )


def _first_bases(state: State) -> State:
    new = state | {
        k: ops.zeros_like(state[k]) for k in ("momentum", "velocity")
    }
    for side in _SIDES:
        if f"{side}_factor" in state:
            vectors = ops.eigh(_conditioned(state[f"{side}_factor"]))[1]
            new[f"{side}_basis"] = ops.flip(vectors, axis=2)
    return new


def _refreshed(state: State) -> State:
    """One power iteration on each basis. The second moment is only permuted."""
    new = dict(state)
    for axis, side in enumerate(_SIDES, start=1):
        if (basis := state.get(f"{side}_basis")) is None:
            continue
        image = _conditioned(state[f"{side}_factor"]) @ basis
        order = ops.argsort(-ops.sum(basis * image, axis=1))
        image = ops.take_along_axis(image, order[:, None, :], axis=2)
        new[f"{side}_basis"] = ops.qr(image)[0]
        order = ops.expand_dims(order, 3 - axis)
        new["velocity"] = ops.take_along_axis(new["velocity"], order, axis=axis)
    new["momentum"] = _into_basis(_out_of_basis(state["momentum"], state), new)
    return new


def _conditioned(factor: Tensor) -> Tensor:
    """The same eigenvectors at a scale that the solvers can take."""
    factor = ops.where(ops.isfinite(factor), factor, 0.0)
    peak = ops.max(ops.abs(factor), axis=(1, 2), keepdims=True)
    return factor / rules.maximum(peak, 1e-30)


def _transpose(stack: Tensor) -> Tensor:
    return ops.transpose(stack, (0, 2, 1))


def _into_basis(x: Tensor, state: State) -> Tensor:
    if "left_basis" in state:
        x = _transpose(state["left_basis"]) @ x
    return x @ state["right_basis"] if "right_basis" in state else x


def _out_of_basis(x: Tensor, state: State) -> Tensor:
    if "left_basis" in state:
        x = state["left_basis"] @ x
    return x @ _transpose(state["right_basis"]) if "right_basis" in state else x


@rules.register("soap", SOAPRule)
class SOAP(rules.Optimizer):
    """Adam in the eigenbasis of each hidden matrix, and AdamW for the rest.

    It routes weights as `Muon` does. The first update only finds the bases,
    and moves no matrix. An (m, n) matrix has 2mn + 2m^2 + 2n^2 values of
    state, and the factors and bases among them ignore `state_dtype`.

    Args:
        learning_rate: The step size.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment and the factors, in [0, 1).
        epsilon: Added to the root of the second moment.
        weight_decay: Biases and scales are spared.
        precondition_frequency: Updates from one refresh of the bases to the
            next.
        max_precondition_dim: A longer side of a matrix is not rotated.
        model: As for `Muon`.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. Keras's base arguments mean what they do there.

    Example:

    >>> optimizer = SOAP(3e-3, precondition_frequency=20)
    """

    beta_1 = rules.Hyper(checks.BELOW_ONE)
    beta_2 = rules.Hyper(checks.BELOW_ONE)
    epsilon = rules.Hyper(checks.NON_NEGATIVE, floor=1e-19)
    precondition_frequency = rules.Option(checks.integer(1))
    max_precondition_dim = rules.Option(checks.integer(0))

    def __init__(
        self,
        learning_rate: Hyperparameter = 3e-3,
        beta_1: Hyperparameter = 0.95,
        beta_2: Hyperparameter = 0.95,
        epsilon: Hyperparameter = 1e-8,
        weight_decay: Hyperparameter = 0.01,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        *,
        model: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**rules.passed(locals()))
