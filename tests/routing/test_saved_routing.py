"""State that was saved under routing by name, as earlier releases had it."""

import keras
import pytest

from keras_optim import SOAP
from keras_optim import Group
from keras_optim import Muon
from keras_optim._base import routing
from keras_optim._routing.owners import Owners
from tests.helpers import array
from tests.helpers import assert_same
from tests.helpers import normal
from tests.helpers import state_of
from tests.routing.test_lookup import decoder
from tests.routing.test_lookup import matrices

AS_SAVED = [
    Group("hidden/kernel", rule="adamw"),
    Group("out/kernel", rule="muon"),
]


def compiled(make=lambda _: Muon(name="o"), is_built=True):
    model = decoder()
    model.compile(make(model), "mse")
    if is_built:
        model.optimizer.build(model.trainable_variables)
    return model


def step(model, seed):
    weights = model.trainable_variables
    grads = normal([w.shape for w in weights], seed)
    model.optimizer.apply(
        list(map(keras.ops.convert_to_tensor, grads)), weights
    )
    return model


@pytest.fixture
def by_name(monkeypatch):
    def trained(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(routing, "first_holding", lambda *_: Owners())
            with pytest.warns(UserWarning, match="Pass `model=`"):
                model = step(compiled(*arguments), 0)
        assert matrices(model.optimizer) == ["up", "out"]
        return model

    return trained


def with_a_layer_in_a_group(model):
    return Muon(groups=[Group(model.layers[0], learning_rate_scale=0.5)])


@pytest.mark.parametrize("make", [lambda _: Muon(), with_a_layer_in_a_group])
def test_a_file_s_routing_wins(make, by_name, tmp_path):
    saved, store = by_name(make), {}
    saved.save_weights(tmp_path / "m.weights.h5")
    saved.save(tmp_path / "m.keras")
    saved.optimizer.save_own_variables(store)
    built, unbuilt = compiled(make), compiled(make, is_built=False)
    built.load_weights(tmp_path / "m.weights.h5")
    unbuilt.set_weights(saved.get_weights())
    unbuilt.optimizer.load_own_variables(store)
    step(saved, 1)
    for model in built, unbuilt, keras.saving.load_model(tmp_path / "m.keras"):
        assert_same(step(model, 1).weights, saved.weights)
        assert_same(model.optimizer.variables, saved.optimizer.variables)


def test_a_list_is_refused_until_groups_restore_the_rules(by_name):
    values = list(map(array, by_name().optimizer.variables))
    with pytest.raises(ValueError, match="hidden_bias_momentum' has the shape"):
        compiled().optimizer.set_weights(values)
    optimizer = compiled(lambda _: Muon(groups=AS_SAVED)).optimizer
    optimizer.set_weights(values)
    assert_same(state_of(optimizer), values[: len(state_of(optimizer))])


@pytest.mark.parametrize("cls", [Muon, SOAP])
def test_a_state_tree_is_refused_whole(cls, by_name):
    tree = by_name(lambda _: cls(name="o")).get_state_tree("numpy_array")
    model = compiled(lambda _: cls(name="o"))
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"hidden/kernel.*out/kernel.*Group"):
        model.set_state_tree(tree)
    assert_same(model.weights, before)


def test_groups_let_a_state_tree_in(by_name):
    saved = by_name()
    model = compiled(lambda _: Muon(name="o", groups=AS_SAVED))
    model.set_state_tree(saved.get_state_tree("numpy_array"))
    assert_same(step(model, 1).weights, step(saved, 1).weights)


@pytest.mark.backend("tensorflow")
def test_a_tensorflow_checkpoint(by_name, tmp_path):
    import tensorflow as tf

    def checkpoint(model):
        return tf.train.Checkpoint(optimizer=model.optimizer)

    saved = by_name()
    path = checkpoint(saved).write(str(tmp_path / "run"))
    with pytest.raises(ValueError, match="incompatible tensor with shape"):
        checkpoint(compiled()).read(path)
    grouped, rerouted = compiled(lambda _: Muon(groups=AS_SAVED)), compiled()
    saved.save_weights(tmp_path / "m.weights.h5")
    rerouted.load_weights(tmp_path / "m.weights.h5")
    rerouted.optimizer.reset_state()
    for model in grouped, rerouted:
        checkpoint(model).read(path).assert_consumed()
        state = (state_of(x.optimizer) for x in (model, saved))
        assert_same(*state)
