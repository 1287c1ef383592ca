import numpy as np
import pytest

from keras_optim import SOAP
from keras_optim import Group
from keras_optim import Muon
from keras_optim import SOAPMuon
from keras_optim import _backends
from keras_optim import register_fast_path
from keras_optim._step import registry
from tests.helpers import BACKEND
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import relative_error
from tests.references import rules
from tests.references.step import train

UNSCALED = {
    "learning_rate": 1,
    "weight_decay": 0,
    "momentum": 0,
    "rms_rate": None,
}
SHAPES = [(64, 256), (200, 48), (96, 96)]


def direction(run, grads):
    """The orthogonalised gradients, for a run with the `UNSCALED` options."""
    for variable in run.variables:
        variable.assign(np.zeros(variable.shape))
    return [-w for w in run.step(grads).weights]


def with_spectrum(shape, spectrum, seed):
    u, _, vt = np.linalg.svd(normal([shape], seed)[0], full_matrices=False)
    return (u * spectrum(np.arange(1.0, min(shape) + 1))) @ vt


@pytest.mark.all_cases
@pytest.mark.parametrize("table", ["classic", "polar_express"])
@pytest.mark.parametrize("ns_dtype", ["auto", "bfloat16", "float16"])
def test_top_singular_value_stays_bounded(table, ns_dtype, fast_path):
    optimizer = Muon(
        ns_coefficients=table,
        ns_dtype=ns_dtype,
        fast_path=fast_path,
        **UNSCALED,
    )
    run = Run(optimizer, normal(SHAPES, 0))
    spectra = [
        lambda i: i**-2,
        lambda i: 1e-6 ** (i / i[-1]),
        lambda i: i == 1,
        np.ones_like,
    ]
    for seed, spectrum in enumerate(spectra):
        for scale in (1, 1e-12, 1e20):
            grads = [scale * with_spectrum(s, spectrum, seed) for s in SHAPES]
            tops = [np.linalg.norm(x, 2) for x in direction(run, grads)]
            assert 0.6 < min(tops) and max(tops) < 1.35, (seed, scale, tops)
    assert not any(x.any() for x in direction(run, list(map(np.zeros, SHAPES))))
    assert run.skipped == 0


def test_update_size_ignores_the_gradient_s_scale(fast_path):
    run = Run(
        Muon(1, weight_decay=0, fast_path=fast_path), [np.zeros((32, 64))]
    )
    truth = -rules.muon(normal([(32, 64)], 0)[0].astype("float64"), {}, 1)
    for scale in (1e-12, 1, 1e20):
        size = np.linalg.norm(direction(run, normal([(32, 64)], 0, scale))[0])
        assert size == pytest.approx(np.linalg.norm(truth), 0.03), scale
        run.optimizer.reset_state()


def test_default_type_is_close_to_the_reference_on_any_shape():
    shapes = [
        (1, 1),
        (1, 9),
        (9, 1),
        (2, 3),
        (3, 50),
        (50, 3),
        (17, 17),
        (130, 33),
        (33, 130),
    ]
    grads = normal(shapes, 1)
    actual = direction(Run(Muon(**UNSCALED), normal(shapes, 0)), grads)
    assert_close(
        actual, [rules.orthogonalize(g.astype("float64")) for g in grads], 0.08
    )


@pytest.mark.parametrize(
    ("steps", "low", "high"), [(5, 0.84, 1.13), (10, 0.999, 1.001)]
)
def test_polar_express_has_its_published_range(steps, low, high):
    optimizer = Muon(
        ns_coefficients="polar_express",
        ns_steps=steps,
        ns_dtype="float32",
        **UNSCALED,
    )
    gradient = with_spectrum((16, 40), lambda i: 0.03 ** (i / 16), 0)
    values = np.linalg.svd(
        direction(Run(optimizer, [gradient]), [gradient])[0]
    )[1]
    assert low < values.min() and values.max() < high


@pytest.mark.parametrize(
    ("shape", "fields", "pieces", "matrices"),
    [
        (
            (6, 12),
            {"splits": 3},
            [np.s_[:, i : i + 4] for i in (0, 4, 8)],
            [(6, 4)] * 3,
        ),
        (
            (6, 12),
            {"splits": [8, 2, 2]},
            [np.s_[:, :8], np.s_[:, 8:10], np.s_[:, 10:]],
            [(6, 8), (6, 2), (6, 2)],
        ),
        (
            (6, 2, 8),
            {"input_axes": 0, "batch_axes": -2, "splits": 2},
            [np.s_[:, h, i : i + 4] for i in (0, 4) for h in (0, 1)],
            [(6, 4)] * 4,
        ),
    ],
)
@pytest.mark.parametrize("name", ["muon", "normuon", "soap", "soap_muon"])
def test_pieces_are_matrices_of_their_own(
    name, shape, fields, pieces, matrices
):
    cls, rule, options = {
        "muon": (Muon, rules.muon, {"ns_dtype": "float32"}),
        "normuon": (Muon, rules.muon, {"ns_dtype": "float32", "normuon": True}),
        "soap_muon": (
            SOAPMuon,
            rules.soap_muon,
            {"max_precondition_dim": 4, "ns_dtype": "float32"},
        ),
        "soap": (
            SOAP,
            rules.soap,
            {"max_precondition_dim": 4, "precondition_frequency": 2},
        ),
    }[name]
    weights, series = normal([shape], 0), gradient_series([shape], 4)
    run = Run(
        cls(0.1, weight_decay=0.1, groups=[Group("w0", **fields)], **options),
        weights,
    )
    (update,) = run.steps(series).updates
    assert run.optimizer.routing[0].matrices == matrices
    cut = [[grads[0][piece] for piece in pieces] for grads in series]
    truth = train(
        rule, [weights[0][piece] for piece in pieces], cut, 0.1, 0.1, **options
    )
    assert_close(
        [update[piece] for piece in pieces],
        truth,
        1e-3 if "soap" in name else 1e-4,
    )


def test_stacks_are_cut_into_chunks_without_changing_the_result(monkeypatch):
    monkeypatch.setattr(_backends.BACKEND, "chunk_size", lambda device: 80)
    shapes = [(4, 9)] * 7 + [(5,)] * 3
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    run = Run(
        Muon(0.1, weight_decay=0.1, clipnorm=1, ns_dtype="float32"), weights
    )
    assert_close(
        run.steps(series).updates,
        train(rules.muon, weights, series, 0.1, 0.1, clipnorm=1),
    )


@pytest.fixture
def registrations(monkeypatch):
    monkeypatch.setattr(
        registry, "_REGISTRATIONS", list(registry._REGISTRATIONS)
    )
    return registry._REGISTRATIONS


@pytest.mark.cpu
def test_latest_fitting_registration_wins(registrations):
    seen = []
    other = "torch" if BACKEND == "jax" else "jax"

    def register(factor, **where):
        @register_fast_path("orthogonalize", **where)
        def function(stack, coefficients, dtype):
            seen.append((tuple(stack.shape), len(coefficients), dtype))
            return stack * factor

    register(2, backend=BACKEND)
    register(3, backend=BACKEND, device="cpu")
    register(5, backend=BACKEND, device="gpu")
    register(7, backend=other)
    grads = normal([(6, 4)] * 2, 0)
    fast, plain = (
        direction(
            Run(Muon(ns_dtype="float32", fast_path=x, **UNSCALED), grads), grads
        )
        for x in ("auto", False)
    )
    assert_close(fast, [3 * g / np.linalg.norm(g) for g in grads])
    assert seen.pop() == ((2, 4, 6), 5, "float32")
    assert len(seen) == (BACKEND == "torch")  # There it is first tried out.
    assert relative_error(plain[0], rules.orthogonalize(grads[0])) < 1e-4


def test_a_faulty_fast_path_changes_no_weight(registrations):
    register_fast_path("orthogonalize", backend=BACKEND)(
        lambda stack, *_: stack[0]
    )
    run = Run(Muon(), normal([(3,), (4, 4)], 0))
    before = run.snapshot()
    with pytest.raises(ValueError, match="must return a stack of the shape"):
        run.step(normal([(3,), (4, 4)], 1))
    assert run.snapshot() == before


def test_fast_path_true_needs_a_fast_path(monkeypatch, capsys):
    monkeypatch.setattr(_backends.BACKEND, "fast_paths", None)
    with pytest.raises(ValueError, match="No fast path can run"):
        Run(Muon(fast_path=True), [np.eye(2)])
    Run(Muon(), [np.eye(2)]).optimizer.summary()
    assert "plain keras.ops" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("operation", "where"),
    [
        ("orthogonalise", {}),
        ("orthogonalize", {"backend": "tf"}),
        ("orthogonalize", {"device": "cuda"}),
    ],
)
def test_bad_registration(operation, where):
    with pytest.raises(ValueError, match="must be one of"):
        register_fast_path(operation, **{"backend": "jax"} | where)
