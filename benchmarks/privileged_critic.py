"""The steps to a score where the policy has poor sensors, with and without --critic-only."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np

import covey

import measuring

# Each one's algorithm, its environment, the sensors' noise, the score and the most steps.
WORKS = {
    "ppo-pendulum": ("ppo", "Pendulum-v1", [0.3, 0.3, 3.0], -400, 400_000),
    "sac-pendulum": ("sac", "Pendulum-v1", [0.3, 0.3, 3.0], -400, 40_000),
}


class Noisy(gym.Wrapper):
    """The observation with noise, and if the critic is `told` also as it is."""

    def __init__(self, name: str, noise: list[float], told: bool) -> None:
        super().__init__(gym.make(name))
        space = gym.spaces.Box(-np.inf, np.inf, self.env.observation_space.shape)
        self._noise, self._keys = np.array(noise), ["sensors", "truth"][: 1 + told]
        self.observation_space = gym.spaces.Dict(dict.fromkeys(self._keys, space))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        observation, info = self.env.reset(seed=seed)
        self._rng = np.random.default_rng([seed or 0, 1])
        return self._seen(observation), info

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, *rest = self.env.step(action)
        return self._seen(observation), *rest

    def _seen(self, truth: np.ndarray) -> dict[str, np.ndarray]:
        both = self._rng.normal(truth, self._noise).astype(np.float32), truth.astype(np.float32)
        return dict(zip(self._keys, both, strict=False))


def steps_to_score(work: str, told: bool, seed: int) -> int | None:
    """To the first of 40 evaluations, of 20 episodes each, that reaches it."""
    algorithm, name, noise, score, steps = WORKS[work]
    with measuring.scratch_run() as out:
        run = covey.train(
            algorithm,
            Noisy,
            env_arg={"name": name, "noise": noise, "told": told},
            critic_only=["truth"] * told,
            seed=seed,
            steps=steps,
            target_return=score,
            eval_every=steps // 40,
            eval_episodes=20,
            out=out,
            **{"workers": 0, "actors": 1, "learner_threads": 1, "quiet": True},
        )
        return next(
            (r["step"] for r in run.metrics if r.get("eval/return", -np.inf) >= score), None
        )


def main() -> None:
    parser = measuring.parser_for(__doc__, WORKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--jobs", type=int, default=len(measuring.cores()))
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for work in arguments.only:
            started = {
                label: [pool.submit(steps_to_score, work, told, seed) for seed in arguments.seeds]
                for label, told in {"without": False, "with": True}.items()
            }
            found: dict[str, Any] = {k: [x.result() for x in each] for k, each in started.items()}
            # A run that never gets there counts as if it had at its last step.
            without, told = (median(x or WORKS[work][-1] for x in each) for each in found.values())
            found["ratio"] = round(without / told, 2)
            measuring.store(f"critic-only-{work}", found)
            print(f"{work}: {found}", flush=True)


if __name__ == "__main__":
    main()
