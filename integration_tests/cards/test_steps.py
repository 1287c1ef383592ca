"""The step of `fit`, as XLA's GPU compiler builds it. Nothing here runs it."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_optim
from benchmarks.compiled import hlo
from benchmarks.compiled import models
from benchmarks.compiled import xla
from tests.cases import EXPORTED

pytestmark = pytest.mark.all_cases
STORAGES = [
    ("mixed_bfloat16", {}),
    ("bfloat16", models.LEANEST),
    ("float32", {"state_dtype": "softsign8"}),
    ("float16", {"state_dtype": "bfloat16"}),
    ("mixed_float16", {}),
]
SHARDING = {"reduce-scatter", "all-reduce", "all-gather"}
COLLECTIVES = {*SHARDING, "all-to-all", "collective-permute"}


def mlp(width, depth):
    hidden = [layers.Dense(width, use_bias=False) for _ in range(depth)]
    head = layers.Dense(8, use_bias=False)
    model = keras.Sequential([keras.Input((width,)), *hidden, head])
    return model, (np.zeros((8, width), "float32"), np.zeros(8, "int32"))


def compiled(task, make, card):
    return xla.compile_step(lambda: xla.keras_step(task, make()), card)


@pytest.mark.parametrize("card", ["T4", "H100"])
@pytest.mark.parametrize("name", EXPORTED)
def test_every_optimizer_compiles(name, card):
    """The optimizers take the ways to store weights and state in turn."""
    turn = 2 * EXPORTED.index(name) + (card == "H100")
    policy, options = STORAGES[turn % len(STORAGES)]
    keras.config.set_dtype_policy(policy)
    cls = getattr(keras_optim, name)
    step = compiled(mlp(32, 1), lambda: cls(**options), card)
    # Only the loss and a table of pointers take no argument's place.
    memory = step.memory_analysis()
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1024
    # A conditional waits for the host. SOAP needs one, to skip its eigenbases.
    opcodes = {x.opcode for x in hlo.launches(step.as_text())}
    assert ("conditional" in opcodes) == ("SOAP" in name)


@pytest.mark.parametrize(
    ("name", "options", "card", "launches", "peak", "traffic"),
    [
        ("AdamW", {}, "H100", 67, 16.2, 46),
        ("AdamW", models.LEANEST, "T4", 91, 7.9, 27),
        ("Muon", {}, "H100", 144, 12.7, 117),
        # Scaling a Dense kernel's inputs takes about three launches a matrix.
        ("AutoMuon", {}, "T4", 212, 20.8, 214),
    ],
)
def test_the_cost_of_a_step(name, options, card, launches, peak, traffic):
    """The bounds are a few percent above the figures of the pinned JAX."""
    keras.config.set_dtype_policy("float16" if options else "float32")
    widths = [1024, 512, 512] * 2 + [8]  # Wide, tall and square matrices.
    model = keras.Sequential([keras.Input((512,)), *map(layers.Dense, widths)])
    batch = np.zeros((8, 512), "float32"), np.zeros(8, "int32")
    cls = getattr(keras_optim, name)
    step = compiled((model, batch), lambda: cls(**options), card)
    copies = [x for x in hlo.launches(step.as_text()) if x.opcode == "copy"]
    figures = xla.figures(step, model.count_params())
    assert sum(x.shape == "f32[]" for x in copies) <= 6
    # XLA fuses the update of three of AutoMuon's momenta with the sums of their
    # rows, and then copies them. A barrier prevents that, but moves more bytes.
    large = sum(x.bytes >= 2**16 for x in copies)
    assert large <= (3 if name == "AutoMuon" else 0)
    has_pallas = "xla.gpu.triton" in step.as_text()
    assert has_pallas == (name == "Muon")
    assert figures["launches"] <= launches
    assert figures["peak"] <= peak
    assert figures["traffic"] <= traffic


@pytest.mark.parametrize(
    ("name", "shard_state", "expected", "variables"),
    [
        ("AdamW", False, {"all-reduce"}, 12),
        ("AdamW", True, SHARDING, 5),
        ("Muon", False, {"all-reduce", "all-gather"}, 8),
        ("Muon", True, {*SHARDING, "all-to-all"}, 4.5),
    ],
)
def test_the_collectives_on_eight_cards(name, shard_state, expected, variables):
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    # Matrices of 512 have the Pallas kernel, which has to work on a mesh too.
    width = 128 if shard_state else 512
    task, cls = mlp(width, 8), getattr(keras_optim, name)
    step = compiled(task, lambda: cls(shard_state=shard_state), "H100")
    assert step.output_shardings[0]["loss"].num_devices == 8
    figures = xla.figures(step, task[0].count_params())
    assert figures["variables"] == pytest.approx(variables, abs=0.1)
    found = [x for x in hlo.launches(step.as_text()) if x.opcode in COLLECTIVES]
    assert {x.opcode for x in found} == expected and len(found) <= 5
    for x in found:
        if shard_state and x.opcode == "all-reduce":
            assert x.bytes < 1024  # Only norms are summed on every card.
        if name == "Muon" and x.opcode == "all-gather":
            assert f"f16[8,{width},{width}]" in x.shape
