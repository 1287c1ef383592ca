"""Strips: slices of a matrix that are orthogonalised each by itself."""

import dataclasses
from typing import cast as as_type

from keras import ops

from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._state.parameter import Parameter
from keras_optim._types import Shape
from keras_optim._types import Tensor


@dataclasses.dataclass(frozen=True)
class Strips:
    """How the shorter side of a block's matrices is cut.

    A square matrix is cut along its inputs, which takes no transpose.

    An orthogonal n × m matrix has min(n, m) singular values of 1. Its strips
    have as many in all, so the update keeps its root mean square.

    Attributes:
        block: `(batch, fan_in, fan_out)`.
        count: The strips of each matrix. Zeros fill up the last of them.
    """

    block: Shape
    count: int = 1

    @property
    def shape(self) -> Shape:
        """The shape of the block in which each strip is a matrix."""
        batch, n, m = self.block
        sides = (self.width, m) if n <= m else (n, self.width)
        return batch * self.count, *sides

    @property
    def cuts_inputs(self) -> bool:
        return self.block[1] <= self.block[2]

    def cut(self, x: Tensor) -> Tensor:
        if self.count == 1:
            return x
        batch, n, m = self.block
        if missing := self.count * self.width - min(n, m):
            sides = [(0, missing), (0, 0)] if n <= m else [(0, 0), (0, missing)]
            x = ops.pad(x, [(0, 0), *sides])
        if n > m:
            x = _swapped(ops.reshape(x, (batch, n, self.count, self.width)))
        return ops.reshape(x, self.shape)

    def join(self, x: Tensor) -> Tensor:
        """The inverse of `cut`."""
        if self.count == 1:
            return x
        batch, n, m = self.block
        padded = self.count * self.width
        if n <= m:
            return ops.reshape(x, (batch, padded, m))[:, :n]
        x = _swapped(ops.reshape(x, (batch, self.count, n, self.width)))
        return ops.reshape(x, (batch, n, padded))[:, :, :m]

    @property
    def width(self) -> int:
        """How many rows or columns of the shorter side each strip has."""
        return -(-min(self.block[1:]) // self.count)


def strips_of(parameter: Parameter, weights: int = 1) -> list[Strips]:
    """How each block is cut, if `weights` such weights are stacked."""
    rule, found = as_type(OrthogonalRule, parameter.rule), []
    for batch, n, m in parameter.view.blocks:
        is_cut = rule.uses_strips(parameter.view)
        width = rule.strip_width(n, m) if is_cut else None
        count = 1 if width is None else max(-(-min(n, m) // width), 1)
        found.append(Strips((weights * batch, n, m), count))
    return found


def _swapped(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, 2, 1, 3))
