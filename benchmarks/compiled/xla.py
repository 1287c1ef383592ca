"""Compiles the step of Keras's `fit` for a card, with XLA's GPU compiler."""

from collections.abc import Callable
from typing import Any
from typing import NamedTuple

import jax
import keras
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec

from benchmarks.compiled import cards
from benchmarks.compiled import hlo
from benchmarks.compiled import models
from keras_optim._backends.jax.devices import compiling_for

# Autotuning would have to run candidates, so XLA takes its default kernels.
# LLVM's optimisation takes time, and changes neither kernels nor buffers.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_backend_optimization_level": 0}


class TrainStep(NamedTuple):
    """`function(state, batch)` returns the logs and the next state."""

    function: Callable[[Any, Any], tuple[Any, Any]]
    state: Any
    batch: models.Batch


def compile_step(make: Callable[[], TrainStep], card: str) -> Any:
    """Builds a step, and compiles it for a card that need not be present.

    Under a Keras distribution it is compiled for as many cards as that has
    devices, and each variable keeps its layout.
    """
    distribution = keras.distribution.distribution()
    mesh = distribution and distribution.device_mesh.backend_mesh
    devices = cards.devices(card, mesh.size if mesh else 1)
    with compiling_for(devices[0]):
        if mesh:
            return _on_mesh(*make(), mesh, devices)
        return _on_card(*make(), devices[0])


def keras_step(task: models.Task, optimizer: Any) -> TrainStep:
    """The step that `fit` runs."""
    model, batch = task
    model.compile(optimizer, models.loss())
    model.optimizer.build(model.trainable_variables)
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([v.value for v in group] for group in groups)
    return TrainStep(model.train_step, state, batch)


def optax_step(task: models.Task, name: str) -> TrainStep:
    """The same model and loss, in a step that is written for optax."""
    import optax

    model, batch = task
    weights = [v.value for v in model.trainable_variables]
    rule = optax.adamw(1e-3)
    if name == "optax's Muon":
        axes = [_matrix_axes(v) for v in model.trainable_variables]
        rule = optax.contrib.muon(1e-3, muon_weight_dimension_numbers=axes)

    def loss(weights: Any, others: Any, x: Any, y: Any) -> Any:
        logits, others = model.stateless_call(weights, others, x, training=True)
        return models.loss()(y, logits), others

    def step(state: Any, batch: Any) -> Any:
        weights, others, moments = state
        (value, others), gradients = jax.value_and_grad(loss, has_aux=True)(
            weights, others, *batch
        )
        updates, moments = rule.update(gradients, moments, weights)
        return value, (optax.apply_updates(weights, updates), others, moments)

    others = [v.value for v in model.non_trainable_variables]
    return TrainStep(step, (weights, others, rule.init(weights)), batch)


def _matrix_axes(weight: keras.Variable) -> Any:
    """Has optax orthogonalise the same matrices as this package's Muon."""
    from optax.contrib import MuonDimensionNumbers

    if not weight.path.endswith("kernel") or "head/" in weight.path:
        return None
    rank = len(weight.shape)
    splits_heads = rank == 3 and "attention_output" not in weight.path
    inputs = 1 if splits_heads else rank - 1
    return MuonDimensionNumbers(
        tuple(range(inputs)), tuple(range(inputs, rank))
    )


def _on_card(step: Any, state: Any, batch: Any, device: Any) -> Any:
    sharding = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(lambda x: _abstract(x, sharding), (state, batch))
    return jax.jit(step, donate_argnums=0).lower(*shapes).compile(_OPTIONS)


def _on_mesh(
    step: Any, state: Any, batch: Any, mesh: Any, devices: list[Any]
) -> Any:
    """Traces on the CPU's mesh. An exported program fits any of its size."""

    def placed(mesh: Any) -> Any:
        def like(x: Any, spec: PartitionSpec) -> Any:
            return _abstract(x, NamedSharding(mesh, spec))

        whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names[0])
        return (
            jax.tree.map(
                lambda x: like(x, getattr(x.sharding, "spec", whole)), state
            ),
            jax.tree.map(lambda x: like(x, split), batch),
        )

    # JAX does not promise that later versions can load a Pallas kernel.
    pallas = jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")
    exported = jax.export.export(
        jax.jit(step), platforms=["cuda"], disabled_checks=[pallas]
    )(*placed(mesh))
    grid = np.reshape(devices, mesh.devices.shape)
    shapes = placed(jax.sharding.Mesh(grid, mesh.axis_names))
    # As in Keras's trainer, the new state has the layouts of the old one.
    layouts = None, jax.tree.map(lambda x: x.sharding, shapes[0])
    jitted = jax.jit(exported.call, donate_argnums=0, out_shardings=layouts)
    return jitted.lower(*shapes).compile(_OPTIONS)


def _abstract(x: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def figures(step: Any, weights: int) -> dict[str, float]:
    """The launches of a compiled step, and its bytes for each weight."""
    memory, launches = step.memory_analysis(), hlo.launches(step.as_text())
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    peak = memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
    return {
        "variables": memory.argument_size_in_bytes / weights,
        "peak": peak / weights,
        "traffic": sum(x.bytes for x in launches) / weights,
        "launches": len(launches),
    }


def row_of(
    model: str, name: str, has_bfloat16: bool = True
) -> tuple[Callable[[], TrainStep], int]:
    """What makes the step of a row of the table, and its count of weights."""
    policy, make = models.OPTIMIZERS[name]
    if not has_bfloat16:
        policy = policy.replace("bfloat16", "float16")
    keras.config.set_dtype_policy(policy)
    task = models.MODELS[model]()
    if make is None:
        return lambda: optax_step(task, name), task[0].count_params()
    return lambda: keras_step(task, make()), task[0].count_params()


def measure(model: str, name: str, card: str) -> dict[str, float]:
    make, weights = row_of(model, name, cards.CARDS[card].capability >= (8, 0))
    return figures(compile_step(make, card), weights)
