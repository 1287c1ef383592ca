"""Times the table's rows on a real GPU, to see what the figures predict."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from benchmarks import harness
from benchmarks import steppers
from benchmarks.compiled import models

_STEPS = 20


def warmed_up(model: str, name: str) -> tuple[Callable[[], None], dict]:
    """A function that takes some training steps, and XLA's figures for one."""
    if steppers.BACKEND == "jax":
        return _on_jax(model, name)
    policy, make = models.OPTIMIZERS[name]
    keras.config.set_dtype_policy(policy)
    network, batch = models.MODELS[model]()
    network.compile(make(), models.loss())
    x, y = (x.repeat(_STEPS, axis=0) for x in batch)
    steps = functools.partial(network.fit, x, y, len(batch[0]), verbose=0)
    steps()
    return steps, {}


def _on_jax(model: str, name: str) -> tuple[Callable[[], None], dict]:
    """Calls the compiled step directly: `fit`'s own loop would hide it."""
    import jax

    from benchmarks.compiled import xla

    make, weights = xla.row_of(model, name)
    function, state, batch = make()
    state, batch = jax.tree.map(jax.numpy.array, (state, batch))
    step = jax.jit(function, donate_argnums=0).lower(state, batch).compile()

    def steps() -> None:
        nonlocal state
        for _ in range(_STEPS):
            _, state = step(state, batch)
        steppers.wait(state)

    steps()
    return steps, xla.figures(step, weights)


def timed(steps: Callable[[], None], facts: dict) -> dict[str, Any]:
    ms = harness.interleave({"steps": steps}, rounds=3, calls=2)["steps"]
    return facts | {"ms": ms / _STEPS}


def measure(model: str, name: str) -> dict[str, Any]:
    return timed(*warmed_up(model, name))
