"""Which kernels a step runs on which weights, chosen once."""

import functools
from collections.abc import Callable
from collections.abc import Container
from collections.abc import Sequence

from keras import ops

from keras_optim._contracts.primitives import Primitives
from keras_optim._state.bucket import into_buckets
from keras_optim._state.parameter import Parameter
from keras_optim._step import measure
from keras_optim._step.accumulate import Accumulate
from keras_optim._step.average import Average
from keras_optim._step.average import Overwrite
from keras_optim._step.kernels import Kernel
from keras_optim._step.passes import Pass
from keras_optim._step.paths import Kernels
from keras_optim._step.update import Update
from keras_optim._tensors import cast
from keras_optim._types import Tensor


class Binding:
    """The kernels of each phase, for one pattern of gradients.

    Args:
        kernels: Binds the optimizer's passes to kernels.
        present: The weights that have a gradient.
        tables: The indices of those whose gradients stay sparse.

    Attributes:
        absent: The weights without a gradient that an earlier micro-batch of
            the same update may have had one for.
        unfrozen: The weights that the step may write.
    """

    def __init__(
        self,
        kernels: Kernels,
        present: Sequence[Parameter],
        tables: Container[int],
    ) -> None:
        self.kernels, self.plan, self.tables = kernels, kernels.plan, tables
        plan, given = kernels.plan, {p.index for p in present}
        # Frozen weights are left out, as a stateless step is not given them.
        others = [
            p
            for p in plan.parameters
            if p.size and p.index not in given and not p.is_frozen
        ]
        self.present, self.unfrozen = list(present), [*present, *others]
        self.absent = others if plan.accumulates else []
        # Where it can, an update moves the average in the same pass.
        in_one_pass = plan.use_ema and plan.ema_update_frequency == 1
        dense, sparse = self._by_form(present)
        update = functools.partial(Update, averages=in_one_pass)
        self.updates = self._bind(update, dense)
        self.updates += self._bind_sparse(Update, sparse)
        self.late_updates = [(p, self._bind(Update, [p])) for p in self.absent]
        self.measures = self._bind_measures()

        self.accumulations, self.sum_measures = self._bind_sums()
        self.decay_measures = []
        if plan.clips_by_norm and plan.weight_decay_mode == "decay_then_clip":
            decayed = measure.MeasureDecayed
            self.decay_measures = self._bind(decayed, dense + self.absent)
            self.decay_measures += self._bind_sparse(decayed, sparse)

        averaged = sparse + others if in_one_pass else self.unfrozen
        self.averages = self._bind(Average, averaged if plan.use_ema else [])
        self.overwrites = []
        if plan.use_ema and plan.ema_overwrite_frequency:
            weights = [p for p in self.unfrozen if not p.is_overwritten]
            self.overwrites = self._bind(Overwrite, weights)

    def all(self) -> list[Kernel]:
        late = [kernel for _, own in self.late_updates for kernel in own]
        measures = self.measures + self.sum_measures + self.decay_measures
        averaging = self.averages + self.overwrites
        return measures + self.accumulations + self.updates + late + averaging

    def _bind_measures(self) -> list[Kernel]:
        plan, kernels = self.plan, []
        if not (plan.accumulates or plan.clips_by_norm):
            kernels = [k.measure for k in self.updates if k.measure]
        done = {p.index for kernel in kernels for p in kernel.parameters}
        rest = [p for p in self.present if p.index not in done]
        dense, sparse = self._by_form(rest)
        # A raw gradient needs no scalars, so one kernel can span buckets.
        for bind, weights in (
            (self.kernels.bind, dense),
            (self.kernels.last.bind_sparse, sparse),
        ):
            if weights:
                kernels += bind(measure.Measure(weights[0], plan), weights)
        return kernels

    def _bind_sums(self) -> tuple[list[Kernel], list[Kernel]]:
        """The kernels that add to the micro-batches' sums, and measure them."""
        weights = self.present + self.absent
        if not (self.plan.accumulates and weights):
            return [], []
        of_sums = measure.MeasureSums(weights[0], self.plan)
        return self._bind(Accumulate, self.present), self.kernels.bind(
            of_sums, weights
        )

    def _by_form(
        self, weights: Sequence[Parameter]
    ) -> tuple[list[Parameter], list[Parameter]]:
        """The weights with dense gradients, and those with sparse ones."""
        dense = [p for p in weights if p.index not in self.tables]
        return dense, [p for p in weights if p.index in self.tables]

    def _bind(
        self, make: Callable[..., Pass], weights: Sequence[Parameter]
    ) -> list[Kernel]:
        return [
            kernel
            for bucket in into_buckets(weights)
            for kernel in self.kernels.bind(make(bucket[0], self.plan), bucket)
        ]

    def _bind_sparse(
        self, make: Callable[..., Pass], weights: Sequence[Parameter]
    ) -> list[Kernel]:
        bind = self.kernels.last.bind_sparse
        return [k for p in weights for k in bind(make(p, self.plan), [p])]


class Gather:
    """Reorders a vector with an entry per weight, for another list of weights.

    A weight that it lacks gets a 0.
    """

    def __init__(
        self,
        primitives: Primitives,
        has: Sequence[Parameter],
        wanted: Sequence[Parameter],
    ) -> None:
        places = {p.index: i + 1 for i, p in enumerate(has)}
        self.primitives = primitives
        self.places = tuple(places.get(p.index, 0) for p in wanted)
        self.is_identity = self.places == tuple(places.values())
        self._constants: Tensor = None

    def __call__(self, vector: Tensor) -> Tensor:
        if self.is_identity:
            return vector
        if self._constants is None:
            like = cast(vector, "int32")
            self._constants = self.primitives.constants(self.places, like)
        padded = ops.concatenate([ops.zeros_like(vector[:1]), vector])
        return ops.take(padded, self._constants)
