"""The part of an optimizer that writes and reads its config."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_optim._arguments import arguments
from keras_optim._arguments.recipes import RuleHost
from keras_optim._arguments.sources import Settings
from keras_optim._backends import BACKEND
from keras_optim._base.steps import Steps
from keras_optim._routing.route import Route
from keras_optim._routing.router import FALLBACK
from keras_optim._routing.router import Router
from keras_optim._routing.selection import Candidates
from keras_optim._routing.selection import Selection
from keras_optim._saving import saved_routes
from keras_optim._saving.checkpoint import Checkpoint
from keras_optim._saving.saved_routes import SavedRoutes
from keras_optim._state.plan import Counters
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
        had_model: Whether this or the saved optimizer was given `model=`.
        extras: Saved values for the variables that a subclass adds.
        is_swapped: Whether the model holds the averages now.
        is_wrapped: Whether a wrapper may skip steps that never reach it.
        left_off: By index, the weights that `fit` has replaced with averages.
    """

    model: Any
    undecayed: Selection = Selection()
    saved_routes: SavedRoutes | None = None
    pending: Checkpoint | None = None
    fingerprint: str = ""
    had_model: bool = False
    extras: list[np.ndarray] = dataclasses.field(default_factory=list)
    is_swapped: bool = False
    is_wrapped: bool = False
    left_off: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    def routes(self, router: Router, candidates: Candidates) -> list[Route]:
        """The saved routes if they still hold, and else new ones."""
        self.fingerprint = router.fingerprint()
        of_file = (
            self.pending and not router.has_objects and self.pending.routes
        )
        for saved in (of_file, self.saved_routes):
            if isinstance(saved, SavedRoutes):
                if routes := saved.reuse(self.fingerprint, candidates.named):
                    return routes
        routes = router.route(candidates)
        if self.had_model and self.model is None:
            if any(route.view.input_axes for route in routes):
                warnings.warn(
                    "This optimizer was saved with `model=`, and its routing "
                    "does not fit these weights, so they are routed by name. "
                    "Check `optimizer.summary()`, or create it anew.",
                    stacklevel=2,
                )
        return routes

    def let_go(self) -> None:
        self.model = self.saved_routes = self.pending = None
        self.undecayed = self.undecayed.without_objects()


@dataclasses.dataclass
class Seen:
    """The counters when skips were last reported, and what has been watched.

    Attributes:
        eager_calls: Those since then.
        streak: The count of calls and of skips when a step last went through.
        peek: Reads the count of skips.
        has_warned: Of this streak.
        is_told: Whether a monitor has warned of a wrapper's skips.
    """

    iterations: int = 0
    skips: int = 0
    nonfinite: Any = 0
    eager_calls: int = 0
    streak: tuple[int, int] | None = None
    peek: Any = None
    has_warned: bool = False
    is_told: bool = False


class Configurable(RuleHost):
    """Keeps the arguments, and the routing that they led to."""

    groups: Any
    exclude_layers: Any
    exclude_embeddings: Any
    _setup: Setup
    _steps: Steps | None
    _seen: "Seen"
    _gradient_norm: Variable
    skipped_steps: Variable

    def __init__(self, name: str | None, model: Any) -> None:
        self._keep(
            _settings=Settings(),
            _setup=Setup(model, had_model=model is not None),
            _steps=None,
        )
        super().__init__(name)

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
            **({"had_model": True} if self._setup.had_model else {}),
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
        had_model = config.pop("had_model", False)
        for key, argument in arguments.declared(cls).items():
            if key in config:
                config[key] = argument.deserialize(config[key], custom_objects)
        optimizer = cls(**config)
        optimizer._settings.keeps_state_for.update(paused)
        optimizer._setup.had_model |= had_model
        if undecayed:
            optimizer._setup.undecayed = Selection.from_config(undecayed)
        if routes:
            optimizer._setup.saved_routes = SavedRoutes.from_config(routes)
        return optimizer

    def _rule_names(self) -> list[str]:
        """Those of the rules that its weights may get."""
        of_groups = [group.rule for group in self.groups if group.rule]
        return [self._rule_name, FALLBACK, *of_groups]

    def _candidates(self, weights: Sequence[Variable]) -> Candidates:
        model = BACKEND.unwrap(self._setup.model)
        frozen = [] if model is None else model.non_trainable_weights
        return Candidates(weights, self._key_of, frozen)

    def _router(self) -> Router:
        return Router(
            self._rule_name,
            self.groups,
            self._setup.undecayed,
            self.exclude_layers,
            not self.exclude_embeddings,
            BACKEND.unwrap(self._setup.model),
        )

    def _routes(self) -> SavedRoutes | None:
        if self._steps is not None:
            return SavedRoutes.of(self._steps.plan, self._setup.fingerprint)
        router = self._router()
        if router.model is None or not router.model.trainable_variables:
            return self._setup.saved_routes
        # The model is not saved, so what it says of its weights has to be.
        candidates = self._candidates(router.model.trainable_variables)
        try:
            routes = router.route(candidates)
        except ValueError:  # `build` says so, unless it gets other weights.
            return None
        return SavedRoutes(router.fingerprint(), routes, [False] * len(routes))

    def _counters(self) -> Counters:
        return Counters(
            self._call_counter(), self.skipped_steps, self._gradient_norm
        )
