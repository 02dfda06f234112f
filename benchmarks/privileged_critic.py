"""The steps to a score where the policy feels only its joints, with and without --critic-only."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np

import covey

import measuring

# Each one's algorithm, its environment, the numbers of the observation that are its joints' angles
# and speeds, the score and the most steps.
WORKS = {
    "ppo-halfcheetah": ("ppo", "HalfCheetah-v5", [*range(2, 8), *range(11, 17)], 2500, 400_000),
    "ppo-hopper": ("ppo", "Hopper-v5", [2, 3, 4, 8, 9, 10], 1000, 400_000),
}


def robot(name: str, joints: list[int], told: bool) -> gym.Env:
    """Its sensors are in its joints. If the critic is `told`, it also sees the trunk's motion."""
    env = gym.make(name)
    trunk = np.setdiff1d(range(env.observation_space.shape[0]), joints)
    keys = {"joints": joints, "trunk": trunk} if told else {"joints": joints}
    space = gym.spaces.Dict(
        {k: gym.spaces.Box(-np.inf, np.inf, (len(x),)) for k, x in keys.items()}
    )
    return gym.wrappers.TransformObservation(env, lambda x: {k: x[keys[k]] for k in keys}, space)


def steps_to_score(work: str, told: bool, seed: int) -> int | None:
    """To the first of 40 evaluations, of 3 episodes each, that reaches it."""
    algorithm, name, joints, score, steps = WORKS[work]
    with measuring.scratch_run() as out:
        run = covey.train(
            algorithm,
            robot,
            env_arg={"name": name, "joints": joints, "told": told},
            critic_only=["trunk"] * told,
            seed=seed,
            steps=steps,
            target_return=score,
            eval_every=steps // 40,
            eval_episodes=3,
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
