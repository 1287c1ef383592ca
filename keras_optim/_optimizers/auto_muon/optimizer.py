"""AutoMuon's arguments."""

import contextvars
import warnings
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

from keras_optim import rules
from keras_optim._optimizers.auto_muon import constants
from keras_optim._optimizers.auto_muon import pretrained_weights
from keras_optim._optimizers.auto_muon import rates
from keras_optim._optimizers.auto_muon import step_sizes
from keras_optim._optimizers.auto_muon.rule import AutoAdamRule
from keras_optim._optimizers.auto_muon.rule import AutoMuonRule
from keras_optim._optimizers.muon import Muon
from keras_optim.rules import Hyperparameter
from keras_optim.rules import checks

_IS_RESTORING = contextvars.ContextVar("is_restoring", default=False)


@rules.register("auto_muon", AutoMuonRule)
class AutoMuon(rules.Optimizer):
    """Muon with nothing to tune: no rate, no schedule and no callback.

    Each weight gets a step size from its role and shape, or a small one if it
    is pretrained. `summary()` shows both. Warm-up and decay are built in.

    Args:
        learning_rate: In Adam's units. At 1e-3 it takes the steps that it
            chooses, and at other rates in proportion. A number, or a schedule's
            peak, above 0.05 is refused.
        total_steps: The updates in the run, below 2**24. It usually lowers the
            loss, and saves 4 bytes of state a weight. Past the end, training
            goes on at a small rate, and `fit` warns once. Without it you can
            stop at any step, and the steps shrink when the gradients do.
        pretrained: The weights that are already trained: `"auto"`, `True`,
            `False`, or what `Group.match` takes. Under `"auto"` it looks at the
            matrices when training starts, and a loaded run keeps its decision.
        decay_scale: Multiplies its own decay. More helps on little data.
        strip_width: Matrices are orthogonalised in strips of at most this many
            rows or columns, or whole if it is `None`. `"auto"` cuts only Dense
            kernels that see one row an example and are wider than 512.
        **kwargs: The arguments that every optimizer takes, such as `groups`
            and `state_dtype`. `weight_decay` is as for `AdamW`, on top of its
            own decay. `ns_dtype` is as for `Muon`.

    Example:

    >>> model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dense(1)])
    >>> model.compile(optimizer=AutoMuon(), loss="mse")
    """

    fallback_rule = "auto_adam"
    has_relative_rates = True

    decay_scale = rules.Hyper(checks.NON_NEGATIVE)
    total_steps = rules.Option(checks.optional(checks.integer(1, 2**24 - 1)))
    pretrained = rules.Match(["auto"])
    strip_width = rules.Option(checks.optional(checks.integer(1), "auto"))
    ns_dtype = rules.Option(Muon.ns_dtype.check, "auto")

    _has_warned_of_rate = False

    def __init__(
        self,
        learning_rate: Hyperparameter = 1e-3,
        *,
        total_steps: int | None = None,
        pretrained: Any = "auto",
        decay_scale: Hyperparameter = 1.0,
        strip_width: int | str | None = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**rules.passed(locals()))
        if _IS_RESTORING.get():
            return
        rates.refuse_large(learning_rate)
        for group in self.groups:
            if group.rule in (None, "auto_muon", "auto_adam"):
                rates.refuse_large(group.options.get("learning_rate"))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "learning_rate":
            self._warn_of_large_rate()

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Also warns of a rate that was written straight into its variable."""
        super().finalize_variable_values(var_list)
        self._warn_of_large_rate()

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Any = None
    ) -> Any:
        """A saved run may have been assigned any rate, so none is refused."""
        token = _IS_RESTORING.set("format_version" in config)
        try:
            return super().from_config(config, custom_objects)
        finally:
            _IS_RESTORING.reset(token)

    @classmethod
    def initial_state(
        cls, weights: Sequence[rules.Weight], options: Any
    ) -> Sequence[Mapping[str, float]]:
        if options.pretrained == "auto":
            flags = pretrained_weights.detect(weights)
        else:
            flags = [_is_named(x, options) for x in weights]
        has_length = options.total_steps is not None
        return step_sizes.initial_state(weights, flags, has_length)

    @classmethod
    def accepts_state(
        cls, weight: rules.Weight, saved: Mapping[str, float], options: Any
    ) -> bool:
        if options.pretrained == "auto":
            return True
        return (saved["is_pretrained"] > 0) == _is_named(weight, options)

    @classmethod
    def warning_for(
        cls, clock: Mapping[str, float], options: Any
    ) -> str | None:
        if not 0 < clock["length"] < clock["count"]:
            return None
        return (
            f"AutoMuon has taken {clock['count']:.0f} updates, but got "
            f"total_steps={options.total_steps}. Those past the end ran at "
            f"{constants.PAST_THE_END:.0%} of the rate. Leave `total_steps` "
            "out if the length is not known."
        )

    def _warn_of_large_rate(self) -> None:
        """Rate finders sweep that far, so an assigned rate is not refused."""
        rate = self._settings.current("learning_rate")
        if rates.is_large(rate) and not self._has_warned_of_rate:
            self._has_warned_of_rate = True
            warnings.warn(rates.explanation(rate), stacklevel=3)


def _is_named(weight: rules.Weight, options: Any) -> bool:
    """Whether the argument calls it pretrained. LoRA's factors never are."""
    given = options.pretrained
    is_selected = "pretrained" in weight.matches
    is_named = given if isinstance(given, bool) else is_selected
    return is_named and weight.role != "lora"


@rules.register("auto_adam", AutoAdamRule)
class AutoAdam(AutoMuon):
    """Holds the arguments of the rule for AutoMuon's other weights."""
