"""The code that torch runs on a GPU, as far as a CPU can run it."""

import os
import subprocess
import sys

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

pytestmark = pytest.mark.backend("torch")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Picks the GPU's fast paths, and counts reads of a tensor's value."""
    import torch

    from keras_optim._backends import BACKEND

    def switch():
        reads = []
        for name in (
            "item",
            "tolist",
            "__bool__",
            "__int__",
            "__float__",
            "__array__",
        ):
            original = getattr(torch.Tensor, name)

            def counting(self, *args, original=original, **kwargs):
                reads.append(self)
                return original(self, *args, **kwargs)

            monkeypatch.setattr(torch.Tensor, name, counting)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        monkeypatch.setattr(BACKEND, "device", lambda weight: "gpu")
        return reads

    return switch


@pytest.mark.parametrize("name", EXPORTED)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "global_clipnorm": 1,
            "use_ema": True,
            "ema_overwrite_frequency": 2,
            "state_dtype": "sfp8",
        },
        {"gradient_accumulation_steps": 2},
    ],
    ids=["defaults", "clipped", "accumulated"],
)
def test_a_step_does_not_wait_for_the_device(
    name, options, fast_path, as_on_a_gpu
):
    case = CASES[name]
    weights, series = normal(case.shapes, 0), gradient_series(case.shapes, 4)
    truth = (
        Run(make(name, fast_path=False, **options), weights)
        .steps(series)
        .updates
    )
    reads = as_on_a_gpu()
    run = Run(make(name, fast_path=fast_path, **options), weights).step(
        series[0]
    )
    before = run.snapshot()
    run.step([np.full(shape, np.nan) for shape in case.shapes])
    assert run.snapshot() == before and run.skipped == 1
    reads.clear()
    run.steps(series[1:])
    may_read = name == "SOAP" or "gradient_accumulation_steps" in options
    assert len(reads) == 3 * may_read
    assert_close(run.updates, truth, case.tolerance)


def test_a_sparse_step_reads_one_scalar(as_on_a_gpu):
    grads = [SparseRows([1, 3, 1], normal([(3, 2)], 0)[0])]
    truth = (
        Run(make("RowwiseAdagrad"), [np.ones((5, 2))])
        .steps([grads] * 2)
        .updates
    )
    reads = as_on_a_gpu()
    run = Run(make("RowwiseAdagrad"), [np.ones((5, 2))]).step(grads)
    reads.clear()
    run.step(grads)
    assert len(reads) == 1
    assert_close(run.updates, truth)


@pytest.mark.parametrize("check", ["interpreted", "compiled"])
def test_the_triton_kernel(check):
    """Triton decides at import whether it interprets, hence the processes."""
    interprets = {"TRITON_INTERPRET": str(int(check == "interpreted"))}
    command = [
        sys.executable,
        "-W",
        "ignore::DeprecationWarning",
        "-m",
        "tests.triton_checks",
        check,
    ]
    subprocess.run(command, env=os.environ | interprets, check=True)


@pytest.mark.parametrize("fault", ["cannot build", "disagrees"])
def test_a_faulty_triton_kernel_warns_once_and_is_dropped(fault, monkeypatch):
    import torch

    from keras_optim._backends.torch import kernels as torch_kernels
    from keras_optim._backends.torch import products as torch_symmetric
    from keras_optim._backends.torch import symmetric_kernel as triton_kernel

    def faulty(x, *_):
        if fault == "cannot build":
            raise RuntimeError("no compiler")
        return x @ x.mT * 1.05

    monkeypatch.setattr(triton_kernel, "symmetric_product", faulty)
    product = torch_symmetric.SymmetricProducts(torch_kernels.product)
    x = torch.randn(1, 8, 8).half()
    assert torch.equal(product(x), x @ x.mT) and product.is_usable  # Too small.
    monkeypatch.setattr(torch_symmetric, "MIN_SIZE", 8)
    with pytest.warns(UserWarning, match="falls back") as caught:
        assert all(torch.equal(product(x), x @ x.mT) for _ in range(2))
    assert [w.category for w in caught].count(UserWarning) == 1
