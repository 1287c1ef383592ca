"""What an update rule is, and the table of rules by name."""

import dataclasses
from collections.abc import Callable
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any
from typing import ClassVar
from typing import Literal
from typing import Protocol
from typing import TypeAlias

from keras_optim import _checks as checks
from keras_optim._contracts.view import MatrixView
from keras_optim._types import Coefficients
from keras_optim._types import Scalar
from keras_optim._types import Shape
from keras_optim._types import State
from keras_optim._types import Tensor

Scope: TypeAlias = Literal["entry", "row", "matrix", "tensor"]


@dataclasses.dataclass(frozen=True)
class Slot:
    """One tensor of a rule's state.

    Attributes:
        kind: `"signed"` and `"squared"` follow `state_dtype`. Choose
            `"squared"` for a second moment: it is never negative, and it is
            never rounded to zero. `"exact"` stays in the compute dtype.
        shape: None for the weight's own. Other shapes are always exact.
            `()` is one number for the weight. Under the scopes `"entry"` and
            `"row"` a rule may see only a part of the weight, so that number's
            next value must not depend on the entries.
        initial: The value of every entry at the start, `"identity"` for a
            stack of identity matrices, `"weight"` for the weight as the first
            update finds it, or `"build"` for a number that the optimizer's
            `initial_state` chooses. That needs the shape `()`.

    Example:

    >>> slots = {"velocity": rules.Slot("squared", initial=0.1)}
    """

    kind: Literal["signed", "squared", "exact"] = "signed"
    shape: Shape | None = None
    initial: float | Literal["identity", "weight", "build"] = 0.0

    def __post_init__(self) -> None:
        checks.one_of("signed", "squared", "exact")("kind", self.kind)
        if isinstance(self.initial, str):
            checks.one_of("identity", "weight", "build")(
                "initial", self.initial
            )
        else:
            is_squared = self.kind == "squared"
            check = checks.NON_NEGATIVE if is_squared else checks.FINITE
            check("initial", self.initial)
        if self.shape is not None:
            if self.initial == "weight":
                raise checks.invalid(
                    "shape", "None to start from the weight", self.shape
                )
            object.__setattr__(self, "shape", tuple(self.shape))
        if self.initial == "build" and self.shape != ():
            raise checks.invalid("shape", "() to be set at build", self.shape)
        if self.shape is not None or self.initial == "identity":
            object.__setattr__(self, "kind", "exact")


class Hypers:
    """A rule's hyperparameters in one update, by name.

    Beside those below, it holds each `Hyper` of the rule's class and all that
    `Rule.tick` returned. A value is a scalar tensor or a Python number.

    Attributes:
        learning_rate: The rate, scaled for the weight's group.
        weight_decay: The decay of the weight's group.
        decay: The share of the weight that decoupled decay takes away. It is
            0 where the decay goes into the gradient.
        may_decay: 0 if the weight is excluded from decay, and else 1.

    Example:

    >>> rules.Hypers({"learning_rate": 0.5}).learning_rate
    0.5
    """

    learning_rate: Scalar
    weight_decay: Scalar
    decay: Scalar
    may_decay: Scalar

    def __init__(self, values: Mapping[str, Scalar]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Scalar:
        raise AttributeError(
            f"`hyper` has no `{name}`. Declare it as a `rules.Hyper` in the "
            f"optimizer's class, or return it from `tick`. It has: "
            f"{sorted(vars(self))}"
        )


class Options(Protocol):
    """The arguments of a rule's class, as some of the weights get them."""

    def __getattr__(self, name: str) -> Any: ...

    def uses(self, name: str) -> bool:
        """Whether a `Hyper` is not 0. One that is 0 must then stay 0."""


class Rule:
    """The arithmetic of one optimizer, as pure functions in `keras.ops`.

    A rule sees gradients that are already summed, scaled and clipped, and
    tensors in float32 (float64 for float64 weights). All else is the job of
    the step that every optimizer shares.

    Args:
        options: The arguments of the rule's class, as attributes.

    Attributes:
        scope: What the rule has to see at once. With `"entry"`, each entry's
            result depends on that entry alone, so tensors may come in any
            arrangement. With `"row"` the same holds for each index of the
            first axis, and with `"matrix"` for each of `view.matrices`.
            Weights that are no hidden matrices then get AdamW.
        lazy: Whether rows that a gradient does not touch are left alone. This
            needs the scope `"entry"` or `"row"`.
        owns_decay: Whether `update` deals with decoupled decay itself.
        clock: The rule's step counters, such as the powers of its betas, with
            their first values. `tick` advances them once per update.
        optional_clock: The entries of a shared clock that stored runs may lack.
            They then take their first values, which have to be 0.
        shared_clock: Whether one clock serves all weights. If not, each counts
            the updates in which it had a gradient.
        largest_gradient: A step is skipped if the norm of a clipped gradient
            is above this. The default leaves room for squares in float32.
        holds_rate: Whether the state depends on the learning rate. It is then
            not loaded into an optimizer with another rate.
        optional_slots: The slots whose presence does not change what the others
            mean. If a file lacks or adds any other, all start fresh.
        float32_slots: The slots that stay in float32 under any `state_dtype`.
            Unlike with `Slot("exact")`, checkpoints that hold them in low bits
            open from every kind of store.
        shown_slots: Scalar slots that `summary()` shows for each weight.
        offset_slots: The slots that hold the distance from the weight to some
            point, such as an average. They go back to 0 when a user replaces
            the weight.
        keras_order: The slots as Keras's class of this name saves them: tuple
            by tuple, and within one by weight. None if there is no such class.
        keras_names: That class's names for the slots, where they differ.
        keras_clock: The entries of the clock that it saves after those.

    Example:

    >>> class SignRule(rules.Rule):
    ...     scope = "entry"
    ...
    ...     def update(self, weight, gradient, state, hyper, view):
    ...         return hyper.learning_rate * keras.ops.sign(gradient), {}
    """

    family: ClassVar[str]
    """The first name that the rule was registered under. Files hold it."""

    scope: ClassVar[Scope] = "tensor"
    lazy = False
    owns_decay = False
    clock: Mapping[str, float] = {}
    optional_clock: tuple[str, ...] = ()
    shared_clock = True
    largest_gradient = 1e18
    holds_rate = True
    optional_slots: tuple[str, ...] = ()
    float32_slots: tuple[str, ...] = ()
    shown_slots: tuple[str, ...] = ()
    offset_slots: tuple[str, ...] = ()
    keras_order: tuple[tuple[str, ...], ...] | None = None
    keras_names: Mapping[str, str] = {}
    keras_clock: tuple[str, ...] = ()

    def __init__(self, options: Options) -> None:
        self.options = options

    def slots(self, view: MatrixView) -> dict[str, Slot]:
        """The state of one weight, under any names."""
        return {}

    def tick(self, clock: State, hyper: Hypers) -> State:
        """Returns the next clock, and whatever else `hyper` should hold.

        A boolean among them is one that `rules.branch` may go by. For a shared
        clock, `hyper.gradient_norm` is the norm of all gradients in the
        previous update, before clipping. It is 0 if there was none.
        """
        return {}

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[Tensor, State]:
        """Returns the step to subtract from the weight, and the next state."""
        raise NotImplementedError(f"{type(self).__name__} needs an `update`.")

    def project(
        self, weight: Tensor, state: State, hyper: Hypers, view: MatrixView
    ) -> Tensor:
        """Adjusts the weight after the step and the decay."""
        return weight

    def constrain(
        self,
        weight: Tensor,
        state: State,
        hyper: Hypers,
        constraint: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, State]:
        """Applies the weight's constraint, if it has one, after `project`.

        Override it if the state holds other values of the weight.
        """
        return constraint(weight), state

    def evaluation_weight(
        self, weight: Tensor, state: State, hyper: Hypers
    ) -> Tensor:
        """What `averaged_weights()` holds in place of `weight`."""
        return weight

    def training_weight(
        self, weight: Tensor, state: State, hyper: Hypers
    ) -> Tensor:
        """The inverse of `evaluation_weight`.

        `callbacks.AveragedWeights` leaves that point in the model only if the
        clock has an entry `at_evaluation`. It sets that to 1 meanwhile, so that
        a saved model knows which of the two points it holds.
        """
        return weight

    def keras_shape(self, name: str, view: MatrixView) -> Shape | None:
        """The shape in which Keras's class saves `name`, if it does."""
        if (slot := self.slots(view).get(name)) is None:
            return None
        return view.shape if slot.shape is None else slot.shape

    def from_keras(self, state: State) -> State:
        """Converts the arrays that Keras's class saved for one weight."""
        return state

    def clock_after(self, updates: Scalar, hyper: Hypers) -> dict[str, Scalar]:
        """The clock after that many updates with constant `hyper`.

        It is asked when state comes from Keras's class, and when a user assigns
        `iterations`. In a compiled step `updates` is a float tensor. A method
        that raises a `TypeError` for that leaves the clock as it is.
        """
        return {}


def beta_powers(
    updates: Scalar, hyper: Hypers, *names: str
) -> dict[str, Scalar]:
    """For `clock_after`: each `<name>_power`, unless the beta is a function.

    Example:

    >>> rules.beta_powers(2, rules.Hypers({"beta": 0.5}), "beta")
    {'beta_power': 0.25}
    """
    betas = {name: getattr(hyper, name) for name in names}
    return {
        f"{k}_power": x**updates for k, x in betas.items() if not callable(x)
    }


class OrthogonalRule(Rule):
    """A rule in parts: `before`, orthogonalisation, `after` and `finish`.

    The second part runs on the matrices of many weights at once, and devices
    share it. So such a rule has no `update`.

    Attributes:
        coefficients: One `(a, b, c)` for each Newton-Schulz iteration.
        dtype: The type to iterate in, or `"auto"` for the fastest safe one.
        after_slots: The slots that belong to `after`.
        finish_slots: The slots that belong to `finish`. Each has the weight's
            shape, or is a scalar. All other slots are those of `before`.

    Example:

    >>> class SpectralRule(rules.OrthogonalRule):
    ...     def before(self, gradient, state, hyper, view):
    ...         return gradient, {}
    ...
    ...     def after(self, blocks, state, hyper, view):
    ...         return [hyper.learning_rate for _ in blocks], {}
    """

    scope = "matrix"
    coefficients: Coefficients = ((3.4445, -4.775, 2.0315),) * 5
    dtype = "auto"
    after_slots: tuple[str, ...] = ()
    finish_slots: tuple[str, ...] = ()

    def before(
        self, gradient: Tensor, state: State, hyper: Hypers, view: MatrixView
    ) -> tuple[Tensor, State]:
        """Returns the direction, in the weight's shape, and the next state."""
        raise NotImplementedError(f"{type(self).__name__} needs a `before`.")

    def uses_strips(self, view: MatrixView) -> bool:
        """Whether `strip_width` applies to such a weight."""
        return True

    def strip_width(self, fan_in: int, fan_out: int) -> int | None:
        """The most rows or columns that are orthogonalised together.

        The shorter side of such a matrix (the inputs, if it is square) is cut
        into the fewest equal strips that are no wider, and zeros fill up the
        last. Each is normalised and orthogonalised by itself, which costs about
        `width / side` of the whole. `after` gets whole blocks, with the usual
        RMS. None leaves the matrix whole.
        """
        return None

    def after_reads(self, view: MatrixView) -> tuple[str, ...]:
        """The slots of `before` that `after` sees too, for such a weight.

        They have their new values, and `after` does not return them.
        """
        return ()

    def after(
        self,
        blocks: Sequence[Tensor],
        state: State,
        hyper: Hypers,
        view: MatrixView,
    ) -> tuple[list[Scalar], State]:
        """Returns a gain for each orthogonalised block, and the next state.

        The step is each block times its gain, which may have any shape that
        broadcasts against it.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an `after`.")

    def finish(
        self, weight: Tensor, step: Tensor, state: State, hyper: Hypers
    ) -> tuple[Tensor, State]:
        """Returns the step to subtract from the weight, and the next state.

        It works entry by entry, and returns scalar slots unchanged. `step` is
        the blocks times their gains, in the weight's shape. `project` and
        `constrain` then get the state of `after` and of `finish`.
        """
        return step, state


RULES: dict[str, type[Rule]] = {}
"""The rule behind each name that `Group(rule=...)` takes."""


def family_of(name: str) -> str:
    return RULES[name].family if name in RULES else name
