"""XLA's scratch memory, under the flags that users have."""

import os

import keras
import numpy as np
import pytest

import keras_optim
from keras_optim import rules
from keras_optim._backends import BACKEND
from tests.cases import EXPORTED

pytestmark = pytest.mark.backend("jax")
SHAPE = (256, 512)


class CappedRule(rules.Rule):
    """XLA would work out the cap again for the step, from the old total."""

    scope = "entry"

    def slots(self, view):
        return {"total": rules.Slot("signed")}

    def update(self, weight, gradient, state, hyper, view):
        total = rules.saturate(state["total"] + gradient)
        return hyper.learning_rate * total, {"total": total}


@rules.register("capped", CappedRule)
class Capped(rules.Optimizer):
    pass


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("AdamW", "float32", {"global_clipnorm": 1, "use_ema": True}),
        ("AdamW", "float32", {"gradient_accumulation_steps": 2}),
        ("AdamW", "float32", {"state_dtype": "bfloat16"}),
        ("AdamW", "float32", {"weight_decay_mode": "cautious"}),
        ("RMSprop", "float32", {"centered": True}),
        ("Muon", "float32", {"gradient_accumulation_steps": 2}),
        ("Muon", "float32", {"state_dtype": "sfp8"}),
        ("Muon", "float32", {"state_dtype": "bfloat16"}),
        ("Muon", "bfloat16", {}),
        ("SGD", "float32", {"groups": [keras_optim.Group("*", rule="capped")]}),
        *((name, "float32", {}) for name in EXPORTED),
    ],
)
def test_it_does_not_grow_with_the_model(name, dtype, options, monkeypatch):
    import jax

    assert not os.environ.get("XLA_FLAGS")
    size = int(np.prod(SHAPE))
    monkeypatch.setattr(BACKEND, "chunk_size", {"cpu": size, "gpu": size})

    def scratch(count):
        optimizer = getattr(keras_optim, name)(**options)
        weights = [keras.Variable("zeros", SHAPE, dtype) for _ in range(count)]
        optimizer.build(weights)
        state = jax.tree.map(lambda v: v.value, (weights, optimizer.variables))
        step = jax.jit(
            lambda s, g: optimizer.stateless_apply(s[1], g, s[0]),
            donate_argnums=0,
        )
        compiled = step.lower(state, state[0]).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(12) - scratch(7) < 4 * size  # Not one weight.
