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
from keras_optim._step.binding import Binding
from keras_optim._step.binding import Gather
from keras_optim._step.call import Call
from keras_optim._step.kernels import Kernel
from keras_optim._step.loss_scale import LossScale
from keras_optim._step.measure import NORMS
from keras_optim._step.paths import Kernels
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import times
from keras_optim._types import Scalar
from keras_optim._types import SparseRows
from keras_optim._types import State
from keras_optim._types import Tensor


class Step:
    """The step for one pattern of gradients and frozen weights.

    Args:
        kernels: The optimizer's.
        present: The weights that have a gradient.
        tables: The indices of those whose gradients stay sparse.
        bad_index_message: The error for a row that does not exist.
        loss_scale: That of the wrapper through which the gradients come.
        as_dense: The indices of the tables whose zero rows touch nothing.
        is_scheduled: Whether some hyperparameter depends on the call count.

    Attributes:
        stepped: The weights and the state that an update may write.
        variables: All that the step may read or write.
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
        ]
        if loss_scale:
            self.variables += [loss_scale.scale, loss_scale.streak]
        self._for_all = Gather(kernels.backend, present, self.plan.parameters)
        self._in_order: dict[int, Gather] = {}

    def __call__(self, store: Store, call: Call) -> None:
        call = self.open(store, call)
        call = self.reduce(store, call)
        call = self.decide(store, call)
        call = self.accumulate(store, call)
        store.when(
            call.updates,
            lambda: self.update(
                store, self.clip(store, call), self.bound.updates
            ),
            [self.plan.counters.gradient_norm, *self.stepped],
            is_usual=not (self.plan.accumulates or self.tables),
        )
        self.close(store, call)

    def open(self, store: Store, call: Call) -> Call:
        """Works out the scalars and clocks, and merges duplicate rows."""
        plan, values = self.plan, dict(call.values)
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
        return call._replace(
            gradients=gradients,
            values=values,
            calls=calls,
            step=step,
            scale=scale,
            hypers=self._ticked(store, values, store.scalar(step)),
        )

    def reduce(self, store: Store, call: Call) -> Call:
        """Takes each gradient's norm, which is finite if the gradient is."""
        bound = self.bound
        norms = self._norms(store, call, bound.measures, bound.present)
        return call._replace(norms=times(norms, abs(call.scale)))

    def decide(self, store: Store, call: Call) -> Call:
        """Sets the flags that say what this call does."""
        plan = self.plan
        usable = self.limits.admit(call.norms, call.values.get(str(plan.clip)))
        is_usable = self._keep_statistics(store, call.norms, usable)
        if plan.skip_nonfinite or self.loss_scale:
            named = (call.values, *call.hypers.values())
            numbers = [x for own in named for x in own.values()]
            are_finite = limits.are_finite(store, numbers, plan.dtype)
            is_sound = is_usable & are_finite
            if self.is_scheduled and are_finite is not True:
                passes_over = ~ops.convert_to_tensor(are_finite)
                call = call._replace(passes_over=passes_over)
        else:
            is_sound = store.scalar(ops.convert_to_tensor(True))
        call = decide.read(store, plan, decide.with_flags(plan, call, is_sound))
        if call.has_bad_index is True:
            raise ValueError(self.bad_index_message)
        if self.loss_scale:
            self.loss_scale.adjust(store, is_usable, call.counts)
        return call

    def accumulate(self, store: Store, call: Call) -> Call:
        """Adds a micro-batch to the sums. Their mean is then the gradient."""
        if not (count := self.plan.gradient_accumulation_steps):
            return call
        micro_batch = call._replace(step=call.calls)
        self._run_if(call.counts, store, micro_batch, self.bound.accumulations)
        mean = ops.convert_to_tensor(1 / count, self.plan.dtype)
        sums = {p.index: Gradient() for p in self.clipped}
        return call._replace(gradients=sums, scale=store.scalar(mean))

    def clip(self, store: Store, call: Call) -> Call:
        """Adds the update's norm, and the factors of clipping by norm."""
        plan, bound, norms = self.plan, self.bound, call.norms
        if plan.accumulates:
            sums = self._norms(store, call, bound.sum_measures, self.clipped)
            norms = sums * call.scale
        counted = [not p.is_overwritten for p in self.clipped]
        norms = _only(norms, counted)
        norm = limited = norm_ops.total(norms)
        if not plan.clips_by_norm:
            return call._replace(norm=norm)
        if bound.decay_measures:
            for i, p in enumerate(bound.absent, len(bound.present)):
                counted[i] = counted[i] and accumulate.is_pending(store, p)
            norms = self._norms(store, call, bound.decay_measures, self.clipped)
            norms = _only(norms, counted)
            limited = norm_ops.total(norms)
        limit = call.values[str(plan.clip)]
        if plan.clip == "global_clipnorm":
            factor = store.scalar(clip.factors(limited, limit))
            return call._replace(norm=norm, clip_factor=factor)
        factors = ops.unstack(clip.factors(norms, limit))
        gradients = {
            p.index: call.gradients[p.index]._replace(clip_factor=factor)
            for p, factor in zip(self.clipped, factors)
        }
        return call._replace(norm=norm, gradients=gradients)

    def update(
        self, store: Store, call: Call, kernels: Sequence[Kernel]
    ) -> None:
        """Moves the weights of `kernels`, and stores the clocks."""
        self._run(store, call, kernels)
        for parameter, late in self.bound.late_updates:
            store.when(
                accumulate.is_pending(store, parameter),
                functools.partial(self._run, store, call, late),
                [parameter.weight, *parameter.state.values()],
            )
        store.write(self.plan.counters.gradient_norm, call.norm)
        for name, recipe in self.plan.recipes.items():
            for key, variable in recipe.clock.items():
                store.write(variable, call.hypers[name][key])

    def close(self, store: Store, call: Call) -> None:
        """Averages where that is due, and counts the call."""
        self._run_if(call.averages, store, call, self.bound.averages)
        self._run_if(call.overwrites, store, call, self.bound.overwrites)
        calls, counters = call.calls, self.plan.counters
        if call.counts is not True:
            skipped = 1 - cast(ops.convert_to_tensor(call.counts), "int32")
            store.add(counters.skipped_steps, skipped)
            calls = calls - cast(skipped, dtype_of(calls))
        if call.passes_over is not None:
            # Or the schedule would give that value for ever. A whole period
            # keeps the count of pending micro-batches.
            period = self.plan.gradient_accumulation_steps or 1
            calls = calls + cast(call.passes_over, dtype_of(calls)) * period
        store.write(counters.iterations, calls)

    def _run(
        self, store: Store, call: Call, kernels: Sequence[Kernel]
    ) -> list[State]:
        scalars_of = scalars.by_weight(self.plan, call)
        return [
            kernel(store, call.gradients, scalars_of(kernel.parameters[0]))
            for kernel in kernels
        ]

    def _run_if(
        self, flag: Scalar, store: Store, call: Call, kernels: Sequence[Kernel]
    ) -> None:
        if kernels:
            run = functools.partial(self._run, store, call, kernels)
            store.when(flag, run, self.stepped)

    def _norms(
        self,
        store: Store,
        call: Call,
        kernels: Sequence[Kernel],
        weights: Sequence[Parameter],
    ) -> Tensor:
        """What the kernels of a `Measure` find, in the order of `weights`."""
        if id(kernels) not in self._in_order:
            measured = [p for kernel in kernels for p in kernel.parameters]
            gather = Gather(self.kernels.backend, measured, weights)
            self._in_order[id(kernels)] = gather
        vectors = [result[NORMS] for result in self._run(store, call, kernels)]
        return self._in_order[id(kernels)](glue(vectors, axis=0))

    def _merged(self, parameter: Parameter, rows: SparseRows) -> Gradient:
        backend, count = self.kernels.backend, parameter.shape[0]
        merged = sparse.merge_duplicates(backend, rows, count)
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
        self, store: Store, values: dict[str, Scalar], step: Scalar
    ) -> dict[str, dict[str, Scalar]]:
        """Each recipe's hyperparameters, with its shared clock advanced."""
        hypers = {}
        for name, recipe in self.plan.recipes.items():
            hypers[name] = recipe.hypers(values)
            if recipe.rule.shared_clock:
                now = {key: store.read(v) for key, v in recipe.clock.items()}
                now = clocks.restarted(recipe.rule, now, step)
                hypers[name] |= clocks.tick(recipe.rule, now, hypers[name])
        return hypers


def _only(norms: Tensor, counted: Sequence[Scalar]) -> Tensor:
    """Zeroes the norms that do not count, such as float8 statistics'."""
    if all(flag is True for flag in counted):
        return norms
    flags = ops.stack([ops.convert_to_tensor(flag) for flag in counted])
    return ops.where(flags, norms, 0.0)
