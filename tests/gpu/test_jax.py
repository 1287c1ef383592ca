"""JAX's path for a GPU. On a CPU, Pallas interprets the kernel."""

import functools
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from keras_optim import Muon
from tests.cases import CASES
from tests.cases import make
from tests.helpers import BACKEND
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import path_of
from tests.helpers import relative_error
from tests.references import rules
from tests.references.step import train

pytestmark = [pytest.mark.backend("jax"), pytest.mark.usefixtures("gpu")]
HAS_PALLAS = BACKEND == "jax" and bool(
    find_spec("jax.experimental.pallas.triton")
)
of_the_kernel = pytest.mark.skipif(
    not HAS_PALLAS, reason="This JAX lacks Pallas's Triton backend."
)


@pytest.mark.parametrize("shape", [(131, 300), (260, 130), (136, 136)])
def test_float16_with_symmetric_products(shape):
    u, _, vt = np.linalg.svd(normal([shape], 0)[0], full_matrices=False)
    places = np.arange(1.0, min(shape) + 1)
    grads = [1e-12 * u @ vt, u / places @ vt, 1e25 * u / places**2 @ vt]
    optimizer = Muon(1, weight_decay=0, rms_rate=None, fast_path=True)
    run = Run(optimizer, [np.zeros(shape)] * 3).step(grads)
    assert path_of(optimizer).startswith(
        "XLA on gpu" + " (with Pallas)" * HAS_PALLAS
    )
    for update, g, limit in zip(run.updates, grads, (0.02, 0.02, 0.08)):
        assert relative_error(-update, rules.orthogonalize(g)) < limit


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_a_step_skips_without_a_branch(name):
    """On a GPU, XLA waits for the host at a conditional."""
    import jax

    case = CASES[name]
    weights, series = normal(case.shapes, 0), gradient_series(case.shapes, 3)
    run = Run(make(name), weights).step(series[0])
    before = run.snapshot()
    run.step([g * np.nan for g in series[1]]).step(series[1], skip=True)
    assert run.snapshot() == before and run.skipped == 2
    truth = train(case.reference, weights, series, case.rate, 0.1)
    assert_close(run.steps(series[1:]).updates, truth)
    state = [v.value for v in run.optimizer.variables]
    traced = jax.make_jaxpr(run.optimizer.stateless_apply)(
        state, weights, weights
    )
    assert "cond[" not in str(traced)


@of_the_kernel
@pytest.mark.parametrize("fault", ["cannot build", "disagrees"])
def test_a_faulty_kernel_warns_once_and_is_dropped(fault, monkeypatch):
    from keras_optim._backends.jax import symmetric

    def product(x, *_, interpret):
        if fault == "cannot build":
            raise OSError("no compiler")
        return x @ x * 1.05

    monkeypatch.setattr(symmetric, "product", product)
    shapes = [(128, 136), (128, 200)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 2)
    with pytest.warns(UserWarning, match="cannot be used") as caught:
        run = Run(Muon(0.1, weight_decay=0), weights).steps(series)
    assert [w.category for w in caught].count(UserWarning) == 1
    assert_close(run.updates, train(rules.muon, weights, series, 0.1), 0.02)
    with pytest.raises(RuntimeError, match="cannot be used.*'auto'"):
        Run(Muon(fast_path=True), weights).step(series[0])


def test_xla_s_products_serve_a_jax_without_the_kernel_s_backend(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    weights, series = normal([(128, 136)], 0), gradient_series([(128, 136)], 2)
    run = Run(Muon(0.1, weight_decay=0, fast_path=True), weights).steps(series)
    assert path_of(run.optimizer) == "XLA on gpu, Newton-Schulz in float16"
    assert_close(run.updates, train(rules.muon, weights, series, 0.1), 0.02)


@of_the_kernel
def test_the_kernel_lowers_for_a_gpu():
    """Triton's compiler for it comes only with JAX's CUDA plugin."""
    import jax

    from keras_optim._backends.jax import symmetric

    stack = jax.ShapeDtypeStruct((2, 256, 256), "float16")
    kernel = functools.partial(
        symmetric.product, alpha=2.0, beta=3.0, shift=1.0
    )
    traced = jax.jit(kernel).trace(stack, stack, stack)
    assert "triton" in traced.lower(lowering_platforms=("cuda",)).as_text()
