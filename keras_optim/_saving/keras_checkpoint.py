"""State that one of Keras's own optimizers saved, which goes by position."""

import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np

from keras_optim._saving.checkpoint import MANIFEST
from keras_optim._saving.checkpoint import Arrays
from keras_optim._saving.checkpoint import Checkpoint
from keras_optim._state import plan as planning
from keras_optim._state.plan import Parameter
from keras_optim._state.plan import Plan


class KerasCheckpoint(Checkpoint):
    """Lets a run that began with Keras's class go on with ours.

    An unbuilt optimizer saves such arrays again as they are, with a manifest.
    """

    def __init__(self, arrays: Arrays, optimizer: Any) -> None:
        rest = [arrays[str(i)] for i in range(len(arrays)) if str(i) in arrays]
        counts = {"iterations": rest.pop(0)} if rest else {}
        super().__init__(counts | arrays, None, {})
        has_rate = not optimizer._settings.values["learning_rate"].is_function
        if has_rate and rest and rest[0].shape == ():
            self.assigned["learning_rate"] = float(rest.pop(0))
        if MANIFEST in arrays:
            self.assigned = Checkpoint.parse(self.arrays).assigned
        self._rest, self._optimizer = rest, optimizer

    def pair(self, plan: Plan) -> list[tuple[Parameter, Arrays]]:
        optimizer, entries = self._optimizer, plan.entries
        rule = plan.rules.get(optimizer._rule_name)
        places: list[tuple[Parameter, str]] = []
        if rule and rule.keras_order is not None and len(plan.rules) == 1:
            for keys in (
                (planning.AVERAGE,),
                (planning.ACCUMULATOR,),
                *rule.keras_order,
            ):
                places += [
                    (e, key)
                    for e in entries
                    for key in keys
                    if _has(e, key, optimizer)
                ]
        shapes = [array.shape for array in self._rest]
        if not rule or [entry.shape for entry, _ in places] != shapes:
            if shapes:
                warnings.warn(
                    "The file holds the state of another optimizer, which "
                    f"does not fit {type(optimizer).__name__}. Only the step "
                    "count and the learning rate are loaded.",
                    stacklevel=2,
                )
            return []
        saved: dict[int, Arrays] = {entry.index: {} for entry in entries}
        for (entry, key), array in zip(places, self._rest):
            saved[entry.index][key] = array.astype(entry.working)
        calls = int(self.arrays.get("iterations", 0))
        updates = calls // (optimizer.gradient_accumulation_steps or 1)
        options = plan.options[optimizer._rule_name]
        hyper = {name: getattr(options, name) for name in rule.hyperparameters}
        shared = rule.clock_after(updates, SimpleNamespace(**hyper))
        shared[planning.HAS_AVERAGE] = int(updates > 0)
        extra = {key: np.asarray(value) for key, value in shared.items()}
        return [(e, e.rule.from_keras(saved[e.index]) | extra) for e in entries]


def _has(entry: Parameter, key: str, optimizer: Any) -> bool:
    if key == planning.ACCUMULATOR:
        return bool(optimizer.gradient_accumulation_steps)
    if key == planning.AVERAGE:
        return optimizer.use_ema and not entry.is_overwritten
    return key in entry.rule.slots(entry.route.layout)
