"""A dynamic loss scale, which goes by the step's check of the gradients."""

import dataclasses

from keras import ops

from keras_optim._contracts.store import Store
from keras_optim._tensors import cast
from keras_optim._tensors import clip
from keras_optim._tensors import dtype_of
from keras_optim._tensors import where
from keras_optim._types import Scalar
from keras_optim._types import Variable

# Beyond these limits the scale or its reciprocal would soon be 0 for good.
_SMALLEST, _LARGEST = 2.0**-24, 2.0**100


@dataclasses.dataclass(frozen=True, eq=False)
class LossScale:
    """A wrapper's variables.

    Attributes:
        scale: What the loss was multiplied by.
        streak: The calls with finite gradients since the scale last changed.
        growth_steps: The length of a streak at which the scale doubles.
    """

    scale: Variable
    streak: Variable
    growth_steps: int

    def adjust(self, store: Store, is_sound: Scalar, counts: Scalar) -> None:
        """Halves or doubles the scale. A call under `skip=` does not count."""
        scale, streak = store.read(self.scale), store.read(self.streak)
        streak = streak + cast(ops.convert_to_tensor(counts), dtype_of(streak))
        grows = streak >= self.growth_steps
        factor = where(is_sound, where(grows, 2.0, 1.0), 0.5)
        store.write(self.scale, clip(scale * factor, _SMALLEST, _LARGEST))
        store.write(
            self.streak, streak * cast(is_sound & ~grows, dtype_of(streak))
        )
