"""CUDA graphs: the step's own, and a user's around `apply`."""

import gc

import keras
import numpy as np
import pytest

from keras_optim import SGD
from keras_optim._step import registry
from tests.cases import make
from tests.gpu.simulation import Violation
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal

pytestmark = pytest.mark.backend("torch")
SHAPES = [(8, 12), (8, 12), (12, 8), (3,)]


class Positive(keras.constraints.Constraint):
    def __call__(self, w):
        return w * (w > 0)


def replays_of(optimizer, gpu, **options):
    Run(optimizer, normal(SHAPES, 0), **options).steps(
        gradient_series(SHAPES, 4)
    )
    return gpu.cost.replays


@pytest.mark.parametrize("skip", [False, True])
def test_a_user_s_graph_keeps_the_arguments_that_it_captured(skip, gpu):
    run = Run(SGD(1.0), [np.zeros((8, 8))])
    ones, hundreds = ([run.tensor(np.full((8, 8), x))] for x in (1, 100))
    run.optimizer.apply(ones)
    replay = gpu.user_s_graph(lambda: run.optimizer.apply(ones))
    for _ in range(4):  # The last two of these replay the step's own graph.
        run.optimizer.apply(hundreds, skip=skip)
        before = run.weights[0]
        replay()
        assert (run.weights[0] - before == -1).all()
    assert (run.weights[0] == (-5 if skip else -405)).all()


def test_no_garbage_is_collected_during_a_capture(gpu):
    thresholds = gc.get_threshold()
    gc.set_threshold(10, 10**6, 10**6)
    try:
        assert replays_of(make("AdamW"), gpu) == 2 and gc.isenabled()
    finally:
        gc.set_threshold(*thresholds)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "fault", ["second stream", "collected", "reads a value"]
)
def test_the_stand_in_sees_what_would_spoil_a_capture(fault, gpu):
    from keras_optim._backends.torch import graphs

    torch = graphs.torch
    faults = {
        "second stream": lambda: torch.cuda.stream(torch.cuda.Stream()),
        "collected": gc.collect,
        "reads a value": torch.ones(()).item,
    }
    with pytest.raises(Violation, match=fault):
        graphs.capture(faults[fault])


@pytest.mark.parametrize(("name", "replays"), [("AdamW", 2), ("Muon", 0)])
def test_a_registered_function_costs_only_its_users_their_graph(
    name, replays, gpu, monkeypatch
):
    monkeypatch.setattr(registry, "_REGISTRATIONS", [])
    registry.register_fast_path("orthogonalize", backend="torch")(
        lambda x, *_: x
    )
    monkeypatch.setattr("keras_optim._backends.torch.sizes.LARGE_MODEL", 2**21)
    assert replays_of(make(name), gpu) == replays


@pytest.mark.parametrize(
    ("constraint", "replays"),
    [(keras.constraints.NonNeg(), 2), (Positive(), 0)],
    ids=["Keras's", "a user's"],
)
def test_only_a_user_s_constraint_costs_the_graph(constraint, replays, gpu):
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 4)
    with pytest.warns(
        UserWarning, match="'w0' cannot use its Triton.*constraint"
    ):
        fast, plain = (
            Run(
                make("AdamW", fast_path=x), weights, constraint=constraint
            ).steps(series)
            for x in (True, False)
        )
    assert gpu.cost.replays == replays
    assert_close(fast.updates, plain.updates)
