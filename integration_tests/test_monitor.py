"""When a run goes wrong, the monitor says where."""

import re
import warnings

import keras
import numpy as np
import pytest
from keras import layers

import keras_optim
from examples import broken_layer
from integration_tests.models import fit
from keras_optim import SGD
from keras_optim import Adam
from keras_optim import AdamW
from keras_optim import LossScaleOptimizer
from keras_optim.callbacks import OptimizerMonitor
from tests.helpers import BACKEND
from tests.helpers import array
from tests.helpers import assert_same

NAMES_SECOND = r"nearest the output first: '[^']*second/bias', '[^']*second/k"
X, Y = broken_layer.data()


def warnings_of(model, *callbacks, **options):
    """Returns the history, and the warnings until the first epoch's end."""

    class Note(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            early.extend(str(w.message) for w in caught if not epoch)

    early = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", module="keras_optim")
        history = fit(
            model, X, Y, 32, callbacks=[*callbacks, Note()], **options
        )
    return history, "\n".join(early), "\n".join(str(w.message) for w in caught)


@pytest.fixture
def float16():
    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_it_names_the_layer_and_stops(steps_per_execution):
    model = broken_layer.build_model()
    model.compile(AdamW(), "mse", steps_per_execution=steps_per_execution)
    history, early, _ = warnings_of(
        model, OptimizerMonitor(max_consecutive_skips=4), epochs=3
    )
    assert re.search(NAMES_SECOND, early) and "so training stops" in early
    assert np.isnan(history["gradient_norm"]) and history["skipped_steps"] == [
        4
    ]
    assert "second/bias" in str(model.optimizer.diagnose()).splitlines()[3]


def test_without_the_monitor_fit_still_names_it():
    model = broken_layer.build_model()
    model.compile(AdamW(), "mse")
    assert re.search(f"skipped 8 steps.*{NAMES_SECOND}", warnings_of(model)[2])


class OwnWrapper(keras.optimizers.LossScaleOptimizer):
    pass


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_collapsing_loss_scale(is_ours, float16):
    model = broken_layer.build_model()
    model.compile(AdamW() if is_ours else OwnWrapper(AdamW()), "mse")
    history, early, _ = warnings_of(model, OptimizerMonitor())
    assert "loss scale has collapsed to 128" in early
    assert history["loss_scale"] == [128] and np.isnan(history["gradient_norm"])
    assert bool(re.search("output first: .*second/bias", early)) == is_ours
    assert re.search(
        "no step of this run|skipped 8 steps", warnings_of(model)[2]
    )


def test_a_loss_scale_that_finds_its_level_is_no_trouble(float16):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    model.compile(LossScaleOptimizer(AdamW(), 2.0**18), "mse")
    history, _, everything = warnings_of(model, OptimizerMonitor())
    assert 0 < history["skipped_steps"][0] < 8 and not everything


class Pair(keras.Model):
    """Two networks with an optimizer each, as in a GAN. One is broken."""

    def __init__(self):
        super().__init__()
        self.generator = broken_layer.build_model(4)
        self.critic = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
        self.built = True

    def call(self, x):
        return self.critic(self.generator(x))

    def compile(self):
        super().compile(
            optimizer="sgd", loss="mse", run_eagerly=BACKEND == "jax"
        )
        self.generating, self.judging = Adam(name="g"), Adam(name="d")
        for optimizer, part in self.pairs():
            optimizer.build(part.trainable_variables)

    def pairs(self):
        return (self.generating, self.generator), (self.judging, self.critic)

    def train_step(self, *arguments):
        x, y = arguments[-1]
        weights = self.trainable_variables
        if BACKEND == "jax":
            import jax

            values, *rest = arguments[0]
            for weight, value in zip(weights, values):
                weight.assign(value)
            grads = jax.grad(
                lambda w: ((self.stateless_call(w, [], x)[0] - y) ** 2).mean()
            )(values)
        elif BACKEND == "torch":
            import torch

            grads = torch.autograd.grad(
                ((self(x) - y) ** 2).mean(), [w.value for w in weights]
            )
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(x) - y) ** 2)
            grads = tape.gradient(loss, weights)
        by_id = dict(zip(map(id, weights), grads))
        for optimizer, part in self.pairs():
            own = part.trainable_variables
            optimizer.apply([by_id[id(w)] for w in own], own)
        return (
            ({}, ([w.value for w in weights], *rest))
            if BACKEND == "jax"
            else {}
        )


def test_two_optimizers_of_a_model_s_own():
    model = Pair()
    model.compile()
    history, early, _ = warnings_of(model, OptimizerMonitor())
    assert (
        re.search(f"{NAMES_SECOND}.*Optimizer 'g'", early)
        and "'d'" not in early
    )
    assert (history["g_skipped_steps"], history["d_skipped_steps"]) == (
        [8],
        [0],
    )


def multi(rate=1e-3):
    rules = keras_optim.OptimizerMap(
        Adam(rate, name="rest"), {".*head.*": SGD(name="head")}
    )
    return keras_optim.MultiOptimizer(rules)


def test_multi_optimizer():
    model = broken_layer.build_model()
    model.compile(multi(), "mse")
    history, early, _ = warnings_of(model, OptimizerMonitor())
    assert re.search(NAMES_SECOND, early)
    assert (history["rest_skipped_steps"], history["head_skipped_steps"]) == (
        [8],
        [0],
    )


def test_multi_optimizer_takes_a_list_of_variables():
    """A list in format 3 lacks one variable of each, and in format 1 three."""

    def kept(optimizer, dropped=3):
        inner = [x.variables for x in optimizer.optimizers]
        own = optimizer.variables[: -sum(map(len, inner))]
        rest = [v for each in inner for v in each[: len(each) - dropped]]
        return [v.numpy() for v in own + rest]

    trained, fresh = (
        keras.Sequential(
            [keras.Input((4,)), layers.Dense(2), layers.Dense(1, name="head")]
        )
        for _ in range(2)
    )
    trained.compile(multi(), "mse")
    trained.train_on_batch(np.ones((2, 4)), np.ones((2, 1)))
    for dropped in (0, 1, 3):
        optimizer = multi()
        optimizer.build(fresh.trainable_variables)
        optimizer.set_weights(kept(trained.optimizer, dropped))
        assert [int(x.iterations) for x in optimizer.optimizers] == [1, 1]
        assert_same(kept(optimizer), kept(trained.optimizer))


def test_multi_optimizer_loads_by_key(tmp_path):
    def built(rate):
        model = keras.Sequential(
            [keras.Input((4,)), layers.Dense(2), layers.Dense(1, name="head")]
        )
        model.compile(multi(rate), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    first, same, other = built(0.5), built(0.5), built(0.25)
    fit(first, X, Y, 64)
    first.save_weights(tmp_path / "m.weights.h5")
    same.load_weights(tmp_path / "m.weights.h5")
    for model in (first, same):
        fit(model, X, Y, 64)
    assert_same(same.optimizer.variables, first.optimizer.variables)
    with pytest.warns(UserWarning, match="keeps learning_rate=0.25"):
        other.load_weights(tmp_path / "m.weights.h5")
    assert array(other.optimizer.optimizers[1].learning_rate) == 0.25


def test_per_layer_records_and_plots(tmp_path):
    name = "head" if BACKEND == "tensorflow" else r"a$\nope$[b]"
    dense = layers.Dense(1, kernel_initializer="ones", name=name)
    model = keras.Sequential([keras.Input((2,)), dense])
    model.compile(SGD(0.25), "mse")
    monitor = OptimizerMonitor(per_layer=True)
    with pytest.raises(ValueError, match="nothing to plot"):
        monitor.plot()
    history = fit(
        model,
        np.array([[0.3, 0.4]]),
        np.array([[0.2]]),
        epochs=2,
        callbacks=[monitor],
    )
    path = dense.kernel.path
    assert history[f"gradient_norm/{path}"][0] == pytest.approx(0.5)
    assert monitor.layers["update_ratio"][path][0] == pytest.approx(
        0.125 / 2**0.5
    )
    figure = monitor.plot(tmp_path / "plot.png")
    assert figure.axes[0].get_yticklabels()[0].get_text() == path
    assert (tmp_path / "plot.png").stat().st_size > 5000


def test_a_model_without_such_an_optimizer_is_refused():
    model = broken_layer.build_model()
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="needs a model with a keras_optim"):
        fit(model, X, Y, callbacks=[OptimizerMonitor()])
