"""An argument that selects weights."""

from collections.abc import Sequence
from typing import Any

from keras_optim import _checks as checks
from keras_optim._arguments.arguments import Option
from keras_optim._routing.selection import Selection


class Match(Option):
    """An option that takes what `Group.match` does, or one of some `words`.

    `Weight.matches` holds its name for the weights that it selects. `True`
    selects all, and `False` and the words none.

    Example:

    >>> class Mine(rules.Optimizer):
    ...     slow = rules.Match(default=False)
    """

    def __init__(self, words: Sequence[str] = (), default: Any = None) -> None:
        super().__init__(default=default)
        self.words = words
        self.allowed = (
            f"{''.join(f'{x!r}, ' for x in words)}True, False, or a selection "
            "of weights: a pattern, variable, layer or predicate, or a list of "
            "them"
        )

    def convert(self, value: Any) -> Any:
        if self._is_plain(value) or isinstance(value, Selection):
            return value
        try:
            selection = Selection.of(self.name, value)
        except ValueError:
            raise checks.invalid(self.name, self.allowed, value) from None
        return selection if selection.objects else list(selection.patterns)

    def selection(self, value: Any) -> Selection | None:
        """None if `value` is a boolean or a word."""
        if isinstance(value, list):
            return Selection(tuple(value))
        return value if isinstance(value, Selection) else None

    def serialize(self, value: Any) -> Any:
        return value.to_config() if isinstance(value, Selection) else value

    def deserialize(self, saved: Any, custom_objects: Any) -> Any:
        if isinstance(saved, dict):
            return Selection.from_config(saved, custom_objects)
        return saved

    def _is_plain(self, value: Any) -> bool:
        return isinstance(value, bool) or (
            isinstance(value, str) and value in self.words
        )
