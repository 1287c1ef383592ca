"""What an optimizer's class may declare, beside its arguments and its rule."""

from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any
from typing import ClassVar

from keras_optim._routing.router import FALLBACK
from keras_optim._routing.weight import Weight


class Hooks:
    """The members of `Optimizer` that a subclass may override.

    Attributes:
        fallback_rule: The rule of the weights that are no hidden matrices, if
            the class's own rule is for matrices.
        exclude_layers: Patterns of further weights that get the fallback rule.
        exclude_embeddings: Whether embedding tables get the fallback rule.
        non_rule_arguments: The arguments that the class declares for routing,
            or for other rules than its own. A `Group` cannot set them.
        has_relative_rates: Whether the rate scales steps that the rule
            chooses. A `Group` with a rule of the other kind inherits neither
            the rate nor the decay, and starts from that rule's defaults.
    """

    fallback_rule: ClassVar[str] = FALLBACK
    exclude_layers: Any = ()
    exclude_embeddings: Any = True
    non_rule_arguments: ClassVar[Sequence[str]] = ()
    has_relative_rates: ClassVar[bool] = False

    @classmethod
    def rule_aliases(cls, rule: str) -> Mapping[str, str]:
        """This class's names for the arguments of `rule`, where they differ.

        `"learning_rate_scale"` may name a factor on that rule's rate, and
        `"weight_decay_override"` a decay that holds for it unless it is -1.
        """
        return {}

    @classmethod
    def initial_state(
        cls, weights: Sequence[Weight], options: Any
    ) -> Sequence[Mapping[str, float]]:
        """For each of `weights`, the slots whose `initial` is `"build"`.

        A weight's numbers must not all be 0. It is asked at build, and again
        if weights are replaced within the first ten updates. From then on the
        numbers stay: they are saved as all state is, and outlast a reset.

        Args:
            weights: All trained weights, in order, whatever their rule.
            options: The arguments of this class, as attributes.
        """
        return [{} for _ in weights]

    @classmethod
    def accepts_state(
        cls, weight: Weight, saved: Mapping[str, float], options: Any
    ) -> bool:
        """Whether a loaded run may keep the numbers of its `initial_state`.

        Return False where an argument that the user wrote contradicts them.
        """
        return True

    @classmethod
    def warning_for(
        cls, clock: Mapping[str, float], options: Any
    ) -> str | None:
        """A warning to give, once, if `fit` ends with such a clock."""
        return None
