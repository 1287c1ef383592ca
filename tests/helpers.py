import contextlib
import io
import json
import pathlib

import keras
import numpy as np
from keras import ops

from keras_optim import SparseRows

BACKEND = keras.backend.backend()


def vectors(name):
    path = pathlib.Path(__file__).parent / "vectors" / f"{name}.json"
    return json.loads(path.read_text())


def array(x):
    return np.array(ops.convert_to_numpy(x))


def normal(shapes, seed, scale=1.0):
    random = np.random.default_rng(seed)
    return [
        np.asarray(scale * random.normal(size=s), "float32") for s in shapes
    ]


def gradient_series(shapes, steps, scale=1.0):
    return [normal(shapes, 100 + t, scale) for t in range(steps)]


def float64_enabled():
    if BACKEND == "jax":
        import jax

        return jax.enable_x64()
    return contextlib.nullcontext()


def python_branches():
    """Or JAX compiles the `cond` of Keras's eager step anew at every call."""
    if BACKEND == "jax":
        import jax

        return jax.disable_jit()
    return contextlib.nullcontext()


class Run:
    """An optimizer on bare variables. Rank 2 counts as a hidden matrix."""

    def __init__(self, optimizer, weights, dtype="float32", constraint=None):
        self.optimizer, self.dtype = optimizer, dtype
        self.variables = [
            keras.Variable(self.tensor(w), dtype=dtype, name=f"w{i}")
            for i, w in enumerate(weights)
        ]
        for variable in self.variables:
            variable.constraint = constraint
        optimizer.build(self.variables)
        self.start = self.weights
        self.traces = 0
        self._compiled = None

    def tensor(self, x):
        if x is None:
            return None
        if isinstance(x, SparseRows):
            indices = ops.convert_to_tensor(np.array(x.indices, "int32"))
            return SparseRows(indices, self.tensor(x.values))
        wide = "float64" if self.dtype == "float64" else "float32"
        return ops.cast(
            ops.convert_to_tensor(np.array(x, wide), wide), self.dtype
        )

    @property
    def weights(self):
        return [array(v).astype("float64") for v in self.variables]

    @property
    def updates(self):
        return [w - w0 for w, w0 in zip(self.weights, self.start)]

    @property
    def skipped(self):
        return int(array(self.optimizer.skipped_steps))

    def snapshot(self):
        """The bytes of the weights and all state but what tells of skips."""
        everything = self.variables + state_of(self.optimizer)
        skips = self.optimizer.skipped_steps
        return [array(v).tobytes() for v in everything if v is not skips]

    def step(self, grads, **kwargs):
        self.optimizer.apply(
            list(map(self.tensor, grads)), self.variables, **kwargs
        )
        return self

    def steps(self, series):
        for grads in series:
            self.step(grads)
        return self

    def compiled_step(self, grads, skip=False):
        """A step inside a function that the backend has compiled."""
        self._compiled = self._compiled or self._compile()
        self._compiled(
            list(map(self.tensor, grads)), ops.convert_to_tensor(skip)
        )
        return self

    def _compile(self):
        optimizer, variables = self.optimizer, self.variables

        def stateful(grads, skip):
            self.traces += 1
            optimizer.apply(grads, variables, skip=skip)

        if BACKEND == "tensorflow":
            import tensorflow as tf

            return tf.function(stateful, jit_compile=True)
        if BACKEND == "torch":
            import torch

            def count(graph, inputs):
                self.traces += 1
                return graph

            torch.compiler.reset()
            return torch.compile(
                lambda g, s: optimizer.apply(g, variables, skip=s | s),
                backend=count,
            )
        import jax

        @jax.jit
        def stateless(state, grads, weights, skip):
            self.traces += 1
            return optimizer.stateless_apply(state, grads, weights, skip=skip)

        def step(grads, skip):
            state = [v.value for v in optimizer.variables]
            new = stateless(state, grads, [v.value for v in variables], skip)
            for variable, value in zip(
                variables + optimizer.variables, sum(new, [])
            ):
                variable.assign(value)

        return step


def state_of(optimizer):
    """Its variables, without what the step only notes of each call."""
    notes = ("gradient_norms", "nonfinite_steps", "next_iteration")
    return [
        v
        for v in optimizer.variables
        if v.name not in (*notes, "weight_samples")
    ]


def relative_error(actual, expected):
    actual, expected = (
        np.asarray(actual, "float64"),
        np.asarray(expected, "float64"),
    )
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(
        np.linalg.norm(expected), 1e-30
    )


def assert_close(actual, expected, tolerance=1e-4):
    """Compares lists of updates, each relative to its own size."""
    errors = [
        relative_error(a, e) for a, e in zip(actual, expected, strict=True)
    ]
    assert all(error <= tolerance for error in errors), errors


def assert_same(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(array(a), array(e))


def path_of(optimizer):
    """What `summary()` says of the fast path."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        optimizer.summary()
    return " ".join(printed.getvalue().partition("Fast path:")[2].split())


def saved_state(optimizer):
    store = {}
    optimizer.save_own_variables(store)
    return {key: np.array(value) for key, value in store.items()}
