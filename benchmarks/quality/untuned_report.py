"""The race without tuning: `python -m benchmarks.quality.untuned_report`."""

import argparse
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks import harness
from benchmarks.quality.suite import SUITE
from benchmarks.quality.suite import Entry
from benchmarks.quality.untuned import AUTO
from benchmarks.quality.untuned import AUTO_WITH_LENGTH
from benchmarks.quality.untuned import TUNED
from benchmarks.quality.untuned import UNTUNED
from benchmarks.quality.untuned import Race

_COLOURS = {TUNED: "gray", AUTO: "tab:blue", AUTO_WITH_LENGTH: "tab:orange"}
_LEVEL = 1.0


class Result(NamedTuple):
    """By contender: the mean curve over seeds, and a step's milliseconds."""

    entry: Entry
    curves: dict[str, np.ndarray]
    times: dict[str, float]

    def excess(
        self, name: str, share: float = 1, by_time: bool = False
    ) -> float:
        """Percent above AdamW's last loss, after that share of AdamW's run."""
        if by_time:
            share *= self.times[TUNED] / self.times[name]
        curve = self.curves[name]
        points = np.arange(1, len(curve) + 1) / len(curve)
        loss = np.interp(share, points, curve, left=np.inf)
        return float(100 * (loss / self.curves[TUNED][-1] - 1))


def measure(task: str, folder: pathlib.Path) -> Result:
    race = Race(task, folder)
    curves = {x: np.mean(race.curves(x), axis=0) for x in (TUNED, *UNTUNED)}
    result = Result(race.entry, curves, race.step_times())
    jax.clear_caches()
    return result


def table(results: Sequence[Result]) -> str:
    def row(x: Result) -> list[object]:
        return [
            x.entry.title,
            f"{x.entry.steps:,}",
            float(x.curves[TUNED][-1]),
            *(_percent(x.excess(name)) for name in UNTUNED),
            f"{x.times[AUTO] / x.times[TUNED]:.1f}",
            _percent(x.excess(AUTO, by_time=True)),
        ]

    rows: list[list[object]] = []
    for title, is_aside in (("Used for tuning", False), ("Set aside", True)):
        if part := [x for x in results if x.entry.is_set_aside == is_aside]:
            rows += [[f"**{title}**"], *map(row, part)]
    columns = [[x.excess(name) for x in results] for name in UNTUNED]
    timed = [x.excess(AUTO, by_time=True) for x in results]
    for title, summary in {
        "Level or ahead": lambda x: str(sum(y <= _LEVEL for y in x)),
        "Median": lambda x: _percent(np.median(x)),
        "Worst": lambda x: _percent(max(x)),
    }.items():
        cells = [*map(summary, columns), "", summary(timed)]
        rows.append([f"**{title}**", "", "", *cells])
    header = ["Task", "Steps", TUNED, *UNTUNED, "Time", "At equal time"]
    return harness.table(header, rows)


def plot(results: Sequence[Result], path: pathlib.Path) -> None:
    """The median task, and a band that holds the middle half of the tasks."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    pair = figure.subplots(1, 2, sharey=True)
    for axes, by_time, label in zip(pair, (False, True), ("steps", "time")):
        shares = (
            np.linspace(0.4, 1.6, 25) if by_time else np.linspace(0.2, 1, 5)
        )
        for name, colour in _COLOURS.items():
            values = [
                [x.excess(name, share, by_time) for x in results]
                for share in shares
            ]
            low, middle, high = np.quantile(
                values, [0.25, 0.5, 0.75], axis=1, method="nearest"
            )
            axes.plot(shares, middle, color=colour, label=name)
            axes.fill_between(shares, low, high, color=colour, alpha=0.2, lw=0)
        axes.axhline(0, color="black", linewidth=0.5)
        axes.set(xlabel=f"Share of tuned AdamW's {label}", ylim=(-15, 40))
    pair[0].set_ylabel("Loss above AdamW's last, in %")
    pair[0].legend(fontsize="small")
    figure.savefig(path, dpi=100)


def _percent(x: float) -> str:
    return f"{x:+.{1 if abs(x) < 99.95 else 0}f}".replace("-", "−")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=SUITE, default=[*SUITE])
    parser.add_argument(
        "--output", type=pathlib.Path, default=harness.OUTPUT / "untuned"
    )
    args = parser.parse_args()
    results = [measure(task, args.output) for task in args.tasks]
    print(harness.machine(), table(results), sep="\n\n")
    plot(results, args.output / "untuned.png")


if __name__ == "__main__":
    main()
