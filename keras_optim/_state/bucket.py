"""Chunks: weights that the step treats alike and updates together."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from keras_optim._backends.registry import FastPaths
from keras_optim._state import plan
from keras_optim._types import Variable

WEIGHT = "weight"
_NOT_THE_RULE_S = (
    plan.ACCUMULATOR,
    plan.TOUCHED,
    plan.AVERAGE,
    plan.HAS_AVERAGE,
)


@dataclasses.dataclass(eq=False)
class Chunk:
    """Entries with the same rule, rates, types and storage.

    Attributes:
        entries: The members. The first stands for what they share.
        columns: For the weight and each key of its state, every member's
            variable.
        is_encoded: Whether some state is not stored in the working type.
        is_entangled: Whether next values need each other's old values.
        needs_scratch: Whether an update stores more than the next values.
    """

    entries: list[plan.Parameter]

    def __post_init__(self) -> None:
        self.first = self.entries[0]
        self.indices = [e.index for e in self.entries]
        self.layouts = [e.route.layout for e in self.entries]
        self.is_constrained = any(e.constraint for e in self.entries)
        first, rule = self.first, self.first.rule
        self.is_encoded = any(
            f.dtype != first.working for f in first.formats.values()
        )
        self.is_entangled = (
            rule.is_entangled or rule.lazy or first.dtype != first.working
        )
        self.needs_scratch = (
            rule.on_matrices
            or self.is_encoded
            or self.is_entangled
            or self.is_constrained
        )
        # Chunks with equal signatures can share one traced function.
        self.signature = (
            _kind(self.first),
            tuple((e.route.layout, id(e.constraint)) for e in self.entries),
        )
        self.columns: dict[str, list[Variable]] = {
            WEIGHT: [e.weight for e in self.entries]
        }
        for key in self.first.state:
            if key not in _NOT_THE_RULE_S:
                self.columns[key] = [e.state[key] for e in self.entries]


def by_kind(entries: Iterable[plan.Parameter]) -> list[Chunk]:
    """One chunk, of any size, for each kind of entry."""
    kinds: dict[Any, list[plan.Parameter]] = {}
    for entry in entries:
        kinds.setdefault(_kind(entry), []).append(entry)
    # A registered fast path is the one foreign call in a step. If it fails,
    # it should do so before an eager backend has written any weight.
    return sorted(
        map(Chunk, kinds.values()),
        key=lambda chunk: not chunk.first.rule.orthogonalizes,
    )


def cut(kind: Chunk, paths: FastPaths) -> list[Chunk]:
    """Cuts `kind` into chunks of up to `chunk_size` values, or one weight.

    Where devices share the orthogonalisation, each gets that much.
    """
    sizes = [max(math.prod(entry.shape), 1) for entry in kind.entries]
    # Under XLA only products gain from a batch.
    limit = 1 if paths.compiles else paths.chunk_size
    if kind.first.rule.orthogonalizes:
        each = max(paths.chunk_size // sizes[0], 1)
        limit = each * sizes[0] * paths.devices
    chunks = []
    start = filled = 0
    for i, count in enumerate(sizes):
        if i > start and filled + count > limit:
            chunks.append(Chunk(kind.entries[start:i]))
            start, filled = i, 0
        filled += count
    return [*chunks, Chunk(kind.entries[start:])]


def _kind(entry: plan.Parameter) -> Any:
    rule, route = entry.rule, entry.route
    if rule.lazy or not rule.shared_clock or entry.is_overwritten:
        return entry.index
    return (
        route.rule,
        route.learning_rate_scale,
        route.weight_decay,
        route.layout if rule.on_matrices else None,
        entry.dtype,
        tuple(entry.formats.items()),
    )
