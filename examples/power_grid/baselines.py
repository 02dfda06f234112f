"""Score doing nothing, the best constant action and any trained runs on all 7 days of 14 buses."""

import argparse
import itertools
from collections.abc import Sequence

import numpy as np
from power_grid import Dispatch

import covey

DAYS = 7


def constant(action: Sequence[float]) -> float:
    return covey.evaluate(lambda _: np.array(action, np.float32), Dispatch, episodes=DAYS).mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", help="run folders")
    parser.add_argument(
        "--levels", nargs="+", type=float, default=[-1, 0, 1], help="to try for each generator"
    )
    arguments = parser.parse_args()
    scores = {action: constant(action) for action in itertools.product(arguments.levels, repeat=3)}
    best = max(scores, key=scores.__getitem__)
    print(f"{constant([0, 0, 0]):5.1f}  doing nothing")
    print(f"{scores[best]:5.1f}  the best constant action, {best}")
    for run in arguments.runs:
        print(f"{covey.evaluate(run, episodes=DAYS).mean:5.1f}  {run}")


if __name__ == "__main__":
    main()
