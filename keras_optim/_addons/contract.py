"""`rules.check`: what every optimizer must do, tried on small weights."""

import functools
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_optim import _checks as checks
from keras_optim._base.optimizer import Optimizer
from keras_optim._contracts.rule import RULES
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._tensors import to_numpy

_SHAPES = {
    "matrix_0": (32, 48),
    "matrix_1": (32, 48),
    "matrix_2": (32, 48),
    "experts": (2, 12, 8),
    "bias": (48,),
}
_STEPS = 4
Arrays = Sequence[np.ndarray]
Make = Callable[..., Optimizer]


def check(optimizer: type[Optimizer], **arguments: Any) -> None:
    """Runs an optimizer through its contract, on the active backend.

    Its declared scope must hold, the fast path must agree with the plain one,
    a skipped step must change nothing, and a run must resume bit for bit, with
    8-bit state and averaging too.

    Args:
        optimizer: A class that `rules.register` has decorated.
        **arguments: For its constructor.

    Raises:
        AssertionError: It lists what failed.

    Example:

    >>> rules.check(SGD, momentum=0.9)
    """
    if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
        raise checks.invalid(
            "optimizer", "a subclass of `rules.Optimizer`", optimizer
        )
    make = functools.partial(optimizer, **arguments)
    rule = RULES[make()._handle().rule_name]
    # A fast orthogonalisation is done in 16 bits.
    tolerance = 0.05 if issubclass(rule, OrthogonalRule) else 1e-3
    low_bit = functools.partial(make, state_dtype="sfp8", use_ema=True)
    trials: dict[str, Callable[[], None]] = {
        f"scope={rule.scope!r}": lambda: _scope_holds(make, rule.scope),
        "fast against plain": lambda: _paths_agree(make, tolerance),
        "skip": lambda: _skips(make),
        "resume": lambda: _resumes(make),
        "resume with 8-bit state": lambda: _resumes(low_bit),
    }
    failures = []
    for name, trial in trials.items():
        try:
            trial()
        except Exception as error:  # A user's rule may fail in any way.
            failures.append((f"- {name}: {error}", error))
    if failures:
        lines = [f"{optimizer.__name__} breaks the contract of an optimizer."]
        lines += [line for line, _ in failures]
        raise AssertionError("\n".join(lines)) from failures[0][1]


class _Run:
    """An optimizer with weights of its own."""

    def __init__(
        self, optimizer: Optimizer, names: Sequence[str], starts: Arrays
    ) -> None:
        self.optimizer, self.starts = optimizer, starts
        self.weights = [
            keras.Variable(x, dtype="float32", name=name)
            for name, x in zip(names, starts)
        ]
        optimizer.build(self.weights)

    def train(self, gradients: Sequence[Arrays], skip: Any = None) -> "_Run":
        for arrays in gradients:
            tensors = list(map(keras.ops.convert_to_tensor, arrays))
            self.optimizer.apply(tensors, self.weights, skip=skip)
        return self

    def values(self) -> list[np.ndarray]:
        return [to_numpy(weight).copy() for weight in self.weights]

    def updates(self) -> list[np.ndarray]:
        return [x - start for x, start in zip(self.values(), self.starts)]

    def all_but_skips(self) -> list[np.ndarray]:
        plan = self.optimizer._handle().plan
        assert plan is not None
        notes = (plan.counters.skipped_steps, *plan.statistics, *plan.tracking)
        left_out = set(map(id, notes))
        state = [v for v in self.optimizer.variables if id(v) not in left_out]
        return self.values() + [to_numpy(v).copy() for v in state]


def _data(shapes: Sequence[tuple[int, ...]]) -> tuple[Arrays, list[Arrays]]:
    """Weights, and gradients whose size differs from row to row."""
    random = np.random.default_rng(0)

    def draw(shape: tuple[int, ...], size: float) -> np.ndarray:
        rows = np.linspace(size, 3 * size, shape[0])
        return (random.normal(size=shape[::-1]) * rows).T.astype("float32", "C")

    gradients: list[Arrays] = [
        [draw(s, 1) for s in shapes] for _ in range(_STEPS)
    ]
    return [draw(shape, 0.01) for shape in shapes], gradients


def _scope_holds(make: Make, scope: str) -> None:
    if scope == "tensor":
        return
    (start,), gradients = _data([(2, 8, 8)])
    pieces = {"entry": (16, 8), "row": (2, 1, 8, 8), "matrix": (2, 8, 8)}[scope]
    names = [f"matrix_{i}" for i in range(pieces[0])]
    whole = _Run(make(fast_path=False), ["experts"], [start]).train(gradients)
    apart = _Run(make(fast_path=False), names, list(start.reshape(pieces)))
    apart.train([list(g.reshape(pieces)) for (g,) in gradients])
    _compare(
        [np.reshape(apart.updates(), start.shape)],
        whole.updates(),
        1e-3,
        "a weight's update changes when the weight is cut into such parts, so "
        "the rule needs a wider scope",
    )


def _paths_agree(make: Make, tolerance: float) -> None:
    starts, gradients = _data(list(_SHAPES.values()))
    fast, plain = (
        _Run(make(fast_path=path), list(_SHAPES), starts).train(gradients)
        for path in ("auto", False)
    )
    _compare(fast.updates(), plain.updates(), tolerance, "the updates differ")


def _skips(make: Make) -> None:
    starts, gradients = _data(list(_SHAPES.values()))
    run = _Run(make(), list(_SHAPES), starts).train(gradients[:1])
    before = run.all_but_skips()
    run.train([[g * np.float32("nan") for g in gradients[1]]])
    run.train(gradients[1:2], skip=True)
    _compare(run.all_but_skips(), before, 0, "a skipped step changed values")


def _resumes(make: Make) -> None:
    starts, gradients = _data(list(_SHAPES.values()))
    first = _Run(make(), list(_SHAPES), starts).train(gradients[:2])
    saved: dict[str, Any] = {}
    first.optimizer.save_own_variables(saved)
    copy = type(first.optimizer).from_config(first.optimizer.get_config())
    copy.load_own_variables({key: x.copy() for key, x in saved.items()})
    second = _Run(copy, list(_SHAPES), first.values()).train(gradients[2:])
    _compare(
        second.values(),
        first.train(gradients[2:]).values(),
        0,
        "the resumed run differs. Is all state in slots and the clock?",
    )


def _compare(
    actual: Arrays, expected: Arrays, tolerance: float, problem: str
) -> None:
    for x, y in zip(actual, expected, strict=True):
        x, y = x.astype("float64"), y.astype("float64")
        if not (np.isfinite(x).all() and np.isfinite(y).all()):
            raise AssertionError("finite gradients gave values that are not")
        if np.linalg.norm(x - y) > tolerance * np.linalg.norm(y):
            raise AssertionError(problem)
