"""Converts configs, and the optimizer's part of `.keras` and weight files."""

from collections.abc import Callable
from collections.abc import Mapping
from typing import Any

from keras_optim._migrations import auto_muon
from keras_optim._migrations import version

_CHOSEN = ("set by a Group", "axes set by a Group")


def config(saved: Mapping[str, Any], rule: str) -> dict[str, Any]:
    """Today's config for an optimizer with that rule."""
    new = dict(saved)
    # A config without a version is Keras's, or one that a user has written.
    if (number := new.setdefault("format_version", None)) is not None:
        version.check_version(number)
    if number is None or number == version.FORMAT_VERSION:
        return new
    new.pop("had_model", None)
    new["resolved_routing"] = _routing(new.get("resolved_routing"))
    return auto_muon.config(new, rule)


def manifest(
    saved: Mapping[str, Any],
    mode: str,
    sampled: Callable[[str, dict[str, Any]], list[Any]],
) -> dict[str, Any]:
    """Today's manifest.

    Args:
        saved: That of any format.
        mode: The `weight_decay_mode` of the optimizer that loads it.
        sampled: Turns an argument's name, and format 2's record of its
            schedule, into pairs of a step and a value.
    """
    version.check_version(saved["version"])
    if saved["version"] == version.FORMAT_VERSION:
        return dict(saved)
    new = {"run": None, **saved, "routing": _routing(saved["routing"])}
    if (run := new["run"]) is None:
        return new
    rates = {
        name: sampled(name, x) if isinstance(x, dict) else x
        for name, x in run["rates"].items()
    }
    new["run"] = run | {"rates": rates}
    if run["rule"] in auto_muon.RULES:
        new["assigned"] = auto_muon.arguments(new["assigned"], mode)
        new["run"] |= {
            "rate": auto_muon.rate(run["rate"]),
            "rates": dict(_in_adam_s_units(*x, mode) for x in rates.items()),
        }
    return new


def _in_adam_s_units(name: str, record: Any, mode: str) -> tuple[str, Any]:
    if not auto_muon.is_coupled(mode):
        name = name.replace("weight_decay", "decay_scale")
    if not name.endswith("learning_rate") or isinstance(record, str):
        return name, record
    if isinstance(record, list):
        return name, [(step, auto_muon.rate(x)) for step, x in record]
    return name, auto_muon.rate(record)


def _routing(saved: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if not saved:
        return None
    routes = [
        # AutoMuon cut all matrices into strips, and does so now only for these.
        route
        | {"is_per_example": route["rule"] in auto_muon.RULES}
        | {"is_chosen": route["reason"] in _CHOSEN}
        for route in saved["routes"]
    ]
    return {**saved, "routes": routes}
