"""Which kernels torch runs on a CPU, seen from the operations it dispatches."""

import collections

import keras
import numpy as np
import pytest

from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from keras_optim import SparseRows
from keras_optim import use_sparse_gradients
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
    from keras_optim._backends.torch import kernels

    monkeypatch.setattr(kernels, "LARGE_WEIGHT", 0)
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
    from keras_optim._backends.torch import loops

    monkeypatch.delattr(inductor, "compiled")
    monkeypatch.delattr(loops, "compiled")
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
    "name",
    sorted(set(CASES) - {"Adafactor", "Lamb", "Muon", "SOAP", "SOAPMuon"}),
)
def test_loops_equal_the_reference(name, compilations):
    shapes, case = [(5, 37), (5, 37), (3, 4, 9)], CASES[name]
    options = case.variants[0] | {"clipvalue": 1.5}
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)
    run = Run(make(name, clipvalue=1.5), weights).steps(series)
    assert path_of(run.optimizer) == "torch on cpu (compiled loops)"
    assert_close(
        run.updates,
        train(case.reference, weights, series, case.rate, 0.1, **options),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"use_ema": True, "weight_decay_mode": "cautious"}),
        ("AdamW", {"gradient_accumulation_steps": 2, "clipnorm": 1.0}),
    ],
)
def test_loops_store_the_codes_of_the_plain_rule(name, options, compilations):
    shapes = [(33, 45), (8, 4, 35)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 6)
    fast, plain = (
        Run(make(name, state_dtype="sfp8", fast_path=x, **options), weights)
        for x in (True, False)
    )
    for run in (fast, plain):
        run.steps(series[:2])
        run.optimizer.learning_rate = 0.2
        run.steps(series[2:])
    assert path_of(fast.optimizer) == "torch on cpu (compiled loops)"
    assert not compilations
    assert_close(fast.updates, plain.updates, 1e-5)
    for ours, theirs in zip(
        fast.optimizer.variables, plain.optimizer.variables
    ):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-4, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RowwiseAdagrad", {"max_norm": 4.0, "clipnorm": 1.0}),
        ("AdamW", {"lazy": True, "state_dtype": "sfp8", "use_ema": True}),
    ],
)
def test_loops_update_the_listed_rows_in_place(name, options, compilations):
    weights = normal([(50, 20)], 0)
    fast, plain = (
        Run(make(name, fast_path=x, **options), weights) for x in (True, False)
    )
    for t, rows in enumerate([[7, 49, 7, 0], [5, 7, 5, 5], [3, 0, 9, 49]]):
        (values,) = normal([(4, 20)], t)
        values[-1] = 0  # Its row still decays.
        for run in (fast, plain):
            run.step([SparseRows(rows, values)])
    assert_close(fast.updates, plain.updates, 1e-5)
    moved = np.flatnonzero(fast.updates[0].any(1))
    assert moved.tolist() == [0, 3, 5, 7, 9, 49]
    for ours, theirs in zip(
        fast.optimizer.variables, plain.optimizer.variables
    ):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-4, 1e-6)
    gradient = [SparseRows(rows, values)]
    assert not operations(fast, gradient)["index_copy_"]
    assert operations(plain, gradient)["index_copy_"]


@pytest.mark.slow
def test_loops_leave_the_rows_that_fit_has_masked(compilations):
    """A masked id has a gradient of zero, so its row must not decay."""
    ids = np.array([[3, 0, 9], [9, 4, 0]] * 2)
    updates = []
    for is_sparse in (True, False):
        keras.utils.set_random_seed(0)
        table = keras.layers.Embedding(12, 16, mask_zero=True)
        pooling = keras.layers.GlobalAveragePooling1D()
        model = keras.Sequential(
            [keras.Input((3,), dtype="int32"), table, pooling]
        )
        if is_sparse:
            use_sparse_gradients(model)
        model.compile(make("RowwiseAdagrad", fast_path=is_sparse), "mse")
        start = table.embeddings.numpy().copy()
        model.fit(ids, np.ones((4, 16)), 2, verbose=0, shuffle=False)
        updates.append([table.embeddings.numpy() - start])
        assert ("compiled loops" in path_of(model.optimizer)) == is_sparse
    assert_close(*updates, 1e-5)
    assert np.flatnonzero(updates[0][0].any(1)).tolist() == [3, 4, 9]


@pytest.fixture
def counts(compilations, monkeypatch):
    """How many weights each call of the compiled loops is given."""
    from keras_optim._backends.torch import loops

    counts, original = [], loops.Program.run
    monkeypatch.setattr(
        loops.Program,
        "run",
        lambda self, x: counts.append(len(x[0])) or original(self, x),
    )
    return counts


@pytest.mark.parametrize("name", ["Lion", "RowwiseAdagrad"])
def test_threads_share_many_weights_and_split_those_left(name, counts):
    import torch

    shapes, threads = [(32, 48)] * 17, torch.get_num_threads()
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    plain = Run(make(name, fast_path=False), weights).steps(series)
    torch.set_num_threads(2)
    try:
        run = Run(make(name), weights).steps(series)
    finally:
        torch.set_num_threads(threads)
    assert_close(run.updates, plain.updates)
    assert counts == [17, 17]


def test_strided_gradients_are_copied_one_at_a_time(counts):
    shapes = [(32, 48)] * 3
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    run = Run(make("Adagrad"), weights).step(series[0])
    strided = [run.tensor(g).T.contiguous().T for g in series[1]]
    run.optimizer.apply(strided, run.variables)
    assert_close(
        run.updates,
        train(rules.adagrad, weights, series, CASES["Adagrad"].rate, 0.1),
    )
    assert counts == [3, 1, 1, 1]


def test_a_weight_that_the_loops_cannot_read_takes_the_plain_rule_alone(counts):
    shapes = [(32, 48)] * 3
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    run = Run(make("Adagrad"), weights).step(series[0])
    strided = run.variables[1].value
    strided.data = strided.data.T.contiguous().T
    counts.clear()
    versions = [v.value._version for v in run.variables]
    assert_close(
        run.step(series[1]).updates,
        train(rules.adagrad, weights, series, CASES["Adagrad"].rate, 0.1),
    )
    assert sum(counts) == 2
    assert all(v.value._version > x for v, x in zip(run.variables, versions))


def test_loops_that_disagree_with_the_rule_are_not_used(
    compilations, monkeypatch
):
    from keras_optim._backends.torch.triton import operations

    monkeypatch.setitem(operations._ARITHMETIC, "mul", "{} * {} * 1.01f")
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 2)
    with pytest.warns(UserWarning, match="values of `.*` are off"):
        run = Run(make("Adagrad"), weights).steps(series)
    assert_close(
        run.updates,
        train(rules.adagrad, weights, series, CASES["Adagrad"].rate, 0.1),
    )


def test_without_a_compiler_the_step_warns_once_and_runs(
    compilations, monkeypatch
):
    from torch._inductor import config

    monkeypatch.setattr(config.cpp, "cxx", ("no-such-compiler",))
    monkeypatch.setattr(config, "force_disable_caches", True)
    shapes = [(9, 11), (13, 3)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    with pytest.warns(UserWarning) as caught:
        run = Run(make("Adagrad"), weights).steps(series)
    (message,) = (str(w.message) for w in caught if "slower" in str(w.message))
    assert "compiler cannot be used" in message and not compilations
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


@pytest.mark.cpu
@pytest.mark.parametrize(
    "options",
    [
        {"global_clipnorm": 1.0, "gradient_scale": -2.0},
        {"nesterov": False, "scale": "original"},
        {"momentum": 0.0},
    ],
)
def test_small_matrices_move_in_place(options):
    shapes = [(6, 20), (20, 6), (7, 7)] * 3
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)
    run = Run(make("Muon", **options), weights).steps(series)
    assert "foreach" in path_of(run.optimizer)
    assert_close(
        run.updates, train(rules.muon, weights, series, 0.05, 0.1, **options)
    )


@pytest.mark.parametrize(
    ("ns_dtype", "tolerance"), [("bfloat16", 2**-4), ("float16", 2**-7)]
)
def test_small_matrices_move_in_place_in_16_bits(ns_dtype, tolerance):
    shapes = [(6, 20), (20, 6), (7, 7)] * 3
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)
    run = Run(make("Muon", ns_dtype=ns_dtype), weights).steps(series)
    assert "foreach" in path_of(run.optimizer)
    expected = train(rules.muon, weights, series, 0.05, 0.1)
    assert_close(run.updates, expected, tolerance)


def test_many_small_matrices_are_cut_into_stacks(monkeypatch):
    from keras_optim._backends.torch import kernels

    monkeypatch.setattr(kernels, "_FLOAT32_STACK", 2 * 120)
    shapes = [(6, 20)] * 5
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)
    run = Run(make("Muon"), weights).steps(series)
    assert_close(run.updates, train(rules.muon, weights, series, 0.05, 0.1))
    assert operations(run, series[0])["linalg_vector_norm"] == 3


@pytest.mark.parametrize("mix", ["unlike", "tall"])
def test_any_layout_finds_its_place_in_a_padded_stack(mix, monkeypatch):
    from keras_optim._backends.torch import kernels

    monkeypatch.setattr(kernels, "_PADDED_STACK", 600)
    layouts = [
        ((3, 2, 5), {"input_axes": (0, 2)}),
        ((9, 2, 4), {"input_axes": (0,), "batch_axes": (1,)}),
        ((2, 3, 2, 4), {"input_axes": (1, 3), "batch_axes": (0,)}),
        ((7, 3), {}),
    ]
    if mix == "unlike":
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
    counts = operations(fast, series[0])
    stacks = counts["linalg_vector_norm"]
    assert "foreach" in path_of(fast.optimizer)
    assert stacks == (1 if mix == "tall" else 2)
