"""What a 16-bit model keeps, and that it trains as a float32 one does."""

import math

import numpy as np
import pytest

from keras_optim import SGD
from keras_optim import Adam
from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from keras_optim import SparseRows
from keras_optim._backends import BACKEND
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import path_of
from tests.helpers import saved_state
from tests.leading import Leading
from tests.leading import moves
from tests.references import rules
from tests.references.step import train

STOCHASTIC = {"weight_rounding": "stochastic"}
LEAN = {"state_dtype": "sfp8", **STOCHASTIC}
SUMS = {"gradient_accumulation_steps": 4}
both_roundings = pytest.mark.parametrize(
    "rounding", ["remainder", "stochastic"]
)


def repeated(run, gradients, steps):
    tensors = list(map(run.tensor, gradients))
    for _ in range(steps):
        run.optimizer.apply(tensors, run.variables)
    return run


def on_grid(arrays, dtype="bfloat16"):
    return [x.astype(dtype).astype("float32") for x in arrays]


@pytest.mark.parametrize(
    ("cls", "options", "size"),
    [
        (AdamW, {}, 10),
        (SGD, {}, 2),
        (AdamW, {"state_dtype": "bfloat16", **STOCHASTIC}, 4),
        (AdamW, LEAN, 2),
        (Muon, LEAN, 1),
        (Muon, LEAN | SUMS, 3),
        (Muon, LEAN | SUMS | {"state_dtype": "softsign8"}, 3),
        (Muon, STOCHASTIC | SUMS, 8),
        (SGD, {"groups": [Group("w0", options=STOCHASTIC)]}, 0),
    ],
)
def test_bytes_of_state_a_weight(cls, options, size):
    """A row's scales, and the scalars, make up the rest."""
    run = Run(cls(**options), [np.zeros((64, 512))], "bfloat16")
    total = sum(array(v).nbytes for v in run.optimizer.variables)
    assert size <= total / (64 * 512) < size + 0.02


@both_roundings
@pytest.mark.parametrize(
    ("dtype", "starts", "spacings"),
    [
        ("bfloat16", [1.5, -3e-20], [2**-7, 2**-72]),
        ("float16", [1.5, -1e-6], [2**-10, 2**-24]),
    ],
)
def test_1000_small_steps_add_up(dtype, starts, spacings, rounding):
    """Each is a thousandth to a hundredth of the spacing."""
    gradient = np.linspace(1, 10, 4096).astype(dtype).astype("float64")
    groups = [
        Group(f"w{i}", learning_rate_scale=x) for i, x in enumerate(spacings)
    ]
    optimizer = SGD(1e-3, groups=groups, weight_rounding=rounding)
    run = Run(optimizer, [np.full(4096, x) for x in starts], dtype)
    for update, spacing in zip(
        repeated(run, [gradient] * 2, 1000).updates, spacings
    ):
        error = update / spacing + gradient
        assert abs(error.mean()) < 0.002 * gradient.mean()
        assert np.abs(error).max() < (0.57 if rounding == "remainder" else 3)


def test_the_noise_of_a_weight_is_not_that_of_its_momentum():
    """With that noise, these steps would fall short by 2%."""
    optimizer = SGD(2.0**-7 / 2000, momentum=0.5, **LEAN)
    run = Run(optimizer, [np.full((256, 256), 1.5)], "bfloat16")
    (update,) = repeated(run, [np.full((256, 256), 1.03125)], 200).updates
    truth = -(2.0**-7) / 2000 * 1.03125 * 2 * 199
    assert update.mean() == pytest.approx(truth, rel=0.005)


def test_with_a_remainder_the_run_is_float32_s(fast_path):
    shapes = [(16, 24), (5,), ()]
    weights = on_grid(normal(shapes, 0))
    series = list(map(on_grid, gradient_series(shapes, 4)))
    # Powers of two leave the two runs no rounding to differ in.
    half, full = (
        Run(SGD(2.0**-13, momentum=0.5, fast_path=fast_path), weights, dtype)
        for dtype in ("bfloat16", "float32")
    )
    state = saved_state(half.steps(series).optimizer)
    for i, truth in enumerate(full.steps(series).weights):
        bits = half.weights[i].astype("float32").view("int32")
        exact = np.array(bits + state[f"{i}.remainder"]).view("float32")
        np.testing.assert_array_equal(exact, truth)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.backend("torch")
@both_roundings
def test_inductor_stores_the_plain_rule_s_bits(rounding, every_size_compiles):
    shapes = [(40, 36)]
    fast, plain = (
        Run(
            SGD(2.0**-9, fast_path=x, weight_rounding=rounding),
            normal(shapes, 0),
            "bfloat16",
        ).steps(gradient_series(shapes, 3))
        for x in (True, False)
    )
    assert "compiled by Inductor" in path_of(fast.optimizer)
    assert fast.snapshot() == plain.snapshot() and fast.updates[0].any()


@both_roundings
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_that_a_user_sets_take_effect(dtype, rounding):
    (start, gradient), (new,) = normal([(64,)] * 2, 0), normal([(64,)], 1)
    run = Run(SGD(0.01, weight_rounding=rounding), [100 * start], dtype)
    new[:4] = 0, 1, -2, 2**-14
    run.step([gradient]).variables[0].assign(run.tensor(new))
    assert_same(run.step([np.zeros(64)]).weights, on_grid([new], dtype))


@pytest.mark.parametrize("mean", [1.0, 0.0])
def test_sums_of_64_micro_batches_are_unbiased(mean):
    """Rounded to the nearest, a steady sum would be off by up to 6%."""
    shape, random = (32, 128), np.random.default_rng(0)
    steady = mean * random.uniform(1, 2, shape)
    series = [[steady + (1 - mean) * x] for x in normal([shape] * 64, 1)]
    optimizer = SGD(1, gradient_accumulation_steps=64, state_dtype="bfloat16")
    run = Run(optimizer, [np.zeros(shape)]).steps(series)
    truth = -np.mean(series, axis=0)[0]
    assert np.sum(run.updates[0] * truth) / np.sum(truth**2) == pytest.approx(
        1, abs=1e-3
    )
    assert_close(run.updates, [truth], 0.005 if mean else 0.02)
    assert saved_state(optimizer)["0.accumulated_gradient"].itemsize == 2


@both_roundings
def test_clipping_and_skipping_with_small_sums(rounding, fast_path):
    shapes = [(32, 32), (1024,)]
    series = list(map(on_grid, gradient_series(shapes, 2)))
    options = {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2}
    storage = {"state_dtype": "sfp8", "weight_rounding": rounding}
    optimizer = SGD(1.0, fast_path=fast_path, **options, **storage)
    run = Run(optimizer, normal(shapes, 0, 0.0), "bfloat16").step(series[0])
    before = run.snapshot()
    run.step([series[1][0], np.full(1024, np.nan)])
    assert run.snapshot() == before and run.skipped == 1
    truth = train(rules.sgd, run.start, series, 1.0, **options)
    assert_close(run.step(series[1]).updates, truth, 2**-8)


@both_roundings
def test_sparse_rows_round_as_dense_ones(rounding, fast_path):
    (table,), (rows,) = normal([(40, 32)], 0), normal([(3, 32)], 1)
    dense = np.zeros((40, 32))
    dense[[31, 2, 17]] = rows
    options = {"lazy": True, "weight_rounding": rounding}
    sparse, truth = (
        Run(Adam(1e-3, fast_path=fast_path, **options), [table], "bfloat16")
        .steps([[gradient]] * 3)
        .updates
        for gradient in (SparseRows([31, 2, 17], rows), dense)
    )
    assert_same(sparse, truth)
    assert list(np.flatnonzero(sparse[0].any(1))) == [2, 17, 31]


def test_slices_and_stacks_round_as_the_plain_path(monkeypatch):
    monkeypatch.setattr(BACKEND, "chunk_size", lambda device: 4096)
    shapes = [(100, 96), *[(32, 32)] * 3, (7,), (9,), ()]
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)
    options = {"state_dtype": "bfloat16", **STOCHASTIC, **SUMS}
    fast, plain = (
        Run(SGD(2.0**-6, fast_path=x, **options), weights, "bfloat16")
        .steps(series)
        .updates
        for x in (True, False)
    )
    assert_same(fast, plain)
    assert fast[0].any()


def test_a_large_model_decodes_codes_and_sums_as_a_small_one(monkeypatch):
    shapes = [(32, 40)] * 3
    options = {"state_dtype": "softsign8", "gradient_accumulation_steps": 2}
    updates = []
    for size in (2**20, 8):
        monkeypatch.setattr(BACKEND, "chunk_size", lambda device, n=size: n)
        optimizer = Muon(ns_dtype="float32", **options)
        run = Run(optimizer, normal(shapes, 0, 0.0), "bfloat16")
        updates.append(run.steps(gradient_series(shapes, 4)).updates)
    assert updates[0][0].any()
    assert_close(*updates, 2e-3)


@both_roundings
def test_a_rule_that_finishes_from_the_weight(rounding):
    shapes = [(40, 36)]
    weights = on_grid(normal(shapes, 0, 0.1), "float16")
    series = [on_grid(x, "float16") for x in gradient_series(shapes, 3)]
    run = Run(Leading(weight_rounding=rounding), weights, "float16")
    (truth,) = moves(weights, series)
    error = run.steps(series).updates[0] - truth
    spacing = np.abs(weights[0]).max() * 2**-10
    assert np.abs(error).max() < 3 * spacing < 0.1 * np.abs(truth).max()


@both_roundings
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_validating_the_averages_changes_no_bit(dtype, rounding):
    optimizer = SGD(0.1, use_ema=True, weight_rounding=rounding)
    run = Run(optimizer, normal([(64,)], 0), dtype)
    before = run.steps(gradient_series([(64,)], 3)).snapshot()
    averages = saved_state(optimizer)["0.average"]
    optimizer._handle().averaging.move(to_evaluation=True)
    assert_same(run.weights, on_grid([averages], dtype))
    optimizer._handle().averaging.move(to_evaluation=False)
    assert run.snapshot() == before


def test_softsign_codes_keep_the_orthogonalised_step():
    """The gradients have a few strong directions, as a network's do."""
    random, strengths = np.random.default_rng(0), np.logspace(0, -3, 64)
    left, right = np.linalg.qr(random.normal(size=(2, 64, 64)))[0]
    series = [
        [left @ (strengths[:, None] * x * strengths**0.5) @ right]
        for x in normal([(64, 64)] * 20, 1)
    ]
    start = [np.zeros((64, 64))]
    (truth,) = train(rules.muon, start, series, 0.1)
    errors = {}
    for dtype in ("sfp8", "softsign8"):
        optimizer = Muon(
            0.1, state_dtype=dtype, weight_decay=0, ns_dtype="float32"
        )
        (update,) = Run(optimizer, start).steps(series).updates
        errors[dtype] = math.dist(update.flat, truth.flat)
    assert errors["softsign8"] < errors["sfp8"] / 2


@pytest.mark.parametrize("shape", [(32, 32), (128, 8)])
def test_softsign_codes_hold_any_size(shape):
    run = Run(Muon(state_dtype="softsign8"), normal([shape], 0))
    for scale in (1e-20, 1.0, 1e30):
        (gradient,) = normal([shape], 0, scale)
        gradient[0] = 0
        state = saved_state(run.step([gradient]).optimizer)
        codes = state["0.momentum"].astype("float64")
        scales = state["0.momentum.scale"][..., None]
        assert_close([codes / (254 - abs(codes)) * scales], [gradient], 0.012)
        assert not codes[0].any() and abs(codes).max() == 127
        run.optimizer.reset_state()


def test_an_unknown_rounding_is_refused():
    message = "`weight_rounding` must be one of 'remainder', 'stochastic'"
    with pytest.raises(ValueError, match=message):
        AdamW(weight_rounding="nearest")
    group = Group("w0", options={"weight_rounding": "kahan"})
    with pytest.raises(ValueError, match=message):
        Run(AdamW(groups=[group]), [np.zeros(2)])


@pytest.mark.parametrize(
    ("optimizer", "dtype", "sizes", "advice"),
    [
        (AdamW, "float32", (4, 8), None),
        (SGD, "float16", (2, 2), 'weight_rounding="stochastic"'),
        (
            AdamW,
            "bfloat16",
            (2, 10),
            'weight_rounding="stochastic", state_dtype="sfp8"',
        ),
        (
            lambda: Muon(**STOCHASTIC),
            "bfloat16",
            (2, 4 + 2 / 1024),
            'state_dtype="softsign8"',
        ),
        (lambda: Muon(**LEAN), "bfloat16", (2, 1 + 130 / 1024), None),
    ],
)
def test_summary_counts_the_bytes(optimizer, dtype, sizes, advice, capsys):
    Run(optimizer(), [np.zeros((32, 32))], dtype).optimizer.summary()
    printed = capsys.readouterr().out
    weight, state = (f"{round(1024 * x):,} bytes of" for x in sizes)
    assert f"{weight} weights, {weight} gradients, {state} state" in printed
    line = printed.partition("For less state: ")[2].partition("\n")[0]
    assert line == (advice or "")
