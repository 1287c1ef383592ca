"""The base class: a thin shell between Keras and the shared step."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from collections.abc import Sequence
from typing import Any

import keras

from keras_optim import _checks as checks
from keras_optim._arguments import arguments as settings
from keras_optim._arguments import groups as named_groups
from keras_optim._arguments import recipes
from keras_optim._arguments.arguments import Hyper
from keras_optim._arguments.arguments import Option
from keras_optim._arguments.sources import CLIPS
from keras_optim._backends import BACKEND
from keras_optim._base import averaging
from keras_optim._base import building
from keras_optim._base.configs import Seen
from keras_optim._base.reports import Reporting
from keras_optim._base.steps import Steps
from keras_optim._contracts.rule import RULES
from keras_optim._routing.group import RATE_FIELDS
from keras_optim._routing.selection import Selection
from keras_optim._state.keys import AVERAGE
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._state.statistics import Statistics
from keras_optim._types import Tensor
from keras_optim._types import Variable

_DECAY_MODES = ("decoupled", "decay_then_clip", "clip_then_decay", "cautious")


class Optimizer(Reporting):
    """The base class of an optimizer. `rules.register` gives it its rule.

    A subclass declares its rule's arguments as `Hyper` and `Option`, and
    passes their values on by name. It also takes the arguments below, which
    `docs/reference.md` describes.

    Attributes:
        exclude_layers: Under a rule for matrices, patterns that get AdamW.
        exclude_embeddings: Under such a rule, whether tables get AdamW.

    Example:

    >>> isinstance(AdamW(), rules.Optimizer)
    True
    """

    exclude_layers: Any = ()
    exclude_embeddings: Any = True

    learning_rate = settings.LearningRate(checks.NON_NEGATIVE)
    weight_decay = Hyper(checks.NON_NEGATIVE, named={None: 0.0})
    gradient_scale = Hyper(checks.FINITE, 1.0)
    clipnorm = settings.Clip()
    clipvalue = settings.Clip()
    global_clipnorm = settings.Clip()
    loss_scale_factor = Option(checks.optional(checks.POSITIVE))
    gradient_accumulation_steps = Option(checks.count_or_off(2, 2**30))
    use_ema = Option(checks.flag, False)
    ema_momentum = Hyper(checks.UP_TO_ONE, 0.99)
    ema_overwrite_frequency = Option(checks.count_or_off(1))
    ema_update_frequency = Option(checks.integer(1), 1)
    ema_start_step = Option(checks.integer(0), 0)
    groups = named_groups.Groups()
    weight_decay_mode = Option(checks.one_of(*_DECAY_MODES), "decoupled")
    skip_nonfinite = Option(checks.flag, True)
    state_dtype = Option(checks.one_of(None, "float32", "bfloat16", "sfp8"))
    shard_state = Option(checks.flag, False)
    fast_path = Option(checks.one_of("auto", True, False), "auto")

    def __init__(self, name: str | None = None, **arguments: Any) -> None:
        if not hasattr(self, "_rule_name"):
            raise TypeError(
                f"{type(self).__name__} has no rule. Decorate the class with "
                "`@rules.register(name, rule)`."
            )
        if type(self).update_step is not Optimizer.update_step:
            raise TypeError(
                f"{type(self).__name__} overrides `update_step`, which is "
                "never called here: all weights are updated together. Write "
                "its arithmetic as a rule, with `keras_optim.rules`."
            )
        if not isinstance(name, str | None):
            wanted = "a string (pass a rate as `learning_rate=`)"
            raise checks.invalid("name", wanted, name)
        model = arguments.pop("model", None)
        if not isinstance(BACKEND.unwrap(model), keras.Layer | None):
            raise checks.invalid("model", "a Keras model or layer", model)
        super().__init__(name, model)
        declared = settings.declared(type(self))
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
        rate = self._settings.values["learning_rate"]
        if not rate.is_function:
            with BACKEND.eagerly():
                self._settings.first_rate = rate.current()
        for group in self.groups:
            recipes.check_options(group, self._rule_names())
        self.skipped_steps = self.add_variable(
            (), dtype="int", name="skipped_steps"
        )
        self._gradient_norm = self.add_variable(
            (), dtype="float32", name="gradient_norm"
        )
        self._keep(_seen=Seen())
        self._setup.is_wrapped = False

    def __setattr__(self, name: str, value: Any) -> None:
        # Keras would track the lists, layers and variables in an argument.
        argument = getattr(type(self), name, None)
        if isinstance(argument, settings.Argument):
            argument.__set__(self, value)
            # This is all that Keras's wrapper tells the optimizer inside.
            self._setup.is_wrapped |= (
                name == "loss_scale_factor" and value is None
            )
        else:
            super().__setattr__(name, value)

    @property
    def variables(self) -> list[Variable]:
        """The statistics stay last, so that they move no other variable."""
        statistics = self._steps.plan.statistics if self._steps else ()
        return [*super().variables, *statistics]

    @BACKEND.entry_point
    def build(self, variables: Sequence[Variable]) -> None:
        """Routes `variables` and creates their state."""
        if self.built:
            return
        self._check_combination()
        weights = list(variables)
        dtype = building.scalar_dtype(weights)
        with BACKEND.eagerly(), building.precision(dtype):
            self._build(weights, dtype)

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
        parameters = self._parameters_for(trainable_variables, len(grads))
        if self._setup.is_swapped:
            raise RuntimeError(averaging.NO_STEPS)
        self._built_steps("apply()").apply(grads, parameters, skip)
        self._watch()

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
        return self._apply_purely(
            self, optimizer_variables, grads, trainable_variables, skip
        )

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
        old = self._setup.undecayed
        self._setup.undecayed = Selection(
            old.patterns + new.patterns, old.objects + new.objects, old.paths
        )

    def set_group(
        self,
        name: str,
        *,
        learning_rate_scale: float | None = None,
        weight_decay: float | None = None,
    ) -> None:
        """Changes a named `Group` from the next step on, without recompiling.

        Args:
            name: The group's.
            learning_rate_scale: `None` leaves it as it is.
            weight_decay: Likewise.

        Example:

        >>> optimizer = AdamW(groups=[Group("dense", name="body")])
        >>> optimizer.set_group("body", learning_rate_scale=0.1)
        """
        values = (learning_rate_scale, weight_decay)
        named_groups.assign(self, name, dict(zip(RATE_FIELDS, values)))

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Holds the averages in the model; the weights come back bit for bit.

        Example:

        >>> optimizer = AdamW(use_ema=True)
        >>> with optimizer.averaged_weights():
        ...     pass  # Evaluate or export the model here.
        """
        if not self._averages():
            raise ValueError(
                "`averaged_weights()` needs an optimizer that averages. "
                "Received: use_ema=False"
            )
        if self._steps is None:
            yield
            return
        values = {} if self.use_ema else self._steps.values()
        was_swapped, self._setup.is_swapped = self._setup.is_swapped, True
        try:
            with averaging.swapped_in(
                BACKEND.store(), self._steps.plan, values
            ):
                yield
        finally:
            self._setup.is_swapped = was_swapped

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Ends a run: puts the averages into `var_list`, and reports skips."""
        # JAX's `fit` also calls this after an error, with the variables empty.
        if self._steps is None or BACKEND.is_purged(self.skipped_steps):
            return
        parameters = self._steps.plan.parameters
        for index in self._positions_of(var_list) if self.use_ema else ():
            if index is not None:
                averaging.overwrite(BACKEND.store(), parameters[index])
        if BACKEND.is_readable(self.skipped_steps):
            self._report_run()
            self._settings.undo_zeroing()
        if (
            missed := self._settings.is_traced
            and self._steps.with_new_constraint()
        ):
            warnings.warn(
                f"The constraint of '{missed[0].route.path}' was set after the "
                "step had been compiled, and has not been applied. Call "
                "`model.compile` again, with this same optimizer.",
                stacklevel=2,
            )

    def _apply_purely(
        self,
        outer: Any,
        state: Sequence[Tensor],
        grads: Sequence[Any],
        values: Sequence[Tensor],
        skip: Any,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`stateless_apply` of `outer`, which is this optimizer or wraps it."""
        if not BACKEND.is_stateless:
            return super().stateless_apply(state, grads, values)
        parameters = self._parameters_for(None, len(values))
        weights, own = [p.weight for p in parameters], outer.variables
        # Lists that were stored without the statistics get none back.
        unlisted = len(Statistics._fields)
        if len(own) - len(state) not in (0, unlisted):
            raise ValueError(
                "Argument `optimizer_variables` must hold one value for each "
                f"of the {len(own)} `optimizer.variables`. Received: "
                f"{len(state)} values"
            )
        mapping = [*zip(weights, values), *zip(own, state)]
        with keras.StatelessScope(mapping) as scope:
            outer.apply(grads, weights, **given_skip(skip))
        value_of = scope.get_current_value
        return list(map(value_of, weights)), list(
            map(value_of, own[: len(state)])
        )

    def _build(self, weights: list[Variable], dtype: str) -> None:
        setup, sources = self._setup, self._settings.sources()
        candidates = self._candidates(weights)
        building.check_weights(candidates)
        routes = setup.routes(self._router(), candidates)
        by_name, functions = recipes.recipes_for(
            self, routes, self.groups, dtype
        )
        parameters = [
            Parameter(i, weight, route, by_name[route.recipe])
            for i, (weight, route) in enumerate(zip(weights, routes))
        ]
        plan = self._plan(parameters)
        replicas = BACKEND.replicas(setup.model)
        plan.placement = BACKEND.placement(plan, replicas)
        kernels = BACKEND.kernels(plan, self.fast_path, replicas)
        building.check_plan(plan)
        building.warn_of_low_bits(plan)

        # Nothing can be wrong from here on.
        for source in sources.values():
            source.materialize(self, dtype)
            if source.argument.switch and source.argument.name not in CLIPS:
                source.is_pinned_off |= source.is_off
        with BACKEND.creating_constants():
            plan.allocate(self.add_variable, BACKEND)
            with keras.name_scope(self.name, caller=self):
                plan.statistics = Statistics.allocate(len(weights), dtype)
        BACKEND.export_with(self, plan.statistics._asdict())
        pending = setup.pending
        setup.let_go()
        self._settings.values["groups"] = named_groups.resolved(
            self.groups, weights
        )
        self._keep(_steps=Steps(kernels, self._settings, functions, replicas))
        self._settings.sealed = True
        self._mark_built(weights)
        if pending is not None:
            self._load_pending(pending)

    def _plan(self, parameters: list[Parameter]) -> Plan:
        names = [field.name for field in dataclasses.fields(Plan)[3:]]
        options = {name: getattr(self, name) for name in names}
        return Plan(
            parameters, self._counters(), self._settings.clip(), **options
        )

    def _parameters_for(
        self, weights: Sequence[Variable] | None, count: int
    ) -> list[Parameter]:
        """Those of `weights`, or of `count` weights that go unnamed."""
        if self._steps is None:
            raise ValueError(
                "The optimizer must be built to take gradients without their "
                "variables. Call `optimizer.build(trainable_variables)` first."
            )
        parameters = self._steps.plan.parameters
        if weights is None:
            unfrozen = [p for p in parameters if not p.is_frozen]
            if count != len(unfrozen):
                raise _unknown(
                    f"{count} variables for {len(unfrozen)} unfrozen ones"
                )
            return unfrozen
        positions = self._positions_of(weights)
        if None in positions:
            weight = weights[positions.index(None)]
            raise _unknown(f"variable '{getattr(weight, 'path', weight.name)}'")
        return [parameters[i] for i in positions if i is not None]

    def _check_combination(self) -> None:
        settings.check_one_clip({name: getattr(self, name) for name in CLIPS})
        building.check_counts(self)

    def _averages(self) -> bool:
        rules = [RULES[name] for name in self._rule_names()]
        return self.use_ema or any(map(averaging.has_own_point, rules))

    def _averages_to_swap(self) -> list[Variable]:
        parameters = self._steps.plan.parameters if self._steps else []
        for parameter in parameters:
            averaging.refresh(BACKEND.store(), parameter)
        return [parameter.state[AVERAGE] for parameter in parameters]


Optimizer._step_arguments = frozenset(settings.declared(Optimizer))


def given_skip(skip: Any) -> dict[str, Any]:
    """A subclass may have overridden `apply` with Keras's signature."""
    return {} if skip is None else {"skip": skip}


def _unknown(received: str) -> ValueError:
    return ValueError(
        "Unknown variable: this optimizer can only update the variables that "
        "it was built with. They may be frozen later, but after unfreezing "
        f"others, compile with a new optimizer. Received: {received}"
    )
