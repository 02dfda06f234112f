"""Play connect four against a trained policy: python play.py RUN [--second]"""

import argparse
from typing import Any

import pettingzoo

import covey


def show(env: Any, person: str) -> None:
    for row in env.observe(person)["observation"]:
        print(" ".join("X" if yours else "O" if theirs else "." for yours, theirs in row))
    print("1 2 3 4 5 6 7")


def ask(legal: Any) -> int:
    columns = [str(column + 1) for column, is_open in enumerate(legal) if is_open]
    while (typed := input("Your column: ").strip()) not in columns:
        print(f"Choose one of {', '.join(columns)}.")
    return int(typed) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--second", action="store_true", help="let the policy begin")
    arguments = parser.parse_args()
    policy, env = covey.load(arguments.run), pettingzoo.make("aec", "classic/connect_four-v3")
    env.reset()
    person = env.agents[arguments.second]
    print("You are X.")
    while not any(env.terminations.values()):
        agent = env.agent_selection
        observation = env.observe(agent)
        if agent == person:
            show(env, person)
            env.step(ask(observation["action_mask"]))
        else:
            env.step(column := policy.act({agent: observation})[agent])
            print(f"The policy plays {column + 1}.")
    show(env, person)
    print({1: "You win.", 0: "It is a draw.", -1: "You lose."}[env.rewards[person]])


if __name__ == "__main__":
    try:
        main()
    except (EOFError, KeyboardInterrupt):
        print()
