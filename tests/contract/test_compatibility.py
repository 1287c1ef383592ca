"""The two promises: programs keep working, and stored files keep opening."""

import inspect
import io
import pathlib
import pickle
import pkgutil
import re
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest

import keras_optim
from keras_optim._arguments import arguments
from keras_optim._base.optimizer import Optimizer
from keras_optim._optimizers.auto_muon import brake
from keras_optim._optimizers.auto_muon import constants
from tests import fixtures
from tests.fixtures import checkpoints
from tests.fixtures import midway
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import saved_state
from tests.helpers import state_of

LISTING = pathlib.Path(__file__).parents[1] / "public_interface.txt"
MODULES = ["callbacks", "rules", "schedules", "sfp"]
ADDED_IN_FORMAT_2 = ["gradient_norms", "nonfinite_steps"]
ADDED_IN_FORMAT_4 = ["next_iteration", "weight_samples"]
ADDED_IN_FORMAT_4 += ["weight_decay", "decay_scale"]  # One is AutoMuon's.
ADDED_IN_FORMAT_4 += brake.CLOCK
METHODS = [
    "apply",
    "stateless_apply",
    "exclude_from_weight_decay",
    "summary",
    "averaged_weights",
    "reset_state",
    "set_group",
    "diagnose",
]


def public_objects():
    found = {name: getattr(keras_optim, name) for name in keras_optim.__all__}
    for prefix in MODULES:
        module = found.pop(prefix)
        found |= {f"{prefix}.{x}": getattr(module, x) for x in module.__all__}
    # `test_drop_in.py` has Keras's own, which differ from version to version.
    found = {
        k: x
        for k, x in found.items()
        if not getattr(x, "__module__", "").startswith("keras.")
    }
    return found | {f"optimizer.{x}": getattr(Optimizer, x) for x in METHODS}


def is_callable(name, value):
    """Whether it is a function or a class to call, and no alias or module."""
    return (
        getattr(value, "__module__", "").startswith("keras_optim")
        and name != "rules.Options"
    )


def interface():
    """One line per parameter, so that an addition is only added lines."""
    lines = []
    for name, value in public_objects().items():
        signature = (
            inspect.signature(value).parameters
            if is_callable(name, value)
            else {}
        )
        for i, p in enumerate(signature.values()):
            place = i if p.kind is p.POSITIONAL_OR_KEYWORD else "keyword"
            line = f"{name} {place} {p.replace(annotation=p.empty)}"
            lines.append(re.sub(r"=Range\(.*", "=Range", line))
        lines.append(name)
    shared = arguments.declared(Optimizer).items()
    return sorted(
        lines + [f"optimizer keyword {k}={x.default!r}" for k, x in shared]
    )


def test_public_names_and_signatures():
    """Lines may be added to the listing. None may be changed or removed."""
    assert interface() == LISTING.read_text().splitlines()
    modules = [m.name for m in pkgutil.iter_modules(keras_optim.__path__)]
    assert [m for m in modules if not m.startswith("_")] == MODULES


def assert_holds_the_stored_state(model, name):
    path = fixtures.stored(name, "keras")
    loaded = saved_state(model.optimizer)
    with h5py.File(
        io.BytesIO(zipfile.ZipFile(path).read("model.weights.h5"))
    ) as file:
        stored = {key: x[()] for key, x in file["optimizer/vars"].items()}
    del stored["manifest"]
    for key, value in stored.items():
        if value.dtype.kind == "i":  # int64 on TensorFlow, and int32 elsewhere.
            assert np.array_equal(value, loaded[key]), key
        elif key.endswith(".remainder"):  # It was a difference, in float32.
            fixtures.assert_same_remainder(model, key, value)
        else:
            assert value.tobytes() == loaded[key].tobytes(), key


@pytest.mark.parametrize("name", fixtures.CASES)
def test_a_stored_model_loads_whole_and_resumes(name):
    model = keras.saving.load_model(fixtures.stored(name, "keras"))
    assert_holds_the_stored_state(model, name)
    assert_resumes(model, name)


@pytest.mark.parametrize(
    "name",
    [x for x in fixtures.CASES if fixtures.stored(x, "weights.h5").exists()],
)
def test_a_stored_weights_file_loads_whole_and_resumes(name):
    model = fixtures.compiled(name)
    model.load_weights(fixtures.stored(name, "weights.h5"))
    assert_holds_the_stored_state(model, name)
    assert_resumes(model, name)


def test_a_group_s_multiplier_of_the_decay_in_format_3():
    model = keras.saving.load_model(
        fixtures.stored("auto_group_decay", "keras")
    )
    assert_resumes(model, "auto_group_decay")


@pytest.mark.parametrize("name", ["auto_defaults", "auto_schedule"])
def test_a_converted_run_is_saved_again_and_resumes(name, tmp_path):
    keras.saving.load_model(fixtures.stored(name, "keras")).save(
        tmp_path / "again.keras"
    )
    assert_resumes(keras.saving.load_model(tmp_path / "again.keras"), name)


def assert_resumes(model, name):
    truth = np.load(fixtures.stored(name, "npz")).values()
    with pytest.MonkeyPatch.context() as patch:
        # Format 3's AutoMuon lacked these two parts. Without them, converted
        # state has to give the very steps that the stored run went on to take.
        if fixtures.stored(name, "npz").parent.name == "v3":
            patch.setattr(constants, "INPUT_POWER", 0.0)
            patch.setattr(constants, "CAUTION", 0.0)
        updates = fixtures.advance(model, range(3, 6))
    # SOAP's bases, and low-bit rounding, magnify the backends' differences.
    assert_close(updates, truth, 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", midway.TOTAL_STEPS)
def test_format_3_s_auto_muon_goes_on_without_a_jump_in_its_loss(name):
    """Today's whole rule takes over, and is held to the release's own run."""
    model = keras.saving.load_model(midway.FOLDER / f"{name}.keras")
    ratios = midway.train(model) / np.load(midway.FOLDER / f"{name}.npy")
    assert ratios[0] < 1.1 and ratios.mean() < 1.05, ratios


def read_orbax(model, folder, name):
    model.load_weights(folder)


def read_tf(model, folder, name):
    checkpoints.tf_checkpoint(model).read(f"{folder}/run").assert_consumed()


def read_list(model, folder, name):
    stored = keras.saving.load_model(
        fixtures.stored(name, "keras"), compile=False
    )
    model.set_weights(stored.get_weights())
    values = pickle.loads((folder / "variables.pickle").read_bytes())
    added = [v.name for v in model.optimizer.variables[len(values) :]]
    assert all(
        x.endswith((*ADDED_IN_FORMAT_2, *ADDED_IN_FORMAT_4)) for x in added
    )
    model.optimizer.set_weights(values)


READERS = [
    pytest.param(read_orbax, marks=pytest.mark.backend("jax")),
    pytest.param(read_tf, marks=pytest.mark.backend("tensorflow")),
    read_list,
]


def model_from(read, name, folder):
    form = read.__name__.removeprefix("read_")
    shutil.unpack_archive(fixtures.stored(name, f"{form}.zip"), folder)
    model = fixtures.compiled(name)
    read(model, folder, name)
    return model


@pytest.mark.parametrize("name", fixtures.CASES)
@pytest.mark.parametrize("read", READERS)
def test_a_checkpoint_by_path_or_position_loads_whole(name, read, tmp_path):
    model = model_from(read, name, tmp_path)
    assert_holds_the_stored_state(model, name)
    assert_resumes(model, name)


@pytest.mark.parametrize("name", fixtures.WIDENED)
@pytest.mark.parametrize("read", READERS)
def test_low_bit_state_opens_into_float32_slots(name, read, tmp_path):
    """Only the first update is stored: later ones are no longer rounded."""
    models = [
        keras.saving.load_model(fixtures.stored(name, "keras")),
        model_from(read, name, tmp_path),
        fixtures.compiled(name),
    ]
    models[2].set_weights(models[1].get_weights())
    models[2].optimizer.load_own_variables(saved_state(models[1].optimizer))
    for model in models:
        truth = np.load(fixtures.stored(name, "npz")).values()
        assert_close(fixtures.advance(model, [3]), truth)
    first, *others = (fixtures.advance(model, [4]) for model in models)
    for updates in others:
        assert_close(updates, first)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("name", fixtures.WIDENED)
def test_float32_slots_go_through_a_new_tf_checkpoint(name, tmp_path):
    model, other = fixtures.compiled(name), fixtures.compiled(name)
    fixtures.advance(model, range(2))
    checkpoints.write_tf(model, tmp_path)
    read_tf(other, tmp_path, name)
    assert_same(state_of(other.optimizer), state_of(model.optimizer))


def test_a_stored_weight_file_loads():
    model = fixtures.build()
    keras_optim.load_weights(model, fixtures.FOLDER / "weights.safetensors")
    assert_same(
        model.get_weights(), np.load(fixtures.FOLDER / "weights.npz").values()
    )
