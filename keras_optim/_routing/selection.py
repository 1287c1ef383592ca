"""Selecting weights by pattern, by variable or by layer."""

import dataclasses
import difflib
import fnmatch
import itertools
import warnings
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import keras

from keras_optim import _checks as checks
from keras_optim._routing.roles import Named
from keras_optim._routing.roles import Role
from keras_optim._types import Variable


def matches(pattern: str, path: str) -> bool:
    """Whether the glob matches whole, consecutive segments of the path."""
    globs, segments = pattern.strip("/").split("/"), path.split("/")
    return any(
        all(map(fnmatch.fnmatchcase, segments[start:], globs))
        for start in range(len(segments) - len(globs) + 1)
    )


class Candidates:
    """The weights that an optimizer is being built for.

    `frozen` are the model's other weights, where the model is known. `roles`
    keeps the result of `Router.roles`.
    """

    def __init__(
        self,
        weights: Sequence[Variable],
        key_of: Callable[[Variable], Any],
        frozen: Sequence[Variable] = (),
    ) -> None:
        self.frozen = frozen
        self.roles: list[Role] | None = None
        self.weights = weights
        self.named = [Named.of(weight) for weight in weights]
        self.paths = [weight.path for weight in self.named]
        self._key_of = key_of
        self._indices = {key_of(w): i for i, w in enumerate(weights)}

    def by_pattern(self, pattern: str) -> set[int]:
        return {
            i for i, path in enumerate(self.paths) if matches(pattern, path)
        }

    def by_object(self, target: Any) -> set[int]:
        if _is_predicate(target):
            return {i for i, w in enumerate(self.weights) if target(w)}
        keys = map(self._key_of, _weights_of(target))
        return {self._indices[key] for key in keys if key in self._indices}

    def nothing_matches(self, pattern: str) -> str:
        def likeness(path: str) -> float:
            parts = (path, *path.split("/"))
            return max(
                difflib.SequenceMatcher(None, pattern, p).ratio() for p in parts
            )

        closest = sorted(dict.fromkeys(self.paths), key=likeness, reverse=True)
        return (
            f"The pattern {pattern!r} matches no trainable variable. A pattern "
            "is a glob over whole path segments, and paths omit the names of "
            f"functional models. The closest paths are {closest[:3]}. If it "
            "names frozen weights, pass the layer instead."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """Patterns and objects that pick weights.

    Attributes:
        paths: Stands in for objects that were saved, or dropped at build.
    """

    patterns: tuple[str, ...] = ()
    objects: tuple[Any, ...] = ()
    paths: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, match: Any) -> "Selection":
        items = list(match) if isinstance(match, list | tuple) else [match]
        patterns = [x for x in items if isinstance(x, str) and x]
        objects = [
            x
            for x in items
            if isinstance(x, keras.Layer) or is_variable(x) or _is_predicate(x)
        ]
        if len(patterns) + len(objects) < len(items):
            raise checks.invalid(
                name,
                "a pattern, variable, layer or predicate, or a list of them",
                match,
            )
        return cls(tuple(patterns), tuple(objects))

    def select(self, candidates: Candidates) -> set[int]:
        """The selected indices. Raises for an item that selects none."""
        chosen: set[int] = set()
        for pattern in self.patterns:
            found = candidates.by_pattern(pattern)
            if not (
                found
                or any(matches(pattern, w.path) for w in candidates.frozen)
            ):
                raise ValueError(candidates.nothing_matches(pattern))
            chosen |= found
        for target in filter(_is_predicate, self.objects):
            found = candidates.by_object(target)
            if not (found or any(map(target, candidates.frozen))):
                raise ValueError(
                    f"The predicate {target!r} is true of no trainable "
                    "variable."
                )
            chosen |= found
        for target in itertools.filterfalse(_is_predicate, self.objects):
            weights = _weights_of(target)
            is_frozen = weights and not any(w.trainable for w in weights)
            if not (found := candidates.by_object(target)) and not is_frozen:
                raise ValueError(
                    f"'{target.name}' holds none of the optimizer's variables. "
                    "Is it part of the model that is trained?"
                )
            chosen |= found
        return chosen | self.by_saved_paths(candidates)

    def by_saved_paths(self, candidates: Candidates) -> set[int]:
        saved = set(self.paths)
        found = {i for i, path in enumerate(candidates.paths) if path in saved}
        if len(found) != len(self.paths):
            warnings.warn(
                f"The optimizer's config names {len(self.paths)} weights that "
                "were passed as layers or variables, but their paths match "
                f"{len(found)} weights of this model. Check "
                f"`optimizer.summary()`. The paths: {list(self.paths)}",
                stacklevel=2,
            )
        return found

    def without_objects(self, known: Sequence[Variable] = ()) -> "Selection":
        """The same selection, holding no layer and no variable.

        Predicates stay, unless the weights are `known`.
        """
        paths, unbuilt, predicates = list(self.paths), [], []
        for target in self.objects:
            if not _is_predicate(target):
                weights = _weights_of(target)
                paths += [Named.of(w).path for w in weights if w.trainable]
                unbuilt += [] if weights else [target.name]
            elif known:
                paths += [Named.of(w).path for w in known if target(w)]
            else:
                predicates.append(target)
        patterns = (*self.patterns, *unbuilt)
        return Selection(patterns, tuple(predicates), tuple(paths))

    def to_config(self) -> dict[str, list[Any]]:
        plain = self.without_objects()
        config = {"patterns": list(plain.patterns), "paths": list(plain.paths)}
        if plain.objects:
            config["predicates"] = list(
                map(keras.saving.serialize_keras_object, plain.objects)
            )
        return config

    @classmethod
    def from_config(
        cls, config: dict[str, list[Any]], custom_objects: Any = None
    ) -> "Selection":
        predicates = tuple(
            keras.saving.deserialize_keras_object(x, custom_objects)
            for x in config.get("predicates", ())
        )
        return cls(
            tuple(config["patterns"]), predicates, tuple(config["paths"])
        )


def _is_predicate(value: Any) -> bool:
    """Whether it is a function. Layers, modules and classes do not count."""
    return (
        callable(value)
        and not hasattr(value, "trainable")
        and not (isinstance(value, type) or hasattr(value, "parameters"))
    )


def is_variable(value: Any) -> bool:
    """Whether this is a Keras variable or a backend's own."""
    return all(
        hasattr(value, name) for name in ("assign", "trainable", "shape")
    )


def _weights_of(target: Any) -> list[Variable]:
    return target.weights if isinstance(target, keras.Layer) else [target]
