"""Groups by name and by predicate, and changing them during a run."""

import keras
import numpy as np
import pytest

from keras_optim import SGD
from keras_optim import Group
from keras_optim import Muon
from tests.helpers import Run
from tests.helpers import saved_state

ONES = [np.ones(1)] * 3


def moves(run):
    run.start = run.weights
    return [-u.item() for u in run.compiled_step(ONES).updates]


def test_set_group_takes_effect_without_recompiling(fast_path):
    groups = [
        Group(["w0", "w1"], name="body", learning_rate_scale=0.0),
        Group("w1", learning_rate_scale=0.5),
        Group(["w0", "w2"], name="ends"),
    ]
    run = Run(SGD(1, groups=groups, fast_path=fast_path), [np.zeros(1)] * 3)
    assert moves(run) == [0, 0.5, 1]
    traces = run.traces
    run.optimizer.set_group("body", learning_rate_scale=0.25)
    assert moves(run) == [0.25, 0.5, 1]
    run.optimizer.set_group("ends", learning_rate_scale=2, weight_decay=0.5)
    assert moves(run) == [2 - 0.25, 0.5, 2 - 2]
    assert [r.learning_rate_scale for r in run.optimizer.routing] == [2, 0.5, 2]
    assert run.traces == traces and groups[0].learning_rate_scale == 0


def test_a_named_decay_reaches_biases_but_not_what_is_excluded():
    optimizer = Muon(1, groups=[Group("w*", name="all")])
    optimizer.exclude_from_weight_decay(var_names=["w1"])
    run = Run(optimizer, [np.ones(1), np.ones(1)]).step([[0], [0]])
    assert run.weights == [1, 1]
    optimizer.set_group("all", weight_decay=0.5)
    assert run.step([[0], [0]]).weights == [0.5, 1]


@pytest.mark.parametrize("form", ["config", "state"])
def test_what_was_set_is_saved(form):
    def make():
        return SGD(1, groups=[Group("w0", name="a", learning_rate_scale=0)])

    first = Run(make(), ONES).optimizer
    first.set_group("a", learning_rate_scale=0.25)
    second = SGD.from_config(first.get_config()) if form == "config" else make()
    if form == "state":
        second.load_own_variables(saved_state(first))
    assert moves(Run(second, ONES)) == [0.25, 1, 1]


def test_bad_names_and_values_change_nothing():
    optimizer = SGD(groups=[Group("w0", name="a"), Group("w1", name="b")])
    with pytest.raises(ValueError, match="one of 'a', 'b'. Received: name='c'"):
        optimizer.set_group("c", weight_decay=0)
    with pytest.raises(ValueError, match="`weight_decay` must be"):
        optimizer.set_group("a", learning_rate_scale=2, weight_decay=-1)
    assert optimizer.groups[0].learning_rate_scale is None
    with pytest.raises(ValueError, match="distinct names"):
        SGD(groups=[Group("w0", name="a"), Group("w1", name="a")])


@keras.saving.register_keras_serializable("tests")
def is_last(variable):
    return variable.name == "w2"


def test_a_predicate_is_resolved_at_build_and_saved_either_way():
    optimizer = SGD(1, groups=[Group(is_last, learning_rate_scale=3)])
    unbuilt = SGD.from_config(optimizer.get_config())
    assert moves(Run(optimizer, ONES)) == moves(Run(unbuilt, ONES)) == [1, 1, 3]
    assert "is_last" not in str(optimizer.get_config())
    assert moves(Run(SGD.from_config(optimizer.get_config()), ONES)) == [
        1,
        1,
        3,
    ]
    with pytest.raises(ValueError, match="true of no trainable variable"):
        Run(SGD(groups=[Group(lambda v: False)]), ONES)


def test_a_file_s_routing_does_not_replace_another_selection():
    first = Run(SGD(1, groups=[Group(is_last, learning_rate_scale=3)]), ONES)
    other = SGD(
        1, groups=[Group(lambda v: v.name == "w0", learning_rate_scale=3)]
    )
    other.load_own_variables(saved_state(first.optimizer))
    assert moves(Run(other, ONES)) == [3, 1, 1]


@pytest.mark.parametrize("match", ["body", lambda v: "body" in v.path])
def test_a_match_of_only_frozen_weights_is_no_error_in_a_model(match):
    body = keras.layers.Dense(2, name="body", trainable=False)
    model = keras.Sequential([keras.Input((2,)), body, keras.layers.Dense(1)])
    groups = [Group(match, learning_rate_scale=0.1)]
    optimizer = SGD(groups=groups, model=model)
    optimizer.build(model.trainable_variables)
    assert [r.learning_rate_scale for r in optimizer.routing] == [1, 1]
    with pytest.raises(
        ValueError, match="pass the layer|no trainable variable"
    ):
        SGD(groups=groups).build([keras.Variable(1.0)])
