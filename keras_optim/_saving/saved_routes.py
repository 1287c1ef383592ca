"""The resolved routing, as it is saved in a config and beside the state."""

import dataclasses
from typing import Any

from keras_optim._routing import matching
from keras_optim._routing.roles import Named
from keras_optim._routing.route import Route
from keras_optim._state.plan import Plan


@dataclasses.dataclass(frozen=True)
class SavedRoutes:
    """Routes, which of them were frozen, and the arguments they came from."""

    fingerprint: str
    routes: list[Route]
    frozen: list[bool]

    @classmethod
    def of(cls, plan: Plan, fingerprint: str) -> "SavedRoutes":
        return cls(
            fingerprint,
            [p.route for p in plan.parameters],
            [p.is_frozen for p in plan.parameters],
        )

    @property
    def named(self) -> list[Named]:
        return [Named(route.path, route.view.shape) for route in self.routes]

    def reuse(
        self, fingerprint: str, current: list[Named]
    ) -> list[Route] | None:
        """The routes for `current`, if weights and arguments are the same."""
        pairs = matching.same_weights(current, self.named, self.frozen)
        if fingerprint != self.fingerprint or pairs is None:
            return None
        return [
            dataclasses.replace(self.routes[pairs[i]], path=weight.path)
            for i, weight in enumerate(current)
        ]

    def to_config(self) -> dict[str, Any]:
        routes = [route.to_config() for route in self.routes]
        return dataclasses.asdict(self) | {"routes": routes}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SavedRoutes":
        routes = [Route.from_config(route) for route in config["routes"]]
        return cls(config["fingerprint"], routes, list(config["frozen"]))
