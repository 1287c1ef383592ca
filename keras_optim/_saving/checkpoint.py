"""Optimizer state in Keras's weight files: found by key, checked, then loaded.

`docs/reference.md` describes the keys.
"""

import json
import warnings
from typing import Any
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._contracts.rule import family_of
from keras_optim._routing import matching
from keras_optim._routing.roles import Named
from keras_optim._routing.route import Route
from keras_optim._saving import saved_routes
from keras_optim._saving.saved_routes import SavedRoutes
from keras_optim._state.formats import Format
from keras_optim._state.keys import SCALE
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Counters
from keras_optim._state.plan import Plan
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable

Arrays = dict[str, np.ndarray]
MANIFEST = "manifest"


class Saved(NamedTuple):
    """What a file holds for one weight: arrays by key, its clock by name."""

    parameter: Parameter
    arrays: Arrays
    clock: Arrays


def arrays_of(plan: Plan) -> Arrays:
    variables = _clocks(plan)
    for p in plan.parameters:
        variables |= {f"{p.index}.{key}": v for key, v in p.state.items()}
    return {key: to_numpy(variable) for key, variable in variables.items()}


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

    def write(self, store: Any, counters: Counters) -> None:
        manifest = {
            "version": saved_routes.FORMAT_VERSION,
            "routing": self.routes.to_config() if self.routes else None,
            "assigned": self.assigned,
        }
        store[MANIFEST] = np.frombuffer(json.dumps(manifest).encode(), "uint8")
        counts = {k: to_numpy(v) for k, v in counters._asdict().items()}
        for key, array in (self.arrays | counts).items():
            store[key] = array

    def pair(self, plan: Plan) -> list[Saved]:
        """Each weight's saved state. Raises on a conflict, changing nothing."""
        if self.routes is None:
            return []
        current = [Named(p.route.path, p.shape) for p in plan.parameters]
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
            parameter, route = plan.parameters[i], self.routes.routes[j]
            arrays = by_index.get(str(j), {})
            _check_fits(parameter, route, arrays)
            clock = self._clock_of(parameter, route, arrays)
            result.append(Saved(parameter, arrays, clock))
        return result

    def restore_counters(self, counters: Counters) -> None:
        for key, variable in counters._asdict().items():
            if key in self.arrays:
                BACKEND.assign(variable, self.arrays[key])

    def _clock_of(
        self, parameter: Parameter, route: Route, arrays: Arrays
    ) -> Arrays:
        """The clock that went with the weight, whether shared or its own."""
        slots = {format_.key for format_ in parameter.formats.values()}
        clock = {}
        for name in parameter.rule.clock:
            own = parameter.clock.get(name, name)
            found = [
                None if own in slots else arrays.get(own),
                self.arrays.get(f"clock.{route.recipe}.{name}"),
                self.arrays.get(f"clock.{family_of(route.rule)}.{name}"),
            ]
            if (
                value := next((x for x in found if x is not None), None)
            ) is not None:
                clock[name] = value
        return clock


def restore(plan: Plan, paired: list[Saved]) -> None:
    """Sets all of the plan's state: what is not saved starts fresh."""
    values: dict[int, Any] = {}
    for parameter, saved, clock in paired:
        arrays = dict(saved)
        for format_ in parameter.formats.values():
            if format_.key in arrays:
                arrays |= _converted(format_, arrays, parameter.working)
        for name, value in clock.items():
            if name in parameter.clock:
                arrays[parameter.clock[name]] = value
            else:
                values.setdefault(id(parameter.recipe.clock[name]), value)
        state = parameter.state.items()
        values |= {id(v): arrays[key] for key, v in state if key in arrays}
    for variable, fill in plan.starts:
        if id(variable) in values:
            BACKEND.assign(variable, values[id(variable)])
        else:
            BACKEND.assign(variable, fill(shape_of(variable), variable.dtype))


def _clocks(plan: Plan) -> dict[str, Variable]:
    """Keyed by family, or by recipe where that is taken or has options."""
    result: dict[str, Variable] = {}
    for name, recipe in sorted(plan.recipes.items()):
        for key, variable in recipe.clock.items():
            path = f"clock.{family_of(name)}.{key}"
            result[f"clock.{name}.{key}" if path in result else path] = variable
    return result


def _check_fits(parameter: Parameter, saved: Route, arrays: Arrays) -> None:
    route = parameter.route
    shapes = {
        f.key: parameter.shape if f.slot.shape is None else f.slot.shape
        for f in parameter.formats.values()
    }
    comparisons = [
        ("shape", saved.view.shape, parameter.shape),
        ("rule", family_of(saved.rule), family_of(route.rule)),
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


def _converted(ours: Format, arrays: Arrays, working: str) -> dict[str, Any]:
    """A slot that was saved with another `state_dtype`, in ours."""
    stored, scale = arrays[ours.key], arrays.get(ours.key + SCALE)
    scales: Any = None if scale is None else "row" if scale.shape else "tensor"
    theirs = Format(ours.key, ours.slot, dtype_of(stored), scales)
    if theirs == ours:
        return {}
    tensors = {
        key: ops.convert_to_tensor(arrays[key], dtype_of(arrays[key]))
        for key in theirs.keys
    }
    return ours.encode(
        theirs.decode(tensors, working), ops.zeros((), "int32"), 0
    )
