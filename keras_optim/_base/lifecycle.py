"""What happens to an optimizer's state outside its steps, and at which moment.

Weights may be set or loaded at any time, and no variable reports that. So state
that depends on their values is brought up to date at a few moments: at build,
after a load, when `fit` starts, and before a step that Python runs or traces.
"""

import contextlib
import weakref
from collections.abc import Iterator
from collections.abc import Sequence
from typing import Any

import keras

from keras_optim._backends import BACKEND
from keras_optim._base import building
from keras_optim._base import running_statistics
from keras_optim._base.averaging import Averaging
from keras_optim._base.routing import RoutingSetup
from keras_optim._base.runner import Runner
from keras_optim._base.skips import SkipReporter
from keras_optim._base.survey import Survey
from keras_optim._compat import internals
from keras_optim._routing.weight import Weight
from keras_optim._saving.saver import Saver
from keras_optim._step.assignments import Following
from keras_optim._types import Variable


class Lifecycle:
    """Builds, loads and keeps up one optimizer.

    Attributes:
        runner: Takes the steps. It is None before build.
        has_begun: Whether training has started since the build or the last
            load.
    """

    def __init__(
        self, saver: Saver, routing: RoutingSetup, skips: SkipReporter
    ) -> None:
        self.optimizer, self.saver = saver.optimizer, saver
        self.routing, self.skips = routing, skips
        self.averaging = Averaging()
        self.runner: Runner | None = None
        self.survey: Survey | None = None
        self.has_begun = False

    def build(self, variables: Sequence[Variable]) -> None:
        is_restored = self.routing.config_routes is not None
        with BACKEND.eagerly():
            runner, weights = building.build(
                self.optimizer, self.saver, self.routing, variables
            )
            self._run_with(runner, weights, is_restored)

    def on_compile(self, model: keras.Model) -> None:
        self.routing.compiled_into = weakref.ref(model)
        self._guard(model)

    def on_training_start(self, model: keras.Model, is_compiled: bool) -> None:
        """`fit` or `train_on_batch` is about to take steps on `model`."""
        self._guard(model)
        if self.runner is None or self.averaging.is_swapped:
            return
        if is_compiled:
            building.move_to(self.optimizer, self.runner, model)
        with BACKEND.eagerly():
            self.runner.adapters.revive()
        self._begin()
        self.refresh()

    def before_step(self, runner: Runner) -> None:
        self._begin()
        if runner.may_be_assigned():
            self.refresh()
            if BACKEND.follows is Following.NONE:
                runner.follow_iterations()
                runner.follow_weights()

    def refresh(self) -> None:
        """Brings state that depends on the weights' values up to date."""
        if self.survey is not None:
            with BACKEND.eagerly():
                self.saver.old_stores.remainders.convert()
                self.survey.refresh()

    def save(self, store: Any) -> None:
        if self.runner is not None:
            self.refresh()
            self.runner.follow_iterations()
        self.saver.save(store)

    def load(self, store: Any) -> None:
        with self.loading():
            saved, extras = self.saver.read(store)
            if saved is None:
                return
            old, survey = self.runner, self.survey
            # The file's routing wins, unless a step has been compiled already.
            if old and survey and not old.settings.is_traced:
                if routes := self.routing.rerouted(old.plan, saved.routes):
                    new = building.rebuild(
                        self.optimizer, self.saver, old, routes
                    )
                    self._run_with(new, survey.weights, survey.is_restored)
            self.saver.load(saved, extras)

    @contextlib.contextmanager
    def loading(self, is_reset: bool = False) -> Iterator[None]:
        """Surrounds all that replaces the optimizer's state."""
        with BACKEND.eagerly():
            clocks = len(self.runner.plan.recipes) if self.runner else 0
            yield
            if self.runner is None or self.survey is None:
                self.skips.reset()
                return
            plan, self.has_begun = self.runner.plan, False
            self.skips.reset(plan.statistics.counts())
            if clocks and len(plan.recipes) != clocks:
                self.runner.invalidate()  # Some weights have a new clock.
            self.runner.adapters.revive()
            self.survey.reopen(keeps_choice=is_reset)

    def _begin(self) -> None:
        """Acts once before the first step after `build`, a load or a reset."""
        if self.has_begun:
            return
        assert self.runner is not None and self.survey is not None
        self.has_begun = True
        with BACKEND.eagerly(), internals.precision(self.runner.plan.dtype):
            self.runner.adapters.revive()
            self.saver.old_stores.remainders.convert()
            self.saver.old_stores.remainders.forget()
            self.survey.begin()

    def _guard(self, model: keras.Model) -> None:
        if self.optimizer.skip_nonfinite:
            running_statistics.guard(internals.layers_of(model))

    def _run_with(
        self, runner: Runner, weights: Sequence[Weight], is_restored: bool
    ) -> None:
        with self.loading(), internals.precision(runner.plan.dtype):
            self.runner = self.averaging.runner = runner
            self.survey = None  # The old one must not look at the new plan.
            self.saver.attach(runner.plan, self.routing.fingerprint)
            self.survey = Survey(runner, weights, is_restored)
