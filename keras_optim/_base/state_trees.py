"""Loads state trees, such as Orbax's, in which Keras assigns what names match.

A tree that was saved under other routing is refused: Muon's momentum would pass
for Adam's, beside a second moment of zero. A tree of Keras's own class is
converted, as some of its state has other names or another meaning.
"""

import contextlib
from collections.abc import Callable
from collections.abc import Container
from typing import Any

from keras_optim._compat import hooks
from keras_optim._compat import internals
from keras_optim._contracts.rule import RULES
from keras_optim._saving import restoring
from keras_optim._state.plan import Plan


def install(base: Any) -> None:
    """Hooks the loading of trees, for optimizers of the class `base`."""

    def set_state_tree(
        model: Any, tree: dict[str, Any], assign: Callable[[], None]
    ) -> None:
        wrapped = internals.unwrapped(getattr(model, "optimizer", None))
        built = [x for x in wrapped if isinstance(x, base) and x.built]
        for handle in (optimizer._handle() for optimizer in built):
            _check(handle.rule_name, handle.plan, tree)
            if handle.counters.skipped_steps.path in tree:
                restoring.check_codes(handle.plan, lambda v: tree.get(v.path))
        with contextlib.ExitStack() as stack:
            for lifecycle in (x._handle().lifecycle for x in built):
                stack.enter_context(lifecycle.loading())
                stack.enter_context(lifecycle.saver.loading_tree(tree))
            assign()

    hooks.patch_state_trees(set_state_tree)


def _check(rule: str, plan: Plan, paths: Container[str]) -> None:
    """Raises if the tree with these `paths` holds state of other rules."""
    if RULES[rule].scope != "matrix":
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
