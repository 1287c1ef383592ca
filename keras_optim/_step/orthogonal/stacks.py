"""Stacks: how the matrices of many weights are laid out for one iteration."""

import dataclasses
from collections.abc import Callable
from collections.abc import Hashable
from collections.abc import Sequence

from keras import ops

from keras_optim._contracts.view import cut
from keras_optim._contracts.view import glue
from keras_optim._linalg.newton_schulz import transpose
from keras_optim._state.parameter import Parameter
from keras_optim._step.orthogonal.strips import Strips
from keras_optim._step.orthogonal.strips import strips_of
from keras_optim._tensors import shape_of
from keras_optim._types import Shape
from keras_optim._types import Tensor

# Matrices with no side above `_SMALL` are padded to multiples of `_STEP`, and
# share stacks. Each shape would otherwise be compiled, or looked up in a cache
# of kernels, by itself.
_SMALL, _STEP = 128, 16
# On a CPU, a larger block is better normalised before it joins its stack.
_LARGE = 2**18

_Function = Callable[[Tensor], Tensor]


def size_class(block: Shape, pads: bool) -> Shape:
    """Blocks of one class share a stack. Zero padding changes no result."""
    sides = block[1:]
    if not pads or max(sides) > _SMALL:
        return sides
    return (0, *(-(-side // _STEP) for side in sorted(sides)))


def classes_of(parameter: Parameter, pads: bool) -> Hashable:
    return tuple(size_class(x.shape, pads) for x in strips_of(parameter))


@dataclasses.dataclass
class Stack:
    """Blocks that are orthogonalised together. Tall ones are transposed.

    Attributes:
        members: For each block, the index of its part and its index in that.
        strips: How each is cut. Every strip is a matrix of the stack.
    """

    members: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    strips: list[Strips] = dataclasses.field(default_factory=list)

    @property
    def blocks(self) -> list[Shape]:
        """The members' shapes, once they are cut."""
        return [strips.shape for strips in self.strips]

    @property
    def shape(self) -> Shape:
        n, m = (max(s) for s in zip(*(sorted(x[1:]) for x in self.blocks)))
        return sum(block[0] for block in self.blocks), n, m

    @property
    def _is_padded(self) -> bool:
        return len({block[1:] for block in self.blocks}) > 1

    def gather(
        self,
        blocks: Sequence[Tensor],
        normalize: _Function,
        in_one_call: bool = False,
    ) -> Tensor:
        """Returns the stack, with each matrix at a norm of 1.

        Unless `in_one_call`, each large block is normalised by itself.
        """
        _, n, m = self.shape
        blocks = [strips.cut(x) for strips, x in zip(self.strips, blocks)]
        if self._is_padded:
            return normalize(glue([_padded(x, n, m) for x in blocks], axis=0))
        if n * m >= _LARGE and not in_one_call:
            return _wide(glue(list(map(normalize, blocks)), axis=0))
        return _wide(normalize(glue(blocks, axis=0)))

    def scatter(
        self, stack: Tensor, after_transpose: _Function = lambda x: x
    ) -> list[Tensor]:
        """Returns the blocks of a stack like the one that `gather` made.

        A stack of tall matrices goes through `after_transpose` once they are
        tall again.
        """
        sizes = [block[0] for block in self.blocks]
        if self._is_padded:
            blocks = [
                transpose(x[:, :m, :n]) if n > m else x[:, :n, :m]
                for x, (_, n, m) in zip(cut(stack, sizes, axis=0), self.blocks)
            ]
        else:
            _, n, m = self.blocks[0]
            stack = after_transpose(transpose(stack)) if n > m else stack
            blocks = cut(stack, sizes, axis=0)
        return [strips.join(x) for strips, x in zip(self.strips, blocks)]


def lay_out(parts: Sequence[Sequence[Parameter]], pads: bool) -> list[Stack]:
    """Returns the stacks for parts that each hold weights of one view."""
    stacks: dict[Shape, Stack] = {}
    for i, part in enumerate(parts):
        for j, strips in enumerate(strips_of(part[0], len(part))):
            stack = stacks.setdefault(size_class(strips.shape, pads), Stack())
            stack.members.append((i, j))
            stack.strips.append(strips)
    return list(stacks.values())


def _wide(block: Tensor) -> Tensor:
    _, n, m = shape_of(block)
    return transpose(block) if n > m else block


def _padded(block: Tensor, n: int, m: int) -> Tensor:
    block = _wide(block)
    _, rows, columns = shape_of(block)
    return ops.pad(block, ((0, 0), (0, n - rows), (0, m - columns)))
