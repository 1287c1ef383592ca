"""The table that `optimizer.summary()` prints."""

import collections
import math

import numpy as np
import rich.console
import rich.filesize
import rich.markup
import rich.table

from keras_optim._routing.route import Record
from keras_optim._state.parameter import Parameter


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
