"""What `optimizer.diagnose()` returns."""

import dataclasses
import io
import math
from typing import Any

import numpy as np
import rich.console
import rich.table
import rich.text

from keras_optim._backends import BACKEND
from keras_optim._state.plan import Plan


@dataclasses.dataclass(frozen=True)
class Finding:
    """The state of one weight."""

    path: str
    rule: str
    gradient_norm: float
    weight_norm: float
    nonfinite_steps: int


class Diagnosis(list[Finding]):
    """A finding for each weight. It prints as a table with the worst first.

    A bad gradient spreads towards the input, so among equals, the weight
    nearest the output comes first.
    """

    def __repr__(self) -> str:
        def badness(x: Finding) -> tuple[float, ...]:
            is_bad = not math.isfinite(x.gradient_norm + x.weight_norm)
            is_sound = not (is_bad or x.nonfinite_steps)
            return (
                -x.nonfinite_steps,
                -is_bad,
                -x.gradient_norm if is_sound else 0,
            )

        table = rich.table.Table(
            "Variable",
            "Rule",
            "Gradient norm",
            "Weight norm",
            "Steps not finite",
        )
        table.columns[0].overflow = "fold"
        for x in sorted(reversed(self), key=badness):
            norms = (f"{norm:.4g}" for norm in (x.gradient_norm, x.weight_norm))
            cells = (x.path, x.rule, *norms, str(x.nonfinite_steps))
            table.add_row(*map(rich.text.Text, cells))
        text = io.StringIO()
        rich.console.Console(
            file=text, width=200, color_system=None, force_jupyter=False
        ).print(table)
        return text.getvalue().rstrip()

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        # Without this method, a notebook would print it as a plain list.
        printer.text(repr(self))


def of(plan: Plan) -> Diagnosis:
    norms, counts = plan.statistics.norms(), plan.statistics.counts()
    return Diagnosis(
        Finding(
            p.route.path,
            p.route.rule,
            float(norms[p.index]),
            norm_of(BACKEND.to_host(p.weight)),
            int(counts[p.index]),
        )
        for p in plan.parameters
    )


def norm_of(values: np.ndarray) -> float:
    return float(np.linalg.norm(values.astype("float64").ravel()))
