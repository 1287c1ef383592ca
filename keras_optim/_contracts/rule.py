"""What an update rule is, and the table of rules by name."""

import dataclasses
import inspect
from collections.abc import Callable
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from typing import ClassVar
from typing import Literal
from typing import TypeAlias

import keras

from keras_optim._api import arguments as settings
from keras_optim._contracts.view import MatrixView
from keras_optim._types import Columns
from keras_optim._types import Orthogonalize
from keras_optim._types import Scalar
from keras_optim._types import Shape
from keras_optim._types import Tensor

State: TypeAlias = dict[str, Tensor]
Hypers: TypeAlias = SimpleNamespace


@dataclasses.dataclass(frozen=True)
class Slot:
    """One tensor of a rule's state.

    Attributes:
        kind: `"signed"` and `"squared"` (a second moment) follow
            `state_dtype`. `"exact"` stays in the working type.
        shape: None for the weight's own. Other shapes must be `"exact"`.
        initial: The value of every entry at the start, or `"identity"`.
    """

    kind: Literal["signed", "squared", "exact"]
    shape: Shape | None = None
    initial: float | Literal["identity"] = 0.0


class Rule:
    """The arithmetic of one optimizer, as pure functions of tensors.

    A rule sees gradients that are already summed, scaled and clipped, and
    state in the working type. Decay and all else is the shared step's job.
    """

    family: ClassVar[str]
    """Rules of one family keep the same state and share fast paths."""

    hyperparameters: ClassVar[tuple[str, ...]] = ()
    """What `hyper` holds beside `learning_rate` and `decay`."""

    on_matrices: ClassVar[bool] = False
    elementwise: ClassVar[bool] = True
    orthogonalizes: ClassVar[bool] = False

    decomposes: ClassVar[bool] = False
    """Whether `update` calls an eigensolver."""

    is_entangled = False
    """Whether the next value of one slot needs the old value of another."""

    branches: ClassVar[bool] = False
    """Whether `tick` returns flags on which `update` branches."""

    lazy = False
    """Whether rows that a gradient does not touch are left alone."""

    clock: dict[str, float] = {}
    """Scalars that `tick` advances once per update, and their start."""

    shared_clock = True
    """Whether one clock serves all weights, or each has its own."""

    keras_order: tuple[tuple[str, ...], ...] | None = None
    """The slots as Keras's class saves them: group by group, then by weight."""

    def __init__(self, options: "Options") -> None:
        """Reads the options that shape the rule."""

    def slots(self, layout: MatrixView) -> dict[str, Slot]:
        raise NotImplementedError

    def tick(self, clock: State, hyper: Hypers) -> State:
        """Returns the next clock, and whatever else `hyper` should hold."""
        return {}

    def update(
        self, gradient: Tensor, state: State, hyper: Hypers, layout: MatrixView
    ) -> tuple[Tensor, State]:
        """Returns the step to subtract from the weight, and the next state."""
        raise NotImplementedError

    def update_all(
        self,
        gradients: Sequence[Tensor],
        state: Columns,
        hyper: Hypers,
        layouts: Sequence[MatrixView],
        orthogonalize: Orthogonalize,
    ) -> tuple[list[Tensor], Columns]:
        """`update` for a chunk. A rule that batches weights overrides this."""
        results = [
            self.update(g, {k: v[i] for k, v in state.items()}, hyper, layout)
            for i, (g, layout) in enumerate(zip(gradients, layouts))
        ]
        steps = [step for step, _ in results]
        return steps, {k: [new[k] for _, new in results] for k in state}

    def project(self, weight: Tensor, hyper: Hypers) -> Tensor:
        """Adjusts the weight after the step and the decay."""
        return weight

    def describe(self) -> str:
        """What `summary()` should add to the name of the fast path."""
        return ""

    def from_keras(self, state: State) -> State:
        """Converts the arrays that Keras's class saved for one weight."""
        return state

    def clock_after(self, updates: int, hyper: Hypers) -> dict[str, Scalar]:
        """The clock after that many updates with constant `hyper`."""
        return {}


class Options:
    """A rule's view of the settings of the optimizer that hosts it.

    An argument that the host lacks has the default of the rule's own class.
    """

    def __init__(self, host: Any, rule_name: str) -> None:
        self._host = host
        self._aliases = host._aliases(rule_name)
        self._owner = OPTIMIZERS[rule_name]

    def __getattr__(self, name: str) -> Any:
        if (hosted := self.hosted_as(name)) is not None:
            return getattr(self._host, hosted)
        default = inspect.signature(self._owner).parameters[name].default
        return settings.declared(self._owner)[name].convert(default)

    def hosted_as(self, name: str) -> str | None:
        """The host's name for the argument, if it has one."""
        name = self._aliases.get(name, name)
        return name if name in self._host._settings.values else None

    def uses(self, name: str) -> bool:
        """Whether a hyperparameter is on. If not, it has to stay off."""
        if (hosted := self.hosted_as(name)) is None:
            return bool(getattr(self, name))
        own = self._host._settings
        source = own.values[hosted]
        source.is_pinned_off = source.is_off and hosted not in own.held_on
        if not source.is_pinned_off:
            own.held_on.add(hosted)
        return not source.is_pinned_off

    def constant(self, name: str) -> float:
        """The default of a hyperparameter that the host lacks."""
        return float(getattr(self, name) or 0.0)

    def product_dtype(self, dtype: str) -> str:
        """Resolves `"auto"` to the fastest safe type for matrix products."""
        return (
            self._host._engine.paths.product_dtype if dtype == "auto" else dtype
        )


OPTIMIZERS: dict[str, Any] = {}
"""The class behind each name that `Group(rule=...)` takes."""


def export(name: str, rule: type[Rule]) -> Callable[[Any], Any]:
    """Registers an optimizer class with Keras, and its rule under `name`."""

    def register(cls: Any) -> Any:
        cls._rule_name, cls._rule_class = name, rule
        OPTIMIZERS[name] = cls
        # Saved files name the module, so it must be the public one.
        cls.__module__ = "keras_optim"
        return keras.saving.register_keras_serializable("keras_optim")(cls)

    return register
