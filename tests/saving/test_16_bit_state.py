"""Remainders and sums in every kind of store, old and new."""

import io
import pickle
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest

from keras_optim import SGD
from keras_optim import Muon
from tests import fixtures
from tests.fixtures import checkpoints
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import saved_state

on_jax, on_tensorflow = map(pytest.mark.backend, ("jax", "tensorflow"))


def unpacked(name, form, folder):
    shutil.unpack_archive(fixtures.stored(name, f"{form}.zip"), folder)
    return folder


def weights_and_list(name, folder):
    stored = keras.saving.load_model(
        fixtures.stored(name, "keras"), compile=False
    )
    path = unpacked(name, "list", folder) / "variables.pickle"
    return stored.get_weights(), pickle.loads(path.read_bytes())


def old_file(model, name, folder):
    model.load_weights(fixtures.stored(name, "keras"))


def old_orbax(model, name, folder):
    model.load_weights(unpacked(name, "orbax", folder))


def old_tf(model, name, folder):
    path = f"{unpacked(name, 'tf', folder)}/run"
    checkpoints.tf_checkpoint(model).read(path).assert_consumed()


def old_tf_before_build(model, name, folder):
    optimizer = model.optimizer
    model.compile(type(optimizer).from_config(optimizer.get_config()), "mse")
    status = checkpoints.tf_checkpoint(model).read(
        f"{unpacked(name, 'tf', folder)}/run"
    )
    model.optimizer.build(model.trainable_variables)
    status.assert_consumed()


def old_list_before_the_weights(model, name, folder):
    weights, values = weights_and_list(name, folder)
    model.optimizer.set_weights(values)
    model.set_weights(weights)


@pytest.mark.parametrize("name", ["state_remainder", *fixtures.NARROWED])
@pytest.mark.parametrize(
    "read",
    [
        old_file,
        pytest.param(old_orbax, marks=on_jax),
        pytest.param(old_tf, marks=on_tensorflow),
        pytest.param(old_tf_before_build, marks=on_tensorflow),
        old_list_before_the_weights,
    ],
)
def test_float32_remainders_and_sums_open(name, read, tmp_path):
    model = fixtures.compiled(name)
    read(model, name, tmp_path)
    archive = zipfile.ZipFile(fixtures.stored(name, "keras"))
    with h5py.File(io.BytesIO(archive.read("model.weights.h5"))) as file:
        stored = {key: x[()] for key, x in file["optimizer/vars"].items()}
    for key in ("0.remainder", "1.remainder"):
        fixtures.assert_same_remainder(model, key, stored[key])
    if name in fixtures.NARROWED:
        key = "0.accumulated_gradient"
        assert stored[key].dtype == "float32" and stored[key].any()
        sums = saved_state(model.optimizer)[key]
        assert_same([sums], [stored[key].astype("bfloat16")])
    truth = np.load(fixtures.stored(name, "npz")).values()
    assert_close(fixtures.advance(model, range(3, 6)), truth, 2**-7)


def test_an_old_remainder_does_not_come_back_after_a_step(tmp_path):
    model = fixtures.compiled("state_remainder")
    old_list_before_the_weights(model, "state_remainder", tmp_path)
    fixtures.advance(model, [3])
    before = list(map(array, model.optimizer.variables))
    model.set_weights(model.get_weights())
    assert_same(model.optimizer.variables, before)


def built(optimizer):
    keras.backend.clear_session(free_memory=False)
    dense = keras.layers.Dense
    # Sizes are odd and even, and two weights in a row have one shape.
    stack = [dense(33, use_bias=False, dtype="bfloat16") for _ in range(2)]
    stack.append(dense(2, dtype="float16"))
    model = keras.Sequential([keras.Input((33,)), *stack])
    model.compile(optimizer(), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def by_file(source, target, folder):
    source.save_weights(folder / "m.weights.h5")
    target.load_weights(folder / "m.weights.h5")


def by_tree(source, target, folder):
    target.set_state_tree(source.get_state_tree("numpy_array"))


def by_tf(source, target, folder):
    checkpoints.write_tf(source, folder)
    checkpoints.tf_checkpoint(target).read(f"{folder}/run").assert_consumed()


def by_list(source, target, folder):
    target.optimizer.set_weights(list(map(array, source.optimizer.variables)))
    target.set_weights(source.get_weights())


STORES = [by_file, by_tree, pytest.param(by_tf, marks=on_tensorflow), by_list]


@pytest.mark.all_cases
@pytest.mark.parametrize("first", ["remainder", "stochastic"])
@pytest.mark.parametrize("move", STORES)
def test_a_run_resumes_under_either_rounding(first, move, tmp_path):
    def model(rounding):
        options = {"state_dtype": "sfp8", "gradient_accumulation_steps": 2}
        options["fast_path"] = False
        return built(
            lambda: SGD(0.01, 0.9, weight_rounding=rounding, **options)
        )

    source, same = model(first), model(first)
    other = model("stochastic" if first == "remainder" else "remainder")
    fixtures.advance(source, range(3))
    for target in (same, other):
        move(source, target, tmp_path)
    theirs = saved_state(source.optimizer)
    for key, value in saved_state(other.optimizer).items():
        if "remainder" in key:
            assert not value.any(), key
        else:
            assert value.tobytes() == theirs[key].tobytes(), key
    truth = fixtures.advance(source, range(3, 6))
    assert_same(fixtures.advance(same, range(3, 6)), truth)
    assert_close(fixtures.advance(other, range(3, 6)), truth, 0.05)


@pytest.mark.parametrize(
    "dtypes", [("sfp8", "softsign8"), ("softsign8", "float32")]
)
def test_codes_are_converted_from_a_file_and_else_refused(dtypes, tmp_path):
    source, target = (built(lambda x=x: Muon(state_dtype=x)) for x in dtypes)
    fixtures.advance(source, range(1))
    weights = target.get_weights()
    for move in (by_list, by_tree):
        with pytest.raises(ValueError, match="`state_dtype`|are neither"):
            move(source, target, tmp_path)
    assert_same(target.get_weights(), weights)
    assert not array(target.optimizer.iterations)
    by_file(source, target, tmp_path)
    state = saved_state(target.optimizer)
    momentum = state["0.momentum"].astype("float64")
    if dtypes[1] == "softsign8":
        momentum *= state["0.momentum.scale"][:, None] / (254 - abs(momentum))
    assert_close([momentum], fixtures.normal([(33, 33)], 0), 0.05)
