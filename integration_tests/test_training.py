"""Real models through `fit` and through a `train_step` of the user's."""

import csv
import warnings

import keras
import numpy as np
import pytest
from keras import layers

from integration_tests.models import LOSS
from integration_tests.models import OwnSteps
from integration_tests.models import cnn
from integration_tests.models import fit
from integration_tests.models import lstm
from integration_tests.models import mlp
from integration_tests.models import transformer
from keras_optim import SGD
from keras_optim import AdamW
from keras_optim import Muon
from keras_optim import callbacks
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.references import rules
from tests.references.step import train


def updates(model, start):
    return [w - w0 for w, w0 in zip(model.get_weights(), start)]


def trained(optimizer, **options):
    model, x, y = mlp()
    start = model.get_weights()
    model.compile(
        optimizer, LOSS, jit_compile=options.pop("jit_compile", "auto")
    )
    fit(model, x, y, **options)
    return updates(model, start)


@pytest.fixture
def policy(request):
    keras.config.set_dtype_policy(request.param)
    yield request.param
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize(
    "policy", ["float32", "mixed_bfloat16", "mixed_float16"], indirect=True
)
@pytest.mark.parametrize("build", [transformer, cnn, lstm])
def test_fit_and_a_custom_step_train_alike(build, policy):
    results = []
    for cls in (keras.Model, OwnSteps):
        keras.utils.set_random_seed(0)
        model, x, y = build(cls)
        start, before = model.get_weights(), float(LOSS(y, model(x)))
        model.compile(
            Muon(0.02, ns_dtype="float32" if policy == "float32" else "auto"),
            LOSS,
        )
        fit(model, x, y, epochs=20)
        assert float(array(LOSS(y, model(x)))) < 0.4 * before
        results.append(updates(model, start))
    if policy == "float32":
        assert_close(*results, 1e-3)


@pytest.mark.backend("tensorflow", "torch")
def test_jit_compile_true():
    results = [
        trained(Muon(0.01, ns_dtype="float32"), jit_compile=x)
        for x in (True, False)
    ]
    assert_close(*results, 1e-3)


def test_accumulation_equals_the_large_batch(fast_path):
    options = {
        "global_clipnorm": 0.1,
        "ns_dtype": "float32",
        "fast_path": fast_path,
    }
    small = trained(
        Muon(0.01, gradient_accumulation_steps=4, **options), batch_size=5
    )
    assert_close(small, trained(Muon(0.01, **options), batch_size=20), 1e-3)


@pytest.mark.parametrize("steps", [None, 4])
def test_poisoned_batches_leave_no_trace(steps, fast_path):
    model, x, y = mlp()
    start, scales = model.get_weights(), np.ones((20, 2), "float32")
    scales[[3, 14]] = [[np.nan], [np.inf]]
    scales, results = scales.ravel(), []
    for keep, report in [
        (np.isfinite(scales), []),
        (slice(None), ["skipped 2 steps"]),
    ]:
        model.set_weights(start)
        rate = keras.optimizers.schedules.CosineDecay(0.02, 20)
        model.compile(
            Muon(rate, gradient_accumulation_steps=steps, fast_path=fast_path),
            LOSS,
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(model, x[keep], y[keep], 2, sample_weight=scales[keep])
            results.append(model.get_weights())
            fit(model, x[:2], y[:2], 2, sample_weight=scales[:2])
        assert [
            str(w.message)[5:20] for w in caught if "skipped" in str(w.message)
        ] == report
    assert_same(*results)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"], indirect=True)
def test_monitor(policy, tmp_path, capsys):
    model = keras.Sequential(
        [
            keras.Input((2,)),
            layers.Dense(1, kernel_initializer="zeros", use_bias=False),
        ]
    )
    model.compile(SGD(0.25, global_clipnorm=0.01), "mse")
    monitors = [
        callbacks.OptimizerMonitor(),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    history = model.fit(
        np.array([[0.3, 0.4]]), np.array([[0.5]]), callbacks=monitors
    ).history
    with open(tmp_path / "log.csv") as file:
        (row,) = csv.DictReader(file)
    bar = capsys.readouterr().out
    for key, value in {
        "gradient_norm": 0.5,
        "skipped_steps": 0,
        "learning_rate": 0.25,
    }.items():
        assert history[key] == [pytest.approx(value, 1e-3)] and key in bar
        assert float(row[key]) == history[key][0]


def test_settings_change_between_fits_and_from_callbacks():
    class Assign(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.optimizer.weight_decay = 0.5

    model = keras.Sequential(
        [
            keras.Input((1,)),
            layers.Dense(1, use_bias=False, kernel_initializer="ones"),
        ]
    )
    model.compile(SGD(1.0), "mse")
    zeros = np.zeros((3, 1))
    fit(model, zeros, zeros, 1, callbacks=[Assign()])
    model.optimizer.weight_decay = 0.75
    fit(model, zeros[:1], zeros[:1], 1)
    assert model.get_weights()[0] == 0.5 * 0.5 * 0.25


def test_reduce_lr_on_plateau():
    model, x, y = mlp()
    model.compile(AdamW(0.5**10), LOSS)
    callback = keras.callbacks.ReduceLROnPlateau(
        "loss", 0.5, patience=1, min_delta=9
    )
    fit(model, x, y, epochs=3, callbacks=[callback])
    assert array(model.optimizer.learning_rate) == 0.5**12


def test_freezing_keeps_the_optimizer_and_unfreezing_needs_a_new_one():
    model, x, y = mlp()
    first, second = model.layers[1:3]
    optimizer = Muon(0.01, use_ema=True, ema_momentum=0.5)
    model.compile(optimizer, LOSS)
    fit(model, x, y)
    first.trainable = False
    before = model.get_weights()
    model.compile(optimizer, LOSS)
    fit(model, x, y)
    moved = [np.abs(u).max() for u in updates(model, before)]
    assert moved[:2] == [0, 0] and 0 < min(moved[2:]) and max(moved) < 0.1

    optimizer = Muon()
    model.compile(optimizer, LOSS)
    fit(model, x, y)
    first.trainable, second.trainable = True, False
    model.compile(optimizer, LOSS)
    with pytest.raises(ValueError, match="compile with a new optimizer"):
        fit(model, x, y)


def test_averages_through_fit_evaluate_and_save(tmp_path):
    class Compare(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.raw = self.model.get_weights()
            with self.model.optimizer.averaged_weights():
                self.averages = self.model.get_weights()

    model, x, y = mlp()
    model.compile(AdamW(0.05, use_ema=True, ema_momentum=0.5), LOSS)
    swap, compare, logits = (
        keras.callbacks.SwapEMAWeights(),
        Compare(),
        array(model(x)),
    )
    for _ in ("unbuilt", "built"):
        assert_close(
            [model.predict(x, callbacks=[swap], verbose=0)], [logits], 1e-5
        )
        model.optimizer.build(model.trainable_variables)
    for _ in range(2):
        history = fit(
            model, x, y, validation_data=(x, y), callbacks=[swap, compare]
        )
        assert_same(model.get_weights(), compare.averages)
        assert not np.allclose(compare.raw[0], compare.averages[0])
        assert model.evaluate(x, y, verbose=0) == pytest.approx(
            history["val_loss"][0], 1e-4
        )
    model.save(tmp_path / "model.keras")


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2, "global_clipnorm": 1e3}],
    ids=str,
)
def test_float8_layers_get_what_keras_gives_them(options):
    results = []
    for optimizer in (
        SGD(0.1, use_ema=True, ema_momentum=0, **options),
        keras.optimizers.SGD(0.1, **options),
    ):
        model, x, y = mlp()
        model.layers[1].quantize("float8")
        start = model.get_weights()
        model.compile(optimizer, LOSS)
        fit(model, x, y, 10)
        results.append(updates(model, start))
    assert all(update.any() for update in results[0])
    assert_close(*results, 1e-3)


@pytest.mark.backend("tensorflow")
def test_raw_variables_resume_from_a_tf_checkpoint(tmp_path):
    import tensorflow as tf

    shapes = [(6, 4), (4,)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)

    def start():
        variables, optimizer = (
            list(map(tf.Variable, weights)),
            Muon(0.1, weight_decay=0, ns_dtype="float32"),
        )
        step = tf.function(
            lambda grads: optimizer.apply_gradients(zip(grads, variables))
        )
        return (
            variables,
            step,
            tf.train.Checkpoint(weights=variables, optimizer=optimizer),
        )

    _, step, checkpoint = start()
    for grads in series[:2]:
        step(grads)
    path = checkpoint.save(tmp_path / "run")
    variables, step, checkpoint = start()
    status = checkpoint.restore(path)
    for grads in series[2:]:
        step(grads)
    status.assert_consumed()
    assert_close(
        [v.numpy() - w for v, w in zip(variables, weights)],
        train(rules.muon, weights, series, 0.1),
    )


@pytest.mark.backend("tensorflow")
def test_a_bad_index_raises_in_a_graph():
    import tensorflow as tf

    table, optimizer = tf.Variable(tf.ones((4, 2))), SGD()
    step = tf.function(
        lambda i: optimizer.apply(
            [tf.IndexedSlices(tf.ones((1, 2)), i)], [table]
        )
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not have"):
        step(tf.constant([4]))
    assert_same([table], [np.ones((4, 2))])
