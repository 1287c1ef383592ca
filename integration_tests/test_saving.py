import pickle

import keras
import numpy as np
import pytest
from keras import layers

import keras_optim
from integration_tests import processes
from integration_tests.models import LOSS
from integration_tests.models import fit
from integration_tests.models import mlp
from keras_optim import SGD
from keras_optim import Adam
from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from tests.fixtures import advance
from tests.fixtures.checkpoints import write_orbax
from tests.helpers import BACKEND
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import python_branches
from tests.helpers import saved_state


@keras.saving.register_keras_serializable("tests")
class Tower(keras.Model):
    """Its layers get other automatic names each time that it is created."""

    def __init__(self, width=32, **kwargs):
        super().__init__(**kwargs)
        self.width = width
        self.stack = [layers.Dense(n) for n in (width, width, width, 3)]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x

    def get_config(self):
        return {"width": self.width}


def tower(optimizer, width=32):
    model, (_, x, y) = Tower(width), mlp()
    model(x)
    model.compile(optimizer(model), LOSS)
    return model, x, y


def slots(model, index):
    state = saved_state(model.optimizer)
    return [state[key] for key in sorted(state) if key.startswith(f"{index}.")]


def bare(weights):
    """Copies that no model holds, so that they are routed by name."""
    copies = []
    for weight in weights:
        with keras.name_scope(weight.path.split("/")[-2]):
            copies.append(keras.Variable(array(weight), name=weight.name))
    return copies


def assert_continue_alike(first, second, x, y):
    for model in (first, second):
        fit(model, x, y)
    assert_same(first.get_weights(), second.get_weights())


@pytest.mark.filterwarnings("ignore:.*micro-batches pending")
def test_resume_in_a_new_process_and_on_another_backend(tmp_path):
    model, x, y = mlp()
    rate = keras.optimizers.schedules.CosineDecay(0.02, 20)
    model.compile(
        Muon(rate, gradient_accumulation_steps=2, ns_dtype="float32"), LOSS
    )
    fit(model, x, y)
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    start = model.get_weights()
    fit(model, x, y)
    other = {"jax": "torch", "torch": "tensorflow", "tensorflow": "jax"}[
        BACKEND
    ]
    resume = ["-m", "integration_tests.resume", tmp_path]
    processes.run_forked([([*resume, tmp_path / BACKEND], {})])
    processes.run(*resume, tmp_path / other, KERAS_BACKEND=other, XLA_FLAGS="")
    same, moved = (
        list(np.load(tmp_path / f"{name}.npz").values())
        for name in (BACKEND, other)
    )
    assert_same(same, model.get_weights())
    assert_close(
        *([w - w0 for w, w0 in zip(ws, start)] for ws in (moved, same)), 1e-3
    )


def test_saved_routing_wins_where_names_shift(tmp_path):
    model, x, y = tower(
        lambda m: Muon(
            exclude_layers=m.stack[1].name,
            groups=[Group(m.stack[2], learning_rate_scale=0.5)],
        )
    )
    fit(model, x, y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.stack[1].name != model.stack[1].name
    routes = [
        (r.rule, r.learning_rate_scale) for r in loaded.optimizer.routing[::2]
    ]
    assert routes == [("muon", 1), ("adamw", 1), ("muon", 0.5), ("adamw", 1)]
    assert_continue_alike(model, loaded, x, y)


def test_the_same_config_routes_other_weights_afresh():
    weights, optimizer = bare(mlp()[0].weights), Muon()
    with pytest.warns(UserWarning, match="Pass `model=`"):
        optimizer.build(weights[:4])
    copy = Muon.from_config(optimizer.get_config())
    with pytest.warns(UserWarning, match="Pass `model=`"):
        copy.build(weights)
    assert (optimizer.routing[2].rule, copy.routing[2].rule) == (
        "adamw",
        "muon",
    )


def test_weights_frozen_since_compile_load_with_the_others_state(tmp_path):
    model, x, y = tower(lambda _: Muon())
    fit(model, x, y)
    model.stack[1].trainable = False
    model.save_weights(tmp_path / "m.weights.h5")
    other, _, _ = tower(lambda _: Muon())
    other.stack[1].trainable = False
    other.optimizer.build(other.trainable_variables)
    other.load_weights(tmp_path / "m.weights.h5")
    for ours, theirs in enumerate([0, 1, 4, 5, 6, 7]):
        assert_same(slots(other, ours), slots(model, theirs))

    model, x, y = mlp()
    model.compile(Muon(), LOSS)
    fit(model, x, y)
    model.layers[1].trainable = False
    model.save(tmp_path / "m.keras")
    assert_same(
        slots(keras.saving.load_model(tmp_path / "m.keras"), 0), slots(model, 2)
    )


def test_an_unbuilt_optimizer_keeps_what_it_loaded(tmp_path):
    model, x, y = tower(lambda _: Muon(state_dtype="sfp8"))
    model.optimizer.learning_rate = 0.02
    fit(model, x, y)
    model.optimizer.momentum = 0.5
    other = model
    for name in ("from_built", "from_unbuilt"):
        other.save_weights(tmp_path / f"{name}.weights.h5")
        other, _, _ = tower(lambda _: Muon(state_dtype="sfp8"))
        other.load_weights(tmp_path / f"{name}.weights.h5")
    assert not other.optimizer.built
    assert_continue_alike(model, other, x, y)


@pytest.mark.filterwarnings("ignore:The file does not name its optimizer")
def test_an_unbuilt_optimizer_passes_on_the_state_of_keras_s_class(tmp_path):
    model, x, y = tower(lambda _: keras.optimizers.Adam(0.02))
    fit(model, x, y)
    other = model
    for name in ("from_keras", "from_unbuilt"):
        other.save_weights(tmp_path / f"{name}.weights.h5")
        other, _, _ = tower(lambda _: Adam(0.02))
        other.load_weights(tmp_path / f"{name}.weights.h5")
    start = model.get_weights()
    updates = []
    for each in (other, model):
        fit(each, x, y)
        updates.append([w - w0 for w, w0 in zip(each.get_weights(), start)])
    assert_close(*updates, 1e-3)


@pytest.mark.parametrize("file", ["m.keras", "m.weights.h5"])
def test_momentum_that_is_zero_for_now_keeps_its_state(file, tmp_path):
    model, x, y = tower(lambda _: SGD(0.1, momentum=0.9))
    model.optimizer.build(model.trainable_variables)
    model.optimizer.momentum = 0
    fit(model, x, y)
    if file.endswith(".keras"):
        model.save(tmp_path / file)
        other = keras.saving.load_model(tmp_path / file)
    else:
        model.save_weights(tmp_path / file)
        other, _, _ = tower(lambda _: SGD(0.1, momentum=0.9))
        other.load_weights(tmp_path / file)
        other.optimizer.build(other.trainable_variables)
    assert other.optimizer.momentum == 0
    model.optimizer.momentum = other.optimizer.momentum = 0.5
    assert_continue_alike(model, other, x, y)


def test_absent_state_starts_fresh_and_other_storage_is_converted(tmp_path):
    model, x, y = tower(lambda _: AdamW())
    fit(model, x, y)
    model.save_weights(tmp_path / "m.weights.h5")
    other, _, _ = tower(
        lambda _: AdamW(weight_decay=0.5, use_ema=True, state_dtype="sfp8")
    )
    other.optimizer.build(other.trainable_variables)
    other.load_weights(tmp_path / "m.weights.h5")
    assert other.optimizer.weight_decay == 0.5
    with other.optimizer.averaged_weights():
        assert_same(other.get_weights(), model.get_weights())
    truth = slots(model, 2)
    model.optimizer.load_own_variables(saved_state(other.optimizer))
    assert_close(slots(model, 2), truth, 0.1)


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("cls", [Adam, keras.optimizers.Adam])
def test_a_grown_vocabulary_keeps_the_other_weights_state(
    cls, is_built, tmp_path
):
    def stepped(model):
        before, weights = model.get_weights(), model.trainable_variables
        grads = [keras.ops.ones(w.shape) for w in weights]
        model.optimizer.apply(grads, weights)
        return [w - w0 for w, w0 in zip(model.get_weights(), before)]

    model, grown = (
        keras.Sequential(
            [keras.Input((2,)), layers.Embedding(size, 4), layers.Dense(3)]
        )
        for size in (5, 7)
    )
    model.compile(cls(0.1), "mse")
    for _ in range(3):
        model.train_on_batch(np.ones((1, 2)), np.zeros((1, 2, 3)))
    model.save_weights(tmp_path / "m.weights.h5")
    grown.compile(Adam(0.1), "mse")
    if is_built:
        grown.optimizer.build(grown.trainable_variables)
    with pytest.warns(UserWarning, match="1 weight would|could not be loaded"):
        grown.load_weights(tmp_path / "m.weights.h5", skip_mismatch=True)
        updates = stepped(grown)
    assert_close(updates, [np.full((7, 4), -0.1), *stepped(model)[1:]])


@pytest.mark.skipif(
    not hasattr(keras.callbacks, "OrbaxCheckpoint"), reason="Keras is too old."
)
def test_an_orbax_checkpoint_of_keras_s_adam_resumes(tmp_path):
    def descended(cls, steps):
        keras.backend.clear_session(free_memory=False)
        dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), dense])
        model.compile(cls(0.1), lambda _, y: y, jit_compile=False)
        model.optimizer.build(model.trainable_variables)
        if cls is Adam:
            model.load_weights(tmp_path)
        fit(model, np.ones((steps, 1)), np.ones((steps, 1)), 1)
        return model

    write_orbax(descended(keras.optimizers.Adam, 8), tmp_path)
    assert descended(Adam, 4).get_weights()[0] == pytest.approx(-1.2, 1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adadelta", {"epsilon": 0.01}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
        ("Nadam", {"gradient_accumulation_steps": 2}),
        ("Adam", {"amsgrad": True, "beta_2": 0.5, "use_ema": True}),
    ],
)
def test_a_state_tree_of_keras_s_class_resumes(name, options):
    models = []
    for package in (keras.optimizers, keras_optim):
        keras.backend.clear_session(free_memory=False)
        model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
        model.compile(getattr(package, name)(0.1, **options), "mse")
        model.optimizer.build(model.trainable_variables)
        models.append(model)
    with python_branches():
        advance(models[0], range(3))
        models[1].set_state_tree(models[0].get_state_tree("numpy_array"))
        truth = advance(models[0], range(3, 6))
    assert_close(advance(models[1], range(3, 6)), truth)
    for model in models:
        model.optimizer.finalize_variable_values(model.trainable_variables)
    assert_close(*(model.get_weights() for model in models))


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="newer keras_optim"):
        SGD.from_config(SGD().get_config() | {"format_version": 5})


def test_saving_through_the_loss_scale_optimizer(tmp_path):
    model, x, y = mlp()
    model.compile(keras.optimizers.LossScaleOptimizer(Muon(0.01)), LOSS)
    fit(model, x, y)
    model.save(tmp_path / "model.keras")
    assert_continue_alike(
        model, keras.saving.load_model(tmp_path / "model.keras"), x, y
    )


@pytest.mark.filterwarnings("ignore:.*micro-batches pending")
def test_backup_and_restore(tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyError

    def run(*callbacks):
        model, x, y = mlp()
        model.compile(
            Muon(0.01, use_ema=True, gradient_accumulation_steps=2), LOSS
        )
        history = fit(model, x, y, epochs=2, callbacks=list(callbacks))
        return len(history["loss"]), model.get_weights()

    with pytest.raises(KeyError):
        run(keras.callbacks.BackupAndRestore(tmp_path), Crash())
    epochs, resumed = run(keras.callbacks.BackupAndRestore(tmp_path))
    assert epochs == 1
    assert_same(resumed, run()[1])


@pytest.mark.filterwarnings("ignore:The file does not name its optimizer")
@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("cls", [keras.optimizers.Adam, Adam])
def test_a_checkpoint_keeps_its_loss_scale(cls, is_built, tmp_path):
    wrapper = keras.optimizers.LossScaleOptimizer
    model, x, y = tower(lambda _: wrapper(cls(), 4.0, dynamic_growth_steps=2))
    fit(model, x, y)
    model.save_weights(tmp_path / "m.weights.h5")
    other, _, _ = tower(lambda _: wrapper(Adam()))
    if is_built:
        other.optimizer.build(other.trainable_variables)
    other.load_weights(tmp_path / "m.weights.h5")
    scales = [array(m.optimizer.scale_loss(1.0)) for m in (model, other)]
    assert scales[0] == scales[1] > 4
    assert array(other.optimizer.iterations) == array(
        model.optimizer.iterations
    )


def test_fine_tuning_runs_at_the_compiled_rate(tmp_path):
    model, x, y = tower(lambda _: Adam(1e-2))
    fit(model, x, y)
    model.save_weights(tmp_path / "m.weights.h5")
    other, _, _ = tower(lambda _: Adam(1e-5))
    with pytest.warns(UserWarning, match="keeps learning_rate=1e-05"):
        other.load_weights(tmp_path / "m.weights.h5")
    fit(other, x, y)
    moved = np.abs(other.get_weights()[0] - model.get_weights()[0]).max()
    assert 0 < moved < 2e-5 * len(x)


def test_a_loaded_model_takes_a_schedule_and_clipping(tmp_path):
    model, x, y = tower(lambda _: SGD(0.1))
    fit(model, x, y)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    schedule = keras.optimizers.schedules.PolynomialDecay(0.5, 1, 0.25)
    loaded.optimizer.learning_rate = schedule
    loaded.optimizer.global_clipnorm = 0.01
    loaded.train_on_batch(x, y)
    pairs = zip(loaded.get_weights(), model.get_weights())
    moved = np.sqrt(sum(np.sum((a - b) ** 2) for a, b in pairs))
    assert moved == pytest.approx(0.0025, 1e-3)


def test_two_heads_stay_heads_in_a_model_saved_before_fit(tmp_path):
    inputs = keras.Input((4,))
    hidden = layers.Dense(8)(inputs)
    model = keras.Model(inputs, [layers.Dense(n)(hidden) for n in (2, 3)])
    model.compile(Muon(model=model), ["mse", "mse"])
    model.save(tmp_path / "m.keras")
    for copy in (
        keras.saving.load_model(tmp_path / "m.keras"),
        pickle.loads(pickle.dumps(model)),
    ):
        rules = [record.rule for record in copy.optimizer.routing[::2]]
        assert rules == ["muon", "adamw", "adamw"]
    with pytest.warns(UserWarning, match="Pass `model=`"):
        Muon.from_config(model.optimizer.get_config()).build(
            bare(model.weights[2:])
        )
