"""The search that every contender gets: four numbers, by Optuna's TPE."""

import math

import optuna

from benchmarks.quality.contenders import Setting
from benchmarks.quality.runs import Runs

# Each is searched on a log scale. The betas are given by their distance from 1.
_RANGES = {
    "momentum": (0.04, 0.6),
    "beta_2": (0.002, 0.2),
    "decay": (0.003, 1.0),
}
_FIRST = {"momentum": 0.2, "beta_2": 0.05, "decay": 0.1}
_WORST = 100.0


def tuned(runs: Runs, steps: int, trials: int, reach: float = 4) -> Setting:
    """The best setting, with a rate within a factor of `reach` of the task's.

    The sampler is seeded, so kept runs are met again.
    """
    ranges = {"rate": (1 / reach, reach)} | _RANGES
    centre = runs.task.rate * runs.contender.boldness

    def setting(trial: optuna.trial.BaseTrial) -> Setting:
        rate, momentum, beta_2, decay = (
            trial.suggest_float(name, *ends, log=True)
            for name, ends in ranges.items()
        )
        return Setting(
            _rounded(centre * rate),
            round(1 - momentum, 2),
            round(1 - _rounded(beta_2), 4),
            _rounded(decay),
        )

    def loss(trial: optuna.Trial) -> float:
        final = runs.losses(setting(trial), steps, seed=0)[-1]
        return final if math.isfinite(final) else _WORST

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=0)
    study = optuna.create_study(sampler=sampler)
    for rate in (1, reach**-0.5, reach**0.5):
        study.enqueue_trial({"rate": rate} | _FIRST)
    study.optimize(loss, trials)
    return setting(study.best_trial)


def _rounded(x: float) -> float:
    return float(f"{x:.2g}")
