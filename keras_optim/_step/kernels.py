"""The plain kernels, and `Kernels`, to which a backend adds faster ones."""

import dataclasses
import warnings
from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Sequence
from collections.abc import Sized
from typing import TypeVar

from keras import ops

from keras_optim import _checks as checks
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Kernel
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._contracts.store import Store
from keras_optim._linalg import newton_schulz
from keras_optim._linalg import norms
from keras_optim._state.bucket import Bucket
from keras_optim._state.bucket import Rates
from keras_optim._state.bucket import by_view
from keras_optim._state.bucket import chunked
from keras_optim._state.bucket import grouped
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._step import sparse
from keras_optim._step import stacks
from keras_optim._step.measure import MEASURED
from keras_optim._step.measure import Measure
from keras_optim._step.measure import MeasureDecayed
from keras_optim._step.measure import Meter
from keras_optim._step.orthogonalize import After
from keras_optim._step.orthogonalize import Before
from keras_optim._step.orthogonalize import block_key
from keras_optim._step.passes import Pass
from keras_optim._step.update import Update
from keras_optim._tensors import shape_of
from keras_optim._types import Coefficients
from keras_optim._types import Orthogonalize
from keras_optim._types import State
from keras_optim._types import Tensor

PLAIN = "plain keras.ops"
Function = Callable[[State, Gradient, Scalars], State]
_Made = TypeVar("_Made")


class Unsuited(Exception):
    """A kernel does not cover this case. That is no fault: another one does."""


class PassKernel:
    """Runs a pass on one weight. Subclasses run it on several.

    Results that are not stored, and tensors that are `given` beside the stored
    ones, have those of all the weights along their first axis.
    """

    label = PLAIN

    def __init__(self, pass_: Pass, parameters: Sequence[Parameter]) -> None:
        self.pass_, self.parameters = pass_.of(parameters[0]), parameters
        self.function: Function = self.pass_

    def __call__(
        self,
        store: Store,
        gradients: Gradients,
        scalars: Scalars,
        given: State | None = None,
    ) -> State:
        (parameter,) = self.parameters
        gradient = self.gradient_of(store, gradients, parameter)
        rows = gradient.rows
        variables = {key: parameter.variable(key) for key in self.pass_.keys}
        stored = {
            key: store.read_rows(variable, rows)
            if rows is not None and len(variable.shape)
            else store.read(variable)
            for key, variable in variables.items()
        }
        new = self.function(stored | (given or {}), gradient, scalars)
        new = dict(store.unshared(new, stored))
        for key, variable in variables.items():
            if key in new and rows is not None and len(variable.shape):
                agreed = sparse.agree_on_padding(new.pop(key), gradient.touched)
                store.write_rows(variable, rows, agreed)
            elif key in new:
                store.write(variable, new.pop(key))
        return new

    def gradient_of(
        self, store: Store, gradients: Gradients, parameter: Parameter
    ) -> Gradient:
        if not self.pass_.takes_gradient:
            return Gradient()
        gradient = gradients[parameter.index]
        return gradient._replace(values=store.whole(gradient.values))


class OrthogonalKernel:
    """Updates weights whose matrices are orthogonalised together."""

    def __init__(
        self, kernels: "Kernels", update: Update, chunk: Sequence[Parameter]
    ) -> None:
        self.kernels, self.parameters = kernels, chunk
        parts = kernels.parts(chunk)
        before = Before(chunk[0], update.plan)
        after = After(chunk[0], update.plan, update.averages)
        self.befores = [kernels.kernel(before, part) for part in parts]
        self.afters = [kernels.kernel(after, part) for part in parts]
        self.stacks = stacks.lay_out(parts, kernels.pads)
        self.coefficients = before.rule.coefficients
        self.dtype = kernels.dtype_for(before.rule, chunk[0].compute_dtype)
        self.label = self.afters[0].label

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        done = [
            self.kernels.orthogonalize(stack, self.coefficients, self.dtype)
            for stack in self.before(store, gradients, scalars)
        ]
        self.after(store, done, scalars)
        return {}

    def before(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> list[Tensor]:
        """Advances the state, and returns the normalised stacks."""
        results = [kernel(store, gradients, scalars) for kernel in self.befores]
        return [
            stack.gather(
                [results[i].pop(block_key(j)) for i, j in stack.members],
                self.kernels.normalize,
            )
            for stack in self.stacks
        ]

    def after(
        self, store: Store, done: Sequence[Tensor], scalars: Scalars
    ) -> None:
        """Moves the weights by the orthogonalised stacks."""
        given: list[State] = [{} for _ in self.afters]
        for stack, result in zip(self.stacks, done):
            for (i, j), block in zip(stack.members, stack.scatter(result)):
                given[i][block_key(j)] = block
        for kernel, blocks in zip(self.afters, given):
            kernel(store, {}, scalars, blocks)


@dataclasses.dataclass(frozen=True)
class Registered:
    """The primitives that a user has registered, and that fit."""

    orthogonalize: Orthogonalize | None = None
    symmetric_product: newton_schulz.SymmetricProduct | None = None


@dataclasses.dataclass(eq=False)
class Kernels:
    """Binds the passes of one optimizer. These run plainly, weight by weight.

    Attributes:
        plan: The optimizer's.
        device: `"cpu"`, `"gpu"`, or another kind.
        product_dtype: The fastest safe type for matrix products there.
        chunk_size: How many values are orthogonalised at a time.
        replicas: The devices that share that work.
        registered: The user's primitives.
        is_required: Whether to raise, rather than fall back to a slower path.
    """

    plan: Plan
    device: str = "cpu"
    product_dtype: str = "float32"
    chunk_size: int = 1
    replicas: Sized | None = None
    registered: Registered = Registered()
    is_required: bool = False
    _failed: set[str] = dataclasses.field(default_factory=set, init=False)

    @property
    def pads(self) -> bool:
        """Whether small matrices of different shapes share a stack."""
        return self.chunk_size > 1 and self.registered.orthogonalize is None

    def bind(self, pass_: Pass, bucket: Bucket) -> list[Kernel]:
        """The kernels that together run `pass_` on a bucket."""
        if isinstance(pass_, Update):
            if isinstance(pass_.parameter.rule, OrthogonalRule):
                return self.bind_orthogonal(pass_, bucket.parameters)
        return [self.kernel(pass_, [p]) for p in bucket.parameters]

    def bind_rows(self, pass_: Pass) -> Kernel:
        """The kernel for one weight with a sparse gradient."""
        return PassKernel(pass_, [pass_.parameter])

    def bind_orthogonal(
        self, update: Update, parameters: Sequence[Parameter]
    ) -> list[Kernel]:
        return [
            OrthogonalKernel(self, update, chunk)
            for chunk in self.orthogonal_chunks(parameters)
        ]

    def bind_meter(
        self,
        measure: type[Measure],
        parameters: Sequence[Parameter],
        updates: Sequence[Kernel] = (),
    ) -> Meter:
        """`updates` run next on the same gradients, and may share the pass."""

        def of_gradients(
            store: Store, gradients: Gradients, _: Callable[[Rates], Scalars]
        ) -> Tensor:
            values = [gradients[p.index].values for p in parameters]
            return self.norms(store, values)

        if measure is Measure:
            return of_gradients
        plan = self.plan
        kernels = [PassKernel(measure(p, plan), [p]) for p in parameters]

        def of_results(
            store: Store,
            gradients: Gradients,
            scalars_of: Callable[[Rates], Scalars],
        ) -> Tensor:
            tensors = (
                kernel(store, gradients, scalars_of(Rates.of(p)))[MEASURED]
                for p, kernel in zip(parameters, kernels)
            )
            if measure is not MeasureDecayed and not store.is_sharded:
                return self.norms(store, list(tensors))
            # These take memory, so there must be only one at a time.
            return ops.concatenate([self.norms(store, [x]) for x in tensors])

        return of_results

    def kernel(self, pass_: Pass, part: Sequence[Parameter]) -> PassKernel:
        """The kernel for one of `parts`."""
        return PassKernel(pass_, part)

    def parts(self, parameters: Iterable[Parameter]) -> list[list[Parameter]]:
        """Cuts into the weights of one view that one call is to serve."""
        return [[parameter] for parameter in parameters]

    def orthogonal_chunks(
        self, parameters: Sequence[Parameter]
    ) -> list[list[Parameter]]:
        """Where devices share the work, each gets up to `chunk_size`."""
        alike = grouped(
            parameters, lambda p: stacks.classes_of(p.view, self.pads)
        )
        devices = len(self.replicas) if self.replicas else 1
        return [
            [p for part in by_view(chunk) for p in part]
            for members in alike
            for chunk in chunked(members, self.chunk_size, devices)
        ]

    def norms(self, store: Store, tensors: Sequence[Tensor]) -> Tensor:
        """The norm of each tensor, as a vector."""
        each = [
            norms.of_each([store.whole(x)], self.plan.dtype, store.cond)
            for x in tensors
        ]
        return ops.concatenate(each)

    def total_norm(self, each: Tensor) -> Tensor:
        """The norm of all tensors together, from that of each."""
        peak = ops.max(each) + 1  # Any size will do at which squares fit.
        ratios = each / peak
        return ops.sqrt(ops.sum(ratios * ratios)) * peak

    def normalize(self, stack: Tensor) -> Tensor:
        return norms.normalize(stack)

    def dtype_for(self, rule: OrthogonalRule, compute_dtype: str) -> str:
        """The type to iterate in. Who asks for float64 weights means it.

        A table that leaves no room for rounding cannot run in 16 bits.
        """
        if rule.dtype != "auto":
            return rule.dtype
        if compute_dtype == "float64" or checks.diverges(
            rule.coefficients, 2**-7
        ):
            return compute_dtype
        return self.product_dtype

    def orthogonalize(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        """The primitive, shared between the replicas where it can be."""
        return self.orthogonalize_here(stack, coefficients, dtype)

    def orthogonalize_here(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        function = self.registered.orthogonalize or self.iterate
        result = function(stack, coefficients, dtype)
        if not hasattr(result, "shape") or shape_of(result) != shape_of(stack):
            raise ValueError(
                f"The fast path {function!r} must return a stack of the shape "
                f"that it got, {shape_of(stack)}. Received: "
                f"{getattr(result, 'shape', result)}"
            )
        return result

    def iterate(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        return newton_schulz.plain(stack, coefficients, dtype)

    def finish(self, store: Store) -> None:
        """Ends a step, whatever it has done."""

    def attempt(
        self, what: str, make: Callable[[], _Made], is_extra: bool = False
    ) -> _Made | None:
        """`make()`, or None with a warning if `what` has ever failed.

        Where the fast path is required that raises, unless it `is_extra`.
        """
        if what in self._failed:
            return None
        try:
            return make()
        except Unsuited:
            return None
        except Exception as error:  # Compilers fail in many ways.
            problem = f"{what} cannot be used ({type(error).__name__}: {error})"
            if self.is_required and not is_extra:
                raise RuntimeError(
                    f"{problem}. Use `fast_path='auto'` to go on without."
                ) from error
            warnings.warn(f"{problem}. A slower path runs.", stacklevel=2)
            self._failed.add(what)
            return None

    def describe(self, labels: Sequence[str]) -> str:
        """Names the path, given the `label` of each kernel of an update."""
        return f"none ({PLAIN})"
