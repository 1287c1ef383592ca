"""The base class: a thin shell between Keras and the shared step."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any
from typing import ClassVar

from keras_optim import _checks as checks
from keras_optim._arguments import arguments as declarations
from keras_optim._arguments import groups as named_groups
from keras_optim._arguments import recipes
from keras_optim._arguments.settings import Settings
from keras_optim._backends import BACKEND
from keras_optim._base import averaging
from keras_optim._base import calls
from keras_optim._base import descriptions
from keras_optim._base import diagnosis
from keras_optim._base import state_trees
from keras_optim._base import summary
from keras_optim._base import validation
from keras_optim._base.handle import Handle
from keras_optim._base.hooks import Hooks
from keras_optim._base.lifecycle import Lifecycle
from keras_optim._base.routing import RoutingSetup
from keras_optim._base.runner import Runner
from keras_optim._base.shared_arguments import SharedArguments
from keras_optim._base.skips import SkipReporter
from keras_optim._compat import internals
from keras_optim._migrations import files
from keras_optim._migrations.by_position import OldStores
from keras_optim._routing.group import RATE_FIELDS
from keras_optim._routing.route import Record
from keras_optim._saving import configs
from keras_optim._saving import saver
from keras_optim._saving import wrappers
from keras_optim._state.plan import Counters
from keras_optim._state.plan import Plan
from keras_optim._step.assignments import Following
from keras_optim._step.loss_scale import LossScale
from keras_optim._types import Tensor
from keras_optim._types import Variable


class Optimizer(SharedArguments, Hooks, internals.KerasOptimizer):
    """The base class of an optimizer. `rules.register` gives it its rule.

    A subclass declares its rule's arguments as `Hyper` and `Option`, and
    passes their values on by name. It also takes the shared arguments, which
    `docs/reference.md` describes.

    Example:

    >>> isinstance(AdamW(), rules.Optimizer)
    True
    """

    _rule_name: ClassVar[str]
    _shared_arguments: ClassVar[frozenset[str]]
    _settings: Settings
    _routing: RoutingSetup
    _old_stores: OldStores
    _lifecycle: Lifecycle

    def __init__(self, name: str | None = None, **arguments: Any) -> None:
        validation.check_class(type(self), Optimizer)
        if not isinstance(name, str | None):
            wanted = "a string (pass a rate as `learning_rate=`)"
            raise checks.invalid("name", wanted, name)
        self._keep(
            _settings=Settings(),
            _routing=RoutingSetup(
                self._rule_name, arguments.pop("model", None)
            ),
            _old_stores=OldStores(self._rule_name),
        )
        super().__init__(name)
        declarations.assign_all(self, arguments)
        for group in self.groups:
            recipes.check_options(group, self._rule_names())
        self.skipped_steps = self.add_variable(
            (), dtype="int", name="skipped_steps"
        )
        self._gradient_norm = self.add_variable(
            (), dtype="float32", name="gradient_norm"
        )
        names = type(self).__name__, self.name
        own = self._settings, self._counters(), self._old_stores
        skips = SkipReporter(*names, self._counters())
        self._keep(
            _lifecycle=Lifecycle(saver.Saver(self, *own), self._routing, skips)
        )
        descriptions.check_selections(self, BACKEND.unwrap(self._routing.model))

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        saver.load_extras_after_build(
            cls, operator.attrgetter("_lifecycle.saver")
        )

    def __setattr__(self, name: str, value: Any) -> None:
        argument = getattr(type(self), name, None)
        if not isinstance(argument, declarations.Argument):
            validation.check_attribute(type(self), name, value)
            super().__setattr__(name, value)
            return
        # Keras would track the lists, layers and variables in an argument.
        argument.__set__(self, value)
        # Keras's `LossScaleOptimizer` clears this argument of the optimizer
        # that it wraps, which is the only sign that the wrapper exists.
        if name == "loss_scale_factor" and hasattr(self, "_lifecycle"):
            self._lifecycle.skips.is_wrapped |= value is None

    @property
    def variables(self) -> list[Variable]:
        """All state. Variables that later formats have added come last."""
        if self._runner is None:
            return list(super().variables)
        if BACKEND.follows is Following.VALUES:
            # A step on JAX takes its state from here.
            self._lifecycle.refresh()
        untracked = *self._runner.plan.statistics, *self._old_stores.added
        return [*super().variables, *untracked]

    @property
    def routing(self) -> list[Record]:
        """Once built, a record per variable, in order.

        Each has `path`, `rule`, `matrices`, `learning_rate_scale` and `reason`.
        """
        plan = self._built_runner("routing").plan
        return summary.records(plan, self._settings)

    @BACKEND.entry_point
    def build(self, variables: Sequence[Variable]) -> None:
        """Routes `variables` and creates their state."""
        if not self.built:
            self._lifecycle.build([*variables])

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
        self._step(grads, trainable_variables, skip, None)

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
        arguments = optimizer_variables, grads, trainable_variables
        if not BACKEND.is_stateless:
            return super().stateless_apply(*arguments)
        return calls.stateless_apply(self, self._handle(), *arguments, skip)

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
        self._routing.exclude_from_weight_decay(var_list, var_names)

    def set_group(
        self,
        name: str,
        *,
        learning_rate_scale: float | None = None,
        weight_decay: float | None = None,
    ) -> None:
        """Changes a named `Group` from the next step on, without recompiling.

        Args:
            name: The `name` of the group.
            learning_rate_scale: The new factor, or `None` to keep the old one.
            weight_decay: The new decay, or `None` to keep the old one.

        Example:

        >>> optimizer = AdamW(groups=[Group("dense", name="body")])
        >>> optimizer.set_group("body", learning_rate_scale=0.1)
        """
        fields = dict(zip(RATE_FIELDS, (learning_rate_scale, weight_decay)))
        named_groups.set_rates(self._settings, name, fields)

    def averaged_weights(self) -> contextlib.AbstractContextManager[None]:
        """Holds the averages in the model; the weights come back bit for bit.

        Example:

        >>> optimizer = AdamW(use_ema=True)
        >>> with optimizer.averaged_weights():
        ...     pass  # Evaluate or export the model here.
        """
        return self._lifecycle.averaging.swapped_in(self._averages())

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Ends a run: puts the averages into `var_list`, and reports skips."""
        # JAX's `fit` also calls this after an error, with the variables empty.
        if self._runner is None or BACKEND.is_purged(self.skipped_steps):
            return
        self._lifecycle.refresh()
        if self.use_ema:
            self._lifecycle.averaging.finalize(self._positions_of(var_list))
        if BACKEND.is_readable(self.skipped_steps):
            runner = self._runner
            self._lifecycle.skips.report_run(
                runner.plan, runner.latest_loss_scale
            )
            self._settings.undo_zeroing()
            assert self._lifecycle.survey is not None
            self._lifecycle.survey.warn()
        self._runner.warn_of_late_constraint()

    def summary(self) -> None:
        """Prints the routing, the state per rule, and the fast path in use.

        Example:

        >>> optimizer = Muon()
        >>> optimizer.build([keras.Variable(np.eye(4, dtype="float32"))])
        >>> optimizer.summary()  # doctest: +ELLIPSIS
        Optimizer: ...
        """
        runner = self._built_runner("summary()")
        # Once training has begun, one rank alone must be able to print.
        if not self._lifecycle.has_begun:
            self._lifecycle.refresh()
        path = BACKEND.entry_point(runner.describe)()
        summary.show(self.name, runner.plan, self._settings, path)

    def diagnose(self) -> diagnosis.Diagnosis:
        """A record for each weight. It prints as a table, the worst first.

        Each has `path`, `rule`, `gradient_norm` (at the last call, after
        scaling and before clipping), `weight_norm`, and `nonfinite_steps`
        (since build, loading or a reset).

        Example:

        >>> optimizer, weight = SGD(), keras.Variable([3.0, 4.0])
        >>> optimizer.apply([keras.ops.zeros((2,))], [weight])
        >>> optimizer.diagnose()[0].weight_norm
        5.0
        """
        return diagnosis.of(self._built_runner("diagnose()").plan)

    def get_config(self) -> dict[str, Any]:
        """The arguments, and the resolved routing once there is one."""
        routing = self._routing.saved(self, self._plan())
        settings, weights = self._settings, self._routing.weights()
        config = configs.write(self, settings, routing, weights)
        return config | named_groups.base_rate_config(settings)

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Any = None
    ) -> Any:
        """The inverse of `get_config`. It also takes a Keras class's config."""
        config = files.config(config, cls._rule_name)
        arguments, kept, routing = configs.read(cls, config, custom_objects)
        arguments.pop(named_groups.BASE_RATE, None)
        optimizer = cls(**arguments)
        if named_groups.BASE_RATE in config:
            optimizer._settings.base_rate = config[named_groups.BASE_RATE]
        optimizer._settings.keeps_state_for.update(kept)
        optimizer._routing.restore(routing)
        return optimizer

    def save_own_variables(self, store: Any) -> None:
        """Writes the state, by key."""
        self._lifecycle.save(store)

    def load_own_variables(self, store: Any) -> None:
        """Reads the state now, or keeps it until the optimizer is built."""
        self._lifecycle.load(store)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes the values of `variables`, or of those of Keras's class.

        As in Keras, the only hyperparameter that this sets is the rate.
        """
        with self._lifecycle.loading():
            self._lifecycle.saver.set_weights(weights)

    def reset_state(self) -> None:
        """Returns state and counters to their start. Hyperparameters stay.

        Example:

        >>> AdamW().reset_state()
        """
        with self._lifecycle.loading(is_reset=True):
            self._lifecycle.saver.reset()

    def _handle(self) -> Handle:
        """All that callbacks and wrappers may use beside the public members."""
        return Handle(
            self._rule_name,
            self._plan(),
            self._counters(),
            self._settings.hypers["learning_rate"].is_function,
            self._lifecycle.skips,
            self._lifecycle.averaging if self._averages() else None,
            self._lifecycle,
            self._step,
        )

    def _step(
        self,
        grads: Sequence[Any],
        weights: Sequence[Variable] | None,
        skip: Any,
        loss_scale: LossScale | None,
    ) -> None:
        """`apply`, with the dynamic loss scale of a wrapper if there is one."""
        grads = list(grads)
        if not grads:
            return
        if weights is None:
            parameters = calls.unfrozen(self._plan(), len(grads))
        else:
            weights = list(weights)
            if not self.built:  # On torch, even an idle `build` takes time.
                self.build(weights)
            parameters = calls.named(self._plan(), weights, self._positions_of)
        self._lifecycle.averaging.check_can_step()
        runner = self._built_runner("apply()")
        self._lifecycle.before_step(runner)
        runner.apply(grads, parameters, skip, loss_scale)
        self._lifecycle.skips.watch(
            runner.plan, is_scaled=loss_scale is not None
        )

    @property
    def _runner(self) -> Runner | None:
        # The constructor sets the lifecycle last.
        lifecycle = vars(self).get("_lifecycle")
        return lifecycle.runner if lifecycle else None

    def _built_runner(self, what: str) -> Runner:
        if self._runner is None:
            raise calls.not_built(what)
        return self._runner

    def _plan(self) -> Plan | None:
        return self._runner.plan if self._runner else None

    def _counters(self) -> Counters:
        return Counters(
            self._call_counter(), self.skipped_steps, self._gradient_norm
        )

    def _rule_names(self) -> list[str]:
        return recipes.rule_names(type(self), self._settings)

    def _averages(self) -> bool:
        return averaging.is_enabled(self.use_ema, self._rule_names())

    def _averages_to_swap(self) -> list[Variable]:
        return self._lifecycle.averaging.variables_to_swap()

    def _prepare_variable(self, variable: Variable) -> None:
        self._old_stores.prepare(variable)


Optimizer._shared_arguments = frozenset(declarations.declared(Optimizer))
wrappers.install(Optimizer, operator.attrgetter("_old_stores"))
state_trees.install(Optimizer)
