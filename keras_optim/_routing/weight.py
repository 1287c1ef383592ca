"""What an optimizer may know of a weight when it is built."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from keras_optim._contracts.view import MatrixView
from keras_optim._routing import roles
from keras_optim._routing.roles import Kind
from keras_optim._routing.route import Route

RoleName = Literal["hidden", "lora", "head", "table", "vector", "other"]
_NAMES: dict[Kind, RoleName] = {
    Kind.MATRIX: "hidden",
    Kind.HEAD: "head",
    Kind.TABLE: "table",
    Kind.VECTOR: "vector",
}


@dataclasses.dataclass(frozen=True)
class Weight:
    """One weight, as `Optimizer.initial_state` sees it.

    Attributes:
        path: The variable's.
        role: `"hidden"` for a linear map inside the model, `"lora"` for a
            factor of an adapter, `"head"`, `"table"`, `"vector"` for a bias or
            scale, or `"other"`, such as a router or a depthwise kernel.
        view: Its shape, and its axes if they are known.
        read: Returns its values.
        matches: The names of the `Match` arguments that select it.
        frozen_input: The model's previous matrix, if that one is frozen.

    Example:

    >>> view = rules.MatrixView((8, 2), input_axes=(0,))
    >>> rules.Weight("kernel", "head", view, lambda: np.ones((8, 2))).fans
    (8, 2)
    """

    path: str
    role: RoleName
    view: MatrixView
    read: Callable[[], np.ndarray]
    matches: frozenset[str] = frozenset()
    frozen_input: "Weight | None" = None

    @property
    def fans(self) -> tuple[int, int]:
        """`(fan_in, fan_out)`. Without known axes, the last is the output's."""
        if blocks := self.view.blocks:
            return blocks[0][1], sum(block[2] for block in blocks)
        shape = self.view.shape
        return math.prod(shape[:-1]), math.prod(shape[-1:])


def name_of(route: Route, role: roles.Role) -> RoleName:
    if route.path.rpartition("/")[2].startswith("lora_"):
        return "lora"
    return _NAMES.get(role.kind, "other")


def view_of(route: Route, role: roles.Role) -> MatrixView:
    """A route has axes only under a rule for matrices."""
    if route.view.input_axes:
        return route.view
    return MatrixView(route.view.shape, role.input_axes, role.batch_axes)
