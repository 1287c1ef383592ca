"""Tells from a few entries whether a user has replaced a weight.

`set_weights` and `restore_best_weights` replace weights. Masking, rounding,
clipping and renormalising them between steps must not count as that, or an
average would start anew at every step.
"""

from keras import ops

from keras_optim._tensors import cast
from keras_optim._tensors import clip
from keras_optim._tensors import dtype_of
from keras_optim._tensors import maximum
from keras_optim._tensors import view
from keras_optim._types import Tensor

# A projection, such as clipping, takes back at most the latest step. So a
# change counts once its squared size is above this many of that step's.
_SQUARED_STEPS = 2.0
# Multiplying a weight by a factor this near to 1 only renormalises it.
_RESCALING = 0.1
# Rounding to 16 bits changes a value by at most this share, and clears these
# bits of its float32 form.
_ROUNDING, _LOW_BITS = 2.0**-8, 2**13 - 1


def verdicts(before: Tensor, after: Tensor, now: Tensor) -> Tensor:
    """A boolean for each row of samples: whether that weight was replaced.

    Args:
        before: The entries before the latest update.
        after: The entries as that update left them.
        now: The entries as they are found.
    """

    def total(x: Tensor) -> Tensor:
        return ops.sum(cast(x, dtype_of(now)), axis=1)

    # An entry that a mask puts back to 0 tells nothing.
    is_masked = (now == 0) & (before == 0)
    after = ops.where(is_masked, now, after)
    has_moved = (after != before) & (now != 0)
    is_rounded = (ops.abs(now - after) <= _ROUNDING * ops.abs(after)) & (
        view(cast(now, "float32"), "int32") & _LOW_BITS == 0
    )
    unchanged = total(has_moved & ((now == after) | is_rounded))
    is_kept = (unchanged > 0) & (2 * unchanged >= total(has_moved))

    factor = total(now * after) / maximum(total(after * after), 1e-30)
    factor = clip(factor, 1 - _RESCALING, 1 + _RESCALING)
    change, step = now - factor[:, None] * after, after - before
    is_far = total(change * change) > _SQUARED_STEPS * total(step * step)
    is_undone = (total(now != before) == 0) & (total(step != 0) > 0)
    is_known = total((before != 0) | (after != 0)) > 0
    is_replaced = (is_far | is_undone) & is_known & ~is_kept

    # A sample may tell neither, such as one of a table's unused rows. Such a
    # weight goes with the majority of the others.
    votes = cast(is_replaced, "int32") - cast(is_kept, "int32")
    return is_replaced | (~is_kept & (ops.sum(votes) > 0))
