"""A recipe: a rule with the options that some of the weights give it."""

import dataclasses
from collections.abc import Mapping

from keras_optim._contracts.rule import Options
from keras_optim._contracts.rule import Rule
from keras_optim._tensors import maximum
from keras_optim._types import Scalar
from keras_optim._types import Variable


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """A rule with the options that some of the weights give it.

    Attributes:
        name: `Route.recipe` of those weights.
        rule: The rule.
        options: The arguments that the rule was constructed from.
        state_dtype: How its slots are stored.
        weight_rounding: What a 16-bit weight does with the bits that it lacks.
        sources: For each hyperparameter of the rule, its key among the
            optimizer's values, or the constant that a group or a default gives.
        floors: The least value, for the hyperparameters that have one.
        rate_scale: The key of a factor on the optimizer's learning rate, such
            as Muon's `adam_lr_ratio`. A group's own rate is not scaled.
        decay_override: The key of a value that replaces the optimizer's weight
            decay unless it is -1, such as Muon's `adam_weight_decay`.
        clock: The variables of its shared clock, once they are allocated.
        is_split: Whether it was split from another, for weights that were
            loaded with a different clock. Its name is then no route's.
    """

    name: str
    rule: Rule
    options: Options
    state_dtype: str | None
    weight_rounding: str
    sources: Mapping[str, str | float]
    floors: Mapping[str, float]
    rate_scale: str | None
    decay_override: str | None
    clock: dict[str, Variable] = dataclasses.field(default_factory=dict)
    is_split: bool = False

    def hypers(self, values: Mapping[str, Scalar]) -> dict[str, Scalar]:
        """The rule's hyperparameters, from all of the optimizer's `values`."""
        hypers = {
            name: values[source] if isinstance(source, str) else source
            for name, source in self.sources.items()
        }
        if self.rate_scale and self._inherits("learning_rate"):
            hypers["learning_rate"] = (
                values["learning_rate"] * values[self.rate_scale]
            )
        if self.decay_override and self._inherits("weight_decay"):
            # `is_unset` is 1 for an override of -1, and else 0. Arithmetic
            # works for numbers and tensors alike, where a branch would not.
            override = values[self.decay_override]
            is_unset = (abs(override) - override) / 2
            hypers["weight_decay"] = is_unset * values["weight_decay"] + (
                override + is_unset
            )
        for name, floor in self.floors.items():
            hypers[name] = maximum(hypers[name], floor)
        return hypers

    def _inherits(self, name: str) -> bool:
        return self.sources[name] == name
