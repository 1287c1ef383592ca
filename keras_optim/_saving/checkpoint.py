"""Optimizer state in Keras's weight files: found by key, checked, then loaded.

`docs/reference.md` describes the keys.
"""

import json
import warnings
from collections.abc import Container
from collections.abc import Sequence
from typing import Any
from typing import NamedTuple

import numpy as np

from keras_optim._backends import BACKEND
from keras_optim._contracts.rule import family_of
from keras_optim._migrations.version import FORMAT_VERSION
from keras_optim._routing import matching
from keras_optim._routing.roles import Named
from keras_optim._routing.route import OVERWRITE
from keras_optim._routing.route import Route
from keras_optim._saving import runs
from keras_optim._saving.runs import RATE
from keras_optim._saving.runs import Run
from keras_optim._saving.runs import Setup
from keras_optim._saving.saved_routes import SavedRoutes
from keras_optim._state import keys
from keras_optim._state.formats import CODES
from keras_optim._state.keys import SCALE
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Counters
from keras_optim._state.plan import Plan
from keras_optim._step import accumulate
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable

Arrays = dict[str, np.ndarray]
MANIFEST = "manifest"
# A saved rate below this share of the constructed one is named in a warning.
_SPENT = 0.01


class Saved(NamedTuple):
    """What a file holds for one weight: arrays by key, its clock by name."""

    parameter: Parameter
    arrays: Arrays
    clock: Arrays

    def without_slots(self) -> "Saved":
        kept = (
            keys.REMAINDER,
            keys.NO_REMAINDER,
            keys.AVERAGE,
            keys.HAS_AVERAGE,
            keys.SAMPLES,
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
    arrays = {key: BACKEND.to_host(v) for key, v in variables.items()}
    if plan.watched:
        samples = BACKEND.to_host(plan.tracking.weight_samples)
        for row, p in enumerate(plan.watched):
            arrays[f"{p.index}.{keys.SAMPLES}"] = samples[:, row]
    return arrays


class Checkpoint:
    """Saved state, which may have to wait until the optimizer is built.

    Attributes:
        arrays: The saved values, by their keys in the file.
        routes: The routes of the weights that `arrays` belong to.
        assigned: The hyperparameters to take over.
        run: None if the file does not record its run.
        keeps_place: Whether schedules go on from the saved step.
        is_same_rate: Whether the next step has the rate of the saved run.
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
        self.run, self.keeps_place, self.is_same_rate = run, True, True
        self.notes: list[str] = []
        self._has_noted_rules = False

    @classmethod
    def parse(cls, arrays: Arrays, manifest: dict[str, Any]) -> "Checkpoint":
        """`manifest` is in today's format."""
        routing, run = manifest["routing"], manifest["run"]
        routes = SavedRoutes.from_config(routing) if routing else None
        return cls(arrays, routes, manifest["assigned"], run and Run(**run))

    def write(self, store: Any, counters: Counters) -> None:
        manifest = {
            "version": FORMAT_VERSION,
            "routing": self.routes.to_config() if self.routes else None,
            "assigned": self.assigned,
            "run": self.run and self.run._asdict(),
        }
        store[MANIFEST] = np.frombuffer(json.dumps(manifest).encode(), "uint8")
        counts = {k: to_numpy(v) for k, v in counters._asdict().items()}
        for key, array in (self.arrays | counts).items():
            store[key] = array

    def adapt(self, ours: Setup, rules: Sequence[str], is_built: bool) -> None:
        """Decides on the place in the schedule, and on the hyperparameters."""
        theirs, foreign = self.run, self._foreign_rule(ours, rules)
        if theirs is not None:
            calls = int(self.arrays.get("iterations", 0))
            self._compare(
                ours,
                runs.describe(theirs.rate or theirs.rates.get(RATE)),
                ours.other_schedules(theirs, calls),
                ours.has_rate_of(theirs),
            )
        elif foreign:
            self._compare(ours, "another optimizer", [*ours.schedules], False)
        else:
            self._note_rate(ours)
        if foreign:
            self.assigned = {
                k: x for k, x in self.assigned.items() if k == RATE
            }
        if foreign and not is_built:
            self._has_noted_rules = True
            self.notes.append(
                f"The file holds state of the rule {foreign!r}. Weights that "
                "get another rule here start fresh."
            )

    def note_if_spent(self, ours: Setup) -> None:
        """Deals with a run whose rate has fallen so far that it has ended."""
        calls = int(np.ravel(self.arrays.get("iterations", 0))[0])
        rate, initial = self.assigned.get(RATE), ours.initial_rate
        if self.keeps_place and ours.has_ended(calls):
            self.keeps_place = False
            self.notes.append(
                f"The saved run has ended: from its step {calls} on, the "
                "schedule gives a rate of 0. So the schedule starts again at "
                "its step 0."
            )
        elif rate is not None and initial and rate < _SPENT * initial:
            self.notes.append(
                f"The saved run had lowered its learning rate to {rate:g}, "
                f"which now replaces {initial:g}. To start fresh, assign "
                f"`optimizer.learning_rate = {initial:g}` and call "
                "`optimizer.reset_state()`."
            )

    def pair(self, plan: Plan, merged: Container[Parameter]) -> list[Saved]:
        """The saved state that each weight can use.

        `merged` has LoRA's factors, which the file does not hold.
        """
        found = self._found(plan)
        if any(x.parameter in merged and x.arrays for x in found):
            self.notes.append(
                "Keras has merged LoRA's adapters into their layers, so the "
                "new adapters start with fresh state."
            )
        return self._usable(
            plan, [x for x in found if x.parameter not in merged]
        )

    def counters(self, micro_batches: int) -> dict[str, Any]:
        """The counters' values. An update whose sums are lost starts over."""
        if not self.keeps_place:
            return dict.fromkeys(Counters._fields, 0)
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

    def _note_rate(self, ours: Setup) -> None:
        rate = self.assigned.get("learning_rate")
        if ours.rate is not None and rate is not None:
            if np.float32(rate) != np.float32(ours.rate):
                self.notes.append(
                    f"The file sets the learning rate to {rate:g}, in place of "
                    f"{ours.rate:g}. To fine-tune, assign it after loading."
                )

    def _foreign_rule(self, ours: Setup, rules: Sequence[str]) -> str | None:
        """A saved rule that shows the file to be of another optimizer."""
        if self.run and family_of(self.run.rule) != family_of(ours.rule):
            return self.run.rule
        families = {*map(family_of, rules), OVERWRITE}
        saved = [r.rule for r in self.routes.routes] if self.routes else []
        return next((x for x in saved if family_of(x) not in families), None)

    def _compare(
        self,
        ours: Setup,
        their_rate: str,
        other_schedules: Sequence[str],
        has_their_rate: bool,
    ) -> None:
        """Drops what does not fit our schedules and rate, and notes that.

        `has_their_rate` is ignored if our rate is a schedule.
        """
        if other_schedules:
            self.keeps_place = False
            self.is_same_rate = not any(RATE in x for x in ours.schedules)
            self.assigned = {
                k: x for k, x in self.assigned.items() if k == RATE
            }
            self.notes.append(
                f"The schedule of `{other_schedules[0]}` is not known to give "
                "the saved run's values so far. It starts at its step 0, and "
                "hyperparameters stay as they are."
            )
        if RATE not in ours.schedules and not has_their_rate:
            self.assigned, self.is_same_rate = {}, False
            self.notes.append(
                f"The file is of a run with {their_rate}. This one keeps "
                f"{ours.describe_rate()} and its other hyperparameters."
            )
        if not self.is_same_rate:
            self.notes.append(
                "State that depends on the rate, as SGD's momentum does, "
                "starts fresh."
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
        result, fresh = [], {}
        for i, j in pairs.items():
            parameter, route = plan.parameters[i], self.routes.routes[j]
            if route.view.shape != parameter.shape:
                fresh[parameter] = f"its shape was {route.view.shape}"
                continue
            arrays = by_index.get(str(j), {})
            clock = self._clock_of(parameter, route, arrays)
            saved = Saved(parameter, arrays, clock)
            if family_of(route.rule) != family_of(parameter.route.rule):
                if parameter.size and not self._has_noted_rules:
                    fresh[parameter] = f"its rule was {route.rule!r}"
                saved = saved.without_slots()
            elif why := _change_of_meaning(saved, route):
                fresh[parameter], saved = why, saved.without_slots()
            result.append(saved)
        self._note_fresh(fresh)
        return result

    def _note_fresh(self, reasons: dict[Parameter, str]) -> None:
        named = [f"'{p.route.path}' ({why})" for p, why in reasons.items()]
        if count := len(named):
            self.notes.append(
                f"The saved state of {count} weight{'s' * (count > 1)} would "
                "mean something else here, and starts fresh: "
                f"{', '.join(named[:3])}{', ...' * (count > 3)}."
            )

    def _usable(self, plan: Plan, found: list[Saved]) -> list[Saved]:
        """Drops state that depends on another rate, and sums that are stale."""
        if not self.is_same_rate:
            found = [
                x.without_slots() if _holds_rate(x.parameter) else x
                for x in found
            ]
        micro_batches = plan.gradient_accumulation_steps or 1
        if self.keeps_place and self._keeps_sums(micro_batches):
            return found
        if any(np.any(x.arrays.get(keys.ACCUMULATOR, 0)) for x in found):
            self.notes.append(
                "The file's pending micro-batches are dropped: it has another "
                "schedule or `gradient_accumulation_steps`."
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
        # The file does not record `gradient_accumulation_steps`. Its sums are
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
    """The shared clocks by key. A key names the rule's family where it can."""
    result: dict[str, Variable] = {}
    for name, recipe in sorted(plan.recipes.items()):
        for key, variable in () if recipe.is_split else recipe.clock.items():
            path = f"clock.{family_of(name)}.{key}"
            result[f"clock.{name}.{key}" if path in result else path] = variable
    return result


def _holds_rate(parameter: Parameter) -> bool:
    rule = parameter.rule
    return rule.holds_rate and bool(parameter.formats or rule.clock)


def _change_of_meaning(saved: Saved, route: Route) -> str | None:
    """Why the file's slots cannot serve the weight's rule, if they cannot."""
    parameter, arrays, clock = saved
    rule, formats = parameter.rule, parameter.formats.values()
    scales = {x.learning_rate_scale for x in (route, parameter.route)}
    if len(scales) > 1 and _holds_rate(parameter):
        return "it depends on `learning_rate_scale`"
    ours = {format_.key for format_ in formats}
    theirs = {
        key
        for key in arrays.keys() - saved.without_slots().arrays.keys()
        if not (key.endswith(SCALE) or key.startswith("clock."))
        if key in ours or key not in (*rule.clock, keys.HAS_STARTED)
    }
    if odd := sorted((ours ^ theirs) - set(rule.optional_slots)):
        return f"only one of them has `{odd[0]}`"
    if missing := sorted(rule.clock.keys() - {*clock, *rule.optional_clock}):
        return f"the file lacks `{missing[0]}`"
    for format_ in (f for f in formats if f.key in arrays):
        key, shape = format_.key, format_.slot.shape
        if arrays[key].dtype in CODES and key + SCALE not in arrays:
            return f"the file lacks `{key}{SCALE}`"
        if arrays[key].shape != (parameter.shape if shape is None else shape):
            return f"`{key}` has another shape"
        if shape and route.view.axes != parameter.view.axes:
            return "its matrices have other axes"
    return None
