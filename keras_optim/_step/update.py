"""One weight's update: scale, clip, decode, rule, decay, encode, average."""

import dataclasses
from collections.abc import Iterable
from collections.abc import Mapping

from keras import ops

from keras_optim._compression import dithering
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import Scope
from keras_optim._contracts.view import MatrixView
from keras_optim._state import formats
from keras_optim._state.keys import HAS_STARTED
from keras_optim._state.keys import REMAINDER
from keras_optim._state.keys import SCALE
from keras_optim._state.keys import WEIGHT
from keras_optim._step import accumulate
from keras_optim._step import average
from keras_optim._step import clip
from keras_optim._step import clocks
from keras_optim._step import sparse
from keras_optim._step.passes import Pass
from keras_optim._tensors import cast
from keras_optim._tensors import fits
from keras_optim._tensors import is_exactly
from keras_optim._tensors import shape_of
from keras_optim._tensors import where
from keras_optim._types import State
from keras_optim._types import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Update(Pass):
    """The default kernel of every rule.

    Attributes:
        averages: Whether it also moves the weight's average.
    """

    averages: bool = False
    clips = True
    first_stream = 0
    """The stream of noise with which the first of `slots` is rounded."""

    def __call__(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        parameter = self.parameter
        gradient = self.whole_gradient(stored, gradient)
        if parameter.is_overwritten:
            weight = cast(gradient.values, parameter.compute_dtype)
            new = self.stored_weight(stored, weight, scalars)
            return new | accumulate.cleared(stored)
        hyper, clock = self.ticked(stored, scalars)
        weight = formats.decode_weight(stored)
        step, state = parameter.rule.update(
            weight,
            self.conditioned(stored, gradient, scalars),
            self.decoded(stored),
            hyper,
            self.view_of(weight),
        )
        moved = self.moved(weight, step, state, hyper)
        self.check_shape("step", moved, weight)
        moved = sparse.where_touched(gradient, moved, weight)
        if parameter.constraint is not None:
            moved, state = parameter.rule.constrain(
                moved, state, hyper, self.constrained
            )
        return (
            self.encoded(stored, state, gradient, scalars)
            | self.stored_weight(stored, moved, scalars, gradient.rows)
            | accumulate.cleared(stored)
            | clock
        )

    @property
    def scope(self) -> Scope:
        rule = self.parameter.rule
        if self.parameter.constraint is not None:
            return "tensor"
        return "row" if rule.lazy else rule.scope

    @property
    def calls_user_code(self) -> bool:
        p = self.parameter
        return p.has_custom_rule or p.has_custom_constraint

    @property
    def slots(self) -> Mapping[str, formats.Format]:
        """The slots of the rule that this pass works on."""
        return self.parameter.formats

    def whole_gradient(self, stored: State, gradient: Gradient) -> Gradient:
        gradient = accumulate.total(stored, gradient)
        is_lazy = self.parameter.rule.lazy
        return sparse.with_touched(gradient) if is_lazy else gradient

    def conditioned(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> Tensor:
        mode = self.plan.weight_decay_mode
        values = clip.conditioned(
            self.parameter, mode, stored, gradient, scalars
        )
        if self.parameter.rule.scope != "matrix":
            for format_ in self.slots.values():
                if format_.dtype == "uint8" and format_.slot.kind == "squared":
                    scale = stored[format_.key + SCALE]
                    return dithering.without_outliers(
                        values, scale, scalars.norm
                    )
        return values

    def ticked(self, stored: State, scalars: Scalars) -> tuple[Hypers, State]:
        """The rule's `hyper`, and the next value of the weight's own clock."""
        parameter, values = self.parameter, scalars.hyper
        if self.plan.couples_decay:
            values = values | {"weight_decay": 0.0}
        new = {}
        if parameter.clock:
            now = {name: stored[key] for name, key in parameter.clock.items()}
            values = values | clocks.tick(parameter.rule, now, values)
            for name, key in parameter.clock.items():
                new[key] = clocks.as_stored(values[name], stored[key])
        if parameter.starts_from_weight:
            new[HAS_STARTED] = ops.ones_like(stored[HAS_STARTED])
        return Hypers(values), new

    def view_of(self, weight: Tensor) -> MatrixView:
        if self.parameter.rule.scope == "entry":
            return MatrixView(shape_of(weight))
        return self.parameter.view

    def decoded(self, stored: State) -> State:
        state = {}
        for name, format_ in self.slots.items():
            state[name] = format_.decode(stored, self.parameter.compute_dtype)
            if format_.slot.initial == "weight":
                state[name] = where(
                    stored[HAS_STARTED] > 0,
                    state[name],
                    formats.decode_weight(stored),
                )
        return state

    def moved(
        self, weight: Tensor, step: Tensor, state: State, hyper: Hypers
    ) -> Tensor:
        """The weight after the step, the decoupled decay and `project`."""
        rule = self.parameter.rule
        if not (rule.owns_decay or is_exactly(hyper.decay, 0.0)):
            decay = hyper.decay * weight
            if self.plan.weight_decay_mode == "cautious":
                # Multiply the signs, as the product of the values may
                # underflow.
                agree = ops.sign(step) * ops.sign(weight) >= 0
                decay = where(agree, decay, 0.0)
            step = step + decay
        return rule.project(weight - step, state, hyper, self.view_of(weight))

    def constrained(self, weight: Tensor) -> Tensor:
        constraint = self.parameter.constraint
        if constraint is None:
            return weight
        return cast(constraint(weight), self.parameter.compute_dtype)

    def encoded(
        self, stored: State, state: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        if state.keys() != self.slots.keys():
            raise ValueError(
                f"{type(self.parameter.rule).__name__} must return the next "
                f"value of each of its slots, {sorted(self.slots)}. Received: "
                f"{sorted(state)}"
            )
        new: State = {}
        first_row = self.parameter.first_row
        slots = enumerate(self.slots.items(), self.first_stream)
        for stream, (name, format_) in slots:
            self.check_shape(f"slot `{name}`", state[name], stored[format_.key])
            scale = stored.get(format_.key + formats.NEXT_SCALE)
            new |= format_.encode(
                state[name],
                scalars.step,
                stream,
                gradient.rows,
                first_row,
                scale,
            ) | format_.cleared_scales(stored)
        return {
            key: sparse.where_touched(gradient, x, stored[key])
            for key, x in new.items()
            if x is not stored[key]  # What has not changed needs no write.
        }

    def check_shape(self, what: str, new: Tensor, old: Tensor) -> None:
        """Raises for a wrong shape, which a write would just broadcast."""
        shape = getattr(new, "shape", None)
        if shape is None or (
            shape != old.shape and not fits(shape_of(new), shape_of(old))
        ):
            raise ValueError(
                f"The {what} that {type(self.parameter.rule).__name__} returns "
                f"for '{self.parameter.route.path}' must be a tensor of shape "
                f"{shape_of(old)}. Received: {new if shape is None else shape}"
            )

    def stored_weight(
        self,
        stored: State,
        weight: Tensor,
        scalars: Scalars,
        rows: Tensor | None = None,
    ) -> State:
        new = self.parameter.encode_weight(weight, scalars.step, rows)
        if self.averages:
            new |= average.blended(self.parameter, stored, weight, scalars)
        return new

    def _keys(self) -> Iterable[str]:
        yield from (WEIGHT, REMAINDER, *self._rule_keys(), *accumulate.KEYS)
        yield from average.KEYS if self.averages else ()

    def _rule_keys(self) -> Iterable[str]:
        for format_ in self.slots.values():
            yield from format_.keys
        yield from (*self.parameter.clock.values(), HAS_STARTED)
