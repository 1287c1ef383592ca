"""An optimizer's working parts: building the plan, and running steps on it."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

from keras_optim import _keras_internals as internals
from keras_optim._backends import BACKEND
from keras_optim._backends.registry import FastPaths
from keras_optim._routing.route import Route
from keras_optim._routing.selection import Candidates
from keras_optim._routing.selection import Selection
from keras_optim._saving.checkpoint import Checkpoint
from keras_optim._saving.saved_routes import SavedRoutes
from keras_optim._state.plan import Parameter
from keras_optim._state.plan import Plan
from keras_optim._step import gradients
from keras_optim._step.step import Inputs
from keras_optim._step.step import Step
from keras_optim._tensors import dtype_of
from keras_optim._tensors import to_numpy
from keras_optim._types import Scalar
from keras_optim._types import SparseRows
from keras_optim._types import Variable

CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")
# Eager models with unused branches show many patterns of missing gradients.
_MAX_STEPS = 64


class Engine:
    """Holds what Keras must neither track nor save: models, plans, caches."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.model: Any = None
        self.undecayed = Selection()
        self.saved_routes: SavedRoutes | None = None
        self.pending: Checkpoint | None = None
        self.plan: Plan | None = None
        self.paths = FastPaths()
        self.sharers: Any = None
        self.reported = 0  # Skipped steps that no warning is owed for.
        self._fingerprint = ""
        self._steps: dict[Any, Step] = {}

    def build(self, weights: list[Variable]) -> None:
        """Creates nothing until all that can be wrong has been checked."""
        optimizer = self.optimizer
        candidates = Candidates(weights, optimizer._key_of)
        _check_weights(candidates)
        self._fingerprint = optimizer._router().fingerprint()
        routes = self._routes(candidates)
        self.sharers = BACKEND.sharers(self.model)
        if weights:  # A model may be loaded with every layer frozen.
            self.paths = FastPaths.resolve(
                optimizer.fast_path, BACKEND, weights[0], self.sharers
            )
        plan = Plan(optimizer, weights, routes)
        paired = self.pending.pair(plan) if self.pending else []
        with _precision(plan):
            for entry in plan.entries:
                entry.check_constraint()
            for source in optimizer._settings.sources().values():
                source.materialize(optimizer, plan.dtype)
                source.is_pinned_off |= source.argument.switch and source.is_off
            with BACKEND.creating_constants():
                plan.allocate(optimizer)
            if self.pending:
                self.pending.restore_state(plan, paired)
        self.plan, self.pending = plan, None
        self.model, self.saved_routes = None, None
        self.undecayed = self.undecayed.without_objects()
        optimizer.groups = [
            group._selecting(group._selection.without_objects())
            for group in optimizer.groups
        ]
        optimizer._settings.sealed = True
        optimizer._mark_built(weights)

    def load(self, saved: Checkpoint) -> None:
        with BACKEND.eagerly():
            if self.plan is None:
                self.pending = saved
            else:
                with _precision(self.plan):
                    saved.restore_state(self.plan, saved.pair(self.plan))
            saved.restore_counters(self.optimizer)
            self.reported = int(to_numpy(self.optimizer.skipped_steps))

    def report_skips(self) -> None:
        total = int(to_numpy(self.optimizer.skipped_steps))
        count, self.reported = total - self.reported, total
        if count > 0:
            warnings.warn(
                f"{type(self.optimizer).__name__} skipped {count} "
                f"step{'s' * (count > 1)} of this run, for gradients that were "
                "not finite, a row index out of range, or `skip=`.",
                stacklevel=3,
            )

    def current_routes(self) -> SavedRoutes | None:
        if self.plan is None:
            return self.saved_routes
        return SavedRoutes.of(self.plan, self._fingerprint)

    def describe(self) -> str:
        assert self.plan is not None
        notes = [self.paths.describe()]
        notes += [
            n for rule in self.plan.rules.values() if (n := rule.describe())
        ]
        if self.paths.devices > 1:
            notes.append(f"shared between {self.paths.devices} devices")
        return ", ".join(notes)

    def entries_for(
        self, weights: Sequence[Variable] | None, count: int
    ) -> list[Parameter]:
        """The entries of `weights`, or of `count` weights that go unnamed."""
        if self.plan is None:
            raise ValueError(
                "The optimizer must be built to take gradients without their "
                "variables. Call `optimizer.build(trainable_variables)` first."
            )
        entries = self.plan.entries
        if weights is None:
            unfrozen = [entry for entry in entries if not entry.is_frozen]
            if count != len(unfrozen):
                raise _unknown(
                    f"{count} variables for {len(unfrozen)} unfrozen ones"
                )
            return unfrozen
        positions = self.optimizer._positions_of(weights)
        if None in positions:
            weight = weights[positions.index(None)]
            raise _unknown(f"variable '{getattr(weight, 'path', weight.name)}'")
        return [entries[i] for i in positions]

    def apply(
        self, grads: Sequence[Any], entries: list[Parameter], skip: Any
    ) -> None:
        optimizer, plan = self.optimizer, self.plan
        assert plan is not None
        with _precision(plan):
            found = gradients.collect(grads, entries)
            skip = None if skip is None else gradients.skip_flag(skip)
            found, skip = BACKEND.sum_over_replicas(found, skip, self.sharers)
            prepared, bad_index = gradients.prepare(
                found, plan.entries, bool(optimizer.gradient_accumulation_steps)
            )
            vetoes = {"skip": skip, "bad_index": bad_index}
            vetoes = {
                name: flag for name, flag in vetoes.items() if flag is not None
            }
            inputs = Inputs(prepared, *self._hyperparameters(plan), vetoes)
            BACKEND.run(self._step_for(plan, found), inputs)
        optimizer._settings.in_use = True

    def _routes(self, candidates: Candidates) -> list[Route]:
        for saved in (
            self.pending.routes if self.pending else None,
            self.saved_routes,
        ):
            if saved and (
                routes := saved.reuse(self._fingerprint, candidates.named)
            ):
                return routes
        return self.optimizer._router().route(candidates)

    def _hyperparameters(
        self, plan: Plan
    ) -> tuple[dict[str, Scalar], dict[str, dict[str, Scalar]]]:
        """This step's values: the shared step's, and each rule's."""
        optimizer = self.optimizer
        sources, calls = (
            optimizer._settings.sources(),
            optimizer._call_counter(),
        )
        values = {
            name: source.evaluate(calls, plan.dtype)
            for name, source in sources.items()
            if not (name in CLIPS and source.is_off)
        }
        shared = ("gradient_scale", "ema_momentum", *CLIPS)
        hypers = {}
        for name, options in plan.options.items():
            rate, decay = optimizer._rates(name, values)
            hypers[name] = {"learning_rate": rate, "weight_decay": decay}
            for key in plan.rules[name].hyperparameters:
                hosted = options.hosted_as(key)
                hypers[name][key] = (
                    values[hosted]
                    if hosted
                    else BACKEND.scalar(options.constant(key), plan.dtype)
                )
        return {k: values[k] for k in shared if k in values}, hypers

    def _step_for(self, plan: Plan, found: dict[int, Any]) -> Step:
        present = sorted(found)
        tables = [i for i in present if isinstance(found[i], SparseRows)]
        frozen = [entry.index for entry in plan.entries if entry.is_frozen]
        key = (tuple(present), tuple(tables), tuple(frozen))
        if key not in self._steps:
            if len(self._steps) >= _MAX_STEPS:
                del self._steps[next(iter(self._steps))]
            self._steps[key] = Step(
                self.optimizer, plan, self.paths, present, tables
            )
        return self._steps[key]


def _precision(plan: Plan) -> contextlib.AbstractContextManager[None]:
    if plan.dtype == "float64":
        return internals.keeping_float64()
    return contextlib.nullcontext()


def _check_weights(candidates: Candidates) -> None:
    for weight, path in zip(candidates.weights, candidates.paths):
        if dtype_of(weight) not in (
            "float16",
            "bfloat16",
            "float32",
            "float64",
        ):
            raise ValueError(
                f"Variable '{path}' must be float16, bfloat16, float32 or "
                f"float64 to be trained. Received: dtype={dtype_of(weight)}"
            )


def _unknown(received: str) -> ValueError:
    return ValueError(
        "Unknown variable: this optimizer can only update the variables that "
        "it was built with. They may be frozen later, but after unfreezing "
        f"others, compile with a new optimizer. Received: {received}"
    )
