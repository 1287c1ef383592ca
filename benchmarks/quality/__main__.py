"""Training quality: `python -m benchmarks.quality`.

Finished runs are kept, so an interrupted benchmark goes on where it stopped.
"""

import argparse
import pathlib

import keras

from benchmarks import harness
from benchmarks.quality import report
from benchmarks.quality.races import FULL_STEPS
from benchmarks.quality.races import RACES
from benchmarks.quality.races import Entry
from benchmarks.quality.races import step_times

_CHASERS = ("Muon", "SOAPMuon, sides to 64", "SOAPMuon")


def race(name: str, folder: pathlib.Path) -> dict[str, list[report.Result]]:
    """By title: all at the same steps, and the chase of a long AdamW run."""
    entries = {x: Entry(name, x, folder) for x in RACES[name].contenders}
    times = step_times(list(entries.values()))

    def result(entry: Entry, steps: int) -> report.Result:
        curves = entry.curves_of(steps).tolist()
        return report.Result(
            entry.name, entry.setting, steps, curves, times[entry.name]
        )

    results = {
        RACES[name].title: [result(x, x.steps) for x in entries.values()]
    }
    if name == "transformer":
        leader = Entry(name, "AdamW", folder, is_full=True)
        loss = leader.curves[:, -1].mean()
        results[report.CHASE] = [result(leader, FULL_STEPS)] + [
            result(entries[x], entries[x].steps_to(loss)) for x in _CHASERS
        ]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tasks", nargs="+", choices=RACES, default=list(RACES)
    )
    parser.add_argument("--output", type=pathlib.Path, default=harness.OUTPUT)
    args = parser.parse_args()
    folder = args.output / f"quality_{keras.backend.backend()}"
    by_title = {
        k: x for task in args.tasks for k, x in race(task, folder).items()
    }
    print(harness.machine())
    for title, results in by_title.items():
        print(f"\n{title}\n\n{report.table(results)}")
    harness.write_json(folder / "results.json", by_title)
    report.plot(by_title, folder)


if __name__ == "__main__":
    main()
