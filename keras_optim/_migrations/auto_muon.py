"""In format 3, AutoMuon's rate and decay multiplied those that it chose."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

RULES = ("auto_muon", "auto_adam")
RATE_UNIT = 1e-3
"""The rate of today that takes the steps of format 3's multiplier of 1."""


@keras.saving.register_keras_serializable("keras_optim")
class ScaledRate(keras.optimizers.schedules.LearningRateSchedule):
    """A schedule or a callable of format 3, in today's units.

    Files name this class and its module, so neither may be renamed.
    """

    def __init__(self, multiplier: Any) -> None:
        self.multiplier = multiplier

    def __call__(self, step: Any) -> Any:
        schedule = keras.optimizers.schedules.LearningRateSchedule
        steps = [step] if isinstance(self.multiplier, schedule) else []
        value = ops.convert_to_tensor(self.multiplier(*steps), "float32")
        return value * RATE_UNIT

    def get_config(self) -> dict[str, Any]:
        saved = keras.saving.serialize_keras_object(self.multiplier)
        return {"multiplier": saved}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ScaledRate":
        return cls(keras.saving.deserialize_keras_object(config["multiplier"]))


def is_coupled(mode: str | None) -> bool:
    """In these modes `weight_decay` was the usual number, and no multiplier."""
    return mode in ("decay_then_clip", "clip_then_decay")


def rate(saved: Any) -> Any:
    """Converts a number, or a serialised schedule or callable."""
    if not isinstance(saved, dict):
        return saved and saved * RATE_UNIT
    return {
        "module": __name__,
        "class_name": ScaledRate.__name__,
        "registered_name": keras.saving.get_registered_name(ScaledRate),
        "config": {"multiplier": saved},
    }


def arguments(saved: Mapping[str, Any], mode: str | None) -> dict[str, Any]:
    """Converts the arguments of the optimizer, or the options of a group."""
    new = dict(saved)
    for name in {"learning_rate", "base_learning_rate"} & new.keys():
        new[name] = rate(new[name])
    if "weight_decay" in new and not is_coupled(mode):
        new["decay_scale"] = new["weight_decay"] or 0.0
        new["weight_decay"] = None
    return new


def config(saved: Mapping[str, Any], rule: str) -> dict[str, Any]:
    """Converts the config of an optimizer with that rule, and its groups."""
    mode = saved.get("weight_decay_mode")
    new = arguments(saved, mode) if rule in RULES else dict(saved)
    if rule in RULES and is_coupled(mode):
        new["decay_scale"] = 0.0
    if groups := saved.get("groups"):
        new["groups"] = [
            _group(x, mode) if x.get("rule", rule) in RULES else x
            for x in groups
        ]
    return new


def _group(saved: Mapping[str, Any], mode: str | None) -> dict[str, Any]:
    group, options = dict(saved), dict(saved.get("options", {}))
    # A decay of 0 still spares a group. Any other has become `decay_scale`.
    if group.get("weight_decay") and not is_coupled(mode):
        options["weight_decay"] = group.pop("weight_decay")
    return group | ({"options": arguments(options, mode)} if options else {})
