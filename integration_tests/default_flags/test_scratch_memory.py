"""XLA's scratch memory and passes, under the flags that users have."""

import os
import re

import keras
import numpy as np
import pytest

import keras_optim
from keras_optim._backends import BACKEND
from tests.cases import EXPORTED
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import normal
from tests.references.rules import sgd
from tests.references.step import train

pytestmark = pytest.mark.backend("jax")
SHAPE = (256, 512)
# Their step needs the old state, which XLA copies before it is overwritten.
COPYING = ["Adadelta", "Ftrl", "Lion", "SOAP", "SOAPMuon", "ScheduleFreeAdamW"]
LEANEST = {"state_dtype": "softsign8", "weight_rounding": "stochastic"}
IN_PLACE = [name for name in EXPORTED if name not in COPYING]


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("AdamW", "float32", {"global_clipnorm": 1, "use_ema": True}),
        ("AdamW", "float32", {"gradient_accumulation_steps": 2}),
        ("AdamW", "float32", {"state_dtype": "bfloat16"}),
        ("AdamW", "float32", {"weight_decay_mode": "cautious"}),
        ("Muon", "float32", {"gradient_accumulation_steps": 2}),
        ("Muon", "float32", {"state_dtype": "sfp8"}),
        ("Muon", "float32", {"state_dtype": "bfloat16"}),
        ("Muon", "bfloat16", {}),
        ("AdamW", "float16", {"skip_nonfinite": False}),
        ("Muon", "bfloat16", LEANEST | {"gradient_accumulation_steps": 2}),
        *((name, "float32", {}) for name in IN_PLACE),
    ],
)
def test_it_does_not_grow_with_the_model(name, dtype, options, monkeypatch):
    assert growth(name, SHAPE, dtype, options, monkeypatch) < 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"global_clipnorm": 1, "use_ema": True, "amsgrad": True}),
        *((name, {}) for name in IN_PLACE),
    ],
)
def test_nor_with_many_small_weights(name, options, monkeypatch):
    assert growth(name, (96, 96), "float32", options, monkeypatch) < 1


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("RMSprop", "float32", {"centered": True}),
        *((name, "float32", {}) for name in COPYING),
    ],
)
def test_other_rules_take_at_most_a_copy_of_their_state(
    name, dtype, options, monkeypatch
):
    optimizer = getattr(keras_optim, name)(**options)
    optimizer.build([keras.Variable("zeros", SHAPE, dtype)])
    state = sum(v.value.nbytes for v in optimizer.variables) / (
        4 * np.prod(SHAPE)
    )
    assert growth(name, SHAPE, dtype, options, monkeypatch) < 5 * state + 1


def test_the_second_pass_for_norms_that_overflow_takes_none():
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
    monkeypatch.setattr(BACKEND, "chunk_size", lambda device: 96 * 96)
    result = rf"f32\[{shape[0]},{shape[1]}\]\S*"
    loop = rf"%(?!wrapped_broadcast)\S+ = {result} fusion\("

    def loops(weights):
        text = compiled(name, [shape] * weights, "float32", {}).as_text()
        return len(re.findall(loop, text))

    assert loops(4) - loops(3) == count


def growth(name, shape, dtype, options, monkeypatch):
    """How much scratch five more weights take, in units of one of them."""
    size = int(np.prod(shape))
    monkeypatch.setattr(BACKEND, "chunk_size", lambda device: size)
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
    # This only spares LLVM its work. XLA's loops and buffers stay the same.
    quickly = {"xla_backend_optimization_level": 0}
    return step.lower(state, state[0]).compile(quickly)


def test_a_16_bit_fit_step_grows_as_with_keras_s_sgd(monkeypatch):
    """That is the model's own need. On a CPU, its products are float32."""
    import jax

    monkeypatch.setattr(BACKEND, "chunk_size", lambda device: 512**2)

    def scratch(optimizer, depth):
        stack = [
            keras.layers.Dense(512, use_bias=False, dtype="bfloat16")
            for _ in range(depth)
        ]
        model = keras.Sequential([keras.Input((512,)), *stack])
        model.compile(optimizer, "mse")
        model.optimizer.build(model.weights)
        parts = model.weights, [], model.optimizer.variables
        state = [
            [v.value for v in x] for x in (*parts, model.metrics_variables)
        ]
        step = jax.jit(model.train_step, donate_argnums=0)
        program = step.lower(tuple(state), normal([(2, 512)] * 2, 0)).compile()
        return program.memory_analysis().temp_size_in_bytes

    ours, theirs = (
        (scratch(make(), 9) - scratch(make(), 6)) / (3 * 512**2)
        for make in (
            lambda: keras_optim.AdamW(global_clipnorm=1, **LEANEST),
            keras.optimizers.SGD,
        )
    )
    assert ours < theirs + 0.1
