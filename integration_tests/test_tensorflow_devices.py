"""What TensorFlow needs on machines with more than one kind of device."""

import sys

import keras
import numpy as np
import pytest

from integration_tests import processes
from keras_optim import SGD
from keras_optim import AdamW
from keras_optim import Muon
from tests.cases import CASES
from tests.cases import EXPORTED
from tests.cases import make
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import path_of
from tests.references.step import train

pytestmark = pytest.mark.backend("tensorflow")


@pytest.mark.parametrize("name", EXPORTED)
def test_no_variable_is_int32(name):
    """It would stay on the host, out of the reach of XLA on a GPU."""
    options = {"use_ema": True, "gradient_accumulation_steps": 2}
    optimizer = Run(make(name, **options), [np.eye(3)]).optimizer
    assert "int32" not in {variable.dtype for variable in optimizer.variables}


def test_a_checkpoint_brings_the_counters_back_even_before_build(tmp_path):
    import tensorflow as tf

    first = Run(AdamW(use_ema=True), [np.ones(3)])
    first.step([np.ones(3)]).step([np.ones(3)], skip=True)
    path = tf.train.Checkpoint(optimizer=first.optimizer).save(tmp_path / "run")
    optimizer = AdamW(use_ema=True)
    tf.train.Checkpoint(optimizer=optimizer).restore(path)
    second = Run(optimizer, first.weights)
    assert second.snapshot() == first.snapshot() and second.skipped == 1


@pytest.mark.parametrize("reason", ["determinism", "Apple's GPU"])
def test_no_xla_where_keras_avoids_it(reason, monkeypatch):
    import tensorflow as tf

    from keras_optim._backends.tensorflow import paths

    if reason == "determinism":
        monkeypatch.setattr(
            paths.config, "is_op_determinism_enabled", lambda: True
        )
    else:
        monkeypatch.setattr(paths.sys, "platform", "darwin")
        monkeypatch.setattr(
            tf.config, "list_physical_devices", lambda _: ["GPU"]
        )
    monkeypatch.delattr(paths, "_with_xla")
    case = CASES["Muon"]
    weights, series = normal(case.shapes, 0), gradient_series(case.shapes, 2)
    run = Run(Muon(0.1, weight_decay=0.1), weights).steps(series)
    assert path_of(run.optimizer).startswith("TensorFlow's own operations")
    assert_close(
        run.updates, train(case.reference, weights, series, 0.1, 0.1), 0.08
    )


def test_tpu_strategy_is_refused(monkeypatch):
    import tensorflow as tf

    optimizer, weight = AdamW(), keras.Variable([1.0])
    strategy = object.__new__(tf.distribute.TPUStrategy)
    monkeypatch.setattr(tf.distribute, "get_strategy", lambda: strategy)
    with pytest.raises(ValueError, match="does not support `TPUStrategy`"):
        optimizer.build([weight])


@pytest.mark.parametrize(
    "program",
    [
        "train_with_a_table_apart",
        "replicas_take_the_largest_statistic_and_stay_alike_outside_the_scope",
    ],
)
def test_on_two_devices(program):
    """TensorFlow fixes its devices at first use, so each needs a process."""
    processes.run_forked([(["-m", __name__, program], {})])


def split_the_cpu():
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(cpu, two)


def train_with_a_table_apart():
    import tensorflow as tf

    updates = []
    for package_s in (keras.optimizers.AdamW, AdamW):
        keras.utils.set_random_seed(0)
        table = keras.layers.Embedding(8, 4)
        with tf.device("CPU:1"):
            table.build()
        model = keras.Sequential(
            [keras.Input(()), table, keras.layers.Dense(1)]
        )
        model.compile(package_s(0.1), "mse", jit_compile=False)
        start = model.get_weights()
        model.fit(np.arange(8), np.ones(8), epochs=3, shuffle=False, verbose=0)
        updates.append(list(map(np.subtract, model.get_weights(), start)))
    assert_close(*updates)
    moments = [v for v in model.optimizer.variables if v.shape == (8, 4)]
    assert [v.value.device[-5:] for v in moments] == ["CPU:1"] * 2


def replicas_take_the_largest_statistic_and_stay_alike_outside_the_scope():
    import tensorflow as tf

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        weight, peak = keras.Variable([0.0]), keras.Variable([0.0])
        peak.overwrite_with_gradient = True
        optimizer = SGD(1.0, momentum=0.5)
        optimizer.build([weight, peak])

    def copies():
        return [[float(x[0]) for x in v.value.values] for v in (weight, peak)]

    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        own = tf.cast([replica + 2], "float32")
        optimizer.apply([own, own], [weight, peak])

    tf.function(lambda: strategy.run(step))()
    assert copies() == [[-5, -5], [3, 3]], copies()
    optimizer.apply([tf.ones(1), tf.ones(1)], [weight, peak])
    assert copies() == [[-8.5, -8.5], [1, 1]], copies()


if __name__ == "__main__":
    split_the_cpu()
    globals()[sys.argv[1]]()
