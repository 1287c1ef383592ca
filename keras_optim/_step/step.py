"""One step, in the order that every optimizer shares.

The step is a function of a `Store`, which holds the values of the variables.
A backend decides what a store is: a dictionary of tracers, or the variables
themselves. So skipping, accumulation and averaging are written once.
"""

import functools
from collections.abc import Container
from collections.abc import Sequence

from keras import ops

from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.store import Store
from keras_optim._contracts.view import glue
from keras_optim._linalg import norms as norm_ops
from keras_optim._state import statistics
from keras_optim._state.parameter import Parameter
from keras_optim._step import accumulate
from keras_optim._step import clip
from keras_optim._step import clocks
from keras_optim._step import decide
from keras_optim._step import limits
from keras_optim._step import scalars
from keras_optim._step import sparse
from keras_optim._step.assignments import Assignments
from keras_optim._step.assignments import Following
from keras_optim._step.binding import Binding
from keras_optim._step.binding import Gather
from keras_optim._step.call import Call
from keras_optim._step.call import Clipping
from keras_optim._step.call import Decision
from keras_optim._step.call import Opened
from keras_optim._step.kernels import Kernel
from keras_optim._step.loss_scale import LossScale
from keras_optim._step.measure import NORMS
from keras_optim._step.paths import Kernels
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import times
from keras_optim._tensors import where
from keras_optim._types import Scalar
from keras_optim._types import SparseRows
from keras_optim._types import State
from keras_optim._types import Tensor


class Step:
    """The step for one pattern of gradients and frozen weights.

    Args:
        kernels: Binds the optimizer's passes to kernels.
        present: The weights that have a gradient.
        tables: The indices of those whose gradients stay sparse.
        bad_index_message: The error for a row that does not exist.
        loss_scale: The scale of the wrapper that passes the gradients on.
        as_dense: The indices of the tables whose zero rows touch nothing.
        is_scheduled: Whether some hyperparameter depends on the call count.
        follows: Which assignments the step itself has to notice.

    Attributes:
        stepped: The weights and the state that an update may write.
        variables: Every variable that the step may read or write.
    """

    def __init__(
        self,
        kernels: Kernels,
        present: Sequence[Parameter],
        tables: Container[int],
        bad_index_message: str = "",
        loss_scale: LossScale | None = None,
        as_dense: Container[int] = (),
        is_scheduled: bool = False,
        follows: Following = Following.ALL,
    ) -> None:
        self.as_dense, self.is_scheduled = as_dense, is_scheduled
        self.kernels, self.plan, self.tables = kernels, kernels.plan, tables
        self.bad_index_message, self.loss_scale = bad_index_message, loss_scale
        self.bound = bound = Binding(kernels, present, tables)
        self.limits = limits.NormLimits(self.plan, present)
        self.clipped = bound.present + bound.absent
        self.stepped = self.plan.state() + [p.weight for p in bound.unfrozen]
        self.variables = [
            *self.plan.counters,
            *self.stepped,
            *self.plan.statistics,
            *self.plan.tracking.variables,
        ]
        self.follows = follows
        self.assignments = Assignments(
            self.plan, kernels.primitives, bound.unfrozen, is_on_host=False
        )
        if loss_scale:
            self.variables += [loss_scale.scale, loss_scale.streak]
        self._for_all = Gather(
            kernels.primitives, present, self.plan.parameters
        )
        self._in_order: dict[int, Gather] = {}

    def __call__(self, store: Store, call: Call) -> None:
        opened, norms, decided = self.begin(store, call)
        samples = self.plan.tracking.variables[1:]
        store.when(
            decided.updates,
            lambda: self.update(store, opened, norms, self.bound.updates),
            [self.plan.counters.gradient_norm, *self.stepped, *samples],
            is_usual=not (self.plan.accumulates or self.tables),
        )
        self.close(store, opened, decided)

    def begin(
        self, store: Store, call: Call
    ) -> tuple[Opened, Tensor, Decision]:
        """Runs the phases that come before the update."""
        opened = self.open(store, call)
        norms = self.reduce(store, opened)
        opened, decided = self.decide(store, call, opened, norms)
        return self.accumulate(store, opened, decided), norms, decided

    def open(self, store: Store, call: Call) -> Opened:
        """Works out the scalars and clocks, and merges duplicate rows."""
        plan, values = self.plan, dict(call.values)
        if self.follows is Following.ALL:
            self.assignments.refill_chosen(store)
        if self.follows is not Following.NONE:
            self.assignments.follow_iterations(store, lambda: call.values)
        if plan.clip:
            values[plan.clip] = clip.limit_of(values[plan.clip])
        scale = values["gradient_scale"]
        if plan.loss_scale_factor:
            scale = scale / plan.loss_scale_factor
        if self.loss_scale:
            divisor = store.scalar(store.read(self.loss_scale.scale))
            scale = scale / cast(divisor, plan.dtype)
        calls = limits.rewound_calls(store, plan) + 1
        micro_batches = plan.gradient_accumulation_steps
        step = calls // micro_batches if micro_batches else calls
        gradients = {
            i: self._merged(plan.parameters[i], g)
            if isinstance(g, SparseRows)
            else g
            for i, g in call.gradients.items()
        }
        hypers = self._ticked(store, values)
        return Opened(gradients, values, calls, step, scale, hypers)

    def reduce(self, store: Store, opened: Opened) -> Tensor:
        """Takes each gradient's norm, which is finite if the gradient is."""
        bound = self.bound
        norms = self._norms(store, opened, bound.measures, bound.present)
        return times(norms, abs(opened.scale))

    def decide(
        self, store: Store, call: Call, opened: Opened, norms: Tensor
    ) -> tuple[Opened, Decision]:
        """Works out the flags that say what this call does."""
        plan, passes_over = self.plan, None
        usable = self.limits.admit(norms, opened.values.get(str(plan.clip)))
        is_usable = self._keep_statistics(store, norms, usable)
        if plan.skip_nonfinite or self.loss_scale:
            named = (opened.values, *opened.hypers.values())
            numbers = [x for own in named for x in own.values()]
            are_finite = limits.are_finite(store, numbers, plan.dtype)
            is_sound = is_usable & are_finite
            if self.is_scheduled and are_finite is not True:
                passes_over = ~ops.convert_to_tensor(are_finite)
        else:
            is_sound = store.scalar(ops.convert_to_tensor(True))
        flags = decide.decision(plan, call, opened.calls, is_sound, passes_over)
        opened, decided, has_bad_index = decide.read(
            store, plan, call, opened, flags
        )
        if has_bad_index is True:
            raise ValueError(self.bad_index_message)
        if self.loss_scale:
            self.loss_scale.adjust(store, is_usable, decided.counts)
        return opened, decided

    def accumulate(
        self, store: Store, opened: Opened, decided: Decision
    ) -> Opened:
        """Adds a micro-batch to the sums. Their mean is then the gradient."""
        if not (count := self.plan.gradient_accumulation_steps):
            return opened
        micro_batch = opened._replace(step=opened.calls)
        kernels = self.bound.accumulations
        self._run_if(decided.counts, store, micro_batch, kernels)
        mean = ops.convert_to_tensor(1 / count, self.plan.dtype)
        sums = {p.index: Gradient() for p in self.clipped}
        return opened._replace(gradients=sums, scale=store.scalar(mean))

    def clip(
        self, store: Store, opened: Opened, norms: Tensor
    ) -> tuple[Opened, Clipping]:
        """Works out the update's norm, and the factors of clipping by norm."""
        plan, bound, weights = self.plan, self.bound, self.clipped
        if plan.accumulates:
            sums = self._norms(store, opened, bound.sum_measures, weights)
            norms = sums * opened.scale
        counted = [not p.is_overwritten for p in weights]
        norms = _only(norms, counted)
        norm = limited = norm_ops.total(norms)
        if not plan.clips_by_norm:
            return opened, Clipping(norm, None)
        if bound.decay_measures:
            for i, p in enumerate(bound.absent, len(bound.present)):
                counted[i] = counted[i] and accumulate.is_pending(store, p)
            norms = self._norms(store, opened, bound.decay_measures, weights)
            norms = _only(norms, counted)
            limited = norm_ops.total(norms)
        limit = opened.values[str(plan.clip)]
        if plan.clip == "global_clipnorm":
            factor = store.scalar(clip.factors(limited, limit))
            return opened, Clipping(norm, factor)
        factors = ops.unstack(clip.factors(norms, limit))
        gradients = {
            p.index: opened.gradients[p.index]._replace(clip_factor=factor)
            for p, factor in zip(weights, factors)
        }
        return opened._replace(gradients=gradients), Clipping(norm, None)

    def update(
        self,
        store: Store,
        opened: Opened,
        norms: Tensor,
        kernels: Sequence[Kernel],
    ) -> None:
        """Clips, moves the weights of `kernels`, and stores the clocks."""
        opened, clipping = self.clip(store, opened, norms)
        if self.follows is not Following.NONE:
            sample = self.assignments.follow_weights(store)
            if sample is not None:
                # Every update needs the scale, and so waits for the sample.
                # Otherwise XLA would copy the weights that it has yet to read.
                scale = self.kernels.primitives.after(opened.scale, sample)
                opened = opened._replace(scale=scale)
        self._run(store, opened, kernels, clipping)
        for parameter, late in self.bound.late_updates:
            store.when(
                accumulate.is_pending(store, parameter),
                functools.partial(self._run, store, opened, late, clipping),
                [parameter.weight, *parameter.state.values()],
            )
        for name, recipe in self.plan.recipes.items():
            for key, variable in recipe.clock.items():
                store.write(variable, opened.hypers[name][key])
        # A rule may have put the previous norm in its clock without copying
        # it, so the clocks are stored before that norm is overwritten.
        store.write(self.plan.counters.gradient_norm, clipping.norm)

    def close(self, store: Store, opened: Opened, decided: Decision) -> None:
        """Averages where that is due, and counts the call."""
        self._run_if(decided.averages, store, opened, self.bound.averages)
        self._run_if(decided.overwrites, store, opened, self.bound.overwrites)
        calls, counters = opened.calls, self.plan.counters
        if decided.counts is not True:
            skipped = 1 - cast(ops.convert_to_tensor(decided.counts), "int32")
            store.add(counters.skipped_steps, skipped)
            calls = calls - cast(skipped, dtype_of(calls))
        if decided.passes_over is not None and decided.passes_over is not False:
            # Advance `iterations` although the step is skipped. Otherwise a
            # schedule that is infinite at this step would skip every later one.
            # Advancing by a whole update keeps the pending micro-batches.
            period = self.plan.gradient_accumulation_steps or 1
            passes_over = ops.convert_to_tensor(decided.passes_over)
            calls = calls + cast(passes_over, dtype_of(calls)) * period
        store.write(counters.iterations, calls)
        store.write(self.plan.tracking.next_iteration, calls + 1)
        if self.follows is not Following.NONE:
            self.assignments.note_update(store, decided.updates)

    def _run(
        self,
        store: Store,
        opened: Opened,
        kernels: Sequence[Kernel],
        clipping: Clipping | None = None,
    ) -> list[State]:
        scalars_of = scalars.by_weight(self.plan, opened, clipping)
        return [
            kernel(store, opened.gradients, scalars_of(kernel.parameters[0]))
            for kernel in kernels
        ]

    def _run_if(
        self,
        flag: Scalar,
        store: Store,
        opened: Opened,
        kernels: Sequence[Kernel],
    ) -> None:
        if kernels:
            run = functools.partial(self._run, store, opened, kernels)
            store.when(flag, run, self.stepped)

    def _norms(
        self,
        store: Store,
        opened: Opened,
        kernels: Sequence[Kernel],
        weights: Sequence[Parameter],
    ) -> Tensor:
        """What the kernels of a `Measure` find, in the order of `weights`."""
        if id(kernels) not in self._in_order:
            measured = [p for kernel in kernels for p in kernel.parameters]
            gather = Gather(self.kernels.primitives, measured, weights)
            self._in_order[id(kernels)] = gather
        vectors = [x[NORMS] for x in self._run(store, opened, kernels)]
        return self._in_order[id(kernels)](glue(vectors, axis=0))

    def _merged(self, parameter: Parameter, rows: SparseRows) -> Gradient:
        primitives, count = self.kernels.primitives, parameter.shape[0]
        merged = sparse.merge_duplicates(primitives, rows, count)
        if parameter.index in self.as_dense:
            return sparse.without_zero_rows(merged)
        return merged

    def _keep_statistics(
        self, store: Store, norms: Tensor, usable: Tensor
    ) -> Scalar:
        """Notes each norm for `diagnose()`. Returns whether all are usable."""
        kept, is_usable = self.plan.statistics, store.scalar(ops.all(usable))
        if is_usable is not True:
            norms = ops.nan_to_num(norms, statistics.NAN, statistics.INFINITY)
            store.add(
                kept.nonfinite_steps, self._for_all(cast(~usable, "int32"))
            )
        store.write(kept.gradient_norms, self._for_all(norms))
        return is_usable

    def _ticked(
        self, store: Store, values: dict[str, Scalar]
    ) -> dict[str, dict[str, Scalar]]:
        """Each recipe's hyperparameters, with its shared clock advanced."""
        norm = store.read(self.plan.counters.gradient_norm)
        hypers = {}
        for name, recipe in self.plan.recipes.items():
            hypers[name] = recipe.hypers(values)
            if recipe.rule.shared_clock:
                now = {key: store.read(v) for key, v in recipe.clock.items()}
                given = hypers[name] | {"gradient_norm": norm}
                hypers[name] |= clocks.tick(recipe.rule, now, given)
        return hypers


def _only(norms: Tensor, counted: Sequence[Scalar]) -> Tensor:
    """Zeroes the norms that do not count, such as float8 statistics'."""
    if all(flag is True for flag in counted):
        return norms
    flags = ops.stack([ops.convert_to_tensor(flag) for flag in counted])
    return where(flags, norms, 0.0)
