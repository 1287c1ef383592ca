"""A recipe: a rule with the options that some of the weights give it."""

import dataclasses
from collections.abc import Callable
from collections.abc import Mapping

from keras_optim._contracts.rule import Options
from keras_optim._contracts.rule import Rule
from keras_optim._types import Scalar
from keras_optim._types import Variable


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """A rule with the options that some of the weights give it.

    Attributes:
        name: `Route.recipe` of those weights.
        rule: The rule.
        options: What it was constructed from.
        state_dtype: How its slots are stored.
        hypers: Picks its hyperparameters from all of the optimizer's.
        clock: The variables of its shared clock, once they are allocated.
        is_split: Whether it was split from another for weights that a file
            left at another time. Its name is then its own.
    """

    name: str
    rule: Rule
    options: Options
    state_dtype: str | None
    hypers: Callable[[Mapping[str, Scalar]], dict[str, Scalar]]
    clock: dict[str, Variable] = dataclasses.field(default_factory=dict)
    is_split: bool = False
