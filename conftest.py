import functools
import gc
import os

from tests import overheads  # noqa: F401

if os.environ["KERAS_BACKEND"] == "torch":
    import torch

    # Triton decides at import whether it interprets, and Keras imports it.
    os.environ["TRITON_INTERPRET"] = str(int(not torch.cuda.is_available()))

import keras  # noqa: E402
import pytest  # noqa: E402

from benchmarks.steppers import device_name  # noqa: E402
from keras_optim._backends.torch import sizes  # noqa: E402
from tests import sampling  # noqa: E402


def pytest_collection_modifyitems(config, items):
    """Leaves out tests of an interface that another backend or device has.

    JAX and TensorFlow share out the remaining cases, unless those were named.
    """

    def applies(item):
        if item.get_closest_marker("cpu") and device_name() != "CPU":
            return False
        marker = item.get_closest_marker("backend")
        return marker is None or keras.backend.backend() in marker.args

    dropped = {item for item in items if not applies(item)}
    is_named = any("[" in argument for argument in config.args)
    if not (sampling.TAKES_ALL or is_named or device_name() != "CPU"):
        kept = filter(applies, items)
        dropped.update(sampling.left_out(kept, keras.backend.backend()))
    config.hook.pytest_deselected(items=[x for x in items if x in dropped])
    items[:] = [x for x in items if x not in dropped]


def pytest_collection_finish():
    """What was imported stays, so the garbage collector need not visit it."""
    # On torch, freezing makes Triton print a list of leaks at exit.
    if keras.backend.backend() != "torch":
        gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def programs_compile_once(request, tmp_path_factory):
    """Lets JAX reuse a step that it has compiled for an equal optimizer.

    The cache starts empty, and child processes do not see it. Tests that
    inspect the compiler's work, and those on a real GPU, do without.
    """
    folders = {item.path.parent.name for item in request.session.items}
    is_inspected = folders & {"cards", "default_flags"}
    is_jax = keras.backend.backend() == "jax"
    if is_jax and device_name() == "CPU" and not is_inspected:
        import jax
        from jax.experimental.compilation_cache import compilation_cache

        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        compilation_cache.set_cache_dir(str(tmp_path_factory.mktemp("xla")))
        # JAX has already decided against a cache if an import compiled.
        compilation_cache.reset_cache()


@pytest.fixture(autouse=True, scope="session")
def one_mlir_context():
    """JAX spends a fifth of the tests' time on a new one for each program."""
    if keras.backend.backend() == "jax" and device_name() == "CPU":
        from jax._src.interpreters import mlir

        mlir.make_ir_context = functools.cache(mlir.make_ir_context)


@pytest.fixture(autouse=True, scope="module")
def cached_eager_kernels():
    """TensorFlow drops them at every seed. Here they last for a file."""
    with pytest.MonkeyPatch.context() as patch:
        if keras.backend.backend() == "tensorflow":
            from tensorflow.python import pywrap_tfe

            keras.backend.clear_session(free_memory=False)
            patch.setattr(pywrap_tfe, "TFE_ContextClearCaches", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)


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
