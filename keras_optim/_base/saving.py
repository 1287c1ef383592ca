"""The part of an optimizer that saves, loads and resets its state."""

import copy
import functools
import warnings
from collections.abc import Callable
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_optim import _keras_internals as internals
from keras_optim._backends import BACKEND
from keras_optim._base import building
from keras_optim._base.configs import Configurable
from keras_optim._base.configs import Seen
from keras_optim._saving import checkpoint
from keras_optim._saving import keras_checkpoint
from keras_optim._saving import restoring
from keras_optim._saving import runs
from keras_optim._saving.checkpoint import Checkpoint
from keras_optim._saving.checkpoint import Saved
from keras_optim._saving.keras_checkpoint import KerasCheckpoint
from keras_optim._state import keys
from keras_optim._state.plan import Counters
from keras_optim._state.statistics import Statistics
from keras_optim._tensors import shape_of
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable

_EXTRA = "extra."


class Saveable(Configurable):
    """Takes over from a file what fits, and says what does not."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        is_ours = cls.__module__.startswith("keras_optim.")
        if is_ours or (build := vars(cls).get("build")) is None:
            return

        @functools.wraps(build)
        def build_and_load(self: Saveable, *args: Any, **kwargs: Any) -> Any:
            result = build(self, *args, **kwargs)
            with BACKEND.eagerly():
                self._load_extras()
            return result

        cls.build = build_and_load

    def save_own_variables(self, store: Any) -> None:
        """Writes the state, by key."""
        saved = Checkpoint({}, None, {}, self._run())
        if self._steps is not None:
            saved.arrays = checkpoint.arrays_of(self._steps.plan)
            saved.routes = self._routes()
        elif (pending := self._setup.pending) and pending.arrays:
            saved = copy.copy(pending)
        saved.assigned = self._settings.assigned()
        saved.write(store, self._counters())
        extras = self._setup.extras or map(to_numpy, self._extras())
        for i, array in enumerate(extras):
            store[f"{_EXTRA}{i}"] = array

    def load_own_variables(self, store: Any) -> None:
        """Reads the state now, or keeps it until the optimizer is built."""
        arrays = {key: np.asarray(store[key]) for key in list(store.keys())}
        count = sum(key.startswith(_EXTRA) for key in arrays)
        extras = [arrays.pop(f"{_EXTRA}{i}") for i in range(count)]
        if checkpoint.MANIFEST in arrays and "0" not in arrays:
            saved = Checkpoint.parse(arrays)
        elif arrays:
            saved = KerasCheckpoint(arrays, self._rule_name)
        else:
            return
        with BACKEND.eagerly():
            self._load(saved)
            self._setup.extras = extras if saved.arrays else []
            self._load_extras()

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes the values of `variables`, or of those of Keras's class.

        As in Keras, the only hyperparameter that this sets is the rate.
        """
        if self._steps is None:
            raise ValueError(
                "`set_weights()` needs a built optimizer. Call "
                "`optimizer.build(trainable_variables)` first."
            )
        arrays = [np.array(to_numpy(x)) for x in weights]
        pairs = list(zip(self.variables, arrays))
        misfit = next((x for x in pairs if shape_of(x[0]) != x[1].shape), None)
        theirs = KerasCheckpoint(
            {str(i): x for i, x in enumerate(arrays)}, self._rule_name
        )
        is_whole = len(self.variables) - len(arrays) in (
            0,
            len(Statistics._fields),
        )
        if not (is_whole and misfit is None) and theirs.fits(self._steps.plan):
            theirs.is_announced = False
            self._load(theirs)
        elif misfit or len(arrays) > len(self.variables):
            where = misfit and (
                f" '{misfit[0].path}' has the shape {shape_of(misfit[0])}, and "
                f"its value {misfit[1].shape}."
            )
            raise ValueError(
                f"These {len(arrays)} values are neither those of this "
                f"optimizer's {len(self.variables)} variables nor those of "
                f"Keras's class with the same arguments.{where or ''}"
            )
        else:
            self._set_variables(pairs)

    def reset_state(self) -> None:
        """Returns state and counters to their start. Hyperparameters stay.

        Example:

        >>> AdamW().reset_state()
        """
        with BACKEND.eagerly():
            self._setup.pending, self._setup.extras = None, []
            if self._steps is not None:
                with building.precision(self._steps.plan.dtype):
                    restoring.restore(self._steps.plan, [])
            self._set_counters(dict.fromkeys(Counters._fields, 0))
            self._settings.undo_zeroing()

    def _prepare_variable(self, variable: Variable) -> None:
        if variable.name.endswith(("skipped_steps", keys.HAS_AVERAGE)):
            BACKEND.save_as_int32(variable)

    def _load(self, saved: Checkpoint) -> None:
        settings = self._settings
        saved.adapt(self._run(), self._rule_names(), self.built)
        if self._steps is None:
            self._setup.pending = saved
        else:
            self._restore(saved, saved.pair(self._steps.plan))
        self._set_counters(saved.counters(self._run().micro_batches))
        self._take_over(saved.assigned)
        if saved.run is not None and saved.is_same_run:
            rate = saved.run.rates.get("learning_rate")
            settings.first_rate = (
                rate if isinstance(rate, float) else settings.first_rate
            )
        saved.announce()

    def _load_pending(self, saved: Checkpoint) -> None:
        """At build it is too late to refuse a file, so a conflict warns."""
        assert self._steps is not None
        before = saved.counters(self._run().micro_batches)
        try:
            paired = saved.pair(self._steps.plan)
        except checkpoint.Conflict as conflict:
            paired = []
            saved.discard(str(conflict).partition(" To load")[0])
        self._restore(saved, paired)
        after = saved.counters(self._run().micro_batches)
        if after != before:
            self._set_counters(after)
        saved.announce()

    def _restore(self, saved: Checkpoint, paired: list[Saved]) -> None:
        assert self._steps is not None
        plan = self._steps.plan
        apart = restoring.on_other_clocks(plan, paired)
        if apart and self._settings.is_traced:
            paired = [x._replace(clock={}).without_slots() for x in paired]
            saved.notes.append(
                "The file has moments for only some of the weights, and a step "
                "with one bias correction for all has been compiled, so all "
                "start fresh. Load before the first step to keep them."
            )
        elif apart:
            with BACKEND.beside(plan.counters.iterations):
                for members in apart:
                    with BACKEND.creating_constants():
                        plan.split_clock(members, self.add_variable)
            self._steps.forget()
        with building.precision(plan.dtype):
            restoring.restore(plan, paired)

    def _set_counters(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            BACKEND.assign(getattr(self._counters(), name), value)
        for variable in self._steps.plan.statistics if self._steps else ():
            BACKEND.assign(variable, np.zeros(shape_of(variable)))
        calls, skips, _ = map(to_numpy, self._counters())
        self._keep(_seen=Seen(int(calls), int(skips)))

    def _set_variables(self, pairs: list[tuple[Variable, np.ndarray]]) -> None:
        sources = self._settings.sources().items()
        names = {id(x.variable): k for k, x in sources if k != "learning_rate"}
        kept = []
        for variable, value in pairs:
            if id(variable) not in names:
                BACKEND.assign(variable, value)
            elif not np.allclose(value, to_numpy(variable), atol=0):
                kept.append(f"`{names[id(variable)]}`")
        self._set_counters({})
        if kept and any(x.any() for v, x in pairs if id(v) in names):
            warnings.warn(
                f"The values hold another {', '.join(kept)}. `set_weights` "
                "leaves hyperparameters as they are, but for the rate.",
                stacklevel=3,
            )

    def _run(self) -> runs.Run:
        """What tells a file of this run from one of another."""
        sources = self._settings.sources()
        rate = sources["learning_rate"]
        given = {name: source.given for name, source in sources.items()}
        for place, group in enumerate(self.groups):
            given |= {
                f"groups[{place}].{k}": x for k, x in group.options.items()
            }
        if not rate.is_function:
            given["learning_rate"] = self._settings.first_rate
        return runs.Run(
            self._rule_name,
            runs.rates_of(given),
            self.gradient_accumulation_steps or 1,
            None if rate.is_function else rate.current(),
        )

    def _extras(self) -> list[Variable]:
        """The variables that a subclass has added."""
        sources = self._settings.sources().values()
        known = [*self._counters(), *(source.variable for source in sources)]
        if self._steps is not None:
            known += [*self._steps.plan.state(), *self._steps.plan.statistics]
        ours = set(map(id, known))
        return [v for v in self.variables if id(v) not in ours]

    def _load_extras(self) -> None:
        extras, saved = self._extras(), self._setup.extras
        if not saved or (len(extras) < len(saved) and self._may_add_extras()):
            return
        self._setup.extras = []
        if list(map(shape_of, extras)) != [x.shape for x in saved]:
            warnings.warn(
                f"The file holds {len(saved)} variables of a subclass, which "
                f"do not fit the {len(extras)} that {type(self).__name__} "
                "adds. Those are left as they are.",
                stacklevel=2,
            )
            return
        for variable, value in zip(extras, saved):
            BACKEND.assign(variable, value)

    def _may_add_extras(self) -> bool:
        return hasattr(type(self).build, "__wrapped__") and not (
            type(self).build.__module__.startswith("keras_optim.")
        )


def load_wrapper(wrapper: Any, store: Any, load: Callable[..., None]) -> None:
    """Loads `LossScaleOptimizer` or `MultiOptimizer`, around one of ours.

    Keras's own `load` goes by position. It would drop the loss scale when the
    count of variables differs, and else overwrite the hyperparameters. Each
    inner optimizer has a group of its own in the file.
    """
    inner, keys = getattr(wrapper, "inner_optimizer", None), set(store.keys())
    if not any(isinstance(x, Saveable) for x in internals.unwrapped(wrapper)):
        load(wrapper, store)
        return
    if inner is None:
        if "0" in keys:
            BACKEND.assign(wrapper.iterations, np.asarray(store["0"]))
        return
    first = [np.asarray(store[k]) for k in "01234" if k in keys]
    if not keras_checkpoint.is_of_wrapper(first):
        inner.load_own_variables(store)
    # An unbuilt wrapper has saved the inner optimizer's rate in that place.
    elif len(first) == 5 and (first[3] >= 1 or len(keys) > 6):
        if wrapper.built:
            BACKEND.assign(wrapper.step_counter, first[2])
            BACKEND.assign(wrapper.dynamic_scale, first[3])
        else:
            wrapper.initial_scale = float(first[3])


def set_multi_weights(
    multi: Any, weights: Sequence[Any], assign: Callable[..., None]
) -> None:
    """Fills in the statistics that a list of format 1 lacks.

    Keras's own `assign` cuts the list by the inner optimizers' present counts.
    """
    lacking = {
        id(variable)
        for x in internals.unwrapped(multi)
        if isinstance(x, Saveable) and x._steps is not None
        for variable in x._steps.plan.statistics
    }
    if lacking and len(weights) + len(lacking) == len(multi.variables):
        given = iter(weights)
        weights = [
            to_numpy(v) if id(v) in lacking else next(given)
            for v in multi.variables
        ]
    assign(multi, weights)


internals.route_wrapper_loading(load_wrapper)
internals.route_multi_setting(set_multi_weights)
