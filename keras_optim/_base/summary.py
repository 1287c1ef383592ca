"""`optimizer.routing`, and the table that `optimizer.summary()` prints."""

import collections
import math
from collections.abc import Iterable

import numpy as np
import rich.console
import rich.filesize
import rich.markup
import rich.table

from keras_optim._arguments.settings import Settings
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._routing.route import Record
from keras_optim._state.formats import CODES
from keras_optim._state.formats import MIN_CODED_SIZE
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._step.scalars import of_groups
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable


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
            _rate_scale(p, settings, values),
            p.route.reason,
        )
        for p in plan.parameters
    ]


def _rate_scale(
    parameter: Parameter, settings: Settings, values: dict[str, float]
) -> float:
    """A weight's learning rate over the optimizer's, or over `_own_rate`."""
    route, recipe = parameter.route, parameter.recipe
    scale = of_groups(
        values,
        route.rate_groups,
        "learning_rate_scale",
        route.learning_rate_scale,
        "float64",
    )
    source = recipe.sources["learning_rate"]
    if source in settings.group_rates and settings.base_rate:
        # The quotient is rounded, as both numbers may have been to float32.
        ratio = settings.group_rates[str(source)] / settings.base_rate
        return scale * float(f"{ratio:.6g}")
    if recipe.rate_scale and source == "learning_rate":
        return scale * values[recipe.rate_scale]
    return scale


def _own_rate(parameter: Parameter, settings: Settings) -> str:
    """Names a group's rate that does not follow the optimizer's."""
    source = parameter.recipe.sources["learning_rate"]
    if not isinstance(source, str):
        return f" × a fixed {source:g}"
    return " × its group's" if source in settings.group_functions else ""


def _shown(parameter: Parameter) -> dict[str, str]:
    """The cell for each of the rule's `shown_slots`, by its heading."""
    cells = {}
    for name in parameter.rule.shown_slots:
        if format_ := parameter.formats.get(name):
            # One rank alone may print, so nothing is fetched from another.
            if not (value := to_numpy(parameter.state[format_.key])).size:
                continue
            heading = name.removeprefix("is_").replace("_", " ").capitalize()
            answer = "yes" if value > 0 else "no"
            cells[heading] = answer if name[:3] == "is_" else f"{value:.2g}"
    return cells


def _bytes(variables: Iterable[Variable]) -> int:
    return sum(
        math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in variables
    )


def _memory(plan: Plan) -> str:
    """The bytes of weights, dense gradients and state, as text."""
    parameters = plan.parameters
    parts = {
        "weights": _bytes(p.weight for p in parameters),
        "gradients": _bytes(p.weight for p in parameters if not p.is_frozen),
        "state": _bytes(v for p in parameters for v in p.state.values()),
    }
    each = sum(parts.values()) / max(sum(p.size for p in parameters), 1)
    cells = (f"[color(34)]{n:,}[/] bytes of {x}" for x, n in parts.items())
    return f"{', '.join(cells)} ({each:.1f} bytes a weight)"


def _leaner_options(plan: Plan) -> str:
    """The arguments that would shrink the state of 16-bit weights."""
    halves = [p for p in plan.parameters if p.rounding]
    options = []
    if any(p.rounding == "remainder" for p in halves):
        options.append('weight_rounding="stochastic"')
    if shrinking := [p for p in halves if _shrinks_in_a_byte(p)]:
        is_muon = any(isinstance(p.rule, OrthogonalRule) for p in shrinking)
        options.append(f'state_dtype="{"softsign8" if is_muon else "sfp8"}"')
    return ", ".join(options)


def _shrinks_in_a_byte(parameter: Parameter) -> bool:
    rule = parameter.rule
    if parameter.size < MIN_CODED_SIZE:
        return False
    return parameter.sums_dtype == "float32" or any(
        format_.slot.kind != "exact" and format_.dtype not in CODES
        for name, format_ in parameter.formats.items()
        if name not in rule.float32_slots
    )


def show(name: str, plan: Plan, settings: Settings, fast_path: str) -> None:
    shown = list(map(_shown, plan.parameters))
    headings = list(dict.fromkeys(x for cells in shown for x in cells))
    weights = rich.table.Table(
        "Variable", "Shape", "Rule", "Matrices", "Rate", *headings, "Reason"
    )
    for column in weights.columns:
        column.overflow = "fold"
    sizes: dict[str, int] = collections.Counter()
    state: dict[str, int] = collections.Counter()
    for parameter, record in zip(plan.parameters, records(plan, settings)):
        matrices = collections.Counter(record.matrices).items()
        weights.add_row(
            rich.markup.escape(record.path),
            str(parameter.shape),
            f"[color(33)]{record.rule}[/]",
            ", ".join(
                f"{n} × {shape}".removeprefix("1 × ") for shape, n in matrices
            ),
            f"{record.learning_rate_scale:g}{_own_rate(parameter, settings)}",
            *(shown[parameter.index].get(x, "") for x in headings),
            rich.markup.escape(record.reason),
        )
        sizes[record.rule] += math.prod(parameter.shape)
        state[record.rule] += _bytes(parameter.state.values())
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
    console.print(f" [bold]Memory:[/] {_memory(plan)}")
    if options := _leaner_options(plan):
        console.print(f" [bold]For less state:[/] {options}", soft_wrap=True)
    console.print(f" [bold]Fast path:[/] {fast_path}")
