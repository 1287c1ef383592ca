"""One step, in the order that every optimizer shares.

The step is a function of a `Store`, which holds the values of the variables.
A backend decides what a store is: a dictionary of tracers, or the variables
themselves. So skipping, accumulation and averaging are written once.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from typing import NamedTuple

from keras import ops

from keras_optim._backends.registry import FastPaths
from keras_optim._contracts.store import Store
from keras_optim._state.plan import Parameter
from keras_optim._state.plan import Plan
from keras_optim._step import accumulate as accumulation
from keras_optim._step import average as averaging
from keras_optim._step import measure as norms
from keras_optim._step import sparse
from keras_optim._step import update
from keras_optim._step.clip import Clipper
from keras_optim._step.kernels import Sweep
from keras_optim._step.sparse import Gradient
from keras_optim._tensors import cast
from keras_optim._tensors import times
from keras_optim._types import Scalar
from keras_optim._types import SparseRows
from keras_optim._types import Tensor
from keras_optim._types import Variable


class Inputs(NamedTuple):
    """What changes from call to call.

    Attributes:
        gradients: By the weight's index; summed over replicas.
        shared: The hyperparameters of the shared step.
        hypers: Those of each rule.
        vetoes: Flags that skip the step: `"skip"` and `"bad_index"`.
    """

    gradients: dict[int, Gradient | SparseRows]
    shared: dict[str, Scalar]
    hypers: dict[str, dict[str, Scalar]]
    vetoes: dict[str, Scalar]


class Decision(NamedTuple):
    """What `Step.begin` hands to `Step.finish`."""

    flags: dict[str, Scalar]
    gradients: dict[int, Gradient]
    context: update.Context
    norm: Tensor


class Step:
    """The step for one pattern of present gradients and frozen weights."""

    def __init__(
        self,
        optimizer: Any,
        plan: Plan,
        paths: FastPaths,
        present: Sequence[int],
        tables: Sequence[int],
    ) -> None:
        self.plan, self.paths = plan, paths
        self.calls = optimizer._call_counter()
        self.skipped = optimizer.skipped_steps
        self.last_norm = optimizer._gradient_norm
        self.mode = optimizer.weight_decay_mode
        self.skips_nonfinite = optimizer.skip_nonfinite
        self.loss_scale = optimizer.loss_scale_factor
        self.micro_batches = optimizer.gradient_accumulation_steps
        self.ema_start = optimizer.ema_start_step
        self.periods = {}
        if optimizer.use_ema:
            self.periods["average"] = optimizer.ema_update_frequency
            if optimizer.ema_overwrite_frequency:
                self.periods["overwrite"] = optimizer.ema_overwrite_frequency

        self.present = [plan.entries[i] for i in present]
        given = set(present)
        # A weight that was frozen is out of reach of a stateless step.
        self.unfrozen = [
            e for e in plan.entries if e.index in given or not e.is_frozen
        ]
        # An earlier micro-batch may have had the gradient that this one lacks.
        self.absent = []
        if self.micro_batches:
            self.absent = [e for e in self.unfrozen if e.index not in given]
        self.sweep = Sweep(self.present, self.absent, paths, self.mode)
        self.stepped = plan.state() + [e.weight for e in self.unfrozen]
        self.variables: list[Variable] = [
            self.calls,
            self.skipped,
            self.last_norm,
            *self.stepped,
        ]
        self.compiled: dict[Any, Any] = {}  # The backend's cache.
        self.bad_index_message = (
            "A sparse gradient lists a row that its table does not have, so "
            "the step was not applied. Rows per table: "
            + ", ".join(
                f"{plan.entries[i].route.path}: {plan.entries[i].shape[0]}"
                for i in tables
            )
        )
        self._may_read = bool(self.micro_batches) or any(
            rule.branches for rule in plan.rules.values()
        )

    def __call__(self, store: Store, inputs: Inputs) -> None:
        self.finish(store, inputs, self.begin(store, inputs), self.paths)

    def begin(self, store: Store, inputs: Inputs) -> Decision:
        """Decides what this call does, and accumulates."""
        gradients = {
            i: sparse.merge_duplicates(g, self.plan.entries[i].shape[0])
            if isinstance(g, SparseRows)
            else g
            for i, g in inputs.gradients.items()
        }
        scale = inputs.shared["gradient_scale"] / (self.loss_scale or 1.0)
        clipper = self._clipper(store, inputs, self.present)
        raw = clipper.measure([gradients[e.index].values for e in self.present])
        scaled = times(raw, abs(scale))
        calls = store.read(self.calls)
        number = (calls + 1) // (self.micro_batches or 1)
        hypers = self._tick(store, inputs.hypers)
        flags = self._decide(store, inputs, scaled, calls, number, hypers)

        if self.micro_batches:
            self._accumulate(store, flags["apply"], gradients, scale)
            mean = ops.convert_to_tensor(
                1 / self.micro_batches, self.plan.dtype
            )
            gradients, scale = {}, store.scalar(mean)
        context = update.Context(
            hypers, scale, inputs.shared.get("clipvalue"), {}, number
        )
        return Decision(flags, gradients, context, scaled)

    def finish(
        self, store: Store, inputs: Inputs, decision: Decision, paths: FastPaths
    ) -> None:
        """Clips, updates and averages if an update is due; counts the call."""
        flags = decision.flags
        store.when(
            flags["update"],
            functools.partial(self._update, store, inputs, decision, paths),
            [self.last_norm, *self.stepped],
        )

        def blend() -> None:
            warm = decision.context.number > self.ema_start
            for entry in self.unfrozen:
                averaging.blend(
                    store, entry, inputs.shared["ema_momentum"], warm
                )

        def overwrite() -> None:
            for entry in self.unfrozen:
                averaging.overwrite(store, entry)

        for name, body in (("average", blend), ("overwrite", overwrite)):
            if name in flags:
                store.when(flags[name], body, self.stepped)
        counted = cast(ops.convert_to_tensor(flags["apply"]), "int32")
        store.add(self.skipped, 1 - counted)
        store.add(self.calls, counted)

    def rehearse(
        self, store: Store, inputs: Inputs, decision: Decision, paths: FastPaths
    ) -> None:
        """Makes the calls to `paths.orthogonalize` that `finish` will make."""
        gradients, context, _ = self._clipping(store, inputs, decision)
        self.sweep.rehearse(store, gradients, context, paths)

    def _tick(
        self, store: Store, hypers: dict[str, dict[str, Scalar]]
    ) -> dict[str, dict[str, Scalar]]:
        """Each rule's hyperparameters, with its shared clock advanced."""
        result = {name: dict(values) for name, values in hypers.items()}
        for name, clock in self.plan.clocks.items():
            if clock:
                now = {key: store.read(v) for key, v in clock.items()}
                hyper = SimpleNamespace(**hypers[name])
                result[name] |= self.plan.rules[name].tick(now, hyper)
        return result

    def _decide(
        self,
        store: Store,
        inputs: Inputs,
        scaled_norms: Tensor,
        calls: Tensor,
        number: Tensor,
        hypers: dict[str, dict[str, Scalar]],
    ) -> dict[str, Scalar]:
        """Every flag of the step, so that one read can settle them all."""
        if self.skips_nonfinite:
            go = ops.all(ops.isfinite(scaled_norms))
        else:
            go = ops.convert_to_tensor(True)
        for veto in inputs.vetoes.values():
            go = go & ~veto
        flags: dict[Any, Scalar] = {"apply": go, "update": go, **inputs.vetoes}
        if self.micro_batches:
            flags["update"] = go & ((calls + 1) % self.micro_batches == 0)
        for name, period in self.periods.items():
            flags[name] = flags["update"] & (number % period == 0)
        branches = [
            (rule, key)
            for rule, values in hypers.items()
            for key in values
            if key.startswith("is_")
        ]
        flags |= {(rule, key): hypers[rule][key] for rule, key in branches}
        flags = store.settle(flags, self._may_read or "bad_index" in flags)
        for rule, key in branches:
            hypers[rule][key] = flags.pop((rule, key))
        if "bad_index" in flags:
            store.refuse(flags["bad_index"], self.bad_index_message)
        return flags

    def _accumulate(
        self,
        store: Store,
        flag: Scalar,
        gradients: dict[int, Gradient],
        scale: Scalar,
    ) -> None:
        def add() -> None:
            for entry in self.present:
                gradient = gradients[entry.index].gathered(store)
                accumulation.add(store, entry, gradient, scale)

        totals = [v for e in self.present for v in accumulation.variables(e)]
        store.when(flag, add, totals)

    def _update(
        self, store: Store, inputs: Inputs, decision: Decision, paths: FastPaths
    ) -> None:
        gradients, context, norm = self._clipping(store, inputs, decision)
        self.sweep.run(store, gradients, context, paths)
        store.write(self.last_norm, cast(norm, "float32"))
        for name, clock in self.plan.clocks.items():
            for key, variable in clock.items():
                store.write(variable, context.hypers[name][key])
        if self.micro_batches:
            for entry in self.plan.entries:
                accumulation.clear(
                    store, entry, norm if self.sweep.is_paced else None
                )

    def _clipper(
        self, store: Store, inputs: Inputs, entries: Sequence[Parameter]
    ) -> Clipper:
        separately = "clipnorm" in inputs.shared
        return Clipper(store, self.paths, self.plan.dtype, entries, separately)

    def _clipping(
        self, store: Store, inputs: Inputs, decision: Decision
    ) -> tuple[dict[int, Gradient], update.Context, Tensor]:
        """The update's gradients, its context with clip factors, its norm."""
        _, gradients, context, each = decision
        clipper = self._clipper(store, inputs, self.present + self.absent)
        if self.micro_batches:
            gradients = {
                e.index: accumulation.total(store, e) for e in clipper.entries
            }
            each = (
                clipper.measure([g.values for g in gradients.values()])
                * context.scale
            )
        each = clipper.without_statistics(each)
        norm = norms.combine(each)
        limit = inputs.shared.get(
            "clipnorm", inputs.shared.get("global_clipnorm")
        )
        if limit is not None:
            if self.mode == "decay_then_clip":
                each = clipper.with_decay(gradients, context, self.absent)
            factors = clipper.factors(each, limit)
            context = context._replace(clip_factors=factors)
        return gradients, context, norm
