"""The race without tuning: `python -m benchmarks.quality.untuned_report`.

Finished runs are kept, so an interrupted benchmark goes on where it stopped.
"""

import argparse
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks import harness
from benchmarks.quality import gan
from benchmarks.quality import little_data
from benchmarks.quality.suite import SET_ASIDE
from benchmarks.quality.suite import SUITE
from benchmarks.quality.suite import Entry
from benchmarks.quality.untuned import AUTO
from benchmarks.quality.untuned import HALF
from benchmarks.quality.untuned import RIVALS
from benchmarks.quality.untuned import TUNED
from benchmarks.quality.untuned import UNTUNED
from benchmarks.quality.untuned import Race

_COLOURS = {TUNED: "gray", AUTO: "tab:blue", HALF: "tab:orange"}
_LEVEL = 1.0
_SIDE_TABLES = {"little_data": little_data.table, "gan": gan.table}


class Result(NamedTuple):
    """By contender: the mean curve over seeds, and a step's milliseconds."""

    entry: Entry
    curves: dict[str, np.ndarray]
    times: dict[str, float]

    def excess(self, name: str) -> np.ndarray:
        """The contender's curve, in percent above AdamW's last loss."""
        return 100 * (self.curves[name] / self.curves[TUNED][-1] - 1)

    @property
    def time_of_half(self) -> float:
        """The time of AutoMuon's short run, over that of AdamW's whole run."""
        return self.times[HALF] / self.times[TUNED] / 2


def measure(task: str, folder: pathlib.Path) -> Result:
    race = Race(task, folder)
    names = [x for x in UNTUNED if task in SET_ASIDE or x not in RIVALS]
    curves = {x: np.mean(race.curves(x), axis=0) for x in (TUNED, *names)}
    result = Result(race.entry, curves, race.step_times())
    jax.clear_caches()
    return result


def table(results: Sequence[Result]) -> str:
    names = [x for x in UNTUNED if x in results[0].curves]
    excess = np.array([[x.excess(k)[-1] for k in names] for x in results])
    times = [x.time_of_half for x in results]
    rows = [
        [x.entry.title, f"{x.entry.steps:,}", float(x.curves[TUNED][-1])]
        + [*map(_percent, own), f"{x.time_of_half:.2f}"]
        for x, own in zip(results, excess)
    ]
    rows.append(["**Level or ahead**", "", "", *(excess <= _LEVEL).sum(0), ""])
    for title, summary in (("Median", np.median), ("Worst", np.max)):
        cells = [*map(_percent, summary(excess, 0)), f"{summary(times):.2f}"]
        rows.append([f"**{title}**", "", "", *cells])
    header = ["Task", "Steps", "AdamW's loss", *names, "Time of half the steps"]
    return harness.table(header, rows)


def plot(parts: dict[str, Sequence[Result]], path: pathlib.Path) -> None:
    """The median task, and a band that holds the middle half of the tasks."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    (panels,) = figure.subplots(1, len(parts), sharey=True, squeeze=False)
    for axes, (title, results) in zip(panels, parts.items()):
        for name, colour in _COLOURS.items():
            curves = [x.excess(name) for x in results]
            low, middle, high = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
            shares = np.linspace(0, 1, len(middle) + 1)[1:]
            shares /= 2 if name == HALF else 1
            axes.plot(shares, middle, color=colour, label=name)
            axes.fill_between(shares, low, high, color=colour, alpha=0.2, lw=0)
        axes.axhline(0, color="black", linewidth=0.5)
        axes.set(title=title, xlabel="Share of AdamW's steps", ylim=(-15, 40))
    panels[0].set_ylabel("Loss above AdamW's last, in %")
    panels[0].legend(fontsize="small")
    figure.savefig(path, dpi=100)


def _percent(x: float) -> str:
    return f"{x:+.{1 if abs(x) < 99.95 else 0}f}".replace("-", "−")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*SUITE, *_SIDE_TABLES]
    parser.add_argument("--tasks", nargs="+", choices=choices, default=choices)
    parser.add_argument(
        "--output", type=pathlib.Path, default=harness.OUTPUT / "untuned"
    )
    args = parser.parse_args()
    parts, tables = {}, []
    for task in args.tasks:
        if task in _SIDE_TABLES:
            tables.append(_SIDE_TABLES[task](args.output / task))
        else:
            title = "Set aside" if task in SET_ASIDE else "Used for tuning"
            parts.setdefault(title, []).append(measure(task, args.output))
    races = [f"{title}\n\n{table(x)}" for title, x in parts.items()]
    print(harness.machine(), *races, *tables, sep="\n\n")
    if parts:
        plot(parts, args.output / "untuned.png")


if __name__ == "__main__":
    main()
