"""Checks of an algorithm for one agent. Each raises `AssertionError`, and says what it means."""

import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym

from covey.algorithms import registry
from covey.algorithms.protocol import AnAlgorithm
from covey.envs.spaces.translation import Spaces
from covey.errors import UsageError
from covey.experiments.launch import resume, train
from covey.results.judging.evaluation import evaluate
from covey.runs.folder import RunFolder
from covey.runs.run import latest_checkpoint
from covey.system.imports import Reference
from covey.testing.probes import Aim, Cash, Delayed, Match

_CALL: dict[str, Any] = {"workers": 0, "quiet": True}
_PROBES: list[tuple[Any, dict[str, Any]]] = [(Match, {}), (Delayed, {}), (Cash, {}), (Aim, {})]
_PROBES += [(Delayed, {"continuous": True}), (Cash, {"continuous": True})]
_LESSONS: dict[Any, str] = {
    Match: "choose its action by the observation",
    Aim: "choose its action by the observation, within the space's own bounds",
    Delayed: "credit an action with a later reward",
    Cash: "tell a time limit from an episode's end",
}


def check_learns(algorithm: AnAlgorithm, steps: int = 20_000) -> None:
    """It solves each probe whose actions it takes, in so many steps."""
    fitting = [each for each in _PROBES if _fits(algorithm, each[0](**each[1]))]
    if not fitting:
        raise UsageError(f"{type(algorithm).__name__} takes the actions of none of the probes.")
    for probe, arguments in fitting:
        with tempfile.TemporaryDirectory() as out:
            options = {"steps": steps, "env_arg": arguments, "eval_episodes": 0, "actors": 1}
            run = train(algorithm, probe, out=out, **options, **_CALL)
            result = evaluate(run, episodes=30, log_info=["right"] * (probe is Cash))
        score = result.info.get("right", result.mean)
        if score < probe.solved - 1e-6:
            raise AssertionError(
                f"{type(algorithm).__name__} does not {_LESSONS[probe]}: after {steps:,} steps of"
                f" {probe.__name__}({arguments or ''}) it scores {score:.3g}, not {probe.solved}."
            )


def check_repeatable(
    algorithm: AnAlgorithm, env: Reference | None = None, steps: int = 2000, **options: Any
) -> None:
    """Stopped halfway and resumed on two workers, it ends as an undisturbed inline run does."""
    if env is None:
        env = "CartPole-v1" if _fits(algorithm, Match()) else "Pendulum-v1"
    options = {"actors": 2, "decay_steps": steps, "eval_episodes": 0} | options | _CALL
    with tempfile.TemporaryDirectory() as directory:
        calm, moved = Path(directory, "calm"), Path(directory, "moved")
        train(algorithm, env, out=calm, steps=steps, **options)
        train(algorithm, env, out=moved, steps=steps // 2, **options)
        resume(moved, steps=steps, env=env, workers=2, quiet=True)
        first, second = (latest_checkpoint(RunFolder(run)).arrays for run in (calm, moved))
    for name in sorted(first):
        if name.startswith("state/") and first[name].tobytes() != second[name].tobytes():
            raise AssertionError(
                f"{type(algorithm).__name__} gave another {name} when it was resumed on workers."
                " Keep all that changes in its state, and draw only from the given rng and key."
            )


def _fits(algorithm: AnAlgorithm, env: gym.Env) -> bool:
    try:
        registry.resolve_defaults(algorithm, Spaces(env.observation_space, env.action_space).spec)
    except UsageError:
        return False
    return True
