"""A short run through all parts, for other versions of the frameworks."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_optim
from tests.cases import CASES
from tests.cases import make
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.references.step import train

IDS = np.random.default_rng(0).integers(50, size=256, dtype="int32")


def fit(model, epochs):
    history = model.fit(
        IDS, IDS / 25 - 1, epochs=epochs, shuffle=False, verbose=0
    )
    return history.history["loss"]


@pytest.mark.parametrize("name", ["AdamW", "Muon", "SOAP"])
def test_equals_the_reference(name):
    case = CASES[name]
    weights, series = normal(case.shapes, 0), gradient_series(case.shapes, 4)
    run = Run(make(name), weights).steps(series)
    truth = train(
        case.reference, weights, series, case.rate, 0.1, **case.variants[0]
    )
    assert_close(run.updates, truth, case.tolerance)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Muon", {}),
        ("AdamW", {"state_dtype": "sfp8", "global_clipnorm": 1.0}),
        ("RowwiseAdagrad", {"learning_rate": 0.03}),
    ],
)
def test_trains_saves_and_resumes(name, options, tmp_path):
    stack = [
        layers.Embedding(50, 32),
        layers.Dense(40, "tanh"),
        layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((), dtype="int32"), *stack])
    model.compile(
        getattr(keras_optim, name)(**{"learning_rate": 0.01} | options), "mse"
    )
    if is_sparse := name == "RowwiseAdagrad":
        keras_optim.use_sparse_gradients(model)
    losses = fit(model, 4)
    assert losses[-1] < losses[0] / 4
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    if is_sparse:
        keras_optim.use_sparse_gradients(loaded)
    assert fit(loaded, 1) == fit(model, 1)
    assert_same(loaded.weights, model.weights)
