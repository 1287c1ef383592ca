"""AutoMuon in float64. It keeps the iterate z and its average x themselves."""

import numpy as np

from tests.references import rules
from tests.references.strips import in_strips


def auto_muon(
    g,
    state,
    rate,
    total_steps=None,
    strip_width=None,
    decay_scale=1.0,
    decays=True,
    pretrained=False,
    role=None,
    per_example=False,
):
    t, y = state.get("t", 0) + 1, state["weight"]
    state["t"], role = t, role or ("hidden" if g.ndim == 2 else "vector")
    size = state.setdefault("size", _step_size(y, role, pretrained))
    if total_steps and role == "hidden" and not (pretrained or per_example):
        size = size * max(12 / state["matrices"], 1) ** 0.2
    if role == "hidden":
        beta = 0.85 if total_steps else 1 - 4 / np.sqrt(np.clip(t, 180, 500))
        state["m"] = beta * state.get("m", 0.0) + g
        nesterov = beta * state["m"] + g
        direction = in_strips(nesterov, strip_width) * max(g.shape) ** 0.5
        if per_example:
            direction = _with_even_inputs(direction, state["m"])
    else:
        direction = rules.adam(g, state, 1, 0.7, 0.98, 1e-10)
        if total_steps:
            rms = np.sqrt(state["v"] / (1 - 0.98**t)) + 1e-10
            agreement = np.sign(direction) * np.clip(g / rms, -1, 1)
            direction = direction * (1 + 0.9 * agreement)
    if total_steps:
        peak = max(0.05 * total_steps, 1)
        ramp = np.interp(t, [0, peak, total_steps + 1], [0, 1, 0])
        ramp = 0.02 if t > total_steps else ramp
    else:
        ramp = min(t / 15, 1)
    span = max(total_steps or t, 700)
    is_decayed = decays and role != "vector" and not pretrained
    decay = state["decay"] + is_decayed * 1000 * rate * decay_scale * 2 / span
    factor = ramp * 1000 * rate * np.sqrt(700 / span)
    factor *= 1 if total_steps else brake(state["earlier_norms"])
    grown = 0
    if role == "head" and not pretrained:
        is_steep = np.sqrt(state["v"]) >= 10
        grown = min(factor, 1) * 0.4 * (abs(y) - 125 * size * ~is_steep)
    size = np.maximum(factor * size, grown)
    old_z = y if total_steps else state.get("z", y)
    z = old_z - size * direction - ramp * decay * old_z
    if total_steps:
        return rules.decayed(state) - z
    old_x, share = state.get("x", y), 0.35 * min(1, 30 / t) ** 0.3

    def averaged(z):
        x = old_x + 2 / (t + 1) * (z - old_x)
        return x, share * z + (1 - share) * x

    # The model would drift so far even if z stood still. What the limit cuts
    # off moves all three points alike.
    drift = averaged(old_z)[1] - y
    cut_off = drift - np.clip(drift, -size, size)
    x, new_y = averaged(z)
    state["z"], state["x"] = z - cut_off, x - cut_off
    return rules.decayed(state) - (new_y - cut_off)


def brake(norms):
    """The factor on the steps, after updates with these gradient norms."""
    norms = [x for x in norms if x > 0]
    recent, log_usual = norms[0] if norms else 1.0, 0.0
    for k, norm in enumerate(norms, 1):
        recent += (min(norm, 10 * recent) - recent) / min(k, 10)
        log_usual += (np.log(recent) - log_usual) / min(k, 1000)
    return np.clip((recent / np.exp(log_usual) / 0.6) ** 3, 0.05, 1)


def _with_even_inputs(direction, momentum):
    if not momentum.any():
        return direction
    sizes = np.mean(momentum**2, axis=1, keepdims=True) / np.mean(momentum**2)
    scaled = direction / (sizes + 0.03) ** 0.25
    return scaled * np.linalg.norm(direction) / np.linalg.norm(scaled)


def _step_size(weight, role, pretrained):
    if role == "vector":
        return 0.001 if pretrained else 0.02
    if pretrained:
        return 0.005 * np.sqrt(np.mean(weight**2))
    unit = 1 / np.sqrt(max(len(weight), 32))
    return {"hidden": 0.057 * unit, "head": 0.12 * unit, "table": 0.018}[role]
