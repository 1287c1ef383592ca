"""Which model the optimizer goes by."""

import gc
import time
import weakref

import keras
import numpy as np
import pytest
from keras import layers

from keras_optim import SOAP
from keras_optim import Adam
from keras_optim import AdamW
from keras_optim import AutoMuon
from keras_optim import Muon
from tests.helpers import array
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


def built(model, optimizer=None, weights=None):
    model.compile(optimizer or Muon())
    model.optimizer.build(weights or model.trainable_variables)
    return matrices(model.optimizer)


def slowly(x):
    time.sleep(0.05)
    return x


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 12

    def __getitem__(self, _):
        return tuple(slowly(a) for a in (np.ones((2, 4)), np.ones((2, 4))))


def prefetched():
    import tensorflow as tf

    spec = tf.TensorSpec((2, 4))
    return tf.data.Dataset.from_generator(
        lambda: (Batches()[i] for i in range(12)), output_signature=(spec, spec)
    ).prefetch(4)


@pytest.mark.parametrize(
    "data",
    [
        lambda: Batches(workers=2),
        pytest.param(prefetched, marks=pytest.mark.backend("tensorflow")),
    ],
)
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_fit_leaves_the_objects_of_a_loader_s_threads_alone(data):
    model = mlp("a", "b")
    model.compile(Adam(), "mse")
    model.fit(data(), shuffle=False, verbose=0)
    assert array(model.optimizer.iterations) == 12


def test_fit_gives_the_output_convolution_adamw():
    model = decoder()
    model.compile(Muon(), "mse")
    model.fit(np.ones((2, 3)), np.ones((2, 2, 2, 2)), verbose=0)
    assert matrices(model.optimizer) == ["hidden", "up"]


@pytest.mark.parametrize("cls", [Muon, SOAP])
def test_several_heads_and_a_frozen_head(cls):
    x = keras.Input((4,))
    body = layers.Dense(4, name="body")(x)
    model = keras.Model(x, [layers.Dense(4, name=n)(body) for n in "ab"])
    assert built(model, cls()) == ["body"]
    model = mlp("a", "b", "head")
    model.layers[-1].trainable = False
    assert built(model, cls()) == ["a", "b"]


@pytest.mark.filterwarnings("ignore:This optimizer does not know")
@pytest.mark.parametrize("known_as", ["argument", "wrapped", "unknown"])
def test_another_model_on_the_same_layers_changes_nothing(known_as):
    def routed(makes_another):
        model = mlp("a", "b", "head")
        model.layers[-1].trainable = False
        others = [keras.Model(model.input, model.layers[2].output)]
        del others[makes_another:]
        gc.collect()
        optimizer = Muon(model=model if known_as == "argument" else None)
        if known_as == "wrapped":
            model.compile(keras.optimizers.LossScaleOptimizer(optimizer))
        optimizer.build(model.trainable_variables)
        return matrices(optimizer)

    expected = ["a"] if known_as == "unknown" else ["a", "b"]
    assert routed(True) == routed(False) == expected


def test_the_smallest_inner_model_wins():
    generator, critic = decoder(), keras.Sequential([layers.Dense(1)])
    combined = keras.Sequential([keras.Input((3,)), generator, critic])
    critic.trainable = False
    assert built(combined) == ["hidden", "up"]


class Pair(keras.Model):
    """It has no `call`, as the VAE and the GAN of Keras's examples have not."""

    def __init__(self):
        super().__init__()
        x = keras.Input((4,))
        body = layers.Dense(8, name="body")(x)
        heads = [layers.Dense(3, name=name)(body) for name in ("mean", "scale")]
        self.encoder, self.decoder = keras.Model(x, heads), decoder()

    def train_step(self, optimizer, part):
        weights = part.trainable_variables
        optimizer.apply([keras.ops.ones(w.shape) for w in weights], weights)
        return matrices(optimizer)


@pytest.mark.parametrize("cls", [Muon, AutoMuon])
def test_the_inner_models_of_one_without_call_are_traced(cls):
    assert built(Pair(), cls()) == ["body", "hidden", "up"]


def test_the_model_whose_train_step_calls_counts():
    pair = Pair()
    assert pair.train_step(Muon(), pair.encoder) == ["body"]
    assert pair.train_step(Muon(), pair.decoder) == ["hidden", "up"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_rule_that_needs_no_routing_is_silent_without_a_model():
    optimizer = AdamW()
    optimizer.build(decoder().trainable_variables)
    assert {record.rule for record in optimizer.routing} == {"adamw"}


def test_a_bare_variable_does_not_hide_the_model():
    model = decoder()
    weights = [*model.trainable_variables, keras.Variable(1.0)]
    assert built(model, weights=weights) == ["hidden", "up"]


def test_the_compiled_model_is_not_kept_alive():
    model, optimizer = mlp("a", "b"), Muon()
    built(model, optimizer)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("cls", "calls"), [(AdamW, 0), (Muon, 1), (AutoMuon, 1)]
)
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
    built(model, cls())
    assert model.latest is output and len(seen) == calls
