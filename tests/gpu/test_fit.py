"""`fit` with Muon and AutoMuon, on real data and the GPU's path.

Two runs are compared after several steps, so a model must not magnify their
rounding. ReLU's kinks and a GPU's TF32 products both do, to several percent of
an update. The models therefore have smooth activations and exact products.
"""

import keras
import numpy as np
import pytest
from keras import layers

from examples import byte_model
from keras_optim import AutoMuon
from keras_optim import Muon
from tests.helpers import BACKEND
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import path_of
from tests.helpers import vectors

STEPS = 6


@pytest.fixture(autouse=True)
def without_tf32():
    if BACKEND == "jax":
        import jax

        with jax.default_matmul_precision("float32"):
            yield
    elif BACKEND == "tensorflow":
        import tensorflow as tf

        was_on = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        yield
        tf.config.experimental.enable_tensor_float_32_execution(was_on)
    else:
        import torch

        # By default, torch uses TF32 only in convolutions.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield


def digits():
    data = vectors("digits_uci")
    pixels = [[int(x, 17) for x in image] for image in data["images"]]
    x = np.array(pixels, "float32").reshape(-1, 8, 8, 1) / 16
    return x[: 32 * STEPS], np.array(list(data["labels"]), "int32")[
        : 32 * STEPS
    ]


def cnn():
    stack = [
        keras.Input((8, 8, 1)),
        layers.Conv2D(8, 3, padding="same", activation="tanh"),
        layers.Conv2D(24, 3, use_bias=False),
        layers.BatchNormalization(),
        layers.Activation("tanh"),
        layers.Conv2D(16, 3, strides=2, activation="tanh"),
        layers.Flatten(),
        layers.Dense(24, "tanh"),
        layers.Dense(10),
    ]
    return keras.Sequential(stack), digits()


def transformer():
    text, _ = byte_model.load_text()
    model = byte_model.build_model(activation="gelu")
    return model, byte_model.sample(text, 8 * STEPS, seed=0)


def mlp():
    """Its matrices are of four sizes, so the step has several stacks."""
    hidden = [layers.Dense(width, "tanh") for width in (136, 128, 16, 40)]
    stack = [
        keras.Input((8, 8, 1)),
        layers.Flatten(),
        *hidden,
        layers.Dense(10),
    ]
    return keras.Sequential(stack), digits()


def fitted(task, optimizer):
    """The update of each weight that has a gradient."""
    keras.utils.set_random_seed(0)
    model, (x, y) = task()
    model.compile(optimizer, byte_model.loss())
    # Attention ignores the keys' bias, so its gradient is rounding noise.
    weights = [
        w for w in model.trainable_weights if not w.path.endswith("key/bias")
    ]
    start = [w.numpy().copy() for w in weights]
    model.fit(x, y, len(x) // STEPS, shuffle=False, verbose=0)
    return [w.numpy() - w0 for w, w0 in zip(weights, start)]


@pytest.mark.parametrize(
    ("task", "cls", "dtype", "tolerance"),
    [
        # The plain path iterates in float32, so these allow float16's rounding.
        (cnn, Muon, "float16", 0.03),
        (transformer, Muon, "float16", 0.02),
        (cnn, AutoMuon, "float16", 0.03),
        # In float32, even a small fault of the GPU's path stands out.
        (transformer, AutoMuon, "float32", 1e-3),
    ],
)
@pytest.mark.all_cases
def test_fit_gives_the_plain_path_s_updates(task, cls, dtype, tolerance, gpu):
    optimizer = cls(ns_dtype="auto" if dtype == "float16" else dtype)
    updates = fitted(task, optimizer)
    path = path_of(optimizer)
    assert " on gpu" in path and f"in {dtype}" in path
    if BACKEND == "torch":
        assert "Triton" in path and gpu.cost.replays == STEPS - 2
    assert_close(updates, fitted(task, cls(fast_path=False)), tolerance)


def test_the_same_bits_twice(gpu, monkeypatch):
    """On torch, the second run launches each kernel itself, without a graph."""
    first = fitted(mlp, Muon())
    if BACKEND == "torch":
        monkeypatch.setattr(
            "keras_optim._backends.torch.graphs._EAGER_CALLS", STEPS
        )
    assert_same(first, fitted(mlp, Muon()))
    assert BACKEND != "torch" or gpu.cost.replays == STEPS - 2
