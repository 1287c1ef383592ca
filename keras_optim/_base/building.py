"""From arguments and routed weights to a plan, its state and its runner."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from keras_optim._arguments import arguments
from keras_optim._arguments import groups
from keras_optim._arguments import recipes
from keras_optim._backends import BACKEND
from keras_optim._base import descriptions
from keras_optim._base import running_statistics
from keras_optim._base import validation
from keras_optim._base.routing import RoutingSetup
from keras_optim._base.routing import candidates_of
from keras_optim._base.runner import Runner
from keras_optim._compat.internals import KerasOptimizer
from keras_optim._compat.internals import precision
from keras_optim._routing.route import Route
from keras_optim._routing.weight import Weight
from keras_optim._saving.lora import Adapters
from keras_optim._saving.saver import Saver
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._state.statistics import Statistics
from keras_optim._state.tracking import Tracking
from keras_optim._step.registry import registered_for
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._types import Variable


def _scalar_dtype(weights: Sequence[Variable]) -> str:
    is_wide = any(dtype_of(weight) == "float64" for weight in weights)
    return "float64" if is_wide else "float32"


def build(
    optimizer: KerasOptimizer,
    saver: Saver,
    routing: RoutingSetup,
    weights: Sequence[Variable],
) -> tuple[Runner, list[Weight]]:
    """Routes `weights`, creates their state, and guards running statistics.

    It returns the runner, and the weights as `initial_state` is to see them.
    """
    settings, pending = saver.settings, saver.pending
    arguments.check_combination(settings)
    with precision(_scalar_dtype(weights)):
        router = routing.router(optimizer, weights)
        candidates = candidates_of(router, weights, optimizer._key_of)
        routes = routing.route(
            router, candidates, pending.routes if pending else None
        )
        described = descriptions.describe(optimizer, router, candidates, routes)
        replicas = BACKEND.replicas(routing.model)
        runner = _assemble(optimizer, saver, weights, routes, replicas)
        runner.adapters = Adapters(runner.plan, router.owners.layers)
        if runner.plan.skip_nonfinite:
            running_statistics.restart_spoiled(router.owners.layers)
            runner.just_guarded = running_statistics.guard(router.owners.layers)
    routing.release()
    descriptions.release(optimizer, settings, weights)
    optimizer._mark_built(weights)
    return runner, described


def _assemble(
    optimizer: KerasOptimizer,
    saver: Saver,
    weights: Sequence[Variable],
    routes: Sequence[Route],
    replicas: Any,
) -> Runner:
    """Checks everything, then adds the state to `optimizer`'s variables.

    From here on, the options in `settings` are fixed.
    """
    settings, old_stores = saver.settings, saver.old_stores
    dtype = _scalar_dtype(weights)
    by_name = recipes.recipes_for(type(optimizer), settings, routes, dtype)
    parameters = [
        Parameter(i, weight, route, by_name[route.recipe])
        for i, (weight, route) in enumerate(zip(weights, routes))
    ]
    names = [field.name for field in dataclasses.fields(Plan)[3:]]
    options = {name: getattr(optimizer, name) for name in names}
    plan = Plan(parameters, saver.counters, settings.clip(), **options)
    plan.placement = BACKEND.placement(plan, replicas)
    kernels = BACKEND.kernels(
        plan, optimizer.fast_path, replicas, registered_for
    )
    validation.check_plan(plan)

    # Nothing raises from here on, so a failed build leaves no variables.
    hypers = settings.materialize(optimizer, dtype, old_stores.last(plan))
    with BACKEND.creating_constants():
        with keras.name_scope(optimizer.name, caller=optimizer):
            plan.allocate(optimizer.add_variable, old_stores.creating)
            plan.statistics = Statistics.allocate(len(weights), dtype)
            plan.tracking = Tracking.allocate(len(plan.watched), dtype)
    old_stores.attach(plan, hypers)
    BACKEND.checkpoints.export_with(
        optimizer, lambda: [*plan.statistics, *old_stores.added]
    )
    settings.options["groups"] = groups.resolved(optimizer.groups, weights)
    settings.is_built = True
    return Runner(kernels, settings, replicas)


def rebuild(
    optimizer: KerasOptimizer,
    saver: Saver,
    old: Runner,
    routes: Sequence[Route],
) -> Runner:
    """Replaces the state of a built optimizer by fresh state for `routes`."""
    counters, weights = (
        old.plan.counters,
        [p.weight for p in old.plan.parameters],
    )
    with precision(old.plan.dtype):
        with BACKEND.beside(counters.iterations):
            new = _assemble(optimizer, saver, weights, routes, old.replicas)
    optimizer._disown(old.plan.state())
    for ours, earlier in zip(new.plan.parameters, old.plan.parameters):
        ours.was_trainable = earlier.was_trainable
    new.just_guarded = old.just_guarded
    return new


def move_to(optimizer: KerasOptimizer, runner: Runner, model: Any) -> None:
    """Hands the state to another model whose weights have the same shapes.

    Keras allows that on JAX, where state goes by position. If the shapes
    differ, nothing happens here, and the step raises.
    """
    weights, parameters = model.trainable_variables, runner.plan.parameters
    if None not in optimizer._positions_of(weights):
        return
    theirs = set(map(id, model.variables))
    if len(weights) != len(parameters) or not all(
        p.weight is weight
        or (p.shape, p.dtype) == (shape_of(weight), dtype_of(weight))
        and id(p.weight) not in theirs
        for p, weight in zip(parameters, weights)
    ):
        return
    for parameter, weight in zip(parameters, weights):
        parameter.weight, parameter.was_trainable = weight, True
    optimizer._mark_built(weights)
    runner.invalidate()
