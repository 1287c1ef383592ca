"""SOAP (Vyas et al., arXiv:2409.11321): Adam in Shampoo's eigenbasis."""

from typing import Any

from keras import ops

from keras_optim import rules
from keras_optim._optimizers import eigenbases
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks


class SOAPRule(rules.Rule):
    scope = "matrix"
    holds_rate = False
    clock = {"beta_1_power": 1.0, "beta_2_power": 1.0, "phase": 0.0}

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return {
            "momentum": rules.Slot("signed"),
            "velocity": rules.Slot("squared"),
        } | eigenbases.slots(view, self.options.max_precondition_dim)

    def tick(self, clock: State, hyper: Hypers) -> State:
        phase = clock["phase"]
        new = eigenbases.next_phase(phase, self.options.precondition_frequency)
        p1 = clock["beta_1_power"] * hyper.beta_1
        p2 = clock["beta_2_power"] * hyper.beta_2
        # The first update only finds the bases.
        return new | {
            "beta_1_power": ops.where(new["is_first"], 1.0, p1),
            "beta_2_power": ops.where(new["is_first"], 1.0, p2),
            "correction": (1 - p2) ** 0.5 / (1 - p1),
            "learning_rate": ops.sign(phase) * hyper.learning_rate,
        }

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        def adam(block: State) -> tuple[Tensor, State]:
            g, beta_1, beta_2 = (
                block.pop("gradient"),
                hyper.beta_1,
                hyper.beta_2,
            )
            rotated = eigenbases.into_basis(g, block)
            m = beta_1 * block["momentum"] + (1 - beta_1) * rotated
            v = beta_2 * block["velocity"] + (1 - beta_2) * rotated * rotated
            step = eigenbases.out_of_basis(
                m / (ops.sqrt(v) + hyper.epsilon), block
            )
            block |= {"momentum": m, "velocity": v}
            return step, eigenbases.advanced(block, g, beta_2, hyper)

        step, new = eigenbases.by_block(
            adam, state | {"gradient": gradient}, view
        )
        # SOAP decays after its step, so the step is decayed too.
        rate = hyper.learning_rate * hyper.correction * (1 - hyper.decay)
        return rate * step, new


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
