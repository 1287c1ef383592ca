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

# Matrices with no longer side share stacks, in steps of `_STEP`. Each shape
# would otherwise be compiled, or looked up in a cache of kernels, by itself.
_SMALL, _STEP = 128, 16
# Under XLA, a larger block is better normalised before it joins its stack.
_LARGE = 2**18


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
    """Blocks that are orthogonalised together, laid wide.

    Attributes:
        members: Each block's place among the parts, and within its part.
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
        self, blocks: Sequence[Tensor], normalize: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The stack, with each matrix at a norm of 1."""
        _, n, m = self.shape
        blocks = [strips.cut(x) for strips, x in zip(self.strips, blocks)]
        if self._is_padded:
            return normalize(glue([_padded(x, n, m) for x in blocks], axis=0))
        if n * m >= _LARGE:
            return _wide(glue(list(map(normalize, blocks)), axis=0))
        return _wide(normalize(glue(blocks, axis=0)))

    def scatter(self, stack: Tensor) -> list[Tensor]:
        """The blocks of a stack like the one that `gather` made."""
        blocks = self._unstacked(stack)
        return [strips.join(x) for strips, x in zip(self.strips, blocks)]

    def _unstacked(self, stack: Tensor) -> list[Tensor]:
        sizes = [block[0] for block in self.blocks]
        if not self._is_padded:
            _, n, m = self.blocks[0]
            return cut(transpose(stack) if n > m else stack, sizes, axis=0)
        return [
            transpose(x[:, :m, :n]) if n > m else x[:, :n, :m]
            for x, (_, n, m) in zip(cut(stack, sizes, axis=0), self.blocks)
        ]


def lay_out(
    parts: Sequence[Sequence[Parameter]], pads: bool, whole: bool = False
) -> list[Stack]:
    """The stacks for parts that each hold parameters of one view.

    With `whole`, no matrix is cut into strips, whatever its rule asks for.
    """
    stacks: dict[Shape, Stack] = {}
    for i, part in enumerate(parts):
        for j, asked in enumerate(strips_of(part[0], len(part))):
            strips = Strips(asked.block) if whole else asked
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
