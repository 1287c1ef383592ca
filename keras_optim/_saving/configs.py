"""An optimizer's config: its arguments, and the routing that they led to."""

from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any
from typing import NamedTuple

import keras

from keras_optim._arguments import arguments
from keras_optim._arguments import groups
from keras_optim._arguments.settings import Settings
from keras_optim._migrations.version import FORMAT_VERSION
from keras_optim._routing.selection import Selection
from keras_optim._saving.saved_routes import SavedRoutes
from keras_optim._types import Variable


class RoutingConfig(NamedTuple):
    """What a config holds about routing, apart from the arguments.

    Attributes:
        undecayed: From `exclude_from_weight_decay`. Keras's configs have none.
        routes: The resolved routing, if there is one yet.
    """

    undecayed: Selection | None
    routes: SavedRoutes | None


def write(
    optimizer: keras.optimizers.Optimizer,
    settings: Settings,
    routing: RoutingConfig,
    weights: Sequence[Variable],
) -> dict[str, Any]:
    """The config. Groups that select by object get the paths of `weights`."""
    declared = arguments.declared(type(optimizer))
    values = {name: x.current(settings) for name, x in declared.items()}
    values["groups"] = groups.resolved(values["groups"], weights)
    kept = [k for k in settings.keeps_state_for if settings.hypers[k].is_off]
    undecayed, routes = routing
    return {
        "name": optimizer.name,
        **{name: x.serialize(values[name]) for name, x in declared.items()},
        "format_version": FORMAT_VERSION,
        "excluded_from_weight_decay": (undecayed or Selection()).to_config(),
        **({"keeps_state_for": sorted(kept)} if kept else {}),
        "resolved_routing": routes.to_config() if routes else None,
    }


def read(
    cls: type, config: Mapping[str, Any], custom_objects: Any
) -> tuple[dict[str, Any], Sequence[str], RoutingConfig]:
    """The arguments for `cls`, its `keeps_state_for`, and its routing.

    `config` is in today's format.
    """
    config = dict(config)
    del config["format_version"]
    undecayed = config.pop("excluded_from_weight_decay", None)
    routes = config.pop("resolved_routing", None)
    kept = config.pop("keeps_state_for", ())
    routing = RoutingConfig(
        Selection.from_config(undecayed) if undecayed else None,
        SavedRoutes.from_config(routes) if routes else None,
    )
    for name, argument in arguments.declared(cls).items():
        if name in config:
            config[name] = argument.deserialize(config[name], custom_objects)
    return config, kept, routing
