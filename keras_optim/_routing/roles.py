"""What a weight is in its model. Its rule follows from that."""

import dataclasses
import enum
from collections.abc import Iterable
from typing import NamedTuple

import keras

from keras_optim._types import Shape
from keras_optim._types import Variable


class Kind(enum.Enum):
    MATRIX = enum.auto()  # A hidden linear map.
    TABLE = enum.auto()
    HEAD = enum.auto()  # A linear map that gives an output of the model.
    ROUTER = enum.auto()  # It chooses among experts.
    OTHER = enum.auto()  # Such as a depthwise kernel.
    VECTOR = enum.auto()  # A bias, scale or slope, of any rank.
    UNKNOWN = enum.auto()  # Its axes cannot be told.


@dataclasses.dataclass(frozen=True)
class Role:
    """A weight's kind, and its axes in case it is treated as matrices.

    `reason` is only shown to users. `is_per_example` is `MatrixView`'s.
    """

    kind: Kind
    reason: str
    input_axes: tuple[int, ...] = ()
    batch_axes: tuple[int, ...] = ()
    is_per_example: bool = False


def role(
    kind: Kind, reason: str, inputs: Iterable[int], batch: Iterable[int] = ()
) -> Role:
    return Role(kind, reason, tuple(inputs), tuple(batch))


VECTOR = Role(Kind.VECTOR, "bias, scale or scalar")
UNKNOWN = Role(Kind.UNKNOWN, "its axes cannot be told")
HIDDEN = role(Kind.MATRIX, "hidden kernel", [0])
LORA = role(Kind.MATRIX, "LoRA factor", [0])
UNTIED_HEAD = role(Kind.HEAD, "output head", [0])
ROUTER = role(Kind.ROUTER, "router", [0])


def table(rank: int) -> Role:
    return role(Kind.TABLE, "embedding table", range(rank - 1))


def convolution(rank: int) -> Role:
    return role(Kind.MATRIX, "convolution", range(rank - 1))


def transposed_convolution(rank: int) -> Role:
    inputs = [*range(rank - 2), rank - 1]
    return role(Kind.MATRIX, "transposed convolution", inputs)


def depthwise(rank: int) -> Role:
    return role(Kind.OTHER, "depthwise kernel", range(rank - 2))


def as_lora_a(kernel: Role, rank: int) -> Role:
    """Factor A has the kernel's axes, with the LoRA rank for the last."""
    if kernel.kind is Kind.UNKNOWN:
        return kernel
    inputs = [a for a in kernel.input_axes if a != rank - 1] or range(rank - 1)
    batch = [a for a in kernel.batch_axes if a != rank - 1 and a not in inputs]
    return role(Kind.MATRIX, LORA.reason, inputs, batch)


class Named(NamedTuple):
    """What can be seen of a weight without its layer."""

    path: str
    shape: Shape

    @classmethod
    def of(cls, weight: Variable) -> "Named":
        if isinstance(weight, keras.Variable):
            return cls(weight.path, tuple(weight.shape))
        return cls(weight.name.rsplit(":", 1)[0], tuple(weight.shape))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2].lower()

    @property
    def scope(self) -> str:
        """The path of the layer."""
        return self.path.rpartition("/")[0]

    @property
    def layer(self) -> str:
        return self.scope.rpartition("/")[2].lower()

    @property
    def parent(self) -> str:
        """The path of the layer's layer."""
        return self.scope.rpartition("/")[0]
