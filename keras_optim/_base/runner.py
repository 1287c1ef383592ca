"""Turns one call of `apply` into a step's inputs, and runs that step."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from keras_optim._arguments.settings import Settings
from keras_optim._backends import BACKEND
from keras_optim._backends.base import Run
from keras_optim._base import validation
from keras_optim._compat.internals import in_stateless_scope
from keras_optim._compat.internals import precision
from keras_optim._contracts.lookups import TableMark
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._contracts.store import Store
from keras_optim._saving.lora import Adapters
from keras_optim._state.parameter import Parameter
from keras_optim._step import gradients
from keras_optim._step.assignments import Assignments
from keras_optim._step.assignments import Following
from keras_optim._step.call import Call
from keras_optim._step.loss_scale import LossScale
from keras_optim._step.paths import Kernels
from keras_optim._step.step import Step
from keras_optim._types import Scalar
from keras_optim._types import SparseRows
from keras_optim._types import Variable

# At most this many steps are cached. An eager model with unused branches has
# many patterns of missing gradients, and each needs a step of its own.
_MAX_STEPS = 64
_Compiled = tuple[Step, Run]


class Runner:
    """Runs a built optimizer, with one `Step` for each pattern of gradients.

    Args:
        kernels: Binds the optimizer's passes to kernels.
        settings: The values of the optimizer's arguments.
        replicas: The devices that are known to run the same step.

    Attributes:
        just_guarded: The statistics of batch normalisation that `build` has
            guarded. TensorFlow may have traced their writes before that.
        adapters: The LoRA adapters that it trains.
    """

    def __init__(
        self, kernels: Kernels, settings: Settings, replicas: Any
    ) -> None:
        self.kernels, self.plan = kernels, kernels.plan
        self.settings, self.replicas = settings, replicas
        self._maxima = {
            p.index for p in self.plan.parameters if p.is_overwritten
        }
        self._empty = {p.index for p in self.plan.parameters if not p.size}
        self._steps: dict[Any, _Compiled] = {}
        self._latest: Step | None = None
        self.just_guarded: list[Variable] = []
        self.adapters = Adapters(self.plan, ())
        self._versions: object = None

    def apply(
        self,
        grads: Sequence[Any],
        parameters: Sequence[Parameter],
        skip: Any,
        loss_scale: LossScale | None,
    ) -> None:
        """Takes one step. `loss_scale` is None unless a wrapper calls."""
        plan, primitives = self.plan, BACKEND.primitives
        if self.just_guarded:
            BACKEND.guard.guard_traced_writes(self.just_guarded)
            self.just_guarded = []
        with precision(plan.dtype):
            self._follow_settings()
            found = gradients.collect(primitives, grads, parameters)
            for index in self._empty:
                found.pop(index, None)
            if not found:
                return
            skip = None if skip is None else gradients.skip_flag(skip)
            found, skip = BACKEND.sum_over_replicas(
                found, skip, self.replicas, self._maxima
            )
            indexed = [i for i, g in found.items() if isinstance(g, SparseRows)]
            as_dense = indexed and gradients.standing_for_dense(
                primitives, grads, parameters
            )
            prepared, has_bad_index = gradients.prepare(
                primitives, found, plan.parameters, plan.accumulates, as_dense
            )
            tables = [i for i in indexed if isinstance(prepared[i], SparseRows)]
            self._latest, run = self._step_for(
                sorted(found), tables, indexed, as_dense, loss_scale
            )
            run(Call(prepared, self.values(), skip, has_bad_index))
            if BACKEND.follows is Following.NONE:
                self._latest.assignments.note_update(_store(), None)
                self._versions = BACKEND.versions(self._assignable())
        self.settings.is_traced |= BACKEND.is_tracing(plan.counters.iterations)

    def may_be_assigned(self) -> bool:
        """False if Python can tell that nothing was assigned since the step."""
        if BACKEND.follows is not Following.NONE:
            return True
        now = BACKEND.versions(self._assignable())
        return now is not None and now != self._versions

    def on_host(self) -> Assignments:
        """What follows assignments between two steps."""
        unfrozen = [p for p in self.plan.parameters if not p.is_frozen]
        primitives = self.kernels.primitives
        return Assignments(self.plan, primitives, unfrozen, is_on_host=True)

    def follow_iterations(self) -> None:
        with precision(self.plan.dtype):
            self.on_host().refill_chosen(_store())
            self.on_host().follow_iterations(_store(), self.values)

    def follow_weights(self) -> None:
        with precision(self.plan.dtype):
            self.on_host().follow_weights(_store())

    def note_own_change(self) -> None:
        with precision(self.plan.dtype):
            self.on_host().note_own_change(_store())

    @property
    def latest_loss_scale(self) -> LossScale | None:
        return None if self._latest is None else self._latest.loss_scale

    def invalidate(self) -> None:
        """Drops the cached steps and kernels, after the plan has changed."""
        self.kernels = dataclasses.replace(self.kernels)
        self._steps, self._latest = {}, None

    def warn_of_late_constraint(self) -> None:
        """Warns of a constraint that a compiled step has not applied."""
        if self.settings.is_traced and (missed := self._with_new_constraint()):
            warnings.warn(
                f"The constraint of '{missed[0].route.path}' was set after the "
                "step had been compiled, and has not been applied. Call "
                "`model.compile` again, with this same optimizer.",
                stacklevel=3,
            )

    def values(self) -> dict[str, Scalar]:
        """Each hyperparameter's value for the next step."""
        plan = self.plan
        return self.settings.evaluate(plan.counters.iterations, plan.dtype)

    def describe(self) -> str:
        """Names the path of the latest step, or of a step for all weights."""
        kernels, parameters = self.kernels, self.plan.parameters
        with precision(self.plan.dtype), BACKEND.eagerly():
            unfrozen = [
                p.index for p in parameters if p.size and not p.is_frozen
            ]
            step = (
                self._latest
                or self._step_for(unfrozen, [], [], [], is_call=False)[0]
            )
        notes = [kernels.describe(step.bound.updates)]
        iterations = dict.fromkeys(
            f"Newton-Schulz in {kernels.dtype_for(p.rule, p.compute_dtype)}"
            for p in parameters
            if isinstance(p.rule, OrthogonalRule)
        )
        notes += iterations
        if iterations and kernels.replicas:
            notes.append(f"shared between {len(kernels.replicas)} devices")
        if self.plan.shard_state and self.replicas:
            notes.append(f"state sharded over {len(self.replicas)} devices")
        return ", ".join(notes)

    def _assignable(self) -> list[Variable]:
        plan = self.plan
        return [plan.counters.iterations, *(p.weight for p in plan.watched)]

    def _with_new_constraint(self) -> list[Parameter]:
        parameters = self.plan.parameters
        return [
            p for p in parameters if p.constraint is not p.weight.constraint
        ]

    def _follow_settings(self) -> None:
        """Takes up constraints and clipping that were set after build."""
        plan, changed = self.plan, self._with_new_constraint()
        clip = self.settings.clip()
        if changed or clip != plan.clip:
            for parameter in changed:
                validation.check_constraint(parameter)
            for parameter in changed:
                parameter.constraint = parameter.weight.constraint
            plan.clip = clip
            self.invalidate()

    def _step_for(
        self,
        present: list[int],
        tables: list[int],
        indexed: list[int],
        as_dense: list[int],
        loss_scale: LossScale | None = None,
        is_call: bool = True,
    ) -> _Compiled:
        """The cached step for these weights, which are given by index.

        Args:
            present: The weights that have a gradient.
            tables: Those whose gradients stay sparse.
            indexed: Those whose gradients came as rows, `tables` included.
            as_dense: Those whose rows stand for a dense gradient.
            loss_scale: The scale of the wrapper that passes the gradients on.
            is_call: False if the step is only to be described.
        """
        parameters = self.plan.parameters
        frozen = [p.index for p in parameters if p.is_frozen]
        scaled = loss_scale and id(loss_scale.scale)
        is_scheduled = self.settings.is_scheduled
        lists = present, tables, indexed, as_dense, frozen
        key = *map(tuple, lists), scaled, is_scheduled
        if key not in self._steps:
            if len(self._steps) >= _MAX_STEPS:
                del self._steps[next(iter(self._steps))]
            for index in set(present) - set(indexed) if is_call else ():
                if mark := TableMark.of(parameters[index].weight):
                    mark.on_dense_gradient()
            step = Step(
                self.kernels,
                [parameters[i] for i in present],
                set(tables),
                _bad_index_message([parameters[i] for i in indexed]),
                loss_scale,
                set(as_dense),
                is_scheduled,
                BACKEND.follows,
            )
            self._steps[key] = step, BACKEND.compile(step)
        return self._steps[key]


def _store() -> Store:
    """A stateless call must not write into the tensors that it was given."""
    return Store() if in_stateless_scope() else BACKEND.store()


def _bad_index_message(tables: Sequence[Parameter]) -> str:
    counts = ", ".join(f"{p.route.path}: {p.shape[0]}" for p in tables)
    return (
        "A sparse gradient lists a row that its table does not have, so the "
        f"step was not applied. Rows per table: {counts}"
    )
