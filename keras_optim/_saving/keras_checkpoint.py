"""State that one of Keras's own optimizers saved, which goes by position."""

import warnings

import numpy as np

from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import Options
from keras_optim._saving.checkpoint import MANIFEST
from keras_optim._saving.checkpoint import Arrays
from keras_optim._saving.checkpoint import Checkpoint
from keras_optim._saving.checkpoint import Saved
from keras_optim._state import keys
from keras_optim._state.config import StepConfig
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._types import Scalar


class KerasCheckpoint(Checkpoint):
    """Lets a run that began with Keras's class go on with ours.

    An unbuilt optimizer saves such arrays again as they are, with a manifest.

    Args:
        arrays: By position.
        name: That of the optimizer's class.
        rule: That of its rule.
        has_rate: Whether its learning rate is a variable.
    """

    def __init__(
        self, arrays: Arrays, name: str, rule: str, has_rate: bool
    ) -> None:
        rest = [arrays[str(i)] for i in range(len(arrays)) if str(i) in arrays]
        counts = {"iterations": rest.pop(0)} if rest else {}
        super().__init__(counts | arrays, None, {})
        if has_rate and rest and rest[0].shape == ():
            self.assigned["learning_rate"] = float(rest.pop(0))
        if MANIFEST in arrays:
            self.assigned = Checkpoint.parse(self.arrays).assigned
        self._rest, self._name, self._rule = rest, name, rule

    def pair(self, plan: Plan) -> list[Saved]:
        places = self._places(plan)
        shapes = [array.shape for array in self._rest]
        if places is None or [p.shape for p, _ in places] != shapes:
            if shapes:
                warnings.warn(
                    "The file holds the state of another optimizer, which "
                    f"does not fit {self._name}. Only the step count and the "
                    "learning rate are loaded.",
                    stacklevel=2,
                )
            return []
        saved: dict[int, Arrays] = {p.index: {} for p in plan.parameters}
        for (parameter, key), array in zip(places, self._rest):
            saved[parameter.index][key] = array.astype(parameter.working)
        calls = int(self.arrays.get("iterations", 0))
        updates = calls // (plan.config.gradient_accumulation_steps or 1)
        flags = {keys.HAS_AVERAGE: np.asarray(int(updates > 0))}
        return [
            Saved(
                p, p.rule.from_keras(saved[p.index]) | flags, _clock(p, updates)
            )
            for p in plan.parameters
        ]

    def _places(self, plan: Plan) -> list[tuple[Parameter, str]] | None:
        """The weight and the key of each array that Keras's class saves."""
        ruled = [p for p in plan.parameters if not p.is_overwritten]
        if {p.route.rule for p in ruled} != {self._rule}:
            return None
        if (order := ruled[0].rule.keras_order) is None:
            return None
        return [
            (parameter, key)
            for together in ((keys.AVERAGE,), (keys.ACCUMULATOR,), *order)
            for parameter in plan.parameters
            for key in together
            if _has(parameter, key, plan.config)
        ]


class _Arguments(Hypers):
    def __init__(self, options: Options) -> None:
        self._options = options

    def __getattr__(self, name: str) -> Scalar:
        return getattr(self._options, name)


def _clock(parameter: Parameter, updates: int) -> Arrays:
    hyper = _Arguments(parameter.recipe.options)
    clock = parameter.rule.clock_after(updates, hyper)
    return {name: np.asarray(value) for name, value in clock.items()}


def _has(parameter: Parameter, key: str, config: StepConfig) -> bool:
    if key == keys.ACCUMULATOR:
        return config.accumulates
    if key == keys.AVERAGE:
        return config.use_ema and not parameter.is_overwritten
    return key in parameter.formats
