"""A skipped batch leaves no statistic that is not finite."""

import keras
import numpy as np
import pytest
from keras import layers
from keras import ops

from keras_optim import SGD
from tests.helpers import array
from tests.helpers import normal

pytestmark = pytest.mark.filterwarnings("ignore:SGD skipped 1 step")
X = normal([(12, 3)], 0)[0] + 2


class RunningMean(layers.Layer):
    def build(self, shape):
        self.mean = self.add_weight(shape[1:], "zeros", trainable=False)

    def call(self, x):
        self.mean.assign_add(0.5 * (ops.mean(x, 0) - self.mean))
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
    model, norm = normalised(custom := RunningMean())
    model.compile(SGD(0.01), "mse")
    x = X.copy()
    x[4 * place] = bad
    model.fit(x, X[:, :1], batch_size=4, shuffle=False, verbose=0)
    sound = np.delete(X.reshape(3, 4, 3), place, 0).astype("float64")
    for mean in (norm.moving_mean, custom.mean):
        np.testing.assert_allclose(array(mean), moving(0, sound.mean(1)), 1e-5)
    variance = moving(1, sound.var(1))
    np.testing.assert_allclose(array(norm.moving_variance), variance, 1e-4)
    assert array(model.optimizer.skipped_steps) == 1
    assert np.isfinite(model.predict(X, verbose=0)).all()


def test_what_the_user_assigns_holds():
    model, norm = normalised()
    SGD().build(model.trainable_variables)
    norm.moving_mean.assign(ops.full((3,), np.inf))
    assert np.isinf(array(norm.moving_mean)).all()


def test_a_bad_batch_before_build_restarts_the_entries():
    model, norm = normalised()
    model(X * [1, np.nan, 1], training=True)
    with pytest.warns(UserWarning, match="moving_.*was not finite"):
        SGD().build(model.trainable_variables)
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
