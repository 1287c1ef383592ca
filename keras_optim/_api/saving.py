"""The part of an optimizer that Keras's saving calls."""

import dataclasses
from typing import Any

import numpy as np

from keras_optim._api import arguments
from keras_optim._api import building
from keras_optim._api.recipes import RuleHost
from keras_optim._api.steps import Steps
from keras_optim._backends import BACKEND
from keras_optim._routing.route import Route
from keras_optim._routing.router import Router
from keras_optim._routing.selection import Candidates
from keras_optim._routing.selection import Selection
from keras_optim._saving import checkpoint
from keras_optim._saving import saved_routes
from keras_optim._saving.checkpoint import Checkpoint
from keras_optim._saving.keras_checkpoint import KerasCheckpoint
from keras_optim._saving.saved_routes import SavedRoutes
from keras_optim._state.plan import Counters
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable


@dataclasses.dataclass
class Setup:
    """What has come before build, which Keras must neither track nor save.

    Attributes:
        model: The argument of that name.
        undecayed: From `exclude_from_weight_decay`.
        saved_routes: From a config.
        pending: State from a file.
        fingerprint: That of the arguments that routing went by.
    """

    model: Any
    undecayed: Selection = Selection()
    saved_routes: SavedRoutes | None = None
    pending: Checkpoint | None = None
    fingerprint: str = ""

    def routes(self, router: Router, candidates: Candidates) -> list[Route]:
        """The saved routes if they still hold, and else new ones."""
        self.fingerprint = router.fingerprint()
        for saved in (self.pending and self.pending.routes, self.saved_routes):
            if isinstance(saved, SavedRoutes):
                if routes := saved.reuse(self.fingerprint, candidates.named):
                    return routes
        return router.route(candidates)

    def let_go(self) -> None:
        self.model = self.saved_routes = self.pending = None
        self.undecayed = self.undecayed.without_objects()


class Saveable(RuleHost):
    """Writes and reads the config and the state."""

    _setup: Setup
    _steps: Steps | None
    _reported_skips: int
    _gradient_norm: Variable
    skipped_steps: Variable

    def __init__(self, name: str | None, model: Any) -> None:
        self._keep(
            _settings=arguments.Settings(),
            _setup=Setup(model),
            _steps=None,
            _reported_skips=0,
        )
        super().__init__(name)

    def save_own_variables(self, store: Any) -> None:
        """Writes the state, by key."""
        arrays, routes = {}, None
        if self._steps is not None:
            arrays, routes = (
                checkpoint.arrays_of(self._steps.plan),
                self._routes(),
            )
        elif (pending := self._setup.pending) is not None:
            arrays, routes = pending.arrays, pending.routes
        saved = Checkpoint(arrays, routes, self._settings.assigned())
        saved.write(store, self._counters())

    def load_own_variables(self, store: Any) -> None:
        """Reads the state now, or keeps it until the optimizer is built."""
        arrays = {key: np.asarray(store[key]) for key in list(store.keys())}
        if checkpoint.MANIFEST in arrays and "0" not in arrays:
            self._load(Checkpoint.parse(arrays))
        elif arrays:
            has_rate = not self._settings.values["learning_rate"].is_function
            name = type(self).__name__
            self._load(KerasCheckpoint(arrays, name, self._rule_name, has_rate))

    def get_config(self) -> dict[str, Any]:
        """The arguments, and the resolved routing once there is one."""
        declared, routes = arguments.declared(type(self)), self._routes()
        sources = self._settings.sources()
        paused = [
            k for k in self._settings.keeps_state_for if sources[k].is_off
        ]
        return {
            "name": self.name,
            **{key: x.serialize(self) for key, x in declared.items()},
            "format_version": saved_routes.FORMAT_VERSION,
            "excluded_from_weight_decay": self._setup.undecayed.to_config(),
            **({"keeps_state_for": sorted(paused)} if paused else {}),
            "resolved_routing": routes.to_config() if routes else None,
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Any = None
    ) -> Any:
        """The inverse of `get_config`. It also takes a Keras class's config."""
        config = dict(config)
        saved_routes.check_version(config.pop("format_version", 1))
        undecayed = config.pop("excluded_from_weight_decay", None)
        routes = config.pop("resolved_routing", None)
        paused = config.pop("keeps_state_for", ())
        for key, argument in arguments.declared(cls).items():
            if key in config:
                config[key] = argument.deserialize(config[key], custom_objects)
        optimizer = cls(**config)
        optimizer._settings.keeps_state_for.update(paused)
        if undecayed:
            optimizer._setup.undecayed = Selection.from_config(undecayed)
        if routes:
            optimizer._setup.saved_routes = SavedRoutes.from_config(routes)
        return optimizer

    def _load(self, saved: Checkpoint) -> None:
        with BACKEND.eagerly():
            if self._steps is None:
                self._setup.pending = saved
            else:
                plan = self._steps.plan
                with building.precision(plan.dtype):
                    checkpoint.restore(plan, saved.pair(plan))
            saved.restore_counters(self._counters())
            self._take_over(saved.assigned)
            self._keep(_reported_skips=int(to_numpy(self.skipped_steps)))

    def _routes(self) -> SavedRoutes | None:
        if self._steps is None:
            return self._setup.saved_routes
        return SavedRoutes.of(self._steps.plan, self._setup.fingerprint)

    def _counters(self) -> Counters:
        return Counters(
            self._call_counter(), self.skipped_steps, self._gradient_norm
        )
