"""The loops that JAX calls on a CPU, seen in the programs that it lowers."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_optim
from keras_optim import AdamW
from keras_optim import SparseRows
from tests.cases import CASES
from tests.cases import make
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import path_of
from tests.references import rules
from tests.references.step import train

pytestmark = [pytest.mark.backend("jax"), pytest.mark.cpu]
looped = pytest.mark.usefixtures("every_size_compiles")
SHAPES = [(32, 32)] * 2


def pure(run):
    """The step as a function of state and gradients, and the state."""
    state = [
        [v.value for v in x] for x in (run.variables, run.optimizer.variables)
    ]

    def step(state, grads):
        return list(run.optimizer.stateless_apply(state[1], grads, state[0]))

    return step, state


def calls(run, task="updates", grads=None):
    """How many calls of the loops a step makes."""
    import jax

    step, state = pure(run)
    text = jax.jit(step).lower(state, grads or state[0]).as_text()
    return text.count(f"custom_call @keras_optim_{task}_")


def test_sizes_decide():
    small = Run(AdamW(), normal([(512, 512)] * 4, 0))
    assert calls(small) == calls(small, "norms") == 0
    assert path_of(small.optimizer) == "XLA on cpu"
    shapes = [(128, 128)] * 128 + [(512, 512), (128,)]
    large = Run(AdamW(), normal(shapes, 0))
    assert (calls(large), calls(large, "norms")) == (4, 1)
    assert path_of(large.optimizer) == "XLA on cpu (with compiled loops)"


@looped
@pytest.mark.parametrize(
    "name",
    sorted(set(CASES) - {"Adafactor", "Lamb", "Muon", "SOAP", "SOAPMuon"}),
)
def test_they_equal_the_reference(name):
    shapes, case = [(5, 36), (5, 36), (3, 4, 9)], CASES[name]
    options = case.variants[0] | {"clipnorm": 9.0}
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)
    run = Run(make(name, clipnorm=9.0), weights).steps(series)
    assert calls(run) == 2
    assert_close(
        run.updates,
        train(case.reference, weights, series, case.rate, 0.1, **options),
    )


@looped
@pytest.mark.parametrize(
    "options",
    [
        {"state_dtype": "sfp8", "use_ema": True, "clipvalue": 1},
        {"state_dtype": "sfp8", "gradient_accumulation_steps": 2},
        {"state_dtype": "bfloat16", "global_clipnorm": 1},
        {"lazy": True, "weight_decay_mode": "cautious"},
    ],
)
def test_they_store_what_the_plain_rule_does(options):
    shapes = [(36, 36), (8, 4, 35)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 6)
    series[3][0][2] = 0
    series[4][1][0, 0, 0] = np.nan
    fast, plain = (
        Run(make("AdamW", fast_path=x, **options), weights)
        for x in (True, False)
    )
    for run in (fast, plain):
        run.steps(series[:2])
        run.optimizer.learning_rate, run.optimizer.weight_decay = 0.2, 0.5
        run.steps(series[2:])
    assert (calls(fast), fast.skipped) == (2, 1)
    assert_close(fast.updates, plain.updates, 1e-5)
    for pair in zip(fast.optimizer.variables, plain.optimizer.variables):
        ours, theirs = (array(x).astype("float64") for x in pair)
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-6)


@looped
def test_groups_share_the_loops_and_keep_their_rates():
    groups = [keras_optim.Group("w0", learning_rate_scale=0.5)]
    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 2)
    fast, plain = (
        Run(make("AdamW", groups=groups, fast_path=x), weights).steps(series)
        for x in (True, False)
    )
    assert calls(fast) == 2
    assert_close(fast.updates, plain.updates)


@looped
@pytest.mark.parametrize("name", ["ScheduleFreeAdamW", "RowwiseAdagrad"])
def test_threads_share_the_pieces_of_large_weights(name):
    """Every piece must still see that Schedule-Free has not started."""
    shapes, case = [(4001, 36)] * 2, CASES[name]
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    run = Run(make(name, global_clipnorm=1.0), weights).steps(series)
    options = case.variants[0] | {"global_clipnorm": 1.0}
    assert calls(run) == 1
    assert_close(
        run.updates,
        train(case.reference, weights, series, case.rate, 0.1, **options),
    )


@looped
def test_every_thread_flushes_subnormal_numbers_as_xla_does():
    """Or a result would depend on the thread that took its piece."""
    weights = [np.zeros((2**19,), "float32")]
    run = Run(keras_optim.SGD(1e-20), weights)
    run.steps([[np.full(2**19, 1e-20)]] * 5)
    assert calls(run) == 1 and not run.updates[0].any()


@looped
def test_norms_hold_at_any_size_and_find_what_is_not_finite():
    shapes = [(150_001,), (), (65_536,), (3, 11), (33,)]
    scales = [1e30, 1.0, 1.0, 1e-25, 1e20]
    grads = [g * x for g, x in zip(normal(shapes, 1), scales)]
    run = Run(keras_optim.SGD(1.0, clipnorm=1.0), normal(shapes, 0, 0.0))
    assert calls(run, "norms") == 1
    run.step(grads)
    expected = [np.linalg.norm(g.astype("float64")) for g in grads]
    norms = run.optimizer._steps.plan.statistics.gradient_norms
    np.testing.assert_allclose(array(norms), expected, 1e-6)
    before = run.snapshot()
    for tensor, place in [(0, 0), (0, 65_536), (0, -1), (2, -1), (4, -1)]:
        for value in (np.nan, -np.inf):
            grads = normal(shapes, 2)
            grads[tensor][place] = value
            run.step(grads)
    assert run.skipped == 10 and run.snapshot() == before


@looped
def test_arrays_that_the_caller_still_holds_are_not_written():
    import jax

    weights = normal(SHAPES, 0)
    step, state = pure(Run(make("AdamW"), weights))
    before = jax.tree.map(np.array, state)
    # One array serves as both weights and both gradients.
    new = jax.jit(lambda x, s: step([[x, x], s], [x, x]))(state[0][0], state[1])
    jax.tree.map(np.testing.assert_array_equal, state, before)
    twice = [weights[0]] * 2
    assert_close(
        [array(x) - weights[0] for x in new[0]],
        train(rules.adam, twice, [twice], 0.05, 0.1),
    )


@looped
@pytest.mark.parametrize("form", ["bfloat16", "rows"])
def test_other_gradients_take_xla_s_loops(form):
    weights = normal(SHAPES, 0)
    dense = [np.round(4 * g) for g in normal(SHAPES, 1)]
    run = Run(make("Adagrad"), weights)
    grads = list(map(run.tensor, dense))
    if form == "rows":
        grads[1] = SparseRows(ops.arange(32), grads[1])
    else:
        grads[1] = ops.cast(grads[1], form)
        assert calls(run, grads=grads) == calls(run, "norms", grads) == 0
    run.optimizer.apply(grads)
    assert_close(run.updates, train(rules.adagrad, weights, [dense], 0.05, 0.1))


def transformed(how, step, state, grads):
    """The next weights, or for a derivative something of their shapes."""
    import jax

    stacked = [g[None] for g in grads]
    if how == "vmap":
        return [x[0] for x in jax.vmap(step, (None, 0))(state, stacked)[0]]
    if how == "scan":
        return jax.lax.scan(lambda s, g: (step(s, g), 0), state, stacked)[0][0]
    if how == "grad":
        return jax.grad(lambda g: jax.checkpoint(step)(state, g)[0][0].sum())(
            grads
        )
    if how == "export":
        exported = jax.export.export(jax.jit(step))(state, grads)
        assert "custom_call @keras_optim" not in exported.mlir_module()
        return exported.call(state, grads)[0]
    if how == "shard_map":
        mesh, whole = jax.make_mesh((1,), ("d",)), jax.P()
        with jax.set_mesh(mesh):
            mapped = jax.shard_map(step, in_specs=whole, out_specs=whole)
            return jax.jit(mapped)(state, grads)[0]
    with {"eager": jax.disable_jit, "x64": jax.enable_x64}[how]():
        return step(state, grads)[0]


@looped
@pytest.mark.parametrize(
    "how", ["vmap", "scan", "grad", "export", "shard_map", "eager", "x64"]
)
def test_the_step_can_be_transformed(how):
    weights, results = normal(SHAPES, 0), []
    for fast_path in (False, True):
        options = {"epsilon": 0.1, "global_clipnorm": 1, "fast_path": fast_path}
        run = Run(make("AdamW", **options), weights)
        new = transformed(
            how, *pure(run), list(map(run.tensor, normal(SHAPES, 1)))
        )
        start = [0, 0] if how == "grad" else weights
        results.append([array(x) - w for x, w in zip(new, start)])
    assert calls(run) == 1 and all(x.any() for x in results[0])
    assert_close(*results)


def with_rule(function):
    class Rule(keras_optim.rules.Rule):
        scope = "row"

        def slots(self, view):
            return {}

        def update(self, weight, gradient, state, hyper, view):
            return function(gradient), {}

    @keras_optim.rules.register("odd", Rule)
    class Odd(keras_optim.rules.Optimizer):
        pass

    return Odd(learning_rate=1.0, fast_path=True)


@looped
@pytest.mark.parametrize(
    ("count", "function"),
    [
        (1, lambda g: g / ops.max(ops.abs(g), 1, keepdims=True)),
        (
            1,
            lambda g: (
                g * ops.mean((g - ops.min(g, 1)[:, None]) ** 2, 1)[:, None]
            ),
        ),
        (1, lambda g: ops.where(~(g > 0) ^ (g < -1), ops.rsqrt(g * g), -np.e)),
        (1, lambda g: ops.cast(ops.cast(g, "bfloat16"), "float32") * g**3),
        # In a square matrix, each of these could be mistaken for work by row.
        (0, lambda g: g * ops.sum(g, 1)),
        (0, lambda g: g * ops.sum(g, 0)[:, None]),
        (0, lambda g: g * ops.cast(ops.arange(32), "float32")),
        (0, lambda g: g.T),
        (0, lambda g: ops.tanh(g)),
        (0, lambda g: ops.cast(ops.cast(g * 1e10, "int32"), "float32")),
        (0, lambda g: g * np.arange(32.0, dtype="float32")),
    ],
)
def test_a_rule_is_written_out_only_if_all_of_it_is_understood(count, function):
    weights, grads = normal(SHAPES, 0, 0.0), normal(SHAPES, 1)
    run = Run(with_rule(function), weights).step(grads)
    assert calls(run) == count
    assert_close(run.updates, [-array(function(run.tensor(g))) for g in grads])


@looped
@pytest.mark.parametrize(
    "function",
    [
        lambda g: ops.clip(ops.sqrt(g), 0.5, 1.0),
        lambda g: ops.maximum(ops.sqrt(g), g) - ops.minimum(g, ops.sqrt(g)),
        lambda g: ops.maximum(g, ops.sqrt(g)) - ops.minimum(ops.sqrt(g), g),
        lambda g: ops.sign(ops.sqrt(g)),
    ],
)
def test_a_nan_that_a_rule_makes_is_not_hidden(function):
    weights, grads = normal(SHAPES, 0, 0.0), normal(SHAPES, 1)
    run = Run(with_rule(function), weights).step(grads)
    assert calls(run) == 1
    for update, g in zip(run.updates, grads):
        np.testing.assert_array_equal(np.isnan(update), g < 0)


@looped
@pytest.mark.parametrize("fault", ["none", "failing", "wrong"])
def test_xla_steps_in_for_a_compiler_that_is(fault, monkeypatch, recwarn):
    from keras_optim._backends.jax.loops import source

    if fault == "wrong":
        monkeypatch.setitem(source._FORMS["float"], "mul", "{} * {} * 1.01f")
    else:
        monkeypatch.setenv(
            "CXX", {"none": "", "failing": "g++ -nonsense"}[fault]
        )
    shapes = [(9, 11), (13, 3)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    run = Run(make("Adagrad", fast_path=True), weights).steps(series)
    said = [str(w.message) for w in recwarn if "slower" in str(w.message)]
    causes = {"none": [], "failing": ["-nonsense"], "wrong": ["are off"]}[fault]
    assert all(x in text for x, text in zip(causes, said, strict=True))
    assert path_of(run.optimizer) == "XLA on cpu"
    assert calls(run) == calls(run, "norms") == 0
    assert_close(run.updates, train(rules.adagrad, weights, series, 0.05, 0.1))


@looped
def test_fit_gives_the_plain_result_and_resumes_bit_for_bit(tmp_path):
    x, y = normal([(16, 24), (16, 20)], 0)

    def fit(model):
        model.fit(x, y, 4, verbose=0, shuffle=False)
        return model.get_weights()

    updates = []
    for fast_path in (False, True):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(24, "tanh"), keras.layers.Dense(20)]
        model = keras.Sequential([keras.Input((24,)), *layers])
        model.compile(AdamW(0.01, epsilon=1e-3, fast_path=fast_path), "mse")
        start = model.get_weights()
        updates.append([new - old for new, old in zip(fit(model), start)])
    assert "compiled loops" in path_of(model.optimizer)
    assert_close(*updates)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(fit(loaded), fit(model))
