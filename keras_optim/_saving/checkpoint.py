"""Optimizer state in Keras's weight files: found by key, checked, then loaded.

`docs/reference.md` describes the keys.
"""

import json
import warnings
from typing import Any

import numpy as np
from keras import ops

from keras_optim._api import arguments as settings
from keras_optim._backends.registry import FastPaths
from keras_optim._compression.dithering import Noise
from keras_optim._contracts.rule import OPTIMIZERS
from keras_optim._routing import matching
from keras_optim._routing.roles import Named
from keras_optim._routing.route import Route
from keras_optim._saving import saved_routes
from keras_optim._saving.saved_routes import SavedRoutes
from keras_optim._state import formats as storage
from keras_optim._state.plan import Parameter
from keras_optim._state.plan import Plan
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable

Arrays = dict[str, np.ndarray]
MANIFEST = "manifest"


def save(optimizer: Any, store: Any) -> None:
    engine = optimizer._engine
    plan, pending = engine.plan, engine.pending
    sources = optimizer._settings.sources()
    routes = engine.current_routes()
    if plan is None:
        routes = pending.routes if pending else None
    manifest = {
        "version": saved_routes.FORMAT_VERSION,
        "routing": routes.to_config() if routes else None,
        # As in Keras, a file brings its learning rate, and other arguments
        # are the constructor's. Only what the run itself changed wins.
        "assigned": {
            name: source.current()
            for name, source in sources.items()
            if not source.is_function
            if source.is_reassigned
            or source.is_adopted
            or name == "learning_rate"
        },
    }
    store[MANIFEST] = np.frombuffer(json.dumps(manifest).encode(), "uint8")
    variables = counters(optimizer)
    if plan is not None:
        variables |= _clocks(plan)
        for entry in plan.entries:
            variables |= {
                f"{entry.index}.{k}": v for k, v in entry.state.items()
            }
    elif pending is not None:
        for key in pending.arrays.keys() - variables.keys():
            store[key] = pending.arrays[key]
    for key, variable in variables.items():
        store[key] = to_numpy(variable)


def counters(optimizer: Any) -> dict[str, Variable]:
    return {
        "iterations": optimizer._call_counter(),
        "skipped_steps": optimizer.skipped_steps,
        "gradient_norm": optimizer._gradient_norm,
    }


class Checkpoint:
    """Saved state, which may have to wait until the optimizer is built."""

    def __init__(
        self,
        arrays: Arrays,
        routes: SavedRoutes | None,
        assigned: dict[str, Any],
    ) -> None:
        self.arrays, self.routes, self.assigned = arrays, routes, assigned

    @classmethod
    def parse(cls, arrays: Arrays) -> "Checkpoint":
        manifest = json.loads(arrays.pop(MANIFEST).tobytes())
        saved_routes.check_version(manifest["version"])
        routing = manifest["routing"]
        routes = SavedRoutes.from_config(routing) if routing else None
        return cls(arrays, routes, manifest["assigned"])

    def pair(self, plan: Plan) -> list[tuple[Parameter, Arrays]]:
        """Each entry's saved arrays. Raises on a conflict, changing nothing."""
        if self.routes is None:
            return []
        current = [Named(e.route.path, e.shape) for e in plan.entries]
        pairs = matching.best_effort(
            current, self.routes.named, self.routes.frozen
        )
        if current and not pairs:
            warnings.warn(
                "None of the saved optimizer state belongs to the weights "
                "that are trained now, so all of theirs starts fresh.",
                stacklevel=2,
            )
        by_index: dict[str, Arrays] = {}
        for key, array in self.arrays.items():
            index, _, name = key.partition(".")
            by_index.setdefault(index, {})[name] = array
        result = []
        for i, j in pairs.items():
            arrays = by_index.get(str(j), {})
            _check_fits(plan.entries[i], self.routes.routes[j], arrays)
            result.append((plan.entries[i], arrays))
        return result

    def restore_counters(self, optimizer: Any) -> None:
        for key, variable in counters(optimizer).items():
            if key in self.arrays:
                settings.assign(variable, self.arrays[key])
        for name, source in optimizer._settings.sources().items():
            value = self.assigned.get(name, source.given)
            keeps_shape = source.is_off == settings.is_off(value) or not (
                source.is_pinned_off or source.argument.switch
            )
            if name in self.assigned and keeps_shape and not source.is_function:
                goes_off = settings.is_off(value) and not source.is_off
                if goes_off and not optimizer.built:
                    optimizer._settings.held_on.add(name)
                setattr(optimizer, name, value)
                optimizer._settings.values[name].is_reassigned = True
            else:
                # `LossScaleOptimizer` has just loaded it by position.
                source.restore_variable()

    def restore_state(
        self, plan: Plan, paired: list[tuple[Parameter, Arrays]]
    ) -> None:
        """Sets all of the plan's state: what is not saved starts fresh."""
        values = {
            id(variable): self.arrays[key]
            for key, variable in _clocks(plan).items()
            if key in self.arrays
        }
        for entry, saved in paired:
            arrays = dict(saved)
            for key in entry.formats.keys() & arrays.keys():
                _convert(entry, key, arrays)
            if not entry.rule.shared_clock:
                arrays = self._clock_of(entry.route.rule) | arrays
            elif own := {k: arrays[k] for k in entry.rule.clock if k in arrays}:
                clock = plan.clocks[entry.route.rule]
                values = {id(clock[k]): x for k, x in own.items()} | values
            values |= {
                id(v): arrays[k] for k, v in entry.state.items() if k in arrays
            }
        for variable, fill in plan.starts:
            if id(variable) in values:
                settings.assign(variable, values[id(variable)])
            else:
                settings.assign(
                    variable, fill(shape_of(variable), variable.dtype)
                )

    def _clock_of(self, rule: str) -> Arrays:
        prefix = f"clock.{_family(rule)}."
        return {
            key.removeprefix(prefix): array
            for key, array in self.arrays.items()
            if key.startswith(prefix)
        }


def _clocks(plan: Plan) -> dict[str, Variable]:
    """Keyed by family, so that Adam's state serves AdamW, and the reverse."""
    result: dict[str, Variable] = {}
    for rule, clock in sorted(plan.clocks.items()):
        for key, variable in clock.items():
            name = f"clock.{_family(rule)}.{key}"
            result[f"clock.{rule}.{key}" if name in result else name] = variable
    return result


def _family(rule: str) -> str:
    return OPTIMIZERS[rule]._rule_class.family if rule in OPTIMIZERS else rule


def _check_fits(entry: Parameter, saved: Route, arrays: Arrays) -> None:
    route = entry.route
    shapes = {
        key: entry.shape if slot.shape is None else slot.shape
        for key, slot in entry.rule.slots(route.layout).items()
    }
    comparisons = [
        ("shape", saved.layout.shape, entry.shape),
        ("rule", _family(saved.rule), _family(route.rule)),
        *(
            (f"shape of `{k}`", arrays[k].shape, s)
            for k, s in shapes.items()
            if k in arrays
        ),
    ]
    for what, theirs, ours in comparisons:
        if theirs != ours:
            if what == "rule":
                theirs, ours = saved.rule, route.rule
            raise ValueError(
                f"The saved optimizer state does not fit '{route.path}': its "
                f"{what} is {theirs!r} in the file and {ours!r} here. To load "
                "the model alone, pass `compile=False` to `load_model`, or "
                "call `load_weights` before `compile`."
            )


def _convert(entry: Parameter, key: str, arrays: dict[str, Any]) -> None:
    """Brings a slot that was saved with another `state_dtype` into ours."""
    ours, scale_key = entry.formats[key], key + storage.SCALE
    stored, scale = arrays[key], arrays.get(scale_key)
    scales = None if scale is None else "row" if scale.shape else "tensor"
    if (dtype_of(stored), scales) == (ours.dtype, ours.scales):
        return
    is_squared = entry.rule.slots(entry.route.layout)[key].kind == "squared"
    theirs, paths = (
        storage.Format(dtype_of(stored), is_squared),
        FastPaths(),
    )
    x = theirs.decode(
        ops.convert_to_tensor(stored, theirs.dtype),
        None if scale is None else ops.convert_to_tensor(scale),
        entry.working,
        paths,
    )
    noise = Noise.like(x, ops.zeros((), "int32"), stream=0)
    arrays[key], arrays[scale_key] = ours.encode(x, noise, paths)
