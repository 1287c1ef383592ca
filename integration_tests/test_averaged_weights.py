"""`callbacks.AveragedWeights` and the package's loss scaling, through `fit`."""

import keras
import pytest

from integration_tests.models import LOSS
from integration_tests.models import fit
from integration_tests.models import mlp
from keras_optim import AdamW
from keras_optim import LossScaleOptimizer
from keras_optim._optimizers.schedule_free import ScheduleFreeAdamW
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


@pytest.mark.parametrize("name", ["schedule-free", "wrapped"])
def test_a_model_saved_at_the_average_resumes(name, tmp_path):
    model, x, y = compiled(name)
    fit(model, x, y, callbacks=[AveragedWeights()])
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    for each in (model, loaded):
        fit(each, x, y, callbacks=[AveragedWeights()])
    assert_same(loaded.get_weights(), model.get_weights())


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
