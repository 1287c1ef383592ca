"""`optimizer.routing`, and the table that `optimizer.summary()` prints."""

import collections
import math

import numpy as np
import rich.console
import rich.filesize
import rich.markup
import rich.table

from keras_optim._arguments.settings import Settings
from keras_optim._routing.route import Record
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._step.scalars import of_groups


def records(plan: Plan, settings: Settings) -> list[Record]:
    values = {
        name: 1.0 if hyper.is_function else hyper.constant("float64")
        for name, hyper in settings.hypers.items()
    }
    return [
        Record(
            p.route.path,
            p.route.rule,
            p.route.view.matrices,
            _rate_scale(p, values),
            p.route.reason,
        )
        for p in plan.parameters
    ]


def _rate_scale(parameter: Parameter, values: dict[str, float]) -> float:
    """A weight's learning rate over the optimizer's."""
    route, of_rule = parameter.route, parameter.recipe.rate_scale
    scale = of_groups(
        values,
        route.rate_groups,
        "learning_rate_scale",
        route.learning_rate_scale,
        "float64",
    )
    return scale * values[of_rule] if of_rule else scale


def show(
    name: str,
    parameters: list[Parameter],
    records: list[Record],
    fast_path: str,
) -> None:
    weights = rich.table.Table(
        "Variable", "Shape", "Rule", "Matrices", "Rate", "Reason"
    )
    for column in weights.columns:
        column.overflow = "fold"
    sizes: dict[str, int] = collections.Counter()
    state: dict[str, int] = collections.Counter()
    for parameter, record in zip(parameters, records):
        matrices = collections.Counter(record.matrices).items()
        weights.add_row(
            rich.markup.escape(record.path),
            str(parameter.shape),
            f"[color(33)]{record.rule}[/]",
            ", ".join(
                f"{n} × {shape}".removeprefix("1 × ") for shape, n in matrices
            ),
            f"{record.learning_rate_scale:g}",
            rich.markup.escape(record.reason),
        )
        sizes[record.rule] += math.prod(parameter.shape)
        state[record.rule] += sum(
            math.prod(v.shape) * np.dtype(v.dtype).itemsize
            for v in parameter.state.values()
        )
    console = rich.console.Console(highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 160)
    console.print(f'[bold]Optimizer: "{rich.markup.escape(name)}"[/]')
    console.print(weights)
    for rule, count in sizes.items():
        console.print(
            f" [bold]{rule}:[/] [color(34)]{count:,}[/] params, "
            f"[color(34)]{state[rule]:,}[/] bytes of state "
            f"({rich.filesize.decimal(state[rule])})"
        )
    console.print(f" [bold]Fast path:[/] {fast_path}")
