"""XLA's scratch memory and passes, under the flags that users have."""

import os
import re

import keras
import numpy as np
import pytest

import keras_optim
from keras_optim import rules
from keras_optim._backends import BACKEND
from tests.cases import EXPORTED
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import normal
from tests.references.rules import sgd
from tests.references.step import train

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
    assert growth(name, SHAPE, dtype, options, monkeypatch) < 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"global_clipnorm": 1, "use_ema": True, "amsgrad": True}),
        *((name, {}) for name in EXPORTED),
    ],
)
def test_nor_with_many_small_weights(name, options, monkeypatch):
    assert growth(name, (96, 96), "float32", options, monkeypatch) < 1


def test_each_small_weight_is_updated_in_place_in_a_branch(monkeypatch):
    monkeypatch.setattr(BACKEND, "chunk_size", {"cpu": 96 * 384, "gpu": 8})
    shapes = [(96, 96), (96, 384), (384, 96)]
    few, many = (compiled("AdamW", shapes * n, "float32", {}) for n in (1, 2))
    branches = [x.as_text().count(" conditional(") for x in (few, many)]
    assert branches[1] - branches[0] == 3
    assert many.memory_analysis().temp_size_in_bytes < 4 * 96 * 96


@pytest.mark.parametrize(
    "options",
    [
        {"global_clipnorm": 1, "use_ema": True},
        {"state_dtype": "sfp8"},
        {"gradient_accumulation_steps": 2},
    ],
)
def test_compiled_loops_work_in_place(options):
    step = compiled("AdamW", [(1024, 768)] * 4, "float32", options)
    assert "keras_optim_updates" in step.as_text()
    assert step.memory_analysis().temp_size_in_bytes < 2**16


def test_the_second_pass_for_norms_that_overflow_takes_none(monkeypatch):
    monkeypatch.setenv("CXX", "")
    shapes = [(1024, 768), (768, 1024)] * 2
    step = compiled("AdamW", shapes, "float32", {"global_clipnorm": 1})
    assert step.memory_analysis().temp_size_in_bytes < 2**16


def test_that_pass_keeps_its_factor_inside_the_squares():
    shapes = [(1024, 768), (96, 96), (96, 96), (96, 96)]
    gradients = normal(shapes[:3], 1, 1e25) + normal(shapes[3:], 2)
    options = {"learning_rate": 1.0, "clipnorm": 1.0}
    run = Run(keras_optim.SGD(**options), normal(shapes, 0, 0.0))
    run.compiled_step(gradients)
    assert_close(run.updates, train(sgd, run.start, [gradients], **options))


@pytest.mark.parametrize(
    ("name", "count"),
    [("AdamW", 3), ("Lion", 2), ("Ftrl", 4), ("ScheduleFreeAdamW", 4)],
)
@pytest.mark.parametrize("shape", [(96, 96), SHAPE])
def test_the_loops_over_each_weight(name, count, shape, monkeypatch):
    monkeypatch.setattr(BACKEND, "chunk_size", {"cpu": 96 * 96, "gpu": 8})
    result = rf"f32\[{shape[0]},{shape[1]}\]\S*"
    loop = rf"%(?!wrapped_broadcast)\S+ = {result} fusion\("

    def loops(weights):
        text = compiled(name, [shape] * weights, "float32", {}).as_text()
        return len(re.findall(loop, text))

    assert loops(4) - loops(3) == count


def growth(name, shape, dtype, options, monkeypatch):
    """How much scratch five more weights take, in units of one of them."""
    size = int(np.prod(shape))
    monkeypatch.setattr(BACKEND, "chunk_size", {"cpu": size, "gpu": size})
    few, many = (
        compiled(name, [shape] * count, dtype, options).memory_analysis()
        for count in (7, 12)
    )
    return (many.temp_size_in_bytes - few.temp_size_in_bytes) / (4 * size)


def compiled(name, shapes, dtype, options):
    import jax

    assert not os.environ.get("XLA_FLAGS")
    optimizer = getattr(keras_optim, name)(**options)
    weights = [keras.Variable("zeros", shape, dtype) for shape in shapes]
    optimizer.build(weights)
    state = jax.tree.map(lambda v: v.value, (weights, optimizer.variables))
    step = jax.jit(
        lambda s, g: optimizer.stateless_apply(s[1], g, s[0]),
        donate_argnums=0,
    )
    return step.lower(state, state[0]).compile()
