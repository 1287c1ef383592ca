"""The manual's code, the docstrings' examples and the example programs run."""

import doctest
import inspect
import re

import keras
import numpy as np
import pytest

import keras_optim
from integration_tests import processes
from keras_optim._backends import registry
from tests.helpers import BACKEND
from tests.test_compatibility import is_callable
from tests.test_compatibility import public_objects

PAGES = [
    *sorted(processes.ROOT.glob("docs/*.md")),
    processes.ROOT / "CONTRIBUTING.md",
]
ONLY_ON = {"# JAX": "jax", "# TensorFlow": "tensorflow", "# torch": "torch"}


@pytest.fixture(autouse=True)
def leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        registry, "_REGISTRATIONS", list(registry._REGISTRATIONS)
    )


def blocks(page):
    found = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    return [
        x for x in found if ONLY_ON.get(x.splitlines()[0], BACKEND) == BACKEND
    ]


@pytest.mark.parametrize(
    "page", filter(blocks, PAGES), ids=lambda page: page.name
)
def test_the_manual_s_code(page):
    """A page may take a small `model`, and `x` and `y`, for granted."""
    names = ["item_embedding", "qkv", "head"]
    stack = [
        keras.layers.Embedding(50, 6, name=names[0]),
        keras.layers.Dense(6, name=names[1]),
        keras.layers.Dense(1, name=names[2]),
    ]
    model = keras.Sequential([keras.Input((), dtype="int32"), *stack])
    namespace = {
        "__name__": "__main__",
        "model": model,
        "x": np.arange(8, dtype="int32"),
        "y": np.ones((8, 1), "float32"),
    }
    for block in blocks(page):
        exec(block, namespace)
    assert all(np.isfinite(w).all() for w in namespace["model"].get_weights())


@pytest.mark.parametrize(
    "name", [k for k, x in public_objects().items() if is_callable(k, x)]
)
def test_every_public_name_has_an_example_that_runs(name):

    names = {"keras": keras, "np": np} | {
        x: getattr(keras_optim, x) for x in keras_optim.__all__
    }
    test = doctest.DocTestParser().get_doctest(
        inspect.getdoc(public_objects()[name]), names, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


def test_importing_loads_no_other_backend():
    code = (
        "import sys, keras; before = set(sys.modules); import keras_optim; "
        "new = set(sys.modules) - before; "
        "print(new & {'jax', 'tensorflow', 'torch', 'triton'})"
    )
    assert processes.run("-c", code).splitlines()[-1] == "set()"
