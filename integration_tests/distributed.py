"""The program that `test_distribution.py` starts on each process.

Its arguments are a JSON object. For each distribution it trains the scenarios
below and saves what the test compares.
"""

import contextlib
import functools
import hashlib
import json
import os
import pathlib
import sys

import keras
import numpy as np
from keras import layers

from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from keras_optim import use_sparse_gradients
from keras_optim._backends import BACKEND as ENGINE
from tests import lars  # noqa: F401 (registers its rule)
from tests.helpers import BACKEND
from tests.helpers import array
from tests.helpers import path_of

BATCH, STEPS = 8, 6
SCENARIOS = {
    "everything": {
        "global_clipnorm": 0.1,
        "gradient_accumulation_steps": 2,
        "use_ema": True,
        "ema_momentum": 0.5,
        "groups": [Group("table", rule="rowwise_adagrad")],
    },
    "sfp8": {
        "state_dtype": "sfp8",
        "groups": [Group("table", rule="rowwise_adagrad")],
    },
    # Rules that see entries, whole tensors and rows, and no Muon.
    "others": {
        "clipnorm": 0.1,
        "groups": [
            Group("hidden_[01]", rule="lars"),
            Group("hidden_2", rule="rmsprop", options={"centered": True}),
            Group("table", options={"lazy": True}),
        ],
    },
}


def build(scenario, is_sparse):
    """Stacks of 3 matrices, which no device count divides, and of 1."""
    inputs = keras.Input((), dtype="int32")
    h = layers.Embedding(24, 32, name="table")(inputs)
    for i, width in enumerate([32, 32, 32, 64]):
        h = layers.Dense(width, "tanh", use_bias=False, name=f"hidden_{i}")(h)
    model = keras.Model(inputs, layers.Dense(4, name="head")(h))
    random = np.random.default_rng(0)
    model.set_weights(
        [
            random.normal(0, 0.2, w.shape).astype("float32")
            for w in model.weights
        ]
    )
    make = (
        AdamW
        if scenario == "others"
        else functools.partial(Muon, ns_dtype="float32")
    )
    if scenario != "everything" and is_sparse:
        use_sparse_gradients(model)
    model.compile(make(0.01, epsilon=1e-3, **SCENARIOS[scenario]), "mse")
    return model


def batches():
    """The third has a NaN in its last example, so on one replica only."""
    random = np.random.default_rng(1)
    for step in range(STEPS + 1):
        y = random.normal(size=(BATCH, 4)).astype("float32")
        y[-1, 0] += np.nan if step == 2 else 0
        yield random.integers(24, size=BATCH).astype("int32"), y


class OneDevice:
    rank, size, has_rows = 0, 1, False

    def scope(self):
        return contextlib.nullcontext()

    def train(self, model, data):
        for x, y in data:
            model.train_on_batch(
                *(np.split(a, self.size)[self.rank] for a in (x, y))
            )

    def copies(self, variable):
        """The value that each local replica holds."""
        return [array(variable)]


class KerasDistribution(OneDevice):
    def __init__(self, kind, rank, ports):
        if ports:
            keras.distribution.initialize(
                f"127.0.0.1:{ports[0]}", len(ports), rank
            )
        devices = keras.distribution.list_devices()
        if kind == "data":
            self.distribution = keras.distribution.DataParallel(devices=devices)
            self.rank, self.size, self.has_rows = rank, len(ports) or 1, True
            return
        mesh = keras.distribution.DeviceMesh(
            (len(devices) // 2, 2), ["batch", "model"], devices
        )
        layouts = keras.distribution.LayoutMap(mesh)
        layouts["hidden_[01].*kernel"] = (None, "model")
        layouts["hidden_[23].*kernel"] = ("model", None)
        self.distribution = keras.distribution.ModelParallel(
            layout_map=layouts, batch_dim_name="batch"
        )

    def scope(self):
        return self.distribution.scope()

    def copies(self, variable):
        if BACKEND == "jax" and variable.value.is_fully_replicated:
            return [np.array(s.data) for s in variable.value.addressable_shards]
        return super().copies(variable)


class Strategy(OneDevice):
    def __init__(self, rank, ports):
        import tensorflow as tf

        if ports:
            cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
            os.environ["TF_CONFIG"] = json.dumps(
                {"cluster": cluster, "task": {"type": "worker", "index": rank}}
            )
            self.strategy = tf.distribute.MultiWorkerMirroredStrategy()
        else:
            self.strategy = tf.distribute.MirroredStrategy(
                tf.config.list_logical_devices()
            )
        self.scope, self.steps = self.strategy.scope, {}
        self.uses_fit, self.has_rows = not ports, True

    def train(self, model, data):

        x, y = map(np.stack, zip(*data))
        if self.uses_fit:
            # `fit` would end by putting the averages into the model.
            model.optimizer.__dict__["finalize_variable_values"] = lambda _: (
                None
            )
            model.fit(
                x.ravel(), y.reshape(-1, 4), BATCH, shuffle=False, verbose=0
            )
            return
        if model not in self.steps:
            self.steps[model] = self.traced_step(model)
        for batch in zip(x, y):
            self.steps[model](*batch)

    def traced_step(self, model):
        import tensorflow as tf

        def step(x, y):
            context = tf.distribute.get_replica_context()
            shares = [
                tf.reshape(a, [context.num_replicas_in_sync, -1, *a.shape[1:]])
                for a in (x, y)
            ]
            x, y = (a[context.replica_id_in_sync_group] for a in shares)
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((model(x) - y) ** 2) / (BATCH * 4)
            model.optimizer.apply(
                tape.gradient(loss, model.weights), model.weights
            )

        return tf.function(lambda *batch: self.strategy.run(step, batch))

    def copies(self, variable):
        return [
            v.numpy()
            for v in self.strategy.experimental_local_results(variable.value)
        ]


def run_scenario(devices, scenario, load=None, save=None):
    """Returns the updates, and the bytes of each replica's variables."""
    data = list(batches())
    with devices.scope():
        model = build(scenario, devices.has_rows)
        start = [devices.copies(w)[0] for w in model.weights]
        if load:
            model.load_weights(load)
        else:
            devices.train(model, data[:4])
            model.save_weights(save)
        devices.train(model, data[4:])
        everything = model.weights + model.optimizer.variables
        replicas = zip(
            *(
                c if len(c := devices.copies(v)) > 1 else c * 4
                for v in everything
            )
        )
        hashes = [
            hashlib.sha256(b"".join(x.tobytes() for x in r)).hexdigest()
            for r in replicas
        ]
        type(model.optimizer).finalize_variable_values(
            model.optimizer, model.weights
        )
        return {
            "updates": [
                (devices.copies(w)[0] - w0).tolist()
                for w, w0 in zip(model.weights, start)
            ],
            "hashes": hashes,
            "skipped": int(devices.copies(model.optimizer.skipped_steps)[0]),
            "fast_path": path_of(model.optimizer),
            "has_rows": bool(model.optimizer._runner._latest.tables),
            "misplaced": misplaced_state(model.optimizer),
        }


def misplaced_state(optimizer):
    """State that has its weight's shape, but not its layout."""

    def alike(a, b):
        if BACKEND == "jax":
            return a.sharding.is_equivalent_to(b.sharding, a.ndim)
        return getattr(a, "placements", None) == getattr(b, "placements", None)

    return [
        v.path
        for parameter in optimizer._runner.plan.parameters
        for v in parameter.state.values()
        if v.shape == parameter.weight.shape
        and not alike(v.value, parameter.weight.value)
    ]


def start(kind, rank, ports, local_devices):
    if BACKEND != "tensorflow":
        return KerasDistribution(kind, rank, ports)
    import tensorflow as tf

    if not ports:
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * local_devices
        )
    return Strategy(rank, ports)


def main(folder, kind, rank, ports, local_devices):
    # As with a real model, the weights are then more than two chunks.
    ENGINE.chunk_size = lambda device: 2048
    folder, devices = (
        pathlib.Path(folder),
        start(kind, rank, ports, local_devices),
    )
    results = {
        name: run_scenario(
            devices, name, save=folder / f"{name}_{rank}.weights.h5"
        )
        for name in SCENARIOS
    }
    if (checkpoint := folder / "one.weights.h5").exists():
        results["resumed"] = run_scenario(devices, "everything", checkpoint)
    (folder / f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
