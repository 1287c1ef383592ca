"""Lets the step run on a mesh with explicit axes, as `jax.make_mesh` gives."""

from collections.abc import Callable

import jax
from jax.sharding import AxisType
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec

from keras_optim._step.call import Call
from keras_optim._step.step import Step
from keras_optim._types import Tensor

Pure = Callable[[list[Tensor], Call], dict[int, Tensor]]
"""Takes the values of a step's variables, and returns new ones by index."""


def with_auto_axes(pure: Pure, step: Step) -> Pure:
    """Leaves the sharding inside the step to XLA.

    On explicit axes, JAX wants a sharding for each product and reshape, and a
    rule that is written in `keras.ops` cannot name one.
    """

    def run(values: list[Tensor], call: Call) -> dict[int, Tensor]:
        leaves = jax.tree.leaves((values, call.gradients))
        meshes = (jax.typeof(x).sharding.mesh for x in leaves)
        mesh = next(
            (x for x in meshes if AxisType.Explicit in x.axis_types), None
        )
        if mesh is None:
            return pure(values, call)
        specs = _specs(step, values)
        shardings = {i: NamedSharding(mesh, x) for i, x in enumerate(specs)}
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(
                lambda values, call: (
                    dict(enumerate(values)) | pure(values, call)
                ),
                out_sharding=shardings,
            )(values, call)

    return run


def _specs(step: Step, values: list[Tensor]) -> list[PartitionSpec]:
    """Each variable keeps its layout. New state takes that of its weight."""
    specs = {
        id(v): jax.typeof(x).sharding.spec
        for v, x in zip(step.variables, values)
    }
    for parameter in step.bound.unfrozen:
        for v in parameter.state.values():
            if v.shape == parameter.weight.shape and not any(specs[id(v)]):
                specs[id(v)] = specs[id(parameter.weight)]
    return [specs[id(v)] for v in step.variables]
