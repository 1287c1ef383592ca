"""What a step on torch costs the host, and what it must survive."""

import contextlib

import keras
import numpy as np
import pytest

from keras_optim import SparseRows
from tests.cases import CASES
from tests.cases import EXPORTED
from tests.cases import make
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import saved_state
from tests.references.step import train

pytestmark = pytest.mark.backend("torch")
SHAPES = [(8, 12), (8, 12), (12, 8), (3,)]
ALL_OPTIONS = {"global_clipnorm": 1.0, "use_ema": True, "state_dtype": "sfp8"}
both = pytest.mark.parametrize("name", ["AdamW", "Muon"])


def truth(name, weights, series, **options):
    case = CASES[name]
    return train(case.reference, weights, series, case.rate, 0.1, **options)


def cost_of_step(gpu, run, grads):
    tensors = list(map(run.tensor, grads))
    with gpu.counting() as cost:
        run.optimizer.apply(tensors, run.variables)
    return cost


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", ALL_OPTIONS),
        ("SGD", {}),
        ("SGD", ALL_OPTIONS | {"momentum": 0.9}),
        ("Muon", {}),
        ("Muon", ALL_OPTIONS | {"strip_width": 8}),
        ("Muon", ALL_OPTIONS | {"normuon": True}),
    ],
)
def test_launches_do_not_grow_with_the_weights(name, options, gpu, monkeypatch):
    from keras_optim._backends.torch.triton import orthogonal
    from keras_optim._backends.torch.triton import programs
    from keras_optim._backends.torch.triton import proofs

    if not gpu.is_real:  # The interpreter would take minutes.
        idle = programs.jitted("def kernel():\n    pass\n")
        monkeypatch.setattr(programs, "launch", lambda *_: idle[(1,)]())
        for module in (proofs, orthogonal):
            monkeypatch.setattr(module, "prove", lambda program: program)
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 100)
    costs = []
    for blocks in (12, 48):
        weights = normal(([(32, 32)] * 4 + [(32, 64), (64, 32)]) * blocks, 0)
        run = Run(make(name, learning_rate=schedule, **options), weights)
        costs.append(cost_of_step(gpu, run.steps([weights] * 3), weights))
    for cost in costs:
        assert (cost.replays, cost.reads) == (1, 0) and cost.launches <= 100
    assert abs(costs[0].launches - costs[1].launches) <= 2


@pytest.mark.parametrize("name", EXPORTED)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"global_clipnorm": 1, "use_ema": True, "ema_overwrite_frequency": 2},
        {"gradient_accumulation_steps": 2},
    ],
    ids=["defaults", "clipped", "accumulated"],
)
def test_a_small_model_does_not_wait_for_the_device(
    name, options, gpu, monkeypatch
):
    from keras_optim._backends.torch import sizes

    monkeypatch.setattr(sizes, "LARGE_MODEL", 2**22)
    case = CASES[name]
    weights, series = normal(case.shapes, 0), gradient_series(case.shapes, 4)
    results = []
    for fast_path in (False, True):
        run = Run(make(name, fast_path=fast_path, **options), weights)
        before = run.steps(series[:2]).snapshot()
        run.step([np.full(shape, np.nan) for shape in case.shapes])
        assert run.snapshot() == before and run.skipped == 1
        may_read = "SOAP" in name or "gradient_accumulation_steps" in options
        for grads in series[2:]:
            cost = cost_of_step(gpu, run, grads)
            assert cost.reads == may_read
            assert cost.replays == (fast_path and not may_read)
        results.append(run.updates)
    assert_close(*results, case.tolerance)


def test_a_sparse_step_reads_its_flags_once(gpu):
    values = normal([(3, 8)], 0)[0]
    dense = np.stack([0 * values[0], values[0] + values[2], values[1]])
    run = Run(make("RowwiseAdagrad", weight_decay=0), [np.ones((3, 8))])
    grads = [SparseRows([1, 2, 1], values)]
    assert cost_of_step(gpu, run.steps([grads] * 3), grads).reads == 1
    case = CASES["RowwiseAdagrad"]
    assert_close(
        run.updates, train(case.reference, run.start, [[dense]] * 4, case.rate)
    )


@both
def test_a_replay_obeys_schedules_assignments_and_skips(name, gpu):
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 8)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.01, 6, warmup_target=0.1, warmup_steps=4
    )
    runs = [
        Run(make(name, learning_rate=schedule, fast_path=x), weights)
        for x in (True, False)
    ]
    for run in runs:
        run.steps(series[:4])
        run.optimizer.weight_decay = 0.5
        before = run.step(series[4]).snapshot()
        run.step(series[5], skip=True)
        run.step([g * np.inf for g in series[5]], skip=False)
        assert run.snapshot() == before and run.skipped == 2
        decay = run.optimizer._settings.hypers["weight_decay"]
        decay.variable.value.data.fill_(2.0)
        run.steps(series[5:7])
    fast, plain = (cost_of_step(gpu, run, series[7]) for run in runs)
    assert (fast.replays, fast.reads, plain.replays) == (1, 0, 0)
    assert_close(runs[0].updates, runs[1].updates)


@both
def test_a_run_resumes_bit_for_bit_although_it_starts_eagerly(name, gpu):
    shapes = [(32, 40), (32, 40), (5,)]
    series = gradient_series(shapes, 6)
    options = {"state_dtype": "sfp8", "use_ema": True}
    first = Run(make(name, **options), normal(shapes, 0)).steps(series[:4])
    second = Run(make(name, **options), first.weights)
    second.optimizer.load_own_variables(saved_state(first.optimizer))
    assert (
        first.steps(series[4:]).snapshot()
        == second.steps(series[4:]).snapshot()
    )


@both
@pytest.mark.parametrize("change", ["moved", "transposed", "unaligned"])
def test_weights_may_be_given_other_memory(name, change, gpu):
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 8)
    run = Run(make(name), weights).steps(series[:4])
    old = run.variables[0].value.data
    run.variables[0].value.data = rearranged(old, change)
    left = old.clone()
    with announced(change != "moved", "its weight is strided, unaligned"):
        run.steps(series[4:])
    assert_close(run.updates, truth(name, weights, series))
    assert old.equal(left)


@both
@pytest.mark.parametrize("form", ["transposed", "unaligned", "float64"])
def test_gradients_may_come_in_any_form(name, form, gpu):
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 6)
    run = Run(make(name), weights).steps(series[:3])
    with announced(form == "float64", "its gradient is torch.float64"):
        for grads in series[3:5]:
            tensors = [rearranged(run.tensor(g), form) for g in grads]
            run.optimizer.apply(tensors, run.variables)
    assert_close(run.step(series[5]).updates, truth(name, weights, series))


def announced(loses_kernel, reason):
    """Any other warning of the package's fails a test."""
    if not loses_kernel:
        return contextlib.nullcontext()
    return pytest.warns(
        UserWarning, match=f"cannot use its Triton kernel.*{reason}"
    )


def rearranged(x, form):
    if form == "unaligned":
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    if form == "transposed":
        return x.t().contiguous().t()
    return x.double() if form == "float64" else x.clone()


@both
def test_a_gradient_may_be_missing_now_and_then(name, gpu):
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 10)
    for grads in series[1::2]:
        grads[1] = None
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        fast, plain = (
            Run(make(name, fast_path=x), weights).steps(series)
            for x in (True, False)
        )
    assert_close(fast.updates, plain.updates)


@both
def test_under_the_user_s_own_compile(name, gpu):
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 5)
    run = Run(make(name), weights)
    for grads in series:
        run.compiled_step(grads)
    assert_close(run.updates, truth(name, weights, series))


@both
def test_stateless_steps_leave_the_variables_alone(name, gpu):
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 6)
    run = Run(make(name), weights).steps(series[:4])
    before = run.snapshot()
    new, _ = run.optimizer.stateless_apply(
        [v.value for v in run.optimizer.variables],
        list(map(run.tensor, series[4])),
        [v.value for v in run.variables],
    )
    assert run.snapshot() == before
    assert all(
        map(lambda x, v: x.equal(v.value), new, run.step(series[4]).variables)
    )
    assert_close(run.step(series[5]).updates, truth(name, weights, series))


def test_autograd_sees_that_the_weights_have_changed(gpu):
    run = Run(make("AdamW"), normal(SHAPES, 0)).steps(
        gradient_series(SHAPES, 3)
    )
    loss = run.variables[0].value.square().sum()
    run.step(normal(SHAPES, 1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("is_large", [False, True])
def test_torch_s_default_type_does_not_matter(is_large, request):
    import torch

    if is_large:
        request.getfixturevalue("gpu")
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 4)
    torch.set_default_dtype(torch.float64)
    try:
        run = Run(make("AdamW"), weights).steps(series)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(run.updates, truth("AdamW", weights, series))
