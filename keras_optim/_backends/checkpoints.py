"""How a backend's own checkpoints hold a variable. Only TensorFlow has any."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

from keras_optim._types import Tensor
from keras_optim._types import Variable


class Checkpoints:
    """These defaults do nothing."""

    def save_as_int32(self, counter: Variable) -> None:
        """Keeps the type that stored checkpoints hold for a counter."""

    def save_as_bits(self, variable: Variable, dtype: str) -> None:
        """Lets checkpoints hold a float32 variable under that type."""

    def save_in_pairs(
        self, variable: Variable, rank: int, convert: Callable[[Tensor], Any]
    ) -> None:
        """Lets checkpoints hold a 16-bit variable as float32's bits.

        Older ones hold float32 values of that `rank`, which go to `convert`.
        """

    def save_as_vector(
        self, scalar: Variable, convert: Callable[[Tensor], Tensor]
    ) -> None:
        """Marks the value as today's. An older scalar goes to `convert`."""

    def save_with(
        self,
        scalar: Variable,
        riders: Callable[[], Sequence[Variable]],
        restore: Callable[[Any], None],
    ) -> None:
        """Stores the bits of `riders()` behind the value of a float32 scalar.

        `restore` gets those bits, or None from an older checkpoint.
        """

    def unpack(self, bits: Any, riders: Sequence[Variable]) -> bool:
        """Fills `riders` from bits of `save_with`, if they are of that size."""
        return False

    def export_with(
        self, optimizer: Any, variables: Callable[[], Sequence[Variable]]
    ) -> None:
        """Has variables that Keras does not track go into exported graphs."""
