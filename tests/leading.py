"""An `OrthogonalRule` that has a `finish`, and its float64 reference."""

import numpy as np

from keras_optim import rules
from tests.references.rules import orthogonalize

SIZE, MOMENTUM = 0.7, 0.5


class LeadingRule(rules.OrthogonalRule):
    """The weight trails the sum of its steps by `lead`."""

    dtype = "float32"
    owns_decay = True
    clock = {"count": 0.0}
    after_slots = ("calls",)
    finish_slots = ("lead", "size")

    def slots(self, view):
        return {
            "momentum": rules.Slot(),
            "calls": rules.Slot("exact", (1,)),
            "lead": rules.Slot(),
            "size": rules.Slot("exact", (), SIZE),
        }

    def tick(self, clock, hyper):
        count = clock["count"] + 1
        return {"count": count, "share": 1 / (count + 1)}

    def before(self, gradient, state, hyper, view):
        m = MOMENTUM * state["momentum"] + gradient
        return m, {"momentum": m}

    def after(self, blocks, state, hyper, view):
        calls = state["calls"] + 1
        return [hyper.learning_rate * calls for _ in blocks], {"calls": calls}

    def finish(self, weight, step, state, hyper):
        move = state["size"] * step + hyper.decay * (weight + state["lead"])
        lead = state["lead"] - move
        return -hyper.share * lead, state | {"lead": (1 - hyper.share) * lead}

    def constrain(self, weight, state, hyper, constraint):
        kept = constraint(weight)
        lead = constraint(weight + state["lead"]) - kept
        return kept, state | {"lead": lead}


@rules.register("leading", LeadingRule)
class Leading(rules.Optimizer):
    def __init__(self, learning_rate=0.1, weight_decay=0.5, **kwargs):
        super().__init__(
            learning_rate=learning_rate, weight_decay=weight_decay, **kwargs
        )


def leading(start, gradients, constraint=lambda x: x):
    """The weight after each step, with the default arguments."""
    x = z = start.astype("float64")
    m, path = 0.0, []
    for t, g in enumerate(gradients, start=1):
        m = MOMENTUM * m + g.astype("float64")
        z = z - SIZE * 0.1 * t * orthogonalize(m) - 0.05 * z
        x, z = constraint(x + (z - x) / (t + 1)), constraint(z)
        path.append(x)
    return np.array(path)


def moves(weights, series, **options):
    return [
        leading(w, gradients, **options)[-1] - w
        for w, gradients in zip(weights, zip(*series))
    ]
