"""An optimizer as a user writes it, and its float64 reference."""

import numpy as np
from keras import ops

from keras_optim import rules


class LarsRule(rules.Rule):
    def slots(self, view):
        return {"momentum": rules.Slot()}

    def update(self, weight, gradient, state, hyper, view):
        trust = ops.sqrt(
            ops.sum(weight * weight) / ops.sum(gradient * gradient)
        )
        m = hyper.momentum * state["momentum"] + trust * gradient
        return hyper.learning_rate * m, {"momentum": m}


@rules.register("lars", LarsRule)
class LARS(rules.Optimizer):
    momentum = rules.Hyper()

    def __init__(self, learning_rate=0.01, momentum=0.9, **kwargs):
        super().__init__(
            learning_rate=learning_rate, momentum=momentum, **kwargs
        )


def lars(g, state, rate, momentum=0.9):
    trust = np.linalg.norm(state["weight"]) / np.linalg.norm(g)
    state["m"] = momentum * state.get("m", 0.0) + trust * g
    return rate * state["m"]
