"""The manual's code, the docstrings' examples and the example programs run."""

import contextlib
import doctest
import importlib.util
import inspect
import re

import keras
import numpy as np
import pytest

import keras_optim
from examples import staged_finetuning
from integration_tests import processes
from keras_optim._step import registry
from tests.cases import EXPORTED
from tests.contract.test_compatibility import is_callable
from tests.contract.test_compatibility import public_objects
from tests.helpers import BACKEND

# The lesson runs as a notebook, in `package/test_notebook.py`.
LESSON = processes.ROOT / "docs/getting-started.md"
PAGES = [
    *sorted({*processes.ROOT.glob("docs/*.md")} - {LESSON}),
    processes.ROOT / "CONTRIBUTING.md",
]
ONLY_ON = {"# JAX": "jax", "# TensorFlow": "tensorflow", "# torch": "torch"}
# Blocks that import one of these run only where it is installed.
MISSING = [
    x for x in ("keras_tuner", "scikeras") if not importlib.util.find_spec(x)
]


@pytest.fixture(autouse=True)
def leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        registry, "_REGISTRATIONS", list(registry._REGISTRATIONS)
    )


def blocks(page):
    found = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    return [
        x
        for x in found
        if ONLY_ON.get(x.splitlines()[0], BACKEND) == BACKEND
        and not any(name in x for name in MISSING)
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
        warns = block.startswith("# A case with a warning")
        with pytest.warns(UserWarning) if warns else contextlib.nullcontext():
            exec(block, namespace)
    assert all(np.isfinite(w).all() for w in namespace["model"].get_weights())


@pytest.mark.parametrize(
    "name", [k for k, x in public_objects().items() if is_callable(k, x)]
)
@pytest.mark.backend_neutral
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
        "import gc; gc.disable(); "
        "import sys, keras; before = set(sys.modules); import keras_optim; "
        "new = set(sys.modules) - before; "
        "print(new & {'jax', 'tensorflow', 'torch', 'triton'})"
    )
    assert processes.run("-c", code).splitlines()[-1] == "set()"


@pytest.mark.backend("jax")
def test_the_site_lists_every_name_and_explains_every_argument():
    page = (processes.ROOT / "docs/api.md").read_text()
    shared = (processes.ROOT / "docs/reference.md").read_text()
    for name, value in public_objects().items():
        if is_callable(name, value) and not name.startswith("optimizer."):
            assert f"::: keras_optim.{name}\n" in page
    for name in EXPORTED:
        cls = getattr(keras_optim, name)
        own = "".join(
            x.__doc__ for x in cls.__mro__ if x.__module__ == "keras_optim"
        )
        for argument in inspect.signature(cls).parameters:
            assert re.search(rf"\b{argument}\b", own + shared), (name, argument)


def test_the_recipe_for_layer_wise_rates():
    stack = [keras.layers.Dense(4, name=name) for name in ("a", "b", "head")]
    model = keras.Sequential([keras.Input((4,)), *stack, keras.layers.ReLU()])
    page = blocks(processes.ROOT / "docs/choosing.md")
    exec(next(x for x in page if "top_down" in x), {"model": model})
    ones = [keras.ops.ones(w.shape) for w in model.weights]
    model.optimizer.apply(ones, model.weights)
    biases = [-keras.ops.convert_to_numpy(x.bias)[0] for x in stack]
    assert biases == pytest.approx([0.64e-4, 0.8e-4, 1e-4], rel=1e-3)


def test_the_recipe_for_pruning():
    stack = [keras.layers.Dense(n) for n in (6, 1)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    x = np.random.normal(size=(64, 4))
    page = blocks(processes.ROOT / "docs/recipes.md")
    names = {"model": model, "x": x, "y": x[:, :1], "Muon": keras_optim.Muon}
    exec(next(block for block in page if "mask" in block), names)
    assert np.count_nonzero(stack[0].get_weights()[0]) == 12


def test_the_staged_example_moves_the_backbone_only_in_its_second_stage(capsys):
    losses = staged_finetuning.main(epochs=3)
    first, second = capsys.readouterr().out.splitlines()
    assert first.endswith("by 0.000") and not second.endswith("by 0.000")
    assert losses["all layers"] < losses["the head"]
