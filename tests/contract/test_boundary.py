"""The package hooks and touches only what `docs/boundary.md` lists."""

import ast
import json
import pathlib
import re

import keras
import numpy as np
import pytest
from keras import layers

import keras_optim
from integration_tests import processes

PACKAGE = pathlib.Path(keras_optim.__file__).parent
PAGE = (PACKAGE.parent / "docs/boundary.md").read_text()

# This prints each member of a Keras class or module that the package replaces.
PROGRAM = """
import tests.overheads
import json, sys, keras

def members():
    modules = [x for k, x in list(sys.modules.items()) if k[:6] == "keras."]
    inside = [x for module in modules for x in vars(module).values()]
    spaces = {*modules, *(x for x in inside if isinstance(x, type))}
    return {
        (x, name): member
        for x in spaces
        if getattr(x, "__module__", x.__name__)[:6] == "keras."
        for name, member in list(vars(x).items())
        if callable(member) or hasattr(type(member), "__get__")
    }

model = keras.Sequential([keras.layers.Embedding(3, 2)])
before = members()
import keras_optim
keras_optim.use_sparse_gradients(model)
print(json.dumps([
    f"{'Model' if issubclass(keras.Model, x) else x.__name__}.{k}"
    for (x, k), v in members().items()
    if before.get((x, k)) is not v and any(x is y for y, _ in before)
]))
"""


def listed(where):
    """The names in the first column of the table's rows for that place."""
    rows = [x.split("|") for x in PAGE.splitlines() if x.startswith("|")]
    cells = " ".join(row[2] for row in rows if row[1].strip() == where)
    return set(re.findall(r"`([\w.]+)`", cells))


@pytest.mark.slow
def test_the_hooks_in_keras_are_those_of_the_table():
    found = json.loads(processes.run("-c", PROGRAM).splitlines()[-1])
    assert set(found) == listed("Keras")


def attributes(model):
    """The attributes of the model, of its layers and of its variables."""
    owners = [*model._flatten_layers(), *model.variables]
    return {(x.name, name) for x in owners for name in vars(x)}


def fitted(optimizer, is_sparse=False):
    keras.backend.clear_session(free_memory=False)
    stack = [
        keras.Input((), dtype="int32"),
        layers.Embedding(9, 4),
        layers.Dense(4, lora_rank=2),
        layers.BatchNormalization(),
        layers.Dense(1, dtype="bfloat16"),
    ]
    model = keras.Sequential(stack)
    if is_sparse:
        keras_optim.use_sparse_gradients(model)
    model.compile(optimizer, "mse")
    model.fit(np.arange(8), np.ones(8), verbose=0)
    return model


@pytest.mark.parametrize("is_sparse", [False, True])
def test_what_is_touched_in_a_model_is_in_the_table(is_sparse):
    plain = attributes(fitted(keras.optimizers.Adam()))
    model = fitted(keras_optim.AutoMuon(use_ema=True), is_sparse)
    touched = attributes(model) - plain
    guarded = {("moving_mean", "assign"), ("moving_variance", "assign")}
    assert guarded <= touched and (is_sparse or touched == guarded)
    assert {name for _, name in touched} <= listed("Your model")
    assert not any("assign" in vars(v) for v in model.optimizer.variables)
    if not is_sparse:
        model.compile(keras.optimizers.Adam(), "mse")
        assert attributes(model) <= plain


def test_the_package_does_not_search_the_heap():
    """A CUDA graph's capture only pauses the collector."""
    uses = {
        node.attr
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        if getattr(node.value, "id", "") == "gc"
    }
    assert uses == {"isenabled", "disable", "enable"}
