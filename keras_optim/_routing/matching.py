"""Finds which saved weight is which of today's.

Paths are neither unique nor stable: automatic names are numbered per process,
and their prefix depends on how the model was built. Order is stable, but
freezing takes weights out of it. So the surest evidence is tried first.
"""

import collections
import re
from collections.abc import Sequence
from typing import Any

from keras_optim._routing.roles import Named

Pairs = dict[int, int]
"""Maps the index of a weight here to its index in the file."""


def same_weights(
    current: Sequence[Named], saved: Sequence[Named], frozen: Sequence[bool]
) -> Pairs | None:
    """Pairs all weights, if they are the saved ones, or those not frozen."""
    for subset in _subsets(frozen):
        by_name = {saved[j]: j for j in subset}
        if len(by_name) == len(subset) == len(current) and set(current) == set(
            by_name
        ):
            return {i: by_name[weight] for i, weight in enumerate(current)}
    for subset in _subsets(frozen):
        if [_likeness(saved[j]) for j in subset] == list(
            map(_likeness, current)
        ):
            return dict(enumerate(subset))
    return None


def best_effort(
    current: Sequence[Named], saved: Sequence[Named], frozen: Sequence[bool]
) -> Pairs:
    """Pairs the weights that can be paired. Their shapes may differ."""
    if (pairs := same_weights(current, saved, frozen)) is not None:
        return pairs
    ours, theirs = list(map(_likeness, current)), list(map(_likeness, saved))
    if pairs := _only_embedding(ours, theirs):
        return pairs
    if pairs := _only_embedding(theirs, ours):
        return {i: j for j, i in pairs.items()}
    for subset in _subsets(frozen):
        # Equal names with other shapes mean the same model at another size.
        # Pairing them lets the caller report the conflict.
        if [theirs[j][0] for j in subset] == [names for names, _ in ours]:
            return dict(enumerate(subset))
    if pairs := _by_path(current, saved):
        return pairs
    for subset in _subsets(frozen):
        # The layers were renamed. Keras matches its layers by position too.
        if [saved[j].name for j in subset] == [
            weight.name for weight in current
        ]:
            return dict(enumerate(subset))
    return {}


def _subsets(frozen: Sequence[bool]) -> list[list[int]]:
    everything = list(range(len(frozen)))
    return [[j for j in everything if not frozen[j]], everything]


def _likeness(weight: Named) -> tuple[Any, Any]:
    names = tuple(re.sub(r"_\d+$", "", x) for x in (weight.layer, weight.name))
    return names, weight.shape


def _only_embedding(short: Sequence[Any], long: Sequence[Any]) -> Pairs:
    """Finds `short` in order within `long`, if there is exactly one way."""

    def earliest(items: Sequence[Any], places: range) -> list[int | None]:
        rest = iter(places)
        return [next((j for j in rest if long[j] == x), None) for x in items]

    first = earliest(short, range(len(long)))
    last = earliest(short[::-1], range(len(long))[::-1])[::-1]
    if first != last or None in first:
        return {}
    return {i: j for i, j in enumerate(first) if j is not None}


def _by_path(current: Sequence[Named], saved: Sequence[Named]) -> Pairs:
    """Pairs paths that are equal but for a prefix, where only one is."""
    by_ending = collections.defaultdict(list)
    for j, weight in enumerate(saved):
        by_ending[weight.layer, weight.name].append(j)
    pairs = {}
    for i, weight in enumerate(current):
        ours = f"/{weight.path}"
        alike = by_ending[weight.layer, weight.name]
        found = [j for j in alike if saved[j].path == weight.path] or [
            j
            for j in alike
            if ours.endswith(f"/{saved[j].path}")
            or saved[j].path.endswith(ours)
        ]
        if len(found) == 1:
            pairs[i] = found[0]
    uses = collections.Counter(pairs.values())
    return {i: j for i, j in pairs.items() if uses[j] == 1}
