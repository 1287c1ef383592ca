"""The tables and the plots of a race."""

import pathlib
from collections.abc import Mapping
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks import harness
from benchmarks.quality.contenders import Setting

CHASE = "Runs that end at tuned AdamW's loss"
_COLOURS = {
    "AdamW": "gray",
    "Muon": "tab:blue",
    "SOAPMuon": "tab:red",
    "SOAPMuon, sides to 64": "tab:orange",
    "SOAPMuon, sides to 256": "tab:orange",
}


class Result(NamedTuple):
    name: str
    setting: Setting
    steps: int
    curves: list[list[float]]
    step_ms: float


def table(results: Sequence[Result]) -> str:
    """The time is that of the whole run, over the first contender's."""
    first, rows = results[0], []
    for name, setting, steps, curves, step_ms in results:
        finals = np.array(curves)[:, -1]
        loss = f"{finals.mean():.3f} ± {finals.std(ddof=1):.3f}"
        time = f"{steps * step_ms / (first.steps * first.step_ms):.2f}"
        rows.append(
            [name, ", ".join(f"{x:g}" for x in setting), steps, loss, time]
        )
    return harness.table(
        ["Optimizer", "Setting", "Steps", "Loss", "Time"], rows
    )


def plot(
    by_title: Mapping[str, Sequence[Result]], folder: pathlib.Path
) -> None:
    """`chase.png`, and `tasks.png` with a column for each task."""
    tasks = {title: x for title, x in by_title.items() if title != CHASE}
    figure = Figure(figsize=(3.3 * len(tasks), 5.5), layout="constrained")
    columns = figure.subplots(2, len(tasks), squeeze=False).T
    for pair, (title, results) in zip(columns, tasks.items()):
        _draw(pair, results)
        pair[0].set_title(title, fontsize="medium")
    figure.savefig(folder / "tasks.png", dpi=90)
    if CHASE in by_title:
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        _draw(figure.subplots(1, 2), by_title[CHASE])
        figure.suptitle(CHASE)
        figure.savefig(folder / "chase.png", dpi=100)


def _draw(pair: np.ndarray, results: Sequence[Result]) -> None:
    """By step and by time. The band goes from the best seed to the worst."""
    for result in (x for x in results if x.name in _COLOURS):
        curves, colour = np.array(result.curves)[:, 1:], _COLOURS[result.name]
        steps = np.linspace(0, result.steps, curves.shape[1] + 2)[2:]
        for axes, x in zip(pair, (steps, steps * result.step_ms / 1e3)):
            axes.plot(x, curves.mean(0), color=colour, label=result.name)
            axes.fill_between(
                x, curves.min(0), curves.max(0), color=colour, alpha=0.2, lw=0
            )
    for axes, label in zip(pair, ("Step", "Seconds")):
        axes.set(xlabel=label, ylabel="Validation loss")
    pair[0].legend(fontsize="small")
