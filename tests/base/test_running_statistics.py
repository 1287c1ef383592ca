"""A skipped batch leaves no statistic that is not finite."""

import keras
import numpy as np
import pytest
from keras import layers
from keras import ops

from keras_optim import SGD
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import normal

pytestmark = pytest.mark.filterwarnings("ignore:SGD skipped 1 step")
X = normal([(12, 3)], 0)[0] + 2


class Masking(layers.Layer):
    """It means to write infinity."""

    def build(self, shape):
        self.mask = self.add_weight((2,), "zeros", trainable=False)

    def call(self, x):
        self.mask.assign(ops.array([0, -np.inf], "float32"))
        return x


def normalised(*first):
    norm = layers.BatchNormalization(momentum=0.5, center=False, scale=False)
    model = keras.Sequential([keras.Input((3,)), *first, norm, layers.Dense(1)])
    return model, norm


def moving(start, batches):
    for batch in batches:
        start = (start + batch) / 2
    return start


@pytest.mark.parametrize(("place", "bad"), [(0, np.nan), (1, np.inf)])
def test_fit_keeps_the_statistics_of_the_sound_batches(place, bad):
    model, norm = normalised(custom := Masking())
    model.compile(SGD(0.01), "mse")
    x = X.copy()
    x[4 * place] = bad
    model.fit(x, X[:, :1], batch_size=4, shuffle=False, verbose=0)
    sound = np.delete(X.reshape(3, 4, 3), place, 0).astype("float64")
    means = moving(0, sound.mean(1))
    np.testing.assert_allclose(array(norm.moving_mean), means, 1e-5)
    assert array(custom.mask).tolist() == [0, -np.inf]
    variance = moving(1, sound.var(1))
    np.testing.assert_allclose(array(norm.moving_variance), variance, 1e-4)
    assert array(model.optimizer.skipped_steps) == 1
    assert np.isfinite(model.predict(X, verbose=0)).all()


@pytest.mark.parametrize("first_is_frozen", [False, True])
@pytest.mark.parametrize("is_built", [False, True])
def test_one_optimizer_trains_a_second_model(first_is_frozen, is_built):
    """The first run has no gradient, so it leaves the momentum at 0."""
    optimizer, (first, _) = SGD(0.01, 0.9, use_ema=True), normalised()
    first.compile(optimizer, "mse")
    first.fit(X, X[:, :1], sample_weight=np.zeros(12), verbose=0)
    first.trainable, before = not first_is_frozen, first.get_weights()
    x = X.copy()
    x[4] = np.nan
    results = []
    for own in (optimizer, SGD(0.01, 0.9, use_ema=True)):
        keras.utils.set_random_seed(1)
        model = normalised()[0]
        if not is_built and keras.backend.backend() != "tensorflow":
            model = keras.Sequential(
                [type(x).from_config(x.get_config()) for x in model.layers]
            )
        model.compile(own, "mse")
        model.fit(x, X[:, :1], batch_size=4, shuffle=False, verbose=0)
        results.append(model.get_weights())
    assert np.isfinite(np.concatenate(results[0], None)).all()
    assert_close(*results, 1e-5)
    assert_same(first.get_weights(), before)


def test_what_the_user_assigns_holds():
    model, norm = normalised()
    SGD(model=model).build(model.trainable_variables)
    norm.moving_mean.assign(ops.full((3,), np.inf))
    assert np.isinf(array(norm.moving_mean)).all()


def test_a_bad_batch_before_build_restarts_the_entries():
    model, norm = normalised()
    model(X * [1, np.nan, 1], training=True)
    with pytest.warns(UserWarning, match="moving_.*was not finite"):
        SGD(model=model).build(model.trainable_variables)
    means = X.mean(0) / 2 * [1, 0, 1]
    np.testing.assert_allclose(array(norm.moving_mean), means, 1e-5)
    assert array(norm.moving_variance)[1] == 1


@pytest.mark.backend("torch")
def test_a_torch_module_s_statistics():
    import torch

    norm = torch.nn.BatchNorm1d(3, momentum=0.5)
    model = keras.Sequential([layers.TorchModuleWrapper(norm), layers.Dense(1)])
    model(X, training=False)
    model.compile(SGD(0.01), "mse")
    x = X.copy()
    x[4] = np.nan
    model.fit(x, X[:, :1], batch_size=4, shuffle=False, verbose=0)
    means = moving(0, X.reshape(3, 4, 3)[::2].mean(1))
    np.testing.assert_allclose(array(norm.running_mean), means, 1e-5)
    assert np.isfinite(array(norm.running_var)).all()
    model.compile(keras.optimizers.SGD(), "mse")
    assert not (norm._forward_hooks or norm._forward_pre_hooks)
