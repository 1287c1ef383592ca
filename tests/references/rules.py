"""The rules in NumPy float64, written from the papers' formulas.

Each is `rule(gradient, state, rate, **options) -> step`, and changes `state`.
It finds the weight there, and the share of it that decoupled decay takes.
"""

import numpy as np

CLASSIC = [(3.4445, -4.775, 2.0315)] * 5


def average(state, key, value, beta):
    state[key] = beta * state.get(key, 0.0) + (1 - beta) * value
    return state[key]


def sgd(g, state, rate, momentum=0.0, nesterov=False):
    u = state["u"] = momentum * state.get("u", 0.0) + rate * g
    return momentum * u + rate * g if nesterov else u


def adagrad(g, state, rate, initial_accumulator_value=0.1, epsilon=1e-7):
    state["h"] = state.get("h", initial_accumulator_value) + g**2
    return rate * g / np.sqrt(state["h"] + epsilon)


def adadelta(g, state, rate, rho=0.95, epsilon=1e-7):
    a = average(state, "a", g**2, rho)
    d = g * np.sqrt((state.get("b", 0.0) + epsilon) / (a + epsilon))
    average(state, "b", d**2, rho)
    return rate * d


def rmsprop(
    g, state, rate, rho=0.9, momentum=0.0, epsilon=1e-7, centered=False
):
    n = (
        average(state, "n", g**2, rho)
        - centered * average(state, "c", g, rho) ** 2
    )
    return sgd(g / np.sqrt(n + epsilon), state, rate, momentum)


def adam(
    g,
    state,
    rate,
    beta_1=0.9,
    beta_2=0.999,
    epsilon=1e-7,
    amsgrad=False,
    epsilon_mode="hat",
):
    m, v = average(state, "m", g, beta_1), average(state, "v", g**2, beta_2)
    if amsgrad:
        v = state["top"] = np.maximum(state.get("top", 0.0), v)
    c1, c2 = average(state, "c1", 1, beta_1), average(state, "c2", 1, beta_2)
    if epsilon_mode == "hat":
        epsilon /= np.sqrt(c2)
    return rate * (m / c1) / (np.sqrt(v / c2) + epsilon)


def lion(g, state, rate, beta_1=0.9, beta_2=0.99):
    blend = beta_1 * state.get("m", 0.0) + (1 - beta_1) * g
    average(state, "m", g, beta_2)
    return rate * np.sign(blend)


def decayed(state):
    return state["weight"] * (1 - state.get("decay", 0.0))


def lamb(g, state, rate, **options):
    u = adam(g, state, 1, epsilon_mode="paper", **options)
    sizes = np.linalg.norm(decayed(state)), np.linalg.norm(u)
    return rate * u * (sizes[0] / sizes[1] if all(sizes) else 1)


def adamax(g, state, rate, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
    m = average(state, "m", g, beta_1) / average(state, "c", 1, beta_1)
    state["u"] = np.maximum(beta_2 * state.get("u", 0.0), np.abs(g))
    return rate * m / (state["u"] + epsilon)


def nadam(g, state, rate, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
    t = state["t"] = state.get("t", 0) + 1
    mu = beta_1 * (1 - 0.5 * 0.96 ** np.arange(1, t + 2))
    m, v = average(state, "m", g, beta_1), average(state, "v", g**2, beta_2)
    m = mu[t] * m / (1 - mu.prod()) + (1 - mu[t - 1]) * g / (1 - mu[:t].prod())
    return rate * m / (np.sqrt(v / (1 - beta_2**t)) + epsilon)


def adafactor(
    g,
    state,
    rate,
    beta_2_decay=-0.8,
    epsilon_1=1e-30,
    epsilon_2=1e-3,
    clip_threshold=1.0,
    relative_step=True,
):
    def rms(x):
        return np.sqrt(np.mean(x**2))

    t = state["t"] = state.get("t", 0) + 1
    v = average(state, "v", g**2 + epsilon_1, 1 - t**beta_2_decay)
    if g.ndim > 1:
        rows, columns, total = (
            v.sum(x, keepdims=True) for x in (-1, -2, (-1, -2))
        )
        v = rows * columns / total
    u = g / np.sqrt(v)
    u = u / max(1, rms(u) / clip_threshold)
    return min(rate, t**-0.5) * max(epsilon_2, rms(decayed(state))) * u


def ftrl(
    g,
    state,
    rate,
    learning_rate_power=-0.5,
    initial_accumulator_value=0.1,
    l1_regularization_strength=0.0,
    l2_regularization_strength=0.0,
    l2_shrinkage_regularization_strength=0.0,
    beta=0.0,
):
    w, old = decayed(state), state.get("n", initial_accumulator_value)
    state["n"] = old + g**2
    before, after = (n**-learning_rate_power for n in (old, state["n"]))
    g = g + 2 * l2_shrinkage_regularization_strength * w
    z = state["z"] = state.get("z", 0.0) + g - (after - before) / rate * w
    l1, l2 = l1_regularization_strength, l2_regularization_strength
    new = (np.sign(z) * l1 - z) / ((beta + after) / rate + 2 * l2)
    return w - np.where(np.abs(z) > l1, new, 0)


def schedule_free(
    g, state, rate, beta_1=0.9, beta_2=0.999, epsilon=1e-8, warmup_steps=0
):
    """Keeps the average x itself."""
    t = state["t"] = state.get("t", 0) + 1
    y, warmup = state["weight"], min(1, t / max(warmup_steps, 1))
    v = average(state, "v", g**2, beta_2) / (1 - beta_2**t)
    move = rate * g / (np.sqrt(v) + epsilon) + state.get("decay", 0.0) * y
    z = state["z"] = state.get("z", y) - warmup * move
    state["sum"] = state.get("sum", 0.0) + warmup**2
    x = average(state, "x", z, 1 - warmup**2 / state["sum"])
    return decayed(state) - (beta_1 * x + (1 - beta_1) * z)


def rowwise_adagrad(
    g, state, rate, epsilon=1e-8, initial_accumulator_value=0.0
):
    squares = np.mean(g**2, axis=tuple(range(1, g.ndim)), keepdims=True)
    state["h"] = state.get("h", initial_accumulator_value) + squares
    return rate * g / (np.sqrt(state["h"]) + epsilon)


def orthogonalize(x, table=CLASSIC):
    """The iteration's effect on the singular values, with no iteration."""
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    s = s / max(np.linalg.norm(s), 1e-300)
    for a, b, c in table:
        s = a * s + b * s**3 + c * s**5
    return (u * s) @ vt


def muon(
    g,
    state,
    rate,
    momentum=0.95,
    nesterov=True,
    scale="match_rms",
    normuon=False,
    table=CLASSIC,
    precondition=lambda x: x,
    **_,
):
    if g.ndim < 2:
        return adam(g, state, rate)
    m = average(state, "m", g, momentum)
    direction = momentum * m + (1 - momentum) * g if nesterov else m
    o = orthogonalize(precondition(direction), table)
    if normuon:
        even = o / (
            np.sqrt(average(state, "v", np.mean(o**2, 0), 0.95)) + 1e-10
        )
        o = even * np.linalg.norm(o) / (np.linalg.norm(even) + 1e-10)
    n, k = g.shape
    square = {
        "match_rms": 0.04 * max(n, k),
        "original": max(1, k / n),
        "spectral": k / n,
    }
    return rate * np.sqrt(square[scale]) * o


def soap(
    g,
    state,
    rate,
    precondition_frequency=10,
    max_precondition_dim=10000,
    epsilon=1e-8,
):
    """Keeps the momentum unrotated, and takes eigenvectors in rising order."""
    beta = 0.95
    if g.ndim < 2:
        return adam(g, state, rate, beta, beta, epsilon)
    sides = [i for i in (0, 1) if g.shape[i] <= max_precondition_dim]
    outer = [g @ g.T, g.T @ g]
    if "q" not in state:
        state["t"], state["q"] = 0, [np.eye(n) for n in g.shape]
        for i in sides:
            state["q"][i] = -np.linalg.eigh(average(state, i, outer[i], beta))[
                1
            ]
        return None
    t = state["t"] = state["t"] + 1
    left, right = state["q"]
    m = left.T @ average(state, "m", g, beta) @ right
    v = average(state, "v", (left.T @ g @ right) ** 2, beta)
    step = left @ (m / (np.sqrt(v) + epsilon)) @ right.T
    for i in sides:
        factor, q = average(state, i, outer[i], beta), state["q"][i]
        if t % precondition_frequency == 0:
            order = np.argsort(-np.diag(q.T @ factor @ q))
            state["v"] = np.take(state["v"], order, axis=i)
            state["q"][i] = np.linalg.qr(factor @ q[:, order])[0]
    return rate * np.sqrt(1 - beta**t) / (1 - beta**t) * step


def soap_muon(
    g,
    state,
    rate,
    precondition_beta=0.9,
    precondition_frequency=1,
    max_precondition_dim=10000,
    **options,
):
    if g.ndim < 2:
        return adam(g, state, rate)
    beta, t = precondition_beta, state.get("t", 0)
    q = state.setdefault("q", [np.eye(n) for n in g.shape])

    def evened(u):
        x = q[0].T @ u @ q[1]
        return q[0] @ (x / np.sqrt(average(state, "x", x**2, beta))) @ q[1].T

    step = muon(
        g, state, rate, precondition=evened if t else np.copy, **options
    )
    for i, outer in enumerate([g @ g.T, g.T @ g]):
        if len(outer) > max_precondition_dim:
            continue
        factor = average(state, i, outer, beta)
        if t == 0:
            q[i] = np.linalg.eigh(factor)[1]
        elif t % precondition_frequency == 0:
            order = np.argsort(-np.diag(q[i].T @ factor @ q[i]))
            state["x"] = np.take(state["x"], order, axis=i)
            q[i] = np.linalg.qr(factor @ q[i][:, order])[0]
    state["t"] = t + 1
    return step
