"""Which cases of a parametrized test run on JAX and on TensorFlow.

There each case traces and compiles a step of its own. So torch runs every
combination of a test's parameters, and these two run enough combinations to
have every value of every parameter, each backend other ones.

The mark `all_cases` exempts a test, and `ALL_RULES=1` all of them. With the
mark `backend_neutral`, these two also take only every third of the values.
"""

import collections
import os

from tests.helpers import BACKEND

TAKES_ALL = BACKEND == "torch" or bool(os.environ.get("ALL_RULES"))


def left_out(items, shift):
    """Those of pytest's items that the backend with this `shift` leaves out."""
    tests = collections.defaultdict(list)
    for item in filter(_is_optional, items):
        tests[item.parent, item.originalname].append(item)
    return [
        item
        for cases in tests.values()
        for item, is_taken in zip(cases, _taken(cases, shift))
        if not is_taken
    ]


def cover(rows, shift, every=1):
    """Whether to take each row of a product, to have each value of each axis.

    Every value of the longest axis is taken once, and the others go round.
    """
    axes = [list(dict.fromkeys(column)) for column in zip(*rows)]
    longest = max(range(len(axes)), key=lambda a: len(axes[a]))
    every, taken = min(every, len(axes[longest])), []
    for row in rows:
        places = [axis.index(value) for axis, value in zip(axes, row)]
        turn = places[longest] + shift
        taken.append(
            turn % every == 0
            and all(
                a == longest or place == turn // every % len(axes[a])
                for a, place in enumerate(places)
            )
        )
    return taken


def _is_optional(item):
    backends = item.get_closest_marker("backend")
    return (
        hasattr(item, "callspec")
        and (backends is None or "torch" in backends.args)
        and not item.get_closest_marker("all_cases")
    )


def _taken(cases, shift):
    first = cases[0]
    axes = [
        names.replace(" ", "").split(",") if isinstance(names, str) else names
        for names in (x.args[0] for x in first.iter_markers("parametrize"))
    ]
    marked = {name for names in axes for name in names}
    axes += [[name] for name in first.callspec.params if name not in marked]
    rows = [
        [tuple(id(case.callspec.params[x]) for x in names) for names in axes]
        for case in cases
    ]
    is_neutral = first.get_closest_marker("backend_neutral")
    return cover(rows, shift, every=3 if is_neutral else 1)
