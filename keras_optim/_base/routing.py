"""Chooses an optimizer's routes: saved ones that still hold, or new ones."""

import warnings
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import keras

from keras_optim import _checks as checks
from keras_optim._backends import BACKEND
from keras_optim._base import validation
from keras_optim._routing.owners import Owners
from keras_optim._routing.owners import calling_models
from keras_optim._routing.owners import first_holding
from keras_optim._routing.route import Route
from keras_optim._routing.router import Router
from keras_optim._routing.router import keeping_rules
from keras_optim._routing.selection import Candidates
from keras_optim._routing.selection import Selection
from keras_optim._saving.configs import RoutingConfig
from keras_optim._saving.saved_routes import SavedRoutes
from keras_optim._state.plan import Plan
from keras_optim._types import Variable

KeyOf = Callable[[Variable], Any]
"""Returns the key by which Keras tells a variable from all others."""


class RoutingSetup:
    """What routing goes by, apart from the declared arguments.

    Attributes:
        rule: The name of the optimizer's own rule.
        model: The argument of that name, until build.
        compiled_into: A weak reference to the model of the latest `compile`.
        undecayed: The weights that `exclude_from_weight_decay` has named.
        config_routes: The routes from a config, until build.
        fingerprint: A hash of the arguments that decided the routing.
    """

    def __init__(self, rule: str, model: Any) -> None:
        if not isinstance(BACKEND.unwrap(model), keras.Layer | None):
            raise checks.invalid("model", "a Keras model or layer", model)
        self.model = model
        self.compiled_into: Callable[[], keras.Model | None] = lambda: None
        self.rule, self.undecayed = rule, Selection()
        self.config_routes: SavedRoutes | None = None
        self.fingerprint = ""

    def exclude_from_weight_decay(
        self,
        variables: Sequence[Variable] | None,
        names: Sequence[str] | str | None,
    ) -> None:
        names = [names] if isinstance(names, str) else names or ()
        new = Selection.of(
            "var_list and var_names", [*names, *(variables or ())]
        )
        old = self.undecayed
        self.undecayed = Selection(
            old.patterns + new.patterns, old.objects + new.objects, old.paths
        )

    def router(self, optimizer: Any, weights: Sequence[Variable]) -> Router:
        """A router for the given model, or else the compiled or calling one."""
        if (model := BACKEND.unwrap(self.model)) is None:
            known = [self.compiled_into(), *calling_models()]
            owners = first_holding(known, weights)
        else:
            owners = Owners.within(model, weights)
        return Router(
            self.rule,
            optimizer.groups,
            self.undecayed,
            optimizer.exclude_layers,
            not optimizer.exclude_embeddings,
            owners,
            optimizer.fallback_rule,
        )

    def route(
        self,
        router: Router,
        candidates: Candidates,
        file_routes: SavedRoutes | None,
    ) -> list[Route]:
        """A file's or a config's routes if they still hold, else new ones."""
        validation.check_weights(candidates)
        self.fingerprint = router.fingerprint()
        of_file = None if router.has_objects else file_routes
        for saved in filter(None, (of_file, self.config_routes)):
            if routes := saved.reuse(self.fingerprint, candidates.named):
                return routes
        routes = router.route(candidates)
        if file_routes:
            stored = file_routes.reuse(self.fingerprint, candidates.named)
            routes = keeping_rules(routes, stored)
        # Variables that belong to no layer have no model to pass.
        if router.owners.model is None and any(
            route.view.input_axes and weight.scope
            for route, weight in zip(routes, candidates.named)
        ):
            warnings.warn(
                "This optimizer does not know the model that it trains, so it "
                "has guessed from names and shapes which weights are hidden "
                "matrices and which is the head. Pass `model=` to its "
                "constructor, or check `optimizer.summary()`.",
                stacklevel=2,
            )
        return routes

    def rerouted(
        self, plan: Plan, saved: SavedRoutes | None
    ) -> list[Route] | None:
        """The routes under which a file's state fits, if not the plan's own."""
        ours = SavedRoutes.of(plan, self.fingerprint)
        stored = saved and saved.reuse(self.fingerprint, ours.named)
        routes = keeping_rules(ours.routes, stored or None)
        return None if routes == ours.routes else routes

    def release(self) -> None:
        """Drops what only `build` needs, so that no model is kept alive."""
        self.model = self.config_routes = None
        self.undecayed = self.undecayed.without_objects()

    def weights(self) -> list[Variable]:
        """The trainable weights of `model`, while there is one."""
        model = BACKEND.unwrap(self.model)
        return [] if model is None else model.trainable_variables

    def saved(self, optimizer: Any, plan: Plan | None) -> RoutingConfig:
        """What a config holds. `plan` is None before build."""
        if plan is not None:
            routes: SavedRoutes | None = SavedRoutes.of(plan, self.fingerprint)
        elif weights := self.weights():
            router = self.router(optimizer, weights)
            candidates = candidates_of(router, weights, optimizer._key_of)
            routes = _preview(router, candidates)
        else:
            routes = self.config_routes
        return RoutingConfig(self.undecayed, routes)

    def restore(self, saved: RoutingConfig) -> None:
        if saved.undecayed is not None:
            self.undecayed = saved.undecayed
        self.config_routes = saved.routes


def candidates_of(
    router: Router, weights: Sequence[Variable], key_of: KeyOf
) -> Candidates:
    model = router.owners.trained
    frozen = [] if model is None else model.non_trainable_weights
    return Candidates(weights, key_of, frozen)


def _preview(router: Router, candidates: Candidates) -> SavedRoutes | None:
    """Routes before build, since a config cannot hold the model itself."""
    try:
        routes = router.route(candidates)
    except ValueError:
        # `build` will raise this error, unless it is given other weights.
        return None
    return SavedRoutes(router.fingerprint(), routes, [False] * len(routes))
