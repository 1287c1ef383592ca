"""Muon on a direction that is first evened out in Shampoo's eigenbasis."""

from typing import Any

from keras import ops

from keras_optim import rules
from keras_optim._optimizers import eigenbases
from keras_optim._optimizers.muon import Muon
from keras_optim._optimizers.muon import MuonRule
from keras_optim.rules import Hyperparameter
from keras_optim.rules import Hypers
from keras_optim.rules import MatrixView
from keras_optim.rules import State
from keras_optim.rules import Tensor
from keras_optim.rules import checks

_LEAST_VELOCITY = 1e-16


class SOAPMuonRule(MuonRule):
    largest_gradient = rules.Rule.largest_gradient
    clock = {"phase": 0.0}

    def slots(self, view: MatrixView) -> dict[str, rules.Slot]:
        return (
            super().slots(view)
            | {"velocity": rules.Slot("squared")}
            | eigenbases.slots(view, self.options.max_precondition_dim)
        )

    def tick(self, clock: State, hyper: Hypers) -> State:
        frequency = self.options.precondition_frequency
        return eigenbases.next_phase(clock["phase"], frequency)

    def before(
        self, gradient: Tensor, state: State, hyper: Hypers, view: MatrixView
    ) -> tuple[Tensor, State]:
        def evened(block: State) -> tuple[Tensor, State]:
            direction, g = block.pop("direction"), block.pop("gradient")
            beta = hyper.precondition_beta
            x = eigenbases.into_basis(direction, block)
            v = rules.saturate(beta * block["velocity"] + (1 - beta) * x * x)
            x = x / ops.sqrt(rules.maximum(v, _LEAST_VELOCITY))
            return (
                ops.where(
                    hyper.is_first, direction, eigenbases.out_of_basis(x, block)
                ),
                eigenbases.advanced(block | {"velocity": v}, g, beta, hyper),
            )

        direction, new = super().before(gradient, state, hyper, view)
        rest = {key: x for key, x in state.items() if key not in new}
        inputs = rest | {"direction": direction, "gradient": gradient}
        direction, rest = eigenbases.by_block(evened, inputs, view)
        return direction, new | rest


@rules.register("soap_muon", SOAPMuonRule)
class SOAPMuon(Muon):
    """`Muon`, with a second moment in each hidden matrix's eigenbasis.

    Muon's direction is divided by the root of its own second moment in SOAP's
    basis, and then orthogonalised. The first update is plain Muon's. It needs
    fewer steps than Muon, but each costs more, and its state is that of `SOAP`.

    Args:
        learning_rate: As for `Muon`.
        precondition_beta: The decay of the second moment and the factors, in
            [0, 1).
        precondition_frequency: Updates from one refresh of the bases to the
            next.
        max_precondition_dim: A longer side of a matrix is not rotated.
        **kwargs: Any argument of `Muon`.

    Example:

    >>> optimizer = SOAPMuon(3e-3, momentum=0.9, precondition_frequency=5)
    """

    precondition_beta = rules.Hyper(checks.BELOW_ONE)
    precondition_frequency = rules.Option(checks.integer(1))
    max_precondition_dim = rules.Option(checks.integer(0))

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        *,
        precondition_beta: Hyperparameter = 0.9,
        precondition_frequency: int = 1,
        max_precondition_dim: int = 10000,
        **kwargs: Any,
    ) -> None:
        super().__init__(**rules.passed(locals()))
