"""Which kernels torch runs on a CPU, seen from the operations it dispatches."""

import collections
import contextlib
import threading
from concurrent import futures

import numpy as np
import pytest

from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from tests.cases import CASES
from tests.cases import make
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import path_of
from tests.lars import LARS
from tests.references import rules
from tests.references.step import train

pytestmark = [pytest.mark.backend("torch"), pytest.mark.cpu]
SHAPES = [(32, 48)] * 2


def operations(run, grads):
    """Counts those of one warm step by name, apart from views."""
    from torch.utils._python_dispatch import TorchDispatchMode

    counts, tensors = collections.Counter(), list(map(run.tensor, grads))

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            counts[operation.overloadpacket.__name__] += not operation.is_view
            return operation(*args, **(kwargs or {}))

    run.optimizer.apply(tensors, run.variables)
    with Counting():
        run.optimizer.apply(tensors, run.variables)
    return counts


@pytest.fixture
def compilations(every_size_compiles, monkeypatch):
    """Makes every weight count as large, and lists what Inductor compiles."""
    from keras_optim._backends.torch import inductor

    made, original = [], inductor.compiled
    monkeypatch.setattr(
        inductor, "compiled", lambda x: made.append(x) or original(x)
    )
    return made


@pytest.mark.parametrize("options", [{}, {"global_clipnorm": 1.0}])
def test_adam_is_one_call_of_the_fused_kernel(options):
    weights = normal([(4, 6), (5,), (2, 3, 4)], 0)
    run = Run(AdamW(**options), weights)
    assert operations(run, weights)["_fused_adamw_"] == 1
    assert path_of(run.optimizer) == "torch on cpu (torch's fused Adam)"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("AdamW", {"state_dtype": "sfp8", "use_ema": True}),
        ("RowwiseAdagrad", {}),
        ("Muon", {"normuon": True}),
        ("SOAP", {}),
    ],
)
def test_more_small_weights_take_no_more_operations(name, options):
    totals = []
    for count in (4, 12):
        weights = normal([(32, 32), (8, 4)] * count, 0)
        totals.append(
            operations(Run(make(name, **options), weights), weights).total()
        )
    assert totals[0] == totals[1]


def test_small_matrices_of_many_shapes_share_their_products():
    weights = normal([(n, m) for n in range(2, 9) for m in range(2, 9)], 0)
    counts = operations(Run(Muon(), weights), weights)
    assert counts["bmm"] + counts["baddbmm"] == 15


def test_a_small_model_compiles_nothing(monkeypatch):
    from keras_optim._backends.torch import inductor

    monkeypatch.delattr(inductor, "compiled")
    weights = normal([(512, 512)] * 4, 0)
    run = Run(AdamW(state_dtype="sfp8", fast_path=True), weights).step(weights)
    assert path_of(run.optimizer) == "torch on cpu (eager operations)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_one", "dtype", "options", "programs"),
    [
        (AdamW, "bfloat16", {"state_dtype": "sfp8", "use_ema": True}, 1),
        (
            LARS,
            "float32",
            {"clipnorm": 1.0, "weight_decay_mode": "cautious"},
            1,
        ),
        (Muon, "float32", {"normuon": True, "ns_dtype": "float32"}, 2),
    ],
)
def test_compiled_kernels_equal_the_plain_rule_and_obey_assignments(
    make_one, dtype, options, programs, compilations
):
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 4)
    fast, plain = (
        Run(
            make_one(0.1, weight_decay=0.1, fast_path=x, **options),
            weights,
            dtype,
        )
        for x in (True, False)
    )
    for run in (fast, plain):
        run.steps(series[:2])
        run.optimizer.learning_rate, run.optimizer.weight_decay = 0.2, 0.5
        run.steps(series[2:])
    assert_close(
        fast.updates, plain.updates, 1e-4 if dtype == "float32" else 5e-3
    )
    assert "(compiled by Inductor)" in path_of(fast.optimizer)
    assert (
        operations(fast, series[0])["mul"]
        < operations(plain, series[0])["mul"] / 2
    )
    assert len(compilations) == programs


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Ftrl", "RowwiseAdagrad", "ScheduleFreeAdamW"]
)
def test_compiled_rules_equal_the_reference(name, compilations):
    shapes, case = [(5, 37), (5, 37)], CASES[name]
    options = case.variants[0] | {"clipvalue": 1.5}
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)
    run = Run(make(name, clipvalue=1.5), weights).steps(series)
    assert path_of(run.optimizer) == "torch on cpu (compiled by Inductor)"
    assert_close(
        run.updates,
        train(case.reference, weights, series, case.rate, 0.1, **options),
    )


@pytest.mark.slow
def test_compiled_rules_store_the_codes_of_the_plain_rule(compilations):
    name, options = "AdamW", {"gradient_accumulation_steps": 2, "clipnorm": 1.0}
    shapes = [(8, 4, 35)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 6)
    fast, plain = (
        Run(make(name, state_dtype="sfp8", fast_path=x, **options), weights)
        for x in (True, False)
    )
    for run in (fast, plain):
        run.steps(series[:2])
        run.optimizer.learning_rate = 0.2
        run.steps(series[2:])
    assert path_of(fast.optimizer) == "torch on cpu (compiled by Inductor)"
    assert_close(fast.updates, plain.updates, 1e-5)
    for ours, theirs in zip(
        fast.optimizer.variables, plain.optimizer.variables
    ):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-4, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("strided", ["gradient", "weight"])
def test_compiled_rules_with_strided_tensors(strided, compilations):
    shapes = [(5, 37)] * 2
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    run = Run(make("Adagrad"), weights).step(series[0])
    grads = list(map(run.tensor, series[1]))
    x = grads[1] if strided == "gradient" else run.variables[1].value
    x.data = x.data.T.contiguous().T
    versions = [v.value._version for v in run.variables]
    run.optimizer.apply(grads)
    truth = train(rules.adagrad, weights, series, CASES["Adagrad"].rate, 0.1)
    assert_close(run.updates, truth)
    assert len(compilations) == 1
    assert all(v.value._version > x for v, x in zip(run.variables, versions))


def test_two_threads_trace_in_turn(compilations, monkeypatch):
    """FX patches `Module.__call__`, and puts back what it found there."""
    import torch

    from keras_optim._backends.torch import inductor
    from keras_optim._backends.torch import tracing

    both, overlaps = threading.Barrier(2), []
    original, call = tracing.Gradient, torch.nn.Module.__call__

    def while_tracing(*args, **kwargs):
        with contextlib.suppress(threading.BrokenBarrierError):
            overlaps.append(both.wait(timeout=1))
        return original(*args, **kwargs)

    monkeypatch.setattr(tracing, "Gradient", while_tracing)
    monkeypatch.setattr(inductor, "compiled", lambda traced: traced.module)
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 2)
    runs = [Run(make("Adagrad"), weights) for _ in range(2)]
    with futures.ThreadPoolExecutor() as threads:
        list(threads.map(lambda run: run.steps(series), runs))
    assert both.broken and not overlaps and torch.nn.Module.__call__ is call
    truth = train(rules.adagrad, weights, series, CASES["Adagrad"].rate, 0.1)
    for run in runs:
        assert_close(run.updates, truth)


@pytest.mark.parametrize("name", ["AdamW", "Muon", "Lion"])
def test_autograd_s_zero_tensor_is_a_gradient_of_zeros(name):
    import torch

    case, weights = CASES[name], normal(SHAPES, 0)
    series = [normal(SHAPES, 1), [np.zeros(shape) for shape in SHAPES]]
    run = Run(make(name), weights).step(series[0])
    run.optimizer.apply([torch._efficientzerotensor(shape) for shape in SHAPES])
    truth = train(
        case.reference, weights, series, case.rate, 0.1, **case.variants[0]
    )
    assert_close(run.updates, truth)


def test_without_a_compiler_the_step_warns_once_and_runs(compilations, request):
    from torch._inductor import config

    # `monkeypatch` would leave these settings deleted for all later tests.
    broken = config.patch(
        {"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}
    )
    broken.__enter__()
    request.addfinalizer(lambda: broken.__exit__(None, None, None))
    shapes = [(9, 11), (13, 3)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    with pytest.warns(UserWarning) as caught:
        run = Run(make("Adagrad"), weights).steps(series)
    (message,) = (str(w.message) for w in caught if "slower" in str(w.message))
    assert "compiler cannot be used" in message
    assert path_of(run.optimizer) == "torch on cpu (eager operations)"
    assert_close(
        run.updates,
        train(rules.adagrad, weights, series, CASES["Adagrad"].rate, 0.1),
    )

    run = Run(make("Adagrad", fast_path=True), weights)
    before = run.snapshot()
    with pytest.raises(RuntimeError, match="compiler cannot be used"):
        run.step(series[0])
    assert run.snapshot() == before


def test_any_layout_finds_its_place_in_a_padded_stack():
    layouts = [
        ((3, 2, 5), {"input_axes": (0, 2)}),
        ((9, 2, 4), {"input_axes": (0,), "batch_axes": (1,)}),
        ((2, 3, 2, 4), {"input_axes": (1, 3), "batch_axes": (0,)}),
        ((7, 3), {}),
    ]
    layouts += [((3, 7), {}), ((4, 2, 6), {"input_axes": (0,)})] * 3
    groups = [
        Group(f"w{i}", rule="muon", **axes)
        for i, (_, axes) in enumerate(layouts)
    ]
    shapes = [shape for shape, _ in layouts]
    weights, series = normal(shapes, 0), gradient_series(shapes, 3)
    fast, plain = (
        Run(make("Muon", groups=groups, fast_path=x), weights).steps(series)
        for x in (True, False)
    )
    assert_close(fast.updates, plain.updates)
    assert operations(fast, series[0])["linalg_vector_norm"] == 1
