"""Paths: each device has an ordered list of ways to run a pass."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Sequence
from collections.abc import Sized
from typing import TypeVar

from keras import ops

from keras_optim import _checks as checks
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.primitives import Primitives
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._contracts.store import Store
from keras_optim._linalg import newton_schulz
from keras_optim._linalg import norms
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._step.kernels import Kernel
from keras_optim._step.kernels import NormKernel
from keras_optim._step.kernels import PassKernel
from keras_optim._step.measure import Measure
from keras_optim._step.passes import Pass
from keras_optim._types import Orthogonalize
from keras_optim._types import Tensor

Bind = Callable[[Pass, Sequence[Parameter]], list[Kernel]]
_Made = TypeVar("_Made")


class Unsuited(Exception):
    """Raised where a path does not cover a case, so that a later one does."""


@dataclasses.dataclass(frozen=True)
class Registered:
    """The primitives that a user has registered, and that fit."""

    orthogonalize: Orthogonalize | None = None
    symmetric_product: newton_schulz.SymmetricProduct | None = None


class Path:
    """One way to run passes.

    Attributes:
        reaches_all: Whether, in the call that is `running`, no kernel of this
            path has to fall back.
    """

    reaches_all = True

    def __init__(self, kernels: "Kernels") -> None:
        self.kernels = kernels

    def bind(
        self, pass_: Pass, weights: Sequence[Parameter], fallback: Bind
    ) -> list[Kernel]:
        """Kernels for those of `weights` that this path serves.

        The next path gets the others. `fallback` binds on the later paths, for
        a kernel that wraps theirs, or needs them for some calls.
        """
        raise NotImplementedError

    def running(
        self, store: Store, gradients: Gradients
    ) -> contextlib.AbstractContextManager[None]:
        """What has to be done before and after each eager call of the step."""
        return contextlib.nullcontext()


class Plain(Path):
    """Serves every weight, one at a time. Each list ends in such a path."""

    @property
    def engine(self) -> str:
        """What runs the step, for `summary()`."""
        return "none (plain keras.ops)"

    def bind(
        self, pass_: Pass, weights: Sequence[Parameter], fallback: Bind
    ) -> list[Kernel]:
        if isinstance(pass_, Measure):
            return [NormKernel(pass_, weights, self.norms)]
        return self.bind_dense(pass_, weights)

    def bind_dense(
        self, pass_: Pass, weights: Sequence[Parameter]
    ) -> list[Kernel]:
        return [PassKernel(pass_, [p]) for p in weights]

    def bind_sparse(
        self, pass_: Pass, weights: Sequence[Parameter]
    ) -> list[Kernel]:
        """Binds for sparse gradients, which only the last path serves."""
        if isinstance(pass_, Measure):
            return [NormKernel(pass_, weights, self.norms)]
        return [PassKernel(pass_, [p]) for p in weights]

    def norms(self, store: Store, tensors: Sequence[Tensor]) -> Tensor:
        """The norm of each tensor, as a vector."""
        dtype = self.kernels.plan.dtype
        return ops.concatenate(
            [
                norms.of_each([store.whole(x)], dtype, store.cond)
                for x in tensors
            ]
        )


@dataclasses.dataclass(eq=False)
class Kernels:
    """Binds the passes of one optimizer, each on the first path that fits.

    Paths go by sizes and options alone. So a resumed run gets the same kernels,
    and rounds as the first one did.

    Attributes:
        primitives: Those of the active backend.
        plan: The optimizer's weights, state and options.
        make_paths: Returns the list, fastest first.
        device: `"cpu"`, `"gpu"`, or another kind.
        is_fast: Whether the optimizer uses the fast path.
        product_dtype: The fastest safe type for matrix products on the device.
        chunk_size: How many values are orthogonalised at a time.
        replicas: The devices that share that work.
        registered: The user's primitives.
        is_required: Whether to raise, rather than fall back to a slower path.
    """

    primitives: Primitives
    plan: Plan
    make_paths: Callable[["Kernels"], list[Path]]
    device: str = "cpu"
    is_fast: bool = False
    product_dtype: str = "float32"
    chunk_size: int = 1
    replicas: Sized | None = None
    registered: Registered = Registered()
    is_required: bool = False
    _failed: set[str] = dataclasses.field(default_factory=set, init=False)

    @functools.cached_property
    def paths(self) -> list[Path]:
        return self.make_paths(self)

    @property
    def last(self) -> Plain:
        assert isinstance(self.paths[-1], Plain)
        return self.paths[-1]

    def bind(
        self, pass_: Pass, weights: Sequence[Parameter], start: int = 0
    ) -> list[Kernel]:
        """The kernels that together run `pass_` on `weights`."""
        if not weights:
            return []
        fallback = functools.partial(self.bind, start=start + 1)
        own = self.paths[start].bind(pass_.of(weights[0]), weights, fallback)
        served = {p.index for kernel in own for p in kernel.parameters}
        rest = [p for p in weights if p.index not in served]
        return own + fallback(pass_, rest)

    @contextlib.contextmanager
    def running(self, store: Store, gradients: Gradients) -> Iterator[None]:
        """`Path.running` of every path."""
        with contextlib.ExitStack() as stack:
            for path in self.paths:
                stack.enter_context(path.running(store, gradients))
            yield

    def dtype_for(self, rule: OrthogonalRule, compute_dtype: str) -> str:
        """The type in which Newton-Schulz iterates.

        Under "auto", float64 weights keep their precision. Coefficients that
        would diverge after a small rounding error do not run in 16 bits.
        """
        if rule.dtype != "auto":
            return rule.dtype
        if compute_dtype == "float64" or checks.diverges(
            rule.coefficients, 2**-7
        ):
            return compute_dtype
        return self.product_dtype

    def attempt(self, what: str, make: Callable[[], _Made]) -> _Made | None:
        """Returns `make()`, or None if `what` fails or has failed before.

        The first failure warns, or raises if the fast path is required.
        `Unsuited` is not a failure, and is left to the caller.
        """
        if what in self._failed:
            return None
        try:
            return make()
        except Unsuited:
            raise
        except Exception as error:  # Compilers fail in many ways.
            problem = f"{what} cannot be used ({type(error).__name__}: {error})"
            if self.is_required:
                raise RuntimeError(
                    f"{problem}. Use `fast_path='auto'` to go on without."
                ) from error
            warnings.warn(f"{problem}. A slower path runs.", stacklevel=2)
            self._failed.add(what)
            return None

    def describe(self, updates: Sequence[Kernel]) -> str:
        """Names the engine, and the ways in which these kernels run."""
        labels = (x for kernel in updates for x in kernel.label.split("; "))
        ways = "; ".join(dict.fromkeys(filter(None, labels)))
        return self.last.engine + f" ({ways})" * bool(ways)
