"""Steps on a mesh with explicit axes. JAX needs a process with four devices."""

import contextlib
import itertools

import jax
import keras
from jax.sharding import AxisType
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec

from tests.cases import CASES
from tests.cases import make
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.references.step import train

SHAPES = [(4, 4), (4, 12), (4, 12), (8,)]
SPECS = [("x", "y"), ("x",), (None, "y"), (("x", "y"),)]


def check(name, mesh, is_set):
    def placed(arrays):
        return [
            jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))
            for x, spec in zip(arrays, SPECS)
        ]

    case, start = CASES[name], normal(SHAPES, 0)
    series, optimizer = gradient_series(SHAPES, 3), make(name)
    optimizer.build(
        [keras.Variable(x, name=f"w{i}") for i, x in enumerate(start)]
    )
    weights, state = placed(start), [v.value for v in optimizer.variables]
    step = jax.jit(optimizer.stateless_apply)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        for grads in series:
            weights, state = step(state, placed(grads), weights)
    truth = train(
        case.reference, start, series, case.rate, 0.1, **case.variants[0]
    )
    updates = [jax.device_get(x) - x0 for x, x0 in zip(weights, start)]
    assert_close(updates, truth, case.tolerance)
    for new, old in zip(weights, placed(start)):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    assert not any(x.is_fully_replicated for x in state if x.shape == (4, 12))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)
    for name, is_set in itertools.product(("Muon", "SOAP"), (True, False)):
        check(name, mesh, is_set)
    check("Adafactor", mesh, True)
