"""The update of one chunk, as a pure function of tensors."""

import dataclasses
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

from keras import ops

from keras_optim._backends import xla as pacing
from keras_optim._backends.registry import FastPaths
from keras_optim._compression.dithering import Noise
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import Rule
from keras_optim._contracts.view import MatrixView
from keras_optim._state import formats as storage
from keras_optim._state.bucket import WEIGHT
from keras_optim._state.bucket import Chunk
from keras_optim._state.plan import REMAINDER
from keras_optim._state.plan import Parameter
from keras_optim._step.sparse import Gradient
from keras_optim._tensors import cast
from keras_optim._tensors import is_exactly
from keras_optim._tensors import per_row
from keras_optim._tensors import times
from keras_optim._types import Columns
from keras_optim._types import Orthogonalize
from keras_optim._types import Scalar
from keras_optim._types import Tensor


class Context(NamedTuple):
    """The scalars of one update, which all chunks share.

    Attributes:
        hypers: For each rule, its hyperparameters and its clock.
        scale: Turns a raw gradient into the one that is clipped.
        clip_value: The limit on each entry, or None.
        clip_factors: Under clipping by norm, each weight's factor by index.
        number: Counts this update, from 1.
        turn: If the chunk has to wait for another, the zero to wait for.
    """

    hypers: dict[str, dict[str, Scalar]]
    scale: Scalar
    clip_value: Scalar | None
    clip_factors: dict[int, Scalar]
    number: Tensor
    turn: Tensor | None = None

    @property
    def keeps_gradients(self) -> bool:
        """Whether it is known that gradients are neither scaled nor clipped."""
        is_clipped = self.clip_value is not None or self.clip_factors
        return is_exactly(self.scale, 1.0) and not is_clipped

    def for_chunk(self, chunk: Chunk) -> "Context":
        """What `chunk` needs, with its clip factors by place in the chunk."""
        rule, factors = chunk.first.route.rule, self.clip_factors
        if factors:
            factors = dict(enumerate(factors[i] for i in chunk.indices))
        hypers = {rule: self.hypers.get(rule, {})}
        return self._replace(hypers=hypers, clip_factors=factors)


@dataclasses.dataclass
class Descent:
    """What the rule and the decoupled decay need for one chunk.

    A fast path for a rule takes this and returns what `descend` does. It may
    overwrite `weights` and `state`, but only if `gate` is None or true.
    """

    rule: Rule
    layouts: Sequence[MatrixView]
    weights: list[Tensor]
    gradients: list[Tensor]
    state: Columns
    hyper: Hypers
    orthogonalize: Orthogonalize
    gate: Tensor | None


def descend(job: Descent, cautious: bool) -> tuple[list[Tensor], Columns]:
    """Returns the weights and the state after the rule and the decay."""
    steps, state = job.rule.update_all(
        job.gradients, job.state, job.hyper, job.layouts, job.orthogonalize
    )
    weights = []
    for weight, step in zip(job.weights, steps):
        if not is_exactly(job.hyper.decay, 0.0):
            decay = job.hyper.decay * weight
            if cautious:
                # Signs, as the product of two small values may underflow.
                agree = ops.sign(step) * ops.sign(weight) >= 0
                decay = ops.where(agree, decay, 0.0)
            step = step + decay
        weights.append(job.rule.project(weight - step, job.hyper))
    return weights, state


def advance(
    chunk: Chunk,
    mode: str,
    paths: FastPaths,
    stored: Columns,
    gradients: Sequence[Gradient],
    context: Context,
    gate: Tensor | None,
) -> Columns:
    """Returns the next value of each of the chunk's variables."""
    first, rule = chunk.first, chunk.first.rule
    if first.is_overwritten:
        return {WEIGHT: [cast(gradients[0].values, first.dtype)]}
    turn = context.turn
    # Staging costs two passes. On a GPU, XLA can fuse several outputs instead.
    is_staged = (
        turn is not None and chunk.is_entangled and paths.device == "cpu"
    )
    if turn is not None:
        context = context._replace(scale=pacing.after(context.scale, turn))
    if is_staged:
        stored = pacing.all_after(stored, turn)
    hyper = hypers_of(first, context, mode)
    new: Columns = {}
    if not rule.shared_clock:
        vars(hyper).update(
            rule.tick({k: stored[k][0] for k in rule.clock}, hyper)
        )
        new = {key: [getattr(hyper, key)] for key in rule.clock}
    weights = stored[WEIGHT]
    if REMAINDER in stored:
        weights = list(map(storage.master, weights, stored[REMAINDER]))
    job = Descent(
        rule,
        chunk.layouts,
        weights,
        _conditioned(chunk, gradients, weights, hyper, context, mode),
        _decoded(first, stored, paths),
        hyper,
        paths.orthogonalize,
        gate,
    )
    kernel = paths.kernel(rule)
    weights, state = (mode != "cautious" and kernel and kernel(job)) or descend(
        job, mode == "cautious"
    )
    touched = gradients[0].touched
    if touched is not None:
        weights = [_where_rows(touched, weights[0], job.weights[0])]
    if chunk.is_constrained:
        weights = [_constrained(e, w) for e, w in zip(chunk.entries, weights)]
    if REMAINDER in stored:
        halves = [storage.split_master(w, first.dtype) for w in weights]
        weights, new[REMAINDER] = map(list, zip(*halves))
    number = context.number
    if turn is not None and chunk.is_encoded:
        # The weights come from the state before rounding, so they go first.
        number = pacing.after(number, pacing.zero_after(weights))
    new |= _encoded(chunk, state, gradients, number, paths)
    if touched is not None:
        for key in new.keys() - rule.clock.keys() - {REMAINDER}:
            new[key] = [_where_rows(touched, new[key][0], stored[key][0])]
    new[WEIGHT] = weights
    return pacing.staged(new, turn) if is_staged else new


def hypers_of(entry: Parameter, context: Context, mode: str) -> Hypers:
    """The rule's hyperparameters with the rates of `entry`'s group."""
    route = entry.route
    values = dict(context.hypers[route.rule])
    for name, value in values.items():
        if not name.startswith("is_"):
            values[name] = cast(value, entry.working)
    hyper = SimpleNamespace(**values)
    hyper.learning_rate = times(hyper.learning_rate, route.learning_rate_scale)
    if route.weight_decay is not None:
        hyper.weight_decay = route.weight_decay
    hyper.decay = 0.0
    if mode in ("decoupled", "cautious") and route.weight_decay != 0:
        hyper.decay = hyper.learning_rate * hyper.weight_decay
    return hyper


def with_decay(
    values: Tensor, weight: Tensor, hyper: Hypers, touched: Tensor | None
) -> Tensor:
    """Adds coupled decay to a gradient."""
    if is_exactly(hyper.weight_decay, 0.0):
        return values
    decayed = values + hyper.weight_decay * weight
    return decayed if touched is None else _where_rows(touched, decayed, values)


def _constrained(entry: Parameter, weight: Tensor) -> Tensor:
    if entry.constraint is None:
        return weight
    return cast(entry.constraint(weight), entry.working)


def _conditioned(
    chunk: Chunk,
    gradients: Sequence[Gradient],
    weights: Sequence[Tensor],
    hyper: Hypers,
    context: Context,
    mode: str,
) -> list[Tensor]:
    """Scales, clips and adds coupled decay, in the order that `mode` names."""
    working = chunk.first.working
    scale = cast(context.scale, working)
    result = [times(cast(g.values, working), scale) for g in gradients]

    def decayed() -> list[Tensor]:
        return [
            with_decay(values, weight, hyper, gradient.touched)
            for values, weight, gradient in zip(result, weights, gradients)
        ]

    if mode == "decay_then_clip":
        result = decayed()
    if context.clip_value is not None:
        limit = cast(context.clip_value, working)
        result = [ops.clip(g, -limit, limit) for g in result]
    elif context.clip_factors:
        factors = [context.clip_factors[i] for i in range(len(result))]
        result = [times(g, cast(f, working)) for g, f in zip(result, factors)]
    return decayed() if mode == "clip_then_decay" else result


def _decoded(first: Parameter, stored: Columns, paths: FastPaths) -> Columns:
    state = {}
    for key, format_ in first.formats.items():
        state[key] = stored[key]
        if format_.dtype != first.working:
            scales = stored.get(key + storage.SCALE) or [None] * len(
                stored[key]
            )
            state[key] = [
                format_.decode(x, scale, first.working, paths)
                for x, scale in zip(stored[key], scales)
            ]
    return state


def _encoded(
    chunk: Chunk,
    state: Columns,
    gradients: Sequence[Gradient],
    number: Tensor,
    paths: FastPaths,
) -> Columns:
    new = dict(state)
    for stream, (key, format_) in enumerate(chunk.first.formats.items()):
        if format_.dtype == chunk.first.working:
            continue
        pairs = [
            format_.encode(x, Noise.like(x, number, stream, g.rows), paths)
            for x, g in zip(state[key], gradients)
        ]
        new[key] = [stored for stored, _ in pairs]
        if format_.scales:
            new[key + storage.SCALE] = [scale for _, scale in pairs]
    return new


def _where_rows(touched: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return ops.where(per_row(touched, new), new, old)
