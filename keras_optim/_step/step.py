"""One step, in the order that every optimizer shares.

The step is a function of a `Store`, which holds the values of the variables.
A backend decides what a store is: a dictionary of tracers, or the variables
themselves. So skipping, accumulation and averaging are written once.
"""

import functools
from collections.abc import Callable
from collections.abc import Container
from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from keras_optim._contracts.backend import Backend
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Kernel
from keras_optim._contracts.store import Store
from keras_optim._state import statistics
from keras_optim._state.bucket import Rates
from keras_optim._state.bucket import into_buckets
from keras_optim._state.parameter import Parameter
from keras_optim._step import accumulate
from keras_optim._step import average
from keras_optim._step import clip
from keras_optim._step import clocks
from keras_optim._step import decide
from keras_optim._step import limits
from keras_optim._step import measure
from keras_optim._step import sparse
from keras_optim._step.kernels import Kernels
from keras_optim._step.loss_scale import LossScale
from keras_optim._step.passes import Pass
from keras_optim._step.scalars import Decision
from keras_optim._step.update import Update
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import times
from keras_optim._types import Scalar
from keras_optim._types import SparseRows
from keras_optim._types import Tensor

Bound = list[tuple[Rates, Kernel]]


class Inputs(NamedTuple):
    """What changes from call to call.

    Attributes:
        gradients: By the weight's index; summed over replicas.
        values: The optimizer's hyperparameters.
        skip: The caller's veto.
        has_bad_index: Whether a sparse gradient lists a row out of range.
    """

    gradients: dict[int, Gradient | SparseRows]
    values: dict[str, Scalar]
    skip: Tensor | None = None
    has_bad_index: Tensor | None = None


class Step:
    """The step for one pattern of gradients and frozen weights.

    Args:
        backend: The active one.
        kernels: The optimizer's.
        present: The weights that have a gradient.
        tables: The indices of those whose gradients stay sparse.
        bad_index_message: The error for a row that does not exist.
        loss_scale: That of the wrapper through which the gradients come.
    """

    def __init__(
        self,
        backend: Backend,
        kernels: Kernels,
        present: Sequence[Parameter],
        tables: Container[int],
        bad_index_message: str = "",
        loss_scale: LossScale | None = None,
    ) -> None:
        self.bad_index_message, self.loss_scale = bad_index_message, loss_scale
        self.backend, self.kernels, self.tables = backend, kernels, tables
        self.plan = plan = kernels.plan
        self.present = list(present)
        self._places: Tensor = None
        given = {p.index for p in present}
        # A weight that was frozen is out of reach of a stateless step.
        others = [
            p
            for p in plan.parameters
            if p.size and p.index not in given and not p.is_frozen
        ]
        # An earlier micro-batch may have had the gradient that this one lacks.
        self.absent = others if plan.accumulates else []
        unfrozen = self.present + others
        self.stepped = plan.state() + [p.weight for p in unfrozen]
        self.variables = [*plan.counters, *self.stepped, *plan.statistics]
        if loss_scale:
            self.variables += [loss_scale.scale, loss_scale.streak]

        # Where it can, an update moves the average in the same pass.
        in_one_pass = plan.use_ema and plan.ema_update_frequency == 1
        dense = [p for p in present if p.index not in tables]
        sparse_ones = [p for p in present if p.index in tables]
        update = functools.partial(Update, averages=in_one_pass)
        self.updates = self._bind(update, dense) + [
            (Rates.of(p), kernels.bind_rows(Update(p, plan)))
            for p in sparse_ones
        ]
        self.late_updates = [(p, self._bind(Update, [p])) for p in self.absent]
        self.accumulations = self._bind(
            accumulate.Accumulate, present if plan.accumulates else []
        )
        averaged = sparse_ones + others if in_one_pass else unfrozen
        self.averages = self._bind(
            average.Average, averaged if plan.use_ema else []
        )
        overwrites = plan.use_ema and plan.ema_overwrite_frequency
        self.overwrites = self._bind(
            average.Overwrite,
            [p for p in unfrozen if overwrites and not p.is_overwritten],
        )

        # Between these two passes, nothing may change the gradient but a scale
        # that is known beforehand.
        is_direct = not (plan.accumulates or plan.clips_by_norm)
        self.meter = kernels.bind_meter(
            measure.Measure,
            present,
            [kernel for _, kernel in self.updates if is_direct],
        )
        self.limits = limits.NormLimits(plan, present)
        self.clipped = self.present + self.absent
        self.in_norm = [not p.is_overwritten for p in self.clipped]
        if plan.accumulates:
            self.sum_meter = kernels.bind_meter(
                measure.MeasureSums, self.clipped
            )
        self.clips_decay = (
            plan.clips_by_norm and plan.weight_decay_mode == "decay_then_clip"
        )
        if self.clips_decay:
            self.decay_meter = kernels.bind_meter(
                measure.MeasureDecayed, self.clipped
            )

    def __call__(self, store: Store, inputs: Inputs) -> None:
        gradients, decision = self.begin(store, inputs)
        store.when(
            decision.flags.updates,
            functools.partial(self.update, store, gradients, decision),
            [self.plan.counters.gradient_norm, *self.stepped],
            is_usual=not (self.plan.accumulates or self.tables),
        )
        self.end(store, decision)

    def begin(self, store: Store, inputs: Inputs) -> tuple[Gradients, Decision]:
        """Measures, decides what this call does, and accumulates."""
        plan, parameters = self.plan, self.plan.parameters
        gradients = {
            i: self._merged(parameters[i], g)
            if isinstance(g, SparseRows)
            else g
            for i, g in inputs.gradients.items()
        }
        values = dict(inputs.values)
        if plan.clip:
            values[plan.clip] = clip.limit_of(values[plan.clip])
        scale = values["gradient_scale"]
        if plan.loss_scale_factor:
            scale = scale / plan.loss_scale_factor
        if self.loss_scale:
            divisor = store.scalar(store.read(self.loss_scale.scale))
            scale = scale / cast(divisor, self.plan.dtype)
        calls = limits.rewound_calls(store, self.plan) + 1
        micro_batches = plan.gradient_accumulation_steps
        step = calls // micro_batches if micro_batches else calls
        hypers = self._ticked(store, values, store.scalar(step))
        decision = Decision(values, hypers, scale, step, calls)
        norms = self.meter(store, gradients, decision.scalars(plan))
        norms = times(norms, abs(scale))
        usable = self.limits.admit(norms, values.get(str(plan.clip)))
        is_usable = self._note(store, norms, usable)
        if plan.skip_nonfinite or self.loss_scale:
            is_sound = is_usable & self._are_finite(store, decision)
        else:
            is_sound = store.scalar(ops.convert_to_tensor(True))
        flags = decide.decide(
            plan, is_sound, calls, inputs.skip, inputs.has_bad_index
        )
        flags, hypers = decide.read(store, plan, flags, decision.hypers)
        if flags.has_bad_index is True:
            raise ValueError(self.bad_index_message)
        if self.loss_scale:
            self.loss_scale.adjust(store, is_sound, flags.counts)
        decision = decision._replace(flags=flags, hypers=hypers, norms=norms)
        if not micro_batches:
            return gradients, decision
        self._run_if(
            store, flags.counts, self.accumulations, gradients, decision
        )
        mean = ops.convert_to_tensor(1 / micro_batches, self.plan.dtype)
        sums = {p.index: Gradient() for p in self.clipped}
        return sums, decision._replace(scale=store.scalar(mean))

    def update(
        self,
        store: Store,
        gradients: Gradients,
        decision: Decision,
        stand_in: Callable[[Kernel], Kernel] = lambda kernel: kernel,
    ) -> None:
        """Clips, and updates every weight that has a gradient.

        `stand_in` lets a backend put off the part of a kernel that it shares
        between devices.
        """
        gradients, decision = self._clipped(store, gradients, decision)
        scalars_of = decision.scalars(self.plan)
        for rates, kernel in self.updates:
            stand_in(kernel)(store, gradients, scalars_of(rates))
        for parameter, bound in self.late_updates:
            store.when(
                accumulate.is_pending(store, parameter),
                functools.partial(self._run, store, bound, gradients, decision),
                [parameter.weight, *parameter.state.values()],
            )
        store.write(self.plan.counters.gradient_norm, decision.norm)
        for name, recipe in self.plan.recipes.items():
            for key, variable in recipe.clock.items():
                store.write(variable, decision.hypers[name][key])

    def end(self, store: Store, decision: Decision) -> None:
        """Averages where that is due, and counts the call."""
        flags, counters = decision.flags, self.plan.counters
        self._run_if(store, flags.averages, self.averages, {}, decision)
        self._run_if(store, flags.overwrites, self.overwrites, {}, decision)
        self.kernels.finish(store)
        calls = decision.calls
        assert calls is not None
        if flags.counts is not True:
            skipped = 1 - cast(ops.convert_to_tensor(flags.counts), "int32")
            store.add(counters.skipped_steps, skipped)
            calls = calls - cast(skipped, dtype_of(calls))
        store.write(counters.iterations, calls)

    def _bind(
        self, make: Callable[..., Pass], parameters: Sequence[Parameter]
    ) -> Bound:
        return [
            (bucket.rates, kernel)
            for bucket in into_buckets(parameters)
            for kernel in self.kernels.bind(
                make(bucket.parameters[0], self.plan), bucket
            )
        ]

    def _run(
        self, store: Store, bound: Bound, gradients: Gradients, known: Decision
    ) -> None:
        scalars_of = known.scalars(self.plan)
        for rates, kernel in bound:
            kernel(store, gradients, scalars_of(rates))

    def _run_if(
        self,
        store: Store,
        flag: Scalar,
        bound: Bound,
        gradients: Gradients,
        decision: Decision,
    ) -> None:
        if bound:
            run = functools.partial(
                self._run, store, bound, gradients, decision
            )
            store.when(flag, run, self.stepped)

    def _merged(self, parameter: Parameter, rows: SparseRows) -> Gradient:
        merged = sparse.merge_duplicates(self.backend, rows, parameter.shape[0])
        if parameter.rows_stand_for_dense:
            return sparse.without_zero_rows(merged)
        return merged

    def _note(self, store: Store, norms: Tensor, usable: Tensor) -> Scalar:
        """Keeps the statistics, and returns whether all norms are usable."""
        kept, is_usable = self.plan.statistics, store.scalar(ops.all(usable))
        if is_usable is not True:
            norms = ops.nan_to_num(norms, statistics.NAN, statistics.INFINITY)
            counts = self._for_all_weights(cast(~usable, "int32"))
            store.add(kept.nonfinite_steps, counts)
        store.write(kept.gradient_norms, self._for_all_weights(norms))
        return is_usable

    def _for_all_weights(self, column: Tensor) -> Tensor:
        """Puts in a 0 for each weight that has no gradient."""
        if len(self.present) == len(self.plan.parameters):
            return column
        if self._places is None:
            places = {p.index: i + 1 for i, p in enumerate(self.present)}
            numbers = [places.get(p.index, 0) for p in self.plan.parameters]
            like = cast(column, "int32")
            self._places = self.backend.constants(tuple(numbers), like)
        padded = ops.concatenate([ops.zeros_like(column[:1]), column])
        return ops.take(padded, self._places)

    def _are_finite(self, store: Store, decision: Decision) -> Scalar:
        scalars = [
            x
            for own in (decision.values, *decision.hypers.values())
            for x in own.values()
        ]
        return limits.are_finite(store, scalars, self.plan.dtype)

    def _ticked(
        self, store: Store, values: dict[str, Scalar], step: Scalar
    ) -> decide.RuleHypers:
        """Each recipe's hyperparameters, with its shared clock advanced."""
        hypers = {}
        for name, recipe in self.plan.recipes.items():
            hypers[name] = recipe.hypers(values)
            if recipe.rule.shared_clock:
                now = {key: store.read(v) for key, v in recipe.clock.items()}
                now = clocks.restarted(recipe.rule, now, step)
                hypers[name] |= clocks.tick(recipe.rule, now, hypers[name])
        return hypers

    def _clipped(
        self, store: Store, gradients: Gradients, decision: Decision
    ) -> tuple[Gradients, Decision]:
        """Adds the update's norm, and the factors of clipping by norm."""
        plan, norms = self.plan, decision.norms
        scalars_of = decision.scalars(plan)
        if plan.accumulates:
            norms = (
                self.sum_meter(store, gradients, scalars_of) * decision.scale
            )
        norms = self._only(norms, self.in_norm)
        decision = decision._replace(norm=self.kernels.total_norm(norms))
        if not plan.clips_by_norm:
            return gradients, decision
        norm, limit = decision.norm, decision.values[str(plan.clip)]
        if self.clips_decay:
            norms = self._only(
                self.decay_meter(store, gradients, scalars_of),
                [not p.is_overwritten for p in self.present]
                + [
                    not p.is_overwritten and accumulate.is_pending(store, p)
                    for p in self.absent
                ],
            )
            norm = self.kernels.total_norm(norms)
        if plan.clip == "global_clipnorm":
            factor = store.scalar(clip.factors(norm, limit))
            return gradients, decision._replace(clip_factor=factor)
        factors = ops.unstack(clip.factors(norms, limit))
        return {
            p.index: gradients[p.index]._replace(clip_factor=factor)
            for p, factor in zip(self.clipped, factors)
        }, decision

    def _only(self, norms: Tensor, counted: Sequence[Scalar]) -> Tensor:
        """Zeroes the norms of what is no gradient: float8 statistics."""
        if all(flag is True for flag in counted):
            return norms
        flags = ops.stack([ops.convert_to_tensor(flag) for flag in counted])
        return ops.where(flags, norms, 0.0)
