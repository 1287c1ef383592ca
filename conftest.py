import functools
import gc
import os

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

if os.environ["KERAS_BACKEND"] == "torch":
    import torch

    # Triton decides at import whether it interprets, and Keras imports it.
    os.environ["TRITON_INTERPRET"] = str(int(not torch.cuda.is_available()))

import keras  # noqa: E402
import pytest  # noqa: E402

from benchmarks.steppers import device_name  # noqa: E402
from keras_optim._backends.torch import sizes  # noqa: E402


def pytest_collection_modifyitems(config, items):
    """Leaves out tests of an interface that another backend or device has."""

    def applies(item):
        if item.get_closest_marker("cpu") and device_name() != "CPU":
            return False
        marker = item.get_closest_marker("backend")
        return marker is None or keras.backend.backend() in marker.args

    config.hook.pytest_deselected(items=[x for x in items if not applies(x)])
    items[:] = filter(applies, items)


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports its frozen objects as leaks.


@pytest.fixture(autouse=True, scope="session")
def one_mlir_context():
    """JAX spends a fifth of the tests' time on a new one for each program."""
    if keras.backend.backend() == "jax" and device_name() == "CPU":
        from jax._src.interpreters import mlir

        mlir.make_ir_context = functools.cache(mlir.make_ir_context)


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    # Compiled functions pile up, and every collection would walk them again.
    gc.collect()
    gc.freeze()


@pytest.fixture(params=[True, False], ids=["fast", "plain"])
def fast_path(request):
    return request.param


@pytest.fixture
def every_size_compiles(monkeypatch):
    for name in (
        "LARGE_MODEL",
        "LARGE_SHAPE",
        "SMALLEST_WEIGHT",
        "LARGE_WEIGHT",
    ):
        monkeypatch.setattr(sizes, name, 2)
