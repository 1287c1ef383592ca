"""The result of routing one weight."""

import dataclasses
from typing import Any

from keras_optim._contracts.view import MatrixView

OVERWRITE = "overwrite"
"""The rule of float8 statistics, whose gradient is their next value."""


@dataclasses.dataclass(frozen=True)
class Route:
    """A weight's rule and rates. A `weight_decay` of None is the rule's."""

    path: str
    rule: str
    layout: MatrixView
    reason: str
    learning_rate_scale: float = 1.0
    weight_decay: float | None = None

    def to_config(self) -> dict[str, Any]:
        config = dataclasses.asdict(self)
        layout = {key: list(x) for key, x in config.pop("layout").items()}
        return config | layout

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Route":
        fields = dict(config)
        names = [field.name for field in dataclasses.fields(MatrixView)]
        layout = MatrixView(*(tuple(fields.pop(name)) for name in names))
        return cls(layout=layout, **fields)


@dataclasses.dataclass(frozen=True)
class Record:
    """One item of `optimizer.routing`.

    Attributes:
        path: The variable's path.
        rule: The name of its rule.
        matrices: `(fan_in, fan_out)` of each matrix that it is treated as.
        learning_rate_scale: Its learning rate over the optimizer's.
        reason: Why it got that rule.
    """

    path: str
    rule: str
    matrices: list[tuple[int, int]]
    learning_rate_scale: float
    reason: str
