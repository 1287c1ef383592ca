"""An update as one loop, where XLA would have one for each result."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from keras_optim._backends.jax.loops import compiler
from keras_optim._backends.jax.loops import foreign
from keras_optim._backends.jax.loops import source
from keras_optim._backends.loops import trials
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Kernel
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.keys import WEIGHT
from keras_optim._state.parameter import Parameter
from keras_optim._step import scalars as step_scalars
from keras_optim._step.update import Update
from keras_optim._types import State
from keras_optim._types import Tensor

_PROVED_SIZE = 2**13
_proved: set[str] = set()


class Program:
    """Compiled for one shape, and proved, when it is created.

    Its operation takes the `own` tensors of some weights, and then the
    `shared` scalars.
    """

    def __init__(self, update: Update) -> None:
        command, self.update = compiler.find(), update
        self.own, self.shared = map(_Form, _arguments(update))
        # `updates.h` takes the size from the first result.
        self.keys = sorted(update.keys, key=lambda key: key != WEIGHT)
        places, _ = self.own.structure.unflatten(range(len(self.own.specs)))
        self.written = [places[key] for key in self.keys]
        self._one = jax.jit(self._on_one)
        traced = jax.make_jaxpr(self._one)(*self.own.specs, *self.shared.specs)
        loops = source.source(traced, update.parameter.shape, self.written)
        self.target = compiler.target(
            command,
            "updates.h",
            f"{loops.text}const int64_t UNIT = {loops.unit}, "
            f"OWN = {len(self.own.specs)}, SHARED = {len(self.shared.specs)}, "
            f"WRITTEN[] = {{{', '.join(map(str, self.written))}}};\n",
        )
        if self.target not in _proved:
            self._prove()
            _proved.add(self.target)

    def __call__(
        self, weights: Sequence[tuple[State, Gradient]], scalars: Scalars
    ) -> list[State] | None:
        """None if the arguments are not of the form that was compiled."""
        parts = [*map(self.own.leaves, weights), self.shared.leaves(scalars)]
        if any(part is None for part in parts):
            return None
        leaves = [x for part in parts for x in part or ()]
        results = iter(self._operation(len(weights))(*leaves))
        return [{key: next(results) for key in self.keys} for _ in weights]

    def _operation(self, count: int) -> foreign.Operation:
        starts = (i * len(self.own.specs) for i in range(count))
        written = tuple(start + i for start in starts for i in self.written)
        return foreign.Operation(self.target, self._on_each, written)

    def _on_each(self, *leaves: Tensor) -> list[Tensor]:
        width, end = len(self.own.specs), len(leaves) - len(self.shared.specs)
        return [
            x
            for start in range(0, end, width)
            for x in self._one(*leaves[start : start + width], *leaves[end:])
        ]

    def _on_one(self, *leaves: Tensor) -> list[Tensor]:
        width = len(self.own.specs)
        stored, gradient = self.own.structure.unflatten(leaves[:width])
        scalars = self.shared.structure.unflatten(leaves[width:])
        new = stored | self.update(stored, gradient, scalars)
        return [jnp.asarray(new[key], stored[key].dtype) for key in self.keys]

    def _prove(self) -> None:
        """The first rows stand for all."""
        random, shape = np.random.default_rng(0), self.update.parameter.shape
        rows = min(shape[0], max(_PROVED_SIZE // math.prod(shape[1:]), 2))
        own, shared = (
            [_draw(random, spec, rows) for spec in form.specs]
            for form in (self.own, self.shared)
        )
        stored, gradient = self.own.structure.unflatten(own)
        for x in jax.tree.leaves((stored[WEIGHT], gradient.values)):
            x *= random.choice([-1, 1], x.shape).astype(x.dtype)
        both = jax.jit(lambda *x: (self._operation(1)(*x), self._one(*x)))
        for key, actual, expected in zip(self.keys, *both(*own, *shared)):
            wide = np.array(actual, float), np.array(expected, float)
            trials.compare(key, actual.dtype.name, *wide)


class Looped:
    """Runs a `Program` on some weights, or else XLA's kernel for each."""

    label = "compiled loops"

    def __init__(
        self,
        program: Program,
        parameters: Sequence[Parameter],
        otherwise: Sequence[Kernel],
    ) -> None:
        self.program, self.parameters = program, parameters
        self.otherwise = otherwise

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        weights = [
            (p.read(store, self.program.keys), gradients[p.index])
            for p in self.parameters
        ]
        if results := self.program(weights, scalars):
            for parameter, new in zip(self.parameters, results):
                parameter.write(store, new)
        else:
            for kernel in self.otherwise:
                kernel(store, gradients, scalars)
        return {}


class _Form:
    """The structure, shapes and types of a tree of tensors."""

    def __init__(self, example: Any) -> None:
        self.specs, self.structure = jax.tree.flatten(example)

    def leaves(self, tree: Any) -> list[Tensor] | None:
        """Those of `tree`, if it has this form. Numbers take its types."""
        leaves, structure = jax.tree.flatten(tree)
        if structure != self.structure:
            return None
        for i, (x, spec) in enumerate(zip(leaves, self.specs)):
            if (found := jax.typeof(x)).weak_type:
                leaves[i] = found = jnp.asarray(x, spec.dtype)
            if (found.shape, found.dtype) != (spec.shape, spec.dtype):
                return None
        return leaves


def _arguments(update: Update) -> tuple[tuple[State, Gradient], Scalars]:
    """The shapes and types that a step calls `update` with."""
    parameter, plan = update.parameter, update.plan
    variables = {key: parameter.variable(key) for key in update.keys}
    stored = {
        key: jax.ShapeDtypeStruct(variable.shape, variable.dtype)
        for key, variable in variables.items()
    }
    number = jax.ShapeDtypeStruct((), parameter.compute_dtype)
    gradient = Gradient(
        None if plan.accumulates else stored[WEIGHT],
        clip_factor=number if plan.clip == "clipnorm" else None,
    )
    scalars = jax.eval_shape(lambda: step_scalars.example(parameter, plan))
    typed = jax.tree.map(lambda x: number if x.weak_type else x, scalars)
    return (stored, gradient), typed


def _draw(random: np.random.Generator, spec: Any, rows: int) -> np.ndarray:
    shape = (rows, *spec.shape[1:]) if math.prod(spec.shape) > 1 else spec.shape
    low, high = {"uint8": (64, 128), "int32": (1, 1)}.get(
        spec.dtype.name, (0.25, 0.75)
    )
    return np.asarray(random.uniform(low, high, shape), spec.dtype)
