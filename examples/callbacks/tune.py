"""Search PPO's settings with Optuna, which stops the trials that fall behind."""

import argparse
from typing import Any

import optuna

import covey

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=20)
parser.add_argument("--steps", type=int, default=60_000)
arguments = parser.parse_args()


def objective(trial: optuna.Trial) -> float:
    algorithm = covey.PPO(
        learning_rate=trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
        gamma=1 - trial.suggest_float("one_minus_gamma", 0.002, 0.2, log=True),
    )
    scores = []

    def prune(record: dict[str, Any], run: covey.Run) -> None:
        if "eval/return" in record:
            scores.append(record["eval/return"])
            # By the evaluation's number, since its step differs a little between runs.
            trial.report(scores[-1], len(scores))
            if trial.should_prune():
                raise optuna.TrialPruned

    steps = arguments.steps
    covey.train(
        algorithm, "Acrobot-v1", steps=steps, eval_every=steps // 6, callback=prune, quiet=True
    )
    return scores[-1]


pruner = optuna.pruners.MedianPruner(n_startup_trials=arguments.trials // 4)
study = optuna.create_study(
    direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner
)
study.optimize(objective, n_trials=arguments.trials)
print(f"The best return was {study.best_value:.1f}, with {study.best_params}.")
