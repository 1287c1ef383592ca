"""Follows the calls of one object's method, where Keras offers no hook."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from keras_optim import _keras_internals as internals


def after(target: Any, name: str, listener: Callable[[Any, Any], None]) -> None:
    """Calls `listener(target, argument)` after each `target.<name>(argument)`.

    It takes the place of any earlier listener.
    """
    internals.shadow(target, name, _Hook(target, name, listener))


class _Hook:
    """It does not keep its target alive, and a copy has no listener."""

    def __init__(
        self, target: Any, name: str, listener: Callable[[Any, Any], None]
    ) -> None:
        self._target, self._listener = weakref.ref(target), listener
        self._method = getattr(type(target), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        target = self._target()
        result = self._method(target, *args, **kwargs)
        self._listener(target, (*args, *kwargs.values())[0])
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._method, self._target())
