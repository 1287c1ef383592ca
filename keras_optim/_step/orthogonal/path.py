"""The path of an `OrthogonalRule`: matrices are orthogonalised in stacks."""

from collections.abc import Sequence

from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._contracts.store import Store
from keras_optim._linalg import newton_schulz
from keras_optim._linalg import norms
from keras_optim._state.bucket import by_view
from keras_optim._state.bucket import chunked
from keras_optim._state.bucket import grouped
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import Kernel
from keras_optim._step.kernels import PassKernel
from keras_optim._step.orthogonal import stacks
from keras_optim._step.orthogonal.passes import After
from keras_optim._step.orthogonal.passes import Before
from keras_optim._step.orthogonal.passes import block_key
from keras_optim._step.passes import Pass
from keras_optim._step.paths import Bind
from keras_optim._step.paths import Path
from keras_optim._step.paths import Registered
from keras_optim._step.update import Update
from keras_optim._tensors import shape_of
from keras_optim._types import Coefficients
from keras_optim._types import State
from keras_optim._types import Tensor


def is_orthogonal(pass_: Pass) -> bool:
    """Whether `pass_` is the whole update of an `OrthogonalRule`."""
    rule = pass_.parameter.rule
    return type(pass_) is Update and isinstance(rule, OrthogonalRule)


class OrthogonalKernel(Kernel):
    """Updates weights whose matrices are orthogonalised together.

    Args:
        update: The pass.
        chunk: The weights.
        path: Orthogonalises the stacks.
        bind: Binds the passes before and after that.
    """

    def __init__(
        self,
        update: Update,
        chunk: Sequence[Parameter],
        path: "Stacks",
        bind: Bind,
    ) -> None:
        super().__init__(update, chunk)

        def for_part(pass_: Pass, part: Sequence[Parameter]) -> PassKernel:
            (kernel,) = bind(pass_, part)
            assert isinstance(kernel, PassKernel)
            return kernel

        kernels, parts = path.kernels, path.parts(chunk)
        before = Before(chunk[0], update.plan)
        after = After(chunk[0], update.plan, update.averages)
        self.befores = [for_part(before, part) for part in parts]
        self.afters = [for_part(after, part) for part in parts]
        self.path, self.stacks = path, stacks.lay_out(parts, path.pads)
        self.coefficients = before.rule.coefficients
        self.dtype = kernels.dtype_for(before.rule, chunk[0].compute_dtype)
        self.label = self.afters[0].label
        self.is_replayable &= path.is_replayable

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        done = [
            self.orthogonalize(stack)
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
            self.path.gather(
                stack,
                [results[i].pop(block_key(j)) for i, j in stack.members],
                self.dtype,
            )
            for stack in self.stacks
        ]

    def orthogonalize(self, stack: Tensor) -> Tensor:
        return self.path.orthogonalize(stack, self.coefficients, self.dtype)

    def after(
        self, store: Store, done: Sequence[Tensor], scalars: Scalars
    ) -> None:
        """Moves the weights by the orthogonalised stacks."""
        given: list[State] = [{} for _ in self.afters]
        for stack, result in zip(self.stacks, done):
            blocks = self.path.scatter(stack, result)
            for (i, j), block in zip(stack.members, blocks):
                given[i][block_key(j)] = block
        for kernel, own in zip(self.afters, given):
            kernel(store, {}, scalars, own)


class Stacks(Path):
    """Runs the published iteration. A backend's subclass has a faster one."""

    @property
    def pads(self) -> bool:
        """Whether small matrices of different shapes share a stack."""
        kernels = self.kernels
        return kernels.is_fast and kernels.registered.orthogonalize is None

    @property
    def is_replayable(self) -> bool:
        """Whether `orthogonalize` holds no collective and no user's code."""
        kernels = self.kernels
        return kernels.replicas is None and kernels.registered == Registered()

    def bind(
        self, pass_: Pass, weights: Sequence[Parameter], fallback: Bind
    ) -> list[Kernel]:
        if not is_orthogonal(pass_):
            return []
        assert isinstance(pass_, Update)
        kernels = [
            OrthogonalKernel(pass_, chunk, self, fallback)
            for chunk in self._chunks(weights)
        ]
        for kernel in kernels:
            self.prepare(kernel)
        return list(kernels)

    def prepare(self, kernel: OrthogonalKernel) -> None:
        """Tries what may fail, before the step has written anything."""

    def parts(self, chunk: Sequence[Parameter]) -> list[list[Parameter]]:
        """Groups the weights that one call of a pass serves together."""
        return [[parameter] for parameter in chunk]

    def gather(
        self, stack: stacks.Stack, blocks: Sequence[Tensor], dtype: str
    ) -> Tensor:
        """Joins and normalises blocks, for an iteration in `dtype`."""
        return stack.gather(blocks, self.normalize)

    def scatter(self, stack: stacks.Stack, result: Tensor) -> list[Tensor]:
        return stack.scatter(result)

    def normalize(self, stack: Tensor) -> Tensor:
        return norms.normalize(stack)

    def orthogonalize(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        """Orthogonalises a stack. A subclass may share it between replicas."""
        return self.orthogonalize_here(stack, coefficients, dtype)

    def orthogonalize_here(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        function = self.kernels.registered.orthogonalize or self.iterate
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
        products = newton_schulz.Products(None, self.kernels.primitives.matmul)
        return newton_schulz.plain(products, stack, coefficients, dtype)

    def _chunks(self, weights: Sequence[Parameter]) -> list[list[Parameter]]:
        """Cuts the weights into chunks of `chunk_size` values a device."""
        kernels = self.kernels
        alike = grouped(weights, lambda p: stacks.classes_of(p, self.pads))
        devices = len(kernels.replicas) if kernels.replicas else 1
        return [
            [p for part in by_view(chunk) for p in part]
            for members in alike
            for chunk in chunked(members, kernels.chunk_size, devices)
        ]
