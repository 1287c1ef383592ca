"""An `OrthogonalRule` in three passes over memory around its products.

The first measures the direction, and with it the gradient. The second writes
the state, and the normalised direction into a 16-bit stack. The third moves
the weights. A strip is a matrix of the stack like any other.
"""

import dataclasses
from collections.abc import Callable
from collections.abc import Sequence

import torch

from keras_optim._backends.torch.triton import tiles
from keras_optim._backends.torch.triton.addresses import Addresses
from keras_optim._backends.torch.triton.gains import GainsKernel
from keras_optim._backends.torch.triton.programs import Program
from keras_optim._backends.torch.triton.proofs import prove
from keras_optim._backends.torch.triton.tables import Table
from keras_optim._backends.torch.triton.tables import TableKernel
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import Rule
from keras_optim._contracts.store import Store
from keras_optim._linalg.norms import NEGLIGIBLE
from keras_optim._state.bucket import by_view
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import Kernel
from keras_optim._step.measure import MEASURED
from keras_optim._step.measure import Measure
from keras_optim._step.orthogonal import stacks
from keras_optim._step.orthogonal.passes import DIRECTION
from keras_optim._step.orthogonal.passes import Before
from keras_optim._step.orthogonal.passes import Finish
from keras_optim._step.orthogonal.path import OrthogonalKernel
from keras_optim._step.orthogonal.strips import strips_of
from keras_optim._step.paths import Bind
from keras_optim._step.paths import Unsuited
from keras_optim._step.update import Update
from keras_optim._types import State
from keras_optim._types import Tensor

_FACTOR, _BLOCKS, _GAIN = "operand.factor", "operand.blocks", "operand.gain"
# Tensor cores and the copy engine want rows of whole 16-byte words.
_ALIGNMENT = 8


@dataclasses.dataclass(frozen=True)
class _Part:
    """The weights of one view, and their programs."""

    measure: Program
    before: Program
    gains: GainsKernel
    after: Program


class TableOrthogonalKernel(TableKernel):
    """Updates a chunk of weights.

    Args:
        eager: Does the same for tensors that a table cannot reach.
        addresses: The optimizer's.
        bind: Binds the eager measure of the gradients.
    """

    def __init__(
        self, eager: OrthogonalKernel, addresses: Addresses, bind: Bind
    ) -> None:
        update = eager.pass_
        assert isinstance(update, Update)
        self.stacked, self.device = eager, addresses.device
        self.dtype = getattr(torch, eager.dtype)
        parts = by_view(eager.parameters)
        if type(update.parameter.rule).project is not Rule.project:
            raise Unsuited("`project` may need the state that `after` made.")
        self.views = [part[0].view for part in parts]
        self.counts = list(map(len, parts))
        self.stacks = stacks.lay_out(parts, eager.path.pads)
        blocks = self._blocks(self._allocate(torch.device("meta")))
        self.parts = [
            self._compile(update.of(part[0]), part, own)
            for part, own in zip(parts, blocks)
        ]
        super().__init__(
            update, [Table(part, addresses) for part in parts], [eager]
        )
        self.is_replayable = eager.path.is_replayable
        raw = Measure(update.parameter, update.plan)
        self.measure = _FirstPass(self, raw, bind(raw, self.parameters))
        self.sums: list[list[State]] | None = None

    def first_pass(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> list[list[State]]:
        """For each part, the sums of squares of directions and gradients."""
        return [
            table.run(part.measure, store, gradients, scalars)
            for table, part in zip(self.tables, self.parts)
        ]

    def launch(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        sums, self.sums = (
            self.sums or self.first_pass(store, gradients, scalars),
            None,
        )
        done = self._allocate(self.device)
        for table, part, own, blocks in zip(
            self.tables, self.parts, sums, self._blocks(done)
        ):
            factors = [_factors(x[DIRECTION], y) for x, y in zip(own, blocks)]
            operands = {_FACTOR: factors, DIRECTION: blocks}
            table.run(part.before, store, gradients, scalars, operands)
        del blocks, operands
        self._orthogonalize(done)
        for table, part, blocks in zip(
            self.tables, self.parts, self._blocks(done)
        ):
            gains = part.gains.of(store, scalars, blocks)
            operands = {_BLOCKS: blocks, _GAIN: gains}
            table.run(part.after, store, gradients, scalars, operands)
        return {}

    def _orthogonalize(self, done: list[Tensor]) -> None:
        """Orthogonalises the stacks of `done`, and keeps their strides."""
        for k in range(len(done)):
            x = self.stacked.orthogonalize(done[k])
            fits = (x.stride(), x.dtype) == (done[k].stride(), self.dtype)
            done[k] = x if fits else done[k].copy_(x)

    def _allocate(self, device: torch.device) -> list[Tensor]:
        """Allocates the stacks, with no more rows than columns.

        A stack is transposed in memory if its first weight is, so that the
        kernels read and write both in the same order.
        """
        allocated = []
        for stack in self.stacks:
            count, *sides = stack.shape
            n, m = (side + -side % _ALIGNMENT for side in sides)
            is_padded = any(sorted(x[1:]) != [n, m] for x in stack.blocks)
            is_padded |= any(min(x.block[1:]) % x.count for x in stack.strips)
            make: Callable[..., Tensor] = (
                torch.zeros if is_padded else torch.empty
            )
            _, fan_in, fan_out = stack.blocks[0]
            view = self.views[stack.members[0][0]]
            is_tall = (fan_in > fan_out) != (
                len(view.shape) - 1 in view.input_axes
            )
            shape = (count, m, n) if is_tall else (count, n, m)
            x = make(shape, dtype=self.dtype, device=device)
            allocated.append(x.mT if is_tall else x)
        return allocated

    def _blocks(self, allocated: Sequence[Tensor]) -> list[list[Tensor]]:
        """For each part and piece, a view of `(weights, strips, *sides)`."""
        found = {}
        for stack, x in zip(self.stacks, allocated):
            shares = x.split([block[0] for block in stack.blocks])
            for (i, j), share, (_, n, m) in zip(
                stack.members, shares, stack.blocks
            ):
                block = share[:, :m, :n].mT if n > m else share[:, :n, :m]
                found[i, j] = block.unflatten(0, (self.counts[i], -1))
        return [
            [found[i, j] for j in range(len(view.blocks))]
            for i, view in enumerate(self.views)
        ]

    def _compile(
        self,
        update: Update,
        weights: Sequence[Parameter],
        blocks: Sequence[Tensor],
    ) -> _Part:
        parameter, device = update.parameter, self.device
        before, view = Before(parameter, update.plan), parameter.view
        finish = Finish(parameter, update.plan, update.averages)

        def measured(stored: State, gradient: Gradient, s: Scalars) -> State:
            direction = before.unsplit(stored, gradient, s)[DIRECTION]
            raw = before.whole_gradient(stored, gradient).values
            return {DIRECTION: direction, MEASURED: raw}

        def normalized(stored: State, gradient: Gradient, s: Scalars) -> State:
            new = before.unsplit(stored, gradient, s)
            return new | {DIRECTION: new[DIRECTION] * stored[_FACTOR]}

        def moved(stored: State, gradient: Gradient, s: Scalars) -> State:
            step = stored[_BLOCKS] * stored[_GAIN]
            return finish.stepped(stored, step, {}, s)[0]

        gains = GainsKernel(finish, weights, self.dtype, device)
        factors = [_factors(x.new_empty(x.shape[:2]), x) for x in blocks]
        first = {_FACTOR: factors, DIRECTION: blocks}
        last = {_BLOCKS: blocks, _GAIN: gains.layout()}
        pieces = [
            tiles.Matrices(view, i, strips)
            for i, strips in enumerate(strips_of(parameter))
        ]
        return _Part(
            prove(Program(measured, before, device, measured=pieces)),
            prove(Program(normalized, before, device, first)),
            gains,
            prove(Program(moved, finish, device, last)),
        )


class _FirstPass(TableKernel):
    """Takes the gradients' norms, and keeps the directions' for `update`."""

    def __init__(
        self,
        update: TableOrthogonalKernel,
        pass_: Measure,
        eager: Sequence[Kernel],
    ) -> None:
        super().__init__(pass_, update.tables, eager)
        self.update = update

    def launch(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        sums = self.update.sums = self.update.first_pass(
            store, gradients, scalars
        )
        return self.norms(
            _cat([_sum_columns([x[MEASURED] for x in own]) for own in sums])
        )


def _factors(squares: Tensor, like: Tensor) -> Tensor:
    """What normalises each matrix of `like`, from its sum of squares."""
    factors = squares.clamp_min(NEGLIGIBLE**2).rsqrt().float()
    return factors[..., None, None].expand(like.shape)


def _cat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), axis)


def _sum_columns(tensors: Sequence[Tensor]) -> Tensor:
    joined = _cat(tensors, 1)
    return joined[:, 0] if joined.shape[1] == 1 else joined.sum(1)
