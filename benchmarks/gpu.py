"""The learner on a GPU against the CPU. Actors stay on the CPU in both. Run nothing else."""

import functools

import measuring

WORK = {  # flags, and the steps before and while timing
    "sac-hopper": ("sac Hopper-v5 --hidden 256 256 --updates-per-step 1", 5000, 5000),
    "ppo-hopper": ("ppo Hopper-v5", 10_000, 50_000),
    "ppo-pong": ("ppo ALE/Pong-v5", 2000, 10_000),
}


def rates(line: str, warm_steps: int, timed_steps: int) -> dict[str, float]:
    found = {
        device: measuring.throughput(f"{line} --device {device}", warm_steps, timed_steps)
        for device in ("gpu", "cpu")
    }
    return found | {"ratio": found["gpu"] / found["cpu"]}


if __name__ == "__main__":
    measures = {name: functools.partial(rates, *work) for name, work in WORK.items()}
    measuring.run_chosen(__doc__, measures, "gpu-")
