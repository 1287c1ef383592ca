"""Loads state trees, such as Orbax's, in which Keras assigns what names match.

A tree that was saved under other routing is refused: Muon's momentum would pass
for Adam's, beside a second moment of zero. A tree of Keras's own class is
converted, as some of its state has other names or another meaning.
"""

from collections.abc import Container
from typing import Any

from keras_optim._compat import internals
from keras_optim._contracts.rule import RULES
from keras_optim._saving import keras_checkpoint
from keras_optim._saving import restoring
from keras_optim._state.plan import Plan


def install(base: Any) -> None:
    """Takes on the trees of models whose optimizer is an instance of `base`."""

    def check(optimizer: Any, tree: dict[str, Any]) -> None:
        if isinstance(optimizer, base):
            handle = optimizer._handle()
            _check(handle.rule_name, handle.plan, tree)
            if (
                plan := handle.plan
            ) and plan.counters.skipped_steps.path in tree:
                restoring.check_codes(plan, lambda v: tree.get(v.path))

    def convert(optimizer: Any, tree: dict[str, Any]) -> None:
        handle = optimizer._handle() if isinstance(optimizer, base) else None
        if handle and (plan := handle.plan):
            if values := keras_checkpoint.listed(tree, plan, handle.rule_name):
                optimizer.set_weights(values)

    internals.patch_state_trees(check, convert)


def _check(rule: str, plan: Plan | None, paths: Container[str]) -> None:
    """`paths` are those of the tree's optimizer variables."""
    if plan is None or RULES[rule].scope != "matrix":
        return
    # Which of these slots a weight has tells its rule.
    telling = {"momentum", "velocity"} | {
        format_.key
        for p in plan.parameters
        for name, format_ in p.formats.items()
        if p.route.rule == rule and name not in p.rule.optional_slots
    }
    misfits = []
    for p in (p for p in plan.parameters if "momentum" in p.state):
        prefix = p.state["momentum"].path.removesuffix("momentum")
        saved = {key for key in telling if prefix + key in paths}
        if saved and saved != telling & p.state.keys():
            misfits.append(f"'{p.route.path}' (now {p.route.rule!r})")
    if misfits:
        raise ValueError(
            "Nothing was loaded: the checkpoint holds the state of another "
            f"rule for {', '.join(misfits)}. To resume, give each its saved "
            "rule with `groups=[Group(path, rule=...)]`. To load the model "
            "alone, load before `compile`."
        )
