"""JAX's kernels on one CPU: loops where they pay, and XLA's own elsewhere."""

import functools
from collections.abc import Callable
from collections.abc import Hashable
from collections.abc import Sequence
from typing import TypeVar

import jax

from keras_optim._backends.jax.kernels import JaxKernels
from keras_optim._backends.jax.loops import foreign
from keras_optim._backends.jax.loops import norms
from keras_optim._backends.jax.loops import updates
from keras_optim._backends.jax.store import JaxStore
from keras_optim._backends.loops.sizes import Sizes
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Kernel
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._contracts.store import Store
from keras_optim._state.bucket import Bucket
from keras_optim._state.bucket import Rates
from keras_optim._state.bucket import by_view
from keras_optim._state.parameter import Parameter
from keras_optim._step.measure import Measure
from keras_optim._step.measure import Meter
from keras_optim._step.passes import Pass
from keras_optim._step.update import Update
from keras_optim._types import Tensor

_WEIGHTS_IN_A_CALL = 32
_Made = TypeVar("_Made")


class LoopKernels(JaxKernels):
    def bind(self, pass_: Pass, bucket: Bucket) -> list[Kernel]:
        if not (
            isinstance(pass_, Update)
            and any(map(self._pays, bucket.parameters))
        ):
            return super().bind(pass_, bucket)
        kernels: list[Kernel] = []
        for alike in by_view(bucket.parameters):
            own = super().bind(pass_, Bucket(alike, bucket.rates))
            if program := self._program(pass_.of(alike[0])):
                cuts = (
                    slice(i, i + _WEIGHTS_IN_A_CALL)
                    for i in range(0, len(alike), _WEIGHTS_IN_A_CALL)
                )
                own = [updates.Looped(program, alike[x], own[x]) for x in cuts]
            kernels += own
        return kernels

    def bind_meter(
        self,
        measure: type[Measure],
        parameters: Sequence[Parameter],
        updates: Sequence[Kernel] = (),
    ) -> Meter:
        otherwise = super().bind_meter(measure, parameters, updates)
        if not (
            measure is Measure
            and self.plan.dtype == "float32"
            and any(map(self._pays, parameters))
            and (of_each := self._norms)
        ):
            return otherwise

        def meter(
            store: Store,
            gradients: Gradients,
            scalars_of: Callable[[Rates], Scalars],
        ) -> Tensor:
            tensors = [gradients[p.index].values for p in parameters]
            if all(x.dtype == "float32" for x in tensors):
                return of_each(*tensors)[0]
            return otherwise(store, gradients, scalars_of)

        return meter

    def describe(self, labels: Sequence[str]) -> str:
        label = updates.Looped.label
        return super().describe(labels) + f" (with {label})" * (label in labels)

    def _pays(self, parameter: Parameter) -> bool:
        return (
            parameter.rule.scope in ("entry", "row")
            and not isinstance(parameter.rule, OrthogonalRule)
            and self._sizes.pay_to_compile(parameter)
        )

    def _program(self, update: Update) -> updates.Program | None:
        parameter = update.parameter
        key = update.kind, parameter.view
        if key not in self._programs and self._pays(parameter):
            self._programs[key] = self._compile(lambda: updates.Program(update))
        return self._programs.get(key)

    def _compile(self, make: Callable[[], _Made]) -> _Made | None:
        """XLA's own loops are all that `fast_path=True` insists on."""
        with jax.core.eval_context(), jax.disable_jit(False):
            return self.attempt("The C++ compiler", make, is_extra=True)

    @functools.cached_property
    def _norms(self) -> foreign.Operation | None:
        plain = functools.partial(self.norms, JaxStore([], [], False, {}))
        return self._compile(lambda: norms.operation(plain))

    @functools.cached_property
    def _sizes(self) -> Sizes:
        return Sizes(self.plan.parameters)

    @functools.cached_property
    def _programs(self) -> dict[Hashable, updates.Program | None]:
        return {}
