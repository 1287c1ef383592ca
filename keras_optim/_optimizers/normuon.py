"""NorMuon (Li et al., arXiv:2510.05491): a second moment for each neuron."""

from collections.abc import Sequence

from keras import ops

from keras_optim import rules
from keras_optim.rules import MatrixView
from keras_optim.rules import Scalar
from keras_optim.rules import State
from keras_optim.rules import Tensor

SLOT = "neuron_velocity"
_BETA, _EPSILON = 0.95, 1e-10


def slots(view: MatrixView) -> dict[str, rules.Slot]:
    """One vector, with the output neurons of all blocks end to end."""
    neurons = sum(batch * fan_out for batch, _, fan_out in view.blocks)
    return {SLOT: rules.Slot("exact", (neurons,))}


def gains(
    blocks: Sequence[Tensor],
    rates: Sequence[Scalar],
    state: State,
    view: MatrixView,
) -> tuple[list[Scalar], State]:
    """Each orthogonalised block's rate by neuron, and the next state."""
    result, velocities, end = [], [], 0
    for block, rate, (batch, _, m) in zip(blocks, rates, view.blocks):
        start, end = end, end + batch * m
        v = ops.reshape(state[SLOT][start:end], (batch, 1, m))
        gain, v = _balance_neurons(block, v)
        result.append(rate * gain)
        velocities.append(ops.reshape(v, (-1,)))
    return result, {SLOT: ops.concatenate(velocities)}


def _balance_neurons(block: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Gains that even out each matrix's columns, and keep its norm."""

    def norm(column_squares: Tensor) -> Tensor:
        return ops.sqrt(ops.sum(column_squares, axis=2, keepdims=True))

    squares = ops.sum(block * block, axis=1, keepdims=True)
    v = _BETA * v + (1 - _BETA) / block.shape[1] * squares
    even = 1 / (ops.sqrt(v) + _EPSILON)
    evened = norm(squares * even * even)
    return even * (norm(squares) / (evened + _EPSILON)), v
