"""The shared step in NumPy float64."""

import numpy as np

from tests.references import rules
from tests.references.auto_muon import auto_muon


def train(
    rule,
    weights,
    series,
    learning_rate,
    weight_decay=0.0,
    weight_decay_mode="decoupled",
    gradient_scale=1.0,
    clipvalue=None,
    clipnorm=None,
    global_clipnorm=None,
    gradient_accumulation_steps=None,
    **options,
):
    """Returns how far each weight has moved."""
    start = [np.array(w, "float64") for w in weights]
    norms, matrices = [], sum(w.ndim == 2 for w in start)
    shared = {"earlier_norms": norms, "matrices": matrices}
    weights, states = list(start), [dict(shared) for _ in start]
    spares_vectors = rule in (
        rules.muon,
        rules.soap,
        rules.soap_muon,
        auto_muon,
    )
    decays = [weight_decay * (w.ndim > 1 or not spares_vectors) for w in start]
    count, mode = gradient_accumulation_steps or 1, weight_decay_mode

    def decayed(grads):
        return [g + d * w for g, d, w in zip(grads, decays, weights)]

    for end in range(count, len(series) + 1, count):
        batches = zip(*series[end - count : end])
        grads = [
            gradient_scale * np.mean(g, axis=0, dtype="float64")
            for g in batches
        ]
        raw_norm = np.sqrt(sum(np.sum(g**2) for g in grads))
        if mode == "decay_then_clip":
            grads = decayed(grads)
        if clipvalue:
            grads = [np.clip(g, -clipvalue, clipvalue) for g in grads]
        if clipnorm:
            grads = [
                g * clipnorm / max(np.linalg.norm(g), clipnorm) for g in grads
            ]
        if global_clipnorm:
            norm = np.sqrt(sum(np.sum(g**2) for g in grads))
            grads = [g * min(1, global_clipnorm / norm) for g in grads]
        if mode == "clip_then_decay":
            grads = decayed(grads)
        for i, (w, g) in enumerate(zip(weights, grads)):
            shrink = (
                learning_rate * decays[i] * (mode in ("decoupled", "cautious"))
            )
            states[i] |= {"weight": w, "decay": shrink}
            step = rule(np.asarray(g), states[i], learning_rate, **options)
            if step is None:
                continue
            if rule is rules.soap and w.ndim > 1:
                step = step * (1 - shrink)
            weights[i] = (
                w - step - shrink * w * (mode != "cautious" or step * w >= 0)
            )
        norms.append(raw_norm)
    return [w - w0 for w, w0 in zip(weights, start)]
