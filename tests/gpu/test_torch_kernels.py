"""The Triton kernels against the float64 reference, or the plain rule."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_optim
from keras_optim import SGD
from keras_optim import Group
from keras_optim import Muon
from tests.cases import CASES
from tests.cases import make
from tests.gpu.simulation import dispatching
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import path_of
from tests.helpers import relative_error
from tests.lars import LARS
from tests.lars import LarsRule
from tests.lars import lars
from tests.leading import Leading
from tests.leading import LeadingRule
from tests.leading import moves
from tests.references import rules
from tests.references.step import train
from tests.references.strips import in_strips

pytestmark = pytest.mark.backend("torch")
SHAPES = [(40, 36), (40, 36), (24, 72), (1100,)]
LEAN = {"weight_rounding": "stochastic", "gradient_accumulation_steps": 2}
ON_TRITON = "torch on gpu (compiled by Triton)"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in CASES if "SOAP" not in name),
        ("AdamW", {"global_clipnorm": 1.0, "gradient_scale": 0.5}),
        ("AdamW", {"gradient_accumulation_steps": 2, "clipvalue": 0.5}),
        ("SGD", {"clipnorm": 1.0, "weight_decay_mode": "decay_then_clip"}),
        ("Muon", {"normuon": True, "weight_decay_mode": "cautious"}),
        ("Muon", {"clipnorm": 1.0, "gradient_accumulation_steps": 2}),
    ],
)
def test_equals_the_reference(name, options, gpu):
    case = CASES[name]
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 4)
    run = Run(make(name, fast_path=True, **options), weights).steps(series)
    # No kernel is written for Adafactor's sums over columns.
    assert (ON_TRITON in path_of(run.optimizer)) == (name != "Adafactor")
    options = {"weight_decay": 0.1} | case.variants[0] | options
    truth = train(case.reference, weights, series, case.rate, **options)
    assert_close(run.updates, truth, case.tolerance)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("AdamW", "float32", {"state_dtype": "sfp8", "use_ema": True}),
        ("AdamW", "float16", {"state_dtype": "bfloat16", "lazy": True}),
        ("Adam", "float32", {"use_global_beta_pow": False}),
        ("Muon", "float16", {"state_dtype": "sfp8", "use_ema": True}),
        ("SGD", "float16", {"weight_rounding": "stochastic"}),
        ("Muon", "float16", {"state_dtype": "softsign8", **LEAN}),
        ("RowwiseAdagrad", "float32", {"max_norm": 1.0}),
    ],
)
@pytest.mark.slow
def test_stores_what_the_plain_rule_does(name, dtype, options, gpu):
    shapes = [(40, 36), (40, 36), (300, 5), (1100,), (2, 8200)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)
    series[1][0][3] = 0
    fast, plain = (
        Run(make(name, fast_path=x, **options), weights, dtype).steps(series)
        for x in (True, False)
    )
    assert ON_TRITON in path_of(fast.optimizer)
    # A fused multiply-add may tip a value into the next code.
    assert_close(fast.updates, plain.updates, 5e-3)
    spacings = {
        f"{w.name}_remainder": np.spacing(abs(array(w))).astype("float64")
        for w in plain.variables
    }
    for ours, theirs in zip(
        fast.optimizer.variables, plain.optimizer.variables
    ):
        unit = spacings.get(ours.name, 2**16) / 2**16
        ours, theirs = (
            unit * array(x).astype("float64") for x in (ours, theirs)
        )
        assert np.isclose(ours, theirs, 1e-3, 1e-5).mean() > 0.99


def test_a_rule_of_the_user_s_gets_a_kernel(gpu):
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 4)
    run = Run(LARS(0.1, fast_path=True), weights).steps(series)
    assert ON_TRITON in path_of(run.optimizer)
    assert_close(run.updates, train(lars, weights, series, 0.1))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-4), ({"state_dtype": "sfp8"}, 0.05)],
)
def test_finish_runs_in_the_third_pass(options, tolerance, gpu):
    weights, series = normal(SHAPES[:2], 0), gradient_series(SHAPES[:2], 3)
    run = Run(Leading(fast_path=True, **options), weights).step(series[0])
    gpu.launch_options.clear()
    run.step(series[1])
    assert len(gpu.launch_options) == 3
    assert ON_TRITON in path_of(run.optimizer)
    assert_close(run.step(series[2]).updates, moves(weights, series), tolerance)


class AnchoredRule(LeadingRule):
    """Its slot holds the sum of the steps itself, and not its lead."""

    def slots(self, view):
        return super().slots(view) | {
            "lead": keras_optim.rules.Slot(initial="weight")
        }

    def finish(self, weight, step, state, hyper):
        state = state | {"lead": state["lead"] - weight}
        step, state = super().finish(weight, step, state, hyper)
        return step, state | {"lead": state["lead"] + (weight - step)}


def test_a_slot_of_finish_may_start_from_the_weight(gpu):
    cls = type("Anchored", (Leading,), {})
    cls = keras_optim.rules.register("anchored", AnchoredRule)(cls)
    weights, series = normal(SHAPES[:2], 0), gradient_series(SHAPES[:2], 3)
    run = Run(cls(fast_path=True), weights).steps(series)
    assert ON_TRITON in path_of(run.optimizer)
    assert_close(run.updates, moves(weights, series))


class SortingRule(LarsRule):
    def update(self, weight, gradient, state, hyper, view):
        return super().update(
            weight, keras.ops.sort(gradient), state, hyper, view
        )


def test_a_large_weight_that_loses_its_kernel_is_announced_once(gpu):
    keras_optim.rules.register("sorting", SortingRule)(
        type("Sorting", (LARS,), {})
    )
    optimizer = LARS(0.1, groups=[Group("w*", rule="sorting")], fast_path=True)
    with pytest.warns(
        UserWarning, match="'w0' cannot use its Triton.*sort"
    ) as caught:
        Run(optimizer, normal(SHAPES[:2], 0)).steps(
            gradient_series(SHAPES[:2], 2)
        )
    assert [w.category for w in caught].count(UserWarning) == 1


def test_every_launch_asks_for_fused_multiply_adds(gpu):
    weights = normal([(128, 136)], 0)
    Run(Muon(), weights).step(weights)
    assert any("BY_DESCRIPTOR" in x for x in gpu.launch_options)
    assert all(x["enable_fp_fusion"] for x in gpu.launch_options)


@pytest.mark.parametrize("name", ["Adafactor", "SOAP", "SOAPMuon"])
def test_a_built_in_rule_without_a_kernel_gives_no_warning(name, gpu):
    shapes = [(5, 5), (4, 9)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    fast, plain = (
        Run(make(name, fast_path=x), weights).steps(series)
        for x in (True, False)
    )
    assert "Triton" not in path_of(fast.optimizer)
    assert_close(fast.updates, plain.updates, CASES[name].tolerance)


def test_strips_take_no_float32_pass_between_the_kernels(gpu):
    import torch

    shapes = [(64, 96), (96, 64), (44, 100)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    options = {"weight_decay": 0, "momentum": 0, "rms_rate": None}
    optimizer = Muon(1.0, strip_width=16, fast_path=True, **options)
    run = Run(optimizer, weights).step(series[0])
    grads, large = list(map(run.tensor, series[1])), set()

    def note(operation, args, kwargs):
        result = operation(*args, **kwargs)
        if torch.is_tensor(result) and result.numel() >= 44 * 100:
            large.update([] if operation.is_view else [result.dtype])
        return result

    with dispatching(note):
        optimizer.apply(grads, run.variables)
    assert large == {torch.float16}
    truth = [-in_strips(a, 16) - in_strips(b, 16) for a, b in zip(*series)]
    assert_close(run.updates, truth, 0.01)


@pytest.mark.parametrize(
    "options", [{}, {"normuon": True, "strip_width": 4}, {"strip_width": 5}]
)
@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ((20, 3, 6), {"input_axes": 0}),
        ((3, 20, 6), {"input_axes": 1}),
        ((3, 3, 5, 7), {"input_axes": [0, 1, 3]}),
        ((3, 12, 20), {"input_axes": 1, "batch_axes": 0}),
        ((12, 40), {"splits": [24, 8, 8]}),
        ((6, 2, 8), {"input_axes": 0, "batch_axes": 1, "splits": 2}),
    ],
)
def test_muon_on_every_layout(shape, fields, options, gpu):
    weights, series = normal([shape] * 2, 0), gradient_series([shape] * 2, 3)
    for grads in series:  # Each matrix has to be normalised by itself.
        grads[1][1] *= 1e-6
    options = options | {"groups": [Group("w*", **fields)]}
    fast, plain = (
        Run(make("Muon", fast_path=x, **options), weights).steps(series)
        for x in (True, False)
    )
    assert ON_TRITON in path_of(fast.optimizer)
    assert_close(fast.updates, plain.updates)


@pytest.mark.parametrize(
    ("shape", "table"),
    [
        ((131, 300), "classic"),
        ((260, 130), "polar_express"),
        ((136, 136), "classic"),
    ],
)
@pytest.mark.slow
def test_float16_with_symmetric_products(shape, table, gpu):
    from keras_optim._optimizers.muon_coefficients import polar_express

    u, _, vt = np.linalg.svd(normal([shape], 0)[0], full_matrices=False)
    places = np.arange(1.0, min(shape) + 1)
    grads = [1e-12 * u @ vt, u / places @ vt, 1e25 * u / places**2 @ vt]
    optimizer = Muon(1, weight_decay=0, rms_rate=None, ns_coefficients=table)
    run = Run(optimizer, [np.zeros(shape)] * 3).step(grads)
    assert path_of(optimizer) == f"{ON_TRITON}, Newton-Schulz in float16"
    rows = rules.CLASSIC if table == "classic" else polar_express(5)
    for update, g, limit in zip(run.updates, grads, (0.02, 0.02, 0.08)):
        assert relative_error(-update, rules.orthogonalize(g, rows)) < limit
        assert np.linalg.norm(update, 2) < 1.25


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e30])
def test_the_norm_of_gradients_of_any_size(size, gpu):
    shapes = [(70, 70), (3,), (70, 70), (9000,)]
    (grads,) = gradient_series(shapes, 1, size)
    run = Run(SGD(0, clipvalue=1), normal(shapes, 0)).step(grads)
    norm = np.sqrt(sum(np.sum(g.astype("float64") ** 2) for g in grads))
    assert_close([array(run.optimizer._gradient_norm)], [norm], 1e-6)
    assert run.skipped == 0


@pytest.mark.parametrize("fault", ["cannot build", "disagrees"])
@pytest.mark.parametrize("kernel", ["table", "symmetric"])
def test_a_faulty_kernel_warns_once_and_is_dropped(
    kernel, fault, gpu, monkeypatch
):
    from keras_optim._backends.torch.triton import operations
    from keras_optim._backends.torch.triton import symmetric

    def product(self, x, *_):
        if fault == "cannot build":
            raise OSError("no compiler")
        return x @ x.mT * 1.05

    if kernel == "symmetric":
        monkeypatch.setattr(symmetric.SymmetricKernel, "__call__", product)
    else:
        wrong = "{} * {} * 1.01" if fault == "disagrees" else "tl.no({}, {})"
        monkeypatch.setitem(operations._ARITHMETIC, "mul", wrong)
    shapes = [(128, 136), (128, 200)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    with pytest.warns(UserWarning, match="cannot be used") as caught:
        run = Run(Muon(0.1, weight_decay=0), weights).steps(series)
    assert [w.category for w in caught].count(UserWarning) == 1
    assert_close(run.updates, train(rules.muon, weights, series, 0.1), 0.02)

    run = Run(Muon(fast_path=True), weights)
    before = run.snapshot()
    with pytest.raises(RuntimeError, match="cannot be used.*'auto'"):
        run.step(series[0])
    assert run.snapshot() == before


@pytest.mark.slow
def test_the_kernels_build_for_ampere_and_hopper():
    """Triton decides at import whether it interprets, hence the process."""
    command = [sys.executable, "-W", "ignore", "-m", "tests.gpu.triton_builds"]
    settings = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, env=os.environ | settings, check=True)
