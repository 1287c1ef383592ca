"""After a load, a model computes what was saved, and its adapters learn."""

import keras
import numpy as np
import pytest
from keras import layers

from integration_tests.models import fit
from keras_optim import SGD
from keras_optim import Adam
from keras_optim import ScheduleFreeAdamW
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import normal

pytestmark = pytest.mark.filterwarnings("ignore:.*Keras has merged LoRA")
X = np.arange(12).reshape(4, 3) % 5
(Y,) = normal([(4, 3, 2)], 0)


@keras.saving.register_keras_serializable("tests")
class Adapted(keras.Model):
    """Keras goes by name, so it loads `optimizer` before `stack`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [
            layers.Embedding(5, 4, lora_rank=2),
            layers.Conv1D(4, 1, lora_rank=2),
            layers.EinsumDense("abc,cd->abd", (3, 4), lora_rank=2),
            layers.Dense(2, lora_rank=2),
        ]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def adapted(optimizer=None):
    keras.utils.set_random_seed(0)
    model = Adapted()
    model(X)
    if optimizer is not None:
        model.compile(optimizer, "mse", jit_compile=False)
    return model


def kernels(model):
    """Each with its adapter added."""
    table, *others = model.stack
    return [array(table.embeddings), *(array(x.kernel) for x in others)]


@pytest.mark.parametrize("way", ["model", "built", "unbuilt", "uncompiled"])
def test_the_adapters_learn_after_a_load(way, tmp_path):
    model, path = adapted(SGD(0.1)), tmp_path / "m.keras"
    fit(model, X, Y)
    model.save(path)
    if way == "model":
        loaded = keras.saving.load_model(path)
    else:
        loaded = adapted(None if way == "uncompiled" else SGD(0.1))
        if way == "built":
            loaded.optimizer.build(loaded.trainable_variables)
        loaded.load_weights(path)
    if way == "uncompiled":
        loaded.compile(SGD(0.1), "mse", jit_compile=False)
        loaded.optimizer.build(loaded.trainable_variables)
    assert_close([array(loaded(X))], [array(model(X))], 1e-6)
    fit(loaded, X, Y)
    for new, old in zip(kernels(loaded), kernels(model)):
        assert np.abs(new - old).max() > 1e-5


@pytest.mark.parametrize("has_state", [True, False])
@pytest.mark.parametrize(
    "make", [lambda: Adam(0.1, use_ema=True), lambda: ScheduleFreeAdamW(0.1)]
)
def test_the_averages_hold_the_adapter_once(make, has_state, tmp_path):
    model, path = adapted(make()), tmp_path / "m.weights.h5"
    weights = model.trainable_variables
    for seed in range(3):
        model.optimizer.apply(normal([w.shape for w in weights], seed), weights)
    saved = kernels(model)
    if has_state:
        model.save_weights(path)
        with pytest.warns(UserWarning, match="new adapters start"):
            model.load_weights(path)
    else:
        for layer in model.stack:
            layer.save_own_variables(store := {})
            layer.load_own_variables({k: array(x) for k, x in store.items()})
    with model.optimizer.averaged_weights():
        assert_close(kernels(model), saved, 1e-6)


def test_a_frozen_first_factor_is_drawn_anew_too(tmp_path):
    model, path = adapted(), tmp_path / "m.weights.h5"
    model.stack[-1].lora_kernel_a.trainable = False
    model.save_weights(path)
    model.load_weights(path)
    before = kernels(model)[-1]
    model.compile(SGD(0.1), "mse", jit_compile=False)
    fit(model, X, Y)
    assert np.abs(kernels(model)[-1] - before).max() > 1e-5


def test_the_adapters_learn_after_a_load_within_fit(tmp_path):
    """`BackupAndRestore` loads so, after `fit` has set up its step."""
    model, path = adapted(SGD(0.1)), tmp_path / "m.weights.h5"
    fit(model, X, Y)
    model.save_weights(path)
    saved = kernels(model)
    restore = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: model.load_weights(path)
    )
    model.fit(X, Y, epochs=2, callbacks=[restore], verbose=0)
    for new, old in zip(kernels(model), saved):
        assert np.abs(new - old).max() > 1e-5
