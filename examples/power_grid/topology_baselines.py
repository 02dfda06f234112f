"""Score fixed rules and any trained runs on the 5 held-out weeks: the share that they survive."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
from power_grid import Topology

import covey

Rule = Callable[[Any], int]


def fixed(action: int) -> Rule:
    return lambda observation: action if observation["action_mask"][action] else 0


def at_random() -> Rule:
    rng = np.random.default_rng(0)
    return lambda observation: int(rng.choice(np.flatnonzero(observation["action_mask"])))


def greedy(env: Topology) -> Rule:
    """Simulates every legal action, and takes the one that leaves the worst line least loaded."""

    def loading(action: int) -> float:
        state, _, blackout, _ = env.state.simulate(env.order(action), time_step=0)
        return np.inf if blackout else state.rho.max()

    return lambda observation: int(min(np.flatnonzero(observation["action_mask"]), key=loading))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", help="run folders")
    parser.add_argument("--turns", type=int, help="cut each week after so many turns")
    parser.add_argument("--weeks", type=int, default=5)
    parser.add_argument("--splits", type=int, default=58, help="how many fixed ones to try")
    parser.add_argument("--loose", action="store_true", help="with Grid2Op's own thermal limits")
    arguments = parser.parse_args()
    env = Topology("held-out", tight=not arguments.loose)

    def score(policy: Any) -> float:
        options = {"episodes": arguments.weeks, "max_episode_steps": arguments.turns}
        return covey.evaluate(policy, env, **options).mean

    scores = [score(fixed(action)) for action in range(arguments.splits + 1)]
    print(f"{scores[0]:6.1%}  doing nothing")
    print(f"{max(scores):6.1%}  the best fixed topology, number {np.argmax(scores)}")
    print(f"{score(at_random()):6.1%}  random legal actions")
    print(f"{score(greedy(env)):6.1%}  a greedy search by simulation")
    for run in arguments.runs:
        print(f"{score(covey.load(run)):6.1%}  {run}")


if __name__ == "__main__":
    main()
