"""A pass: what is done to each weight alike, as one pure function."""

import dataclasses
import functools
from collections.abc import Hashable
from collections.abc import Iterable
from typing import TypeVar

from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import Scope
from keras_optim._state.bucket import kind_of
from keras_optim._state.keys import WEIGHT
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._types import State

_Pass = TypeVar("_Pass", bound="Pass")


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """A function of one weight's stored tensors. A backend compiles it.

    Attributes:
        parameter: One weight. It stands for all weights of its bucket that have
            its shape.
        plan: The optimizer's plan.
    """

    parameter: Parameter
    plan: Plan

    takes_gradient = True
    clips = False
    """Whether it runs once the factors of clipping are known."""

    def __call__(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        """Returns the next value of some of `keys`, and any other results."""
        raise NotImplementedError

    @property
    def scope(self) -> Scope:
        """How much of a weight it has to see at once, as `Rule.scope`."""
        return "tensor"

    @property
    def calls_user_code(self) -> bool:
        """Whether it runs a rule or a constraint that a user has written."""
        return False

    @functools.cached_property
    def keys(self) -> list[str]:
        """The stored tensors that it may read or write."""
        p = self.parameter
        return [k for k in self._keys() if k == WEIGHT or k in p.state]

    @property
    def kind(self) -> Hashable:
        """Passes of one kind and shape can share their compiled code."""
        options = [getattr(self, f.name) for f in dataclasses.fields(self)[2:]]
        return type(self), kind_of(self.parameter), *options

    def of(self: _Pass, parameter: Parameter) -> _Pass:
        """The same pass for another weight."""
        return dataclasses.replace(self, parameter=parameter)

    def _keys(self) -> Iterable[str]:
        """As `keys`, but it may list some that the weight does not have."""
        return ()
