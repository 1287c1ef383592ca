"""Buckets: weights that the step treats alike."""

from collections.abc import Callable
from collections.abc import Hashable
from collections.abc import Iterable
from collections.abc import Sequence

from keras_optim._state.parameter import Parameter


def rates_of(parameter: Parameter) -> Hashable:
    """What decides the scalars that a weight is updated with."""
    route = parameter.route
    return (
        parameter.recipe.name,
        parameter.compute_dtype,
        route.learning_rate_scale,
        route.weight_decay,
        route.rate_groups,
        route.decay_groups,
    )


def kind_of(parameter: Parameter) -> Hashable:
    """What decides the arithmetic on a weight, apart from shape and scalars."""
    return (
        parameter.recipe.name,
        parameter.dtype,
        tuple(parameter.formats.items()),
        parameter.sums_dtype,
        parameter.route.never_decays,
        id(parameter.constraint),
        parameter.is_dithered and parameter.first_row,
    )


def into_buckets(parameters: Iterable[Parameter]) -> list[list[Parameter]]:
    """Groups by kind and rates. In a bucket, equal views stand together."""
    return [
        [p for part in by_view(alike) for p in part]
        for alike in grouped(parameters, lambda p: (kind_of(p), rates_of(p)))
    ]


def grouped(
    parameters: Iterable[Parameter], key: Callable[[Parameter], Hashable]
) -> list[list[Parameter]]:
    groups: dict[Hashable, list[Parameter]] = {}
    for parameter in parameters:
        groups.setdefault(key(parameter), []).append(parameter)
    return list(groups.values())


def by_view(parameters: Iterable[Parameter]) -> list[list[Parameter]]:
    return grouped(parameters, lambda parameter: parameter.view)


def chunked(
    parameters: Sequence[Parameter], size: int, multiple: int = 1
) -> list[list[Parameter]]:
    """Cuts into chunks of up to `size` values, or of one weight.

    With a `multiple`, that many such chunks make one.
    """
    chunks: list[list[Parameter]] = []
    filled = 0
    for parameter in parameters:
        if not chunks or filled + parameter.size > size:
            chunks.append([])
            filled = 0
        chunks[-1].append(parameter)
        filled += parameter.size
    return [
        [p for chunk in chunks[i : i + multiple] for p in chunk]
        for i in range(0, len(chunks), multiple)
    ]
