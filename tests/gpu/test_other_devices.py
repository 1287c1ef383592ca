"""Devices without Triton, and those that round float32 products."""

import contextlib
import sys
import weakref

import numpy as np
import pytest

from keras_optim import AdamW
from keras_optim._backends import BACKEND as ENGINE
from tests.cases import CASES
from tests.cases import make
from tests.gpu.simulation import dispatching
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import path_of
from tests.references.step import train

pytestmark = pytest.mark.cpu
on_torch = pytest.mark.backend("torch")


def assert_right(name, tolerance=None):
    case = CASES[name]
    weights, series = normal(case.shapes, 0), gradient_series(case.shapes, 4)
    run = Run(make(name), weights).steps(series)
    truth = train(
        case.reference, weights, series, case.rate, 0.1, **case.variants[0]
    )
    assert_close(run.updates, truth, tolerance or case.tolerance)


def peak_bytes(function):
    """The most that torch has held at once, of what `function` allocated."""
    import torch
    from torch.utils._pytree import tree_leaves

    held, peaks = weakref.WeakKeyDictionary(), [0]

    def storages(tree):
        found = (
            x.untyped_storage() for x in tree_leaves(tree) if torch.is_tensor(x)
        )
        return {x for x in found if x.device.type != "meta"}  # A trace's are.

    def note(operation, args, kwargs):
        results = operation(*args, **kwargs)
        held.update({x: x.nbytes() for x in storages(results) - storages(args)})
        peaks.append(sum(held.values()))
        return results

    with dispatching(note):
        function()
    return max(peaks)


@on_torch
@pytest.mark.slow
@pytest.mark.parametrize("device", ["mps", "gpu"])
def test_without_triton_243_mib_of_weights_take_under_300_of_scratch(
    device, request, monkeypatch
):
    from keras_optim._backends.torch.triton import programs

    if device == "gpu":
        request.getfixturevalue("gpu")
        monkeypatch.setitem(sys.modules, "triton", None)
        programs.jitted.cache_clear()
    monkeypatch.setattr(ENGINE, "device", lambda weight: device)
    shapes = [(50_000, 768), *[(768, 768)] * 11, *[(768, 3072)] * 8]
    run = Run(AdamW(0.5, 0), [np.zeros(shape, "float32") for shape in shapes])
    grads = [run.tensor(np.ones(shape, "float32")) for shape in shapes]
    says_so = pytest.warns(UserWarning, match="Triton cannot be used")
    with says_so if device == "gpu" else contextlib.nullcontext():
        peak = peak_bytes(lambda: run.optimizer.apply(grads))
    assert (
        sum(g.nbytes for g in grads) > 243 * 2**20
        and 2**20 < peak < 300 * 2**20
    )
    assert path_of(run.optimizer) == f"torch on {device} (eager operations)"
    assert all((v.value + 0.5).abs().max() < 1e-4 for v in run.variables)


@on_torch
@pytest.mark.parametrize("name", ["SOAP", "SOAPMuon"])
def test_on_apple_s_gpu_matrices_are_decomposed_on_the_cpu(name, monkeypatch):
    import torch

    fetched, decomposed = [], []

    def to_cpu(x):
        fetched.append(x.clone())
        return fetched[-1]

    def like_mps(operation, args, kwargs):
        if "linalg_eigh" in str(operation) or "linalg_qr" in str(operation):
            decomposed.append(any(args[0] is x for x in fetched))
        return operation(*args, **kwargs)

    monkeypatch.setattr(ENGINE, "device", lambda weight: "mps")
    monkeypatch.setattr(torch.Tensor, "cpu", to_cpu)
    with dispatching(like_mps):
        assert_right(name)
    assert decomposed and all(decomposed)


@on_torch
@pytest.mark.parametrize("switch", ["older", "newer"])
@pytest.mark.parametrize("name", ["Muon", "SOAP"])
def test_torch_s_tf32_is_off_inside_the_step_alone(name, switch):
    import torch

    matmul, seen = torch.backends.cuda.matmul, set()

    def note(operation, args, kwargs):
        if operation.overloadpacket.__name__.endswith("mm"):
            seen.add(matmul.fp32_precision)
        return operation(*args, **kwargs)

    try:
        if switch == "older":
            torch.set_float32_matmul_precision("high")
        else:
            matmul.fp32_precision = "tf32"
        with dispatching(note):
            assert_right(name)
        assert seen == {"ieee"} and matmul.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
        matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = (
            "none"
        )


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("name", ["Muon", "SOAP"])
def test_tensorflow_s_tf32_does_not_reach_the_result(name, monkeypatch):
    import tensorflow as tf

    from keras_optim._backends.tensorflow import primitives

    def to_tf32(x):
        return tf.bitcast(tf.bitcast(x, tf.int32) & -(2**13), tf.float32)

    def like_ampere(x, y):
        return tf.matmul(to_tf32(x), to_tf32(y))

    monkeypatch.setattr(tf.Tensor, "__matmul__", like_ampere)
    with pytest.raises(AssertionError):
        assert_right(name)
    monkeypatch.setattr(primitives, "capabilities", lambda: [8])
    assert_right(name)
