"""Converts stores that hold variables' values and no manifest.

Those are lists, state trees such as Orbax's, and `tf.train.Checkpoint`. Each
format has only added variables at the end of `optimizer.variables`.
"""

import contextlib
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_optim._backends import BACKEND
from keras_optim._migrations import auto_muon
from keras_optim._migrations.remainders import OldRemainders
from keras_optim._state import keys
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._state.statistics import Statistics
from keras_optim._state.tracking import UNKNOWN
from keras_optim._tensors import shape_of
from keras_optim._types import Variable


class OldStores:
    """One optimizer's converter.

    Args:
        rule: The name of the optimizer's own.
    """

    def __init__(self, rule: str) -> None:
        self._has_old_units = rule in auto_muon.RULES
        self.remainders = OldRemainders()
        self._hypers: Sequence[Variable] = ()
        self._plan: Plan | None = None
        self._creating: tuple[Parameter, str] | None = None
        self._waiting: list[Any] = []

    def last(self, plan: Plan) -> dict[str, str]:
        """The `last` of `Settings.materialize`.

        AutoMuon has one hyperparameter more than in format 3. `decay_scale`
        takes the place of `weight_decay`, as it has the meaning that that had.
        """
        if not self._has_old_units:
            return {}
        added = "decay_scale" if plan.couples_decay else "weight_decay"
        return {added: "decay_scale"}

    def attach(self, plan: Plan, hypers: Sequence[Variable]) -> None:
        """`hypers` are the hyperparameters whose variables go last."""
        self._plan, self._hypers = plan, hypers
        if self._waiting:
            self._restore_added(self._waiting.pop())

    @property
    def added(self) -> list[Variable]:
        """The variables that format 4 has added, once there is a plan."""
        if (plan := self._plan) is None:
            return []
        clocks = plan.optional_clocks()
        return [*plan.tracking.variables, *clocks, *self._hypers]

    @property
    def lacking(self) -> tuple[int, int]:
        """How many values a list lacks: of format 2 or 3, and of format 1."""
        return len(self.added), len(self.added) + len(Statistics._fields)

    def forget_tracking(self) -> None:
        """After a store without it, the state is taken as it is."""
        assert self._plan is not None
        next_iteration, samples = self._plan.tracking
        BACKEND.assign(next_iteration, UNKNOWN)
        if samples is not None:
            BACKEND.assign(samples, np.zeros(shape_of(samples)))
        for variable in self._plan.optional_clocks():
            BACKEND.assign(variable, 0.0)

    def convert_rate(self, rate: Variable | None) -> None:
        """Call it once an older store has filled that variable."""
        if self._has_old_units and rate is not None:
            BACKEND.assign(rate, auto_muon.rate(float(BACKEND.to_host(rate))))

    def stand_ins(self) -> list[tuple[Variable, Any]]:
        """Values for the variables that an older stateless state lacks."""
        assert self._plan is not None
        if self._has_old_units:
            raise ValueError(
                "This state of AutoMuon is of an older format, in which the "
                "rate had other units. Convert it with "
                "`optimizer.set_weights(state)`, and take the state from "
                "`optimizer.variables` again."
            )
        return [
            (v, np.full(shape_of(v), UNKNOWN * (not v.shape), v.dtype))
            for v in self._plan.tracking.variables
        ] + [(v, np.zeros((), v.dtype)) for v in self._plan.optional_clocks()]

    def after_tree(
        self,
        tree: Mapping[str, Any],
        hypers: Mapping[str, Variable],
        before: Mapping[str, Any],
    ) -> None:
        """Mends what Keras has assigned from a tree of one of our optimizers.

        Args:
            tree: Its values by path.
            hypers: The variables of the hyperparameters, by name.
            before: Their values before the tree was assigned.
        """
        assert self._plan is not None
        plan = self._plan
        values = {id(v): tree[v.path] for v in plan.state() if v.path in tree}
        self.remainders.take_among(plan, values)
        if plan.tracking.next_iteration.path in tree:
            return
        self.forget_tracking()
        if (rate := hypers.get("learning_rate")) is not None:
            self.convert_rate(rate if rate.path in tree else None)
        decay, scale = map(hypers.get, ("weight_decay", "decay_scale"))
        if self._has_old_units and not plan.couples_decay:
            if decay is not None and scale is not None and decay.path in tree:
                BACKEND.assign(scale, tree[decay.path])
                BACKEND.assign(decay, before["weight_decay"])

    @contextlib.contextmanager
    def creating(self, parameter: Parameter, key: str) -> Iterator[None]:
        """Tells `prepare` whose variable is being created, on its device."""
        self._creating = parameter, key
        try:
            with BACKEND.beside(parameter.weight):
                yield
        finally:
            self._creating = None

    def prepare(self, variable: Variable) -> None:
        """Gives a new variable the form that `tf.train.Checkpoint` holds."""
        checkpoints = BACKEND.checkpoints
        if variable.name.endswith(("skipped_steps", keys.HAS_AVERAGE)):
            checkpoints.save_as_int32(variable)
        if self._creating is not None:
            self._prepare_state(variable, *self._creating)
        elif variable.name == "learning_rate" and self._has_old_units:
            checkpoints.save_as_vector(
                variable, lambda x: x * auto_muon.RATE_UNIT
            )
        elif variable.name == "gradient_norm":
            # As entries of their own, the added variables would make
            # `assert_consumed()` fail for every older checkpoint.
            checkpoints.save_with(
                variable, lambda: self.added, self._restore_added
            )

    def _prepare_state(
        self, variable: Variable, parameter: Parameter, key: str
    ) -> None:
        checkpoints, rank = BACKEND.checkpoints, len(parameter.shape)
        for format_ in parameter.formats.values():
            if format_.key == key and format_.widened_from:
                checkpoints.save_as_bits(variable, format_.widened_from)
        # These three have 16 bits today, and had 32 before format 3.
        if key == keys.REMAINDER:
            checkpoints.save_in_pairs(
                variable, rank, lambda x: self.remainders.take(parameter, x)
            )
        elif key == keys.NO_REMAINDER:
            checkpoints.save_in_pairs(variable, rank, lambda _: 0)
        elif key == keys.ACCUMULATOR and parameter.sums_dtype == "bfloat16":
            checkpoints.save_in_pairs(variable, rank, lambda sums: sums)

    def _restore_added(self, bits: Any) -> None:
        if self._plan is None:
            self._waiting[:] = [bits]
        elif bits is None or not BACKEND.checkpoints.unpack(bits, self.added):
            self.forget_tracking()
