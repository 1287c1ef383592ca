"""The optimizer finds its model by itself."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras import layers

from keras_optim import SOAP
from keras_optim import AdamW
from keras_optim import Muon
from tests.routing.test_routing import mlp


def decoder():
    return keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(32, name="hidden"),
            layers.Reshape((2, 2, 8)),
            layers.Conv2DTranspose(4, 3, name="up"),
            layers.Conv2D(2, 3, name="out"),
        ],
        name="decoder",
    )


def matrices(optimizer):
    return [r.path.split("/")[-2] for r in optimizer.routing if r.matrices]


def built(weights, optimizer=None):
    optimizer = optimizer or Muon()
    optimizer.build(weights)
    return matrices(optimizer)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_fit_gives_the_output_convolution_adamw(is_frozen):
    model = decoder()
    model.compile(Muon(), "mse")
    if is_frozen:
        gc.freeze()
    model.fit(np.ones((2, 3)), np.ones((2, 2, 2, 2)), verbose=0)
    assert matrices(model.optimizer) == ["hidden", "up"]


@pytest.mark.parametrize("cls", [Muon, SOAP])
def test_several_heads_and_a_frozen_head(cls):
    x = keras.Input((4,))
    body = layers.Dense(4, name="body")(x)
    model = keras.Model(x, [layers.Dense(4, name=n)(body) for n in "ab"])
    assert built(model.trainable_variables, cls()) == ["body"]
    model = mlp("a", "b", "head")
    model.layers[-1].trainable = False
    assert built(model.trainable_variables, cls()) == ["a", "b"]


def test_the_compiled_model_wins_and_then_the_smallest():
    model = mlp("a", "b", "head")
    model.layers[-1].trainable = False
    weights = model.trainable_variables
    features = keras.Model(model.input, model.layers[2].output)
    assert built(weights) == ["a"]
    assert built(weights, Muon(model=model)) == ["a", "b"]
    optimizer = Muon()
    model.compile(keras.optimizers.LossScaleOptimizer(optimizer))
    assert built(weights, optimizer) == ["a", "b"]
    del features  # It lingers until a collection.
    assert built(weights) == ["a", "b"]


def test_a_bare_variable_does_not_hide_the_model():
    model = decoder()
    weights = [*model.trainable_variables, keras.Variable(1.0)]
    assert built(weights) == ["hidden", "up"]


def test_the_found_model_is_not_kept_alive():
    model, optimizer = mlp("a", "b"), Muon()
    optimizer.build(model.trainable_variables)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(("cls", "calls"), [(AdamW, 0), (Muon, 1)])
def test_the_search_for_heads_leaves_no_trace(cls, calls):
    seen = []

    class Remembering(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            seen.append(x)
            self.latest = self.dense(x)
            return self.latest

    model = Remembering()
    output = model(np.ones((1, 2)))
    seen.clear()
    cls().build(model.trainable_variables)
    assert model.latest is output and len(seen) == calls
