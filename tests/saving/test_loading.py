"""Loading takes over what fits, never reinterprets state, and says so."""

import json

import keras
import numpy as np
import pytest

from keras_optim import SGD
from keras_optim import SOAP
from keras_optim import Adam
from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from keras_optim import RMSprop
from keras_optim.schedules import WarmupStableDecay
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import saved_state
from tests.references import rules
from tests.references.step import train

SHAPES = [(32, 40), (5,)]
SERIES = gradient_series(SHAPES, 12)
Cosine = keras.optimizers.schedules.CosineDecay
either_way = pytest.mark.parametrize("is_built", [False, True])


def trained(optimizer, steps=4):
    return Run(optimizer, normal(SHAPES, 0)).steps(SERIES[:steps])


def loaded(optimizer, state, is_built=True):
    if not is_built:
        optimizer.load_own_variables(dict(state))
    run = Run(optimizer, normal(SHAPES, 0))
    if is_built:
        optimizer.load_own_variables(dict(state))
    return run


def loaded_with_one_warning(match, *arguments):
    with pytest.warns(UserWarning, match=match) as caught:
        run = loaded(*arguments)
    assert [w.category for w in caught].count(UserWarning) == 1
    return run


def assert_is_fresh(run, twin):
    assert_close(run.steps(SERIES[:4]).updates, trained(twin).updates)


def with_manifest(state, **entries):
    manifest = json.loads(state["manifest"].tobytes()) | entries
    return state | {
        "manifest": np.frombuffer(json.dumps(manifest).encode(), "uint8")
    }


def in_format_1(state):
    return with_manifest(state, version=1, run=None)


def in_format_2(state, rule, schedule):
    run = {"rule": rule, "rates": {"learning_rate": schedule}}
    run |= {"micro_batches": 1, "rate": None}
    return with_manifest(state, version=2, run=run)


def falling(optimizer, steps, state=None):
    """Where one weight ends, from 0 and under a gradient of 1."""
    run = Run(optimizer, [np.zeros(1)])
    if state is not None:
        optimizer.load_own_variables(dict(state))
    return run.steps([[np.ones(1)]] * steps).weights[0].item()


@either_way
def test_another_rate_stays_and_the_moments_come(is_built):
    first = trained(Adam(1e-2))
    state = saved_state(first.optimizer)
    run = loaded_with_one_warning(
        "0.01.*keeps.*0.001", Adam(1e-3), state, is_built
    )
    first.start = first.weights
    truth = [0.1 * u for u in first.step(SERIES[4]).updates]
    assert_close(run.step(SERIES[4]).updates, truth, 1e-3)


@either_way
def test_state_that_holds_the_old_rate_does_not_come(is_built):
    state = saved_state(trained(SGD(1.0, 0.9)).optimizer)
    run = loaded_with_one_warning("keeps", SGD(0.01, 0.9), state, is_built)
    assert_is_fresh(run, SGD(0.01, 0.9))


@either_way
@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("old", [1e-2, Cosine(1e-2, 4)])
def test_a_new_schedule_starts_at_0_with_the_moments(old, is_shared, is_built):
    def make(rate):  # The power of a beta of 0 must not pass for a zeroed one.
        return Adam(rate, beta_1=0, use_global_beta_pow=is_shared)

    state = saved_state(trained(make(old)).optimizer)
    new = Cosine(1e-2, 5)
    run = loaded_with_one_warning("its step 0", make(new), state, is_built)
    moments, truth = {}, 0
    for t, grads in enumerate(SERIES[:7], -4):
        rate = 1e-2 * (1 + np.cos(np.pi * t / 5)) / 2 * (t >= 0)
        truth -= rules.adam(grads[1].astype(float), moments, rate, beta_1=0)
    assert_close(run.steps(SERIES[4:7]).updates[1:], [truth])


def test_a_new_schedule_drops_pending_micro_batches_and_sgd_s_momentum():
    def make(rate):
        return SGD(rate, 0.9, gradient_accumulation_steps=2)

    state = saved_state(trained(make(1.0), 5).optimizer)
    run = loaded_with_one_warning("pending", make(Cosine(0.1, 9)), state)
    assert_is_fresh(run, make(Cosine(0.1, 9)))


@pytest.mark.parametrize("version", [2, 3])
def test_a_longer_schedule_goes_on_from_the_saved_step(version):
    optimizer = SGD(WarmupStableDecay(0.1, 10, 2, 2))
    before, state = falling(optimizer, 4), saved_state(optimizer)
    if version == 2:
        config = WarmupStableDecay(0.1, 10, 2, 2).get_config()
        state = in_format_2(state, "sgd", {"WarmupStableDecay": config})
    after = falling(SGD(WarmupStableDecay(0.1, 12, 2, 2)), 8, state)
    assert before + after == pytest.approx(-1.0, 1e-6)


def test_a_constant_rate_goes_on_into_a_decay_with_its_momentum():
    optimizer = SGD(0.1, 0.5)
    falling(optimizer, 2)
    decay = SGD(WarmupStableDecay(0.1, 4, decay_steps=2), 0.5)
    after = falling(decay, 2, saved_state(optimizer))
    assert after == pytest.approx(-(0.175 + 0.1375), 1e-6)


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    """It has no `get_config`."""

    def __init__(self, start):
        self.start = start

    def __call__(self, step):
        self.last = self.start * 0.5 ** keras.ops.cast(step, "float32")
        return self.last


@pytest.mark.parametrize("version", [2, 3])
def test_a_schedule_that_keeps_its_last_rate_resumes(version):
    first = Run(SGD(Halving(1.0)), [np.zeros(1)])
    for _ in range(2):
        first.compiled_step([np.ones(1)])
    state = saved_state(first.optimizer)
    if version == 2:
        config = {"start": 1.0, "last": 0.5}
        state = in_format_2(state, "sgd", {"Halving": config})
    assert falling(SGD(Halving(1.0)), 1, state) == -0.25
    with pytest.warns(UserWarning, match="its step 0"):
        assert falling(SGD(Halving(2.0)), 1, state) == -2


@either_way
@pytest.mark.parametrize("rate", [1e-2, Cosine(1e-2, 9), Halving(0.1)])
def test_the_same_rate_resumes(rate, is_built):
    first = trained(Adam(rate))
    if rate == 1e-2:
        first.optimizer.learning_rate = 0.5
    run = loaded(Adam(rate), saved_state(first.optimizer), is_built)
    assert run.snapshot()[2:] == first.snapshot()[2:]


def test_format_1_brings_its_rate_with_a_warning():
    first = trained(Adam(1e-2))
    state = in_format_1(saved_state(first.optimizer))
    run = loaded_with_one_warning("sets the learning rate", Adam(1e-5), state)
    assert run.snapshot()[2:] == first.snapshot()[2:]


def test_from_keras_an_unbuilt_optimizer_keeps_its_rate():
    state = saved_state(trained(keras.optimizers.Adam(1e-2)).optimizer)
    with pytest.warns(UserWarning, match="keeps|does not name"):
        run = loaded(Adam(1e-5), state, is_built=False)
    assert array(run.optimizer.learning_rate) == np.float32(1e-5)


@either_way
def test_keras_s_momentum_is_not_taken_for_a_second_moment(is_built):
    state = saved_state(trained(keras.optimizers.SGD(1e-3, 0.9)).optimizer)
    run = loaded_with_one_warning(
        "another optimizer", RMSprop(), state, is_built
    )
    assert_is_fresh(run, RMSprop())


@pytest.mark.parametrize("form", [dict, in_format_1])
def test_another_rule_s_file_is_reported_when_it_is_loaded(form):
    state, optimizer = form(saved_state(trained(Muon(0.1)).optimizer)), SGD(0.1)
    with pytest.warns(UserWarning, match="rule 'muon'"):
        optimizer.load_own_variables(state)
    assert_is_fresh(Run(optimizer, normal(SHAPES, 0)), SGD(0.1))


def test_a_conflict_that_shows_at_build_only_warns():
    state = in_format_1(saved_state(trained(Adam(0.1)).optimizer))
    run = loaded_with_one_warning("rule was 'adam'", SGD(0.1), state, False)
    assert_is_fresh(run, SGD(0.1))


@either_way
@pytest.mark.parametrize(("old", "new"), [(AdamW, Muon), (Muon, AdamW)])
def test_under_another_class_weights_that_keep_their_rule_resume(
    old, new, is_built
):
    def make(cls):
        return cls(0.1, weight_decay=0)

    first = trained(make(old))
    state, first.start = saved_state(first.optimizer), first.weights
    run = loaded_with_one_warning("rule", make(new), state, is_built)
    fresh = Run(make(new), run.start)
    for each in (run, fresh, first):
        each.steps(SERIES[4:6])
    assert_close(run.updates, [fresh.updates[0], first.updates[1]])


def test_momentum_does_not_come_to_a_weight_with_another_scale():
    def make():
        return SGD(0.1, 0.9, groups=[Group("w*", learning_rate_scale=0.01)])

    state = saved_state(trained(SGD(0.1, 0.9)).optimizer)
    assert_is_fresh(loaded_with_one_warning("scale", make(), state), make())


@either_way
@pytest.mark.parametrize("count", [2, 3, None])
def test_another_count_s_micro_batches_are_dropped(count, is_built):
    state = saved_state(
        trained(SGD(gradient_accumulation_steps=8), 7).optimizer
    )
    ours, twin = (SGD(gradient_accumulation_steps=count) for _ in range(2))
    assert_is_fresh(
        loaded_with_one_warning("pending", ours, state, is_built), twin
    )


@pytest.mark.parametrize(
    ("cls", "theirs", "ours", "missing"),
    [
        (AdamW, {"state_dtype": "sfp8"}, {}, "0.velocity.scale"),
        (AdamW, {}, {}, "0.velocity"),
        (SOAP, {}, {"max_precondition_dim": 32}, None),
        (SOAP, {"max_precondition_dim": 32}, {}, None),
        (SOAP, {}, {"groups": [Group("w0", splits=2)]}, None),
        (RMSprop, {"centered": True}, {}, None),
    ],
)
def test_state_of_another_meaning_starts_fresh(cls, theirs, ours, missing):
    state = saved_state(trained(cls(**theirs)).optimizer)
    state.pop(missing, None)
    run = loaded_with_one_warning("mean something else", cls(**ours), state)
    assert_close(
        run.steps(SERIES[:4]).updates[:1], trained(cls(**ours)).updates[:1]
    )


@either_way
def test_an_unfrozen_weight_gets_its_own_bias_correction(is_built):
    first = Run(Adam(0.1), normal(SHAPES, 0)[:1])
    first.steps([grads[:1] for grads in SERIES[:6]])
    run = loaded(Adam(0.1), saved_state(first.optimizer), is_built)
    run.steps(SERIES[6:9])
    resumed = loaded(Adam(0.1), saved_state(run.optimizer), is_built)
    for variable, value in zip(resumed.variables, run.weights):
        variable.assign(value)
    first.start = first.weights
    first.steps([grads[:1] for grads in SERIES[6:]])
    fresh = train(rules.adam, run.start, SERIES[6:], 0.1)
    assert_close(run.steps(SERIES[9:]).updates, [first.updates[0], fresh[1]])
    assert_same(resumed.steps(SERIES[9:]).weights, run.weights)


@pytest.mark.backend("jax", "tensorflow")
def test_a_compiled_step_keeps_one_clock_so_all_start_fresh():
    first = Run(Adam(0.1), normal(SHAPES, 0)[:1]).step(SERIES[0][:1])
    run = Run(Adam(0.1), normal(SHAPES, 0)).compiled_step(SERIES[0])
    with pytest.warns(UserWarning, match="all start fresh"):
        run.optimizer.load_own_variables(saved_state(first.optimizer))
    run.start = run.weights
    truth = train(rules.adam, run.start, SERIES[1:2], 0.1)
    assert_close(run.compiled_step(SERIES[1]).updates, truth)


def test_set_weights_leaves_hyperparameters_alone():
    first = trained(AdamW(0.1, weight_decay=0.5))
    run = Run(AdamW(0.1, weight_decay=0), first.weights)
    with pytest.warns(UserWarning, match="another `weight_decay`"):
        run.optimizer.set_weights(first.optimizer.variables)
    first.optimizer.weight_decay = 0
    assert_same(run.step(SERIES[4]).weights, first.step(SERIES[4]).weights)


def test_set_weights_takes_the_variables_of_keras_s_class():
    first = trained(keras.optimizers.Adam(0.1))
    run, first.start = Run(Adam(), first.weights), first.weights
    run.optimizer.set_weights(first.optimizer.variables)
    assert_close(run.step(SERIES[4]).updates, first.step(SERIES[4]).updates)


def test_set_weights_names_the_misfit_and_changes_nothing():
    run = trained(Adam())
    before, values = (
        run.snapshot(),
        [0 * array(v) for v in run.optimizer.variables],
    )
    place = [x.shape for x in values].index((5,))
    values[place] = np.zeros(6)
    with pytest.raises(ValueError, match=r"w1_momentum' has the shape \(5,\)"):
        run.optimizer.set_weights(values)
    assert run.snapshot() == before
