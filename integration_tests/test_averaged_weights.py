"""`callbacks.AveragedWeights` and the package's loss scaling, through `fit`."""

import keras
import numpy as np
import pytest

from integration_tests.models import LOSS
from integration_tests.models import fit
from integration_tests.models import mlp
from keras_optim import SGD
from keras_optim import AdamW
from keras_optim import LossScaleOptimizer
from keras_optim import ScheduleFreeAdamW
from keras_optim.callbacks import AveragedWeights
from tests.helpers import assert_close
from tests.helpers import assert_same

MAKERS = {
    "schedule-free": lambda: ScheduleFreeAdamW(0.02),
    "ema": lambda: AdamW(0.02, use_ema=True, ema_momentum=0.8),
    "wrapped": lambda: LossScaleOptimizer(ScheduleFreeAdamW(0.02)),
}


def compiled(name):
    model, x, y = mlp()
    model.compile(MAKERS[name](), LOSS)
    return model, x, y


def moved(model):
    return [
        w - w0 for w, w0 in zip(model.get_weights(), mlp()[0].get_weights())
    ]


@pytest.mark.parametrize("name", MAKERS)
def test_it_validates_at_the_averages_leaves_them_and_goes_on(name):
    model, x, y = compiled(name)
    for _ in range(2):
        history = fit(
            model, x, y, validation_data=(x, y), callbacks=[AveragedWeights()]
        )
    assert history["val_loss"][-1] == pytest.approx(
        model.evaluate(x, y, 8, verbose=0), 1e-5
    )
    plain, _, _ = compiled(name)
    fit(plain, x, y, epochs=2)
    with getattr(
        plain.optimizer, "inner_optimizer", plain.optimizer
    ).averaged_weights():
        assert_close(moved(model), moved(plain), 1e-3)


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("name", ["schedule-free", "ema"])
def test_other_callbacks_keep_the_validated_weights(name, order, tmp_path):
    model, x, y = compiled(name)
    best, each = tmp_path / "best.weights.h5", tmp_path / "{epoch}.weights.h5"
    callbacks = [
        keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(
            best, save_best_only=True, save_weights_only=True
        ),
        keras.callbacks.ModelCheckpoint(each, save_weights_only=True),
        AveragedWeights(),
    ]
    wrong = x, (y + 1) % 3  # So the first epoch is the best.
    options = {"validation_data": wrong, "callbacks": list(order(callbacks))}
    losses = fit(model, x, y, epochs=2, **options)["val_loss"]
    assert losses[0] < losses[1]
    assert model.evaluate(*wrong, 8, verbose=0) == pytest.approx(losses[0])

    loaded, _, _ = compiled(name)
    loaded.load_weights(best)
    assert_same(loaded.get_weights(), model.get_weights())
    fit(loaded, x, y, callbacks=[AveragedWeights()])
    model.load_weights(tmp_path / "2.weights.h5")
    assert_same(loaded.get_weights(), model.get_weights())


def climbing(dtype="float32"):
    """Each batch adds 1 to the kernel, and moves the average halfway."""
    dense = keras.layers.Dense(
        1, use_bias=False, kernel_initializer="zeros", dtype=dtype
    )
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(SGD(1, use_ema=True, ema_momentum=0.5), lambda _, y: -y)
    return model


def climb(model, batches, *callbacks):
    fit(model, *[np.ones((batches, 1))] * 2, 1, callbacks=list(callbacks))
    return model.get_weights()[0].item()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_goes_on_from_weights_that_were_set_since(dtype):
    model = climbing(dtype)
    assert climb(model, 2, AveragedWeights()) == 1.5
    assert climb(model, 1, AveragedWeights()) == 2.25
    model.set_weights([np.full((1, 1), 10)])
    assert climb(model, 2, AveragedWeights()) == 11.5
    assert climb(model, 2) == 13  # Without it, from the average.


def test_an_evaluation_within_an_epoch_leaves_training_where_it_was():
    model, averaged, losses = climbing(), AveragedWeights(), []

    class Evaluate(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            data = np.ones((2, 1, 1))
            loss = self.model.evaluate(*data, verbose=0, callbacks=[averaged])
            losses.append(loss)

    assert climb(model, 3, averaged, Evaluate()) == 2.25
    assert losses == [-1, -1.5, -2.25]


def test_keras_s_swap_finds_the_averages_that_this_callback_left():
    model = climbing()
    climb(model, 2, AveragedWeights())
    swap = [keras.callbacks.SwapEMAWeights()]
    assert model.predict(np.ones((1, 1)), verbose=0, callbacks=swap) == 1.5
    assert climb(model, 1, AveragedWeights()) == 2.25


def test_without_the_callback_a_step_still_starts_where_training_was():
    (model, x, y), (plain, _, _) = (compiled("schedule-free") for _ in range(2))
    fit(model, x, y, callbacks=[AveragedWeights()])
    fit(plain, x, y)
    for each in (model, plain):
        weights = each.trainable_variables
        each.optimizer.apply(
            [keras.ops.ones(w.shape) for w in weights], weights
        )
    assert_close(moved(model), moved(plain))


def test_it_needs_an_optimizer_that_averages():
    model, x, y = mlp()
    model.compile(AdamW(), LOSS)
    with pytest.raises(ValueError, match="use_ema=True"):
        fit(model, x, y, callbacks=[AveragedWeights()])
