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
class _Part(Update):
    @property
    def rule(self) -> OrthogonalRule:
        return as_type(OrthogonalRule, self.parameter.rule)

    @property
    def read_by_after(self) -> Mapping[str, formats.Format]:
        """The slots of `before` that `after` only reads."""
        names = self.rule.after_reads(self.parameter.view)
        return {k: self.parameter.formats[k] for k in names}

    def _keys_read_by_after(self) -> list[str]:
        return [key for x in self.read_by_after.values() for key in x.keys]


@dataclasses.dataclass(frozen=True, eq=False)
class Before(_Part):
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
        """As a call, but the direction has the weight's shape."""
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
        later = (*self.rule.after_slots, *self.rule.finish_slots)
        own = self.parameter.formats.items()
        return {k: f for k, f in own if k not in later}

    def _keys(self) -> Iterable[str]:
        yield from (*self._rule_keys(), *accumulate.KEYS)
        if self.plan.couples_decay or self.parameter.starts_from_weight:
            yield from (WEIGHT, REMAINDER)


@dataclasses.dataclass(frozen=True, eq=False)
class Gains(_Part):
    """Advances the state of `after`, given the blocks in `stored`."""

    takes_gradient = False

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
        state = self.decoded(stored) | {
            name: format_.decode(stored, self.parameter.compute_dtype)
            for name, format_ in self.read_by_after.items()
        }
        return self.rule.after(blocks, state, hyper, self.parameter.view)

    @property
    def slots(self) -> Mapping[str, formats.Format]:
        return {k: self.parameter.formats[k] for k in self.rule.after_slots}

    def _keys(self) -> Iterable[str]:
        return *self._rule_keys(), *self._keys_read_by_after()


@dataclasses.dataclass(frozen=True, eq=False)
class Finish(_Part):
    """Moves the weight, and advances the state of `finish`."""

    takes_gradient = False

    def stepped(
        self, stored: State, step: Tensor, earlier: State, scalars: Scalars
    ) -> tuple[State, State]:
        """Applies `step` to the weight.

        `earlier` is the state that `after` has just made. The results are the
        tensors to store, and `earlier` as a constraint has left it.
        """
        hyper, clock = self.ticked(stored, scalars)
        weight, state = formats.decode_weight(stored), self.decoded(stored)
        step, state = self.rule.finish(weight, step, state, hyper)
        state = earlier | state
        moved = self.moved(weight, step, state, hyper)
        self.check_shape("step", moved, weight)
        if self.parameter.constraint is not None:
            moved, state = self.rule.constrain(
                moved, state, hyper, self.constrained
            )
        own = {k: x for k, x in state.items() if k not in earlier}
        new = self.encoded(stored, own, Gradient(), scalars)
        new |= clock | self.stored_weight(stored, moved, scalars)
        return new, {k: x for k, x in state.items() if k in earlier}

    @property
    def slots(self) -> Mapping[str, formats.Format]:
        return {k: self.parameter.formats[k] for k in self.rule.finish_slots}

    @property
    def first_stream(self) -> int:  # type: ignore[override]
        return len(self.parameter.formats) - len(self.slots)

    def _keys(self) -> Iterable[str]:
        yield from (WEIGHT, REMAINDER, *self._rule_keys())
        yield from average.KEYS if self.averages else ()


@dataclasses.dataclass(frozen=True, eq=False)
class After(Finish):
    """`Gains` and `Finish` in one pass."""

    def __call__(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        first = Gains(self.parameter, self.plan)
        last = Finish(self.parameter, self.plan, self.averages)
        blocks = first.blocks(stored)
        gains, state = first.gains(stored, blocks, scalars)
        step = self.parameter.view.join([x * g for x, g in zip(blocks, gains)])
        new, state = last.stepped(stored, step, state, scalars)
        return first.encoded(stored, state, gradient, scalars) | new

    @property
    def slots(self) -> Mapping[str, formats.Format]:
        names = (*self.rule.after_slots, *self.rule.finish_slots)
        return {k: self.parameter.formats[k] for k in names}

    def _keys(self) -> Iterable[str]:
        return *super()._keys(), *self._keys_read_by_after()
