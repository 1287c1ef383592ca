"""On JAX, each tensor of state is sharded over the replicas on one axis."""

from typing import Any

import keras
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec

from keras_optim._compat import internals
from keras_optim._state.parameter import Parameter
from keras_optim._state.placement import Placement
from keras_optim._tensors import shape_of
from keras_optim._types import Shape
from keras_optim._types import Variable


class ShardedPlacement(Placement):
    """Shards the first free axis that the number of replicas divides.

    JAX makes only equal shards, so a tensor without such an axis stays whole.
    """

    def __init__(self) -> None:
        distribution = keras.distribution.distribution()
        self.mesh, self.axis = (
            distribution.device_mesh,
            distribution.batch_dim_name,
        )
        self.count = self.mesh.backend_mesh.shape[self.axis]
        self.shardings: dict[int, Any] = {}

    def layout(self, parameter: Parameter, shape: Shape, dtype: str) -> Any:
        inherited = internals.axes_of(super().layout(parameter, shape, dtype))
        axes = [*inherited, *[None] * (len(shape) - len(inherited))]
        free = [
            i
            for i, n in enumerate(shape)
            if axes[i] is None and n % self.count == 0
        ]
        if free and self.axis not in axes:
            axes[free[0]] = self.axis
        return keras.distribution.TensorLayout(axes, self.mesh)

    def place(self, parameter: Parameter, variable: Variable) -> None:
        layout = self.layout(parameter, shape_of(variable), variable.dtype)
        self.shardings[id(variable)] = layout.backend_layout
        own = internals.axes_of(
            internals.layout_like(parameter.weight, parameter.shape)
        )
        self.shardings[id(parameter.weight)] = NamedSharding(
            self.mesh.backend_mesh, PartitionSpec(*own)
        )
