"""Optimizer state in Keras's weight files: found by key, checked, then loaded.

`docs/reference.md` describes the keys.
"""

import json
import warnings
from collections.abc import Sequence
from typing import Any
from typing import NamedTuple

import numpy as np

from keras_optim._backends import BACKEND
from keras_optim._contracts.rule import family_of
from keras_optim._routing import matching
from keras_optim._routing.roles import Named
from keras_optim._routing.route import OVERWRITE
from keras_optim._routing.route import Route
from keras_optim._saving import saved_routes
from keras_optim._saving.runs import Run
from keras_optim._saving.saved_routes import SavedRoutes
from keras_optim._state import keys
from keras_optim._state.keys import SCALE
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Counters
from keras_optim._state.plan import Plan
from keras_optim._step import accumulate
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable

Arrays = dict[str, np.ndarray]
MANIFEST = "manifest"


class Conflict(ValueError):
    """The file is of another model, or of another rule."""


class Saved(NamedTuple):
    """What a file holds for one weight: arrays by key, its clock by name."""

    parameter: Parameter
    arrays: Arrays
    clock: Arrays

    def without_slots(self) -> "Saved":
        kept = (
            keys.REMAINDER,
            keys.AVERAGE,
            keys.HAS_AVERAGE,
            *accumulate.KEYS,
        )
        arrays = {key: x for key, x in self.arrays.items() if key in kept}
        return Saved(self.parameter, arrays, {})


def arrays_of(plan: Plan) -> Arrays:
    variables = _clocks(plan)
    for p in plan.parameters:
        variables |= {f"{p.index}.{key}": v for key, v in p.state.items()}
        for name, v in p.recipe.clock.items() if p.recipe.is_split else ():
            variables[f"{p.index}.clock.{name}"] = v
    return {key: BACKEND.to_host(v) for key, v in variables.items()}


class Checkpoint:
    """Saved state, which may have to wait until the optimizer is built.

    Attributes:
        arrays: By key.
        routes: Those of the weights that `arrays` belong to.
        assigned: The hyperparameters to take over.
        run: None in format 1.
        is_same_run: False once it is known to be of a run at another rate.
        notes: What the user has yet to be told.
    """

    def __init__(
        self,
        arrays: Arrays,
        routes: SavedRoutes | None,
        assigned: dict[str, Any],
        run: Run | None,
    ) -> None:
        self.arrays, self.routes, self.assigned = arrays, routes, assigned
        self.run, self.is_same_run = run, True
        self.notes: list[str] = []

    @classmethod
    def parse(cls, arrays: Arrays) -> "Checkpoint":
        manifest = json.loads(arrays.pop(MANIFEST).tobytes())
        saved_routes.check_version(manifest["version"])
        routing, run = manifest["routing"], manifest.get("run")
        routes = SavedRoutes.from_config(routing) if routing else None
        return cls(arrays, routes, manifest["assigned"], run and Run(**run))

    def write(self, store: Any, counters: Counters) -> None:
        manifest = {
            "version": saved_routes.FORMAT_VERSION,
            "routing": self.routes.to_config() if self.routes else None,
            "assigned": self.assigned,
            "run": self.run and self.run._asdict(),
        }
        store[MANIFEST] = np.frombuffer(json.dumps(manifest).encode(), "uint8")
        counts = {k: to_numpy(v) for k, v in counters._asdict().items()}
        for key, array in (self.arrays | counts).items():
            store[key] = array

    def adapt(self, ours: Run, rules: Sequence[str], is_built: bool) -> None:
        """Drops what an optimizer of the run `ours` must not take over."""
        theirs, routes = self.run, self.routes.routes if self.routes else []
        families = {*map(family_of, rules), OVERWRITE}
        foreign = [r.rule for r in routes if family_of(r.rule) not in families]
        if theirs and family_of(theirs.rule) != family_of(ours.rule):
            foreign.insert(0, theirs.rule)
        # On a built optimizer, `pair` raises for a route of another rule.
        if foreign and not (is_built and routes):
            self.discard(f"The file holds state of the rule {foreign[0]!r}.")
        elif theirs is None:
            self._note_rate(ours)
        elif not ours.resumes(theirs):
            self._keep_compiled_rate(ours, str(theirs), theirs.schedules)

    def discard(self, why: str) -> None:
        self.arrays, self.routes, self.assigned = {}, None, {}
        self.run, self.is_same_run = None, False
        self.notes = [
            f"{why} Only the model is loaded: the optimizer's state and step "
            "count start fresh."
        ]

    def pair(self, plan: Plan) -> list[Saved]:
        """Each weight's saved state. Raises on a conflict, changing nothing."""
        return self._usable(plan, self._found(plan))

    def counters(self, micro_batches: int) -> dict[str, Any]:
        """Their values. Without its sums, an update has to start over."""
        found = {
            key: np.asarray(self.arrays.get(key, 0)).item()
            for key in Counters._fields
        }
        if not self._keeps_sums(micro_batches):
            found["iterations"] -= found["iterations"] % micro_batches
        return found

    def announce(self) -> None:
        notes, self.notes = self.notes, []
        if notes:
            warnings.warn(" ".join(notes), stacklevel=2)

    def _note_rate(self, ours: Run) -> None:
        rate = self.assigned.get("learning_rate")
        if ours.rate is not None and rate is not None:
            if np.float32(rate) != np.float32(ours.rate):
                self.notes.append(
                    f"The file sets the learning rate to {rate:g}, in place of "
                    f"{ours.rate:g}. To fine-tune, assign it after loading."
                )

    def _keep_compiled_rate(
        self, ours: Run, theirs: str, their_schedules: dict[str, Any]
    ) -> None:
        why = f"The file is of a run with {theirs}. This one keeps {ours}."
        if any(their_schedules.get(k) != x for k, x in ours.schedules.items()):
            self.discard(why)
            return
        self.assigned, self.is_same_run = {}, False
        self.notes.append(
            f"{why} The step count is taken over, and so is the state, unless "
            "it depends on the rate, as SGD's momentum does. Hyperparameters "
            "are not."
        )

    def _found(self, plan: Plan) -> list[Saved]:
        if self.routes is None:
            return []
        current = [Named(p.route.path, p.shape) for p in plan.parameters]
        pairs = matching.best_effort(
            current, self.routes.named, self.routes.frozen
        )
        if current and not pairs:
            self.notes.append(
                "None of the saved optimizer state belongs to the weights that "
                "are trained now, so all of theirs starts fresh."
            )
        by_index: dict[str, Arrays] = {}
        for key, array in self.arrays.items():
            index, _, name = key.partition(".")
            by_index.setdefault(index, {})[name] = array
        result, changed = [], []
        for i, j in pairs.items():
            parameter, route = plan.parameters[i], self.routes.routes[j]
            arrays = by_index.get(str(j), {})
            _check_fits(parameter, route)
            clock = self._clock_of(parameter, route, arrays)
            saved = Saved(parameter, arrays, clock)
            if why := _change_of_meaning(saved, route):
                changed.append(f"'{parameter.route.path}' ({why})")
                saved = saved.without_slots()
            result.append(saved)
        if changed:
            self.notes.append(
                f"The saved state of {len(changed)} weights would mean "
                "something else here, and starts fresh: "
                f"{', '.join(changed[:3])}{', ...' * (len(changed) > 3)}."
            )
        return result

    def _usable(self, plan: Plan, found: list[Saved]) -> list[Saved]:
        """Drops state that holds another rate, and another count's sums."""
        if not self.is_same_run:
            found = [
                x.without_slots() if x.parameter.rule.holds_rate else x
                for x in found
            ]
        count = plan.gradient_accumulation_steps or 1
        if self._keeps_sums(count):
            return found
        if any(np.any(x.arrays.get(keys.ACCUMULATOR, 0)) for x in found):
            self.notes.append(
                "The file's pending micro-batches are dropped: it has another "
                "`gradient_accumulation_steps`."
            )
        return [
            saved._replace(
                arrays={
                    key: x
                    for key, x in saved.arrays.items()
                    if key not in accumulate.KEYS
                }
            )
            for saved in found
        ]

    def _keeps_sums(self, micro_batches: int) -> bool:
        if self.run is not None:
            return self.run.micro_batches == micro_batches
        # Format 1 does not record `gradient_accumulation_steps`. Its sums are
        # kept if they are non-zero exactly when an update is under way.
        sums = [
            x for k, x in self.arrays.items() if k.endswith(keys.ACCUMULATOR)
        ]
        is_midway = self.arrays.get("iterations", 0) % micro_batches > 0
        return bool(is_midway == any(x.any() for x in sums))

    def _clock_of(
        self, parameter: Parameter, route: Route, arrays: Arrays
    ) -> Arrays:
        """The clock that went with the weight, whether shared or its own."""
        slots = {format_.key for format_ in parameter.formats.values()}
        clock = {}
        for name in parameter.rule.clock:
            own = parameter.clock.get(name, name)
            places = [
                None if own in slots else arrays.get(own),
                arrays.get(f"clock.{name}"),
                self.arrays.get(f"clock.{route.recipe}.{name}"),
                self.arrays.get(f"clock.{family_of(route.rule)}.{name}"),
            ]
            if found := [x for x in places if x is not None]:
                clock[name] = found[0]
        return clock


def _clocks(plan: Plan) -> dict[str, Variable]:
    """Keyed by family, or by recipe where that is taken or has options."""
    result: dict[str, Variable] = {}
    for name, recipe in sorted(plan.recipes.items()):
        for key, variable in () if recipe.is_split else recipe.clock.items():
            path = f"clock.{family_of(name)}.{key}"
            result[f"clock.{name}.{key}" if path in result else path] = variable
    return result


def _check_fits(parameter: Parameter, saved: Route) -> None:
    route = parameter.route
    if saved.view.shape != parameter.shape:
        what, pair = (
            "shape",
            f"{saved.view.shape} in the file and {parameter.shape}",
        )
    elif parameter.size and family_of(saved.rule) != family_of(route.rule):
        what, pair = "rule", f"{saved.rule!r} in the file and {route.rule!r}"
    else:
        return
    raise Conflict(
        f"The saved optimizer state does not fit '{route.path}': its {what} is "
        f"{pair} here. To load the model alone, pass `compile=False` to "
        "`load_model`, or call `load_weights` before `compile`."
    )


def _change_of_meaning(saved: Saved, route: Route) -> str | None:
    """Why the file's slots cannot serve the weight's rule, if they cannot."""
    parameter, arrays, clock = saved
    rule, formats = parameter.rule, parameter.formats.values()
    ours = {format_.key for format_ in formats}
    theirs = {
        key
        for key in arrays.keys() - saved.without_slots().arrays.keys()
        if not (key.endswith(SCALE) or key.startswith("clock."))
        if key in ours or key not in (*rule.clock, keys.HAS_STARTED)
    }
    if odd := sorted((ours ^ theirs) - set(rule.optional_slots)):
        return f"only one of them has `{odd[0]}`"
    if missing := sorted(rule.clock.keys() - clock.keys()):
        return f"the file lacks `{missing[0]}`"
    for format_ in (f for f in formats if f.key in arrays):
        key, shape = format_.key, format_.slot.shape
        if arrays[key].dtype == "uint8" and key + SCALE not in arrays:
            return f"the file lacks `{key}{SCALE}`"
        if arrays[key].shape != (parameter.shape if shape is None else shape):
            return f"`{key}` has another shape"
        if shape is not None and route.view != parameter.view:
            return "its matrices have other axes"
    return None
