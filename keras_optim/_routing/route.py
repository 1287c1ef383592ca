"""The result of routing one weight."""

import dataclasses
from typing import Any

from keras_optim._contracts.view import MatrixView

OVERWRITE = "overwrite"
"""The rule of float8 statistics, whose gradient is their next value."""
_GROUP_FIELDS = ("option_groups", "rate_groups", "decay_groups")


@dataclasses.dataclass(frozen=True)
class Route:
    """A weight's rule and rates.

    Attributes:
        weight_decay: Its own decay, or None for that of its rule.
        option_groups: The places of the groups whose `options` apply to it.
        rate_groups: The named groups that may replace its
            `learning_rate_scale`. The last that has one does.
        decay_groups: The same for `weight_decay`.
        is_chosen: Whether a `Group` chose its rule or its axes.
    """

    path: str
    rule: str
    view: MatrixView
    reason: str
    learning_rate_scale: float = 1.0
    weight_decay: float | None = None
    option_groups: tuple[int, ...] = ()
    rate_groups: tuple[str, ...] = ()
    decay_groups: tuple[str, ...] = ()
    is_chosen: bool = False

    @property
    def never_decays(self) -> bool:
        return self.weight_decay == 0 and not self.decay_groups

    @property
    def recipe(self) -> str:
        """Names the rule together with its options."""
        return ".".join([self.rule, *map(str, self.option_groups)])

    def to_config(self) -> dict[str, Any]:
        config = dataclasses.asdict(self)
        view = {
            key: list(x) if isinstance(x, tuple) else x
            for key, x in config.pop("view").items()
        }
        groups = {key: list(config.pop(key)) for key in _GROUP_FIELDS}
        return config | view | {key: x for key, x in groups.items() if x}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Route":
        fields = dict(config)
        names = [field.name for field in dataclasses.fields(MatrixView)]
        view = MatrixView(*(_hashable(fields.pop(name)) for name in names))
        fields |= {key: tuple(fields.get(key, ())) for key in _GROUP_FIELDS}
        return cls(view=view, **fields)


def _hashable(value: Any) -> Any:
    return value if isinstance(value, bool) else tuple(value)


@dataclasses.dataclass(frozen=True)
class Record:
    """One item of `optimizer.routing`.

    Attributes:
        path: The variable's path.
        rule: The name of its rule.
        matrices: `(fan_in, fan_out)` of each matrix that it is treated as.
        learning_rate_scale: Its learning rate over the optimizer's, or over
            its group's own if that does not follow the optimizer's.
        reason: Why it got that rule.
    """

    path: str
    rule: str
    matrices: list[tuple[int, int]]
    learning_rate_scale: float
    reason: str
