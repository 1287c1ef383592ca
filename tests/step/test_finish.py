"""The last part of an `OrthogonalRule`."""

import keras
import numpy as np
import pytest

from keras_optim import _backends
from keras_optim import rules
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import path_of
from tests.leading import Leading
from tests.leading import LeadingRule
from tests.leading import leading
from tests.leading import moves

SHAPES = [(4, 9)] * 3 + [(12, 5)]


def variant(name, **attributes):
    rule = type(name, (LeadingRule,), attributes)
    return rules.register(name, rule)(type(name, (Leading,), {}))


def test_it_moves_the_weight_and_its_average(fast_path):
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 3)
    optimizer = Leading(use_ema=True, ema_momentum=0.5, fast_path=fast_path)
    run = Run(optimizer, weights).steps(series)
    assert_close(run.updates, moves(weights, series))
    optimizer.finalize_variable_values(run.variables)
    paths = map(leading, weights, zip(*series))
    averages = [np.tensordot([0.25, 0.25, 0.5], x, 1) for x in paths]
    assert_close(run.updates, [x - w for x, w in zip(averages, weights)])


def test_the_rule_applies_a_constraint_to_its_state():
    weights, series = normal(SHAPES[2:], 0), gradient_series(SHAPES[2:], 3)
    weights = [0.01 * abs(w) for w in weights]
    run = Run(Leading(), weights, constraint=keras.constraints.NonNeg())
    truth = moves(weights, series, constraint=lambda x: np.maximum(x, 0))
    assert_close(run.steps(series).updates, truth)


def test_low_bit_state_in_a_model_of_many_chunks(monkeypatch):
    monkeypatch.setattr(_backends.BACKEND, "chunk_size", lambda device: 8)
    weights, series = normal(SHAPES[2:], 0), gradient_series(SHAPES[2:], 3)
    run = Run(Leading(state_dtype="bfloat16"), weights).steps(series)
    assert_close(run.updates, moves(weights, series), 0.01)
    dtypes = [v.dtype for v in run.optimizer.variables if "lead" in v.name[2:]]
    assert dtypes.count("bfloat16") == 2


def test_it_rounds_with_other_noise_than_before():
    def before(self, gradient, state, hyper, view):
        return gradient, {"momentum": 0 * gradient + 1 + 2**-8}

    def finish(self, weight, step, state, hyper):
        return step, state | {"lead": 0 * step + 1 + 2**-8}

    cls = variant("halfway", before=before, finish=finish)
    weights = normal([(32, 32)], 0)
    run = Run(cls(state_dtype="bfloat16"), weights).step(weights)
    first, last = (
        array(v) > 1 for v in run.optimizer.variables if v.dtype == "bfloat16"
    )
    assert 0.4 < first.mean() < 0.6 and 0.4 < last.mean() < 0.6
    assert (first != last).mean() > 0.1


@pytest.mark.backend("torch")
@pytest.mark.cpu
def test_inductor_compiles_it(every_size_compiles):
    weights, series = normal(SHAPES[3:], 0), gradient_series(SHAPES[3:], 3)
    run = Run(Leading(fast_path=True), weights).steps(series)
    assert "compiled by Inductor" in path_of(run.optimizer)
    assert_close(run.updates, moves(weights, series))


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("unknown", {"finish_slots": ("led",)}, "`led`, which `slots` lacks"),
        (
            "unread",
            {"after_reads": lambda self, view: ("led",)},
            "`led`, which `slots` lacks",
        ),
        ("unclocked", {"optional_clock": ("age",)}, "`optional_clock`"),
        ("shared", {"after_slots": ("calls", "lead")}, "`lead` to both"),
        (
            "vector",
            {"after_slots": (), "finish_slots": ("calls",)},
            "`calls`, so that must have the weight's shape or be a scalar",
        ),
        (
            "forgetful",
            {"finish": lambda self, weight, step, state, hyper: (step, {})},
            r"each of its slots, \['lead', 'size'\]",
        ),
    ],
)
def test_a_faulty_rule_is_refused_at_build(name, attributes, message):
    with pytest.raises(ValueError, match=message):
        Run(variant(name, **attributes)(), normal([(4, 9)], 0))


@pytest.mark.parametrize("shape", [None, (1,)])
def test_only_a_scalar_slot_is_set_at_build(shape):
    assert rules.Slot(shape=(), initial="build").kind == "exact"
    with pytest.raises(ValueError, match=r"\(\) to be set at build"):
        rules.Slot(shape=shape, initial="build")
