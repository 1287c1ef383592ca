"""Saves, loads and resets the state of one optimizer."""

import contextlib
import copy
import functools
import json
import warnings
from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_optim._arguments import recipes
from keras_optim._arguments.settings import Schedule
from keras_optim._arguments.settings import Settings
from keras_optim._arguments.settings import is_off
from keras_optim._backends import BACKEND
from keras_optim._compat import internals
from keras_optim._migrations import files
from keras_optim._migrations.by_position import OldStores
from keras_optim._saving import checkpoint
from keras_optim._saving import keras_checkpoint
from keras_optim._saving import lora
from keras_optim._saving import restoring
from keras_optim._saving import runs
from keras_optim._saving.checkpoint import Checkpoint
from keras_optim._saving.keras_checkpoint import KerasCheckpoint
from keras_optim._saving.saved_routes import SavedRoutes
from keras_optim._state.plan import Counters
from keras_optim._state.plan import Plan
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable

_EXTRA = "extra."


class Saver:
    """Takes over from a file what fits, and says what does not.

    Args:
        optimizer: Only its public members are used.
        settings: The values of its arguments.
        counters: Its variables that exist before build.
        old_stores: Its converter for stores of older formats.

    Attributes:
        plan: None before build.
        fingerprint: A hash of the arguments that decided the plan's routing.
        pending: What was loaded before build, and waits for it.
    """

    def __init__(
        self,
        optimizer: Any,
        settings: Settings,
        counters: Counters,
        old_stores: OldStores,
    ) -> None:
        self.optimizer, self.settings = optimizer, settings
        self.counters, self.old_stores = counters, old_stores
        self.plan: Plan | None = None
        self.fingerprint = ""
        self.pending: Checkpoint | None = None
        self._pending_extras: list[np.ndarray] = []

    def attach(self, plan: Plan, fingerprint: str) -> None:
        """Ends `build`: loads what has waited for it."""
        self.plan, self.fingerprint = plan, fingerprint
        saved, self.pending = self.pending, None
        if saved is not None:
            self._restore(saved, is_file=True)
            self._set_counters(saved.counters(self._setup().micro_batches))
            saved.announce()

    def save(self, store: Any) -> None:
        """Writes the state, by key."""
        calls = int(to_numpy(self.counters.iterations))
        saved = Checkpoint({}, None, {}, self._setup().record(calls))
        if self.plan is not None:
            saved.arrays = checkpoint.arrays_of(self.plan)
            saved.routes = SavedRoutes.of(self.plan, self.fingerprint)
        elif self.pending and self.pending.arrays:
            saved = copy.copy(self.pending)
        saved.assigned = self._assigned()
        saved.write(store, self.counters)
        extras = self._pending_extras or map(to_numpy, self._extras())
        for i, array in enumerate(extras):
            store[f"{_EXTRA}{i}"] = array

    def read(self, store: Any) -> tuple[Checkpoint | None, list[np.ndarray]]:
        """The state in `store`, and the values of a subclass's variables."""
        arrays = {key: np.asarray(store[key]) for key in list(store.keys())}
        count = sum(key.startswith(_EXTRA) for key in arrays)
        extras = [arrays.pop(f"{_EXTRA}{i}") for i in range(count)]
        if checkpoint.MANIFEST not in arrays or "0" in arrays:
            rule = self._rule_names()[0]
            return KerasCheckpoint(arrays, rule) if arrays else None, extras
        calls = int(arrays["iterations"])
        manifest = files.manifest(
            json.loads(arrays.pop(checkpoint.MANIFEST).tobytes()),
            self.optimizer.weight_decay_mode,
            functools.partial(self._setup().sampled, calls),
        )
        return Checkpoint.parse(arrays, manifest), extras

    def load(self, saved: Checkpoint, extras: list[np.ndarray]) -> None:
        """Takes what `read` returned, or keeps it until build."""
        self._load(saved, is_file=True)
        self._pending_extras = extras if saved.arrays else []
        self.load_extras()

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes the optimizer's values, or those of Keras's class."""
        if self.plan is None:
            raise ValueError(
                "`set_weights()` needs a built optimizer. Call "
                "`optimizer.build(trainable_variables)` first."
            )
        arrays = [np.array(to_numpy(x)) for x in weights]
        variables = self.optimizer.variables
        pairs = restoring.with_either_rounding(
            self.plan, list(zip(variables, arrays))
        )
        misfit = next((x for x in pairs if shape_of(x[0]) != x[1].shape), None)
        theirs = KerasCheckpoint(
            {str(i): x for i, x in enumerate(arrays)}, self._rule_names()[0]
        )
        lacking = len(variables) - len(arrays)
        is_older = lacking in self.old_stores.lacking
        is_whole = (is_older or not lacking) and misfit is None
        if not is_whole and theirs.fits(self.plan):
            theirs.is_announced = False
            self._load(theirs, is_file=False)
        elif misfit or lacking < 0:
            where = misfit and (
                f" '{misfit[0].path}' has the shape {shape_of(misfit[0])}, and "
                f"its value {misfit[1].shape}."
            )
            raise ValueError(
                f"These {len(arrays)} values are neither those of this "
                f"optimizer's {len(variables)} variables nor those of Keras's "
                f"class with the same arguments.{where or ''}"
            )
        else:
            self._set_variables(self.plan, pairs, is_older)

    @contextlib.contextmanager
    def loading_tree(self, tree: Mapping[str, Any]) -> Iterator[None]:
        """Surrounds Keras's assignment of a state tree, with values by path."""
        assert self.plan is not None
        hypers = {
            name: hyper.variable
            for name, hyper in self.settings.hypers.items()
            if hyper.variable is not None
        }
        before = {name: np.array(to_numpy(v)) for name, v in hypers.items()}
        yield
        rule = self._rule_names()[0]
        if self.counters.skipped_steps.path in tree:
            self.old_stores.after_tree(tree, hypers, before)
        elif values := keras_checkpoint.listed(tree, self.plan, rule):
            self.set_weights(values)

    def reset(self) -> None:
        """Returns state and counters to their start."""
        self.pending, self._pending_extras = None, []
        if self.plan is not None:
            with internals.precision(self.plan.dtype):
                restoring.restore(self.plan, [], self.old_stores.remainders)
        self._set_counters(dict.fromkeys(Counters._fields, 0))
        self.settings.undo_zeroing()

    def load_extras(self) -> None:
        """Fills a subclass's variables, once it has created all of them."""
        extras, saved = self._extras(), self._pending_extras
        if not saved or (
            len(extras) < len(saved) and _may_add_extras(type(self.optimizer))
        ):
            return
        self._pending_extras = []
        if list(map(shape_of, extras)) != [x.shape for x in saved]:
            warnings.warn(
                f"The file holds {len(saved)} variables of a subclass, which "
                f"do not fit the {len(extras)} that "
                f"{type(self.optimizer).__name__} adds. Those are left as "
                "they are.",
                stacklevel=2,
            )
            return
        for variable, value in zip(extras, saved):
            BACKEND.assign(variable, value)

    def _load(self, saved: Checkpoint, is_file: bool) -> None:
        settings = self.settings
        saved.adapt(self._setup(), self._rule_names(), self.optimizer.built)
        if self.plan is None:
            self.pending = saved
        else:
            self._restore(saved, is_file)
        if is_file:
            saved.note_if_spent(self._setup())
        self._set_counters(saved.counters(self._setup().micro_batches))
        self._take_over(saved.assigned)
        if saved.run is not None and runs.RATE in saved.assigned:
            rate = saved.run.rates.get("learning_rate")
            settings.initial_rate = (
                rate if isinstance(rate, float) else settings.initial_rate
            )
        saved.announce()

    def _restore(self, saved: Checkpoint, is_file: bool) -> None:
        assert self.plan is not None
        plan = self.plan
        merged = filter(lora.is_factor, plan.parameters if is_file else ())
        paired = saved.pair(plan, set(merged))
        apart = restoring.on_other_clocks(plan, paired)
        if apart and self.settings.is_traced:
            paired = [x._replace(clock={}).without_slots() for x in paired]
            saved.notes.append(
                "The file has moments for only some of the weights, and a step "
                "with one bias correction for all has been compiled, so all "
                "start fresh. Load before the first step to keep them."
            )
        elif apart:
            optimizer = self.optimizer
            with (
                BACKEND.beside(plan.counters.iterations),
                BACKEND.creating_constants(),
                keras.name_scope(optimizer.name, caller=optimizer),
            ):
                for members in apart:
                    plan.split_clock(members, optimizer.add_variable)
        with internals.precision(plan.dtype):
            restoring.restore(plan, paired, self.old_stores.remainders)

    def _set_counters(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            BACKEND.assign(getattr(self.counters, name), value)
        if self.plan is None:
            return
        for variable in self.plan.statistics:
            BACKEND.assign(variable, np.zeros(shape_of(variable)))
        if values:
            following = min(int(values["iterations"]) + 1, 2**31 - 1)
            BACKEND.assign(self.plan.tracking.next_iteration, following)

    def _set_variables(
        self,
        plan: Plan,
        pairs: list[tuple[Variable, np.ndarray]],
        is_older: bool,
    ) -> None:
        values = {id(variable): value for variable, value in pairs}
        restoring.check_codes(plan, lambda variable: values.get(id(variable)))
        hypers = self.settings.hypers.items()
        names = {id(x.variable): k for k, x in hypers if k != "learning_rate"}
        kept = []
        for variable, value in pairs:
            if id(variable) not in names:
                BACKEND.assign(variable, value)
            elif not np.allclose(value, to_numpy(variable), atol=0):
                kept.append(f"`{names[id(variable)]}`")
        self.old_stores.remainders.take_among(plan, values)
        if is_older:
            rate = self.settings.hypers[runs.RATE]
            self.old_stores.convert_rate(rate.variable)
        if not values.keys() >= set(map(id, plan.tracking.variables)):
            self.old_stores.forget_tracking()
        self._set_counters({})
        if kept and any(x.any() for v, x in pairs if id(v) in names):
            warnings.warn(
                f"The values hold another {', '.join(kept)}. `set_weights` "
                "leaves hyperparameters as they are, but for the rate.",
                stacklevel=4,
            )

    def _setup(self) -> runs.Setup:
        """The arguments that tell a file of this run from one of another."""
        hypers = self.settings.hypers
        rate = hypers["learning_rate"]
        given = {name: hyper.given for name, hyper in hypers.items()}
        for place, group in enumerate(self.optimizer.groups):
            given |= {
                f"groups[{place}].{k}": x for k, x in group.options.items()
            }
        return runs.Setup(
            self._rule_names()[0],
            {k: x for k, x in given.items() if isinstance(x, Schedule)},
            self.optimizer.gradient_accumulation_steps or 1,
            None if rate.is_function else self.settings.initial_rate,
            None if rate.is_function else rate.current(),
            dtype_of(self.counters.iterations),
        )

    def _rule_names(self) -> list[str]:
        return recipes.rule_names(type(self.optimizer), self.settings)

    def _extras(self) -> list[Variable]:
        """The variables that a subclass has added."""
        hypers = self.settings.hypers.values()
        known = [*self.counters, *(hyper.variable for hyper in hypers)]
        if self.plan is not None:
            known += [*self.plan.state(), *self.plan.statistics]
            known += self.plan.tracking.variables
        ours = set(map(id, known))
        return [v for v in self.optimizer.variables if id(v) not in ours]

    def _assigned(self) -> dict[str, Any]:
        """What a weight file holds of the arguments.

        As in Keras, a file brings its learning rate, and other arguments are
        the constructor's. Only what the run itself changed wins.
        """
        return {
            name: self.settings.current(name)
            for name, hyper in self.settings.hypers.items()
            if not hyper.is_function
            if hyper.is_reassigned
            or hyper.is_adopted
            or name == "learning_rate"
        }

    def _take_over(self, assigned: Mapping[str, Any]) -> None:
        """Sets the arguments that a file has `assigned`, where they fit."""
        settings = self.settings
        for name, hyper in list(settings.hypers.items()):
            if name not in assigned or hyper.is_function:
                continue
            value = assigned[name]
            flips = hyper.is_off != is_off(value)
            if flips and (hyper.is_pinned_off or hyper.argument.switch):
                continue
            if flips and is_off(value) and not settings.is_built:
                settings.keeps_state_for.add(name)
            hyper.argument.__set__(self.optimizer, value)
            settings.hypers[name].is_reassigned = True


def load_extras_after_build(cls: Any, saver_of: Callable[[Any], Saver]) -> None:
    """Wraps the `build` of a user's subclass, which may add variables."""
    is_ours = cls.__module__.startswith("keras_optim.")
    if is_ours or (build := vars(cls).get("build")) is None:
        return

    @functools.wraps(build)
    def build_and_load(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = build(self, *args, **kwargs)
        with BACKEND.eagerly():
            saver_of(self).load_extras()
        return result

    cls.build = build_and_load


def _may_add_extras(cls: Any) -> bool:
    """Whether `load_extras_after_build` has wrapped the `build` of `cls`."""
    return hasattr(cls.build, "__wrapped__") and not (
        cls.build.__module__.startswith("keras_optim.")
    )
