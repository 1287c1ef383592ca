"""An `OrthogonalRule`'s update: a pass, the batched primitive, and a pass."""

import dataclasses
from collections.abc import Iterable
from collections.abc import Mapping
from collections.abc import Sequence
from typing import cast as as_type

from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._state import formats
from keras_optim._state.keys import REMAINDER
from keras_optim._state.keys import WEIGHT
from keras_optim._step import accumulate
from keras_optim._step import average
from keras_optim._step.update import Update
from keras_optim._tensors import cast
from keras_optim._types import Scalar
from keras_optim._types import State
from keras_optim._types import Tensor

DIRECTION = "result.direction"


def block_key(place: int) -> str:
    return f"result.block.{place}"


@dataclasses.dataclass(frozen=True, eq=False)
class _Half(Update):
    @property
    def rule(self) -> OrthogonalRule:
        return as_type(OrthogonalRule, self.parameter.rule)


@dataclasses.dataclass(frozen=True, eq=False)
class Before(_Half):
    """Advances the state, and returns the blocks of the direction."""

    def __call__(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        new = self.unsplit(stored, gradient, scalars)
        blocks = self.parameter.view.split(new.pop(DIRECTION))
        return new | {block_key(i): x for i, x in enumerate(blocks)}

    def unsplit(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        """The same, with the direction in the weight's shape."""
        gradient = self.whole_gradient(stored, gradient)
        direction, state = self.rule.before(
            self.conditioned(stored, gradient, scalars),
            self.decoded(stored),
            self.ticked(stored, scalars)[0],
            self.parameter.view,
        )
        new = self.encoded(stored, state, gradient, scalars)
        return new | accumulate.cleared(stored) | {DIRECTION: direction}

    @property
    def slots(self) -> Mapping[str, formats.Format]:
        own = self.parameter.formats.items()
        return {k: f for k, f in own if k not in self.rule.after_slots}

    def _keys(self) -> Iterable[str]:
        yield from (*self._rule_keys(), *accumulate.KEYS)
        if self.plan.couples_decay or self.parameter.starts_from_weight:
            yield from (WEIGHT, REMAINDER)


@dataclasses.dataclass(frozen=True, eq=False)
class After(_Half):
    """Moves the weight by the orthogonalised blocks, which are in `stored`."""

    takes_gradient = False

    def __call__(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        blocks = self.blocks(stored)
        gains, state = self.gains(stored, blocks, scalars)
        step = self.parameter.view.join([x * g for x, g in zip(blocks, gains)])
        new = self.encoded(stored, state, gradient, scalars)
        return new | self.stepped(stored, step, state, scalars)

    def blocks(self, stored: State) -> list[Tensor]:
        parameter = self.parameter
        places = range(len(parameter.view.blocks))
        return [
            cast(stored[block_key(i)], parameter.compute_dtype) for i in places
        ]

    def gains(
        self, stored: State, blocks: Sequence[Tensor], scalars: Scalars
    ) -> tuple[list[Scalar], State]:
        hyper = self.ticked(stored, scalars)[0]
        view = self.parameter.view
        return self.rule.after(blocks, self.decoded(stored), hyper, view)

    def stepped(
        self, stored: State, step: Tensor, state: State, scalars: Scalars
    ) -> State:
        hyper, clock = self.ticked(stored, scalars)
        moved = self.moved(formats.decode_weight(stored), step, state, hyper)
        moved = self.constrained(moved)
        return clock | self.stored_weight(stored, moved, scalars)

    @property
    def slots(self) -> Mapping[str, formats.Format]:
        return {k: self.parameter.formats[k] for k in self.rule.after_slots}

    def _keys(self) -> Iterable[str]:
        yield from (WEIGHT, REMAINDER, *self._rule_keys())
        yield from average.KEYS if self.averages else ()
