"""The arguments that every optimizer takes. `docs/reference.md` has them."""

from keras_optim import _checks as checks
from keras_optim._arguments import arguments
from keras_optim._arguments.arguments import Hyper
from keras_optim._arguments.arguments import Option
from keras_optim._arguments.groups import Groups

_DECAY_MODES = ("decoupled", "decay_then_clip", "clip_then_decay", "cautious")


class SharedArguments:
    """It only declares them. Stored files rely on the order of the `Hyper`s."""

    learning_rate = arguments.LearningRate(checks.NON_NEGATIVE)
    weight_decay = Hyper(checks.NON_NEGATIVE, named={None: 0.0})
    gradient_scale = Hyper(checks.FINITE, 1.0)
    clipnorm = arguments.Clip()
    clipvalue = arguments.Clip()
    global_clipnorm = arguments.Clip()
    loss_scale_factor = Option(checks.optional(checks.POSITIVE))
    gradient_accumulation_steps = Option(checks.count_or_off(2, 2**30))
    use_ema = Option(checks.flag, False)
    ema_momentum = Hyper(checks.UP_TO_ONE, 0.99)
    ema_overwrite_frequency = Option(checks.count_or_off(1))
    ema_update_frequency = Option(checks.integer(1), 1)
    ema_start_step = Option(checks.integer(0), 0)
    groups = Groups()
    weight_decay_mode = Option(checks.one_of(*_DECAY_MODES), "decoupled")
    skip_nonfinite = Option(checks.flag, True)
    state_dtype = Option(
        checks.one_of(None, "float32", "bfloat16", "sfp8", "softsign8")
    )
    weight_rounding = Option(
        checks.one_of("remainder", "stochastic"), "remainder"
    )
    shard_state = Option(checks.flag, False)
    fast_path = Option(checks.one_of("auto", True, False), "auto")
