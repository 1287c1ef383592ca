"""Which cases of a parametrized test run on which backend.

torch runs every combination of a test's parameters. On JAX and TensorFlow each
case traces and compiles a step of its own, so these two share the combinations
out: each combination runs on at least one of them, and each of them sees every
value of every parameter.

Two marks change that. With `all_cases`, both run every combination. With
`backend_neutral`, a case declares that the code it tests is the same on all
backends. torch's run then stands for the others, which take only a sample.

`ALL_RULES=1` runs everything everywhere.
"""

import collections
import os

from tests.helpers import BACKEND

TAKES_ALL = BACKEND == "torch" or bool(os.environ.get("ALL_RULES"))
SHARING = ("jax", "tensorflow")


def left_out(items, backend):
    """Those of pytest's items that `backend`, one of `SHARING`, leaves out."""
    tests = collections.defaultdict(list)
    for item in filter(_is_optional, items):
        is_neutral = bool(item.get_closest_marker("backend_neutral"))
        tests[item.parent, item.originalname, is_neutral].append(item)
    shift, dropped = SHARING.index(backend), []
    for (*_, is_neutral), cases in tests.items():
        rows = _rows(cases)
        taken = cover(rows, shift, 3) if is_neutral else share(rows, shift)
        dropped += [x for x, is_taken in zip(cases, taken) if not is_taken]
    return dropped


def share(rows, shift):
    """Whether to take each row, so that the shifts 0 and 1 leave none out.

    Each takes its cover, and the rows that are in neither go to them in turn.
    """
    covers = [cover(rows, 0), cover(rows, 1)]
    rest = [i for i, taken in enumerate(zip(*covers)) if not any(taken)]
    extra = set(rest[shift::2])
    return [is_taken or i in extra for i, is_taken in enumerate(covers[shift])]


def cover(rows, shift, every=1):
    """Whether to take each row of a product, to have each value of each axis.

    Every value of the longest axis is taken once, and the others go round.
    With `every=3`, only every third value of the longest axis is taken.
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
    """A case that names its backends runs on each of them."""
    return (
        hasattr(item, "callspec")
        and not item.get_closest_marker("backend")
        and not item.get_closest_marker("all_cases")
    )


def _rows(cases):
    """For each case, what identifies its value on each axis of the product."""
    first = cases[0]
    axes = [
        names.replace(" ", "").split(",") if isinstance(names, str) else names
        for names in (x.args[0] for x in first.iter_markers("parametrize"))
    ]
    marked = {name for names in axes for name in names}
    axes += [[name] for name in first.callspec.params if name not in marked]
    return [
        [tuple(id(case.callspec.params[x]) for x in names) for names in axes]
        for case in cases
    ]
