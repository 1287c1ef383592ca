"""The base class: a thin shell between Keras and the shared step."""

import contextlib
import warnings
from collections.abc import Iterator
from collections.abc import Sequence
from typing import Any
from typing import ClassVar

import keras
import numpy as np

from keras_optim import _checks as checks
from keras_optim import _keras_internals as internals
from keras_optim._api import arguments as settings
from keras_optim._api import summary
from keras_optim._api.arguments import Hyper
from keras_optim._api.arguments import Option
from keras_optim._api.steps import CLIPS
from keras_optim._api.steps import Engine
from keras_optim._backends import BACKEND
from keras_optim._contracts.rule import Rule
from keras_optim._routing.group import Group
from keras_optim._routing.group import check_groups
from keras_optim._routing.route import Record
from keras_optim._routing.router import Router
from keras_optim._routing.selection import Selection
from keras_optim._saving import checkpoint
from keras_optim._saving import saved_routes
from keras_optim._saving.keras_checkpoint import KerasCheckpoint
from keras_optim._saving.saved_routes import SavedRoutes
from keras_optim._state.plan import AVERAGE
from keras_optim._state.plan import Plan
from keras_optim._step import average as averaging
from keras_optim._types import Scalar
from keras_optim._types import Tensor
from keras_optim._types import Variable

_DECAY_MODES = ("decoupled", "decay_then_clip", "clip_then_decay", "cautious")


class _Groups(Option):
    def serialize(self, optimizer: Any) -> Any:
        return [group._to_config() for group in self.read(optimizer)]

    def deserialize(self, saved: Any, custom_objects: Any) -> Any:
        return [
            Group._from_config(g) if isinstance(g, dict) else g
            for g in saved or ()
        ]


class Optimizer(internals.KerasOptimizer):
    """What every optimizer shares. `docs/reference.md` lists the arguments."""

    _rule_name: ClassVar[str]
    _rule_class: ClassVar[type[Rule]]

    learning_rate = settings.LearningRate(checks.NON_NEGATIVE)
    weight_decay = Hyper(checks.NON_NEGATIVE, words={None: 0.0})
    gradient_scale = Hyper(checks.FINITE, 1.0)
    clipnorm = Hyper(checks.NON_NEGATIVE, switch=True)
    clipvalue = Hyper(checks.NON_NEGATIVE, switch=True)
    global_clipnorm = Hyper(checks.NON_NEGATIVE, switch=True)
    loss_scale_factor = Option(checks.optional(checks.POSITIVE))
    gradient_accumulation_steps = Option(checks.count_or_off(2))
    use_ema = Option(checks.flag, False)
    ema_momentum = Hyper(checks.UP_TO_ONE, 0.99)
    ema_overwrite_frequency = Option(checks.count_or_off(1))
    ema_update_frequency = Option(checks.integer(1), 1)
    ema_start_step = Option(checks.integer(0), 0)
    groups = _Groups(check_groups)
    weight_decay_mode = Option(checks.one_of(*_DECAY_MODES), "decoupled")
    skip_nonfinite = Option(checks.flag, True)
    state_dtype = Option(checks.one_of(None, "float32", "bfloat16", "sfp8"))
    fast_path = Option(checks.one_of("auto", True, False), "auto")

    def __init__(self, name: str | None = None, **arguments: Any) -> None:
        self._keep(_settings=settings.Settings(), _engine=Engine(self))
        super().__init__(name)
        declared = settings.declared(type(self))
        if self._rule_class.on_matrices:
            self._use_model(arguments.pop("model", None))
        if arguments.pop("decay", None) is not None:
            warnings.warn(
                "Argument `decay` is ignored, as in Keras.", stacklevel=3
            )
        if unknown := {k: v for k, v in arguments.items() if k not in declared}:
            raise ValueError(
                f"Argument(s) not recognized: {unknown}. "
                f"{type(self).__name__} takes {sorted(declared)}."
            )
        for key, argument in declared.items():
            argument.__set__(self, arguments.get(key, argument.default))
        self._check_combination()
        self.skipped_steps = self.add_variable(
            (), dtype="int32", name="skipped_steps"
        )
        self._gradient_norm = self.add_variable(
            (), dtype="float32", name="gradient_norm"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # Keras would track the lists, layers and variables in an argument.
        argument = getattr(type(self), name, None)
        if isinstance(argument, settings.Argument):
            argument.__set__(self, value)
        else:
            super().__setattr__(name, value)

    @BACKEND.entry_point
    def build(self, variables: Sequence[Variable]) -> None:
        """Routes `variables` and creates their state."""
        if self.built:
            return
        self._check_combination()
        with BACKEND.eagerly():
            self._engine.build(list(variables))

    @BACKEND.entry_point
    def apply(
        self,
        grads: Sequence[Any],
        trainable_variables: Sequence[Variable] | None = None,
        *,
        skip: Any = None,
    ) -> None:
        """Takes one step.

        Args:
            grads: One gradient per variable: a tensor, `SparseRows`, the
                backend's own sparse form, or `None`.
            trainable_variables: May be left out once the optimizer is built.
            skip: A boolean or boolean tensor. If true, `skipped_steps` grows
                by 1 and nothing else changes.

        Example:

        >>> weight = keras.Variable([1.0])
        >>> SGD(0.5).apply([keras.ops.ones((1,))], [weight], skip=False)
        """
        grads = list(grads)
        if not grads:
            return
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
            if not self.built:  # Entering `build` has a cost on torch.
                self.build(trainable_variables)
        entries = self._engine.entries_for(trainable_variables, len(grads))
        self._engine.apply(grads, entries, skip)

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Any],
        trainable_variables: Sequence[Tensor],
        *,
        skip: Any = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`apply` as a pure function, on JAX and torch.

        Returns:
            The next `(trainable_variables, optimizer_variables)`.

        Example:

        >>> def step(optimizer, weights, state, grads):
        ...     return optimizer.stateless_apply(state, grads, weights)
        """
        if not BACKEND.is_stateless:
            return super().stateless_apply(
                optimizer_variables, grads, trainable_variables
            )
        entries = self._engine.entries_for(None, len(trainable_variables))
        weights, own = [entry.weight for entry in entries], self.variables
        if len(optimizer_variables) != len(own):
            raise ValueError(
                "Argument `optimizer_variables` must hold one value for each "
                f"of the {len(own)} `optimizer.variables`. Received: "
                f"{len(optimizer_variables)} values"
            )
        mapping = [
            *zip(weights, trainable_variables),
            *zip(own, optimizer_variables),
        ]
        with keras.StatelessScope(mapping) as scope:
            self.apply(grads, weights, skip=skip)
        value_of = scope.get_current_value
        return list(map(value_of, weights)), list(map(value_of, own))

    def update_step(
        self, gradient: Tensor, variable: Variable, learning_rate: Any
    ) -> None:
        """Not used: the step treats all variables together. Call `apply`."""
        raise NotImplementedError(
            f"{type(self).__name__} updates variables together. Call `apply`."
        )

    def exclude_from_weight_decay(
        self,
        var_list: Sequence[Variable] | None = None,
        var_names: Sequence[str] | str | None = None,
    ) -> None:
        """Spares weights from decay. Calls add up, and are saved.

        Args:
            var_list: Variables.
            var_names: Each is searched for in a variable's name, as in Keras,
                and also matched as a pattern against its path.

        Example:

        >>> AdamW().exclude_from_weight_decay(var_names=["bias", "norm_*"])
        """
        if self.built:
            raise ValueError(
                "`exclude_from_weight_decay()` can only be called before the "
                "optimizer is built."
            )
        names = [var_names] if isinstance(var_names, str) else var_names or ()
        new = Selection.of(
            "var_list and var_names", [*names, *(var_list or ())]
        )
        old = self._engine.undecayed
        self._engine.undecayed = Selection(
            old.patterns + new.patterns, old.objects + new.objects, old.paths
        )

    @property
    def routing(self) -> list[Record]:
        """Once built, a record per variable, in order.

        Each has `path`, `rule`, `matrices`, `learning_rate_scale` and `reason`.
        """
        routes = [entry.route for entry in self._built_plan("routing").entries]
        return [
            Record(
                route.path,
                route.rule,
                route.layout.matrices,
                route.learning_rate_scale * self._rate_ratio(route.rule),
                route.reason,
            )
            for route in routes
        ]

    def summary(self) -> None:
        """Prints the routing, the state per rule, and the fast path in use.

        Example:

        >>> optimizer = Muon()
        >>> optimizer.build([keras.Variable(np.eye(4, dtype="float32"))])
        >>> optimizer.summary()  # doctest: +ELLIPSIS
        Optimizer: ...
        """
        entries = self._built_plan("summary()").entries
        summary.show(self.name, entries, self.routing, self._engine.describe())

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Holds the averages in the model; the weights come back bit for bit.

        Example:

        >>> optimizer = AdamW(use_ema=True)
        >>> with optimizer.averaged_weights():
        ...     pass  # Evaluate or export the model here.
        """
        if not self.use_ema:
            raise ValueError(
                "`averaged_weights()` needs an optimizer that averages. "
                "Received: use_ema=False"
            )
        plan = self._engine.plan
        entries = [e for e in plan.entries if not e.is_frozen] if plan else []
        with averaging.swapped_in(BACKEND.store(), entries):
            yield

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Ends a run: puts the averages into `var_list`, and reports skips."""
        plan = self._engine.plan
        # JAX's `fit` also calls this after an error, with the variables empty.
        if plan is None or BACKEND.is_purged(self.skipped_steps):
            return
        if self.use_ema:
            for index in self._positions_of(var_list):
                if index is not None:
                    averaging.overwrite(BACKEND.store(), plan.entries[index])
        if BACKEND.is_readable(self.skipped_steps):
            self._engine.report_skips()

    def save_own_variables(self, store: Any) -> None:
        """Writes the state, by key."""
        checkpoint.save(self, store)

    def load_own_variables(self, store: Any) -> None:
        """Reads the state now, or keeps it until the optimizer is built."""
        arrays = {key: np.asarray(store[key]) for key in list(store.keys())}
        if checkpoint.MANIFEST in arrays and "0" not in arrays:
            self._engine.load(checkpoint.Checkpoint.parse(arrays))
        elif arrays:
            self._engine.load(KerasCheckpoint(arrays, self))

    def get_config(self) -> dict[str, Any]:
        """The arguments, and the resolved routing once there is one."""
        declared = settings.declared(type(self))
        routes = self._engine.current_routes()
        sources = self._settings.sources()
        paused = [k for k in self._settings.held_on if sources[k].is_off]
        return {
            "name": self.name,
            **{
                key: argument.serialize(self)
                for key, argument in declared.items()
            },
            "format_version": saved_routes.FORMAT_VERSION,
            "excluded_from_weight_decay": self._engine.undecayed.to_config(),
            **({"keeps_state_for": sorted(paused)} if paused else {}),
            "resolved_routing": routes.to_config() if routes else None,
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Any = None
    ) -> Any:
        """The inverse of `get_config`. It also takes a Keras class's config."""
        config = dict(config)
        saved_routes.check_version(config.pop("format_version", 1))
        undecayed = config.pop("excluded_from_weight_decay", None)
        routes = config.pop("resolved_routing", None)
        paused = config.pop("keeps_state_for", ())
        for key, argument in settings.declared(cls).items():
            if key in config:
                config[key] = argument.deserialize(config[key], custom_objects)
        optimizer = cls(**config)
        optimizer._settings.held_on.update(paused)
        if undecayed:
            optimizer._engine.undecayed = Selection.from_config(undecayed)
        if routes:
            optimizer._engine.saved_routes = SavedRoutes.from_config(routes)
        return optimizer

    def _router(self) -> Router:
        model = BACKEND.unwrap(self._engine.model)
        return Router(
            self._rule_name, self.groups, self._engine.undecayed, model=model
        )

    def _aliases(self, rule: str) -> dict[str, str]:
        """Our names for those arguments of `rule` that we name otherwise."""
        return {}

    def _rates(
        self, rule: str, values: dict[str, Scalar]
    ) -> tuple[Scalar, Scalar]:
        """The learning rate and the weight decay of `rule` in this step."""
        return values["learning_rate"], values["weight_decay"]

    def _rate_ratio(self, rule: str) -> float:
        """What `_rates` multiplies the learning rate by, for display."""
        return 1.0

    def _use_model(self, model: Any) -> None:
        if not isinstance(BACKEND.unwrap(model), keras.Layer | None):
            raise checks.invalid("model", "a Keras model or layer", model)
        self._engine.model = model

    def _check_combination(self) -> None:
        clips = {name: getattr(self, name) for name in CLIPS}
        if sum(value is not None for value in clips.values()) > 1:
            given = ", ".join(
                f"{name}={value}" for name, value in clips.items()
            )
            raise ValueError(
                "Only one of `clipnorm`, `clipvalue` and `global_clipnorm` can "
                f"be set. Received: {given}"
            )

    def _built_plan(self, what: str) -> Plan:
        if self._engine.plan is None:
            raise NotBuiltError(
                f"`{what}` needs a built optimizer. Train for a step, or call "
                "`optimizer.build(model.trainable_variables)`."
            )
        return self._engine.plan

    def _averages_to_swap(self) -> list[Variable]:
        entries = self._engine.plan.entries if self._engine.plan else []
        for entry in entries:
            averaging.refresh(BACKEND.store(), entry)
        return [entry.state[AVERAGE] for entry in entries]


class NotBuiltError(ValueError, AttributeError):
    """An `AttributeError` too, since frameworks probe every property."""
