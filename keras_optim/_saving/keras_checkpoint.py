"""State that one of Keras's own optimizers saved, which goes by position."""

from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_optim._arguments.settings import Schedule
from keras_optim._contracts.rule import RULES
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import Options
from keras_optim._saving import runs
from keras_optim._saving.checkpoint import MANIFEST
from keras_optim._saving.checkpoint import Arrays
from keras_optim._saving.checkpoint import Checkpoint
from keras_optim._saving.checkpoint import Saved
from keras_optim._saving.runs import Setup
from keras_optim._state import keys
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._types import Scalar
from keras_optim._types import Shape


class KerasCheckpoint(Checkpoint):
    """Lets a run that began with Keras's class go on with ours.

    An unbuilt optimizer saves such arrays again as they are, with a manifest.

    Args:
        arrays: The saved values, with their positions as keys.
        rule: The name of the optimizer's rule.
    """

    def __init__(self, arrays: Arrays, rule: str) -> None:
        rest = [arrays[str(i)] for i in range(len(arrays)) if str(i) in arrays]
        rest = rest[4:] if is_of_wrapper(rest) else rest
        counts = {"iterations": rest.pop(0)} if rest else {}
        super().__init__(counts | arrays, None, {}, None)
        self._calls = int(np.ravel(counts.get("iterations", 0))[0])
        if rest and rest[0].shape == ():
            self.assigned["learning_rate"] = float(rest[0])
        self.arrays.pop(MANIFEST, None)
        self._rest, self._rule = rest, rule
        self._clock_names = RULES[rule].keras_clock
        self.is_announced = True

    def adapt(self, ours: Setup, rules: Sequence[str], is_built: bool) -> None:
        self._ours = ours
        if is_built:
            return
        rate, self.assigned = self.assigned.get("learning_rate"), {}
        is_same = rate is not None and ours.rate is not None
        is_same = is_same and np.float32(ours.rate) == np.float32(rate)
        theirs = runs.describe([] if rate is None else rate)
        self._compare(ours, theirs, [*ours.schedules], is_same)
        if ours.schedules:
            self.notes.append("To resume, build the optimizer before loading.")

    def fits(self, plan: Plan) -> bool:
        """Whether the arrays are those of all of the plan's weights."""
        saved = self._by_weight(plan)
        return saved is not None and len(saved) == len(plan.parameters)

    def _found(self, plan: Plan) -> list[Saved]:
        if (saved := self._by_weight(plan)) is None:
            self.arrays, self.assigned, self.keeps_place = {}, {}, False
            self.notes = [
                "The file holds the state of another optimizer, or of one with "
                "other arguments or weights. Only the model is loaded: the "
                "optimizer's state and step count start fresh."
            ]
            return []
        if self.is_announced and any(saved.values()):
            self.notes.append(
                "The file does not name its optimizer. Its state has the "
                f"layout of Keras's {self._rule!r}, and is taken for that."
            )
        if self.is_announced:
            self._note_rate(self._ours)
        others = [p for p in plan.parameters if p.index not in saved]
        self._note_fresh(dict.fromkeys(others, "it had another shape"))
        updates = self._calls // (plan.gradient_accumulation_steps or 1)
        flag = np.asarray(int(updates > 0))
        flags = {keys.HAS_AVERAGE: flag, keys.HAS_STARTED: flag}
        self.arrays |= {
            f"{i}.{keys.ACCUMULATOR}": own[keys.ACCUMULATOR]
            for i, own in saved.items()
            if keys.ACCUMULATOR in own
        }
        clock = dict(zip(self._clock_names[::-1], self._rest[::-1]))
        return [
            Saved(
                p,
                _as_ours(p, saved[p.index]) | flags,
                _clock_after(plan, p, updates)
                | ({} if p.is_overwritten else clock),
            )
            for p in plan.parameters
            if p.index in saved
        ]

    def _by_weight(self, plan: Plan) -> dict[int, Arrays] | None:
        """The arrays of each weight that fits, or None for another class's."""
        if (places := _places(plan, self._rule)) is None:
            return None
        rest = self._rest[: len(self._rest) - len(self._clock_names)]
        if len(rest) == len(places) + 1 and rest[0].shape == ():
            rest = rest[1:]
        shapes = [_shape(p, key) or () for p, key in places]
        if list(map(len, shapes)) != [x.ndim for x in rest]:
            return None
        saved: dict[int, Arrays] = {p.index: {} for p in plan.parameters}
        for (parameter, key), array in zip(places, rest):
            format_ = parameter.formats.get(key)
            if format_ and format_.slot.kind == "squared" and (array < 0).any():
                return None
            saved[parameter.index][key] = array.astype(parameter.compute_dtype)
        for (parameter, _), shape, array in zip(places, shapes, rest):
            if shape != array.shape:
                saved.pop(parameter.index, None)
        return saved or None


def listed(tree: Mapping[str, Any], plan: Plan, rule: str) -> list[Any] | None:
    """The variables of Keras's class in its order, from a state tree of it.

    None if `tree`, which has values by path, is not of that class.
    """
    counter, skips, _ = (variable.path for variable in plan.counters)
    if skips in tree or (places := _places(plan, rule)) is None:
        return None
    # Keras has named its classes in several ways: "rmsprop" and "rm_sprop".
    alike = {path.replace("_", "").lower(): path for path in tree}
    if counter not in tree:
        counter = alike.get(counter.replace("_", "").lower(), counter)
    scope = counter.removesuffix("iteration")
    paths = [counter]
    paths += [f"{scope}learning_rate"] * (f"{scope}learning_rate" in tree)
    names = {
        keys.ACCUMULATOR: "gradient_accumulator",
        **RULES[rule].keras_names,
    }
    for parameter, key in places:
        prefix = parameter.route.path.replace("/", "_")
        paths.append(f"{scope}{prefix}_{names.get(key, key)}")
    if not all(path in tree for path in paths):
        return None
    # Keras's scalars for a clock have no names to find them by, so they are
    # worked out from the count.
    updates = int(tree[counter]) // (plan.gradient_accumulation_steps or 1)
    ruled = next(p for p in plan.parameters if not p.is_overwritten)
    clock = _clock_after(plan, ruled, updates)
    scalars = [clock[name] for name in RULES[rule].keras_clock]
    return [*(tree[path] for path in paths), *scalars]


def _places(plan: Plan, rule: str) -> list[tuple[Parameter, str]] | None:
    """The weight and the key of each array that Keras's class saves."""
    ruled = [p for p in plan.parameters if not p.is_overwritten]
    if {p.route.rule for p in ruled} != {rule}:
        return None
    if (order := ruled[0].rule.keras_order) is None:
        return None
    return [
        (parameter, key)
        for together in ((keys.AVERAGE,), (keys.ACCUMULATOR,), *order)
        for parameter in plan.parameters
        for key in together
        if _has(parameter, key, plan)
    ]


def is_of_wrapper(arrays: Sequence[np.ndarray]) -> bool:
    """Whether the arrays start as `LossScaleOptimizer`'s, whose rate is 0."""
    kinds = ["float" in x.dtype.name for x in arrays[:4] if x.shape == ()]
    return kinds == [False, True, False, True] and bool(arrays[1] == 0)


def _as_ours(parameter: Parameter, arrays: Arrays) -> Arrays:
    shared = {
        k: x for k, x in arrays.items() if k in (keys.AVERAGE, keys.ACCUMULATOR)
    }
    return (
        arrays
        if parameter.is_overwritten
        else parameter.rule.from_keras(arrays) | shared
    )


def _has(parameter: Parameter, key: str, plan: Plan) -> bool:
    if key == keys.ACCUMULATOR:
        return plan.accumulates
    if key == keys.AVERAGE:
        return plan.use_ema and not parameter.is_overwritten
    return _shape(parameter, key) is not None


def _shape(parameter: Parameter, key: str) -> Shape | None:
    if key in (keys.AVERAGE, keys.ACCUMULATOR):
        return parameter.shape
    return parameter.rule.keras_shape(key, parameter.view)


def _clock_after(plan: Plan, parameter: Parameter, updates: int) -> Arrays:
    """What the rule knows of its clock after that many updates."""
    calls = updates * (plan.gradient_accumulation_steps or 1)
    hyper = _Arguments(parameter.recipe.options, calls)
    clock = parameter.rule.clock_after(updates, hyper)
    return {name: np.asarray(value) for name, value in clock.items()}


class _Arguments(Hypers):
    """A rule's arguments as numbers, with schedules at the step `calls`."""

    def __init__(self, options: Options, calls: int) -> None:
        self._options, self._calls = options, calls

    def __getattr__(self, name: str) -> Scalar:
        value = getattr(self._options, name)
        if isinstance(value, Schedule):
            return float(value(ops.convert_to_tensor(self._calls)))
        return float(value()) if callable(value) else value
