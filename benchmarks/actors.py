"""How the rate grows with the workers when an environment waits. Run nothing else."""

import functools
from typing import Any

import measuring

SLEEP, WORKERS, SECONDS = 0.01, 16, 12


def scaling(algorithm: str) -> dict[str, Any]:
    """With the defaults, but for one environment on each worker and a short warm-up."""
    rates = {}
    for count in (1, WORKERS):
        line = (
            f"{algorithm} CartPole-v1 --wrapper {measuring.HERE}/stand_ins.py:Sleepy --log-every 1"
        )
        line += f" --envs {count} --actors {count} --workers {count}"
        line += " --warmup-steps 100" * (algorithm == "apex")
        rates[count] = measuring.throughput(line, 300 * count, round(SECONDS / SLEEP) * count)
    return {"steps_per_second": rates, "ratio": rates[WORKERS] / rates[1]}


if __name__ == "__main__":
    measures = {name: functools.partial(scaling, name) for name in ("impala", "apex")}
    measuring.run_chosen(__doc__, measures, "actors-")
