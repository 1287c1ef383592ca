"""Shrinks the steps when the gradients do, as they do once a model memorises.

An orthogonalised step has the same size under any gradient. On little data it
would go on making the model more confident, long after Adam has slowed down.

    recent = the mean of the gradient's norm, over RECENT updates
    usual = the geometric mean of `recent`, over USUAL updates
    brake = clip((recent / usual / BRAKE_FROM) ** BRAKE_POWER, LEAST_BRAKE, 1)

The clock holds the logarithms of both, so its zeros mean a brake of 1.
"""

import math

from keras import ops

from keras_optim import rules
from keras_optim._optimizers.auto_muon import constants
from keras_optim.rules import State
from keras_optim.rules import Tensor

CLOCK = {"norms_seen": 0.0, "log_recent_norm": 0.0, "log_usual_norm": 0.0}


def tick(clock: State, norm: Tensor, t: Tensor) -> State:
    """The next `CLOCK` and the brake of update t, given the previous norm."""
    seen, recent, usual = (clock[name] for name in CLOCK)
    # A gradient of 0 tells nothing, and neither does one from before the run.
    counts = (t > 1) & (norm > 0) & ops.isfinite(norm)
    log_norm = ops.log(ops.where(counts, norm, t))
    spike = _minimum(log_norm - recent, math.log(constants.LARGEST_SPIKE))
    seen = seen + 1
    rise = (ops.exp(spike) - 1) / _minimum(seen, constants.RECENT)
    recent = ops.where(seen > 1, recent + ops.log(1 + rise), log_norm)
    usual = usual + (recent - usual) / _minimum(seen, constants.USUAL)
    new = {
        name: ops.where(counts, x, clock[name])
        for name, x in zip(CLOCK, (seen, recent, usual))
    }
    fall = new["log_recent_norm"] - new["log_usual_norm"]
    fall = _minimum(fall - math.log(constants.BRAKE_FROM), 0.0)
    brake = ops.exp(constants.BRAKE_POWER * fall)
    return new | {"brake": rules.maximum(brake, constants.LEAST_BRAKE)}


def _minimum(x: Tensor, y: float) -> Tensor:
    return -rules.maximum(-x, -y)
