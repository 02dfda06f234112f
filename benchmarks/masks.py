"""PPO with action masks against sb3-contrib's MaskablePPO, in turn. Run nothing else.

Both have their defaults and 50,000 steps of the knapsack, and their last policies play the same 200
episodes. A time is the whole process's, with start-up and compilation but without those episodes.
"""

from statistics import median

import measuring
import peers

PROJECT = measuring.HERE.parent / "examples/knapsack"
STEPS, EPISODES = 50_000, 200


def main() -> None:
    found: dict[str, list[dict[str, float]]] = {"Covey": [], "MaskablePPO": []}
    for seed in range(3):
        with measuring.scratch_run() as run:
            line = (
                f"train ppo knapsack.py:Knapsack --steps {STEPS} --seed {seed} --quiet --out {run}"
            )
            seconds = measuring.covey(line, cwd=PROJECT)["wall_seconds"]
            line = f"eval {run} --checkpoint latest --episodes {EPISODES}"
            score = measuring.covey(line, cwd=PROJECT)["mean"]
        found["Covey"].append({"score": score, "seconds": seconds})
        job = {"library": "sb3_contrib", "project": str(PROJECT), "seed": seed}
        found["MaskablePPO"].append(peers.run(job | {"steps": STEPS, "episodes": EPISODES}))
    measuring.store("masks", found)
    for name, runs in found.items():
        score, seconds = (median(run[key] for run in runs) for key in ("score", "seconds"))
        print(f"{name}: a median {score:.2f} in {seconds:.1f} s, of {runs}")


if __name__ == "__main__":
    main()
